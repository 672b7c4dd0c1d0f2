#!/usr/bin/env bash
# Table S8: AUROC with all training data. Table S9 is the accuracy of the same runs.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
run_benchmarks "cifar10 cifar10+10 cifar10+50 tinyimagenet imagenet200 imagenet-lt" \
    all "cpn rpl arpl arpl-cs pmal linear-mls m-tuning utl prototypes prototypes+ utl+"
print_table --metric "${METRIC:-auroc}"
