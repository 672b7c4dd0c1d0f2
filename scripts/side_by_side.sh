#!/usr/bin/env bash
# COOP=path/to/CoOp bash scripts/side_by_side.sh [DATASET|DIRECTORY] [SHOTS] [options of utl bench]
# UTL and the checkout's own CoOp, CoCoOp and ZeroshotCLIP, in one table. It runs split 0, unless
# --split is passed. $DATA is the data root, and $OUTPUT the output directory.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
: "${COOP:?Set COOP to the directory of a CoOp checkout.}"

arguments=() split=--split=0 output=--output=${OUTPUT:-output}
for argument in "$@"; do
    case $argument in # map Dassl's keys to the options of utl bench
    SEED) argument=--seed ;;
    DATASET.SPLIT) argument=--split ;;
    DATASET.NAMES) argument=--names ;;
    DATASET.OUTLIERS) argument=--outliers ;;
    esac
    [[ $argument != --split* ]] || split=
    [[ $argument != --output* ]] || output=
    arguments+=("$argument")
done
bench_method utl ${arguments[@]+"${arguments[@]}"} $split ${output:+"$output"} \
    --trainer CoOp --trainer CoCoOp --trainer ZeroshotCLIP
