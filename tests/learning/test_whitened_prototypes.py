import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.problems import compute_reference_cosines, make_clusters, make_support_set_from_features
from utl.learning.folds import NO_FOLD, make_folds
from utl.learning.whitened_prototypes import fit_prototypes


def test_streamed_prototypes_match_the_reference_with_and_without_a_fold(backbone, monkeypatch):
    monkeypatch.setattr("utl.learning.support_set.CHUNK_SIZE", 7)
    (features, labels), queries = make_clusters([9, 5, 12]), make_clusters([4, 4], seed=1)[0]
    shots = make_support_set_from_features(backbone, features, labels)
    folds = make_folds(shots, 4)
    prototypes, by_fold = fit_prototypes(shots, 3, folds)
    assert_close(
        prototypes.compute_similarities(queries),
        compute_reference_cosines(features, labels, queries),
    )
    training_mask = folds.fold_ids != 2
    assert_close(
        by_fold[2].compute_similarities(queries),
        compute_reference_cosines(features[training_mask], labels[training_mask], queries),
    )


def test_near_duplicates_share_a_fold_and_a_lone_image_is_never_held_out(backbone):
    features, labels = make_clusters([8, 8, 1])
    duplicates = functional.normalize(features + 0.005 * torch.randn_like(features))
    duplicates[-1] = features[-1]  # in a class of one image, only exact duplicates are detected
    folds = make_folds(
        make_support_set_from_features(
            backbone, torch.cat([features, duplicates]), labels.repeat(2)
        ),
        4,
    )
    assert torch.equal(*folds.fold_ids.chunk(2))
    assert len(folds.group_ids.unique()) == 17
    assert folds.fold_ids[:8].bincount().tolist() == [2, 2, 2, 2]
    assert (folds.fold_ids[16], len(folds.scored_indices)) == (NO_FOLD, 32)
