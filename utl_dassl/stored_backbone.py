"""Loading the backbone as it was for the checkpoint that this process evaluates or resumes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from yacs.config import CfgNode

from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.experiments import dassl_checkpoints
from utl.training.run_config import RunConfig


def load_checkpoint_backbone(cfg: CfgNode, run_config: RunConfig) -> Backbone:
    """Load the configured backbone, with the hub commit and the fingerprint of the checkpoint."""
    run = _read_run_record(_get_model_directory() or cfg.RESUME or cfg.OUTPUT_DIR)
    if not run:
        return run_config.load_backbone()
    name = run_config.backbone
    if name == run["backbone"]:
        name = run.get("pinned_backbone") or name
    return Backbone.load(name, run_config.device, run_config.precision, run["settings"]["WEIGHTS"])


def _get_model_directory() -> str:
    """Return --model-dir. train.py passes it to the trainer only after the backbone is loaded."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model-dir", default="")
    return str(parser.parse_known_args(sys.argv[1:])[0].model_dir)


def _read_run_record(directory: str) -> Mapping[str, Any]:
    """Return the `run` field of the latest checkpoint in `directory`, or {} if there is none."""
    if file_name := dassl_checkpoints.find_latest_file_name(directory):
        with suppress(UTLError):  # the trainer reports it when it loads the checkpoint
            path = dassl_checkpoints.get_checkpoint_path(directory, file_name)
            return dict(dassl_checkpoints.load_checkpoint(path)["run"])
    return {}
