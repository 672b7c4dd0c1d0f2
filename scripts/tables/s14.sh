#!/usr/bin/env bash
# Table S14: five-way episodes on miniImageNet with RN50. Takes the options of `utl episodes`.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
read -ra methods <<<"${METHODS:-clip prototypes prototypes+ oslo seman-g gel utl utl+}"
run_utl episodes "${DATASETS:-miniimagenet}" 1,5 "${methods[@]/#/--method=}" --backbone RN50 \
    --output "$output" --format "${FORMAT:-text}" "$@"
