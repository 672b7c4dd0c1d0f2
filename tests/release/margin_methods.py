"""A user's methods that override `classifier`, so that their models are saved as state dicts."""

from utl.methods.coop import CoOp
from utl.methods.utl_plus import UTLPlus
from utl.scores import Decision


def make_margin_classifier(head):
    def classify_features(features):
        logits = head(features).logits
        largest, second_largest = logits.topk(2).values.T
        return Decision(logits, {"margin": largest - second_largest})

    return classify_features


class MarginCoOp(CoOp):
    name = "margin-coop"
    score_rules = ("margin",)

    def classifier(self):
        return make_margin_classifier(self.head())


class MarginPlus(UTLPlus):
    name = "margin-plus"
    score_rules = ("margin",)

    def classifier(self):
        return make_margin_classifier(self.head())
