"""The self-contained HTML report of a fit or of an evaluation."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import jinja2

from utl.classifier.evaluation.charts import draw_charts
from utl.classifier.evaluation.evaluator import METRIC_TITLES, Evaluation
from utl.classifier.model import LabelIssue, Model
from utl.common.errors import UTLError
from utl.common.files import RESOURCES, check_writable, write_atomically

MAX_ISSUES_PER_KIND = 24
MAX_MATRIX_CLASSES = 30  # with more classes, the confusion matrix becomes a list per directory


def check_report_path(path: Path) -> None:
    check_writable(path)
    if path.exists() and path.resolve().suffix.lower() not in (".html", ".htm"):
        raise UTLError(f"--report {path} exists and is not an .html file. Pass another path.")


def write_report(
    path: Path,
    title: str,
    model: Model,
    issues: Sequence[LabelIssue],
    evaluation: Evaluation | None = None,
) -> None:
    """Write each of `issues` beside its nearest training images, and `evaluation` if passed."""
    issues_by_kind = defaultdict[str, list[LabelIssue]](list)
    for issue in issues:
        issues_by_kind[issue.kind].append(issue)
    charts = draw_charts(evaluation) if evaluation else {}
    encoder_names = [_strip_directory(encoder.name) for encoder in model.backbone.image_encoders]
    template = (RESOURCES / "report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=title,
        metadata=model.metadata,
        backbone=" + ".join(encoder_names),
        evaluation=evaluation,
        metric_titles=METRIC_TITLES,
        charts={name: _to_data_url(content, "png") for name, content in charts.items()},
        issues_by_kind=issues_by_kind,
        max_issues=MAX_ISSUES_PER_KIND,
        use_matrix=len(model.metadata.labels) <= MAX_MATRIX_CLASSES,
        embed_thumbnail=lambda image: _to_data_url(model.render_thumbnail(image), "jpeg"),
        embed_frame=lambda image: _to_data_url(model.render_frame(image), "jpeg"),
        find_neighbors=model.find_neighbors,
        get_short_path=lambda image: "/".join(Path(image.display_name).parts[-2:]),
    )
    write_atomically(path, page.encode(errors="replace"))


def _strip_directory(encoder_name: str) -> str:
    """Reduce a weights path to its file name, so that a shared report reveals no local path."""
    is_file = Path(encoder_name.split("@")[-1]).expanduser().is_file()
    return Path(encoder_name).name if is_file else encoder_name


def _to_data_url(content: bytes | None, image_format: str) -> str:
    if content is None:
        return ""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
