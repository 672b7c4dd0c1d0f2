import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import synthetic_datasets
from tests.conftest import SHARED_DIRECTORY
from utl.common.errors import UTLError
from utl.data.benchmarks import BENCHMARKS
from utl.data.task import ALL_SHOTS, read_categories


def load_task(name, root, split=0, shots=2, seed=1):
    return BENCHMARKS[name].make_tasks(root, [split], [shots], [seed])[0]


def decode_samples(samples):
    return [(label, np.asarray(image.open()).tobytes()) for image, label in samples]


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    synthetic_datasets.write_cifar_pickles(directory, 10)
    synthetic_datasets.write_cifar_pickles(directory, 100)
    synthetic_datasets.write_tiny_imagenet(directory)
    return directory


@pytest.mark.parametrize(
    ("name", "known", "unknown", "test_images"),
    [
        ("digits", 6, 4, 20),
        ("cifar10", 6, 4, 2),
        ("cifar10+10", 4, 10, 2),
        ("cifar10+50", 4, 50, 2),
        ("cifar100", 20, 80, 2),
        ("tinyimagenet", 20, 180, 1),
        ("tinyimagenet-hard", 40, 160, 1),
    ],
)
def test_each_benchmark_has_five_splits_of_its_size(data_root, name, known, unknown, test_images):
    tasks = BENCHMARKS[name].make_tasks(data_root, BENCHMARKS[name].choose_splits(), [2], [1])
    assert len(tasks) == 5
    for task in tasks:
        assert (len(set(task.known)), len(set(task.unknown))) == (known, unknown)
        assert set(task.known).isdisjoint(task.unknown)
        assert [label for _, label in task.train] == np.repeat(range(known), 2).tolist()
        counts = np.bincount([label + 1 for _, label in task.test]).tolist()
        assert counts == [unknown * test_images] + [test_images] * known
        assert {s.image.key for s in task.train}.isdisjoint(s.image.key for s in task.test)


@pytest.mark.parametrize(
    ("name", "classes", "known"),
    [
        ("cifar100", "cifar100", 20),
        ("tinyimagenet-hard", "tinyimagenet", 40),
        ("digits", "digits", 6),
    ],
)
def test_seeded_splits_follow_their_stated_rule(name, classes, known):
    ids = sorted(category.id for category in read_categories(classes))
    for seed, split in enumerate(BENCHMARKS[name].splits):
        order = np.random.RandomState(seed).permutation(len(ids))
        assert split["known"] == [ids[index] for index in order[:known]]


def test_shots_depend_only_on_class_and_seed_and_are_nested():
    def get_shots(**options):
        return load_task("digits", "", **options).get_shot_file_names()

    many = get_shots(shots=16)
    few = get_shots(shots=4)
    other_split = get_shots(shots=16, split=1)
    assert all(few[name] == many[name][:4] for name in many)
    assert all(many[name] == other_split[name] for name in many.keys() & other_split.keys())
    assert get_shots(shots=16, seed=2) != many
    assert all(len(names) > 150 for names in get_shots(shots=ALL_SHOTS).values())


def test_too_many_shots_raise(data_root):
    with pytest.raises(UTLError, match=r"\b6\b.*'\w+'.*\b5\b"):
        load_task("cifar10", data_root, shots=6)


def test_cifar_pickles_give_the_right_pixels_and_labels(data_root):
    task = load_task("cifar10", data_root)
    expected = {
        name: (label, image)
        for name, label, image in synthetic_datasets.make_cifar_images(10, "train")
    }
    for image, label in task.train:
        assert task.known[label] == read_categories("cifar10")[expected[image.name][0]]
        assert np.array_equal(image.open(), expected[image.name][1])


@pytest.mark.parametrize(
    ("classes", "base_directory", "name_template"),
    [
        (10, "cifar10", "{label:03}"),
        (10, "cifar10", "{label:03}_{name}"),
        (10, "CIFAR-10-dataset", "{name}"),
        (100, "cifar100", "{name}"),
    ],
)
def test_cifar_directories_give_the_same_task_as_the_pickles(
    data_root, tmp_path, classes, base_directory, name_template
):
    directory = synthetic_datasets.write_cifar_folders(
        tmp_path / base_directory, classes, name_template
    )
    for file_name in (".DS_Store", "._x.png", "Thumbs.db"):
        (next((directory / "test").iterdir()) / file_name).touch()
    actual, expected = (
        load_task(f"cifar{classes}", relative_path) for relative_path in (tmp_path, data_root)
    )
    assert decode_samples(actual.train) == decode_samples(expected.train)
    assert sorted(decode_samples(actual.test)) == sorted(decode_samples(expected.test))


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train/{wnid}", "val/{wnid}"),
        ("train/{wnid}/images", "val/images/{wnid}"),
        ("train/{wnid}/images", "val/{wnid}/images"),
        ("Train/{wnid}", "valid/{wnid}"),
    ],
)
def test_every_tiny_imagenet_layout_gives_the_same_task(data_root, tmp_path, train, val):
    synthetic_datasets.write_tiny_imagenet(tmp_path, train, val)
    actual, expected = (
        load_task("tinyimagenet", relative_path) for relative_path in (tmp_path, data_root)
    )
    assert actual.fingerprint == expected.fingerprint


def test_annotations_saved_on_windows_give_the_same_task(data_root, tmp_path):
    file = synthetic_datasets.write_tiny_imagenet(tmp_path) / "val" / "val_annotations.txt"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert (
        load_task("tinyimagenet", tmp_path).fingerprint
        == load_task("tinyimagenet", data_root).fingerprint
    )


@pytest.mark.parametrize(
    ("name", "deleted_path", "cause"),
    [
        ("tinyimagenet", "tiny-imagenet-200/val", "val/"),
        ("tinyimagenet", "tiny-imagenet-200/train", "training"),
        ("tinyimagenet", "tiny-imagenet-200/train/n01443537", "n01443537.* 0 "),
        ("tinyimagenet", "tiny-imagenet-200/val/images/val_7.JPEG", "val_7.jpeg"),
        ("tinyimagenet", "tiny-imagenet-200/val/val_annotations.txt", "val_annotations.txt"),
        ("cifar10", "cifar-10-batches-py/data_batch_3", "data_batch_3"),
    ],
)
def test_partly_extracted_data_raises(data_root, tmp_path, name, deleted_path, cause):
    path = shutil.copytree(data_root, tmp_path / "data") / deleted_path
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(UTLError, match=cause):
        load_task(name, tmp_path / "data")


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (synthetic_datasets.write_cifar_pickles(tmp_path, 10) / "test_batch").write_bytes(
        pickle.dumps(Payload())
    )
    with pytest.raises(UTLError, match=r"test_batch.*pathlib"):
        load_task("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="needs the Tiny-ImageNet subset in ../shared"
)
def test_the_real_tiny_imagenet_layout(tmp_path):
    subprocess.run(
        ["tar", "xf", SHARED_DIRECTORY / "data/tiny-imagenet-subset.tar.gz"],
        cwd=tmp_path,
        check=True,
    )
    task = load_task("tinyimagenet", tmp_path, shots=16)
    assert (len(task.train), len(task.test)) == (320, 10_000)
    assert sum(label >= 0 for _, label in task.test) == 1000
    assert task.class_names[18] == "European fire salamander"  # ARPL's index 1, in sorted order


def test_seed_per_split_equals_the_task_of_the_offset_seed():
    tasks = BENCHMARKS["digits"].make_tasks("", [0, 2], [1], [1], seed_per_split=True)
    (expected,) = BENCHMARKS["digits"].make_tasks("", [2], [1], [201])
    assert [task.seed for task in tasks] == [1, 201]
    assert tasks[1].fingerprint == expected.fingerprint
