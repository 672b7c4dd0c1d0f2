import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

import utl
from tests.classifier.synthetic_images import run_predict, write_classes
from tests.conftest import assert_cli_error
from tests.problems import make_clusters
from utl.classifier.reject_penalty import RejectPenalty
from utl.learning.whitened_prototypes import Prototypes


def make_near_unknowns(count, seed):
    """Three kinds of thing, each close to one of the first three classes."""
    near, far = (make_clusters([count] * 3, seed + first, first=first)[0] for first in (0, 10))
    return functional.normalize(near + 0.45 * far)


def test_penalty_matches_the_formula_in_each_whitened_space():
    torch.manual_seed(0)
    shots, rejects, images = torch.randn(5, 7), torch.randn(4, 7), torch.randn(2, 7)
    labels, nearest = torch.tensor([0, 0, 0, 1, 0]), torch.tensor([0, 1])
    spans = {slice(0, 4).indices(7): 4, slice(4, 7).indices(7): 3}
    spaces = [Prototypes(torch.randn(n), torch.randn(n, n), None) for n in spans.values()]
    penalty = RejectPenalty.build_from_features(spaces, shots, labels, rejects, weight=3.0)

    def compute_penalty(image, label, rejects):
        similarities = np.zeros(2)
        for span, space in zip(spans, spaces, strict=True):
            for index, references in enumerate((rejects, shots[labels == label])):
                query, references = (
                    space.whiten_features(x[:, slice(*span)]) for x in (image[None], references)
                )
                similarities[index] += np.mean(sorted((references @ query[0]).tolist())[-2:]) / 2
        onset = max(similarities[1] - 0.1, 0.2)
        return 3 * np.log1p(np.exp(20 * (similarities[0] - onset))) / 20

    expected = [compute_penalty(images[row], nearest[row], rejects) for row in range(2)]
    assert penalty(images, nearest).tolist() == pytest.approx(expected, abs=1e-5)
    groups = torch.tensor([0, 0, 0, 1])
    held = penalty.score_rejects(rejects, groups, torch.tensor([0]), nearest[:1])
    assert held.tolist() == pytest.approx([compute_penalty(rejects[0], 0, rejects[3:])], abs=1e-5)


@pytest.mark.parametrize("method", ["prototypes", "linear-mls"])
def test_reject_images_lower_the_false_accept_rate_and_preserve_the_tpr(
    classifier, tmp_path, method
):
    shots, known, new = (
        make_clusters([24] * 4),
        make_clusters([100] * 4, 5)[0],
        make_near_unknowns(100, 2),
    )
    baseline = classifier(method, keep=0.9).fit(*shots)
    classifier(method, keep=0.9).fit(*shots, reject=make_near_unknowns(12, 1)).save(
        tmp_path / "model"
    )
    with_rejects = utl.OpenSetClassifier.load(tmp_path / "model")
    assert np.mean(with_rejects.predict(new) != -1) < 0.75 * np.mean(baseline.predict(new) != -1)
    assert np.mean(with_rejects.predict(known) != -1) > 0.84
    assert with_rejects.predict_nearest(new).tolist() == baseline.predict_nearest(new).tolist()


def test_false_accept_rate_generalizes_despite_duplicates(classifier):
    rates, stated = [], []
    for seed in range(6):
        rejects = make_near_unknowns(13, 100 + seed).repeat(2, 1)
        fitted = classifier("prototypes", false_accept=0.1)
        fitted.fit(*make_clusters([16] * 4, seed), reject=rejects)
        rates.append(np.mean(fitted.predict(make_near_unknowns(200, 50)) != -1))
        stated.append(fitted.false_accept_)
    assert 0.05 < np.mean(rates) < 0.17
    assert np.mean(stated) == pytest.approx(np.mean(rates), abs=0.04)


@pytest.mark.parametrize("seed", range(12))
def test_false_accept_accepts_nothing_that_the_default_threshold_rejects(classifier, seed):
    rng, shots = np.random.default_rng(seed), make_clusters([12] * 3, seed)
    kinds = [
        make_clusters([20], seed, first=20)[0],
        make_near_unknowns(7, seed),
        make_clusters([7] * 3, 50)[0],
    ]
    rejects = torch.cat([kind[: rng.integers(21) * rng.integers(2)] for kind in kinds])
    rejects = torch.cat([rejects, make_clusters([1, 1], seed, first=30)[0]])
    default = classifier("prototypes", keep=0.95).fit(*shots, reject=rejects)
    with_rejects = classifier("prototypes", false_accept=rng.uniform(0.01, 0.6))
    new = torch.cat([make_clusters([30] * 8, 77)[0], make_near_unknowns(30, 78)])
    assert not (
        (with_rejects.fit(*shots, reject=rejects).predict(new) != -1) & (default.predict(new) == -1)
    ).any()


def test_catch_all_class_warns_and_is_valid_as_the_reject_directory(fit, train_directory, model):
    assert "--reject" in fit("--method", "prototypes").stderr
    outcome = fit(
        "--method", "prototypes", "--reject", train_directory / "unknown", "--false-accept", 0.05
    )
    assert "--reject" not in outcome.stderr
    assert "--false-accept 0.05" in outcome.stderr
    assert "should accept 11.1% (" in outcome.stdout
    assert {row["label"] for row in run_predict(model, train_directory / "unknown")} == {None}


def test_unsupported_false_accept_target_is_an_error(fit, train_directory, tmp_path):
    other = write_classes(tmp_path / "other", [None, None, None, "mixed"], count=1)
    assert_cli_error(fit("--false-accept", 0.05), "--reject")
    assert_cli_error(fit("--reject", other, "--false-accept", 5), "--false-accept", "5")
    assert_cli_error(
        fit("--reject", other, "--false-accept", 0.1, "--keep", 0.9),
        "--keep (0.9)",
        "--false-accept (0.1)",
    )
    assert_cli_error(fit("--reject", other, "--false-accept", 0.05), "needs 19")
    assert_cli_error(fit("--reject", train_directory), f"--reject {train_directory}")
    shutil.copy(train_directory / "unknown" / "0.png", other)
    assert_cli_error(fit("--reject", other), "--reject", "unknown/0.png")
