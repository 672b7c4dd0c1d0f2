DATASET:
  NAME: "OpenTieredImageNet"
  NUM_SHOTS: 16

TRAINER:
  UTL:
    N_UNKNOWN: 5
    SMOOTHING: 0.001

TEST:
  EVALUATOR: "OpenSet"
  SCORE: "mls"
