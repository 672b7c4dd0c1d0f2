import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import estimator_checks_generator

import utl
from tests.classifier.synthetic_images import make_class_array
from tests.conftest import PROJECT_ROOT
from tests.devices.simulated_gpu import simulate_gpu
from tests.problems import make_clusters
from tests.synthetic_datasets import make_noise, save_image
from utl.classifier.fitting import training
from utl.classifier.fitting.config import FitConfig, FitOptions
from utl.classifier.serialization import MODEL_FORMAT
from utl.common.serialization import FileFormat
from utl.encoders.int8_linear import is_int8_available
from utl.methods.coop import CoOp


@pytest.mark.parametrize(("sizes", "copies"), [([16] * 6, 1), ([16] * 6, 3), ([40, 40], 1)])
def test_threshold_achieves_the_target_tpr(classifier, sizes, copies):
    kept = []
    for seed in range(5):
        features, labels = make_clusters(sizes, seed, noise=1.2)
        jitter = 0.002 * np.random.default_rng(seed).normal(size=(copies, *features.shape))
        fitted = classifier("prototypes", keep=0.9)
        fitted.fit(np.concatenate(features.numpy() + jitter), labels.repeat(copies))
        kept.append(
            np.mean(fitted.predict(make_clusters([200] * len(sizes), 9, noise=1.2)[0]) != -1)
        )
    assert 0.87 < np.mean(kept) < 0.95


@pytest.mark.parametrize("method", ["utl+", "prototypes+", "utl", "clip", "neglabel", "arpl"])
def test_loaded_model_matches_the_fitted_model(classifier, tmp_path, method):
    features, labels = make_clusters([6, 6, 6])
    fitted = classifier(method).fit(features, np.array(["cat", "oak", "bus"])[labels])
    fitted.threshold_ = float(np.median(fitted.score_samples(features)))
    fitted.save(tmp_path / "model")
    loaded = utl.OpenSetClassifier.load(tmp_path / "model")
    assert loaded.score_samples(features) == pytest.approx(fitted.score_samples(features), abs=1e-4)
    assert loaded.predict(features).tolist() == fitted.predict(features).tolist()
    assert loaded.predict(features).tolist().count(None) == 9


def test_predict_labels_known_classes_and_rejects_an_unknown_class(classifier):
    fitted = classifier("prototypes").fit(*make_clusters([20] * 5, noise=0.4))
    features, labels = make_clusters([20] * 6, seed=1, noise=0.4)
    assert fitted.predict(features)[100:].tolist() == [-1] * 20
    assert fitted.predict_nearest(features)[:100].tolist() == labels[:100].tolist()
    assert fitted.score(features, labels) > 0.9


def test_scores_are_independent_of_input_type_and_batching(classifier, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(10)]
    for index, path in enumerate(paths):
        save_image(path, make_noise(index))
    fitted = classifier().fit(paths, ["cat", "oak"] * 5)
    scores = fitted.score_samples(paths)
    for same in ([Image.fromarray(make_noise(i)) for i in range(10)], fitted.transform(paths)):
        assert fitted.score_samples(same) == pytest.approx(scores, abs=1e-3)
    assert [fitted.score_samples(path)[0] for path in paths] == pytest.approx(scores, abs=1e-3)
    assert fitted.predict([]).shape == (0,)


def test_step_count_is_capped(classifier, monkeypatch):
    steps = []
    monkeypatch.setattr(training, "MAX_STEPS_PER_STAGE", 6)
    loss = CoOp.loss
    monkeypatch.setattr(CoOp, "loss", lambda *arguments: steps.append(1) or loss(*arguments))
    classifier("coop").fit(*make_clusters([500, 500]))
    assert 0 < len(steps) <= 5 * 6  # the model and its four folds


def test_estimator_clones_and_rejects_invalid_input(classifier):
    unfitted, (features, labels) = clone(classifier("prototypes", keep=0.8)), make_clusters([3, 3])
    assert unfitted.get_params()["keep"] == 0.8
    with pytest.raises(NotFittedError):
        unfitted.predict(features)
    for inputs, arguments, pattern in [
        (features, labels[:5], "y has 5"),
        (features, labels - 1, "-1"),
        (features[:, :9], labels, r"\[images, 32\]"),
        (features * np.nan, labels, "NaN"),
        (features[2:4], labels[2:4], "2 distinct"),
        ([object()] * 6, labels, "image 0"),
        (np.zeros((3, 9, 9), np.uint8), labels, "3, 9, 9"),
        (np.ones((64, 64)), labels, "64 x 64"),
        (features, None, "y is None"),
    ]:
        with pytest.raises(utl.UTLError, match=pattern):
            unfitted.fit(inputs, arguments)


def test_explicit_batch_size_is_preserved(classifier, monkeypatch):
    sizes, loss = set(), CoOp.loss
    monkeypatch.setattr(training, "MAX_STEPS_PER_STAGE", 1)
    monkeypatch.setattr(
        CoOp,
        "loss",
        lambda estimator, batch: sizes.add(len(batch.labels)) or loss(estimator, batch),
    )
    settings = {"OPTIM.MAX_EPOCH": 1, "DATALOADER.TRAIN_X.BATCH_SIZE": 10}
    classifier("coop", settings=settings).fit(*make_clusters([14, 14]))
    assert sizes == {10}


def test_arrays_and_bytes_are_images(classifier):
    fitted = classifier("prototypes").fit(np.stack([make_noise(i) for i in range(6)]), [0, 1] * 3)
    grey = make_noise(9, size=fitted.n_features_in_)[..., 0]
    Image.fromarray(grey).save(file := io.BytesIO(), "PNG")
    (score,) = fitted.score_samples(Image.fromarray(grey))
    for same in (grey, [grey], file.getvalue(), np.dstack([grey] * 3), [grey[..., None] / 255]):
        assert fitted.score_samples(same) == pytest.approx([score], abs=1e-3)


def test_setting_the_threshold_updates_the_rates(classifier, tmp_path):
    fitted = classifier("prototypes").fit(*make_clusters([40] * 3))
    lower = classifier("prototypes", keep=0.6).fit(*make_clusters([40] * 3))
    fitted.threshold_ = lower.threshold_
    fitted.save(tmp_path / "model")
    for fit_result in (fitted, utl.OpenSetClassifier.load(tmp_path / "model")):
        assert (fit_result.keep_, fit_result.expected_) == (pytest.approx(0.6), lower.expected_)


def test_an_old_model_has_no_stale_rate_and_no_probabilities(backbone, tmp_path):
    tensors, header = MODEL_FORMAT.read_tensors(
        PROJECT_ROOT / "tests/release/0.2.1/models/prototypes.utl"
    )
    header["model"]["weights"] = backbone.fingerprint
    FileFormat("models", version=1).write_tensors(tmp_path / "old", tensors, header)
    old = utl.OpenSetClassifier.load(tmp_path / "old", backbone)
    assert old.keep_ > 0.5
    old.threshold_ += 1
    assert {old.keep_, *(row["kept"] for row in old.expected_.values())} == {None}
    with pytest.raises(utl.UTLError, match="utl fit"):
        old.predict_proba(make_clusters([1])[0])


@pytest.mark.parametrize("method", ["prototypes", "coop"])
def test_estimator_pickles_after_use_and_loads_with_its_parameters(classifier, tmp_path, method):
    options = {"seed": np.int64(7), "keep": np.float32(0.75), "names": {0: "cat", 1: "oak"}}
    options["unknown_label"] = np.int64(9)
    fitted = classifier(method, **options).fit(*make_clusters([6, 6]))
    scores = fitted.score_samples([make_noise(1)])
    assert pickle.loads(pickle.dumps(fitted)).score_samples([make_noise(1)]) == pytest.approx(
        scores
    )
    fitted.save(tmp_path / "model")
    again = clone(utl.OpenSetClassifier.load(tmp_path / "model")).fit(*make_clusters([6, 6]))
    assert (again.seed, again.unknown_label, again.threshold_) == (
        7,
        9,
        pytest.approx(fitted.threshold_),
    )


@pytest.mark.parametrize("method", ["utl+", "coop"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_results_are_independent_of_grad_and_autocast_modes(
    classifier, train_directory, method, mode
):
    paths = sorted(train_directory.glob("*/[01].png"))
    plain = classifier(method).fit(
        train_directory, reject=[make_class_array(3, 0), make_class_array(4, 0)]
    )
    with mode():
        fitted = classifier(method).fit(
            train_directory, reject=[make_class_array(3, 0), make_class_array(4, 0)]
        )
        scores = fitted.score_samples(paths)
    assert scores == pytest.approx(plain.score_samples(paths), abs=1e-4)
    assert fitted.threshold_ == pytest.approx(plain.threshold_, abs=1e-4)


def test_estimator_cross_validates_with_string_labels_and_a_loaded_backbone(classifier, backbone):
    features, labels = make_clusters([12, 12])
    words = np.array(["cat", "oak"])[labels]
    estimator = classifier("prototypes", backbone=backbone, keep=0.6, unknown_label="?")
    scores = cross_val_score(estimator, features.numpy(), words, cv=2, scoring="accuracy")
    assert scores == pytest.approx(cross_val_score(estimator, features.numpy(), words, cv=2))
    assert 0.3 < scores.mean() < 1
    assert estimator.fit(features, words).model_.backbone is backbone


def test_the_default_backbone_suits_the_method(classifier):
    pair = "SigLIP2-B/16+DINOv2-B/14"
    for method, name in [("prototypes", pair), ("coop", "ViT-B/16")]:
        assert FitConfig.from_options(method, FitOptions()).run_config.backbone == name
    with pytest.raises(utl.UTLError, match='backbone="ViT-B/16"'):
        classifier("prototypes").fit(np.ones((4, 512)), [0, 0, 1, 1])


def test_the_checks_of_scikit_learn_pass_where_they_need_no_features_of_any_width(backbone):
    classifier, passed = utl.OpenSetClassifier("prototypes", backbone=backbone), 0
    for estimator, check in estimator_checks_generator(classifier):
        try:
            check(estimator)
            passed += 1
        except (Exception, pytest.skip.Exception) as error:
            assert "[images, 32]" in f"{error} {error.__cause__}" or "SCIPY_ARRAY_API" in str(error)
    assert passed >= 25


def test_a_model_file_cannot_make_a_refit_run_code(classifier, tmp_path):
    classifier("prototypes").fit(*make_clusters([3, 3])).save(tmp_path / "model")
    tensors, header = MODEL_FORMAT.read_tensors(tmp_path / "model")
    (tmp_path / "code.py").write_text("raise SystemExit")
    header["model"]["method"] = str(tmp_path / "code.py")
    MODEL_FORMAT.write_tensors(tmp_path / "model", tensors, header)
    with pytest.raises(utl.UTLError, match="not installed"):
        utl.OpenSetClassifier.load(tmp_path / "model").fit(*make_clusters([3, 3]))


def test_named_classes_are_sorted_and_are_scored_by_directory_too(
    classifier, train_directory, tmp_path
):
    directories = sorted(path.name for path in train_directory.iterdir())
    words = ["zebra", "oak", "bus"]
    (tmp_path / "names.csv").write_text(
        "\n".join(map(",".join, zip(directories, words, strict=True)))
    )
    fitted = classifier("prototypes", names=str(tmp_path / "names.csv")).fit(train_directory)
    fitted.threshold_ = -1e9
    paths = [min((train_directory / directory).iterdir()) for directory in directories]
    assert fitted.classes_.tolist() == ["bus", "oak", "zebra"]
    assert fitted.predict_proba(paths).argmax(axis=1).tolist() == [2, 1, 0]
    assert fitted.score(paths, directories) == fitted.score(paths, ["Zebra", "OAK", "bus"]) == 1
    with paths[0].open("rb") as file:
        assert fitted.predict(file).tolist() == ["zebra"]
    assert fitted.sort_into(make_class_array(0, 99), train_directory) == {directories[0]: 1}
    with pytest.raises(utl.UTLError, match=str(train_directory)):
        fitted.predict(train_directory)


def test_unknown_label_cannot_collide_with_an_integer_class(classifier):
    features, labels = make_clusters([6, 6])
    fitted = classifier("prototypes", unknown_label=0.5, names={"0": "cat"}).fit(features, labels)
    fitted.threshold_ = 1e9
    assert fitted.predict(features[:1]).tolist() == [0.5]
    assert fitted.score(features, [-1] * 12) == 1
    assert fitted.model_.metadata.class_names == ["cat", "1"]
    with pytest.raises(utl.UTLError, match="names"):
        classifier("prototypes", names={7: "cat"}).fit(features, labels)


@pytest.mark.skipif(not is_int8_available(torch.device("cpu")), reason="needs an x86 processor")
def test_an_int8_model_runs_in_float32_on_a_device_without_it(classifier, train_directory, model):
    fitted = classifier("prototypes", precision="int8").fit(train_directory)
    fitted.save(model)
    paths = sorted(train_directory.glob("*/*"))
    with simulate_gpu():
        loaded = utl.OpenSetClassifier.load(model, device="cuda")
        assert loaded.model_.backbone.precision == "float32"
        nearest = loaded.predict_nearest(paths)
    assert nearest.tolist() == fitted.predict_nearest(paths).tolist()
