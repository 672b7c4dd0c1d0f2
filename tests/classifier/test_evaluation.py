import json
import shutil

import pytest
from PIL import ImageOps

from tests.classifier.synthetic_images import make_smooth_image, run_evaluate, write_classes
from tests.conftest import assert_cli_error, invoke_cli

NAMES = ["t-shirt", "Granny Smith", "hat"]


@pytest.fixture
def train(fit, tmp_path):
    directory = write_classes(tmp_path / "train", NAMES, count=8, draw=make_smooth_image)
    rejects = write_classes(
        tmp_path / "rejects", [None] * 3 + ["mixed"], count=2, draw=make_smooth_image
    )
    fit("--method", "prototypes", "--reject", rejects, directory=directory)
    return directory


@pytest.fixture
def labels(train, model, tmp_path):
    def evaluate_directories(*directories, options=()):
        shutil.rmtree(tmp_path / "test", ignore_errors=True)
        test = write_classes(tmp_path / "test", directories, 20, 1, make_smooth_image)
        outcome = invoke_cli("evaluate", model, test, "--format", "json", *options)
        if outcome.exit_code:
            return outcome
        return [row["label"] for row in json.loads(outcome.stdout)["classes"]]

    return evaluate_directories


def test_training_images_and_their_duplicates_are_excluded_and_reported(
    train, model, tmp_path, cache_directory
):
    shutil.rmtree(cache_directory)
    assert_cli_error(invoke_cli("evaluate", model, train), "hat/0.png")
    test = write_classes(tmp_path / "test", [*NAMES, "new"], 20, 2, make_smooth_image)
    clean = run_evaluate(model, test)
    make_smooth_image(0, 1).resize((80, 80)).save(test / "t-shirt" / "resaved.jpg", quality=50)
    ImageOps.mirror(make_smooth_image(2, 0)).rotate(90).save(test / "hat" / "turned.png")
    make_smooth_image(3, 0).save(test / "new" / "rejected.jpg")
    make_smooth_image(1, 0).save(test / "new" / "moved.bmp")
    metrics = run_evaluate(model, test)
    assert (clean.pop("left_out"), len(metrics.pop("left_out"))) == ([], 4)
    assert metrics.pop("classes") == clean.pop("classes")
    assert metrics == pytest.approx(clean, abs=1e-3)
    assert "turned.png" in invoke_cli("evaluate", model, test).stderr


def test_directories_are_matched_in_any_spelling_and_at_any_depth(labels):
    assert labels("TShirt", "granny_smith", None, "shoe") == [NAMES[0], NAMES[1], None]
    nested = labels("Clothes/T-Shirt/new", "Fruit/Apple/Granny-Smith", None, "Fruit/Apple/Pink")
    assert nested == [NAMES[0], NAMES[1], None]


def test_an_unknown_with_the_letters_and_digits_of_a_class_stays_unknown(fit, model, tmp_path):
    fit("--method", "prototypes", directory=write_classes(tmp_path / "codes", ["1-12", "A"]))
    test = write_classes(tmp_path / "test", ["1-12", "A", "11-2", "A-"], 20, 2)
    assert [row["label"] for row in run_evaluate(model, test)["classes"]] == [
        "1-12",
        "A",
        None,
        None,
    ]


def test_similar_class_name_is_an_error_only_if_the_class_has_no_images(labels):
    for typo in ("t-shirts", "tshrit", "shirt", "Clothes/hats"):
        assert_cli_error(labels(typo, "Granny Smith"), "--unknown", typo.split("/")[-1])
    assert_cli_error(labels("t-shirts", None, "hats"), "'t-shirts' and", "'hats' and", "--unknown")
    assert labels("shirt", None, "hat", options=["--unknown", "shirt"]) == ["hat", None]
    assert labels("t-shirt", None, None, "shirt") == ["t-shirt", None]
    assert_cli_error(labels(None, None, "hat", "unknown/hat"), "--unknown unknown")
    assert_cli_error(labels("old/hat/t-shirt"), "old/hat/t-shirt")


def test_duplicates_and_groups_do_not_narrow_the_intervals(train, model, tmp_path):
    def get_interval(source):
        (row,) = run_evaluate(model, source)["classes"]
        return row["accepted_interval"]

    test = write_classes(tmp_path / "test", [None, None, None, "new"], 20, 1, make_smooth_image)
    alone = get_interval(test)
    for number in range(5):
        shutil.copy(test / "new" / "20.png", test / "new" / f"copy {number}.png")
    assert get_interval(test) == alone
    shutil.copytree(test / "new", test / "hat")
    assert_cli_error(invoke_cli("evaluate", model, test), "hat/", "new/")

    many = write_classes(tmp_path / "many", [None, None, None, "new"], 20, 6, make_smooth_image)
    (tmp_path / "list.csv").write_text("".join(f"{path},new,one\n" for path in many.glob("*/*")))
    low, high = get_interval(tmp_path / "list.csv")
    assert high - low >= 97.5 - 1e-6  # that of one image
