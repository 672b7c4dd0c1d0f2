"""Process-wide setup. The first registration runs it, so it is the same for every entry point."""

from __future__ import annotations

import logging
import sys
from functools import cache
from types import TracebackType
from typing import Any

import dassl.engine
from dassl.config import cfg_default
from yacs.config import CfgNode

import utl_dassl
from utl.common.errors import UTLError, make_choice_error
from utl.experiments.source_hashes import track_opened_files
from utl_dassl.clip_loading import patch_clip_loading
from utl_dassl.compatibility_patches import (
    patch_for_external_trainer,
    patch_warmup_scheduler,
    replace_function,
)
from utl_dassl.config_node import declare_keys
from utl_dassl.evaluator import OpenSetEvaluator
from utl_dassl.external_trainer import CheckpointGuard
from utl_dassl.ignored_code import reject_ignored_code
from utl_dassl.plugin_keys import get_plugin_keys
from utl_dassl.trainer import MethodTrainer


@cache
def prepare_process() -> None:
    """Add the plugin's keys to Dassl's default config, set up logging, and patch Dassl."""
    track_opened_files()
    _configure_logging()
    _install_exception_hook()
    declare_keys(cfg_default, get_plugin_keys())
    patch_clip_loading()
    patch_warmup_scheduler()
    _patch_trainer_factory()


class _PrintHandler(logging.Handler):
    """Prints each record, as Dassl's log.txt is a copy of `sys.stdout`."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage())


def _configure_logging() -> None:
    """Print the records of the `utl` logger, unless the host program has given it a handler."""
    if logging.root.manager.disable == logging.WARNING:  # a side effect of importing Dassl
        logging.disable(logging.NOTSET)
    logger = logging.getLogger("utl")
    if not logger.handlers:
        logger.addHandler(_PrintHandler())
        logger.setLevel(logger.level or logging.INFO)


def _install_exception_hook() -> None:
    """Report an uncaught `UTLError` without a traceback."""
    previous_hook = sys.excepthook

    def report_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, UTLError):
            print(f"Error: {error}", file=sys.stderr)
        else:
            previous_hook(error_type, error, traceback)

    sys.excepthook = report_exception


def _patch_trainer_factory() -> None:
    """Wrap `dassl.engine.build_trainer`, which train.py calls after all its imports."""
    original = dassl.engine.build_trainer

    def build_trainer(cfg: CfgNode) -> Any:
        utl_dassl.register()  # only now, so that the checkout's classes take precedence
        patch_clip_loading()
        registry = dassl.engine.TRAINER_REGISTRY
        if cfg.TRAINER.NAME not in registry.registered_names():
            raise make_choice_error("trainer", cfg.TRAINER.NAME, registry.registered_names())
        if issubclass(registry.get(cfg.TRAINER.NAME), MethodTrainer):
            reject_ignored_code(registry.get(cfg.TRAINER.NAME))
            return original(cfg)
        patch_for_external_trainer(cfg)
        trainer = original(cfg)
        if isinstance(getattr(trainer, "evaluator", None), OpenSetEvaluator):
            CheckpointGuard(trainer)
        return trainer

    replace_function(original, build_trainer)
