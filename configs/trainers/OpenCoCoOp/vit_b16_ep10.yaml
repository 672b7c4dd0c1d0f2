# Written by scripts/write_configs.py. Copy this file to change its settings.

TRAINER:
  NAME: "OpenCoCoOp"

MODEL:
  BACKBONE:
    NAME: "ViT-B/16"

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 1
  TEST:
    BATCH_SIZE: 100

INPUT:
  SIZE: (224, 224)
  INTERPOLATION: "bicubic"
  PIXEL_MEAN: [0.48145466, 0.4578275, 0.40821073]
  PIXEL_STD: [0.26862954, 0.26130258, 0.27577711]
  TRANSFORMS: ["random_resized_crop", "random_flip", "normalize"]
  CROPS: 0  # 0: the centre crop; V: V cached random crops; -1: fresh crops

OPTIM:
  NAME: "sgd"
  LR: 0.002
  MAX_EPOCH: 10
  LR_SCHEDULER: "cosine"
  WARMUP_EPOCH: 1
  WARMUP_TYPE: "constant"
  WARMUP_CONS_LR: 1e-05

TRAIN:
  PRINT_FREQ: 20
  CHECKPOINT_FREQ: 10
