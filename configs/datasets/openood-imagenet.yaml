# Written by scripts/write_configs.py. Copy this file to change its settings.

DATASET:
  NAME: "OpenOODImageNet"
  NUM_SHOTS: 16

TRAINER:
  UTL:
    N_UNKNOWN: 5
    SMOOTHING: 0.001

TEST:
  EVALUATOR: "OpenSet"
  SCORE: "mls"
