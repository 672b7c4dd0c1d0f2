"""The encoders neither change the calling program's global state nor depend on it."""

import logging
import os
import platform
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.encoders import models
from utl.encoders.backbone import Backbone
from utl.encoders.devices import CPU, disable_reduced_precision
from utl.encoders.fast.prefix_attention import build_token_layout

PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CLIP_CONFIGS = {
    "vit": models.make_clip_config(),
    "resnet": models.make_clip_config(models.RESNET),
    "library": models.make_clip_config({"qk_norm": True}, {"qk_norm": True}),
}


@contextmanager
def override_setting(setter, value, default):
    setter(value)
    try:
        yield
    finally:
        setter(default)


GLOBAL_MODES = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "medium matmul precision": partial(
        override_setting, torch.set_float32_matmul_precision, "medium", "highest"
    ),
    "float64": partial(override_setting, torch.set_default_dtype, torch.float64, torch.float32),
}


@pytest.fixture(params=[*CLIP_CONFIGS, "siglip"])
def backbone_name(request, hub):
    if request.param == "siglip":
        request.getfixturevalue("siglip")
    else:
        directory = models.create_snapshot(hub, f"tiny/{request.param}")
        models.save_clip(directory, CLIP_CONFIGS[request.param])
    return f"hf-hub:tiny/{request.param}"


def compute_features(backbone):
    return backbone.encode_pixels(PIXELS), backbone.encode_names(["cat"], "a {}.")


def compute_context_gradient(backbone, image_features):
    """Use a prompt of the same shape as `compute_features`, so that its cached layout is reused."""
    context = backbone.embed(backbone.tokenize("a")).requires_grad_()
    prompts = backbone.prompts(context, backbone.embed_names(["cat"], 1))
    (text_features,) = backbone.text_tower(prompts)
    return torch.autograd.grad((image_features @ text_features.T).sum(), context)


@pytest.mark.parametrize("mode", GLOBAL_MODES)
def test_global_mode_at_first_use_changes_neither_features_nor_gradients(backbone_name, mode):
    build_token_layout.cache_clear()
    with GLOBAL_MODES[mode]():
        backbone = Backbone.load(backbone_name, "cpu")
        actual = compute_features(backbone)
    actual += compute_context_gradient(backbone, actual[0])
    reference = Backbone.load(backbone_name, "cpu")
    expected = compute_features(reference)
    expected += compute_context_gradient(reference, expected[0])
    assert backbone.fingerprint == reference.fingerprint
    assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.usefixtures("dino")
def test_loading_in_threads_affects_neither_the_global_rng_nor_logging(backbone_name, caplog):
    def load_and_encode(name):
        backbone = Backbone.load(name, "cpu")
        return compute_features(backbone) if backbone.has_text else backbone.encode_pixels(PIXELS)

    names = [backbone_name, "timm:tiny/dino", backbone_name]
    expected = [load_and_encode(name) for name in names]
    warning_filters = list(warnings.filters)
    open_clip_logger = logging.getLogger("open_clip.factory")
    caplog.set_level(logging.WARNING, "open_clip")  # the benchmarks raise it for their process
    samples = []
    torch.manual_seed(7)
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(load_and_encode, name) for name in names]
        while not all(future.done() for future in futures):
            samples.append(torch.rand(1))
            open_clip_logger.warning("from the main thread")
            time.sleep(0.002)
    samples.append(torch.rand(1))
    torch.manual_seed(7)
    assert samples == [torch.rand(1) for _ in samples]
    messages = [record.message for record in caplog.records if not record.name.startswith("utl.")]
    assert messages == ["from the main thread"] * (len(samples) - 1)
    assert warnings.filters == warning_filters
    assert open_clip_logger.filters == []
    assert_close([future.result() for future in futures], expected)


def test_overlapping_contexts_stay_exact_and_the_last_restores_the_matmul_precision():
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    exact_product = x @ x
    first_context = disable_reduced_precision(CPU)
    second_context = disable_reduced_precision(CPU)
    with GLOBAL_MODES["medium matmul precision"](), ThreadPoolExecutor(1) as executor:
        reduced_product = x @ x
        first_context.__enter__()
        executor.submit(second_context.__enter__).result()
        first_context.__exit__(None, None, None)
        assert torch.equal(x @ x, exact_product)
        executor.submit(second_context.__exit__, None, None, None).result()
        assert torch.equal(x @ x, reduced_product)
        assert torch.get_float32_matmul_precision() == "medium"


def test_text_encoding_is_thread_safe(backbone_name):
    backbone = Backbone.load(backbone_name, "cpu")
    encode_names = partial(backbone.encode_names, template="{}")
    name_lists = [[letter] for letter in "abcdefgh" * 4]
    expected = [encode_names(names) for names in name_lists]
    with override_setting(sys.setswitchinterval, 1e-6, 0.005), ThreadPoolExecutor(4) as executor:
        assert_close(list(executor.map(encode_names, name_lists)), expected)


def test_resnet_runs_after_the_program_has_set_the_cudnn_precision():
    clip = models.build_clip(CLIP_CONFIGS["resnet"])
    expected = clip.encode_image(PIXELS, normalize=True)
    conv = torch.backends.cudnn.conv
    with override_setting(partial(setattr, conv, "fp32_precision"), "ieee", conv.fp32_precision):
        assert_close(Backbone.from_model(clip, device="cpu").encode_pixels(PIXELS), expected)


PROGRAM = """
import ctypes, sys
from unittest import mock
import torch
from PIL import Image
from utl.cli.main import main
from utl.encoders.backbone import Backbone

backbone = Backbone.load(sys.argv[1], "cpu")
backbone.tokenize("cat")
main.command("probe")(lambda: print("\\u5199\\u771f.png", Image.MAX_IMAGE_PIXELS))
with mock.patch.object(ctypes, "CDLL") as libc:
    backbone.encode_pixels(torch.zeros(1, 3, 32, 32)), backbone.encode_names(["cat"], "{}")
    print(libc().mallopt.called)
    main(["probe"], standalone_mode=False)
    print(libc().mallopt.called)
"""


def test_only_the_cli_configures_the_process_and_it_writes_utf_8(weights_file):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    stdout = subprocess.check_output([sys.executable, "-c", PROGRAM, weights_file], env=environment)
    is_glibc = str(platform.libc_ver()[0] == "glibc")
    assert stdout.decode("utf-8").split() == ["False", "写真.png", "250000000", is_glibc]
