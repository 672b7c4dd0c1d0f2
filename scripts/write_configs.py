"""Write the files in configs/, which Dassl reads, from the defaults that the methods declare.

Run it after you change a default, or add a method or a benchmark.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # or scripts/utl/ would shadow the package

from utl.data.benchmarks import BENCHMARKS, IMAGE_FOLDER_DASSL_NAME
from utl.experiments.experiment import get_default_config_name
from utl.methods import get_installed_methods
from utl.methods.base import LARGE_BENCHMARKS, Method
from utl.methods.ensemble import EnsembleMethod
from utl.methods.meta_learning import MetaLearner
from utl.methods.utl import UTL
from utl.training.config_keys import Scope, select_keys
from utl.training.config_values import ConfigValues
from utl.training.overrides import build_default_config

CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
HEADER_COMMENT = "# Written by scripts/write_configs.py. Copy this file to change its settings."
COMMON_KEYS = ("MODEL.BACKBONE.NAME", "DATALOADER.TRAIN_X.BATCH_SIZE", "DATALOADER.TEST.BATCH_SIZE")
OPTIMIZER_FIELDS = ("NAME", "LR", "MAX_EPOCH", "LR_SCHEDULER", "WARMUP_EPOCH", "WARMUP_TYPE")
COMMENTS = {
    "INPUT.CROPS": "  # 0: the centre crop; V: V cached random crops; -1: fresh crops",
    '"OpenFolder"': "  # a directory of class directories: add DATASET.FOLDER PATH",
    '"OpenSplit"': "  # any registered data set, split by class: add DATASET.BASE OxfordPets",
}


def get_overrides(keys: ConfigValues, defaults: ConfigValues) -> ConfigValues:
    return {key: value for key, value in keys.items() if value != defaults.get(key, value)}


def get_trainer_keys(method: type[Method]) -> ConfigValues:
    run_config = build_default_config(method)
    keys = {"TRAINER.NAME": method.trainer} | {key: run_config.keys[key] for key in COMMON_KEYS}
    fixed_keys = select_keys(scope=Scope.FIXED)
    keys |= {key: value for key, value in fixed_keys.items() if key.startswith("INPUT.")}
    if not method.has_training_stages(run_config.backbone):
        return keys
    if "INPUT.CROPS" not in run_config.get_unused_keys() and not issubclass(
        method, MetaLearner | EnsembleMethod
    ):
        keys["INPUT.CROPS"] = run_config.crops
    keys |= {f"OPTIM.{name}": run_config.keys[f"OPTIM.{name}"] for name in OPTIMIZER_FIELDS}
    if run_config.optimizer.warmup_epoch > 0:
        keys["OPTIM.WARMUP_CONS_LR"] = run_config.optimizer.warmup_cons_lr
    overrides = get_overrides(run_config.keys, build_default_config(UTL).keys)
    keys |= {key: value for key, value in overrides.items() if key.startswith("OPTIM.")}
    keys["TRAIN.PRINT_FREQ"] = 20 if run_config.batch_size == 1 else run_config.print_freq
    return keys | {"TRAIN.CHECKPOINT_FREQ": run_config.checkpoint_freq}


def get_dataset_keys(dassl_name: str, benchmark: str = "") -> ConfigValues:
    keys = {"DATASET.NAME": dassl_name, "DATASET.NUM_SHOTS": 16}
    for method in reversed(get_installed_methods().values()):
        overrides = get_overrides(
            build_default_config(method, benchmark).keys, build_default_config(method).keys
        )
        keys |= {key: value for key, value in overrides.items() if key.startswith("TRAINER.")}
    keys["TEST.EVALUATOR"] = "OpenSet"
    return keys | {"TEST.SCORE": "mls"} if benchmark in LARGE_BENCHMARKS else keys


def format_value(value: Any) -> str:
    """Format as in CoOp's files. A tuple of numbers is a Python literal, which yacs evaluates."""
    if isinstance(value, tuple) and not isinstance(value[0], str):
        return repr(value)
    return json.dumps(value)


def render_yaml(keys: ConfigValues, prefix: str = "") -> list[str]:
    lines = []
    indent = "  " * prefix.count(".")
    relative_keys = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    for name in dict.fromkeys(key.split(".")[0] for key in relative_keys):
        key = prefix + name
        if not prefix:
            lines.append("")
        if key in keys:
            text = format_value(keys[key])
            lines.append(f"{indent}{name}: {text}{COMMENTS.get(key, COMMENTS.get(text, ''))}")
        else:
            lines += [f"{indent}{name}:", *render_yaml(keys, f"{key}.")]
    return lines


def contents() -> dict[Path, str]:
    files = {
        f"trainers/{method.trainer}/{get_default_config_name(method)}": get_trainer_keys(method)
        for method in get_installed_methods(episodic=True).values()
    }
    for name, backbone in (("vit_b32", "ViT-B/32"), ("rn50", "RN50")):
        files[f"trainers/UTL/{name}_ep50"] = get_trainer_keys(UTL) | {
            "MODEL.BACKBONE.NAME": backbone
        }
    for name, benchmark in BENCHMARKS.items():
        files[f"datasets/{name}"] = get_dataset_keys(benchmark.dassl_name, name)
    files["datasets/folder"] = get_dataset_keys(IMAGE_FOLDER_DASSL_NAME)
    files["datasets/open_split"] = get_dataset_keys("OpenSplit")
    return {
        CONFIG_DIRECTORY / f"{name}.yaml": "\n".join(
            [HEADER_COMMENT, *render_yaml(files[name]), ""]
        )
        for name in files
    }


if __name__ == "__main__":
    for path, text in contents().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
