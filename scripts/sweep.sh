#!/usr/bin/env bash
# bash scripts/sweep.sh DATASET|DIRECTORY [options of utl bench]
# Every number of shots in $SHOTS with every seed in $SEEDS, in one table.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
IFS=', ' read -ra shots <<<"${SHOTS:-1 2 4 8 16}"
IFS=', ' read -ra seeds <<<"${SEEDS:-1 2 3}"
run_bench "${1:-digits}" "$(IFS=, && echo "${shots[*]}")" "${seeds[@]/#/--seed=}" "${@:2}"
