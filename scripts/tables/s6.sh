#!/usr/bin/env bash
# Table S6: OSCR on the standard benchmarks, 16 shots.
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
run_benchmarks "$standard_datasets" 16 "clip clip-pe coop cocoop m-tuning utl prototypes prototypes+ utl+"
print_table --metric oscr
