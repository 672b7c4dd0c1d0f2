"""The classifier's commands, and the options that `utl review` and `utl serve` share with them."""

from utl.cli.classifier.evaluation import evaluate
from utl.cli.classifier.export import onnx
from utl.cli.classifier.fitting import calibrate, fit, update
from utl.cli.classifier.options import (
    PATH,
    add_model_options,
    columns_option,
    load_model_from_options,
)
from utl.cli.classifier.prediction import predict

__all__ = [
    "PATH",
    "add_model_options",
    "calibrate",
    "columns_option",
    "evaluate",
    "fit",
    "load_model_from_options",
    "onnx",
    "predict",
    "update",
]
