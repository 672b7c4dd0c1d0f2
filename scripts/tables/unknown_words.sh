#!/usr/bin/env bash
# The number of unknown words N, on Tiny-ImageNet.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
sweep_key tinyimagenet N_UNKNOWN 1 2 5 10 20
print_table
