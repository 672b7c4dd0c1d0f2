#!/usr/bin/env bash
# Table S9: accuracy with all training data, from the runs of Table S8.
METRIC=accuracy exec bash "$(dirname -- "${BASH_SOURCE[0]}")/s8.sh" "$@"
