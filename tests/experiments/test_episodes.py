import json
from itertools import product

import pytest

from tests.conftest import assert_cli_error, find_single_file, get_small_overrides, invoke_cli
from tests.synthetic_datasets import make_noise, save_image
from tests.synthetic_large_datasets import write_subset
from utl.data.benchmarks import BENCHMARKS, get_benchmark
from utl.experiments.episodes import EpisodeSampler, runner
from utl.experiments.episodes.summary import compute_interval_half_width


def test_episode_has_five_known_and_five_unknown_classes_and_disjoint_queries():
    episodes = EpisodeSampler.from_benchmark(BENCHMARKS["digits"], "", shots=5, seed=1)
    task = episodes.sample_task(3)
    assert [s.label for s in task.train] == [k for k in range(5) for _ in range(5)]
    assert [s.label for s in task.test] == [k for k in range(5) for _ in range(15)] + [-1] * 75
    assert len({s.image.name for s in (*task.train, *task.test)}) == 175
    assert not set(task.known) & set(task.unknown)
    assert (
        episodes.sample_task(3).fingerprint
        == task.fingerprint
        != episodes.sample_task(4).fingerprint
    )


def test_miniimagenet_episodes_sample_all_images_of_the_test_classes(tmp_path):
    write_subset(tmp_path / "mini-imagenet", "miniimagenet", with_csv_files=True, count=16)
    benchmark = BENCHMARKS["miniimagenet"]
    task = EpisodeSampler.from_benchmark(benchmark, tmp_path, shots=1, seed=1).sample_task(0)
    assert {c.id for c in (*task.known, *task.unknown)} <= set(benchmark.splits[0]["episodes"])
    assert len({s.image.name for s in (*task.train, *task.test)}) == 155


def test_interval_half_width_is_1_96_standard_errors():
    assert compute_interval_half_width([1, 3, 5, 7]) == pytest.approx(1.96 * (20 / 3) ** 0.5 / 2)


def test_episodes_are_averaged_labelled_and_resumed(weights_file, tmp_path, monkeypatch):
    def run_command(count, shots=1):
        methods = [word for name in ("utl", "prototypes+", "oslo") for word in ("--method", name)]
        keys = [
            *get_small_overrides("prototypes+"),
            "OPTIM.MAX_EPOCH",
            2,
            "TRAINER.UTL.BASIS_WORDS",
            50,
        ]
        options = ["--backbone", weights_file, "--output", tmp_path / "output"]
        return invoke_cli(
            "episodes", "digits", shots, "--episodes", count, *methods, *options, *keys
        )

    first = run_command(2).stdout
    table = run_command(3).stdout
    saved = json.loads(
        find_single_file(tmp_path / "output/digits/oslo", "episodes.json").read_text()
    )
    values = [metrics["auroc"] for metrics in saved["episodes"].values()]
    (row,) = (line for line in table.splitlines() if line.startswith("oslo (transductive)"))
    assert f"{sum(values) / 3:.2f} ± {compute_interval_half_width(values):.2f}" in row
    assert "MAX_EPOCH=2" in next(line for line in table.splitlines() if line.startswith("utl "))
    monkeypatch.setattr(runner, "train_batched_runs", None)
    assert run_command(2).stdout == first
    assert_cli_error(run_command(2, "all"), "SHOTS", "'all'")
    assert_cli_error(run_command(2, 500), "10", "500")


@pytest.fixture
def episodes(weights_file, tmp_path):
    options = ["--backbone", weights_file, "--output", tmp_path / "output"]
    return lambda count, *arguments: invoke_cli(
        "episodes", "digits", 1, "--episodes", count, *options, *arguments
    )


def test_concurrent_process_loses_no_episode(episodes, weights_file, tmp_path, monkeypatch):
    measure = runner.compute_metrics

    def measure_after_concurrent_run(*arguments):
        monkeypatch.setattr(runner, "compute_metrics", measure)
        episodes(5, "--method", "prototypes")
        return measure(*arguments)

    monkeypatch.setattr(runner, "compute_metrics", measure_after_concurrent_run)
    assert episodes(2, "--method", "prototypes").exit_code == 0
    assert (
        len(
            json.loads(find_single_file(tmp_path / "output", "episodes.json").read_text())[
                "episodes"
            ]
        )
        == 5
    )


def test_diverged_method_does_not_suppress_the_table(episodes):
    keys = ["OPTIM.LR", 1e30, "OPTIM.MAX_EPOCH", 5]
    cli_result = episodes(2, "--method", "coop", "--method", "prototypes", *keys)
    assert_cli_error(cli_result, "coop, 1 shots", "OPTIM.LR")
    assert "\nprototypes" in cli_result.stdout
    assert_cli_error(episodes(2, "DATASET.NUM_KNOWN", 3), "DATASET.NUM_KNOWN", "3")


def test_base_classes_of_an_image_directory_are_in_no_episode(weights_file, tmp_path):
    for number, index in product(range(21), range(16)):
        path = tmp_path / "things" / ("train" if index else "test") / f"kind {number}"
        save_image(path / f"{index}.png", make_noise(number, index, size=16))
    sampler = EpisodeSampler.from_benchmark(
        get_benchmark(tmp_path / "things"), "", 1, 1, meta_training=True
    )
    assert (len(sampler.base_classes), len({*sampler.base_classes, *sampler.classes})) == (11, 21)

    arguments = [
        "--method",
        "seman-g",
        "--episodes",
        2,
        "--backbone",
        weights_file,
        "--output",
        tmp_path,
    ]
    table = invoke_cli("episodes", tmp_path / "things", 1, *arguments, "OPTIM.MAX_EPOCH", 1).stdout
    assert all(text in table for text in ("seman-g (adapted)", "11 classes"))
