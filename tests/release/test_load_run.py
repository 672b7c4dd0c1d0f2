"""`utl.load_run` opens the runs and the checkpoints of every release."""

import json
from pathlib import Path

import pytest

import utl
from utl.cache.feature_extractor import FeatureExtractor
from utl.data.benchmarks import BENCHMARKS
from utl.experiments.inference_loop import predict_task

FIXTURES = Path(__file__).parent
RUN_DIRECTORIES = sorted(
    path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("results.json")
)


@pytest.mark.parametrize("relative_path", RUN_DIRECTORIES)
def test_a_loaded_run_reproduces_its_scores(relative_path, clip_backbone):
    directory = FIXTURES / relative_path
    result = json.loads((directory / "results.json").read_text())
    model = utl.load_run(directory, backbone=clip_backbone, device="cpu")
    (task,) = BENCHMARKS["digits"].make_tasks("", [result["split"]], [4], [result["seed"]])
    actual = predict_task(model, task, FeatureExtractor(model.backbone), 100).scores
    expected = json.loads((directory / "scores.json").read_text())["scores"]
    rule = result["score"]
    assert sorted(actual[rule]) == pytest.approx(sorted(expected[rule]), rel=1e-3, abs=1e-3)
