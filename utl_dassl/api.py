"""The public API of the plugin. These names are stable across releases.

The files in trainers/ and datasets/ import nothing else from UTL, so copies of them keep working
after an upgrade. docs/dassl.md describes each name.
"""

from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS
from utl.encoders.backbone import Backbone
from utl.methods import get_method
from utl_dassl.dataset_adapters import BenchmarkDataset, FolderDataset, SplitDataset
from utl_dassl.evaluator import OpenSetEvaluator
from utl_dassl.registration import (
    add_methods,
    register_benchmarks,
    register_dataset,
    register_evaluator,
    register_trainer,
    register_trainers,
)
from utl_dassl.trainer import MethodTrainer

__all__ = [
    "BENCHMARKS",
    "Backbone",
    "BenchmarkDataset",
    "FolderDataset",
    "MethodTrainer",
    "OpenSetEvaluator",
    "SplitDataset",
    "UTLError",
    "add_methods",
    "get_method",
    "register_benchmarks",
    "register_dataset",
    "register_evaluator",
    "register_trainer",
    "register_trainers",
]
