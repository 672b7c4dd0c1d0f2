# Written by scripts/write_configs.py. Copy this file to change its settings.

DATASET:
  NAME: "OpenSplit"  # any registered data set, split by class: add DATASET.BASE OxfordPets
  NUM_SHOTS: 16

TEST:
  EVALUATOR: "OpenSet"
