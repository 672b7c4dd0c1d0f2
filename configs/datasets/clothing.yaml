DATASET:
  NAME: "OpenClothing"
  NUM_SHOTS: 16

TEST:
  EVALUATOR: "OpenSet"
