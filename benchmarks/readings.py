"""Evaluate each scoring rule for UTL's two contexts on the finished utl runs under OUTPUT_DIR.

The paper's supplement does not specify which context computes MLS, or which predicts the class for
OSCR. Prints a Markdown table.
"""

from __future__ import annotations

from pathlib import Path

import click
import torch
from finished_runs import MetricTable, load_finished_runs

from utl.cli.options import DIRECTORY_PATH, report_errors, root_option
from utl.methods.utl import UTL
from utl.metrics import compute_metrics
from utl.scores import decide
from utl.training.config_values import load_method_settings

# (context that predicts the class, context that computes the score, score name)
SCORING_RULES = [
    ("closed", "open", "msp"),
    ("open", "open", "msp"),
    ("closed", "open", "mls"),
    ("closed", "closed", "mls"),
]


@click.command(help=__doc__)
@click.argument("output_dir", type=DIRECTORY_PATH)
@click.option("--shots", default=16, show_default=True)
@root_option
@report_errors()
@torch.no_grad()
def main(output_dir: Path, shots: int, root: str) -> None:
    table = MetricTable()
    for task, problem, settings in load_finished_runs(output_dir, UTL, shots, root):
        extractor = problem.shots.feature_extractor
        model = UTL.build(problem, load_method_settings(settings, UTL))
        features = extractor.get_cached_features([sample.image for sample in task.test])
        closed, open_ = (
            model.backbone.logits(features, text_features.cpu())
            for text_features in model.text_features()
        )
        logits = {"closed": closed, "open": open_}
        labels = [sample.label for sample in task.test]
        for class_context, score_context, rule in SCORING_RULES:
            predictions = logits[class_context][:, : closed.shape[1]].argmax(dim=1)
            scores = decide(closed, logits[score_context]).scores[rule]
            title = f"class: {class_context} context, {rule.upper()}: {score_context} context"
            table.add_run(title, task.dataset, compute_metrics(labels, predictions, scores))
    click.echo(table.format_markdown())


if __name__ == "__main__":
    main()
