import pytest

from tests.devices.simulated_gpu import simulate_gpu


@pytest.fixture
def gpu(request):
    """Run the test on the simulated GPU. Fail it on a violation, or if no call used the GPU."""
    with simulate_gpu(getattr(request, "param", "cuda")) as mode:
        yield mode
    assert not mode.violations, "\n".join(sorted(mode.violations))
    assert mode.gpu_call_count
