import errno
import itertools
import json
import os
import shutil

import pytest
import torch

from tests import synthetic_datasets
from tests.conftest import (
    PROJECT_ROOT,
    are_state_dicts_equal,
    assert_cli_error,
    find_single_file,
    invoke_cli,
    load_run_state_dict,
    read_all_results,
)
from tests.own_methods import BATCH_COUNTER_METHOD, write_file
from utl import metrics
from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS
from utl.methods import get_installed_methods
from utl.vocabulary.word_filter import WordFilter


@pytest.mark.parametrize("method", get_installed_methods())
def test_run_writes_log_model_scores_and_results(run_bench, tmp_path, method):
    cli_result = run_bench("--method", method)
    run_directory = find_single_file(tmp_path / "output", "results.json").parent
    dataset, name, config, _, run = run_directory.relative_to(tmp_path / "output").parts
    assert (dataset, name, run) == ("digits", method, "split0_seed1")
    assert config.endswith("_4shots")

    (result,) = read_all_results(run_directory)
    scores = json.loads((run_directory / "scores.json").read_text())
    recomputed = metrics.compute_metrics(
        scores["labels"], scores["predictions"], scores["scores"][result["score"]]
    )
    assert recomputed == {metric: result[metric] for metric in metrics.METRICS}
    assert len(scores["images"]) == 200
    assert [len(names) for names in result["chosen_shots"].values()] == [4] * 6
    after_training = (run_directory / "log.txt").read_text().partition("\nFinish training\n")[2]
    assert f"* auroc: {result['auroc']:.2f}%" in after_training
    assert f"{result['oscr']:.2f}" in cli_result.stdout
    assert (run_directory / "model.safetensors").exists()


@pytest.mark.parametrize("method", ["utl", "coop"])
def test_training_lowers_the_loss(run_bench, tmp_path, method):
    run_bench("--method", method, "OPTIM.MAX_EPOCH", 20)
    lines = find_single_file(tmp_path / "output", "log.txt").read_text().splitlines()
    losses = [float(line.split()[3]) for line in lines if line.startswith("epoch")]
    assert len(losses) == 20
    assert losses[-1] < losses[10] < losses[4] < losses[0]


@pytest.mark.parametrize("crops", [0, 2, -1])
def test_seed_determines_result_with_cold_or_warm_store(run_bench, tmp_path, crops):
    for output, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_bench("--seed", seed, "INPUT.CROPS", crops, output=output)
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "a"), load_run_state_dict(tmp_path / "b")
    )
    (cold,), (warm,) = read_all_results(tmp_path / "a"), read_all_results(tmp_path / "b")
    assert cold | {"cost": None} == warm | {"cost": None}
    assert not are_state_dicts_equal(
        load_run_state_dict(tmp_path / "a"), load_run_state_dict(tmp_path / "c")
    )


@pytest.mark.parametrize("method", ["utl", "utl+", "id-like", "cpn"])
def test_unknown_and_test_images_affect_no_learned_weight(
    run_bench, tmp_path, cache_directory, method
):
    dataset_directory = synthetic_datasets.write_cifar_folders(tmp_path / "data" / "cifar10", 10)
    run_bench("--root", tmp_path / "data", "--method", method, dataset="cifar10", output="before")
    known = BENCHMARKS["cifar10"].splits[0]["known"]
    for index, path in enumerate(dataset_directory.rglob("*.png")):
        if path.parent.name not in known or path.parts[-3] == "test":
            synthetic_datasets.save_image(path, synthetic_datasets.make_noise(index))
    shutil.rmtree(cache_directory)
    run_bench("--root", tmp_path / "data", "--method", method, dataset="cifar10", output="after")
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "before"), load_run_state_dict(tmp_path / "after")
    )
    (before,), (after,) = (
        read_all_results(tmp_path / "before"),
        read_all_results(tmp_path / "after"),
    )
    assert before["fingerprint"] != after["fingerprint"]


def test_rerun_skips_finished_runs_and_repeats_crashed_runs(run_bench, tmp_path):
    first = run_bench(splits=(0, 1, 2))
    files = sorted((tmp_path / "output").rglob("results.json"))
    files[1].unlink()
    files[2].write_text('{"format_ver')
    second = run_bench(splits=(0, 1, 2))
    assert (second.stderr.count("already done"), second.stderr.count("running")) == (1, 2)
    assert second.stdout == first.stdout


def test_changed_settings_weights_or_data_invalidate_a_run(run_bench, tmp_path, weights_file):
    dataset_directory = synthetic_datasets.write_cifar_folders(tmp_path / "data" / "cifar10", 10)
    file = shutil.copy(weights_file, tmp_path / "clip.safetensors")

    def is_rerun(*arguments):
        arguments = (
            "--root",
            dataset_directory.parent,
            "--backbone",
            file,
            "--method",
            "coop",
            *arguments,
        )
        return "running" in run_bench(*arguments, dataset="cifar10", shots=5).stderr

    assert is_rerun()
    assert not is_rerun("DATALOADER.NUM_WORKERS", 1)
    assert is_rerun("optim.lr", 1e-3)
    assert is_rerun("TRAINER.OPENCOOP.N_CTX", 4)
    synthetic_datasets.save_image(
        next(dataset_directory.glob("train/frog/*")), synthetic_datasets.make_noise(1)
    )
    assert is_rerun()
    synthetic_datasets.save_image(
        next(dataset_directory.glob("test/cat/*")), synthetic_datasets.make_noise(2)
    )
    assert is_rerun()
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    assert is_rerun()
    assert len(read_all_results(tmp_path / "output")) == 5


def test_encode_caches_all_features_of_a_run(run_bench, weights_file, monkeypatch):
    assert (
        "224 images"
        in invoke_cli(
            "encode", "digits", "--shots", 4, "--split", 0, "--backbone", weights_file
        ).stdout
    )
    monkeypatch.setattr(
        FeatureExtractor, "encode_pixels", lambda *_: pytest.fail("encoded an image")
    )
    assert run_bench().exit_code == 0


@pytest.mark.parametrize("method", ["utl", "utl+", "locoop", "arpl"])
def test_streamed_and_resident_features_train_the_same_weights(
    run_bench, tmp_path, monkeypatch, method
):
    synthetic_datasets.write_cifar_folders(tmp_path / "cifar10", 10)
    arguments = ("--root", tmp_path, "--method", method)
    run_bench(*arguments, dataset="cifar10", shots="all", output="held")
    monkeypatch.setattr("utl.learning.batch_source.MAX_RESIDENT_BYTES", 0)
    run_bench(*arguments, dataset="cifar10", shots="all", output="streamed")
    assert are_state_dicts_equal(
        load_run_state_dict(tmp_path / "held"), load_run_state_dict(tmp_path / "streamed")
    )
    assert read_all_results(tmp_path / "streamed")[0]["shots"] == "all"


def test_precisions_share_no_store_and_no_run_directory(run_bench, tmp_path, cache_directory):
    for precision in ("float32", "bfloat16"):
        assert "running" in run_bench("--method", "clip", "--precision", precision).stderr
    assert sorted(p.name.split("-")[-1] for p in (cache_directory / "features").iterdir()) == [
        "bfloat16",
        "float32",
    ]


@pytest.mark.parametrize(
    ("options", "arguments", "expected_terms"),
    [
        ({"dataset": "tiny"}, [], ["'tiny'", "tinyimagenet"]),
        ({"shots": 0}, [], ["SHOTS", "'0'"]),
        ({"shots": -4}, [], ["SHOTS", "'-4'"]),
        ({"shots": 500}, [], ["500", "shots"]),
        ({"splits": [5]}, [], ["split", "'5'", "0, 1, 2, 3, 4"]),
        ({}, ["--method", "cop"], ["'cop'", "clip-pe"]),
        ({}, ["--backbone", "ViT-L"], ["ViT-L", "RN50"]),
        ({}, ["--method", "gel"], ["gel", "utl episodes"]),
        ({}, ["--method", "coop", "--unlabelled", "test"], ["DATASET.UNLABELLED", "coop"]),
        ({}, ["--method", "oslo", "--unlabelled", "train"], ["DATASET.UNLABELLED", "oslo"]),
        ({}, ["DATASET.NUM_UNLABELLED", 5], ["DATASET.NUM_UNLABELLED", "--unlabelled"]),
        ({}, ["--precision", "half"], ["half", "bfloat16"]),
        ({}, ["--method", "id-like", "TRAINER.OPENIDLIKE.KEPT_CROPS", 3], ["KEPT_CROPS", "3"]),
        ({}, ["--device", "tpu"], ["device", "tpu"]),
        ({}, ["--sedd", "2"], ["'--sedd'"]),
        ({}, ["--trainer", "CoOp"], ["--trainer CoOp", "--coop"]),
        ({}, ["--config-file", "missing.yaml"], ["missing.yaml"]),
        ({}, ["OPTIM.LRR", 1], ["'OPTIM.LRR'", "OPTIM.LR?"]),
        ({}, ["OPTIM.LR"], ["OPTIM.LR", "KEY VALUE"]),
        ({}, ["OPTIM.LR", "fast"], ["OPTIM.LR", "float", "'fast'"]),
        ({}, ["OPTIM.NAME", "lion"], ["OPTIM.NAME", "lion", "sgd"]),
        ({}, ["OPTIM.MAX_EPOCH", 0], ["OPTIM.MAX_EPOCH", "0", "1"]),
        ({}, ["SEED", 2], ["SEED", "--seed"]),
        ({}, ["TEST.SCORE", "odin"], ["TEST.SCORE", "odin", "msp, mls, energy, knn"]),
        ({}, ["TRAINER.UTL.CLOSED_WEIGHT", 2], ["CLOSED_WEIGHT", "2"]),
        ({}, ["TRAINER.UTL.WORD_LENGTH", 70], ["WORD_LENGTH", "74"]),
        ({}, ["TRAINER.UTL.BASIS_WORDS", 2000], ["basis/build.py"]),
        ({}, ["TRAINER.UTL.BASIS_FILE", "missing.safetensors"], ["missing.safetensors"]),
        ({}, ["--method", "coop", "TRAINER.OPENCOOP.N_CTX", 74], ["'two'"]),
    ],
)
def test_invalid_input_is_rejected_before_the_backbone_loads(
    run_bench, options, arguments, expected_terms
):
    cli_result = run_bench(*arguments, **options)
    assert_cli_error(cli_result, *expected_terms)
    assert "Loading" not in cli_result.stderr


@pytest.mark.parametrize("name", ["utl", "utl+", "prototypes+", "clip-pe", "cocoop", "id-like"])
def test_class_name_longer_than_the_context_is_rejected(name):
    method = get_installed_methods()[name]
    with pytest.raises(UTLError, match="very very"):
        method.check(method.Settings(), ["cat", "very " * 75], WordFilter(), "ViT-B/16")


@pytest.mark.parametrize("name", ["cut.safetensors", "cut.pt"])
def test_truncated_weights_are_rejected(run_bench, clip, weights_file, tmp_path, name):
    path = tmp_path / name
    if name.endswith(".pt"):
        torch.save(clip.state_dict(), path)
    else:
        shutil.copy(weights_file, path)
    path.write_bytes(path.read_bytes()[:100_000])
    assert_cli_error(run_bench("--backbone", f"openai@{path}"), name)


def test_diverged_run_writes_no_result(run_bench, tmp_path):
    assert_cli_error(run_bench("OPTIM.LR", 1e30, "OPTIM.MAX_EPOCH", 9), "loss", "OPTIM.LR")
    assert not read_all_results(tmp_path / "output")


def test_stateful_classifier_gets_shuffled_batches_of_the_configured_size(run_bench, tmp_path):
    run_bench(
        "--method",
        write_file(tmp_path / "memory.py", BATCH_COUNTER_METHOD),
        "DATALOADER.TEST.BATCH_SIZE",
        30,
    )
    scores = json.loads(find_single_file(tmp_path / "output", "scores.json").read_text())
    (task,) = BENCHMARKS["digits"].make_tasks("", [0], [4], [1])
    assert scores["labels"] == [sample.label for sample in task.test]
    batches = torch.tensor(scores["scores"]["batch"]).long()
    assert batches.bincount().tolist() == [30] * 6 + [20]
    assert len({scores["classes"][index] for index in (batches == 0).nonzero()}) > 7


@pytest.mark.parametrize("successful_writes", range(4))
def test_force_on_a_full_disk_keeps_the_finished_run(
    run_bench, tmp_path, monkeypatch, successful_writes
):
    def read_files():
        return {p: p.read_bytes() for p in (tmp_path / "output").rglob("*") if p.is_file()}

    def fail_fsync(descriptor):
        if next(write_indices) >= successful_writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run_bench("--method", "coop")
    before = read_files()
    write_indices = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        assert_cli_error(run_bench("--method", "coop", "--force"), os.strerror(errno.ENOSPC))
    assert {p: data for p, data in read_files().items() if ".draft" not in p.parts} == before
    assert "already done" in run_bench("--method", "coop").stderr


def test_unreadable_image_stops_the_command_before_training(run_bench, tmp_path):
    dataset_directory = synthetic_datasets.write_cifar_folders(tmp_path / "cifar10", 10)
    broken = next(dataset_directory.glob("test/cat/*"))
    run_bench("--root", tmp_path, "--method", "clip", dataset="cifar10")
    broken.write_bytes(broken.read_bytes()[:900])
    cli_result = run_bench("--root", tmp_path, dataset="cifar10")
    assert_cli_error(cli_result, str(broken))
    assert "running" not in cli_result.stderr


def test_each_method_has_a_script():
    for name in get_installed_methods():
        assert f"bench_method {name} " in (PROJECT_ROOT / "scripts" / name / "main.sh").read_text()


def test_seed_per_split_offsets_the_seeds_of_bench_and_encode(
    run_bench, weights_file, tmp_path, monkeypatch
):
    options = ["--seed", 1, "--seed", 2, "--seed-per-split"]
    splits = ["--split", 0, "--split", 3]
    invoke_cli("encode", "digits", "--shots", 4, "--backbone", weights_file, *splits, *options)
    monkeypatch.setattr(
        FeatureExtractor, "encode_pixels", lambda *_: pytest.fail("encoded an image")
    )
    assert run_bench("--method", "prototypes", *options, splits=(0, 3)).exit_code == 0
    runs = [(run["split"], run["seed"]) for run in read_all_results(tmp_path / "output")]
    assert runs == [(0, 1), (0, 2), (3, 301), (3, 302)]
    assert "already done" in run_bench("--method", "prototypes", "--seed", 301, splits=[3]).stderr
