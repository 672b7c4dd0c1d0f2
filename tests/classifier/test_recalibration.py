import shutil

import numpy as np
import pytest
import torch

from tests.classifier.synthetic_images import (
    make_smooth_image,
    run_evaluate,
    run_predict,
    write_classes,
)
from tests.conftest import assert_cli_error, invoke_cli
from tests.problems import make_clusters
from utl import OpenSetClassifier
from utl.common.errors import UTLError

NAMES = ["red", "green", "blue"]


@pytest.fixture
def calibration_directory(fit, tmp_path):
    """Fit the model, and return a directory with 8 new images per class."""
    train_directory = write_classes(tmp_path / "train", NAMES, draw=make_smooth_image)
    fit("--method", "prototypes", directory=train_directory)
    return write_classes(tmp_path / "calibration", NAMES, first=50, draw=make_smooth_image)


def compute_accept_rate(fitted, features):
    return np.mean(fitted.predict(features) != -1)


@pytest.mark.parametrize("class_count", [2, 4, 10])
def test_one_class_is_an_error_that_names_the_others(classifier, class_count):
    fitted = classifier("prototypes").fit(*make_clusters([16] * class_count))
    threshold = fitted.threshold_
    with pytest.raises(UTLError) as error:
        fitted.calibrate(make_clusters([20], seed=1)[0])
    listed = [line.split(":")[0].strip() for line in str(error.value).splitlines()[1:]]
    assert listed == [str(label) for label in range(1, class_count)]
    assert fitted.threshold_ == threshold


def test_a_single_image_does_not_cover_one_of_two_classes(classifier):
    fitted = classifier("prototypes").fit(*make_clusters([16, 16]))
    with pytest.raises(UTLError, match="1: needs 5, got 1"):
        fitted.calibrate(make_clusters([30, 1], seed=1)[0])


def test_a_large_sample_of_the_classes_is_enough(classifier):
    fitted = classifier("prototypes").fit(*make_clusters([8] * 30, noise=0.3))
    fitted.calibrate(make_clusters([3] * 20, seed=1, noise=0.3)[0])
    assert compute_accept_rate(fitted, make_clusters([20] * 30, seed=2, noise=0.3)[0]) > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_a_dominant_easy_class_does_not_reject_the_hard_one(classifier, seed):
    def make_samples(easy_count, hard_count, seed):
        easy = make_clusters([easy_count], seed, noise=0.2)[0]
        other = make_clusters([easy_count], seed, first=1, noise=0.2)[0]
        hard = make_clusters([hard_count], seed + 50, first=2, noise=0.9)[0]
        return torch.cat([easy, other, hard])

    fitted = classifier("prototypes").fit(make_samples(16, 16, seed), np.repeat([0, 1, 2], 16))
    fitted.calibrate(make_samples(200, 15, seed + 10))
    assert compute_accept_rate(fitted, make_samples(200, 200, seed + 20)) > 0.9


def test_outliers_are_named_and_raise_the_estimated_false_accept_rate(classifier):
    fitted = classifier("prototypes").fit(*make_clusters([16] * 4, noise=0.3))
    known = make_clusters([8] * 4, seed=1, noise=0.3)[0]
    unknown = make_clusters([30] * 4, seed=2, first=10, noise=0.3)[0]
    fitted.calibrate(known)
    assert fitted.held_out_false_accept_ < 0.1 and compute_accept_rate(fitted, unknown) < 0.1
    lowest_rows = torch.from_numpy(fitted.score_samples(unknown).argsort()[:2])
    fitted.calibrate(torch.cat([known, unknown[lowest_rows]]))
    assert {path for path, _, _ in fitted.threshold_images_} == {"row 32", "row 33"}
    assert fitted.held_out_false_accept_ > 0.3 and compute_accept_rate(fitted, unknown) > 0.9


def test_reject_images_measure_the_false_accept_rate_and_change_no_score(classifier):
    fitted = classifier("prototypes").fit(*make_clusters([16] * 4))
    known = make_clusters([25] * 4, seed=1, noise=1.3)[0]
    rejects, unknown = (make_clusters([50] * 4, seed, first=10, noise=1.3)[0] for seed in (2, 3))
    scores = fitted.score_samples(unknown)
    threshold = fitted.calibrate(known).threshold_
    assert fitted.false_accept_ is None
    assert fitted.calibrate(known, reject=rejects).threshold_ == threshold
    assert fitted.false_accept_ == pytest.approx(compute_accept_rate(fitted, rejects), abs=0.01)
    assert fitted.score_samples(unknown).tolist() == scores.tolist()


def test_command_names_the_lowest_images_and_estimates_unknowns(calibration_directory, model):
    rows = sorted(run_predict(model, calibration_directory), key=lambda row: row["score"])
    stdout = invoke_cli("calibrate", model, calibration_directory, "-o", model).stdout
    assert [row["path"] in stdout for row in rows] == [True] * 2 + [False] * 22
    assert "% of unknown images" in stdout


def test_command_names_the_missing_class(calibration_directory, model):
    write_classes(calibration_directory, NAMES, first=60, draw=make_smooth_image)
    shutil.rmtree(calibration_directory / "green")
    result = invoke_cli("calibrate", model, calibration_directory, "-o", model)
    assert_cli_error(result, "green: needs 3, got 0")


def test_reject_directory_may_lie_among_the_classes(calibration_directory, model, weights_file):
    rejects = write_classes(calibration_directory, [None] * 3 + ["other"], draw=make_smooth_image)
    arguments = ["calibrate", model, calibration_directory, "-o", model, "--false-accept", 0.2]
    assert_cli_error(invoke_cli(*arguments), "other", "--reject")
    assert invoke_cli(*arguments, "--reject", rejects / "other").exit_code == 0
    calibrated = OpenSetClassifier.load(model)
    assert calibrated.false_accept == 0.2
    assert calibrated.false_accept_ < 0.3
    assert sum(label is not None for label in calibrated.predict([*rejects.glob("other/*")])) <= 1


def test_false_accept_needs_reject_images(calibration_directory, model):
    arguments = ["calibrate", model, calibration_directory, "-o", model, "--false-accept", 0.2]
    assert_cli_error(invoke_cli(*arguments), "--false-accept", "--reject")


@pytest.mark.parametrize(
    ("header", "suffix"), [("", ""), ("path\n", ""), ("path,label\n", ","), ("path,group\n", ",")]
)
def test_manifest_needs_no_labels(calibration_directory, model, tmp_path, header, suffix):
    paths = sorted(calibration_directory.glob("*/*"))
    manifest = tmp_path / "paths.csv"
    manifest.write_text(header + "".join(f"{path}{suffix}\n" for path in paths))
    expected = OpenSetClassifier.load(model).calibrate(paths).threshold_
    assert invoke_cli("calibrate", model, manifest, "-o", model).exit_code == 0
    assert OpenSetClassifier.load(model).threshold_ == pytest.approx(expected)


@pytest.mark.parametrize("input_kind", ["directory", "paths", "features"])
def test_evaluate_excludes_and_names_the_calibration_images(
    calibration_directory, model, tmp_path, input_kind
):
    fitted = OpenSetClassifier.load(model)
    paths = sorted(calibration_directory.glob("*/*"))
    inputs = {
        "directory": calibration_directory,
        "paths": paths,
        "features": fitted.transform(paths),
    }
    fitted.calibrate(inputs[input_kind]).save(model)
    assert_cli_error(invoke_cli("evaluate", model, calibration_directory), "calibration", "50.png")
    test_directory = write_classes(tmp_path / "test", NAMES, 20, 2, make_smooth_image)
    expected = [shutil.copy(calibration_directory / "red/50.png", test_directory / "red")]
    if input_kind != "features":
        expected.append(test_directory / "red/resaved.jpg")
        make_smooth_image(0, 51).save(expected[-1], quality=80)
    metrics = run_evaluate(model, test_directory)
    assert metrics["left_out"] == list(map(str, expected))
    assert [row["images"] for row in metrics["classes"]] == [2, 2, 2]
    assert "red/50.png" in invoke_cli("evaluate", model, test_directory).stderr


def test_a_model_of_features_recognizes_its_training_images(classifier, tmp_path):
    directory = write_classes(tmp_path / "images", NAMES, count=10, draw=make_smooth_image)
    paths = sorted(directory.glob("*/[0-7].png"))
    features = classifier("prototypes").fit(directory).transform(paths)
    fitted = classifier("prototypes").fit(features, [path.parent.name for path in paths])
    assert sorted(fitted.evaluate(directory)["left_out"]) == list(map(str, paths))
