#!/usr/bin/env bash
# Table S10: AUROC with RN50.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
small_datasets="cifar10 cifar10+10 cifar10+50 tinyimagenet"
run_benchmarks "$small_datasets imagenet-easy imagenet-hard" 16 "clip coop utl" --backbone RN50
# Only utl runs with all the data, and it rejects the keys of other methods.
options=()
while [[ $# -gt 0 ]]; do
    if [[ $1 == TRAINER.* && $1 != TRAINER.UTL.* ]]; then shift; else options+=("$1"); fi
    shift
done
METHODS=utl run_benchmarks "$small_datasets" all utl --backbone RN50
print_table --metric auroc
