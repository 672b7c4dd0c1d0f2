# Written by scripts/write_configs.py. Copy this file to change its settings.

DATASET:
  NAME: "OpenOODCIFAR10"
  NUM_SHOTS: 16

TEST:
  EVALUATOR: "OpenSet"
