"""In-memory patches that let a checkout's own trainers run on current PyTorch, NumPy and Python."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import dassl.data.data_manager
import dassl.optim
import dassl.utils
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from yacs.config import CfgNode

from utl.common.torch_pickle import load_without_objects
from utl.images.image_ref import ImageRef
from utl.methods.settings import LR_SCHEDULERS, WARMUP_TYPES, OptimiserSettings
from utl.training.config_values import replace_from_config_values
from utl.training.optimizers import build_scheduler
from utl_dassl.clip_loading import register_backbone
from utl_dassl.data_loading import build_reproducible_loader, replace_forkserver_with_fork

DEFAULT_TEMPLATE = "a photo of a {}."


def replace_function(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Rebind `original` in every imported module, as `from dassl... import name` copies it."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)


def patch_warmup_scheduler() -> None:
    """Replace Dassl's warm-up schedulers, which cannot be built, loaded or resumed.

    The replacement yields the same learning rates.
    """
    original = dassl.optim.build_lr_scheduler

    def build_lr_scheduler(optimizer: torch.optim.Optimizer, optim_cfg: CfgNode) -> Any:
        is_supported = (
            optim_cfg.LR_SCHEDULER in LR_SCHEDULERS and optim_cfg.WARMUP_TYPE in WARMUP_TYPES
        )
        if is_supported and optim_cfg.WARMUP_EPOCH > 0:
            return build_scheduler(
                optimizer, replace_from_config_values(OptimiserSettings(), optim_cfg, "")
            )
        return original(optimizer, optim_cfg)

    replace_function(original, build_lr_scheduler)


def patch_for_external_trainer(cfg: CfgNode) -> None:
    """Call it after the checkout's modules are imported, and before its trainer is built."""
    register_backbone(cfg.MODEL.BACKBONE.NAME)
    _add_zero_shot_template(cfg)
    replace_forkserver_with_fork()
    _patch_sample_loading()
    _patch_loader_factory()
    if not (cfg.USE_CUDA and torch.cuda.is_available()):
        # float16 is several times slower on a CPU, and some trainers use it regardless of PREC.
        torch.Tensor.half = torch.Tensor.float  # type: ignore[method-assign]
        torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # type: ignore[method-assign]
        print("Running on the CPU: Tensor.half() returns float32, and Tensor.cuda() is a no-op.")


@contextmanager
def read_only_tensors() -> Iterator[None]:
    """Let Dassl's `load_checkpoint` skip the scheduler objects, which `torch.load` rejects.

    Checkpoints that were written without the plugin have them. An evaluation does not need them.
    """
    original = dassl.utils.load_checkpoint

    def load_checkpoint(fpath: str) -> dict[str, Any]:
        return load_without_objects(fpath)

    replace_function(original, load_checkpoint)
    try:
        yield
    finally:
        replace_function(load_checkpoint, original)


def read_image(path: str) -> Image.Image:
    """Decode as UTL's trainers do. Dassl's `read_image` ignores the EXIF orientation."""
    return ImageRef(path).open()


@cache
def _patch_sample_loading() -> None:
    """Apply the patches that `DatasetWrapper.__getitem__` needs. Also runs in each worker."""
    replace_function(dassl.utils.read_image, read_image)
    vars(np)["int"] = int  # Dassl's AutoAugment and RandAugment use this removed alias


@cache
def _patch_loader_factory() -> None:
    original = dassl.data.data_manager.build_data_loader

    def build_data_loader(*args: Any, **kwargs: Any) -> DataLoader[Any]:
        return build_reproducible_loader(original(*args, **kwargs), _patch_sample_loading)

    replace_function(original, build_data_loader)


def _add_zero_shot_template(cfg: CfgNode) -> None:
    """`ZeroshotCLIP` raises KeyError for a dataset name that `CUSTOM_TEMPLATES` lacks."""
    for module_name, module in list(sys.modules.items()):
        if module_name.endswith(".zsclip") and hasattr(module, "CUSTOM_TEMPLATES"):
            templates = module.CUSTOM_TEMPLATES
            base_template = templates.get(cfg.DATASET.BASE, DEFAULT_TEMPLATE)
            templates.setdefault(cfg.DATASET.NAME, base_template)
