"""Each baseline's loss and score, against hand-computed values."""

import math

import pytest
import reference_utl
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.problems import NAMES, make_digit_support_set, make_problem_without_images
from utl.learning.support_set import Batch
from utl.methods import (
    arpl,
    cpn,
    gl_mcm,
    id_like,
    locoop,
    m_tuning,
    mcm,
    neglabel,
    negprompt,
    oslo,
    rpl,
)
from utl.methods.base import NoSettings, Problem
from utl.methods.cocoop import CoCoOp
from utl.methods.feature_baselines import compute_distances
from utl.methods.linear_mls import LinearMLS
from utl.vocabulary.word_filter import WordFilter

FIRST_LABEL = torch.tensor([0])
approx = pytest.approx


def make_log_tensor(*rows):
    return torch.tensor(rows, dtype=torch.float32).log()


def make_unit_vectors(*shape):
    return functional.normalize(
        torch.randn(shape, generator=torch.Generator().manual_seed(0)), dim=-1
    )


def test_mcm_is_the_softmax_of_raw_cosines():
    assert mcm.compute_mcm_score(torch.tensor([[1.0, 0]])).item() == approx(math.e / (math.e + 1))


def test_gl_mcm_adds_the_best_patch():
    scores = gl_mcm.compute_gl_mcm_scores(
        make_log_tensor([[3, 1], [1, 1], [1, 4]]), local_weight=0.5
    )
    assert (scores["mcm"].item(), scores["gl-mcm"].item()) == approx((0.75, 0.75 + 0.5 * 0.8))


def test_neglabel_mines_the_farthest_words_and_averages_groups():
    words = torch.tensor([[0.9, 0.0], [0.1, 0.2], [0.5, 0.5], [0.0, 0.1]])
    assert_close(neglabel.mine_negatives(words, torch.eye(2), 0.95, fraction=0.5), words[[3, 1]])
    score = neglabel.compute_known_probability(
        make_log_tensor([1, 3]), make_log_tensor([[2, 2], [5, 7]])
    )
    assert score.item() == approx((4 / 8 + 4 / 16) / 2)


def test_cocoop_matches_reference_prompts_with_a_per_image_shift(clip, backbone):
    model, features = (
        CoCoOp(backbone, make_problem_without_images(backbone), NoSettings()),
        make_unit_vectors(2, 32),
    )
    contexts = [model.ctx + model.meta_net(feature) for feature in features]
    rows = [
        reference_utl.encode_prompts(clip, c, NAMES) @ f
        for c, f in zip(contexts, features, strict=True)
    ]
    logits, labels = backbone.logit_scale * torch.stack(rows), torch.tensor([2, 0])
    assert_close(model.classifier()(features).logits, logits)
    assert_close(model.loss(Batch(features, labels)), functional.cross_entropy(logits, labels))


def test_ctt_takes_the_maximum_probability_over_groups():
    decision = m_tuning.combine_groups(
        [make_log_tensor([4, 2, 4]), make_log_tensor([3, 1])], open_word_count=1
    )
    assert decision.logits.exp()[0].tolist() == approx([0.4, 0.2, 0.75])
    assert decision.scores["msp"].exp().item() == approx(0.75)


def test_m_tuning_trains_only_the_images_own_group_against_open_words(clip, backbone):
    settings = m_tuning.MTuningSettings(open_words=3, group_size=2)
    model, features = (
        m_tuning.MTuning(backbone, make_problem_without_images(backbone), settings),
        make_unit_vectors(1, 32),
    )
    loss = model.loss(Batch(features, torch.tensor([2])))
    text = reference_utl.encode_prompts(clip, model.ctx[1], [NAMES[2], *model.notes["open_words"]])
    assert_close(loss, functional.cross_entropy(backbone.logits(features, text), FIRST_LABEL))
    (gradient,) = torch.autograd.grad(loss, model.ctx)
    assert [bool(part.any()) for part in gradient] == [False, True]


def test_m_tuning_loss_with_one_group_is_the_cross_entropy_with_open_words(clip, backbone):
    model = m_tuning.MTuning.build(
        make_problem_without_images(backbone), m_tuning.MTuningSettings(open_words=3)
    )
    features = make_unit_vectors(2, 32)
    labels = torch.tensor([2, 0])
    text = reference_utl.encode_prompts(clip, model.ctx[0], [*NAMES, *model.notes["open_words"]])
    expected = functional.cross_entropy(backbone.logits(features, text), labels)
    assert_close(model.loss(Batch(features, labels)), expected)


def test_locoop_takes_the_entropy_of_patches_that_miss_the_label():
    patches = make_log_tensor([[8, 1, 1], [1, 2, 1]])  # only the second is background
    assert locoop.compute_background_entropy(patches, FIRST_LABEL, 1).item() == approx(
        1.5 * math.log(2), abs=1e-4
    )
    assert locoop.compute_background_entropy(patches, FIRST_LABEL, 3).item() == 0


def test_locoop_loss_is_cross_entropy_minus_background_entropy(backbone):
    model, features = (
        locoop.LoCoOp(backbone, make_problem_without_images(backbone), locoop.LoCoOpSettings()),
        make_unit_vectors(1, 9, 32),
    )
    logits = backbone.logits(features, model.text_features())
    entropy = locoop.compute_background_entropy(logits[:, 1:], FIRST_LABEL, top_k=1)
    assert entropy > 0
    assert_close(
        model.loss(Batch(features, FIRST_LABEL)), -logits[0, 0].log_softmax(0)[0] - 0.25 * entropy
    )


def test_id_like_loss_terms_and_score():
    logits = make_log_tensor([1, 2, 1])
    assert id_like.compute_outlier_loss(logits, class_count=2).item() == approx(math.log(3 / 4))
    assert id_like.compute_known_log_odds(logits, class_count=2).item() == approx(math.log(3))
    text = torch.tensor([[1.0, 0], [0.6, 0.8], [-1, 0]])  # cosines 0.6, -1 and -0.6
    assert id_like.compute_diversity_loss(text).item() == approx(0.2)


def test_id_like_learns_from_a_shots_best_and_worst_crop(backbone):
    shots, settings = (
        make_digit_support_set(backbone, 1),
        id_like.IDLikeSettings(4, 2, crops=5, kept_crops=1),
    )
    model = id_like.IDLike(backbone, Problem(list("abcdef"), shots, WordFilter()), settings)
    crops = torch.cat(
        [shots.feature_extractor.encode_uncached([shots.samples[3].image], v) for v in model.views]
    )
    similarities, text = crops @ model.zero_shot_features[3], model.text_features()
    best, worst = backbone.logits(crops[similarities.argsort()[[-1, 0]]], text).softmax(1)
    expected = -best[3].log() + 0.3 * worst[:6].sum().log() + 0.2 * (text[6] @ text[7]).relu()
    assert_close(model.loss(Batch(None, torch.tensor([3]), torch.tensor([3]))), expected)


def test_negprompt_loss_terms():
    assert negprompt.compute_uniformity_loss(make_log_tensor([1, 4])).item() == approx(
        math.log(5 / 2)
    )
    negatives = torch.tensor([[[1.0, 0]], [[0.6, 0.8]]])
    assert negprompt.compute_closeness_loss(negatives, torch.tensor([[0.0, 1]])).item() == approx(
        -0.4
    )
    assert negprompt.compute_overlap_loss(negatives).item() == approx(0.6)


@torch.no_grad()
def test_negprompt_negative_contexts_start_at_the_positive_context(backbone):
    model, features = (
        negprompt.NegPrompt(
            backbone, make_problem_without_images(backbone), negprompt.NegPromptSettings()
        ),
        make_unit_vectors(3, 32),
    )
    model.ctx += 0.05  # as stage 1 would
    expected = (features @ model.text_features().T).softmax(1).amax(1) / 3
    assert_close(model.classifier()(features).scores["negprompt"].exp().float(), expected)


def test_point_method_losses():
    z, points, radius = (
        torch.tensor([[1.0, 0]]),
        torch.tensor([[0.0, 1], [1, 2]]),
        torch.tensor(0.5),
    )
    d = compute_distances(z, points)
    assert d.tolist() == [[1, 2]]
    assert cpn.compute_cpn_loss(d, FIRST_LABEL, 0.1).item() == approx(
        math.log(1 + 1 / math.e) + 0.05
    )
    assert rpl.compute_rpl_loss(d, FIRST_LABEL, radius, 0.1).item() == approx(
        math.log(1 + math.e) + 0.025
    )
    assert arpl.compute_arpl_logits(z, points).tolist() == [[1, 1]]
    assert arpl.compute_arpl_loss(z, points, FIRST_LABEL, radius, 0.1).item() == approx(
        math.log(2) + 0.15
    )


@torch.no_grad()
def test_linear_mls_standardizes_features_and_scores_by_the_maximum_logit(backbone):
    shots = make_digit_support_set(backbone, 4)
    model = LinearMLS.build(Problem(list("abcdef"), shots, WordFilter()), NoSettings())
    (batch,) = shots.centres()
    standard = model.standardize_features(batch.features)
    assert (standard.mean().item(), standard.square().mean().item()) == approx((0, 1), abs=1e-3)
    model.linear.weight.zero_()
    model.linear.bias.copy_(make_log_tensor(5, 1, 1, 1, 1, 1))
    assert model.classifier()(batch.features[:1]).scores["mls"].item() == approx(math.log(5))
    assert model.loss(batch._replace(labels=0 * batch.labels)).item() == approx(math.log(2))


def test_oslo_in_two_rounds():
    points = torch.tensor([[1.0, 0], [-1, 0]])
    decision = oslo.classify_queries(points, torch.arange(2), points, oslo.OSLOSettings())
    # Round 1: ξ = sigmoid(0) = 1/2 and z = softmax(5, -5). Round 2: Σ z s = tanh(5).
    assert decision.scores["inlier"].tolist() == approx([math.tanh(5) / 0.05] * 2)
    assert decision.logits.tolist() == [[1, -1], [-1, 1]]


@torch.no_grad()
def test_m_tuning_without_open_words_scores_as_coop_does(backbone):
    model = m_tuning.MTuning(
        backbone, make_problem_without_images(backbone), m_tuning.MTuningSettings(open_words=0)
    )
    logits = backbone.logits(make_unit_vectors(2, 32), model.text_features([0])[0])
    assert_close(
        model.head()(make_unit_vectors(2, 32)).scores["msp"].float(), logits.log_softmax(1).amax(1)
    )
