import os
import shutil

import pytest
import torch

from tests.classifier.synthetic_images import make_class_array, write_classes
from tests.conftest import assert_cli_error, invoke_cli
from tests.problems import make_clusters
from tests.synthetic_datasets import save_image
from utl.classifier.sorting import clustering
from utl.classifier.sorting.sorter import to_directory_name
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.images.duplicates import compute_class_distance
from utl.vocabulary.wordnet import load_nouns


@pytest.fixture(autouse=True)
def few_words(monkeypatch):
    monkeypatch.setattr(clustering, "SEED_VOCABULARY_SIZE", 50)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def test_images_are_copied_by_prediction_and_the_result_can_be_fitted(fit, model, tmp_path):
    train = write_classes(tmp_path / "train", ["red", "green", "blue"], count=20)
    fit("--method", "prototypes", "--keep", 0.98, directory=train)
    new, out = write_classes(tmp_path / "new", ["a", "b", None, "c", "d"], 30, 3), tmp_path / "out"
    save_image(out / "red" / "30.png", make_class_array(0, 99))
    before, mine = read_files(new), (out / "red" / "30.png").read_bytes()
    invoke_cli("predict", model, new, "--sort-into", out)
    assert (read_files(new), (out / "red" / "30.png").read_bytes()) == (before, mine)
    assert sorted(read_files(out).values()) == sorted([*before.values(), mine])
    first, second = sorted(out.glob("unknown ? (guess *)"))
    groups = [read_files(first), read_files(second)]
    assert groups in ([read_files(new / a), read_files(new / b)] for a, b in ("cd", "dc"))

    first.rename(out / "corrected")
    done = read_files(out)
    assert "rejects: 12" in invoke_cli("predict", model, new, "--sort-into", out).stderr
    assert read_files(out) == done
    again = invoke_cli("predict", model, new, out, "--sort-into", out)
    assert (again.exit_code, read_files(out)) == (0, done)
    assert second.name in fit("--method", "prototypes", directory=out).stdout
    assert_cli_error(
        invoke_cli("predict", model, new, "--sort-into", model), "--sort-into", str(model)
    )


def test_sort_into_keeps_every_label_inside_the_output_directory(classifier, tmp_path):
    images = [make_class_array(label, index) for label in range(3) for index in range(3)]
    fitted = classifier("prototypes").fit(images, ["../x"] * 3 + ["A"] * 3 + ["a"] * 3)
    counts = fitted.sort_into([*images, make_class_array(3, 0)], tmp_path / "out")
    assert counts == {"%2E.%2Fx": 3, "A": 3, "a (2)": 3, "unlabelled": 1}
    assert [to_directory_name(label) for label in ("..", "a/b", "NUL")] == [
        "%2E%2E",
        "a%2Fb",
        "%4EUL",
    ]


def test_labels_and_file_names_round_trip_through_sorting_and_refit(classifier, tmp_path):
    labels = ["AC/DC", "unlabelled", "50%20off", "no."]
    fitted = classifier("prototypes").fit(
        [make_class_array(k, i) for k in range(4) for i in range(4)], sorted(labels * 4)
    )
    fitted.threshold_ = -1e9
    write_classes(tmp_path / "new", "abcd", 20, 2)
    name = os.fsdecode("фото.png".encode("cp1251"))
    (tmp_path / "new" / "a" / "20.png").rename(tmp_path / "new" / "a" / name)
    fitted.sort_into(tmp_path / "new", tmp_path / "out")
    assert len(list(tmp_path.glob(f"out/*/{name}"))) == 1
    assert classifier("prototypes").fit(tmp_path / "out").classes_.tolist() == sorted(labels)


def test_name_collisions_take_one_attempt_per_file_and_leave_no_partial_file(
    classifier, train_directory, tmp_path, monkeypatch
):
    fitted, tries, lexists = classifier("prototypes").fit(train_directory), [], os.path.lexists
    fitted.threshold_ = -1e9
    for number in range(30):
        save_image(tmp_path / "new" / str(number) / "a.png", make_class_array(0, 20 + number))
    monkeypatch.setattr(os.path, "lexists", lambda path: tries.append(path) or lexists(path))
    assert sum(fitted.sort_into(tmp_path / "new", tmp_path / "out").values()) == 30
    assert len([path for path in tries if str(path).endswith(".png")]) <= 60
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fitted.sort_into(tmp_path / "new", tmp_path / "cut")
    assert not read_files(tmp_path / "cut")


def test_reject_images_are_skipped_by_sorting(fit, train_directory, model, tmp_path):
    new = write_classes(tmp_path / "new", [None] * 3 + ["other"], count=3)
    fit("--method", "prototypes", "--reject", shutil.copytree(new, tmp_path / "rejects"))
    assert "rejects: 3" in invoke_cli("predict", model, new, "--sort-into", train_directory).stderr
    assert len(read_files(train_directory)) == 24


def test_cluster_diameter_matches_the_known_classes_beyond_the_subsample(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_LINKAGE_SAMPLES", 20)
    class_distance = compute_class_distance(*make_clusters([8] * 9, noise=0.5), torch.arange(72))
    features = make_clusters([1, 12, 20], noise=0.35, first=5)[0]
    assert clustering.cluster_features(features, class_distance) == [
        list(range(13, 33)),
        list(range(1, 13)),
    ]


def test_suggested_name_is_the_nearest_word_outside_the_known_classes(backbone):
    word = load_nouns().negative_words[7]
    features = backbone.encode_names([word], DEFAULT_TEMPLATE)
    assert clustering.suggest_names(backbone, [features], ["cat"]) == [word]
    assert clustering.suggest_names(backbone, [features], [word]) != [word]
    assert clustering.get_class_name(clustering.format_cluster_directory(3, word)) == word
