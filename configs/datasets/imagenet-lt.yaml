# Written by scripts/write_configs.py. Copy this file to change its settings.

DATASET:
  NAME: "OpenImageNetLT"
  NUM_SHOTS: 16

TRAINER:
  UTL:
    N_UNKNOWN: 5
    SMOOTHING: 0.001
  OPENMTUNING:
    GROUP_SIZE: 20

TEST:
  EVALUATOR: "OpenSet"
  SCORE: "mls"
