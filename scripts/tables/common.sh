# Sourced by the tables' scripts, which take the options and keys of `utl bench`.
# $DATASETS and $METHODS override a table's defaults. $OUTPUT is the output directory, and $FORMAT
# the table's format.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/../environment.sh"
prepare_environment ${COOP:+dassl}

options=("$@")
output=${OUTPUT:-output}/$(basename -- "$0" .sh)
standard_datasets="cifar10 cifar10+10 cifar10+50 cifar100 tinyimagenet tinyimagenet-hard"
failed_datasets=()

# run_benchmarks DATASETS SHOTS METHODS [options]: a data set that fails does not stop the others.
run_benchmarks() {
    local datasets methods dataset
    read -ra datasets <<<"${DATASETS:-$1}"
    read -ra methods <<<"${METHODS:-$3}"
    for dataset in "${datasets[@]}"; do
        (run_bench "$dataset" "$2" "${methods[@]/#/--method=}" --output "$output" "${@:4}" \
            ${options[@]+"${options[@]}"}) >&2 || failed_datasets+=("$dataset")
    done
}

# sweep_key DATASET KEY VALUE...: `utl` with each value of one of its keys.
sweep_key() {
    run_benchmarks "$1" 16 utl --sweep "TRAINER.UTL.$2=$(IFS=, && echo "${*:3}")"
}

# print_table [options of utl compare]
print_table() {
    (run_utl compare "$output" --format "${FORMAT:-text}" "$@")
    if [[ ${#failed_datasets[@]} -gt 0 ]]; then
        echo "Error: runs on ${failed_datasets[*]} failed, and are not in the table. See above." >&2
        exit 1
    fi
}
