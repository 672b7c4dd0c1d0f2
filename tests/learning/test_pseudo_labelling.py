import math

import pytest
import torch
from torch.nn import functional

from utl.learning.pseudo_labelling import (
    UnlabelledAdapter,
    merge_bursts,
    rank_by_score,
    select_references,
)


@pytest.mark.parametrize(
    ("max_cosine", "exemption", "expected_similarity"),
    [(0.98, 0, 0.5 / 8), (0.5, 0, 0), (0.98, 0.02, 0.5 / 8 - 0.02), (0.98, 1, 0)],
)
def test_adapter_penalizes_similarity_outside_the_burst_and_above_the_exemption(
    max_cosine, exemption, expected_similarity
):
    adapter = UnlabelledAdapter(
        shifts=torch.tensor([[0.5, 0], [0, 0]]),
        unknowns=torch.tensor([[1.0, 0], [0.6, 0.8], [0, 1], [-1, 0]]).half(),
        weight=torch.tensor(4.0),
        min_cosine=torch.tensor(0.1),
        max_cosines=torch.tensor([0.98, max_cosine, 0.98, 0.98]),
        exemptions=torch.tensor([exemption, 9.0]),
    )
    logits, scores = adapter(torch.tensor([[1.0, 1.2]]), torch.tensor([[1.0, 0]]))
    assert logits[0].tolist() == pytest.approx([1.5, 1.2])
    assert scores.item() == pytest.approx(1.5 - 4 * expected_similarity, abs=1e-3)


def test_the_top_images_of_each_class_rank_above_the_rest():
    scores, classes = torch.tensor([9.0, 8, 7, 1, 2, 3]), torch.tensor([0, 0, 0, 1, 1, 1])
    assert rank_by_score(functional.one_hot(classes), scores, 2).tolist() == [3, 2, 4, 5, 1, 0]


def test_the_exemption_rises_with_the_fraction_of_the_pool_that_a_class_has():
    labels = torch.tensor([0] * 12 + [1] * 7 + [2])
    logits = functional.one_hot(labels, 4) * torch.arange(20.0, 0, -1)[:, None]
    indices, weights = select_references(logits)
    assert indices.tolist() == [0, 1, 2, 12, 13, 14, 19]
    assert weights.sum(dim=1).tolist() == pytest.approx([1.25, 0.625, 0.25, 0])
    assert weights[0].tolist() == pytest.approx([1.25 / 3] * 3 + [0] * 4)


def test_bursts_are_merged_in_a_pool_that_needs_the_approximate_search():
    generator = torch.Generator().manual_seed(0)
    subjects = torch.randn(200, 1, 64, generator=generator)
    frames = subjects + 0.1 * torch.randn(200, 8, 64, generator=generator)
    merged, _ = merge_bursts(functional.normalize(frames.flatten(0, 1)), 0.5, functional.normalize)
    assert (merged @ subjects[:, 0].T).argmax(dim=1).tolist() == list(range(200))


def test_images_that_share_only_a_background_are_no_burst():
    features = functional.normalize(10 + torch.eye(4))

    def whiten(features):
        return functional.normalize(features - features.mean(dim=1, keepdim=True))

    assert torch.equal(merge_bursts(features, 0.5, whiten)[0], features)


def test_a_burst_is_replaced_by_its_central_image_and_a_radius():
    angles = torch.tensor([0.0, 0.3, 0.6, 2])
    features = torch.stack([angles.cos(), angles.sin()], dim=1)
    merged, max_cosines = merge_bursts(features, class_distance=0.2, whiten=functional.normalize)
    assert torch.equal(merged, features[[1, 3]])
    assert max_cosines.tolist() == pytest.approx([1 - 1.5 * (1 - math.cos(0.3)), 0.98], abs=1e-6)


def test_exemption_rises_to_the_mean_similarity_of_the_exempted_images():
    adapter = UnlabelledAdapter(
        shifts=torch.zeros(3, 2),
        unknowns=torch.tensor([[1.0, 0.0]]),
        weight=torch.tensor(1.0),
        min_cosine=torch.tensor(0.2),
        max_cosines=torch.tensor([0.98]),
        exemptions=torch.tensor([0.0, 0.3, 0.01]),
    )
    whitened = torch.tensor([[0.6, 0.8], [0.8, 0.6], [0.6, 0.8]])
    adapter.exempt_images(whitened, torch.tensor([0, 0, 1]))
    torch.testing.assert_close(adapter.exemptions, torch.tensor([(0.4 + 0.6) / 2 / 8, 0.3, 0.01]))
