#!/usr/bin/env bash
# Table S11: the closed loss's weight λ, on Tiny-ImageNet.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
sweep_key tinyimagenet CLOSED_WEIGHT 0.9 0.1 0.3 0.5 0.7
print_table
