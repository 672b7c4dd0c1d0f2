import math

import open_clip
import pytest
import reference_utl
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.problems import NAMES, make_problem_without_images
from utl.learning.support_set import Batch
from utl.methods import get_method
from utl.methods.settings import OptimiserSettings
from utl.methods.utl import (
    UTL,
    UTLSettings,
    compute_total_loss,
    compute_uls_losses,
    compute_unknown_words,
)
from utl.training.optimizers import compute_lr_factor
from utl.vocabulary.word_filter import BASIS_WORDS_FILE, read_words


def test_losses_equal_hand_computed_values():
    open_logits = torch.tensor([[4.0, 1, 2, 1]]).log()  # p = 1/2, 1/8 and, unknown, 1/4, 1/8
    closed_logits, labels = torch.tensor([[3.0, 1]]).log(), torch.tensor([0])
    open_loss = math.log(2) + 0.1 * (math.log(4) + math.log(8))
    assert compute_uls_losses(open_logits, labels, 2, 0.1).item() == pytest.approx(open_loss)
    total = compute_total_loss(closed_logits, open_logits, labels, UTLSettings())
    assert total.item() == pytest.approx(0.1 * open_loss + 0.9 * math.log(4 / 3))


def test_unknown_words_are_mixtures_of_the_basis():
    basis = torch.tensor([[[1.0, 0], [0, 1]], [[0, 2], [2, 0]]])
    assert compute_unknown_words(torch.tensor([[3.0, -1]]), basis).tolist() == [[[3, -2], [-2, 3]]]


@pytest.mark.parametrize("truncate", [False, True])
def test_utl_matches_the_reference_in_loss_and_gradients(clip, backbone, truncate):
    settings = UTLSettings(n_ctx=4, n_unknown=3, word_length=6, basis_words=50, basis_size=10)
    model = UTL.build(make_problem_without_images(backbone), settings)
    pixels, labels = torch.randn(5, 3, 32, 32), torch.tensor([0, 1, 2, 1, 0])
    actual = model.loss(Batch(backbone.encode_pixels(pixels), labels))
    expected = reference_utl.compute_utl_loss(
        clip, model, NAMES, clip.encode_image(pixels, normalize=True), labels, truncate
    )
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_utl_takes_its_class_from_the_closed_context_and_its_score_from_the_open(clip, backbone):
    model = UTL.build(make_problem_without_images(backbone), UTLSettings(basis_words=30))
    features = functional.normalize(torch.randn(4, 32))
    words = list(compute_unknown_words(model.mixture, model.basis))
    closed, open_ = (
        backbone.logit_scale * features @ reference_utl.encode_prompts(clip, *prompt).T
        for prompt in [(model.closed_ctx, NAMES), (model.open_ctx, NAMES, words)]
    )
    decision = model.classifier()(features)
    assert_close(decision.logits, closed)
    assert_close(decision.scores["msp"].exp().float(), open_.softmax(1)[:, :3].amax(1))
    assert_close(decision.scores["mls"].float(), open_[:, :3].amax(1))


@pytest.mark.parametrize(("name", "templates"), [("clip", 1), ("clip-pe", 7)])
def test_zero_shot_logits_equal_open_clips(clip, backbone, name, templates):
    method, features = get_method(name), functional.normalize(torch.randn(4, 32))
    assert len(method.templates) == templates
    text = sum(
        clip.encode_text(open_clip.tokenize([t.format(n) for n in NAMES]), normalize=True)
        for t in method.templates
    )
    decision = method(
        backbone, make_problem_without_images(backbone), method.Settings()
    ).classifier()(features)
    assert_close(decision.logits, clip.logit_scale.exp() * features @ functional.normalize(text).T)


def test_the_known_basis_is_capped_at_its_rank(backbone):
    model = UTL.build(make_problem_without_images(backbone), UTLSettings(basis="known"))
    assert model.mixture.shape == (1, 2)
    assert model.notes["basis_size"] == 2


def test_basis_words_that_name_an_unknown_class_are_excluded_and_recorded(backbone):
    word = read_words(BASIS_WORDS_FILE)[3]
    class_name = word.split(",")[-1].strip().upper().replace(" ", "_") + "S"
    model = UTL.build(
        make_problem_without_images(backbone, [class_name]), UTLSettings(basis_words=20)
    )
    assert (model.notes["excluded_words"], model.notes["basis_words"]) == ([word], 19)


def test_the_schedule_is_the_papers():
    keys = OptimiserSettings()
    rates = [1000 * keys.lr * compute_lr_factor(epoch, 50, keys, keys.lr) for epoch in range(50)]
    assert rates[:4] == pytest.approx([0.01, 2, 1.9980, 1.9921], rel=1e-4)
    assert [rates[26], rates[49]] == pytest.approx([1, 0.0078853], rel=1e-4)


def test_ablations_without_the_basis_and_the_closed_context(clip, backbone):
    settings = UTLSettings(n_ctx=4, word_length=3, basis="none", closed_weight=0)
    model, features = (
        UTL.build(make_problem_without_images(backbone), settings),
        functional.normalize(torch.randn(2, 32)),
    )
    logits = backbone.logits(
        features, reference_utl.encode_prompts(clip, model.open_ctx, NAMES, list(model.mixture))
    )
    labels = torch.tensor([0, 2])
    assert_close(model.classifier()(features).logits, logits[:, :3])
    assert_close(
        model.loss(Batch(features, labels)), compute_uls_losses(logits, labels, 3, 0.1).mean()
    )
