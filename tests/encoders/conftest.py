import pytest

from tests.encoders import models
from utl.encoders import linear


@pytest.fixture(params=linear.MATMUL_BACKENDS)
def matmul_backend(request, monkeypatch):
    """Run the test once per matmul backend."""
    if request.param == "onednn" and not linear.is_onednn_available():
        pytest.skip("this PyTorch has no oneDNN linear operator")
    monkeypatch.setenv("UTL_MATMUL", request.param)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The directory of an empty Hugging Face cache, with the hub client in offline mode."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def siglip(hub):
    """The open_clip module of hf-hub:tiny/siglip."""
    directory = models.create_snapshot(hub, "tiny/siglip")
    models.save_tokenizer(directory)
    return models.save_clip(directory, models.SIGLIP, models.SQUASHED)


@pytest.fixture
def dino(hub):
    """The timm module of timm:tiny/dino."""
    model_args = models.TRUNK | {"patch_size": 8, "init_values": 0.5}
    directory = models.create_snapshot(hub, "tiny/dino")
    return models.save_timm(directory, "vit_small_patch14_reg4_dinov2", model_args)
