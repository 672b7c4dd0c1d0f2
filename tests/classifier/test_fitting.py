"""What `utl fit` does with odd files and odd methods, and which images it calls suspect."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import utl
from tests.classifier.synthetic_images import (
    make_class_array,
    make_smooth_image,
    run_predict,
    write_classes,
)
from tests.conftest import assert_cli_error
from tests.problems import make_clusters
from tests.synthetic_datasets import make_noise, save_image
from utl.images import decoding
from utl.images.image_ref import ImageRef
from utl.learning.heads import TextHead
from utl.methods.clip import ZeroShot
from utl.methods.prototypes import VisualPrototypes
from utl.scores import Decision, decide


def test_each_file_is_read_and_decoded_once(classifier, tmp_path, monkeypatch):
    classifier("prototypes").fit(write_classes(tmp_path / "first", "ab", 50, 2))
    calls, content, decode = [], ImageRef.read_bytes, decoding.decode_image
    monkeypatch.setattr(
        ImageRef, "read_bytes", lambda image: calls.append("read") or content(image)
    )
    monkeypatch.setattr(
        decoding, "decode_image", lambda *data: calls.append("decode") or decode(*data)
    )
    classifier("prototypes").fit(write_classes(tmp_path / "images", "ab"))
    assert sorted(calls) == ["decode"] * 16 + ["read"] * 16


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_without_its_end_marker_is_read_and_one_without_pixels_is_not(tmp_path, progressive):
    make_smooth_image(0, 0).save(path := tmp_path / "a.jpg", progressive=progressive)
    intact, content = ImageRef(str(path)).open(), path.read_bytes()
    assert ImageRef("a", data=content[:-2]).open().tobytes() == intact.tobytes()
    with pytest.raises(utl.UTLError, match="truncated"):
        ImageRef("a", data=content[:-200]).open()


def test_broken_files_can_be_skipped_by_name(fit, train_directory, model):
    fit("--method", "prototypes")
    before = model.read_bytes(), run_predict(model, train_directory / "unknown" / "0.png")
    (train_directory / "unknown" / "cut.png").write_text("cut")
    assert "cut.png" in fit("--method", "prototypes", "--skip-broken").stderr
    assert run_predict(model, train_directory / "unknown" / "0.png") == before[1]
    (train_directory / "new").mkdir()
    (train_directory / "unknown" / "cut.png").rename(train_directory / "new" / "cut.png")
    assert_cli_error(fit("--method", "prototypes", "--skip-broken"), "new")


def test_a_hot_pixel_does_not_decide_an_images_range(tmp_path):
    dark = 3 * make_noise(0, size=64)[..., 0].astype(np.uint16) + 7
    save_image(tmp_path / "plain.png", dark)
    dark[0, 0] = 4095
    save_image(tmp_path / "hot.png", dark)
    plain, hot = (np.asarray(ImageRef(str(tmp_path / f)).open()) for f in ("plain.png", "hot.png"))
    assert np.array_equal(plain[1:], hot[1:])


def test_16_bit_images_share_one_range_that_the_model_keeps(fit, model, tmp_path):
    def make_gray_image(label, index):
        return (make_noise(label, index)[..., 0] // 2 + 127 * label).astype(np.uint8)

    def make_thermal_image(label, index):
        return 29000 + 2 * make_gray_image(label, index).astype(np.uint16)

    fit(
        "--method",
        "prototypes",
        directory=write_classes(tmp_path / "8", "ab", draw=make_gray_image),
    )
    expected = [row["score"] for row in run_predict(model, tmp_path / "8")]
    directory = write_classes(tmp_path / "16", "ab", draw=make_thermal_image)
    assert "29508" in fit("--method", "prototypes", directory=directory).stderr
    assert [row["nearest"] for row in run_predict(model, directory)] == [*"a" * 8, *"b" * 8]
    fit("--method", "prototypes", "--levels", "29000,29510", directory=directory)
    assert [row["score"] for row in run_predict(model, directory)] == pytest.approx(
        expected, abs=1e-3
    )
    loaded = utl.OpenSetClassifier.load(model)
    for data in (make_thermal_image(0, 0), Image.fromarray(make_thermal_image(0, 0))):
        assert loaded.score_samples(data) == pytest.approx(expected[:1], abs=1e-3)
    assert_cli_error(fit("--levels", "9,3"), "--levels")


def test_mislabelled_duplicates_and_known_rejects_are_listed_and_shown(fit, tmp_path):
    train = write_classes(tmp_path / "train", "abc", count=14, draw=make_smooth_image)
    rejects = write_classes(
        tmp_path / "rejects", [None] * 3 + ["x", "y"], count=10, draw=make_smooth_image
    )
    make_smooth_image(1, 50).save(train / "a" / "<stray>.png")
    make_smooth_image(2, 3).save(train / "b" / "duplicate.jpg")
    make_smooth_image(0, 51).save(rejects / "known.png")
    words = ["--reject", rejects, "--false-accept", 0.05, "--report", tmp_path / "r.html"]
    listed = fit("--method", "prototypes", *words, directory=train).stdout.partition(
        "label issues"
    )[2]
    duplicates, known, misclassified = (part.splitlines()[0] for part in listed.split(":\n")[1:])
    assert "b/duplicate.jpg" in duplicates and "c/3.png" in duplicates
    assert "known.png (reject): a, " in known and "<stray>.png (a): b, " in misclassified
    page = (tmp_path / "r.html").read_text()
    assert "&lt;stray&gt;" in page and "<stray>" not in page and str(tmp_path) not in page
    assert page.count("data:image/jpeg") == 4 * page.count('class="images"') > 0


def test_cross_class_duplicate_is_excluded_from_calibration(classifier, tmp_path):
    train = write_classes(tmp_path / "train", "ab", count=6, draw=make_smooth_image)
    make_smooth_image(0, 3).save(train / "b" / "duplicate.jpg")
    assert len(classifier("prototypes").fit(train).model_.out_of_fold_scores.scores) == 11
    shutil.rmtree(train / "b")
    write_classes(
        train, [None, "flipped"], count=6, draw=lambda _, i: ImageOps.flip(make_smooth_image(0, i))
    )
    assert len(classifier("prototypes").fit(train).model_.out_of_fold_scores.scores) == 12


class Broken(ZeroShot):
    name = "broken"

    def classifier(self):
        return lambda features: decide(features[:, :3] * torch.nan)


def test_nan_scores_are_rejected(classifier):
    with pytest.raises(utl.UTLError, match=r"broken.*NaN"):
        classifier(Broken, settings=None).fit(
            [make_class_array(k % 3, k) for k in range(9)], [*"abc"] * 3
        )


class ShiftedHead(TextHead):
    def forward(self, features):
        logits, scores = super().forward(features)
        return Decision(logits, {rule: score + 50 for rule, score in scores.items()})


class OwnForward(ZeroShot):
    name = "own-forward"

    def head(self):
        return ShiftedHead(**super().head().state_dict())


class OwnClassifier(VisualPrototypes):
    name = "own-classifier"

    def classifier(self):
        head = self.head()
        return lambda x: Decision(head(x).logits, {"sum": head(x).scores["sum"] - 50})


@pytest.mark.parametrize("method", [OwnForward, OwnClassifier])
def test_the_threshold_and_the_predictions_come_from_one_score(classifier, method, tmp_path):
    features, labels = make_clusters([20] * 3)
    classifier(method, settings=None).fit(features, np.array([*"abc"])[labels]).save(tmp_path / "m")
    loaded = utl.OpenSetClassifier.load(tmp_path / "m", method=method)
    scores = loaded.score_samples(make_clusters([100] * 3, seed=1)[0])
    assert 0.85 < np.mean(scores >= loaded.threshold_) < 1
    assert abs(scores.mean()) > 25
