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
from tests.synthetic_datasets import save_image
from utl import OpenSetClassifier
from utl.classifier import training_index
from utl.classifier.evaluation.calibration_inputs import append_rejects
from utl.classifier.fitting.adaptation import adapt_model
from utl.classifier.fitting.recalibration import recalibrate_model
from utl.classifier.fitting.update import update_model
from utl.classifier.inputs.training_inputs import TrainingInputs
from utl.classifier.samples import SampleTable
from utl.common.errors import UTLError
from utl.images.file_discovery import list_images

NAMES = ["red", "green", "blue", "amber"]
QUERIES = make_clusters([10] * 8, seed=7)[0]


def write_images(directory, names, first=0, count=8):
    """Write the classes `names`, each in the color of its index in NAMES."""
    selected = [name if name in names else None for name in NAMES]
    return write_classes(directory, selected, first, count, make_smooth_image)


def assert_equal_models(actual, expected, queries=QUERIES):
    """Compare within the float16 rounding of the stored features."""
    assert actual.model_.metadata.labels == expected.model_.metadata.labels
    scores = expected.score_samples(queries)
    tolerance = 0.02 * scores.std()
    assert actual.score_samples(queries) == pytest.approx(scores, abs=tolerance)
    assert actual.threshold_ == pytest.approx(expected.threshold_, abs=tolerance)
    assert actual.false_accept_ == pytest.approx(expected.false_accept_, abs=0.01)
    assert actual.predict_proba(queries) == pytest.approx(expected.predict_proba(queries), abs=0.02)


@pytest.mark.parametrize("method", ["prototypes", "utl+"])
@pytest.mark.parametrize("seed", range(3))
def test_update_equals_a_new_fit_with_rejects_and_a_pool(classifier, model, method, seed):
    features, labels = make_clusters([12] * 5, seed)
    rng = np.random.default_rng(seed)
    added_label, removed_label = rng.choice(5, 2, replace=False)
    is_added = (labels == added_label) | (torch.from_numpy(rng.random(len(labels)) < 0.2))
    is_added &= labels != removed_label
    extras = {
        "reject": make_clusters([6] * 2, seed + 1, first=5)[0],
        "unlabelled": make_clusters([15] * 8, seed + 2)[0],
    }
    options = {"keep": 0.9, "seed": 3}
    classifier(method, **options).fit(features[~is_added], labels[~is_added], **extras).save(model)
    updated = OpenSetClassifier.load(model)
    updated.update(features[is_added], labels[is_added], remove=removed_label)

    rows = is_added.long().argsort(stable=True)
    rows = rows[labels[rows] != removed_label]
    expected = classifier(method, **options).fit(features[rows], labels[rows], **extras)
    assert_equal_models(updated, expected)
    assert updated.classes_.tolist() == [label for label in range(5) if label != removed_label]


@pytest.mark.parametrize("method", ["utl+", "coop"])
def test_command_needs_no_original_image(fit, model, tmp_path, cache_directory, method):
    old = write_images(tmp_path / "old/train", ["red", "green", "blue"])
    new = write_images(tmp_path / "new", ["amber"])
    write_images(new, ["red"], first=8, count=3)
    rejects = write_classes(tmp_path / "old/rejects", [None] * 4 + ["x"], draw=make_smooth_image)
    options = ["--method", method, "--reject", rejects]
    if method == "utl+":
        pool = write_images(tmp_path / "old/pool", NAMES, first=30)
        shutil.copy(new / "amber/0.png", pool)
        options += ["--unlabelled", pool]
    shutil.copytree(old, tmp_path / "all", ignore=shutil.ignore_patterns("green"))
    shutil.copytree(new, tmp_path / "all", dirs_exist_ok=True)
    fit(*options, directory=tmp_path / "all")
    expected = OpenSetClassifier.load(model)
    fit(*options, directory=old)
    shutil.rmtree(tmp_path / "old")
    shutil.rmtree(cache_directory)

    result = invoke_cli("update", model, new, "--remove", "Green", "-o", model)
    assert result.exit_code == 0 and "amber" in result.stdout and "green" not in result.stdout
    test = write_images(tmp_path / "test", NAMES, first=50, count=3)
    updated = OpenSetClassifier.load(model)
    assert_equal_models(updated, expected, sorted(test.glob("*/*")))
    for name in ("keys", "labels", "signatures", "pool_keys"):
        indices = (fitted.model_.training_index for fitted in (updated, expected))
        assert torch.equal(*(getattr(index, name) for index in indices))
    training_image = shutil.copy(tmp_path / "all/blue/0.png", test / "blue")
    assert run_evaluate(model, test)["left_out"] == [training_image]


def test_repeated_updates_do_not_drift(classifier):
    expected = classifier("prototypes").fit(*make_clusters([12] * 3))
    updated = classifier("prototypes").fit(*make_clusters([12] * 3))
    for _ in range(4):
        updated.update(*make_clusters([12], first=3)).update(remove=[3])
    assert_equal_models(updated, expected)


def test_a_known_image_is_not_added_twice_and_gets_its_new_label(fit, model, tmp_path):
    train = write_images(tmp_path / "train", NAMES[:3])
    fit("--method", "prototypes", directory=train)
    manifest = tmp_path / "changes.csv"
    manifest.write_text(
        "path,label\ntrain/red/0.png,Blue\ntrain/red/1.png,red\ntrain/green/0.png,(refuse)\n"
    )
    result = invoke_cli("update", model, manifest, "-o", model)
    assert "red/0.png: red to blue" in result.stderr and "red/1.png" not in result.stderr
    updated = OpenSetClassifier.load(model)
    sizes = {label: row["images"] for label, row in updated.expected_.items()}
    assert sizes == {"blue": 9, "green": 7, "red": 7}
    assert updated.model_.penalty


def test_a_review_list_alone_is_a_source(fit, model, tmp_path):
    fit("--method", "prototypes", directory=write_images(tmp_path / "train", NAMES[:3]))
    write_images(tmp_path / "new", NAMES, first=20, count=2)
    rows = ["new/amber/20.png,amber", "train/red/0.png,red", "new/red/20.png,(unlabelled)"]
    manifest = tmp_path / "review.csv"
    manifest.write_text("path,label,picked for review\n" + "".join(f"{row},yes\n" for row in rows))
    assert invoke_cli("update", model, manifest, "-o", model).exit_code == 0
    index = OpenSetClassifier.load(model).model_.training_index
    assert (len(index.labels), len(index.pool_features)) == (25, 0)
    assert [index.paths[row] for row in index.picked_indices] == [
        str(tmp_path / "new/amber/20.png")
    ]


def test_groups_and_names_are_kept(classifier):
    features, labels = make_clusters([12] * 3)
    groups = np.arange(36) // 3
    names = {0: "hat", 1: "shoe", 2: "dress"}
    expected = classifier(names=names).fit(features, labels, groups=groups)
    updated = classifier(names={0: "hat", 1: "shoe"})
    updated.fit(features[:24], labels[:24], groups=groups[:24])
    updated.set_params(names={2: "dress"}).update(features[24:], labels[24:], groups=groups[24:])
    assert updated.model_.metadata.class_names == ["hat", "shoe", "dress"]
    assert_equal_models(updated, expected)


def test_removing_a_class_that_is_also_added_replaces_its_images(classifier):
    fitted = classifier("prototypes").fit(*make_clusters([12] * 3))
    fitted.update(make_clusters([5], first=4)[0], [1] * 5, remove=1)
    assert [row["images"] for row in fitted.expected_.values()] == [12, 5, 12]
    assert set(fitted.predict_nearest(make_clusters([5], seed=1, first=4)[0])) == {1}


def test_a_calibration_is_repeated_without_the_removed_class(classifier):
    def make_noisy_samples(labels, seed):
        return torch.cat([make_clusters([100], seed + i, 1.1, first=i)[0] for i in labels])

    fitted = classifier("prototypes", keep=0.9).fit(*make_clusters([16] * 4, noise=0.5))
    fitted.calibrate(make_noisy_samples(range(4), seed=10))
    fitted.update(*make_clusters([16], noise=0.5, first=4), remove=0)
    accepted = fitted.predict(make_noisy_samples(range(1, 4), seed=20)) != -1
    assert 0.8 < accepted.mean() < 0.95
    assert fitted.expected_[4]["kept"] == 100
    assert len(fitted.model_.training_index.calibration.labels) < 320


def test_the_false_accept_rate_of_a_calibration_is_kept(classifier):
    known = make_clusters([25] * 3, seed=1, noise=1.3)[0]
    rejects = make_clusters([25] * 4, seed=2, first=10, noise=1.3)[0]
    model = classifier("prototypes").fit(*make_clusters([12] * 3)).model_
    samples = append_rejects(SampleTable.from_inputs(known), rejects)
    model = recalibrate_model(model, samples, false_accept=0.05).model
    additions = TrainingInputs.from_arrays(make_clusters([4], seed=3)[0], [0] * 4)
    pool = SampleTable.from_inputs(make_clusters([10] * 3, seed=4)[0])
    for refitted in (update_model(model, additions).model, adapt_model(model, pool)):
        assert refitted.metadata.options["false_accept"] == 0.05
        assert sum(p.label is not None for p in refitted.predict_features(rejects)) <= 10


def test_calibration_images_that_become_training_images_set_no_threshold(classifier):
    calibration = make_clusters([10] * 3, seed=1)
    expected = classifier("prototypes").fit(*make_clusters([12] * 3)).update(*calibration)
    updated = classifier("prototypes").fit(*make_clusters([12] * 3)).calibrate(calibration[0])
    assert_equal_models(updated.update(*calibration), expected)
    assert updated.model_.training_index.calibration is None


def test_a_model_with_subsampled_features_is_an_error(classifier, monkeypatch):
    monkeypatch.setattr(training_index, "MAX_STORED_FEATURES", 48)
    fitted = classifier("prototypes").fit(*make_clusters([40, 12, 12]))
    with pytest.raises(UTLError, match="0: 16 of 40"):
        fitted.update(remove=1)
    assert fitted.update(remove=0).classes_.tolist() == [1, 2]


def test_invalid_updates_leave_the_model_intact(fit, model, tmp_path):
    fit("--method", "prototypes", directory=write_images(tmp_path / "train", ["red", "blue"]))
    content = model.read_bytes()
    (tmp_path / "broken/amber").mkdir(parents=True)
    (tmp_path / "broken/amber/0.png").write_bytes(b"text")
    for arguments, fragments in [
        ([], ["--remove"]),
        (["--remove", "pink"], ["--remove", "pink", "red", "blue"]),
        (["--remove", "red", "--remove", "blue"], ["--remove"]),
        ([tmp_path / "missing"], ["missing"]),
        ([tmp_path / "broken"], ["amber/0.png"]),
    ]:
        assert_cli_error(invoke_cli("update", model, *arguments, "-o", model), *fragments)
    assert model.read_bytes() == content
    invoke_cli("update", model, "--remove", "red", "-o", model)
    assert {row["nearest"] for row in run_predict(model, tmp_path / "train")} == {"blue"}
    with pytest.raises(ValueError, match="remove"):
        OpenSetClassifier.load(model).update()


def test_boxes_added_to_stored_frames_share_their_groups(classifier, model, tmp_path):
    boxes = {label: (120 * index, 0, 120 * (index + 1), 120) for index, label in enumerate(NAMES)}
    paths = [tmp_path / f"{index}.png" for index in range(8)]
    for index, path in enumerate(paths):
        save_image(path, np.hstack([make_smooth_image(label, index) for label in range(4)]))

    def list_samples(*labels):
        inputs = [(path, boxes[label]) for label in labels for path in paths]
        return inputs, [label for label in labels for _ in paths]

    expected = classifier("prototypes").fit(*list_samples("red", "green"))
    classifier("prototypes").fit(*list_samples("red")).save(model)
    OpenSetClassifier.load(model).update(*list_samples("green")).save(model)
    updated = OpenSetClassifier.load(model)
    assert_equal_models(updated, expected, list_samples(*NAMES)[0])
    index = updated.model_.training_index
    assert torch.equal(index.user_groups, expected.model_.training_index.user_groups)
    assert [index.find_image(row).box for row in (0, 8)] == [boxes["green"], boxes["red"]]


def test_added_images_get_the_crop_of_the_model(classifier, tmp_path):
    old, new = write_images(tmp_path / "old", NAMES[:2]), write_images(tmp_path / "new", NAMES[2:])
    expected = classifier("prototypes", crop=(10, 20, 70, 80)).fit([old, new])
    updated = classifier("prototypes", crop=(10, 20, 70, 80)).fit(old).update(new)
    assert_equal_models(updated, expected, sorted(new.glob("*/*")))
    moved = shutil.move(old, tmp_path / "moved")
    index = updated.model_.training_index.with_relocated_files(list_images(moved))
    assert all(map(index.find_image, range(32)))
