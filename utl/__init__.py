"""Few-shot open-set recognition with frozen encoders, such as CLIP, SigLIP 2 and DINOv2.

Everywhere in this package a score is higher for known images, and an unknown image has label -1.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from utl import metrics
from utl.common.errors import UTLError

if TYPE_CHECKING:
    from utl.classifier.estimator import OpenSetClassifier
    from utl.experiments.explaining.stored_run import load_run

__all__ = ["OpenSetClassifier", "UTLError", "load_run", "metrics"]
__version__ = "0.4.0"

# These are imported on first use, because they import PyTorch.
_LAZY_MODULES = {
    "OpenSetClassifier": "utl.classifier.estimator",
    "load_run": "utl.experiments.explaining.stored_run",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'utl' has no attribute '{name}'")
    return getattr(import_module(_LAZY_MODULES[name]), name)
