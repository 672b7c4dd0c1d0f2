DATASET:
  NAME: "OpenTinyImageNetHard"
  NUM_SHOTS: 16

TEST:
  EVALUATOR: "OpenSet"
