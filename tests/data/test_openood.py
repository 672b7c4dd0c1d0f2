"""OpenOOD's benchmarks, on a small synthetic copy in its layout."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from tests.conftest import assert_cli_error, find_single_file, invoke_cli
from tests.experiments.synthetic_results import parse_measured_rows
from tests.synthetic_openood import write_openood_cifar
from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS

CIFAR_FAR_SETS = ["mnist", "svhn", "texture", "places365"]
IMAGENET_SETS = ["ssb_hard", "ninco", "inaturalist", "textures", "openimage_o"]


def load_task(name, root):
    return BENCHMARKS[name].make_tasks(root, [0], [1], [1])[0]


@pytest.mark.parametrize(
    ("name", "class_count", "second_class", "outlier_sets"),
    [
        ("openood-cifar10", 10, "automobile", ["cifar100", "tin", *CIFAR_FAR_SETS]),
        ("openood-cifar100", 100, "aquarium fish", ["cifar10", "tin", *CIFAR_FAR_SETS]),
        ("openood-imagenet200", 200, "great white shark", IMAGENET_SETS),
        ("openood-imagenet", 1000, "goldfish", IMAGENET_SETS),
    ],
)
def test_all_classes_are_known_in_label_order(
    data_root, name, class_count, second_class, outlier_sets
):
    task = load_task(name, data_root)
    assert (len(task.known), task.unknown, task.class_names[1]) == (class_count, [], second_class)
    assert list(task.outliers) == outlier_sets
    assert all(Path(image.name).parent.name == task.known[label].id for image, label in task.train)


@pytest.mark.parametrize(
    ("file_name", "content", "pattern"),
    [
        ("test_svhn.txt", None, r"test_svhn\.txt"),
        ("test_svhn.txt", "svhn/absent.jpg -1", r"svhn/absent\.jpg.*images_classic"),
        ("train_cifar10.txt", "cifar10/train/airplane/0020.png 10", "Line 1 .* 0 to 9, got 10"),
        ("train_cifar10.txt", "cifar10/train/airplane/0020.png 0", "9 .* automobile"),
    ],
)
def test_incomplete_data_raises(tmp_path, file_name, content, pattern):
    write_openood_cifar(tmp_path)
    list_file = tmp_path / "benchmark_imglist" / "cifar10" / file_name
    list_file.unlink()
    if content:
        list_file.write_text(content)
    with pytest.raises(UTLError, match=pattern):
        load_task("openood-cifar10", tmp_path)


def test_missing_data_error_has_the_source_and_the_layout(tmp_path):
    with pytest.raises(UTLError, match=r"(?s)Jingkang50/OpenOOD.*benchmark_imglist"):
        load_task("openood-imagenet", tmp_path)


def compute_reference_metrics(scores, rule, set_name):
    """Return AUROC and FPR95 as OpenOOD defines them: the outliers are the positives."""
    is_outlier = np.equal(scores["classes"], set_name)
    mask = is_outlier | (np.array(scores["labels"]) >= 0)
    targets, outlier_scores = is_outlier[mask], -np.array(scores["scores"][rule])[mask]
    fpr, tpr, _ = roc_curve(targets, outlier_scores)
    return 100 * roc_auc_score(targets, outlier_scores), 100 * fpr[tpr >= 0.95][0]


def test_table_has_the_columns_of_the_leaderboard(run_bench, tmp_path):
    write_openood_cifar(tmp_path / "OpenOOD" / "data")
    printed = run_bench(
        "--root", tmp_path, "--method", "coop", dataset="openood-cifar100", shots=1
    ).stdout
    assert all(text in printed for text in ("near mean FPR95 (OpenOOD)", "100 of 9000 test images"))
    command = ["compare", tmp_path / "output", "--groups-only", "--score", "msp"]
    metrics = ["--metric", "auroc", "--metric", "fpr95_unknown_positive"]
    (row,) = parse_measured_rows(invoke_cli(*command, *metrics, "--format", "csv").stdout)
    scores = json.loads(find_single_file(tmp_path / "output", "scores.json").read_text())
    expected = {}
    for group, members in {"near": ["cifar10", "tin"], "far": CIFAR_FAR_SETS}.items():
        aurocs, fprs = zip(
            *(compute_reference_metrics(scores, "msp", name) for name in members), strict=True
        )
        expected[f"openood-cifar100: {group} mean AUROC"] = fmean(aurocs)
        expected[f"openood-cifar100: {group} mean FPR95 (OpenOOD)"] = fmean(fprs)
    actual = {title: float(value) for title, value in row.items() if ":" in title and value}
    assert actual == pytest.approx(expected, abs=1e-4)
    assert "fpr95_unknown_positive" in invoke_cli(*command, "--metric", "fpr95").stdout


def test_groups_only_requires_a_group(run_bench, tmp_path):
    run_bench("--method", "clip")
    assert_cli_error(invoke_cli("compare", tmp_path / "output", "--groups-only"), "--group,")
