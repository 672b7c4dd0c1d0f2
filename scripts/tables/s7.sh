#!/usr/bin/env bash
# Table S7: accuracy on the large benchmarks, 16 shots. Its "IN" is imagenet-easy here.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
run_benchmarks "miniimagenet tieredimagenet imagenet200 inaturalist places365 imagenet-easy imagenet-lt" \
    16 "clip clip-pe coop cocoop m-tuning utl prototypes prototypes+ utl+"
print_table --metric accuracy
