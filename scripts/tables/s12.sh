#!/usr/bin/env bash
# Table S12: the basis's size F, on ImageNet-Easy.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
sweep_key imagenet-easy BASIS_SIZE 100 20 30 70 200 300
print_table
