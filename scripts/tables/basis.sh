#!/usr/bin/env bash
# The open basis against the known one, on a small and a large benchmark.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
sweep_key "tinyimagenet imagenet200" BASIS open known
print_table
