"""The commands behind the fixtures of 0.4.0, which `test_stored_names.py` repeats.

This module also runs under that release, so it uses only the documented interfaces. Paths are
relative to the directory of `write_fit_inputs`.
"""

import shutil
from pathlib import Path

import utl

# Few epochs and words keep the files small.
EPOCH_KEYS = ["OPTIM.MAX_EPOCH", 3]
UTL_KEYS = [*EPOCH_KEYS, "TRAINER.UTL.BASIS_WORDS", 9, "TRAINER.UTL.WORD_LENGTH", 4]
UTL_PLUS_KEYS = [
    *EPOCH_KEYS,
    *("TRAINER.OPENUTLPLUS.BASIS_WORDS", 9),
    *("TRAINER.OPENUTLPLUS.NEGATIVE_WORDS", 60),
]
TRAINER_CONFIGS = {"UTL": "vit_b16_ep50.yaml", "OpenUTLPlus": "vit_b16_ep30.yaml"}
TRAINER_KEYS = {"UTL": UTL_KEYS, "OpenUTLPlus": UTL_PLUS_KEYS}
# One method per head type, and the two of margin_methods.py.
METHOD_KEYS = {
    "utl": UTL_KEYS,
    "coop": EPOCH_KEYS,
    "mcm": [],
    "prototypes": [],
    "tip-adapter": [],
    "linear-mls": EPOCH_KEYS,
    "arpl": [*EPOCH_KEYS, "TRAINER.OPENARPL.DIM", 8],
    "cpn": [*EPOCH_KEYS, "TRAINER.OPENCPN.DIM", 8],
    "rpl": [*EPOCH_KEYS, "TRAINER.OPENRPL.DIM", 8],
    "pmal": [*EPOCH_KEYS, "TRAINER.OPENPMAL.DIM", 8],
    "m-tuning": EPOCH_KEYS,
    "neglabel": ["TRAINER.OPENNEGLABEL.CANDIDATES", 60, "TRAINER.OPENNEGLABEL.GROUPS", 3],
    "negprompt": [*EPOCH_KEYS, "TRAINER.OPENNEGPROMPT.NEGATIVE_EPOCHS", 2],
    "lmc": ["TRAINER.OPENLMC.CANDIDATES", 60],
    "margin-coop": EPOCH_KEYS,
    "margin-plus": [
        *EPOCH_KEYS,
        *("TRAINER.OPENMARGINPLUS.BASIS_WORDS", 9),
        *("TRAINER.OPENMARGINPLUS.NEGATIVE_WORDS", 60),
    ],
}


def get_method_source(model_name):
    """Return the --method that loads a model of margin_methods.py, or None for other models."""
    if model_name.startswith("margin"):
        return f"{Path(__file__).with_name('margin_methods.py')}:{model_name}"
    return None


def get_model_commands(clip_backbone, timm_backbone):
    """Return the arguments of `utl` that write each model, without `-o`, by the model's name."""
    fit = ["fit", "images/train"]
    clip = ["--backbone", clip_backbone]
    utl_plus = [*clip, *UTL_PLUS_KEYS]
    return {
        "utl+": [*fit, *utl_plus],
        "utl+-unlabelled": [*fit, "--unlabelled", "unlabelled", *utl_plus],
        "utl+-rejects": [*fit, "--reject", "rejects", "--false-accept", 0.2, *utl_plus],
        "utl+-one-class": ["fit", "one-class", *utl_plus],
        "utl+-calibrated": ["calibrate", "utl+.utl", "calibration", "--keep", 0.8, *clip],
        "utl+-timm": [*fit, "--backbone", timm_backbone, *EPOCH_KEYS],
        "utl+-timm-pair": [*fit, "--backbone", f"{clip_backbone}+{timm_backbone}", *UTL_PLUS_KEYS],
        "utl+-review-list": [*fit, "review.csv", *utl_plus],
        **{
            method: [*fit, "--method", get_method_source(method) or method, *clip, *keys]
            for method, keys in METHOD_KEYS.items()
        },
    }


def get_experiment_commands(backbone):
    """Return the arguments of `utl` that write `runs/` and `episodes/`."""
    methods = ["--method", "utl", "--method", "utl+"]
    bench = ["bench", "digits", 4, "--split", 0, "--output", "runs", *methods]
    episodes = ["episodes", "digits", 1, "--episodes", 2, "--output", "episodes"]
    return [
        [*bench, "--backbone", backbone, *UTL_KEYS, *UTL_PLUS_KEYS[len(EPOCH_KEYS) :]],
        [*episodes, "--backbone", backbone, *UTL_KEYS],
    ]


def build_dassl_trainer(trainer_name, backbone, output_directory, keys=()):
    """Build a trainer on digits with 4 shots and seed 1. `keys` is a list of KEY, VALUE."""
    from dassl.config import get_cfg_default
    from dassl.engine import build_trainer

    import utl_dassl

    utl_dassl.register()
    configs = Path(utl.__file__).parents[1] / "configs"
    cfg = get_cfg_default()
    utl_dassl.extend_cfg(cfg)
    cfg.merge_from_file(configs / "datasets" / "digits.yaml")
    cfg.merge_from_file(configs / "trainers" / trainer_name / TRAINER_CONFIGS[trainer_name])
    cfg.MODEL.BACKBONE.NAME = backbone
    cfg.OUTPUT_DIR = str(output_directory)
    cfg.merge_from_list(["SEED", 1, "USE_CUDA", False, "DATASET.NUM_SHOTS", 4, *keys])
    return build_trainer(cfg)


def train_dassl_trainer(trainer_name, backbone):
    """Train, and return the output directory, `dassl/TRAINER`."""
    output_directory = Path("dassl", trainer_name)
    keys = TRAINER_KEYS[trainer_name]
    build_dassl_trainer(trainer_name, backbone, output_directory, keys).train()
    shutil.rmtree(output_directory / "tensorboard", ignore_errors=True)  # has the host name
    return output_directory
