"""LMC, ARPL+CS, PMAL, SEMAN-G and GEL, against hand-computed values."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.conftest import assert_cli_error, invoke_cli
from tests.problems import make_clusters
from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.experiments.episodes.sampling import split_base_classes
from utl.images.image_ref import Sample
from utl.learning.batch_source import BatchConfig
from utl.learning.support_set import SupportSet
from utl.methods import arpl_cs, gel, get_method, lmc, pmal, seman_g
from utl.methods.base import Problem
from utl.methods.meta_learning import BaseProblem, MetaLearner, make_query_labels
from utl.metrics import auroc
from utl.training.overrides import build_run_configs
from utl.vocabulary.word_filter import Category, WordFilter

approx = pytest.approx
tensor = torch.tensor
FIRST_LABEL = tensor([0])


def make_log_tensor(*rows):
    return tensor(rows, dtype=torch.float32).log()


def make_cluster_problem(backbone, sizes, first=0, problem_class=Problem, patches=False):
    features, labels = make_clusters(sizes, first=first)
    samples = [Sample(None, label - first) for label in labels.tolist()]
    shots = SupportSet(
        samples, FeatureExtractor(backbone), 1, precomputed_features=add_patches(features, patches)
    )
    return problem_class(
        [f"class {first + k}" for k in range(len(sizes))],
        shots,
        WordFilter(),
        batch_config=BatchConfig(16),
    )


def add_patches(features, patches):
    return features[:, None].expand(-1, 5, -1) if patches else features


def fit_method(name, problem, *keys):
    (config,) = build_run_configs([get_method(name, True)], ["MODEL.DEVICE", "cpu", *keys])
    return config.fit(problem)


def assert_recognizes(model, first=0):
    features, labels = make_clusters([20] * 10, seed=5, first=first)
    with torch.no_grad():
        logits, scores = model.classifier()(add_patches(features, model.patches))
    (score,) = scores.values()
    assert (logits[:100].argmax(dim=1) == labels[:100] - first).float().mean() > 0.9
    assert auroc(score[:100], score[100:]) > 0.8


def test_lmc_virtual_classes_affect_the_score_but_not_the_logits():
    decision = lmc.combine_probabilities(
        make_log_tensor([3, 1, 4]), make_log_tensor([1, 1]), tensor(0.6)
    )
    assert decision.logits.exp()[0].tolist() == approx([0.6 * 3 / 4 + 0.2, 0.6 / 4 + 0.2])
    assert decision.scores["lmc"].item() == approx(0.6 * 3 / 8 + 0.2)


def test_lmc_nearest_words_are_unique():
    words = tensor([[0.9, 0.0], [0.1, 0.2], [0.6, 0.6], [0.0, 0.9]])
    assert lmc.find_nearest_words(torch.eye(2), words, 2).tolist() == [0, 2, 3]


def test_lmc_excludes_words_that_name_a_known_or_an_unknown_class(backbone):
    problem = make_cluster_problem(backbone, [2, 2])
    settings = lmc.LMCSettings(virtual_classes=9, candidates=9)
    known, unknown, *other_names = lmc.LMC.build(problem, settings).notes["virtual_classes"]
    word_filter = WordFilter([Category(unknown, unknown)])
    problem = replace(problem, class_names=[known, "class"], word_filter=word_filter)
    assert lmc.LMC.build(problem, settings).notes["virtual_classes"] == other_names


def test_arpl_cs_losses():
    assert arpl_cs.compute_confusion_loss(make_log_tensor([1, 1, 1, 1])).item() == approx(1 / 4)
    assert arpl_cs.compute_confusion_loss(make_log_tensor([2, 1, 1])).item() == approx(2**-1.5)
    real, fake = make_log_tensor(3), make_log_tensor(1 / 4)  # P(real) is 3/4 and 1/5
    assert arpl_cs.compute_discriminator_loss(real, fake).item() == approx(-math.log(3 / 4 * 4 / 5))
    assert arpl_cs.compute_generator_loss(fake, make_log_tensor([1, 1]), 0.1).item() == approx(
        math.log(5) + 0.05
    )


def test_arpl_cs_trains_its_gan_in_every_other_epoch_and_resumes_from_its_state(backbone):
    problem = make_cluster_problem(backbone, [8] * 4)
    model = arpl_cs.ARPLCS.build(problem, arpl_cs.ARPLCSSettings())
    batch = next(problem.batch_source.iter_batches(0))
    extra_losses = [
        (model.compute_training_loss(batch) - model.loss(batch)).item() for _ in range(5)
    ]
    assert [value > 0.1 / 4 for value in extra_losses] == [True, True, False, False, True]
    assert model.gan_generator.steps.tolist() == [3] * 4
    stored = {name.replace("gan_generator", "forger"): t for name, t in model.state_dict().items()}
    assert not model.load_state_dict(stored).missing_keys  # the names of 0.3.0
    resumed = arpl_cs.ARPLCS.build(replace(problem, saved=model.state_dict()), model.settings)
    assert resumed.compute_training_loss(batch) == model.compute_training_loss(batch)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_pmal_whitening_and_robustness():
    corners = pmal.whiten_embeddings(
        tensor([[2.0, 1], [2, -1], [-2, 1], [-2, -1]])
    )  # variances 4 and 1
    ridge = pmal.RIDGE * 2.5
    expected = [0, 2 / math.sqrt(1 + ridge), 4 / math.sqrt(4 + ridge)]
    assert torch.cdist(corners, corners)[0, :3].tolist() == approx(expected)
    robustness = pmal.compute_log_robustness(tensor([[0.0], [1], [2]]), tensor([[0.0], [1], [5]]))
    assert robustness.tolist() == approx([-3, -3, -3 * math.sqrt(2)])


def test_pmal_chooses_robust_images_that_are_far_from_more_robust_ones():
    points, robustness = (
        tensor([[1.0], [0], [5], [9], [3]]),
        make_log_tensor(0.9, 1, 0.8, 0.6, 0.75),
    )
    assert pmal.select_prototypes(points, robustness, 0.7, 3).tolist() == [1, 2, 4]


def test_pmal_set_distance_and_margin_loss():
    embeddings = tensor([[math.sqrt(2) * math.log(3), 0]])  # attention of 3/4 and 1/4
    prototypes = tensor([[[1.0, 0], [0, 4]], [[0, 1], [9, 0]]])
    distance = pmal.compute_set_distances(
        embeddings, prototypes, tensor([[True, True], [True, False]])
    )
    assert distance[0].tolist() == approx([1 - 3 / 5, 1])
    assert pmal.compute_margin_loss(distance, FIRST_LABEL, 0.7).item() == approx(0.1)
    assert pmal.compute_margin_loss(distance, FIRST_LABEL, 0.5).item() == 0


def test_pmal_head_in_the_first_stage_leaves_the_buffers_unchanged(backbone):
    model = pmal.PMAL.build(make_cluster_problem(backbone, [4, 4]), pmal.PMALSettings())
    assert model.head().present[:, 0].all()
    assert not model.present.any()


@pytest.mark.parametrize("name", ["arpl-cs", "pmal"])
def test_an_adapted_method_separates_clusters(backbone, name):
    assert_recognizes(
        fit_method(name, make_cluster_problem(backbone, [8] * 5), "OPTIM.MAX_EPOCH", "8")
    )


def test_seman_g_logits_and_loss():
    query, scale = tensor([[2.0, 0]]), tensor(math.log(2))
    prototypes, negatives = torch.eye(2), tensor([[0.0, 1], [0, 3]])
    logits = seman_g.compute_open_logits(query, prototypes, negatives, scale)
    assert logits.exp()[0].tolist() == approx([2, 1, 1])
    loss = seman_g.compute_task_loss(query, FIRST_LABEL, prototypes, negatives, scale)
    assert loss.item() == approx(math.log(2) + math.log((1 + 1 / math.e) * (1 + math.e)) / 2)
    loss = seman_g.compute_task_loss(query, tensor([2]), prototypes, negatives, scale)
    assert loss.item() == approx(math.log(4) + math.log(1 + math.e))


@torch.no_grad()
def test_seman_g_attention_adds_a_gated_sum_of_the_base_weights():
    block = seman_g.BaseAttention(torch.nn.Linear, 1, 1)
    for name, parameter in block.named_parameters():
        parameter.fill_(0 if "gate" in name or "bias" in name else 1)
    # The query is 1 + 1, and the gate 1.5. The keys are 1.5 * 0 and 1.5 * (1 + 1).
    base = seman_g.ClassEmbeddings(tensor([[0.0], [1]]), tensor([[0.0], [1]]))
    mixed = block(seman_g.ClassEmbeddings(torch.ones(1, 1), torch.ones(1, 1)), base)
    assert mixed.item() == approx(1 + 1 / (1 + math.exp(-6)))


def test_gel_logits_energy_and_energy_loss():
    assert gel.compute_global_logits(tensor([[1.0, 0]]), torch.eye(2), tensor(4)).tolist() == [
        [0, -0.5]
    ]
    cells, maps = tensor([[[2.0, 0], [0, 1]]]), tensor([[[3.0, 4], [1, 0]], [[-1, 0], [0, -1]]])
    assert gel.compute_local_logits(cells, maps)[0].tolist() == approx([1 + 0.8, 0])
    assert gel.compute_energy(make_log_tensor([1, 2]), make_log_tensor([1, 3])).item() == approx(
        -math.log(12)
    )
    assert gel.compute_energy_loss(tensor([-2.0, 1]), tensor([3.0, 0])).item() == approx(
        4 / 2 + 1 / 2
    )


def test_gel_pools_neighbouring_patches():
    cells = gel.pool_patches(torch.arange(100.0).view(1, 100, 1))
    assert cells[0, [0, 1, 5], 0].tolist() == [5.5, 7.5, 25.5]


def test_a_training_episode_has_ten_classes_and_no_image_twice(backbone):
    base = make_cluster_problem(backbone, [4] * 12, problem_class=BaseProblem)
    model = seman_g.SemanG.build(replace(base, support_size=2), None)
    classes, support, queries = model.sample_episode(torch.Generator().manual_seed(0))
    assert (len(classes.unique()), support.shape[1], queries.shape[1]) == (10, 2, 2)
    for label, images in zip(classes, torch.cat([support, queries], dim=1), strict=True):
        assert_close(images.sum(dim=0), model.base_features[label].sum(dim=0))
    assert make_query_labels(1, "cpu").tolist() == [0, 1, 2, 3, 4, 5, 5, 5, 5, 5]
    with pytest.raises(UTLError, match=r"INPUT\.CROPS"):
        seman_g.SemanG.build(replace(base, batch_config=BatchConfig(crops=2)), None)


@pytest.mark.parametrize("method", [seman_g.SemanG, gel.GEL])
def test_a_meta_trained_method_classifies_episodes_of_new_classes(backbone, method):
    base = make_cluster_problem(
        backbone, [4] * 20, problem_class=BaseProblem, patches=method.patches
    )
    trained = fit_method(method.name, base, "OPTIM.MAX_EPOCH", "4")
    before = {name: value.clone() for name, value in trained.state_dict().items()}
    for first in (20, 30):
        episode = make_cluster_problem(backbone, [5] * 5, first, patches=method.patches)
        assert_recognizes(trained.bind_episode(episode), first)
    assert_close(trained.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("count", "test_class_count"), [(21, 10), (200, 80)])
def test_base_and_test_classes_are_disjoint(count, test_class_count):
    names = [str(number) for number in range(count)]
    base, other_names = split_base_classes(names, seed=1)
    assert (sorted(base + other_names), len(other_names)) == (sorted(names), test_class_count)
    assert split_base_classes(names, seed=2) != (base, other_names)


def test_the_command_meta_trains_on_classes_that_no_episode_draws(
    weights_file, tmp_path, monkeypatch
):
    for label, number in product(range(21), range(17)):
        part = "train" if number < 2 else "test"
        path = tmp_path / "images" / part / f"class {chr(97 + label)}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.RandomState(100 * label + number).randint(256, size=(8, 8, 3))
        Image.fromarray(pixels.astype("uint8")).save(path)
    calls, for_episode = [], MetaLearner.bind_episode

    def record_episode(model, problem):
        calls.append((set(model.base_problem.class_names), set(problem.class_names)))
        return for_episode(model, problem)

    monkeypatch.setattr(MetaLearner, "bind_episode", record_episode)
    arguments = "--method", "seman-g", "--method", "gel", "--episodes", 3, "OPTIM.MAX_EPOCH", 1
    arguments += "--backbone", weights_file, "--output", tmp_path / "output"
    table = invoke_cli("episodes", tmp_path / "images", 1, *arguments).stdout
    assert "seman-g (adapted)" in table
    assert "gel (adapted)" in table
    assert [(len(base), base & known) for base, known in calls] == [(11, set())] * 6
    assert_cli_error(invoke_cli("episodes", "digits", 1, *arguments), "11")
