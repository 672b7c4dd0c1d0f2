#!/usr/bin/env bash
# Table S13: MSP against MLS. Every run reports both.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
run_benchmarks "cifar10 cifar10+10 cifar10+50 tinyimagenet imagenet200 imagenet-lt imagenet-easy imagenet-hard" \
    16 utl
print_table
