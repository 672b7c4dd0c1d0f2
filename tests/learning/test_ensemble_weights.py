import math

import pytest
import torch
from torch.nn import functional

from utl.learning.ensemble_head import TextTerm
from utl.learning.ensemble_weights import (
    add_out_of_fold_offsets,
    compute_class_offsets,
    compute_pseudo_unknown_loss,
    compute_pseudo_unknown_oscr,
    compute_shot_offsets,
    compute_text_gain,
    fit_encoder_weights,
)


def test_a_text_term_subtracts_the_log_sum_exp_of_the_negatives():
    term = TextTerm(torch.tensor([[6.0]]).log(), torch.tensor([[1.0], [2]]).log(), torch.tensor(2))
    assert term(torch.ones(1, 1)).item() == pytest.approx(2 * math.log(2))


def test_the_text_gain_is_exponential_in_the_oscr_difference():
    labels, perfect = torch.tensor([0, 1]), torch.tensor([[5.0, 0], [0, 5]])
    half = torch.tensor([[5.0, 0], [4, 3]])  # the second image is given the wrong class
    assert (
        compute_pseudo_unknown_oscr(perfect, labels),
        compute_pseudo_unknown_oscr(half, labels),
    ) == (1, 0.5)
    assert compute_text_gain(half, perfect, labels, 0.25) == pytest.approx(math.exp(-2))
    assert (
        compute_text_gain(perfect, half, labels, 0.25)
        == compute_text_gain(half, half, labels[:0], 0.25)
        == 2
    )


def test_shot_offsets_equalize_the_expected_cosines():
    # For a cosine of 1/2, they are 1/2 / √(1 + 3/1) = 1/4 and 1/2 / √(1 + 3/24) = √2/3.
    difference = math.sqrt(2) / 3 - 1 / 4
    offsets = compute_shot_offsets(torch.tensor([1, 24]), 0.5)
    assert offsets.tolist() == pytest.approx([difference / 2, -difference / 2])


def test_the_pseudo_unknown_loss_equals_a_hand_computed_value():
    # Against an unknown of weight 1: 6/10 for the class, and 1/4 for "unknown" without the class.
    loss = compute_pseudo_unknown_loss(torch.tensor([[6.0, 2, 1]]).log(), torch.tensor([0]))
    assert loss.item() == pytest.approx(math.log(10 / 6) + math.log(4))


@pytest.mark.parametrize("seed", range(3))
def test_the_informative_encoder_gets_the_larger_weight(seed):
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(200) % 5
    noise, other = torch.randn(2, 200, 5, generator=generator)
    informative = 3 * functional.one_hot(labels) + other
    first, second = fit_encoder_weights([noise, informative], labels)
    assert second > 3 * first
    assert first + second == pytest.approx(1.8)
    first, second = fit_encoder_weights([informative, noise], labels)
    assert first > 3 * second


def test_encoders_keep_their_default_weights_without_out_of_fold_samples():
    empty_logits = torch.zeros(0, 3)
    assert fit_encoder_weights([empty_logits, empty_logits], torch.arange(0)) == [1, 0.8]


def test_offsets_raise_a_low_scoring_class_and_are_zero_for_an_empty_one():
    logits, labels = torch.tensor([[9.0, 0, 0], [11, 0, 0], [0, 2, 0]]), torch.tensor([0, 0, 1])
    assert compute_class_offsets(logits, labels, 0.25).tolist() == [-1, 1, 0]


def test_out_of_fold_offsets_exclude_the_scored_fold():
    logits, labels = torch.tensor([[8.0, 0], [0, 4], [6, 0], [0, 6]]), torch.tensor([0, 1, 0, 1])
    shifted = add_out_of_fold_offsets(logits, labels, torch.tensor([0, 0, 1, 1]), 0.5)
    assert shifted.tolist() == [[8, 0], [0, 4], [5, 1], [-1, 7]]
