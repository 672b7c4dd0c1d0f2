"""Every baseline's head is self-contained: it loads from its tensors, pickles and exports."""

import pickle

import pytest
import torch
from torch.nn import functional

from tests.problems import make_digit_support_set
from utl.learning.heads import HEAD_CLASSES
from utl.methods import get_method
from utl.methods.base import Problem
from utl.vocabulary.word_filter import WordFilter

SMALL_SETTINGS = {
    "clip": {},
    "mcm": {},
    "gl-mcm": {"local_weight": 0.5},
    "neglabel": {"candidates": 100, "groups": 3},
    "tip-adapter": {},
    "coop": {},
    "locoop": {},
    "m-tuning": {"group_size": 4, "open_words": 2},
    "id-like": {"outlier_prompts": 2},
    "negprompt": {},
    "utl": {"basis_words": 20},
    "cpn": {},
    "rpl": {},
    "arpl": {},
    "linear-mls": {},
    "arpl-cs": {},
    "pmal": {},
    "lmc": {"candidates": 50},
}


@torch.no_grad()
def make_head(backbone, name):
    method = get_method(name)
    problem = Problem(list("abcdefg"), make_digit_support_set(backbone, 2), WordFilter())
    return method.build(problem, method.Settings(**SMALL_SETTINGS[name])).head()


def make_random_features(count):
    """Return features with patches. The global features are `[:, 0]`."""
    return functional.normalize(torch.randn(count, 5, 32), dim=-1)


@pytest.mark.parametrize("name", SMALL_SETTINGS)
def test_a_head_is_identical_after_a_state_dict_or_pickle_round_trip(backbone, name):
    method, head = get_method(name), make_head(backbone, name)
    features = make_random_features(3) if method.patches else make_random_features(3)[:, 0]
    logits, scores = head(features)
    assert (logits.shape, tuple(scores)) == ((3, 7), tuple(method.score_rules))
    assert not list(head.parameters())
    rebuilt = HEAD_CLASSES[head.kind].from_tensors(head.state_dict())
    for restored in (rebuilt, pickle.loads(pickle.dumps(head))):
        torch.testing.assert_close(tuple(restored(features)), (logits, scores), rtol=0, atol=0)


class AllHeads(torch.nn.ModuleDict):
    """One graph for all heads, because each export takes seconds."""

    def forward(self, features):
        outputs = []
        for head in self.values():
            logits, scores = head(features[:, 0])
            outputs += [logits, *scores.values()]
        return tuple(outputs)


@pytest.mark.filterwarnings("ignore")
def test_the_heads_export_to_onnx(backbone):
    onnxruntime = pytest.importorskip("onnxruntime")
    names = "lmc", "pmal", "m-tuning", "neglabel", "tip-adapter"  # with the most operators
    heads = AllHeads({name: make_head(backbone, name) for name in names}).eval()
    program = torch.onnx.export(
        heads, (make_random_features(1),), optimize=False, verbose=False, dynamo=True
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    features = make_random_features(1)
    outputs = session.run(None, {"features": features.numpy()})
    expected = [output.numpy() for output in heads(features)]
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
