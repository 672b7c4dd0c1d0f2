#!/usr/bin/env bash
# Full UTL, and UTL without U²WO, without smoothing, and with one context, on Tiny-ImageNet.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
sweep_key tinyimagenet BASIS open none
sweep_key tinyimagenet SMOOTHING 0
sweep_key tinyimagenet CLOSED_WEIGHT 0
print_table
