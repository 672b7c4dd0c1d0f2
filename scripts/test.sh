#!/usr/bin/env bash
# bash scripts/test.sh [options of pytest]: lint, type checks, import contracts and tests.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
prepare_environment dev
[[ -z ${COOP:-}${DASSL:-} ]] || prepare_environment dassl
# Relative paths of the clones must stay valid in the project's directory.
for variable in DASSL COOP MAPLE; do
    [[ -z ${!variable:-} ]] || export "$variable=$(CDPATH='' cd -- "${!variable}" && pwd)"
done
[[ -z ${DASSL:-} ]] || export PYTHONPATH=$DASSL${PYTHONPATH:+:$PYTHONPATH}
cd "$project"
"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -m mypy
"$python" -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-cache
# An inherited value can exceed the largest timeout that the Hub's HTTP client accepts.
export HF_HUB_ETAG_TIMEOUT=600
# The models are tiny, so single-threaded processes use the cores best.
OMP_NUM_THREADS=1 "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
