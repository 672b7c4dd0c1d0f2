# Written by scripts/write_configs.py. Copy this file to change its settings.

DATASET:
  NAME: "OpenFolder"  # a directory of class directories: add DATASET.FOLDER PATH
  NUM_SHOTS: 16

TEST:
  EVALUATOR: "OpenSet"
