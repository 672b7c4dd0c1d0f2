"""The methods that work on image features, against the stored outputs of their authors' code."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.methods.reference import (
    assert_matches_reference,
    build_method,
    fill_parameters,
    get_fixed_backbone,
    make_uniform,
    make_unit_vectors,
)
from tests.problems import make_support_set_from_features
from utl.learning.support_set import Batch
from utl.methods import arpl_cs, gel, oslo, seman_g
from utl.methods.meta_learning import BaseProblem, make_query_labels
from utl.vocabulary.word_filter import WordFilter

BATCH = Batch(make_unit_vectors(2, 12, 32), torch.arange(12) % 6)
GAN_NOISE = make_uniform(3, 2, 12, 100)  # for the GAN's step, and then for the classifier's


def build_point_method(name):
    return fill_parameters(build_method(name, list("abcdef"), dim=4))


def get_gan_networks(model):
    """Return the generator and the discriminator."""
    return [part for part in model.children() if isinstance(part, arpl_cs.GANNetwork)]


def project_parameters(network):
    """Return eight fixed projections of the parameters, in units of Adam's first step."""
    values = nn.utils.parameters_to_vector(network.parameters()).double()
    return make_uniform(4, 8, len(values)).double() @ values / 2e-4


@pytest.mark.parametrize("name", ["cpn", "rpl", "arpl"])
def test_point_method_losses_and_scores(name):
    model = build_point_method(name)
    (score,) = model.head()(BATCH.features).scores.values()
    assert_matches_reference(
        name, loss=model.loss(BATCH), scores=score if name == "arpl" else score.exp()
    )


def test_arpl_cs_step_updates_all_three_networks_like_the_reference(monkeypatch):
    model, noise = build_point_method("arpl-cs"), iter(GAN_NOISE)
    before = list(map(project_parameters, get_gan_networks(model)))
    monkeypatch.setattr(torch, "randn", lambda *_, **__: next(noise))
    (stage,) = model.stages()
    loss = stage.loss(BATCH)
    gradients = torch.cat([part.flatten() for part in torch.autograd.grad(loss, stage.parameters)])
    assert_matches_reference("arpl-cs", loss=loss, gradients=gradients)
    # The projections are about 100. Rounding may flip the step where a gradient is near 0.
    steps = [
        project_parameters(net) - start
        for net, start in zip(get_gan_networks(model), before, strict=True)
    ]
    assert_matches_reference(
        "arpl-cs", atol=3, generator_step=steps[0], discriminator_step=steps[1]
    )


def test_oslo_scores_and_classes():
    features, labels = make_uniform(5, 18, 8), torch.arange(6) % 3
    decision = oslo.classify_queries(features[:6], labels, features[6:], oslo.OSLOSettings())
    inliers = decision.scores["inlier"].sigmoid()
    assert_matches_reference("oslo", classes=decision.logits.softmax(dim=1), inliers=inliers)


def make_seman_g_inputs():
    blocks = fill_parameters(
        nn.ModuleList(seman_g.BaseAttention(nn.Linear, 16, 300) for _ in range(2))
    )
    base = seman_g.ClassEmbeddings(make_uniform(6, 9, 16), make_uniform(7, 9, 300))
    known = seman_g.ClassEmbeddings(make_uniform(8, 5, 16), make_uniform(9, 5, 300))
    model = SimpleNamespace(calibrator=blocks[0], negator=blocks[1])
    return model, base, known, make_uniform(10, 20, 16), make_query_labels(2, "cpu")


def test_seman_g_logits_and_loss():
    model, base, known, queries, labels = make_seman_g_inputs()
    prototypes = seman_g.SemanG.generate_prototypes(model, known, base)
    assert_matches_reference(
        "seman-g",
        logits=seman_g.compute_open_logits(queries, *prototypes, 10),
        loss=seman_g.compute_task_loss(queries, labels, *prototypes, 10),
    )


def make_gel_inputs():
    shots = make_support_set_from_features(
        get_fixed_backbone(), make_unit_vectors(1, 6, 2, 32), torch.arange(6)
    )
    problem = BaseProblem(list("abcdef"), shots, WordFilter())
    model = gel.GEL.build(problem, gel.GELSettings()).eval()
    fill_parameters(nn.ModuleList([model.attention, model.output, model.cells[0]]), 0.25)
    return model, make_uniform(11, 5, 26, 32), make_uniform(12, 6, 26, 32)


def test_gel_logits_energy_and_loss():
    model, support, queries = make_gel_inputs()
    global_logits, local_logits = model.logits(support, torch.arange(5), queries)
    energies = gel.compute_energy(global_logits, local_logits)
    loss = 0.1 * gel.compute_energy_loss(*energies.chunk(2))
    assert_matches_reference(
        "gel", global_logits=global_logits, local_logits=local_logits, energies=energies, loss=loss
    )
