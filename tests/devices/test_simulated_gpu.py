"""The simulated GPU detects what CUDA forbids, and only that."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.devices.simulated_gpu import simulate_gpu
from utl.methods.base import Method


def make_ones(device="cuda"):
    return torch.ones(3, device=device)


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        (lambda: make_ones() + make_ones("cpu"), "mixes devices"),
        (lambda: torch.cat([make_ones().exp(), make_ones().cpu()]), "mixes devices"),
        (lambda: nn.Linear(3, 1)(make_ones()), "mixes devices"),
        (lambda: make_ones().index_select(0, torch.arange(2)), "mixes devices"),
        (lambda: make_ones().__setitem__(torch.arange(3), make_ones("cpu")), "mixes devices"),
        (lambda: make_ones("cpu")[make_ones() > 0], "indexed by a GPU tensor"),
        (lambda: make_ones()[:2].numpy(), "NumPy"),
        (lambda: np.asarray(make_ones()), "NumPy"),
        (lambda: torch.rand(3, device="cuda", generator=torch.Generator()), "CPU generator"),
        (
            lambda: make_ones().requires_grad_().index_select(0, make_ones().long()),
            "nondeterministic",
        ),
    ],
)
def test_operation_that_cuda_forbids_is_a_violation(operation, expected_message):
    with simulate_gpu() as mode:
        operation()
    (violation,) = mode.violations
    assert expected_message in violation
    assert violation.startswith(__file__)


def test_float64_is_a_violation_on_mps():
    with simulate_gpu("mps") as mode:
        make_ones("mps").cpu().double()
        assert not mode.violations
        make_ones("mps").double()
    assert "float64" in str(*mode.violations)


def test_operations_that_cuda_allows_are_not_violations(gpu):
    layer = nn.Linear(3, 1).to("cuda")
    layer(make_ones()[torch.tensor([2, 1, 0])] * torch.tensor(2.0)).backward()
    assert layer.weight.grad.device.type == "cuda"
    assert layer.weight.grad.cpu().device.type == "cpu"
    assert make_ones().copy_(torch.zeros(3)).cpu().numpy().sum() == 0
    assert make_ones("cpu").to(make_ones()).is_cuda


def test_misplaced_parameter_in_a_method_is_detected(run_bench, monkeypatch):
    def create_cpu_parameter(self, *shape):
        return nn.Parameter(0.02 * torch.randn(shape, generator=self.generator))

    monkeypatch.setattr(Method, "random_parameter", create_cpu_parameter)
    with simulate_gpu() as mode:
        run_bench("--method", "coop", "--device", "cuda", "OPTIM.MAX_EPOCH", 1, shots=1)
    assert any("mixes devices" in violation for violation in mode.violations)
