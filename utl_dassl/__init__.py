"""UTL as a plugin for Dassl and CoOp. Importing this package imports neither Dassl nor PyTorch.

To enable it in a `train.py`, add `import utl_dassl`, and call `utl_dassl.extend_cfg(cfg)` after
the checkout's `extend_cfg(cfg)`.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from utl.common.errors import UTLError

if TYPE_CHECKING:
    from yacs.config import CfgNode

__all__ = ["extend_cfg", "patch_clip", "register"]

# The modules that define the registered classes. Users may copy them into a checkout.
PLUGIN_MODULES = (
    "datasets.open_benchmarks",
    "datasets.open_split",
    "trainers.open_evaluator",
    "trainers.open_methods",
    "trainers.open_trainer",
    "trainers.utl",
)
CLONE_COMMAND = "git clone https://github.com/KaiyangZhou/Dassl.pytorch ../Dassl.pytorch"


def extend_cfg(cfg: CfgNode, *methods: str | type) -> None:
    """Register the plugin, and add its config keys to `cfg`.

    Each of `methods` is a FILE.py, a module name or a class. Installed methods need not be listed.
    """
    register()

    from utl_dassl.config_node import declare_keys
    from utl_dassl.plugin_keys import get_plugin_keys
    from utl_dassl.registration import add_methods

    add_methods(*methods)
    declare_keys(cfg, get_plugin_keys())


def register() -> None:
    """Register the trainers, the datasets and the evaluator with Dassl. Idempotent."""
    import_dassl("dassl.engine")
    for module_name in PLUGIN_MODULES:
        importlib.import_module(f"{__name__}.{module_name}")


def patch_clip() -> None:
    """Make `clip.load` work without TorchScript. Call it after `import clip`. Needs no Dassl."""
    from utl_dassl.clip_loading import patch_clip_loading

    patch_clip_loading()


def import_dassl(module_name: str) -> None:
    """Import a module of Dassl, from the clone in $DASSL if that variable is set."""
    _add_dassl_clone_to_path()
    disabled_level = logging.root.manager.disable  # importing Dassl disables levels below ERROR
    try:
        importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "dassl":
            raise UTLError(
                "Cannot import 'dassl'. Clone it, and set DASSL to the clone:\n"
                f"  {CLONE_COMMAND}\n"
                "  export DASSL=../Dassl.pytorch"
            ) from error
        raise UTLError(
            f"Dassl imports '{error.name}', which is not installed. In UTL's directory, run: "
            'pip install ".[dassl]"'
        ) from error
    finally:
        logging.disable(disabled_level)


def _add_dassl_clone_to_path() -> None:
    """Dassl is pure Python, and its setup.py fails from Python 3.13 on, so it is not installed."""
    variable_value = os.environ.get("DASSL")
    if not variable_value or sys.modules.get("dassl"):
        return
    clone_directory = Path(variable_value).expanduser().resolve()
    if not (clone_directory / "dassl" / "__init__.py").is_file():
        raise UTLError(
            f"DASSL is '{variable_value}', which has no dassl/__init__.py. Set it to the root "
            f"directory of a clone:\n  {CLONE_COMMAND}"
        )
    sys.path.insert(0, str(clone_directory))
