DATASET:
  NAME: "OpenDigits"
  NUM_SHOTS: 16

TEST:
  EVALUATOR: "OpenSet"
