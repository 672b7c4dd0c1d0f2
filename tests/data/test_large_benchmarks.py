import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests import synthetic_large_datasets as large
from tests.conftest import assert_cli_error, read_all_results
from utl.common.errors import UTLError
from utl.data import imagenet_ood
from utl.data.benchmarks import BENCHMARKS

SIZES = {  # known and unknown classes, and the test images of the synthetic data set
    "miniimagenet": (64, 36, 100),
    "tieredimagenet": (351, 257, 608),
    "imagenet200": (200, 800, 1000),
    "inaturalist": (200, 800, 1000),
    "imagenet-easy": (1000, 1000, 2000),
    "imagenet-hard": (1000, 980, 1980),
    "imagenet-lt": (1000, 360, 1005),
    "imagenet-ood": (1000, 0, 1008),
    "places365": (100, 265, 365),
}


def load_task(name, root, shots=1):
    return BENCHMARKS[name].make_tasks(root, [0], [shots], [1])[0]


@pytest.mark.parametrize("name", SIZES)
def test_each_benchmark_runs_on_its_synthetic_data(run_bench, data_root, tmp_path, name):
    keys = ["OPTIM.MAX_EPOCH", 1, "DATALOADER.TRAIN_X.BATCH_SIZE", 1000]
    outcome = run_bench("--root", data_root, *keys, dataset=name, shots=1)
    (result,) = read_all_results(tmp_path / "output")
    sizes = len(result["classes"]), len(load_task(name, data_root).unknown), result["test_images"]
    assert sizes == SIZES[name]
    settings = [result["settings"][f"TRAINER.UTL.{key}"] for key in ("N_UNKNOWN", "SMOOTHING")]
    assert (result["score"], *settings) == ("mls", 5, 0.001)
    assert f"{result['auroc']:.2f}" in outcome.stdout


@pytest.mark.parametrize("name", [*SIZES, "clothing"])
def test_missing_data_error_has_a_url_and_the_layout(run_bench, tmp_path, name):
    assert_cli_error(run_bench("--root", tmp_path, dataset=name), "http", str(tmp_path), "\n  ")


@pytest.mark.parametrize(
    ("relative_path", "flat"), [("imagenet/images", False), ("ILSVRC/Data/CLS-LOC", True)]
)
def test_imagenets_layouts_give_one_task(data_root, tmp_path, relative_path, flat):
    large.write_imagenet(tmp_path / relative_path, flat)
    assert (
        load_task("imagenet200", tmp_path).fingerprint
        == load_task("imagenet200", data_root).fingerprint
    )
    shutil.rmtree(tmp_path / relative_path / "train" / "n01443537")
    with pytest.raises(UTLError, match=r"training.*n01443537"):
        load_task("imagenet200", tmp_path)


def test_flat_val_has_the_official_labels_and_homonyms_stay_distinct(data_root):
    actual = load_task("imagenet-easy", data_root)
    labels = {Path(image.name).name: label for image, label in actual.test}
    assert [labels[f"ILSVRC2012_val_0000000{n}.JPEG"] for n in (1, 2, 3)] == [65, 970, 230]
    assert actual.class_names.count("missile") == 2
    assert not any("9999999" in name for name in labels)


def test_all_images_of_the_21k_p_val_directory_are_used(data_root, tmp_path):
    (tmp_path / "imagenet").symlink_to(data_root / "imagenet")
    (tmp_path / "imagenet21k_val").symlink_to(data_root / "winter21_whole")
    assert len(load_task("imagenet-hard", tmp_path).test) == 1000 + 2 * 980


def test_long_tailed_class_contributes_all_its_listed_images(data_root):
    counts = Counter(label for _, label in load_task("imagenet-lt", data_root, shots=16).train)
    assert (counts[0], counts.total()) == (2, 1001)


@pytest.mark.parametrize(
    ("name", "directory", "listed"),
    [
        ("miniimagenet", "mini-imagenet", True),
        ("miniimagenet", "miniImageNet", False),
        ("tieredimagenet", "tiered_imagenet", False),
    ],
)
def test_prebuilt_copy_holds_out_test_images(tmp_path, name, directory, listed):
    large.write_subset(tmp_path / directory, name, listed)
    actual = load_task(name, tmp_path, shots=-1)
    assert {image.name[-5] for image, _ in actual.train} == {"5", "6"}
    assert [image.name[-5] for image, _ in actual.test] == ["7"] * SIZES[name][2]


def test_csv_files_may_be_in_a_split_directory(tmp_path):
    directory = tmp_path / "miniimagenet"
    large.write_subset(directory, "miniimagenet", True)
    expected = load_task("miniimagenet", tmp_path)
    (directory / "split").mkdir()
    for path in list(directory.glob("*.csv")):
        path.rename(directory / "split" / path.name)
    assert load_task("miniimagenet", tmp_path).fingerprint == expected.fingerprint


@pytest.mark.parametrize("name", ["miniimagenet", "tieredimagenet"])
def test_missing_subset_error_names_sources_of_image_files(tmp_path, name):
    with pytest.raises(UTLError, match=r"image-net\.org.*icoz69/DeepEMD"):
        load_task(name, tmp_path)


def test_inaturalist_needs_the_real_names(data_root, tmp_path):
    actual = load_task("inaturalist", data_root)
    assert all(
        f"/{actual.known[label].name[5:]}/train" in image.name for image, label in actual.train
    )
    directory = tmp_path / "inaturalist"
    shutil.copytree(
        data_root / "iNaturalist", directory, ignore=shutil.ignore_patterns("train_val*", "cat*")
    )
    with pytest.raises(UTLError, match=r"categories\.json"):
        load_task("inaturalist", tmp_path)
    obfuscated = json.loads((directory / "val2019.json").read_text())["categories"]
    (directory / "categories.json").write_text(json.dumps(obfuscated))
    with pytest.raises(UTLError, match=r"categories\.json"):
        load_task("inaturalist", tmp_path)


def test_places_easy_format_equals_the_official_one(data_root, tmp_path):
    large.write_places(tmp_path / "places365_standard", official=False)
    assert (
        load_task("places365", tmp_path).fingerprint
        == load_task("places365", data_root).fingerprint
    )


def test_outlier_sets_are_found_in_the_mcm_and_locoop_layouts(data_root, tmp_path):
    (tmp_path / "imagenet").mkdir()
    (tmp_path / "imagenet" / "images").symlink_to(data_root / "imagenet")
    large.write_outlier_sets(tmp_path, textures="Texture")
    actual = load_task("imagenet-ood", tmp_path)
    assert actual.fingerprint == load_task("imagenet-ood", data_root).fingerprint
    assert actual.outliers == {
        "iNaturalist": range(1000, 1002),
        "SUN": range(1002, 1004),
        "Places": range(1004, 1006),
        "Textures": range(1006, 1008),
    }


def test_outlier_set_larger_than_the_protocols_raises(data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(
        imagenet_ood, "OUTLIER_SETS", [imagenet_ood.OUTLIER_SETS[0]._replace(image_count=100)]
    )
    (tmp_path / "iNaturalist").symlink_to(data_root / "iNaturalist")
    with pytest.raises(UTLError, match=r" 100 .* 2,020"):
        load_task("imagenet-ood", tmp_path)
