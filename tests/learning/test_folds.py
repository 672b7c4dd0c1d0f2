import torch

from tests.problems import make_clusters
from utl.cache.feature_extractor import FeatureExtractor
from utl.images.image_ref import ImageRef, Sample
from utl.learning.folds import NO_FOLD, make_folds
from utl.learning.support_set import SupportSet, create_generator


def make_support_set(backbone, features, labels, groups=None):
    samples = [Sample(ImageRef(str(row)), int(label)) for row, label in enumerate(labels)]
    return SupportSet(
        samples, FeatureExtractor(backbone), 1, precomputed_features=features, groups=groups
    )


def test_distinct_images_are_assigned_round_robin_in_seeded_order(backbone):
    features, labels = make_clusters([5, 6, 7])
    order = torch.randperm(18, generator=create_generator("folds", 1))
    shuffled_indices = torch.cat([order[labels[order] == label] for label in range(3)])
    folds = make_folds(make_support_set(backbone, features, labels), 4)
    assert folds.fold_ids[shuffled_indices].tolist() == [index % 4 for index in range(18)]


def test_a_group_has_the_same_fold_in_every_class_with_several_groups(backbone):
    features, labels = make_clusters([6, 6, 2])
    groups = torch.tensor([0, 0, 1, 1, 2, 2, 2, 1, 0, 2, 1, 0, 1, 1])
    folds = make_folds(make_support_set(backbone, features, labels, groups), 4)
    assert len(set(zip(groups[:12].tolist(), folds.fold_ids[:12].tolist(), strict=True))) == 3
    assert len(folds.fold_ids[:12].unique()) == 3
    assert folds.fold_ids[12:].tolist() == [NO_FOLD, NO_FOLD]
    assert len(folds.group_ids.unique()) == 7


def test_a_class_whose_two_groups_span_other_classes_has_them_in_two_folds(backbone):
    features, labels = make_clusters([8, 2])
    for second in range(1, 8):
        groups = torch.tensor([*range(8), 0, second])
        assert (
            NO_FOLD
            not in make_folds(make_support_set(backbone, features, labels, groups), 4).fold_ids
        )
