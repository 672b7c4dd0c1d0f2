"""Every method and entry point on the simulated GPU. The `gpu` fixture fails on a violation."""

import json
import re
from itertools import product

import pytest

from tests import synthetic_datasets
from tests.conftest import get_small_overrides, invoke_cli, read_all_results
from tests.encoders.conftest import dino, hub, siglip  # noqa: F401
from utl import OpenSetClassifier
from utl.methods import get_installed_methods

SIGLIP = "hf-hub:tiny/siglip"
DINO = "timm:tiny/dino"
GPU_ARGS = ["--device", "cuda", "OPTIM.MAX_EPOCH", 1]


@pytest.fixture
def cifar_directory(tmp_path):
    return synthetic_datasets.write_cifar_folders(tmp_path / "data" / "cifar10", 10)


@pytest.mark.parametrize("method", get_installed_methods())
def test_bench(gpu, run_bench, cifar_directory, tmp_path, method):
    run_bench(
        "--method", method, "--root", cifar_directory.parent, *GPU_ARGS, dataset="cifar10", shots=2
    )
    assert read_all_results(tmp_path / "output")[0]["notes"]["device"].startswith("cuda")


@pytest.mark.parametrize(
    "cli_args", [["INPUT.CROPS", 2], ["INPUT.CROPS", -1], ["--precision", "bfloat16"]]
)
def test_bench_with_crops_or_reduced_precision(gpu, run_bench, cifar_directory, cli_args):
    options = ["--method", "coop", "--root", cifar_directory.parent, *GPU_ARGS, *cli_args]
    assert run_bench(*options, dataset="cifar10", shots=2).exit_code == 0


@pytest.mark.usefixtures("siglip", "dino")
@pytest.mark.parametrize(("method", "encoders"), [("utl+", [SIGLIP, DINO]), ("coop", [SIGLIP])])
def test_bench_on_other_encoders(gpu, run_bench, cifar_directory, method, encoders):
    options = [
        "--method",
        method,
        "--root",
        cifar_directory.parent,
        "--backbone",
        "+".join(encoders),
    ]
    assert run_bench(*options, *GPU_ARGS, dataset="cifar10", shots=2).exit_code == 0


def test_episodes(gpu, weights_file, tmp_path):
    for label, index in product(range(21), range(17)):  # the minimum for meta-training
        path = tmp_path / "pool" / ("train" if index < 2 else "test") / f"class {chr(97 + label)}"
        synthetic_datasets.save_image(
            path / f"{index}.png", synthetic_datasets.make_noise(label, index, size=8)
        )
    methods = [
        "prototypes",
        *(name for name in get_installed_methods(True) if name not in get_installed_methods()),
    ]
    options = [*(f"--method={name}" for name in methods), "--backbone", weights_file, *GPU_ARGS]
    result = invoke_cli(
        "episodes", tmp_path / "pool", 1, "--episodes", 1, "--output", tmp_path, *options
    )
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("method", ["utl+", "coop"])
def test_fit_predict_and_evaluate(gpu, weights_file, cifar_directory, tmp_path, method):
    model_path = tmp_path / "model"
    options = ["--method", method, "--backbone", weights_file]
    for index in range(8):
        synthetic_datasets.save_image(
            tmp_path / "other" / f"{index}.png", synthetic_datasets.make_noise(77, index)
        )
    options += ["--reject", tmp_path / "other"]
    json_args = ["--format", "json", "--top", 2]
    results = [
        invoke_cli(
            "fit",
            cifar_directory / "train",
            "-o",
            model_path,
            *options,
            *GPU_ARGS,
            *get_small_overrides(method),
        ),
        invoke_cli("evaluate", model_path, cifar_directory / "test", "--device", "cuda"),
        invoke_cli(
            "predict", model_path, cifar_directory / "test" / "cat", "--device", "cuda", *json_args
        ),
    ]
    assert [result.exit_code for result in results] == [0, 0, 0], results[0].output
    assert len(json.loads(results[-1].stdout)) == len(list(cifar_directory.glob("test/cat/*")))


def test_fast_predictions(gpu, weights_file, other_weights_file, cifar_directory, tmp_path):
    pair_args = ["--backbone", f"{weights_file}+{other_weights_file}", "--method", "prototypes"]
    invoke_cli(
        "fit", cifar_directory / "train", "-o", tmp_path / "model", *pair_args, "--device", "cuda"
    )
    result = invoke_cli(
        "predict", tmp_path / "model", cifar_directory / "test", "--fast", "--device", "cuda"
    )
    assert result.exit_code == 0, result.output
    # The log line of the cascade names the second encoder before the first.
    assert re.search(f"{other_weights_file.name}.*{weights_file.name}", result.stderr)


def test_classifier(gpu, weights_file, cifar_directory):
    classifier = OpenSetClassifier("prototypes", backbone=weights_file, device="cuda")
    images = sorted(cifar_directory.glob("test/cat/*"))
    features = classifier.fit(cifar_directory / "train").transform(images)
    assert classifier.score_samples(features) == pytest.approx(classifier.score_samples(images))


@pytest.mark.usefixtures("siglip", "dino")
@pytest.mark.parametrize("gpu", ["mps"], indirect=True)
def test_mps_is_selected_only_for_the_image_towers(
    gpu, run_bench, cifar_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    model_path = tmp_path / "model"
    pair_args = ["--backbone", f"{SIGLIP}+{DINO}"]
    patch_method_args = ["--method", "locoop", "--root", cifar_directory.parent, "--device", "mps"]
    results = [
        invoke_cli(
            "fit",
            cifar_directory / "train",
            "-o",
            model_path,
            *pair_args,
            "OPTIM.MAX_EPOCH",
            1,
            *get_small_overrides("utl+"),
        ),
        invoke_cli("predict", model_path, cifar_directory / "test" / "cat"),
        run_bench(*patch_method_args, "OPTIM.MAX_EPOCH", 1, dataset="cifar10", shots=2),
    ]
    for result in results:
        assert result.exit_code == 0, result.output
        assert "mps" in result.stderr
