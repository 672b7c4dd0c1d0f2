"""Device and precision selection."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.devices.simulated_gpu import simulate_gpu
from tests.synthetic_datasets import make_noise
from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.encoders import int8_linear, linear, runtime
from utl.encoders.backbone import Backbone
from utl.encoders.devices import select_device
from utl.encoders.registry import NAMED_ENCODERS
from utl.images.image_ref import ImageRef


@pytest.fixture
def gpu_properties(monkeypatch):
    """The properties of a single mock GPU. A test may change `total_memory`."""
    gpu_properties = SimpleNamespace(total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu_properties)
    return gpu_properties


def test_device_is_selected_automatically_or_by_name(gpu_properties):
    with simulate_gpu():
        assert [str(select_device(name)) for name in ("auto", "cpu")] == ["cuda:0", "cpu"]


def test_missing_or_unusable_gpu_raises_with_an_install_hint(monkeypatch):
    with pytest.raises(UTLError, match=r"'cuda:99'.*'cpu'"):
        select_device("cuda:99")
    cuda_error = RuntimeError("CUDA error: no kernel image\nAdvice")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=cuda_error))
    with pytest.raises(UTLError, match=r"no kernel image\).*pytorch\.org"):
        select_device("cuda")


def test_micro_batch_size_grows_with_gpu_memory(gpu_properties):
    gpu_runtime = runtime.Runtime(torch.device("cuda"))
    assert (gpu_runtime.micro_batch_images, gpu_runtime.micro_batch_tokens) == (256, 20480)
    gpu_properties.total_memory = 2 * 2**30
    gpu_runtime = runtime.Runtime(torch.device("cuda"))
    assert (gpu_runtime.micro_batch_images, gpu_runtime.micro_batch_tokens) == (32, 1152)


def test_micro_batch_size_shrinks_with_model_size(gpu_properties, backbone):
    """The tiny CLIP has 16 patches and 2 text layers, of width 128."""
    gpu_properties.total_memory = 4 * 2**30
    model = backbone.image_encoders[0].model
    # 49 x 49 patches of width 128 are twice ViT-B/16's 196 of width 768.
    preprocessing = replace(model.config.preprocessing, size=8 * 49)
    large_model = replace(model, config=replace(model.config, preprocessing=preprocessing))
    with simulate_gpu():
        large_backbone = Backbone([large_model], "cuda")
        assert large_backbone.image_encoders[0].micro_batch_size == 31
        assert large_backbone.text_tower.runtime.micro_batch_tokens == 4 * 256 * 24


def test_micro_batches_are_halved_until_they_fit_in_memory(clip, backbone):
    images = [ImageRef(str(seed), make_noise(seed)) for seed in range(11)]
    limited_backbone = Backbone.from_model(clip, device="cpu")
    tower = limited_backbone.image_encoders[0].tower
    max_batch_size = 3
    batch_sizes = []

    def forward_with_memory_limit(pixels, patches):
        batch_sizes.append(len(pixels))
        if len(pixels) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return tower(pixels, patches)

    limited_backbone.image_encoders[0].tower = forward_with_memory_limit
    expected = FeatureExtractor(backbone).encode_uncached(images)
    assert_close(FeatureExtractor(limited_backbone).encode_uncached(images), expected)
    assert batch_sizes == [8, 4, 2, 2, 2, 2, 2, 1]
    max_batch_size = 0
    with pytest.raises(UTLError, match=r"memory.*'cpu'"):
        FeatureExtractor(limited_backbone).encode_uncached(images)


def test_normalization_of_every_byte_value_is_bit_exact(backbone):
    (encoder,) = backbone.image_encoders
    pixels = (np.arange(32 * 32 * 3) // 3 % 256).astype(np.uint8).reshape(1, 32, 32, 3)
    mean, std = np.float32([encoder.preprocessing.mean, encoder.preprocessing.std])
    expected = ((pixels.astype(np.float32) / 255 - mean) / std).transpose(0, 3, 1, 2)
    assert np.array_equal(encoder.normalize_pixels(torch.from_numpy(pixels)), expected)


def test_gpu_that_pytorch_does_not_detect_is_logged(weights_file, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("utl.encoders.devices.logger.warning", warning := mock.Mock())
    cases = [(None, "auto", 0), ("nvidia-smi", "cpu", 0), ("nvidia-smi", "auto", 1)]
    for nvidia_smi_path, device, expected_count in cases:
        monkeypatch.setattr("shutil.which", mock.Mock(return_value=nvidia_smi_path))
        Backbone.load(str(weights_file), device)
        assert warning.call_count == expected_count
    assert "pytorch.org" in warning.call_args.args[-1]


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_image_forward_enables_tf32_only_on_request_and_disables_cudnn_attention(clip, precision):
    def get_flags():
        is_tf32_enabled = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return is_tf32_enabled, torch.backends.cuda.cudnn_sdp_enabled()

    def record_flags(pixels, patches):
        recorded_flags.append(get_flags())
        return pixels.flatten(1)

    original_flags = get_flags()
    recorded_flags = []
    with simulate_gpu():
        torch.cuda.get_device_capability.return_value = (8, 0)
        backbone = Backbone.from_model(clip, device="cuda", precision=precision)
        backbone.image_encoders[0].tower = record_flags
        backbone.encode_pixels(torch.zeros(1, 3, 32, 32))
    assert recorded_flags == [(precision == "tf32", False)]
    assert get_flags() == original_flags
    assert backbone.text_precision == "float32"
    with pytest.raises(UTLError, match=r"tf32.*cpu"):
        Backbone.from_model(clip, device="cpu", precision="tf32")


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_auto_precision_is_bfloat16_only_for_allowed_encoders(backbone, has_bfloat16, monkeypatch):
    monkeypatch.setattr("utl.encoders.backbone.has_bfloat16", lambda _: has_bfloat16)
    model = backbone.image_encoders[0].model
    named_model = replace(model, fingerprint=NAMED_ENCODERS["DINOv2-B/14"].fingerprint)
    expected = "bfloat16" if has_bfloat16 else "float32"
    assert Backbone([named_model], "cpu", "auto").precision == expected
    assert Backbone([named_model, model], "cpu", "auto").precision == "float32"


@pytest.mark.parametrize("error", [AttributeError, RuntimeError])
def test_removed_or_changed_private_operators_are_not_used(clip, monkeypatch, request, error):
    for cached_function in (linear.is_onednn_available, int8_linear.get_weight_bits):
        cached_function.cache_clear()
        request.addfinalizer(cached_function.cache_clear)
    monkeypatch.setenv("UTL_MATMUL", "onednn")
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    for namespace, name in (("mkldnn", "_linear_pointwise"), ("onednn", "qlinear_pointwise")):
        failing_operator = mock.Mock(side_effect=error)
        monkeypatch.setattr(getattr(torch.ops, namespace), name, failing_operator, raising=False)
    pixels = torch.randn(1, 3, 32, 32)
    backbone = Backbone.from_model(clip, device="cpu")
    assert_close(backbone.encode_pixels(pixels), clip.encode_image(pixels, normalize=True))
    assert not runtime.has_bfloat16(backbone.device)
    with pytest.raises(UTLError, match=r"int8.*cpu.*float32"):
        Backbone.from_model(clip, device="cpu", precision="int8")
