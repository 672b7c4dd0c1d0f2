"""Inputs that are identical on every CPU, and the outputs of the authors' code for them.

`authors_outputs.json` has the outputs, each with the repository, commit and functions that
produced it. PyTorch's random floats differ between CPUs, so all inputs come from the integers of
NumPy's RandomState. A changed input requires running the authors' code again.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import open_clip
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.problems import make_support_set_from_features
from tests.release.inputs import make_clip_state_dict
from utl.encoders.backbone import Backbone
from utl.methods import get_method
from utl.methods.base import Problem
from utl.vocabulary.word_filter import WordFilter

OUTPUTS = Path(__file__).with_name("authors_outputs.json")


def make_uniform(seed, *shape):
    """Return values that are uniform in [-1, 1], and exact in float32."""
    integers = np.random.RandomState(seed).randint(-1024, 1025, shape, dtype=np.int32)
    return torch.as_tensor(np.asarray(integers)).float() / 1024


def make_unit_vectors(seed, *shape):
    return functional.normalize(make_uniform(seed, *shape), dim=-1)


def fill_parameters(module, scale=0.125):
    """Replace the module's parameters with reproducible values."""
    for index, parameter in enumerate(module.parameters()):
        parameter.data = scale * make_uniform(100 + index, *parameter.shape)
    return module


@cache
def get_fixed_clip():
    vision = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2}
    clip = open_clip.CLIP(32, vision, {"width": 64, "heads": 1, "layers": 2}, quick_gelu=True)
    clip.load_state_dict(make_clip_state_dict())
    return clip.eval().requires_grad_(False)


@cache
def get_fixed_backbone():
    return Backbone.from_model(get_fixed_clip(), "fixed", "cpu")


def build_method(name, class_names, **settings):
    """Build the method `name` on the fixed CLIP, with two shots per class."""
    method, labels = get_method(name), torch.arange(len(class_names)).repeat(2)
    shots = make_support_set_from_features(
        get_fixed_backbone(), make_unit_vectors(1, len(labels), 32), labels
    )
    return method.build(Problem(class_names, shots, WordFilter()), method.Settings(**settings))


def assert_matches_reference(method_name, atol=2e-5, **outputs):
    """Compare each of `outputs` with the authors' output of the same name."""
    reference = json.loads(OUTPUTS.read_text(encoding="utf-8"))[method_name]["outputs"]
    for name, value in outputs.items():
        actual = value.detach().float().flatten()
        expected = torch.tensor(reference[name]).float()
        assert_close({name: actual}, {name: expected}, atol=atol, rtol=1e-4)
