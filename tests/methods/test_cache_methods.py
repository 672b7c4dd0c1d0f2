"""Tip-Adapter and AdaNeg, against hand-computed values and their authors' code."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.methods.reference import (
    assert_matches_reference,
    build_method,
    get_fixed_backbone,
    make_uniform,
    make_unit_vectors,
)
from tests.problems import NAMES, make_clusters, make_support_set_from_features
from utl.learning.support_set import Batch
from utl.methods.adaneg import AdaNegSettings, MemoryBank
from utl.methods.base import Problem
from utl.methods.tip_adapter import TipAdapter, TipAdapterSettings
from utl.vocabulary.word_filter import WordFilter

BATCH = Batch(make_unit_vectors(40, 4, 32), torch.tensor([0, 2, 1, 0]))
TEXTS = make_unit_vectors(41, 7, 8)  # three classes, and two groups of two negative words
STREAM = functional.normalize(TEXTS[torch.arange(60) % 7] + 0.6 * make_uniform(42, 60, 8))


def test_tip_adapter_logits():
    model = build_method("tip-adapter", NAMES, cache_weight=2.0, sharpness=5.5)
    assert_matches_reference("tip-adapter", logits=model.head()(BATCH.features).logits)
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_tip_adapter_f_loss_and_gradient():
    model = build_method("tip-adapter-f", NAMES, cache_weight=2.0, sharpness=5.5)
    (stage,) = model.stages()
    (keys,), loss = stage.parameters, stage.loss(BATCH)
    assert_matches_reference("tip-adapter", loss=loss, gradient=torch.autograd.grad(loss, keys)[0])


def make_tip_adapter_problem(sizes):
    """All samples of a class have the same feature, but distinct groups."""
    shots = make_support_set_from_features(get_fixed_backbone(), *make_clusters(sizes, noise=0))
    return Problem(NAMES, replace(shots, groups=torch.arange(sum(sizes))), WordFilter())


def fit_tip_adapter(problem):
    return TipAdapter.build(problem, TipAdapterSettings())


def test_tip_adapter_logits_do_not_depend_on_class_sizes():
    even, uneven = (
        fit_tip_adapter(make_tip_adapter_problem(sizes)) for sizes in ([8, 8, 8], [20, 2, 2])
    )
    assert_close(uneven.head()(BATCH.features), even.head()(BATCH.features), atol=1e-4, rtol=0)


def test_tip_adapter_out_of_fold_logits_have_the_scale_of_the_full_cache():
    problem = make_tip_adapter_problem([8, 8, 8])
    model = fit_tip_adapter(problem)
    out_of_fold = model.held_out(problem, fit_tip_adapter)
    assert_close(
        out_of_fold.decision.logits,
        model.head()(problem.shots.precomputed_features[out_of_fold.folds.scored_indices]).logits,
    )


@pytest.mark.parametrize(("proxies", "sharpness"), [("sample", 5.0), ("task", 0.0)])
def test_adaneg_scores_and_classes_on_a_stream_that_exceeds_its_memory(proxies, sharpness):
    settings = AdaNegSettings(groups=2, memory=2, sharpness=sharpness)
    memory = MemoryBank(TEXTS[:3], TEXTS[3:], 10, settings)
    logits, scores = zip(*map(memory, STREAM.split(16)), strict=True)
    outputs = {"scores": torch.cat([batch_scores["adaneg"] for batch_scores in scores])}
    outputs["classes"] = torch.cat(logits).argmax(dim=1)
    assert_matches_reference(
        "adaneg", **{f"{proxies}_{name}": value for name, value in outputs.items()}
    )
    assert memory.entropies[:3].isfinite().all()


def test_adaneg_stores_only_confident_images():
    memory = MemoryBank(torch.eye(2)[:1], torch.eye(2)[1:], 10, AdaNegSettings(groups=1))
    halfway = torch.full((1, 2), math.sqrt(0.5))
    assert memory(halfway).scores["adaneg"].item() == pytest.approx(0.5 + 0.1 * 0.5)
    memory(torch.tensor([[0.6, 0.8]]))  # its score is 1 / (1 + e²), under 0.25
    assert memory.entropies.isfinite().sum(dim=1).tolist() == [0, 1]
    assert memory(halfway).scores["adaneg"].item() < 0.2


def test_each_adaneg_classifier_starts_with_an_empty_memory():
    model, features = build_method("adaneg", NAMES, candidates=100), make_unit_vectors(43, 20, 32)
    classify = model.classifier()
    first = classify(features)
    classify(make_unit_vectors(44, 20, 32))
    assert not torch.equal(classify(features).scores["adaneg"], first.scores["adaneg"])
    assert_close(model.classifier()(features), first, rtol=0, atol=0)
