"""Evaluate ablations of UTL+ on the finished utl+ runs under OUTPUT_DIR.

No ablation affects the training of the unknown text, so its saved parameters are reused. Prints one
Markdown table per backbone and shot count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import click
from finished_runs import MetricTable

from utl.cache.feature_extractor import FeatureExtractor
from utl.cli.options import DIRECTORY_PATH, report_errors
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.experiments.explaining.run_loader import find_task
from utl.experiments.inference_loop import predict_task
from utl.experiments.results import RESULTS_FILE, read_result
from utl.experiments.run_writer import MODEL_FILE, RUN_MODEL_FORMAT
from utl.experiments.tables.groups import group_runs
from utl.learning.support_set import SupportSet
from utl.methods.base import Method, Problem
from utl.methods.utl_plus import UTLPlus
from utl.metrics import compute_metrics
from utl.training.config_values import load_method_settings
from utl.vocabulary.word_filter import WordFilter

SCORER_ABLATIONS = {
    "without u": ["open"],
    "without z": ["names"],
    "without u and z": ["open", "names"],
    "without the second encoder": ["prototypes_2"],
}
SETTING_ABLATIONS: dict[str, dict[str, Any]] = {
    "without class offsets": {"class_offset": 0.0},
    "with fixed ensemble weights": {"adaptive": False},
}


def build_ablations(problem: Problem, settings: Any) -> Iterator[tuple[str, Method]]:
    """Yield the title and model of the saved `utl+` model, then of each ablation."""
    yield "`utl+`", UTLPlus.build(problem, settings)
    for title, scorer_names in SCORER_ABLATIONS.items():
        model = UTLPlus.build(problem, settings)
        if all(name in model.signals for name in scorer_names):
            for name in scorer_names:
                del model.signals[name]
            model.finalize()
            yield title, model
    for title, overrides in SETTING_ABLATIONS.items():
        yield title, UTLPlus.build(problem, replace(settings, **overrides))


@click.command(help=__doc__)
@click.argument("output_dir", type=DIRECTORY_PATH)
@report_errors()
def main(output_dir: Path) -> None:
    paths = sorted(output_dir.glob(f"*/{UTLPlus.name}/*/*/*/{RESULTS_FILE}"))
    runs = list(map(read_result, paths))
    if not runs:
        raise UTLError(f"Expected utl+ runs under OUTPUT_DIR {output_dir}, found none.")
    if len(group_runs(runs)) > len({(r["dataset"], r["backbone"], r["shots"]) for r in runs}):
        raise UTLError(
            f"The utl+ runs under {output_dir} differ in settings or source hashes. "
            "Pass an OUTPUT_DIR with one configuration."
        )
    load_extractor = cache(
        lambda name, precision: FeatureExtractor(Backbone.load(name, "auto", precision))
    )
    tables: dict[str, MetricTable] = defaultdict(MetricTable)
    for path, run in zip(paths, runs, strict=True):
        state_dict, metadata = RUN_MODEL_FORMAT.read_tensors(path.with_name(MODEL_FILE))
        task = find_task(run, metadata.get("data", {}))
        settings = run["settings"]
        extractor = load_extractor(
            settings["MODEL.BACKBONE.NAME"], settings.get("MODEL.PRECISION", "float32")
        )
        support_set = SupportSet(task.train, extractor, task.seed)
        problem = Problem(task.class_names, support_set, WordFilter(task.unknown), state_dict)
        for title, model in build_ablations(problem, load_method_settings(settings, UTLPlus)):
            task_predictions = predict_task(model, task, extractor)
            metrics = compute_metrics(
                task_predictions.labels,
                task_predictions.predicted_labels,
                task_predictions.scores["sum"],
            )
            tables[f"{run['backbone']}, {run['shots']} shots"].add_run(title, task.dataset, metrics)
    click.echo(
        "\n\n".join(f"{title}\n\n{table.format_markdown()}" for title, table in tables.items())
    )


if __name__ == "__main__":
    main()
