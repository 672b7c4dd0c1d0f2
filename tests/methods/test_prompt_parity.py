"""The methods that use the text encoder, against the stored outputs of their authors' code."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from tests.methods.reference import (
    assert_matches_reference,
    build_method,
    fill_parameters,
    get_fixed_backbone,
    make_uniform,
    make_unit_vectors,
)
from utl.learning.support_set import Batch
from utl.methods import lmc, neglabel, negprompt
from utl.methods.utl import compute_uls_losses

NAMES = ["cat", "pickup truck", "maple tree"]
PIXELS = 2 * make_uniform(20, 4, 3, 32, 32) + make_uniform(21, 4, 3, 1, 1)
LABELS = torch.tensor([0, 2, 1, 0])
CROPS = make_unit_vectors(22, 6, 32)  # the features of one shot's crops


def encode_pixels(patches=False):
    return get_fixed_backbone().encode_pixels(PIXELS, patches)


def test_utl_loss_with_the_scaled_epsilon_of_the_reference():
    losses = compute_uls_losses(3 * make_uniform(23, 4, 4), LABELS, 3, 0.088227)
    assert_matches_reference("utl", loss=losses.mean())


def build_cocoop():
    model = build_method("cocoop", NAMES)
    fill_parameters(model.meta_net, 0.5)
    return model


def test_cocoop_loss_and_logits():
    model, features = build_cocoop(), encode_pixels()
    loss, logits = model.loss(Batch(features, LABELS)), model.classifier()(features).logits
    assert_matches_reference("cocoop", atol=2e-4, loss=loss, logits=logits)


@pytest.mark.parametrize("name", ["mcm", "gl-mcm"])
def test_the_concept_matching_scores(name):
    model = build_method(name, NAMES)
    assert_matches_reference(name, scores=model.head()(encode_pixels(model.patches)).scores[name])


def build_locoop():
    return fill_parameters(build_method("locoop", NAMES, n_ctx=2))


def test_locoop_loss_gradient_and_scores():
    model, features = build_locoop(), encode_pixels(patches=True)
    loss, scores = model.loss(Batch(features, LABELS)), model.head()(features).scores
    assert_matches_reference(
        "locoop", atol=2e-4, loss=loss, gradient=torch.autograd.grad(loss, model.ctx)[0]
    )
    assert_matches_reference("locoop", mcm=scores["mcm"], gl_mcm=scores["gl-mcm"])


def build_id_like():
    model = fill_parameters(
        build_method("id-like", NAMES, outlier_prompts=3, crops=6, kept_crops=2)
    )
    model.support_set = SimpleNamespace(load_features=lambda indices, views: CROPS)
    return model


def test_id_like_crop_selection_loss_and_score():
    model = build_id_like()
    loss = model.loss(Batch(None, torch.tensor([1]), torch.tensor([1])))
    scores = model.head()(encode_pixels()).scores["odds"].sigmoid()
    assert_matches_reference("id-like", atol=1e-4, loss=loss, scores=scores)


def build_negprompt():
    model = build_method("negprompt", NAMES)
    model.offsets.data = 0.125 * make_uniform(24, *model.offsets.shape)
    return model


def test_negprompt_losses_and_score():
    """The reference has the paper's loss as an option. It includes the positives, and no NND."""
    model, features = build_negprompt(), encode_pixels()
    positives, negatives = model.text_features(), model.encode_negative_prompts()
    logits = get_fixed_backbone().logits(features, torch.cat([positives, *negatives]))
    distance = 1 + negprompt.compute_closeness_loss(negatives, positives)
    first_loss = model.loss(Batch(features, LABELS))
    second_loss = negprompt.compute_uniformity_loss(logits) + 0.1 * distance
    assert_matches_reference("negprompt", atol=2e-4, first_loss=first_loss, second_loss=second_loss)
    assert_matches_reference("negprompt", scores=model.head()(features).scores["negprompt"].exp())


def test_neglabel_score():
    known, negative = 3 * make_uniform(25, 5, 3), 3 * make_uniform(26, 5, 12)
    assert_matches_reference(
        "neglabel", scores=neglabel.compute_known_probability(known, negative.view(5, 4, 3))
    )


def make_lmc_inputs():
    """Images of 20 known classes and an unknown one, texts with two virtual classes, and shots."""
    shapes = (21, 8), (22, 8), (20, 3, 8)
    return [
        functional.normalize(5 + make_uniform(27 + n, *s), dim=-1) for n, s in enumerate(shapes)
    ]


def test_lmc_score_and_class_without_images_of_virtual_classes():
    images, texts, shots = make_lmc_inputs()
    head = lmc.LMCHead(texts=100 * texts, means=100 * shots.mean(1), text_weight=torch.tensor(0.6))
    classes = head(images[:20]).logits.argmax(dim=1)
    assert_matches_reference("lmc", scores=head(images).scores["lmc"], classes=classes)
