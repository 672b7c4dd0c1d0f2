import json
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.covariance import LedoitWolf
from torch.nn import functional

from tests.conftest import (
    are_state_dicts_equal,
    assert_cli_error,
    find_single_file,
    invoke_cli,
    load_run_state_dict,
    read_all_results,
)
from utl.cache.feature_extractor import FeatureExtractor
from utl.common.timer import pause_timer
from utl.data.benchmarks import BENCHMARKS
from utl.encoders.backbone import Backbone
from utl.experiments.bench import run_all
from utl.experiments.experiment import make_experiments
from utl.experiments.planning import list_runs
from utl.experiments.predictions import Predictions
from utl.experiments.resource_monitor import ResourceMonitor
from utl.methods.coop import CoOp
from utl.scores import compute_distance_scores

CPU = torch.device("cpu")


@pytest.mark.parametrize("shots", [1, 2, 5, 200])
def test_distance_scores_match_scipy_and_scikit_learn(shots):
    torch.manual_seed(shots)
    labels = torch.arange(4).repeat(shots)
    std = torch.linspace(0.1, 1, 32)
    train = functional.normalize(3 + torch.randn(4, 32)[labels] + std * torch.randn(4 * shots, 32))
    test = functional.normalize(3 + torch.randn(50, 32))
    actual = compute_distance_scores(train, labels, test.split(16))
    assert actual["knn"] == pytest.approx(1 - cdist(test, train, "cosine").min(axis=1), abs=1e-6)
    means = torch.stack([train[labels == label].mean(dim=0) for label in range(4)])
    precision = 1e9 * np.eye(32)
    if shots > 1:
        precision = (
            LedoitWolf(assume_centered=True).fit((train - means[labels]).double()).precision_
        )
    expected = cdist(test, means, "mahalanobis", VI=precision).min(axis=1) ** 2
    assert actual["mahalanobis"] == pytest.approx(-expected, rel=1e-3)


def test_energy_is_added_unless_the_method_returns_it():
    logits = torch.randn(6, 3)
    without_energy = Predictions()
    with_energy = Predictions()
    for batch in logits.split(4):
        without_energy.add_batch([0] * len(batch), batch, {"own": batch[:, 0]})
        with_energy.add_batch([0] * len(batch), batch, {"energy": batch[:, 0]})
    assert without_energy.scores["energy"] == pytest.approx(logsumexp(logits.double(), axis=1))
    assert (without_energy.post_hoc_rules, with_energy.post_hoc_rules) == (["energy"], [])
    assert with_energy.scores == {"energy": without_energy.scores["own"]}


@pytest.mark.parametrize("method", ["mcm", "gl-mcm"])
def test_knn_scores_are_in_task_order(run_bench, backbone, tmp_path, method):
    run_bench("--method", method)
    (task,) = BENCHMARKS["digits"].make_tasks("", [0], [4], [1])
    train, test = (
        FeatureExtractor(backbone).get_cached_features([s.image for s in p])
        for p in (task.train, task.test)
    )
    scores = json.loads(find_single_file(tmp_path / "output", "scores.json").read_text())["scores"]
    assert scores["knn"] == pytest.approx((test @ train.T).amax(dim=1).tolist(), abs=1e-3)


def test_rescoring_needs_no_training_and_matches_a_direct_run(run_bench, tmp_path, monkeypatch):
    run_bench("--method", "coop", "TEST.SCORE", "mahalanobis", output="direct")
    log = run_bench("--method", "coop", "--sweep", "TEST.SCORE=msp,energy").stderr
    assert log.count("running") == 1
    monkeypatch.setattr(CoOp, "loss", None)
    assert run_bench("--method", "coop", "TEST.SCORE", "mahalanobis").exit_code == 0
    assert "already done" in run_bench("--method", "coop", "TEST.SCORE", "Mahalanobis").stderr
    assert len(read_all_results(tmp_path / "output")) == 3
    copy = find_single_file(tmp_path / "output", "*shots_mahalanobis")
    (copied,), (direct,) = read_all_results(copy), read_all_results(tmp_path / "direct")
    assert copied | {"cost": 0, "files": 0} == direct | {"cost": 0, "files": 0}
    assert are_state_dicts_equal(
        load_run_state_dict(copy), load_run_state_dict(tmp_path / "direct")
    )
    table = invoke_cli("compare", tmp_path / "direct", "--score", "knn").stdout
    assert f"{direct['by_score']['knn']['auroc']:.2f}" in table


def test_cost_records_parameters_batch_size_and_encoding_phases(run_bench, tmp_path):
    run_bench("--method", "clip", "--method", "coop", "--method", "linear-mls", splits=[0, 1])
    run_bench("--method", "coop", "INPUT.CROPS", -1, output="fresh")
    costs = [run["cost"] for run in read_all_results(tmp_path / "output")[::2]]
    actual = [(cost["parameters"], cost["runs_in_batch"], cost["image_encoder"]) for cost in costs]
    assert actual == [(0, 1, []), (16 * 128, 2, []), (6 * 32 + 6, 1, [])]
    assert all(cost["train_seconds"] > 0 and cost["test_milliseconds"] > 0 for cost in costs)
    assert read_all_results(tmp_path / "fresh")[0]["cost"]["image_encoder"] == ["train"]


@pytest.fixture
def memory_snapshots(monkeypatch):
    """Per run: the names of the live backbones, and how many of their towers are built."""
    backbones = weakref.WeakSet()
    snapshots = []
    initialize_backbone = Backbone.__init__
    initialize_monitor = ResourceMonitor.__init__

    def track_backbone(backbone, *arguments):
        initialize_backbone(backbone, *arguments)
        backbones.add(backbone)

    def record_snapshot(monitor, *arguments):
        names = [Path(backbone.name).stem for backbone in backbones]
        tower_count = sum(
            "tower" in vars(encoder)
            for backbone in backbones
            for encoder in (backbone.text, *backbone.image_encoders)
        )
        snapshots.append((names, tower_count))
        initialize_monitor(monitor, *arguments)

    monkeypatch.setattr(Backbone, "__init__", track_backbone)
    monkeypatch.setattr(ResourceMonitor, "__init__", record_snapshot)
    return snapshots


def test_backbone_loads_once_and_each_method_starts_without_towers(run_bench, memory_snapshots):
    outcome = run_bench("--method", "coop", "--method", "clip", "--method", "prototypes")
    assert outcome.stderr.count("Loading") == 1
    assert memory_snapshots == [(["tiny"], 0)] * 3


def test_backbone_of_another_method_is_freed(
    weights_file, other_weights_file, tmp_path, memory_snapshots
):
    experiments = [
        *make_experiments(["clip"], "digits", ["MODEL.BACKBONE.NAME", str(weights_file)]),
        *make_experiments(["mcm"], "digits", ["MODEL.BACKBONE.NAME", str(other_weights_file)]),
    ]
    run_all(list_runs(experiments, BENCHMARKS["digits"], "", [0], [1], [1]), tmp_path / "output")
    assert memory_snapshots == [(["tiny"], 0), (["other"], 0)]


def test_run_is_not_rescored_from_a_failed_run(run_bench, tmp_path):
    outcome = run_bench("--method", "coop", "--sweep", "TEST.SCORE=msp,mls", "OPTIM.LR", 1e30)
    assert_cli_error(outcome, "2 of 2", "TEST.SCORE=msp", "TEST.SCORE=mls")
    assert not read_all_results(tmp_path / "output")


def test_timing_excludes_paused_intervals(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    monitor = ResourceMonitor(CPU)
    now = 0
    with monitor.time_phase("test"):
        now += 2
        with pause_timer(), pause_timer():
            now += 50
    assert monitor.get_cost(test_images=500)["test_milliseconds"] == pytest.approx(4)


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is measured only on Linux")
def test_peak_memory_excludes_earlier_runs():
    first = ResourceMonitor(CPU)
    block = torch.ones(100_000_000)
    first.sample_memory()
    del block
    assert (
        first.get_cost()["peak_megabytes"] > ResourceMonitor(CPU).get_cost()["peak_megabytes"] + 300
    )
