#!/usr/bin/env bash
# The smoothing ε, on Tiny-ImageNet.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
sweep_key tinyimagenet SMOOTHING 0.1 0.001 0.01 0.2 0.5
print_table
