"""The score stage: predict each sample with a model that was not trained on it."""

from __future__ import annotations

from dataclasses import replace

import torch

from utl.classifier.fitting.training import TrainedMethod
from utl.classifier.reject_penalty import RejectPenalty, fit_penalty
from utl.classifier.samples import SampleTable, split_groups_by_class
from utl.common.errors import UTLError
from utl.learning.support_set import subsample_evenly

MAX_SCORED_REJECTS = 2048


@torch.no_grad()
def score_out_of_fold(
    samples: SampleTable, trained: TrainedMethod, score_rule: str
) -> tuple[SampleTable, RejectPenalty | None]:
    """Return the scored rows of `samples`, and the reject penalty that their scores include.

    The result has `logits`, `predicted_labels` and `scores`, and no group of known samples spans
    two classes. It omits the samples that were picked for review or cannot be held out.
    """
    folds = trained.out_of_fold.folds
    logits, scores_by_rule = trained.out_of_fold.decision
    if score_rule not in scores_by_rule:
        raise UTLError(f"TEST.SCORE {score_rule} is supported only by utl bench. Remove the key.")
    scores = scores_by_rule[score_rule].double()
    indices = samples.indices[samples.is_known][folds.scored_indices]
    groups = split_groups_by_class(
        samples.groups[indices], samples.labels[indices], logits.shape[1]
    )
    fold_groups = folds.group_ids[folds.scored_indices]

    penalty = None
    rejects = samples.select_rows(~samples.is_known)
    if len(rejects):
        reject_features = rejects.features.to(trained.support_set.device)
        penalty, penalties = fit_penalty(
            trained.support_set, reject_features, folds, logits.argmax(dim=1), float(scores.std())
        )
        scores = scores - penalties
        if len(rejects.fold_groups.unique()) > 1:
            # The method is not trained on reject images, so only the penalty must hold them out.
            rows = subsample_evenly(torch.arange(len(rejects)), MAX_SCORED_REJECTS)
            reject_logits, scores_by_rule = trained.classifier(reject_features[rows])
            penalties = penalty.score_rejects(
                reject_features, rejects.fold_groups, rows, reject_logits.argmax(dim=1)
            )
            logits = torch.cat([logits, reject_logits])
            scores = torch.cat([scores, scores_by_rule[score_rule].double() - penalties])
            indices = torch.cat([indices, rejects.indices[rows]])
            groups = torch.cat([groups, rejects.groups[rows]])
            fold_groups = torch.cat([fold_groups, rejects.fold_groups[rows]])

    logits = logits.cpu()
    scores = scores.cpu()
    if not (scores.isfinite().all() and logits.amax(dim=1).isfinite().all()):
        raise UTLError(
            f"The method {trained.method.name} returned NaN or infinite logits or scores. "
            "Check its classifier and its learning rate."
        )
    scored = replace(
        samples.select_rows(indices),
        groups=groups,
        fold_groups=fold_groups,
        logits=logits,
        predicted_labels=logits.argmax(dim=1),
        scores=scores,
    )
    return scored.select_rows(~scored.is_picked), penalty
