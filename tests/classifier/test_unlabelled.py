import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional

import utl
from tests.classifier.synthetic_images import CLASSES, run_evaluate, run_predict, write_classes
from tests.conftest import assert_cli_error, invoke_cli
from tests.problems import make_clusters
from utl.classifier.fitting.adaptation import adapt_model
from utl.classifier.samples import SampleTable

SHOTS = make_clusters([16] * 4)


def make_knowns(count, seed):
    return make_clusters([count] * 4, seed)[0]


def make_near_unknowns(count, seed):
    near, far = (make_clusters([count] * 3, seed + first, first=first)[0] for first in (0, 10))
    return functional.normalize(near + 0.6 * far)


def compute_accept_rate(fitted, features):
    return np.mean(fitted.predict(features) != -1)


def auroc(fitted, known_features, unknown_features):
    is_known = [True] * len(known_features) + [False] * len(unknown_features)
    return roc_auc_score(
        is_known, fitted.score_samples(torch.cat([known_features, unknown_features]))
    )


@pytest.mark.parametrize("method", ["prototypes", "utl+"])
def test_pool_improves_rejection_and_preserves_the_tpr(classifier, tmp_path, method):
    known_features, unknown_features = make_knowns(150, 5), make_near_unknowns(100, 2)
    baseline = classifier(method, keep=0.9).fit(*SHOTS)
    pool = torch.cat([make_knowns(40, 6), make_near_unknowns(40, 1)])
    classifier(method, keep=0.9).fit(*SHOTS, unlabelled=pool).save(tmp_path / "model")
    with_pool = utl.OpenSetClassifier.load(tmp_path / "model")
    assert 1 - auroc(with_pool, known_features, unknown_features) < 0.8 * (
        1 - auroc(baseline, known_features, unknown_features)
    )
    assert 0.83 < compute_accept_rate(with_pool, known_features) < 0.98
    alone = [with_pool.score_samples(row[None])[0] for row in unknown_features[:5]]
    assert alone == pytest.approx(with_pool.score_samples(unknown_features)[:5], abs=1e-4)


def test_degenerate_pools_produce_a_valid_model(classifier, caplog):
    known_features, unknown_features = make_knowns(150, 5), make_near_unknowns(100, 2)
    baseline = classifier("prototypes", keep=0.9).fit(*SHOTS)
    for pool in [
        make_knowns(40, 6),
        make_near_unknowns(40, 1),
        make_knowns(1, 6)[:1],
        unknown_features[:1].repeat(300, 1),
    ]:
        fitted = classifier("prototypes", keep=0.9).fit(*SHOTS, unlabelled=pool)
        assert (
            auroc(fitted, known_features, unknown_features)
            > auroc(baseline, known_features, unknown_features) - 0.02
        )
        assert compute_accept_rate(fitted, known_features) > 0.8
    self_pooled = classifier("prototypes", keep=0.9).fit(*SHOTS, unlabelled=SHOTS[0])
    assert self_pooled.threshold_ == baseline.threshold_
    assert "64 of the 64" in caplog.text
    with pytest.raises(utl.UTLError, match="`unlabelled`"):
        baseline.fit(*SHOTS, unlabelled=[])
    with pytest.raises(utl.UTLError, match="linear-mls"):
        classifier("linear-mls").fit(*SHOTS, unlabelled=known_features)


def test_a_pool_works_beside_reject_images(classifier):
    pool, rejects = (
        torch.cat([make_knowns(40, 6), make_near_unknowns(40, 1)]),
        make_near_unknowns(8, 3),
    )
    alone = classifier("prototypes", keep=0.9).fit(*SHOTS, reject=rejects)
    both = classifier("prototypes", keep=0.9).fit(*SHOTS, reject=rejects, unlabelled=pool)
    known_features, unknown_features = make_knowns(150, 5), make_near_unknowns(100, 2)
    assert auroc(both, known_features, unknown_features) > auroc(
        alone, known_features, unknown_features
    )
    assert compute_accept_rate(both, known_features) > 0.83


def test_adapting_is_a_fit_with_that_pool(classifier):
    pool = torch.cat([make_knowns(40, 6), make_near_unknowns(40, 1)])
    adapted = adapt_model(
        classifier("prototypes", keep=0.9).fit(*SHOTS).model_, SampleTable.from_inputs(pool)
    )
    fitted = classifier("prototypes", keep=0.9).fit(*SHOTS, unlabelled=pool)
    scores = [prediction.score for prediction in adapted.predict_features(pool)]
    assert scores == pytest.approx(fitted.score_samples(pool), abs=0.05)
    assert adapted.metadata.threshold == pytest.approx(fitted.threshold_, abs=0.05)


def test_one_class_model_rejects_other_classes_and_improves_with_a_pool(classifier):
    shots, known_features = make_clusters([24]), make_clusters([300], 5)[0]
    unknown_features = functional.normalize(
        make_clusters([200], 2)[0] + 0.5 * make_clusters([200], 3, first=9)[0]
    )
    baseline = classifier(keep=0.9).fit(*shots)
    assert compute_accept_rate(baseline, known_features) > 0.8
    assert compute_accept_rate(baseline, make_clusters([50] * 3, first=1)[0]) < 0.05
    pool = torch.cat([known_features[:100], unknown_features[:100]])
    for arguments in ({"unlabelled": pool}, {"reject": unknown_features[:12]}):
        helped = classifier(keep=0.9).fit(*shots, **arguments)
        assert auroc(helped, known_features[100:], unknown_features[100:]) > auroc(
            baseline, known_features[100:], unknown_features[100:]
        )
    with pytest.raises(utl.UTLError, match=r"linear-mls.*got 1"):
        classifier("linear-mls").fit(*shots)


def test_the_commands_take_a_pool_and_adapt_changes_no_file(fit, train_directory, model, tmp_path):
    new = write_classes(tmp_path / "new", [*CLASSES, "other"], first=50)
    (tmp_path / "empty").mkdir()
    assert_cli_error(fit("--unlabelled", tmp_path / "empty"), "empty")
    assert "24 of the 24" in fit("--unlabelled", train_directory).stderr
    before = model.read_bytes()
    outcome = invoke_cli("predict", model, new, "--adapt", "--sort-into", tmp_path / "sorted")
    assert "Of 32 images" in outcome.stderr and "5%" in outcome.stderr
    assert len(list((tmp_path / "sorted").rglob("*.png"))) == 32
    adapted = run_predict(model, new, "--adapt")
    assert model.read_bytes() == before
    assert_cli_error(
        invoke_cli("predict", model, new, "--adapt", "--threshold", 1), "--adapt", "--threshold"
    )

    assert "Of 32 unlabelled" in fit("--unlabelled", new).stdout
    scores = [row["score"] for row in run_predict(model, new)]
    assert [row["score"] for row in adapted] == pytest.approx(scores, abs=0.3)
    assert run_evaluate(model, new)["seen_unlabelled"] == 32


def test_calibration_restores_the_tpr_under_domain_shift(classifier):
    def make_noisy_knowns(seed):
        return make_clusters([100] * 4, seed, noise=1.1)[0]

    fitted = classifier("prototypes", keep=0.9).fit(*SHOTS)
    scores = fitted.score_samples(make_noisy_knowns(2))
    assert compute_accept_rate(fitted, make_noisy_knowns(2)) < 0.7
    assert compute_accept_rate(
        fitted.calibrate(make_noisy_knowns(1)), make_noisy_knowns(2)
    ) == pytest.approx(0.9, abs=0.04)
    assert fitted.score_samples(make_noisy_knowns(2)).tolist() == scores.tolist()
    adapted = adapt_model(
        fitted.model_,
        SampleTable.from_inputs(torch.cat([make_noisy_knowns(3), make_near_unknowns(40, 1)])),
    )
    assert (
        np.mean(
            [result.label is not None for result in adapted.predict_features(make_noisy_knowns(2))]
        )
        > 0.85
    )


def test_calibrate_uses_only_new_known_images_and_logs_their_count(
    fit, train_directory, model, tmp_path
):
    fit()
    new, output = write_classes(tmp_path / "new", CLASSES, first=50), tmp_path / "new.safetensors"
    before = [row["label"] for row in run_predict(model, new)]
    stdout = invoke_cli("calibrate", model, new, "-o", output).stdout
    assert f"{before.count(None)} of {len(before)}" in stdout
    assert "should keep 95.0%" in stdout
    assert sum(row["label"] is None for row in run_predict(output, new)) <= 1
    assert_cli_error(
        invoke_cli("calibrate", model, train_directory, "-o", output), str(train_directory)
    )
    assert_cli_error(
        invoke_cli("calibrate", model, new / CLASSES[0], "-o", output), "needs 19", "got 8"
    )
    shutil.move(new / CLASSES[0], new / "unknown_class")
    assert_cli_error(invoke_cli("calibrate", model, new, "-o", output), "unknown_class")
