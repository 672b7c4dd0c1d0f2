import json
import os

import pytest
import torch
from torch.testing import assert_close

from tests import synthetic_datasets
from tests.conftest import (
    are_state_dicts_equal,
    find_single_file,
    get_small_overrides,
    invoke_cli,
    load_run_state_dict,
    read_all_results,
)
from tests.problems import make_digit_support_set
from utl.encoders.backbone import Backbone
from utl.learning.batch_source import FRESH_CROPS, BatchConfig, create_batch_source
from utl.methods import get_installed_methods

pytestmark = pytest.mark.gpu


@pytest.fixture
def cifar(tmp_path):
    return synthetic_datasets.write_cifar_folders(tmp_path / "data" / "cifar10", 10)


@pytest.mark.parametrize("method", get_installed_methods())
def test_method_is_deterministic_and_matches_the_cpu(run_bench, cifar, tmp_path, method):
    for output, device in {"cpu": "cpu", "first": "cuda", "second": "cuda"}.items():
        options = ["--method", method, "--root", cifar.parent, "--device", device]
        outcome = run_bench(*options, dataset="cifar10", shots=2, output=output)
        assert outcome.exit_code == 0, outcome.output
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "first"), load_run_state_dict(tmp_path / "second")
    )
    cpu_scores, first_scores, second_scores = (
        json.loads(find_single_file(tmp_path / output, "scores.json").read_text())["scores"]
        for output in ("cpu", "first", "second")
    )
    assert first_scores == second_scores
    rule = read_all_results(tmp_path / "cpu")[0]["score"]
    assert first_scores[rule] == pytest.approx(cpu_scores[rule], rel=0.05, abs=0.05)


def test_fresh_crops_match_the_cpu(weights_file):
    features = []
    for device in ("cpu", "cuda"):
        support_set = make_digit_support_set(Backbone.load(str(weights_file), device), 16)
        source = create_batch_source(support_set, BatchConfig(crops=FRESH_CROPS))
        batches = [batch for epoch in range(2) for batch in source.iter_batches(epoch)]
        features.append(torch.cat([batch.features.cpu() for batch in batches]))
    assert torch.cosine_similarity(*features).min() > 0.999


@pytest.mark.parametrize("method", ["utl+", "utl"])
def test_fit_is_deterministic_and_its_model_runs_on_the_cpu(weights_file, cifar, tmp_path, method):
    options = [
        "--method",
        method,
        "--backbone",
        weights_file,
        "--device",
        "cuda",
        *get_small_overrides(method),
    ]
    scores = []
    for index, device in enumerate(["cuda", "cuda", "cpu"]):
        model = tmp_path / f"model{index}"
        outcome = invoke_cli("fit", cifar / "train", "-o", model, *options, "OPTIM.MAX_EPOCH", 6)
        assert outcome.exit_code == 0, outcome.output
        outcome = invoke_cli(
            "predict", model, cifar / "test", "--device", device, "--format", "json"
        )
        scores.append([row["score"] for row in json.loads(outcome.stdout)])
    assert scores[0] == scores[1]
    assert_close(scores[2], scores[0], rtol=1e-3, atol=1e-2)


@pytest.mark.skipif("COOP" not in os.environ, reason="needs Dassl, and a CoOp clone in $COOP")
def test_dassl_trainer_equals_bench(run_bench, tmp_path):
    for output, options in {"bench": [], "dassl": ["--coop", os.environ["COOP"]]}.items():
        outcome = run_bench("--device", "cuda", *options, shots=16, output=output)
        assert outcome.exit_code == 0, outcome.output
    (bench_result,), (dassl_result,) = (read_all_results(tmp_path / n) for n in ("bench", "dassl"))
    assert dassl_result["cost"]["device"] == torch.cuda.get_device_name()
    assert dassl_result["auroc"] == pytest.approx(bench_result["auroc"], abs=0.01)
