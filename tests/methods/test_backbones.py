"""Each baseline runs on the backbones that it supports, and raises an error on the others."""

import re

import pytest
import torch
from torch.testing import assert_close

from tests.conftest import get_small_overrides
from tests.encoders.conftest import dino, hub, siglip  # noqa: F401
from tests.problems import make_digit_support_set
from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.learning.support_set import SupportSet
from utl.methods import get_method, lmc
from utl.methods.base import Problem
from utl.methods.utl import UTL, UTLSettings
from utl.training.overrides import build_run_configs
from utl.vocabulary.word_filter import WordFilter

pytestmark = pytest.mark.usefixtures("siglip", "dino")
SIGLIP, DINO = "hf-hub:tiny/siglip", "timm:tiny/dino"
PAIR = f"{SIGLIP}+{DINO}"
NAMES = ["cat", "dog", "owl", "bee", "elk", "fox"]
IMAGE_ONLY = ["cpn", "rpl", "arpl", "arpl-cs", "pmal", "linear-mls"]
TEXT_ONLY = ["clip", "clip-pe", "mcm", "coop", "cocoop", "m-tuning", "id-like", "negprompt", "utl"]
WITH_PATCHES = ["gl-mcm", "locoop"]


def make_one_shot_problem(backbone, patches=False):
    shots = SupportSet(
        make_digit_support_set(backbone, 1).samples, FeatureExtractor(backbone, patches), seed=1
    )
    return Problem(NAMES, shots, WordFilter())


def fit_method(name, backbone):
    method = get_method(name)
    keys = ["OPTIM.MAX_EPOCH", 1, "MODEL.BACKBONE.NAME", backbone.name, *get_small_overrides(name)]
    if name == "lmc":
        keys += ["TRAINER.OPENLMC.CANDIDATES", 20]
    (config,) = build_run_configs([method], [str(key) for key in keys])
    problem = make_one_shot_problem(backbone, method.patches)
    return config.fit(problem), next(problem.shots.centres()).features


@pytest.mark.parametrize(
    ("backbone_name", "names"),
    [
        (SIGLIP, [*TEXT_ONLY, *WITH_PATCHES, "neglabel", "lmc"]),
        (DINO, IMAGE_ONLY),
        (PAIR, [*IMAGE_ONLY, "lmc"]),
    ],
)
def test_methods_run_on_supported_backbones(backbone_name, names):
    backbone = Backbone.load(backbone_name, "cpu")
    for name in names:
        model, features = fit_method(name, backbone)
        with torch.no_grad():
            logits, scores = model.classifier()(features.roll(1, dims=-1))
        assert logits.shape == (6, 6), name
        assert all(len(s.unique()) == 6 and s.isfinite().all() for s in scores.values()), name


@pytest.mark.parametrize(
    ("backbone_name", "names"),
    [
        (DINO, [*TEXT_ONLY, *WITH_PATCHES, "neglabel", "lmc"]),
        (PAIR, [*TEXT_ONLY, *WITH_PATCHES, "neglabel"]),
    ],
)
def test_methods_reject_unsupported_backbones(backbone_name, names):
    backbone = Backbone.load(backbone_name, "cpu")
    for name in names:
        with pytest.raises(UTLError, match=f"{name}.*{re.escape(backbone_name)}"):
            fit_method(name, backbone)


def test_an_unknown_word_must_fit_the_backbones_own_prompt_length():
    backbone = Backbone.load(SIGLIP, "cpu")
    settings = UTLSettings(n_ctx=50, word_length=20, basis="none")
    with pytest.raises(UTLError, match=r"WORD_LENGTH.*70.*63"):
        UTL.build(make_one_shot_problem(backbone), settings)


def test_lmc_uses_the_first_encoder_for_text_and_the_second_for_images():
    backbone = Backbone.load(PAIR, "cpu")
    model, features = fit_method("lmc", backbone)
    _, second = backbone.split(features)
    text_logits = backbone.logits(features, torch.cat([model.text_features(), model.virtual]))
    expected = lmc.combine_probabilities(text_logits, 100 * second @ second.T, torch.tensor(0.6))
    assert_close(tuple(model.head()(features)), tuple(expected), atol=1e-4, rtol=1e-4)
