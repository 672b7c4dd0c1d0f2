"""`utl predict --fast`, on a pair of tiny encoders."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from torch.nn.functional import normalize
from torch.testing import assert_close

from tests.classifier.synthetic_images import run_predict, write_classes
from tests.conftest import invoke_cli
from utl import OpenSetClassifier
from utl.classifier import cascade
from utl.classifier.serialization import load_model, save_model
from utl.encoders.image_encoder import ImageEncoder


@pytest.fixture
def pair(weights_file, other_weights_file):
    return ["--backbone", f"{weights_file}+{other_weights_file}"]


@pytest.fixture
def new(tmp_path):
    return write_classes(tmp_path / "new", "abcde", 20, 4)


@pytest.fixture
def encoded(monkeypatch):
    """Counts the images that each weights file encodes."""
    counts, encode = Counter(), ImageEncoder.encode

    def count_and_encode(self, pixels, patches):
        counts["second" if "other" in self.name.rpartition("/")[2] else "first"] += len(pixels)
        return encode(self, pixels, patches)

    monkeypatch.setattr(ImageEncoder, "encode", count_and_encode)
    return counts


def get_labels(rows):
    return [row["label"] for row in rows]


def test_estimate_is_kernel_ridge_regression_with_an_orthogonal_residual():
    generator = torch.Generator().manual_seed(0)
    inputs, targets, new = (normalize(torch.randn(12, 16, generator=generator)) for _ in range(3))
    gamma, mean = 1 / float(torch.cdist(inputs, inputs).square().mean()), targets.mean(dim=0)
    ridge = KernelRidge(cascade.RIDGE_ALPHA, kernel="rbf", gamma=gamma).fit(inputs, targets - mean)
    expected = mean + torch.from_numpy(ridge.predict(new)).float()
    remainders = cascade.FeatureEstimator(inputs, targets)(new) - expected
    assert_close(remainders @ targets.T, torch.zeros(12, 12), atol=1e-4, rtol=0)
    lengths = cascade.RESIDUAL_SCALE * (1 - expected.square().sum(dim=1)).sqrt()
    assert_close(remainders.norm(dim=1), lengths, atol=1e-4, rtol=0)


@pytest.mark.parametrize("extra", [None, "--reject", "--unlabelled"])
def test_cascade_matches_the_full_model_with_fewer_forward_passes(
    fit, model, pair, new, encoded, extra, monkeypatch
):
    monkeypatch.setattr(
        cascade, "COSINE_MARGIN", 0.15
    )  # the scores of these plain images lie close
    names = {"--reject": [None] * 4 + ["mixed"], "--unlabelled": "abcde"}
    fit(*pair, *([extra, write_classes(new.with_name("more"), names[extra], 40)] if extra else []))
    exact_rows = run_predict(model, new, "--top", 2)
    encoded.clear()
    fast_rows = run_predict(model, new, "--top", 2, "--fast")
    assert encoded["second"] < encoded["first"] == 20
    assert [row["path"] for row in fast_rows] == [row["path"] for row in exact_rows]
    assert sum(map(np.equal, get_labels(fast_rows), get_labels(exact_rows))) >= 19
    assert all(row["top"][0]["label"] == row["nearest"] for row in fast_rows)
    assert len(load_model(model).training_index.pool_features) == (
        40 if extra == "--unlabelled" else 0
    )

    loaded, paths = OpenSetClassifier.load(model), [row["path"] for row in fast_rows]
    exact = loaded.transform(paths)
    loaded.set_params(fast=True)
    assert loaded.score_samples(paths) == pytest.approx(
        [row["score"] for row in fast_rows], abs=1e-3
    )
    assert loaded.score_samples(paths[:1]) == pytest.approx(fast_rows[0]["score"], abs=0.2)
    assert np.array_equal(loaded.transform(paths), exact)


@pytest.mark.parametrize(("sorting", "rows"), [(False, [1, 2, 4]), (True, [0, 1, 2, 4, 5])])
def test_image_is_uncertain_near_the_threshold_or_a_class_boundary(
    fit, model, pair, monkeypatch, sorting, rows
):
    fit(*pair)
    cascade = load_model(model).with_threshold(10).build_fast_extractor(sorting)
    cascade.margin = 2
    logits = torch.tensor([[7.0, 0], [9, 0], [0, 11], [13, 0], [14, 15], [5, 5]])
    monkeypatch.setattr(cascade, "decide", lambda *_: (logits, logits.amax(dim=1)))
    assert cascade.find_uncertain(logits) == rows


def test_unknown_images_are_sorted_by_both_encoders(fit, model, pair, new, encoded):
    fit(*pair)
    encoded.clear()
    rows = run_predict(model, new, "--fast", "--threshold", 1000, "--sort-into", new.parent / "out")
    assert encoded["second"] == len(rows) == len(list(new.parent.glob("out/un*/*.png")))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("one encoder", "2 encoders"),
        ("one class", "2 classes"),
        ("another method", "utl+, prototypes+"),
        ("no features", "utl fit"),
        ("adapt", "Fast mode runs in"),
    ],
)
def test_model_without_cascade_support_logs_the_reason(
    fit, model, pair, new, encoded, case, reason
):
    if case == "one class":
        fit(*pair, directory=write_classes(new.with_name("one"), "a"))
    else:
        method = "cpn" if case == "another method" else "prototypes"
        fit("--method", method, *([] if case == "one encoder" else pair))
    if case == "no features":
        loaded = load_model(model)
        save_model(
            replace(loaded, training_index=replace(loaded.training_index, features=None)), model
        )
    words = [model, new, *(["--adapt"] if case == "adapt" else [])]
    encoded.clear()
    assert reason in invoke_cli("predict", *words, "--fast").stderr
    assert set(encoded.values()) == {20}
    same = map(np.equal, get_labels(run_predict(*words, "--fast")), get_labels(run_predict(*words)))
    assert sum(same) >= 18


def test_cpu_without_vnni_keeps_the_model_precision(fit, model, pair, monkeypatch):
    fit(*pair)
    monkeypatch.setattr(cascade, "get_weight_bits", lambda: 7)
    loaded = load_model(model)
    assert (
        isinstance(loaded.fast_extractor, cascade.Cascade)
        and loaded.fast_extractor.backbone is loaded.backbone
    )
