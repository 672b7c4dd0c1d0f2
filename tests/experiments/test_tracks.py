"""Methods that use unlabelled images: as a pool, as a stream, or transductively."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.conftest import assert_cli_error, find_single_file, invoke_cli, read_all_results
from tests.own_methods import STREAM_METHOD, UNLABELLED_METHOD, write_file
from tests.synthetic_datasets import make_noise, save_image
from utl import metrics
from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS, get_benchmark
from utl.data.unlabelled import with_unlabelled
from utl.experiments.predictions import Predictions
from utl.methods import load_method


def write_images(directory, count, seed):
    for index in range(count):
        image = Image.fromarray(make_noise(seed, index, size=6)).resize((64, 64))
        save_image(directory / f"{index}.png", np.asarray(image))
    return directory


def get_image_keys(images):
    return [image.key for image in images]


def test_each_outlier_set_forms_a_separate_stream_with_the_known_images(run_bench, tmp_path):
    method = ["--method", write_file(tmp_path / "stream.py", STREAM_METHOD)]
    day, night = (["--outliers", write_images(tmp_path / n, 7, len(n))] for n in ("day", "night"))
    run_bench(*method, *day, *night)
    (result,) = read_all_results(tmp_path / "output")
    predictions = Predictions.from_dict(
        json.loads(find_single_file(tmp_path / "output", "scores.json").read_text())
    )
    known = np.flatnonzero(np.array(predictions.labels) >= 0)
    assert sorted(predictions.scores["seen"][:200]) == list(range(200))
    for name, indices in (("day", range(200, 207)), ("night", range(207, 214))):
        seen = np.array(predictions.get_for_outlier_set(name).scores["seen"])
        assert sorted(seen[[*known, *indices]]) == list(range(127))
        assert seen[indices].min() < 100  # the outliers are shuffled among the known images
        auroc = 100 * metrics.auroc(seen[known], seen[indices])
        assert result["by_outlier_set"]["seen"][name]["auroc"] == auroc
    assert result["notes"]["kind"] == "stream"

    run_bench(*method, *night, output="alone")
    (alone,) = read_all_results(tmp_path / "alone")
    assert alone["auroc"] == result["auroc"]
    assert alone["by_outlier_set"]["seen"]["night"] == result["by_outlier_set"]["seen"]["night"]


def test_transductive_and_stream_methods_cannot_be_loaded_for_fit(tmp_path):
    for source in ("oslo", write_file(tmp_path / "stream.py", STREAM_METHOD)):
        with pytest.raises(UTLError, match="utl bench"):
            load_method(source)


def test_only_methods_that_use_unlabelled_images_change_track(run_bench, tmp_path):
    arguments = [
        "--method",
        write_file(tmp_path / "pool.py", UNLABELLED_METHOD),
        "--method",
        "clip",
        "--method",
        "oslo",
    ]
    arguments += ["--outliers", write_images(tmp_path / "night", 7, 0)]
    run_bench(*arguments)
    log = run_bench(*arguments, "--unlabelled", "test").stderr
    assert "clip always runs without unlabelled images" in log
    assert log.count("already done") == 2
    results = read_all_results(tmp_path / "output")
    runs = {(r["method"], r["settings"].get("DATASET.UNLABELLED")): r for r in results}
    assert runs.keys() == {("clip", None), ("oslo", "test"), ("pool", None), ("pool", "test")}
    assert len({(run["fingerprint"], run["collection"]) for run in results}) == 1
    assert [runs["pool", track]["notes"]["pool"] for track in (None, "test")] == [0, 207]


def test_unlabelled_test_order_is_independent_of_labels():
    first, second = BENCHMARKS["digits"].make_tasks("", [0, 1], [1], [1])
    pools = [
        get_image_keys(with_unlabelled(task, "test", 5).unlabelled) for task in (first, second)
    ]
    assert pools[0] == pools[1] == sorted(sample.image.key for sample in first.test)


def test_train_track_samples_known_and_unknown_classes_by_seed():
    task, other = BENCHMARKS["digits"].make_tasks("", [0], [16], [1, 2])
    few, many, everything = (with_unlabelled(task, "train", n).unlabelled for n in (60, 600, 9999))
    assert (len(few), len(many)) == (60, 600)
    assert {*few} < {*many} < {*everything}
    assert {*get_image_keys(everything)}.isdisjoint(get_image_keys(task.images))
    assert all({*many} & {*images} for images in task.train_pool.values())
    assert {*get_image_keys(few)} != {
        *get_image_keys(with_unlabelled(other, "train", 60).unlabelled)
    }


def test_directory_track_excludes_shots_test_images_and_duplicates(tmp_path):
    for seed, name in enumerate(["pie", "rice", "soup"]):
        write_images(tmp_path / "food" / name, 40, seed)
    (task,) = get_benchmark(tmp_path / "food").make_tasks("", [0], [2], [1])
    pool_directory = write_images(tmp_path / "train", 9, 9)
    for index, (image, _) in enumerate(task.test):
        Image.open(image.name).resize((56, 56)).save(
            pool_directory / f"smaller{index}.jpg", quality=90
        )
        shutil.copy(image.name, pool_directory / f"same{index}.png")
    shutil.copy(task.train[0].image.name, pool_directory / "shot.png")
    sampled_task = with_unlabelled(task, str(pool_directory), 2000)
    assert {image.name for image in sampled_task.unlabelled} == {
        f"{pool_directory}/{i}.png" for i in range(9)
    }
    assert sampled_task.track["DATASET.UNLABELLED"] == f"{tmp_path.name}-train"
    for index in range(9):
        (pool_directory / f"{index}.png").unlink()
    with pytest.raises(UTLError, match=re.escape(str(pool_directory))):
        with_unlabelled(task, str(pool_directory), 2000)


def test_unlabelled_directory_is_hashed_by_content(run_bench, tmp_path):
    pool_directory = write_images(tmp_path / "attic", 5, 0)
    arguments = [
        "--method",
        write_file(tmp_path / "pool.py", UNLABELLED_METHOD),
        "--unlabelled",
        pool_directory,
    ]
    run_bench(*arguments)
    assert "already done" in run_bench(*arguments).stderr
    write_images(pool_directory, 6, 0)
    run_bench(*arguments)
    run_bench(*arguments, "DATASET.NUM_UNLABELLED", 3)
    assert sorted(run["notes"]["pool"] for run in read_all_results(tmp_path / "output")) == [
        3,
        5,
        6,
    ]
    assert_cli_error(run_bench(*arguments[:-1], tmp_path / "missing"), str(tmp_path / "missing"))


def test_encode_caches_the_unlabelled_images(weights_file):
    options = ["--shots", 1, "--split", 0, "--backbone", weights_file, "--unlabelled", "train"]
    assert (
        "236 images"
        in invoke_cli("encode", "digits", *options, "DATASET.NUM_UNLABELLED", 30).stdout
    )
