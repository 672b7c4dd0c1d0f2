"""Stored models identify their encoder by its fingerprint, so fingerprints must never change."""

import pytest
import timm
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from tests.encoders import models
from utl.encoders.backbone import Backbone
from utl.encoders.registry import NAMED_ENCODERS

OPEN_CLIP_CONFIGS = {
    "quick": models.make_clip_config(quick_gelu=True),
    "gelu": models.make_clip_config(),
    "resnet": models.make_clip_config(models.RESNET),
    "normed-keys": models.make_clip_config({"qk_norm": True}, {"qk_norm": True}),
    "siglip": models.SIGLIP,
}
TIMM_CONFIGS = {
    "dino": ("vit_small_patch14_reg4_dinov2", models.TRUNK | {"patch_size": 8}),
    "mean": ("vit_tiny_patch16_224", models.TRUNK | {"global_pool": "avg"}),
    "convolutions": ("test_resnet", {}),
}
# Computed with release 0.3.0.
EXPECTED_FINGERPRINTS = {
    "quick": "b929d5c03f8d4b0d",
    "gelu": "1557386cce602310",
    "resnet": "ba38af6bd137c193",
    "normed-keys": "a4f830daa1d8215f",
    "siglip": "9bb48863f8044aa3",
    "dino": "2665d89d4e9b385b",
    "mean": "6db93a9b95ed6b3c",
    "convolutions": "36b01568d97a4108",
}
# Computed with release 0.4.0, for timm:tiny/dinov3 alone and after hf-hub:tiny/gelu.
DINOV3_FINGERPRINT = "668a1da817bf99d6"
DINOV3_PAIR_FINGERPRINT = "557833c3ccba1908"


def save_deterministic_model(hub, variant):
    """Save a model whose weights are identical on every machine, and return its backbone name."""
    directory = models.create_snapshot(hub, f"tiny/{variant}")
    if variant in OPEN_CLIP_CONFIGS:
        prefix = "hf-hub"
        preprocessing = models.SQUASHED if variant == "siglip" else None
        models.save_clip(directory, OPEN_CLIP_CONFIGS[variant], preprocessing)
    else:
        prefix = "timm"
        models.save_timm(directory, *TIMM_CONFIGS[variant])
    models.write_integer_weights(directory)
    return f"{prefix}:tiny/{variant}"


@pytest.mark.parametrize("variant", EXPECTED_FINGERPRINTS)
def test_fingerprint_equals_the_released_value(hub, variant):
    backbone = Backbone.load(save_deterministic_model(hub, variant), "cpu")
    assert backbone.fingerprint == EXPECTED_FINGERPRINTS[variant]


def test_repository_of_a_named_encoder_has_the_named_encoders_fingerprint(hub):
    config = NAMED_ENCODERS["SigLIP2-B/16"]
    directory = models.create_snapshot(hub, config.repository, config.revision)
    models.save_clip(directory, OPEN_CLIP_CONFIGS["gelu"])
    backbone = Backbone.load(f"hf-hub:{config.repository}", "cpu")
    assert backbone.fingerprint == "ca6c2f90b1ab5718"
    assert backbone.pinned_name == f"hf-hub:{config.repository}@{config.revision}"


def test_stored_fingerprint_of_0_4_0_restores_average_pooling_of_dinov3(hub):
    directory = models.create_snapshot(hub, "tiny/dinov3")
    models.save_timm(directory, models.DINOV3, models.DINOV3_ARGS)
    models.write_integer_weights(directory)
    name = "timm:tiny/dinov3"
    reference = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    pixels = torch.randn(2, 3, 32, 32)
    tokens = reference.requires_grad_(False).forward_features(pixels)

    restored = Backbone.load(name, "cpu", fingerprint=DINOV3_FINGERPRINT)
    assert restored.fingerprint == DINOV3_FINGERPRINT
    patch_tokens = tokens[:, reference.num_prefix_tokens :]
    assert_close(restored.encode_pixels(pixels), normalize(patch_tokens.mean(dim=1)))

    current_fingerprint = Backbone.load(name, "cpu").fingerprint
    assert current_fingerprint != DINOV3_FINGERPRINT
    for stored_fingerprint in (current_fingerprint, "unrelated"):
        backbone = Backbone.load(name, "cpu", fingerprint=stored_fingerprint)
        assert backbone.fingerprint == current_fingerprint
        assert_close(backbone.encode_pixels(pixels), normalize(tokens[:, 0]))

    pair_name = f"{save_deterministic_model(hub, 'gelu')}+{name}"
    pair = Backbone.load(pair_name, "cpu", fingerprint=DINOV3_PAIR_FINGERPRINT)
    assert pair.fingerprint == DINOV3_PAIR_FINGERPRINT
