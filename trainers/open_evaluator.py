"""The OpenSet evaluator: accuracy, AUROC, OSCR, FPR95 and AUPR for any Dassl trainer."""

from utl_dassl import api


@api.register_evaluator
class OpenSet(api.OpenSetEvaluator):
    """Selected by TEST.EVALUATOR OpenSet."""
