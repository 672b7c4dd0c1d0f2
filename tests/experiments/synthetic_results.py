"""Synthetic run results, and the source of a fast user-defined method."""

import csv

from utl.experiments.results import RESULTS_FILE, RESULTS_FORMAT
from utl.experiments.tables.comparison import render_comparison

DEFAULTS = {"OPTIM.LR": 1, "OPTIM.MAX_EPOCH": 50, "TRAINER.UTL.SMOOTHING": 0.1}
USER_METHOD_SOURCE = '''
"""The nearest class mean."""
from dataclasses import dataclass

import torch

from helper import SIGN
from utl.methods.base import Method
from utl.scores import decide


@dataclass(frozen=True)
class Settings:
    scale: float = 10.0


class Means(Method):
    name = "means"
    trainer = "Means"
    Settings = Settings

    def __init__(self, backbone, problem, settings):
        super().__init__(backbone, problem, settings)
        (batch,) = problem.shots.centres()
        classes = range(len(problem.class_names))
        means = torch.stack([batch.features[batch.labels == k].mean(dim=0) for k in classes])
        self.register_buffer("means", means)

    def classifier(self):
        return lambda x: decide(-SIGN * self.settings.scale * torch.cdist(x, self.means))
'''


def write_user_method(directory):
    directory.mkdir(exist_ok=True)
    (directory / "helper.py").write_text("SIGN = 1\n")
    (directory / "means.py").write_text(USER_METHOD_SOURCE)
    return directory / "means.py"


def make_result(value=80.0, **changes):
    """Return the content of a results.json in which every metric is `value`."""
    scores = dict.fromkeys(("accuracy", "auroc", "oscr", "fpr95"), value)
    defaults = {
        "dataset": "tinyimagenet",
        "shots": 16,
        "split": 0,
        "seed": 1,
        "collection": "c",
        "method": "utl",
        "door": "bench",
        "backbone": "ViT-B/16",
        "settings": DEFAULTS,
        "defaults": {"method": DEFAULTS, "benchmark": {}},
        "code": "3f9a12c0ffee",
        "score": "msp",
        "augmentation": "centre crop",
        "fingerprint": "f0",
    }
    return defaults | scores | {"by_score": {"msp": scores}} | changes


def make_split_results(values, **changes):
    """Return one result per entry of `values`, on splits 0, 1, ..."""
    seed = changes.get("seed", 1)
    return [
        make_result(value, split=split, fingerprint=f"f{split}-{seed}", **changes)
        for split, value in enumerate(values)
    ]


def write_results(directory, results):
    """Write each of `results` as a run under `directory`, and return `directory`."""
    for index, result in enumerate(results):
        RESULTS_FORMAT.write_json(directory / str(index) / RESULTS_FILE, result)
    return directory


def override_settings(**values):
    """Return DEFAULTS with `values` applied, each named by its key's last component."""
    return {key: values.get(key.rpartition(".")[2], value) for key, value in DEFAULTS.items()}


def parse_measured_rows(table):
    """Parse a CSV table, and drop its published rows."""
    return [row for row in csv.DictReader(table.splitlines()) if "published" not in row["Method"]]


def render_measured_rows(results, **options):
    return parse_measured_rows(render_comparison(results, "csv", **options))
