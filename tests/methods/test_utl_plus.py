import pickle
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.encoders.conftest import dino, hub, siglip  # noqa: F401
from tests.problems import compute_reference_cosines, make_clusters, make_support_set_from_features
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.learning.batch_source import BatchConfig
from utl.learning.ensemble_head import EnsembleHead
from utl.methods.base import Problem
from utl.methods.utl_plus import UTLPlus, UTLPlusSettings
from utl.training.batched_runs import train
from utl.training.overrides import build_run_configs
from utl.vocabulary.word_filter import WordFilter
from utl.vocabulary.wordnet import load_nouns

NAMES = ["cat", "oak"]
SETTINGS = UTLPlusSettings(negative_words=100, basis_words=40)
FIXED_WEIGHT_SETTINGS = replace(SETTINGS, adaptive=False, class_offset=0)
PAIR = "hf-hub:tiny/siglip+timm:tiny/dino"


@pytest.fixture
def pair(siglip, dino):  # noqa: F811
    return Backbone.load(PAIR, "cpu")


def make_pair_features(pair, sizes):
    """Clusters in the first encoder, and the same with far more noise in the second."""
    parts = [make_clusters(sizes, seed, noise)[0] for seed, noise in [(0, 0.7), (1, 6)]]
    return pair.join([functional.pad(part, (0, 16)) for part in parts]), make_clusters(sizes)[1]


def make_problem(backbone, features, labels, unknown=()):
    return Problem(
        NAMES,
        make_support_set_from_features(backbone, features, labels),
        WordFilter.from_names(unknown),
        batch_config=BatchConfig(999),
    )


@pytest.mark.parametrize("space", ["prompts", "features"])
def test_the_gradient_of_a_fold_does_not_depend_on_its_held_out_images(backbone, space):
    problem = make_problem(backbone, *make_clusters([8, 8]))
    model = UTLPlus.build(problem, replace(SETTINGS, space=space))
    (batch,) = problem.batch_source.iter_batches(0)
    is_held_out = (model.folds.fold_ids[batch.rows] == 1)[:, None]
    perturbed = batch._replace(features=torch.where(is_held_out, -batch.features, batch.features))
    parameter = next(model.parameters())
    before, after = (torch.autograd.grad(model.loss(b), parameter)[0] for b in (batch, perturbed))
    unchanged = [fold for fold in range(4) if torch.equal(before[fold], after[fold])]
    assert unchanged == [1]


@torch.no_grad()
def test_the_score_is_the_maximum_sum_and_unknown_names_only_exclude_words(backbone):
    features, labels = make_clusters([8, 8])
    model = UTLPlus.build(
        make_problem(backbone, features, labels, load_nouns().negative_words[:50]),
        FIXED_WEIGHT_SETTINGS,
    )
    open_ = backbone.logits(features, model.unknown_text.text_features().mean(dim=0))
    names = backbone.logits(features, backbone.encode_names(NAMES, "a photo of a {}."))
    rest = 20 * compute_reference_cosines(features, labels, features, 1) + 2 * (
        open_[:, :2] - open_[:, 2:]
    )
    words = model.scorers["names"]
    scores, negative_logits = (
        model.classifier()(features).scores,
        features @ words.negatives.float().T,
    )
    assert (~words.allowed).sum() >= 45
    for rule, logits in {
        "sum": negative_logits[:, words.allowed],
        "unstruck": negative_logits,
    }.items():
        expected = (rest + (names - logits.logsumexp(1, keepdim=True)) / 2).amax(dim=1)
        assert_close(scores[rule].float(), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_pair_adds_each_encoders_prototypes_to_the_first_ones_text(pair):
    features, labels = make_pair_features(pair, [8, 8])
    model = UTLPlus.build(make_problem(pair, features, labels), FIXED_WEIGHT_SETTINGS)
    first, second = (
        compute_reference_cosines(part, labels, part, 1) for part in pair.split(features)
    )
    words = load_nouns().negative_words[:100]
    words = [
        w
        for w, ok in zip(words, WordFilter.from_names(NAMES).are_unrelated(words), strict=True)
        if ok
    ]
    names, negatives = (pair.encode_names(texts, "a photo of a {}.") for texts in (NAMES, words))
    unknown = functional.normalize(negatives[:40].mean(dim=0, keepdim=True))
    zero_shot = pair.logits(features, names)
    z = zero_shot - pair.logits(features, negatives).logsumexp(dim=1, keepdim=True)
    u = zero_shot - pair.logits(features, unknown)  # its offsets are untrained
    expected = 20 * (first + 0.8 * second) + z / 2 + u
    assert_close(model.head()(features).logits, expected, atol=1e-2, rtol=0)


def test_a_fitted_pair_upweights_the_better_encoder_and_reloads_identically(pair):
    features, labels = make_pair_features(pair, [16, 16])
    keys = ["MODEL.BACKBONE.NAME", PAIR, "TRAINER.OPENUTLPLUS.NEGATIVE_WORDS", "100"]
    (config,), problem = build_run_configs([UTLPlus], keys), make_problem(pair, features, labels)
    training = train(config.create_training_state(problem))
    model, epochs = training.model, training.epochs
    assert epochs[-1].loss < epochs[0].loss
    head = model.get_standalone_head()
    assert head.prototypes_2.weight < 0.8 * head.prototypes.weight
    reloaded = UTLPlus.build(replace(problem, saved=model.state_dict()), config.settings).head()
    for restored in (
        EnsembleHead.from_tensors(head.state_dict()),
        pickle.loads(pickle.dumps(head)),
        reloaded,
    ):
        assert torch.equal(restored(features).logits, head(features).logits)


def test_head_reuses_the_fit_of_finalize_and_returns_a_copy(pair, monkeypatch):
    features, labels = make_pair_features(pair, [8, 8])
    problem = replace(make_problem(pair, features, labels), unlabelled=features.flip(1))
    model = UTLPlus.build(problem, SETTINGS)
    model.finalize()
    monkeypatch.delattr(torch.optim, "LBFGS")
    expected = model.head()(features)
    out_of_fold = model.held_out(problem, fit=None).decision
    model.head().prototypes.weight.zero_()
    assert_close(tuple(model.head()(features)), tuple(expected), atol=0, rtol=0)
    assert_close(tuple(model.held_out(problem, None).decision), tuple(out_of_fold), atol=0, rtol=0)


@torch.no_grad()
def test_finalize_follows_the_parameters_and_keeps_the_state_dict(backbone):
    features, labels = make_clusters([8, 8])
    problem = make_problem(backbone, features, labels)
    model = UTLPlus.build(problem, FIXED_WEIGHT_SETTINGS)
    model.finalize()
    initial_logits = model.head()(features).logits
    model.unknown_text.ctx.neg_()
    state_dict = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.finalize()
    assert_close(dict(model.state_dict()), state_dict, atol=0, rtol=0)
    logits = model.head()(features).logits
    assert not torch.allclose(logits, initial_logits)
    loaded = UTLPlus.build(replace(problem, saved=state_dict), FIXED_WEIGHT_SETTINGS)
    assert torch.equal(loaded.head()(features).logits, logits)


def test_a_subclass_that_overrides_classifier_has_no_standalone_head(backbone):
    class Negated(UTLPlus):
        def classifier(self):
            head = self.head()
            return lambda features: head(-features)

    problem = make_problem(backbone, *make_clusters([4, 4]))
    assert isinstance(UTLPlus.build(problem, SETTINGS).get_standalone_head(), EnsembleHead)
    assert Negated.build(problem, SETTINGS).get_standalone_head() is None


def test_one_shot_per_class_doubles_the_text_weights(pair):
    model = UTLPlus.build(make_problem(pair, *make_pair_features(pair, [1, 1])), SETTINGS)
    weights = {
        name: float(part.weight)
        for name, part in model.head().named_children()
        if name != "class_offsets"
    }
    assert weights == {"prototypes": 20, "prototypes_2": 16, "names": 1, "open": 2}


def test_without_a_text_encoder_the_prototypes_remain(dino):  # noqa: F811
    features, labels = make_clusters([8, 8])
    features = functional.pad(features, (0, 16))
    settings = UTLPlusSettings(class_offset=0)
    model = UTLPlus.build(make_problem(Backbone.load("timm:tiny/dino"), features, labels), settings)
    assert model.stages() == []
    expected = 20 * compute_reference_cosines(features, labels, features, 1)
    assert_close(model.classifier()(features).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("backbone_name", "changes", "pattern"),
    [
        ("DINOv2-B/14+SigLIP2-B/16", {}, r"DINOv2-B/14\+SigLIP2-B/16.*SigLIP2-B/16"),
        ("DINOv2-B/14", {"name_weight": 2.0}, r"NAME_WEIGHT.*2\.0.*DINOv2-B/14"),
        ("ViT-B/16", {"space": "words"}, "SPACE"),
    ],
)
def test_settings_without_effect_are_rejected(backbone_name, changes, pattern):
    with pytest.raises(UTLError, match=pattern):
        keys = {f"TRAINER.OPENUTLPLUS.{name.upper()}": value for name, value in changes.items()}
        build_run_configs([UTLPlus], keys | {"MODEL.BACKBONE.NAME": backbone_name})
