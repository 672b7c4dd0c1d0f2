#!/usr/bin/env bash
# The other expensive methods, compared with UTL and UTL+, on the clothing data set with ViT-B/32.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
run_benchmarks clothing 16 \
    "coop cocoop mcm gl-mcm locoop id-like negprompt neglabel utl prototypes prototypes+ utl+" \
    --backbone ViT-B/32
print_table
