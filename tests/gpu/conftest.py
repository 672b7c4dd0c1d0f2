"""`pytest -m gpu` compares a real CUDA device with the CPU, on tiny random models."""

import pytest
import torch

from tests.encoders.conftest import dino, hub, siglip  # noqa: F401


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
