import numpy as np
import pytest
import torch

from tests.devices.simulated_gpu import simulate_gpu
from tests.problems import make_digit_support_set, make_problem_without_images
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.learning.batch_source import BatchConfig, create_batch_source
from utl.methods.base import Method, Stage
from utl.methods.settings import OptimiserSettings
from utl.training.loop import TrainingState, plan_stages, train
from utl.training.loss_terms import format_terms, split_loss_output


def test_stages_train_in_order_with_momentum_and_weight_decay(backbone):
    first = torch.nn.Parameter(torch.ones(()))
    second = torch.nn.Parameter(torch.ones(()))
    stages = [Stage([first], lambda _: 3 * first), Stage([second], lambda _: first * second, 1)]
    settings = OptimiserSettings(lr=0.1, max_epoch=2, warmup_epoch=0, weight_decay=1)
    source = create_batch_source(make_digit_support_set(backbone, 1), BatchConfig())
    epochs = train(
        TrainingState(
            Method(backbone, make_problem_without_images(backbone), None),
            plan_stages(stages, settings),
            source,
        )
    ).epochs
    assert [epoch.learning_rate for epoch in epochs] == pytest.approx([0.1, 0.05, 0.1])
    expected = 0.6 - 0.05 * (0.9 * 4 + 3.6)  # after 1 - 0.1 * (3 + 1) = 0.6
    assert first.item() == pytest.approx(expected)
    assert second.item() == pytest.approx(1 - 0.1 * (expected + 1))


def create_state(backbone, stages, max_epoch=2):
    """Return a state with two steps per epoch."""
    settings = OptimiserSettings(
        lr=0.1, max_epoch=max_epoch, warmup_epoch=0, momentum=0, weight_decay=0
    )
    source = create_batch_source(make_digit_support_set(backbone, 1), BatchConfig(batch_size=3))
    model = Method(backbone, make_problem_without_images(backbone), None)
    return TrainingState(model, plan_stages(stages, settings), source)


def test_batch_counts_epochs_and_steps_across_stages(backbone):
    weight = torch.nn.Parameter(torch.ones(()))
    positions = []

    def compute_loss(batch):
        positions.append((batch.epoch, batch.step))
        return weight * 1

    train(create_state(backbone, [Stage([weight], compute_loss), Stage([weight], compute_loss, 1)]))
    assert positions == [(0, 0), (0, 1), (1, 2), (1, 3), (2, 4), (2, 5)]


def test_named_terms_are_averaged_and_only_the_loss_is_minimized(backbone):
    weight = torch.nn.Parameter(torch.ones(()))

    def compute_loss(batch):
        terms = {"weight": weight, "loss": 2 * weight, "mixed": batch.step or torch.tensor([4])}
        return terms | ({"first": np.float32(7)} if batch.step == 0 else {})

    (epoch,) = train(create_state(backbone, [Stage([weight], compute_loss)], 1)).epochs
    assert weight.item() == pytest.approx(0.6)  # 1, 0.8, 0.6
    assert epoch.terms == pytest.approx({"loss": 1.8, "weight": 0.9, "mixed": 2.5, "first": 7})
    assert format_terms(epoch.terms) == "loss 1.8000 weight 0.9000 mixed 2.5000 first 7.0000"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (torch.ones(3), r"Stage.loss.*\[3\]"),
        ({"total": torch.ones(())}, "'total'.*'loss'"),
        ({"loss": 0.5}, "'loss'.*float"),
        ({"loss": torch.ones(()), "entropy": torch.ones(3)}, r"'entropy'.*\[3\]"),
        ({"loss": torch.ones(()), "entropy": None}, "'entropy'.*NoneType"),
        ({"loss": torch.ones(()), 5: 1}, "5"),
        ({"loss": torch.ones(()), "lr": 1}, "'lr'"),
    ],
)
def test_invalid_loss_output_is_rejected(output, expected):
    with pytest.raises(UTLError, match=expected):
        split_loss_output(output)


def test_progress_shows_the_terms(backbone, monkeypatch, capsys):
    monkeypatch.setattr("utl.common.progress.LOG_INTERVAL_SECONDS", 0)
    weight = torch.nn.Parameter(torch.ones(()))
    stage = Stage([weight], lambda _: {"loss": 2 * weight, "entropy": 0.25})
    train(create_state(backbone, [stage]))
    assert "loss 1.8000 entropy 0.2500" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_terms_synchronize_with_the_gpu_only_at_the_end_of_an_epoch(weights_file, device):
    counts = []

    def compute_loss(batch):
        counts.append(gpu.synchronization_count)
        return {"loss": 2 * weight, "mean": batch.features.mean(), "step": batch.step}

    with simulate_gpu(device) as gpu:
        backbone = Backbone.load(str(weights_file), device)
        weight = torch.nn.Parameter(torch.ones((), device=device))
        train(create_state(backbone, [Stage([weight], compute_loss)]))
    assert counts[0] == counts[1] < counts[2] == counts[3]
