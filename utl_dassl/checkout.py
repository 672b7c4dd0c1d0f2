"""`utl bench --coop`: a checkout's trainers as experiments, and its datasets as benchmarks."""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from utl.common.errors import UTLError, make_choice_error
from utl.common.files import hash_file, hash_json
from utl.data.benchmarks import (
    BENCHMARKS,
    Benchmark,
    CheckoutDatasetReader,
    make_checkout_benchmark,
    resolve_data_root,
)
from utl.encoders.registry import normalize_backbone_name
from utl.experiments.bench import Launcher
from utl.experiments.experiment import ExternalExperiment, TaskOptions, parse_sweeps
from utl.methods.base import LARGE_BENCHMARKS
from utl.training.config_keys import get_key_fields, select_keys
from utl.training.config_values import ConfigValues
from utl.training.overrides import parse_key_value_pairs, parse_keys
from utl.training.yaml_loader import read_config
from utl_dassl import PLUGIN_MODULES
from utl_dassl.checkout_inspection import TrainerInfo, read_dataset, read_trainers
from utl_dassl.launcher import check_script
from utl_dassl.subprocess_runner import run_in_checkout

# CoOp's config files with the paper's schedules, relative to configs/trainers/.
DEFAULT_CONFIGS = {
    "CoOp": "CoOp/vit_b16_ep50.yaml",
    "CoCoOp": "CoCoOp/vit_b16_c4_ep10_batch1_ctxv1.yaml",
    "ZeroshotCLIP": "CoOp/vit_b16.yaml",
    "ZeroshotCLIP2": "CoOp/vit_b16.yaml",
}
BACKBONE_KEY = "MODEL.BACKBONE.NAME"

logger = logging.getLogger("utl.dassl")


class Checkout:
    """A clone of CoOp, or of a fork, in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.script = directory / "train.py"
        check_script(self.script)

    def build_launcher(self) -> Launcher:
        """Return a launcher whose hash covers train.py and any copies of the plugin's modules."""
        copies = [self.directory / f"{module.replace('.', '/')}.py" for module in PLUGIN_MODULES]
        code_hash = hash_json(
            [hash_file(path) for path in (self.script, *copies) if path.is_file()]
        )
        return Launcher(code_hash, partial(run_in_checkout, self.script))

    def load_benchmark(
        self, dataset_name: str, root: str, names_file: Path | None
    ) -> Benchmark | None:
        """Return the dataset of configs/datasets/<dataset_name>.yaml.

        Return None if `dataset_name` is one of UTL's benchmarks or a directory.
        """
        if dataset_name.lower() in BENCHMARKS or os.path.isdir(os.path.expanduser(dataset_name)):
            return None
        config_paths = {
            path.stem.lower(): path
            for path in sorted(self.directory.glob("configs/datasets/*.yaml"))
        }
        config_path = config_paths.get(dataset_name.lower())
        if not config_path:
            choices = [*BENCHMARKS | config_paths, "or the path of a directory"]
            raise make_choice_error("dataset", dataset_name, choices)
        if names_file:
            raise UTLError(
                f"--names ({names_file}) applies only to a directory, and {dataset_name} defines "
                "its class names. Remove --names."
            )
        title, dataset = self._call_in_subprocess(
            read_dataset, config_path, resolve_data_root(root)
        )
        return make_checkout_benchmark(title, CheckoutDatasetReader(dataset, config_path))

    def build_trainer_experiments(
        self,
        trainer_specs: Sequence[str],
        benchmark_name: str,
        key_value_pairs: Sequence[str],
        config_file: Path | None,
        sweeps: Sequence[str],
        reject_unread_keys: bool,
    ) -> tuple[list[ExternalExperiment], set[str]]:
        """Return one experiment per NAME[=FILE] and sweep point, and the keys that they read.

        With `reject_unread_keys`, a key that no trainer reads raises `UTLError`.
        """
        if not trainer_specs:
            logger.info("--method selects a UTL method, and --trainer a trainer of the checkout.")
            return [], set()
        trainer_names = [spec.partition("=")[0] for spec in trainer_specs]
        trainers = self._call_in_subprocess(read_trainers, trainer_names)
        defaults = {key: value for trainer in trainers for key, value in trainer.keys.items()}
        overrides = (read_config(config_file) if config_file else {}) | parse_key_value_pairs(
            key_value_pairs
        )
        if config_file:
            overrides.pop("TRAINER.NAME", None)
        sweep_points = parse_sweeps(sweeps, parse_key_value_pairs(key_value_pairs))
        if reject_unread_keys:
            _check_keys_are_read(overrides | sweep_points[0], defaults, trainer_names)
        experiments = {}  # by identity, which removes duplicates
        for trainer, spec in zip(trainers, trainer_specs, strict=True):
            config_path = self._find_config(trainer.name, spec.partition("=")[2])
            for point in sweep_points:
                raw_values = overrides | point
                keys = parse_keys(
                    {key: raw_values[key] for key in raw_values if key in trainer.keys}, defaults
                )
                experiment = _build_experiment(trainer, config_path, keys, point, benchmark_name)
                identity = (
                    experiment.settings_hash,
                    experiment.score_rule,
                    experiment.task_options,
                )
                experiments[experiment.name, identity] = experiment
        return list(experiments.values()), set(defaults)

    def _find_config(self, trainer_name: str, file_name: str) -> Path:
        """Resolve the FILE of `--trainer NAME=FILE`. If it is empty, return the default config."""
        config_root = self.directory / "configs" / "trainers"
        trainer_directory = config_root / trainer_name
        if file_name:
            candidates = [
                Path(file_name).expanduser(),
                self.directory / file_name,
                trainer_directory / file_name,
            ]
            cause = f"{file_name} does not exist"
        else:
            candidates = sorted(
                trainer_directory.glob("*.yaml"),
                key=lambda path: ("vit_b16" not in path.name, path),
            )
            candidates.insert(0, config_root / DEFAULT_CONFIGS.get(trainer_name, ""))
            cause = f"{trainer_directory} has no config file"
        config_path = next(filter(Path.is_file, candidates), None)
        if not config_path:
            raise UTLError(f"{cause}. Pass a config file with --trainer {trainer_name}=FILE.")
        message = "Config file of %s: %s. To change it, pass --trainer %s=FILE"
        logger.info(message, trainer_name, config_path, trainer_name)
        return config_path

    def _call_in_subprocess(self, function: Callable[..., Any], *args: Any) -> Any:
        """A checkout's top-level modules, `datasets` and `clip`, must not enter this process."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, self.script, *args).result()


def _check_keys_are_read(
    keys: Iterable[str], defaults: ConfigValues, trainer_names: Sequence[str]
) -> None:
    for key in keys:
        if key in defaults:
            continue
        if key in get_key_fields() or key.startswith("OPTIM."):
            raise UTLError(f"{key} has no effect on {', '.join(trainer_names)}. Remove the key.")
        parse_keys({key: ""}, defaults)  # raises the unknown-key error, with a suggestion


def _build_experiment(
    trainer: TrainerInfo,
    config_path: Path,
    keys: ConfigValues,
    sweep_point: ConfigValues,
    benchmark_name: str,
) -> ExternalExperiment:
    swept_values = [f"{key}={keys[key]}" for key in sweep_point if key in keys]
    title = ", ".join([trainer.name, *swept_values])
    if BACKBONE_KEY in keys:
        keys[BACKBONE_KEY] = normalize_backbone_name(keys[BACKBONE_KEY])
    score_rule = keys.pop("TEST.SCORE", "mls" if benchmark_name in LARGE_BENCHMARKS else "").lower()
    data = TaskOptions(keys.get("DATASET.NUM_KNOWN", 0), keys.get("DATASET.KNOWN", ""))
    neutral_keys = select_keys(affects_result=False)
    values = read_config(config_path) | keys
    settings = {key: value for key, value in values.items() if key not in neutral_keys}
    paths = [Path(value).expanduser() for value in settings.values() if isinstance(value, str)]
    identity = hash_json([settings, [hash_file(path) for path in paths if os.path.isfile(path)]])
    backbone = settings.get(BACKBONE_KEY, "")
    return ExternalExperiment(
        trainer.name, config_path, keys, trainer.code, title, identity, backbone, score_rule, data
    )
