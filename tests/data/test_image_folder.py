"""A user's directory as a benchmark, and outlier sets."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.synthetic_datasets import make_noise
from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS, get_benchmark
from utl.data.task import Task

CLASSES = ["ant", "bee", "red_kite", "t-shirt", "yak"]


def make_image(*seed):
    return Image.fromarray(make_noise(*seed, size=8)).resize((64, 64), Image.Resampling.BICUBIC)


def write_classes(directory, classes=CLASSES, numbers=range(3), seed=0):
    for label, name in enumerate(classes):
        (directory / name).mkdir(parents=True)
        for number in numbers:
            make_image(seed, label, number).save(directory / name / f"{number}.png")
    return directory


@pytest.fixture
def directory(tmp_path):
    write_classes(tmp_path / "zoo" / "train")
    write_classes(tmp_path / "zoo" / "test", numbers=range(3, 5))
    return tmp_path / "zoo"


def load_first_task(benchmark, shots=-1, seed=1) -> Task:
    benchmark = get_benchmark(benchmark) if isinstance(benchmark, Path) else benchmark
    return benchmark.make_tasks("", [0], [shots], [seed])[0]


def test_five_splits_each_have_60_percent_known_classes(directory):
    benchmark = get_benchmark(str(directory))
    tasks = benchmark.make_tasks("", benchmark.choose_splits(), [2], [1])
    assert len(tasks) == 5
    for split, task in enumerate(tasks):
        known = [CLASSES[index] for index in np.random.RandomState(split).permutation(5)[:3]]
        assert (task.dataset, task.class_names) == (
            "zoo",
            [name.replace("_", " ") for name in known],
        )
        assert [Path(image.name).parts[-3:-1] for image, _ in task.train[::2]] == [
            ("train", name) for name in known
        ]
        for (image, label), name in zip(task.test, task.test_classes, strict=True):
            assert Path(image.name).parts[-3:-1] == ("test", name)
            assert label == (known.index(name) if name in known else -1)
        assert len(task.test) == 10


def test_built_in_dataset_as_a_directory_has_the_same_splits_and_another_name(data_root):
    benchmark = get_benchmark(str(data_root / "clothing"))
    assert benchmark.name == "clothing-folder"
    assert load_first_task(benchmark).fingerprint == (
        BENCHMARKS["clothing"].make_tasks(data_root, [0], [-1], [1])[0].fingerprint
    )


def test_num_known_is_applied_or_raises(directory):
    zoo, digits = get_benchmark(directory), BENCHMARKS["digits"]
    assert (zoo.with_known_classes(3), digits.with_known_classes(6)) == (zoo, digits)
    for benchmark, name, unknown in [(zoo, "zoo-2known", 3), (digits, "digits-2known", 8)]:
        task = load_first_task(benchmark.with_known_classes(2))
        assert (task.dataset, len(task.known), len(task.unknown)) == (name, 2, unknown)
    with pytest.raises(UTLError, match=r"NUM_KNOWN.* 6.* 5"):
        zoo.with_known_classes(6)
    with pytest.raises(UTLError, match=r"cifar10\+10.*NUM_KNOWN"):
        BENCHMARKS["cifar10+10"].with_known_classes(3)
    with pytest.raises(UTLError, match="--outliers"):
        load_first_task(zoo.with_known_classes(5))


def test_fingerprint_depends_on_content_and_names_but_not_on_the_path(directory, tmp_path):
    copy, first = shutil.copytree(directory, tmp_path / "copy" / "zoo"), load_first_task(directory)
    assert load_first_task(copy).dataset_fingerprint == first.dataset_fingerprint
    make_image(9).save(copy / "train" / "bee" / "0.png")
    (tmp_path / "names.csv").write_text("red_kite,Milvus milvus\n")
    named = load_first_task(get_benchmark(directory, tmp_path / "names.csv"))
    assert named.class_names[0] == "Milvus milvus"
    assert (
        len(
            {
                first.dataset_fingerprint,
                load_first_task(copy).dataset_fingerprint,
                named.dataset_fingerprint,
            }
        )
        == 3
    )


def test_20_percent_is_held_out_without_splitting_duplicates(tmp_path):
    directory = write_classes(tmp_path / "flat", CLASSES[:3], range(5))
    for path in list(directory.rglob("*.png")):
        with Image.open(path) as pil_image:
            ImageOps.mirror(pil_image).save(path.with_suffix(".jpg"), quality=90)
    dataset = get_benchmark(directory).read_dataset("")
    for name in CLASSES[:3]:
        train, test = (
            Counter(Path(image.name).stem for image in subset[name])
            for subset in (dataset.train, dataset.test)
        )
        assert (list(train.values()), list(test.values())) == ([2] * 4, [2])
        assert sorted(Path(image.name).stem for image in dataset.get_episode_images(name)) == list(
            "01234"
        )
    (directory / "output").mkdir()
    for number, path in enumerate(sorted(directory.rglob("*.*"), reverse=True)):
        path.rename(path.with_stem(f"renamed {number}"))
    assert load_first_task(directory, seed=7).dataset_fingerprint == dataset.fingerprint


def test_duplicates_of_training_images_are_removed_from_the_test_set(directory, caplog):
    clean = load_first_task(directory)
    shutil.copy(directory / "train/ant/0.png", directory / "test/bee/same.png")
    make_image(0, 2, 1).resize((50, 50)).save(directory / "test/red_kite/resaved.jpg")
    assert load_first_task(directory).fingerprint == clean.fingerprint
    assert "same.png" in caplog.text and "resaved.jpg" in caplog.text
    shutil.rmtree(directory / "test")
    shutil.copytree(directory / "train", directory / "test")
    with pytest.raises(UTLError, match="'ant'"):
        load_first_task(directory)


def test_fixed_scene_images_are_not_removed_as_duplicates(directory):
    for path in directory.glob("*/ant/*.png"):
        sensor_noise = make_noise(int(path.stem), size=64) // 128
        Image.fromarray(np.asarray(make_image(5)) // 2 + sensor_noise).save(path)
    dataset = get_benchmark(directory).read_dataset("")
    assert (len(dataset.get_episode_images("ant")), len(dataset.test["ant"])) == (5, 2)


def test_test_class_with_the_digits_of_a_known_class_stays_unknown(tmp_path):
    write_classes(tmp_path / "codes" / "train", ["1-12", "A"])
    write_classes(tmp_path / "codes" / "test", ["1_12", "a", "11-2", "A-"], range(3, 5))
    task = load_first_task(get_benchmark(tmp_path / "codes").with_known_classes(-1))
    assert [category.id for category in task.unknown] == ["11-2", "A-"]


def test_16_bit_dataset_has_one_intensity_range_for_every_reader(directory):
    for path in directory.rglob("*.png"):
        gray = np.asarray(Image.open(path).convert("L"), np.uint16)
        Image.fromarray(30000 + gray // (1 + (path.parent.name == "ant"))).save(path)
    dataset = get_benchmark(directory).read_dataset("")
    ant, bee = (np.asarray(Image.open(dataset.test[name][0].as_file())) for name in ("ant", "bee"))
    assert np.ptp(bee) > 150 and 1.5 * ant.mean() < bee.mean()

    (outliers := directory.with_name("dark")).mkdir()
    Image.fromarray(np.full((64, 64), 20000, np.uint16)).save(outliers / "below.png")
    benchmark = get_benchmark(directory).with_outliers([outliers])
    (task,) = benchmark.make_tasks("", benchmark.choose_splits([0]), [2], [1])
    (outlier,) = (s.image for s in task.test if s.image.name.endswith("below.png"))
    assert not np.asarray(outlier.open()).any()  # with an inferred 16-bit range, it would be gray


def test_test_directories_are_matched_in_any_spelling_or_raise(directory):
    clean = load_first_task(directory)
    (directory / "test/t-shirt").rename(directory / "test/TShirt")
    (directory / "test").rename(directory / "Valid")
    write_classes(directory, ["test"], seed=1)  # without labels
    assert load_first_task(directory).fingerprint == clean.fingerprint
    (directory / "Valid/TShirt").rename(directory / "Valid/tee")
    with pytest.raises(UTLError, match=r"'t-shirt'.*tee"):
        load_first_task(directory)


def test_a_class_without_training_images_is_always_unknown(directory):
    write_classes(directory / "test", ["aardvark"], seed=1)
    benchmark = get_benchmark(directory).with_known_classes(-1)
    assert benchmark.choose_splits() == [0]
    assert [category.id for category in load_first_task(benchmark).unknown] == ["aardvark"]


def test_outlier_sets_are_appended_to_the_test_set_and_change_nothing_else(directory, tmp_path):
    outlier_directories = [
        write_classes(tmp_path / f"{year}/night", "ab", range(2), year) for year in (2024, 2025)
    ]
    outlier_directories.append(write_classes(tmp_path / "rocks", ["images"], seed=1) / "images")
    shutil.copy(directory / "test/red_kite/3.png", outlier_directories[-1] / "known.png")
    baseline, task = (
        load_first_task(directory),
        load_first_task(get_benchmark(directory).with_outliers(outlier_directories * 2)),
    )
    assert task.outliers == {
        "2024/night": range(10, 14),
        "2025/night": range(14, 18),
        "rocks-images": range(18, 21),
    }
    for name, indices in task.outliers.items():
        assert {(task.test[index].label, task.test_classes[index]) for index in indices} == {
            (-1, name)
        }
    assert (task.get_shot_file_names(), task.unknown) == (
        baseline.get_shot_file_names(),
        baseline.unknown,
    )

    (outlier_directories[0] / "a/0.png").rename(outlier_directories[1] / "moved.png")
    moved = load_first_task(get_benchmark(directory).with_outliers(outlier_directories))
    tasks: list[Task] = [baseline, task, moved]
    assert len({task.fingerprint for task in tasks}) == 3
    assert len({task.dataset_fingerprint for task in tasks}) == 3


def test_outlier_set_without_unknown_images_raises(directory, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("absent", "empty", "zoo/test"):
        with pytest.raises(UTLError, match=name):
            load_first_task(
                get_benchmark(directory).with_known_classes(-1).with_outliers([tmp_path / name])
            )
