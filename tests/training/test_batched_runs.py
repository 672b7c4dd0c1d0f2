"""Batched runs give the results of unbatched runs."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.conftest import are_state_dicts_equal, get_small_overrides, read_all_results
from tests.devices.simulated_gpu import simulate_gpu
from tests.problems import make_digit_support_set
from utl.encoders.backbone import Backbone
from utl.methods import get_installed_methods
from utl.methods.base import Problem, Stage
from utl.methods.coop import CoOp
from utl.training.batched_runs import train, train_batched_runs
from utl.training.batched_step import BatchedStepRunner
from utl.training.overrides import build_run_configs
from utl.vocabulary.word_filter import WordFilter

NAMES = ["zero", "one", "two", "three", "four", "five"]


def make_state_factory(backbone, method, *keys, shots=11):
    method_class = get_installed_methods().get(method, method)
    keys = ["OPTIM.MAX_EPOCH", 4, *get_small_overrides(method), *keys]
    (config,) = build_run_configs([method_class], list(map(str, keys)))
    return lambda: config.create_training_state(
        Problem(NAMES, make_digit_support_set(backbone, shots), WordFilter())
    )


def train_batched(factories):
    return dict(train_batched_runs(factories, lambda create_state: create_state()))


@pytest.fixture
def tower_calls(backbone, monkeypatch):
    """The number of groups in each call of the tower that is trained through."""
    calls, encode = [], backbone.text_tower.encode

    def count_calls(groups):
        if torch.is_grad_enabled():
            calls.append(len(groups))
        return encode(groups)

    monkeypatch.setattr(backbone.text_tower, "encode", count_calls)
    return calls


def test_a_run_does_not_depend_on_the_others_in_its_batch(backbone, tower_calls):
    factories = [
        make_state_factory(backbone, "coop"),
        make_state_factory(backbone, "utl", "OPTIM.LR", 0.004),
        make_state_factory(backbone, "clip"),
        # Two stages. At its own rate, the second magnifies rounding a thousandfold.
        make_state_factory(backbone, "negprompt", "OPTIM.LR", 0.002),
        make_state_factory(backbone, "coop", "OPTIM.MAX_EPOCH", 2, "OPTIM.MOMENTUM", 0, shots=2),
        make_state_factory(backbone, "utl+", "OPTIM.LR", 0.0004),  # Adam magnifies rounding too
        make_state_factory(backbone, "arpl"),  # it never calls the tower
    ]
    batched, batched_calls = train_batched(factories), len(tower_calls)
    for create_state in factories:
        unbatched = train(create_state())
        assert_close(
            batched[create_state].model.state_dict(),
            unbatched.model.state_dict(),
            rtol=0,
            atol=1e-4,
        )
        logs = (
            [tuple(epoch) for epoch in item.epochs] for item in (batched[create_state], unbatched)
        )
        assert_close(*logs, rtol=1e-4, atol=0)
        assert not batched[create_state].model.training
    assert batched_calls < len(tower_calls) - batched_calls


def test_runs_on_different_towers_share_a_batch(backbone, other_weights_file):
    second_backbone = Backbone.load(str(other_weights_file), "cpu")
    factories = [make_state_factory(item, "coop") for item in (backbone, second_backbone, backbone)]
    for create_state, state in train_batched(factories).items():
        assert_close(state.model.ctx, train(create_state()).model.ctx)


class NoGradTarget(CoOp):
    """It calls the tower without gradients, which must not switch them off for the others."""

    def loss(self, batch):
        with torch.no_grad():
            target = self.text_features().roll(1, dims=0)
        return super().loss(batch) + (self.text_features() * target).sum()


def test_no_grad_call_does_not_disable_gradients_of_other_runs(backbone):
    factories = [
        make_state_factory(backbone, method) for method in ("coop", NoGradTarget, NoGradTarget)
    ]
    for create_state, state in train_batched(factories).items():
        assert_close(state.model.ctx, train(create_state()).model.ctx, rtol=0, atol=1e-4)


class InnerGradient(CoOp):
    """Its loss takes a gradient of its own, which would free the graph of a whole batch."""

    def loss(self, batch):
        (gradient,) = torch.autograd.grad(super().loss(batch), self.ctx)
        return super().loss(batch) + (gradient * self.ctx).sum()


class Alternating(CoOp):
    """Every second step leaves its text features unused, and so must leave the context alone."""

    def stages(self):
        self.count, self.scale = 0, torch.nn.Parameter(torch.ones(()))
        return [Stage([self.ctx, self.scale], self.loss)]

    def loss(self, batch):
        loss, self.count = super().loss(batch), self.count + 1
        return self.scale**2 + (loss if self.count % 2 else 0)


@pytest.mark.parametrize("method", [InnerGradient, Alternating])
def test_a_method_that_cannot_share_is_trained_alone(backbone, method):
    factories = [
        make_state_factory(backbone, "coop"),
        make_state_factory(backbone, method),
        make_state_factory(backbone, method),
    ]
    batched = train_batched(factories)
    for create_state in factories:
        assert torch.equal(batched[create_state].model.ctx, train(create_state()).model.ctx)


class Noisy(CoOp):
    """Written in PyTorch's usual way, with global random numbers and a generator of parameters."""

    def __init__(self, *args):
        super().__init__(*args)
        self.adapter = torch.nn.Linear(32, 32)

    def stages(self):
        return [Stage([self.ctx], self.loss, epochs=0), Stage(self.parameters(), self.loss)]

    def loss(self, batch):
        dropped = batch._replace(features=torch.dropout(self.adapter(batch.features), 0.5, True))
        return super().loss(dropped) * (random.random() + np.random.rand() + torch.rand(()))


def test_a_run_has_a_private_global_rng_state(backbone):
    factories = [
        make_state_factory(backbone, "coop"),
        make_state_factory(backbone, Noisy),
        make_state_factory(backbone, Noisy),
    ]
    before = torch.get_rng_state()
    batched, untrained = train_batched(factories), factories[1]().model
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(3)
    unbatched = train(factories[1]())
    assert len(unbatched.epochs) == 4
    assert not torch.equal(unbatched.model.adapter.weight, untrained.adapter.weight)
    for create_state in factories[1:]:
        assert_close(
            batched[create_state].model.state_dict(),
            unbatched.model.state_dict(),
            rtol=0,
            atol=1e-4,
        )


def make_fit_function(backbone, method):
    keys = ["OPTIM.MAX_EPOCH", 4, *get_small_overrides(method)]
    (config,) = build_run_configs(
        [get_installed_methods().get(method, method)], list(map(str, keys))
    )
    return lambda: config.fit(
        Problem(NAMES, make_digit_support_set(backbone, 2), WordFilter())
    ).state_dict()


@pytest.mark.parametrize("method", ["utl", "utl+", "arpl"])
def test_fit_ignores_the_callers_grad_and_autocast_modes(backbone, method):
    fit = make_fit_function(backbone, method)
    modes = (torch.inference_mode(), torch.no_grad(), torch.autocast("cpu"))
    results = []
    for mode in modes:
        with mode:
            results.append(fit())
    assert all(are_state_dicts_equal(result, fit()) for result in results)


def test_concurrent_fits_agree_and_preserve_the_global_rng_state(backbone):
    fit, before = make_fit_function(backbone, Noisy), (torch.get_rng_state(), random.getstate())
    unbatched = fit()
    with ThreadPoolExecutor(2) as pool:
        fits = [pool.submit(fit) for _ in range(4)]
    assert all(are_state_dicts_equal(item.result(), unbatched) for item in fits)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_a_built_in_method_does_not_replace_the_global_rng_state(backbone, monkeypatch):
    drawn, loss = [], CoOp.loss
    monkeypatch.setattr(CoOp, "loss", lambda *args: drawn.append(random.random()) or loss(*args))
    random.seed(5)
    make_fit_function(backbone, "coop")()
    expected = random.Random(5)
    assert drawn == [expected.random() for _ in range(4)]


def test_a_diverging_run_does_not_affect_the_batch(backbone):
    factories = [
        make_state_factory(backbone, "coop", "OPTIM.LR", rate) for rate in (0.002, 1e30, 0.02)
    ]
    outcomes = train_batched(factories)
    assert "diverged" in str(outcomes[factories[1]])
    for create_state in factories[::2]:
        assert torch.equal(outcomes[create_state].model.ctx, train(create_state()).model.ctx)


def test_an_interrupted_batch_keeps_its_finished_runs(run_bench, tmp_path, monkeypatch):
    cli_args, loss = ["--method", "coop", "--sweep", "OPTIM.LR=0.1,0.2"], CoOp.loss

    def interrupt_loss(self, batch):
        if read_all_results(tmp_path / "output"):
            raise KeyboardInterrupt
        return loss(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(CoOp, "loss", interrupt_loss)
        assert run_bench(*cli_args).exit_code != 0
    assert [r["settings"]["OPTIM.LR"] for r in read_all_results(tmp_path / "output")] == [0.1]
    assert run_bench(*cli_args).stderr.count("already done") == 1


@pytest.mark.parametrize("method", ["utl", "coop", "utl+"])
def test_a_step_never_waits_for_the_gpu(weights_file, method):
    with simulate_gpu() as gpu:
        state = make_state_factory(Backbone.load(str(weights_file), "cuda"), method)()
        runner = BatchedStepRunner()
        runner.run_step([state.next_step])  # builds the token layout
        wait_count = gpu.synchronization_count
        for batch in state.batch_source.iter_batches(0):
            (terms,) = runner.run_step([state.next_step._replace(batch=batch)])
        assert gpu.synchronization_count == wait_count
        assert state.next_step.trainer.run_step(batch) != terms["loss"].item()
        assert gpu.synchronization_count == wait_count + 2
