"""Parity of UTL's native towers with the reference modules of open_clip and timm."""

import copy

import open_clip
import pytest
import reference_utl
import timm
import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize
from torch.testing import assert_close

from tests.conftest import make_random_clip
from tests.encoders import models
from tests.synthetic_datasets import make_noise
from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.word_features import get_word_features
from utl.encoders import linear
from utl.encoders.backbone import Backbone
from utl.encoders.fast import prefix_attention
from utl.encoders.int8_linear import Int8Linear, is_int8_available
from utl.encoders.introspection import convert_module
from utl.encoders.registry import NAMED_ENCODERS
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.encoders.weights import LazyStateDict
from utl.images.image_ref import ImageRef
from utl.vocabulary.wordnet import load_nouns

NAMES = ["cat", "European fire salamander", "pop bottle", "go-kart", "potter's wheel"]
IMAGE = ImageRef("noise", make_noise(0, size=300)[:241])
# The allowed error against float64, as a multiple of the library's float32 error. The largest
# observed factor is 3. The errors range from 1e-7 to 1e-4, so a fixed tolerance would not work.
ROUNDING_FACTOR = 10
REFERENCE_DTYPES = (torch.float32, torch.float64)


def assert_within_rounding_error(actual, reference_float32, reference_float64):
    error = (actual.double() - reference_float64).norm()
    reference_error = (reference_float32.double() - reference_float64).norm()
    min_error = torch.finfo(torch.float32).eps * reference_float64.norm()
    assert error <= ROUNDING_FACTOR * max(reference_error, min_error)


def compute_features_and_gradients(encode, width, dtype):
    """Return the features of learned prompts, and the gradient of each of their three inputs."""
    generator = torch.Generator().manual_seed(0)
    inputs = [0.02 * torch.randn(length, width, generator=generator) for length in (16, 3, 20)]
    inputs = [tensor.to(dtype).requires_grad_() for tensor in inputs]
    features = encode(*inputs)
    output_gradient = torch.randn(features.shape, generator=generator).to(dtype)
    return features.detach(), *torch.autograd.grad(features, inputs, output_gradient)


def run_reference_text_tower(clip, names, dtype):
    def encode_prompts(long_context, short_context, unknown_word):
        long_features = reference_utl.encode_prompts(
            model, long_context, names, [unknown_word], truncate=True
        )
        short_features = reference_utl.encode_prompts(model, short_context, names, truncate=True)
        return torch.cat([long_features, short_features])

    model = clip if dtype == torch.float32 else copy.deepcopy(clip).to(dtype)
    return compute_features_and_gradients(encode_prompts, clip.token_embedding.embedding_dim, dtype)


def run_native_text_tower(backbone, names):
    def encode_prompts(long_context, short_context, unknown_word):
        unknown_suffix = torch.cat([unknown_word, *backbone.embed_names([""], 16)])
        suffixes = [*backbone.embed_names(names, 16), unknown_suffix]
        long_prompts = backbone.prompts(long_context, suffixes)
        short_prompts = backbone.prompts(short_context, backbone.embed_names(names, 3))
        return torch.cat(backbone.text_tower(long_prompts, short_prompts))

    return compute_features_and_gradients(encode_prompts, backbone.width, torch.float32)


def assert_text_parity(clip, backbone, names):
    references = [run_reference_text_tower(clip, names, dtype) for dtype in REFERENCE_DTYPES]
    for tensors in zip(run_native_text_tower(backbone, names), *references, strict=True):
        assert_within_rounding_error(*tensors)


@pytest.mark.usefixtures("matmul_backend")
@pytest.mark.parametrize("names", [NAMES[:1], NAMES * 8], ids=["one segment", "many segments"])
def test_shared_prefix_tower_matches_the_reference_in_features_and_gradients(clip, names):
    assert_text_parity(clip, Backbone.from_model(clip, device="cpu"), names)


@pytest.mark.usefixtures("matmul_backend")
@pytest.mark.parametrize(
    "text_config",
    [{"no_causal_mask": True, "pool_type": "last"}, {"qk_norm": True}],
    ids=["bidirectional", "library module"],
)
def test_padded_towers_match_open_clip_in_features_and_gradients(text_config):
    clip = models.build_clip(models.make_clip_config(text=text_config))
    backbone = Backbone.from_model(clip, device="cpu")
    assert not backbone.text.shares_prefix
    context_ids = torch.tensor(backbone.tokenize("my own words"))
    context = clip.token_embedding(context_ids).requires_grad_()
    names = NAMES * 4  # more than one micro-batch
    (features,) = backbone.text_tower(backbone.prompts(context, backbone.embed_names(names, 3)))
    embedding_matrix = clip.token_embedding.weight.requires_grad_()
    token_ids = open_clip.tokenize([f"my own words {name}." for name in names])
    expected_features = clip.encode_text(token_ids, normalize=True)
    assert_close(features, expected_features)
    output_gradient = torch.randn_like(features)
    (gradient,) = torch.autograd.grad(features, context, output_gradient)
    (matrix_gradient,) = torch.autograd.grad(expected_features, embedding_matrix, output_gradient)
    assert (gradient - matrix_gradient[context_ids]).norm() < 1e-3 * gradient.norm()


@pytest.mark.parametrize("template", ["a photo of a {}.", "a {} in a video game.", "{} texture"])
def test_template_features_match_open_clip(clip, backbone, template):
    tokens = open_clip.tokenize([template.format(name) for name in NAMES])
    assert_close(backbone.encode_names(NAMES, template), clip.encode_text(tokens, normalize=True))


@pytest.mark.usefixtures("matmul_backend")
@pytest.mark.parametrize(
    "vision", [None, {"image_size": 64, "layers": (1, 2, 1, 1), "width": 8}], ids=["vit", "resnet"]
)
def test_image_towers_match_open_clip(vision):
    clip = make_random_clip(vision=vision)
    backbone = Backbone.from_model(clip, device="cpu")
    pixels = torch.randn(3, 3, backbone.resolution, backbone.resolution)
    assert_close(backbone.encode_pixels(pixels), clip.encode_image(pixels, normalize=True))


def assert_image_parity(name, network, transform, monkeypatch):
    pixels = transform(IMAGE.open())[None]
    references = [normalize(network.to(dtype)(pixels.to(dtype))) for dtype in REFERENCE_DTYPES]
    for matmul_backend in linear.MATMUL_BACKENDS:
        monkeypatch.setenv("UTL_MATMUL", matmul_backend)
        features = FeatureExtractor(Backbone.load(name, "cpu")).encode_uncached([IMAGE])
        assert_within_rounding_error(features, *references)


def load_reference_clip(name, architecture):
    """Build the open_clip model on the meta device, to skip its random initialization."""
    with torch.device("meta"):
        clip = open_clip.create_model(architecture, device="meta")
    clip.load_state_dict(load_file(LazyStateDict(name).path), assign=True)
    clip.attn_mask = torch.full((77, 77), -torch.inf).triu(1)
    return clip.eval().requires_grad_(False)


@pytest.mark.parametrize("name", ["ViT-B/16", "ViT-B/32", "RN50"])
def test_pretrained_clip_matches_open_clip(name, monkeypatch):
    clip = load_reference_clip(name, f"{name.replace('/', '-')}-quickgelu")
    model = convert_module(name, clip)
    assert model.fingerprint == NAMED_ENCODERS[name].fingerprint
    assert model.config == NAMED_ENCODERS[name].model_config
    assert Backbone.load(name, "cpu").logit_scale == pytest.approx(100)
    assert_image_parity(name, clip.visual, open_clip.image_transform(224, False), monkeypatch)
    del clip.visual
    references = [run_reference_text_tower(clip, NAMES[:2], dtype) for dtype in REFERENCE_DTYPES]
    for matmul_backend in linear.MATMUL_BACKENDS:
        monkeypatch.setenv("UTL_MATMUL", matmul_backend)
        outputs = run_native_text_tower(Backbone.load(name, "cpu"), NAMES[:2])
        for tensors in zip(outputs, *references, strict=True):
            assert_within_rounding_error(*tensors)


def test_pretrained_dinov2_matches_timm(monkeypatch):
    config_overlay = {"file": str(LazyStateDict("DINOv2-S/14").path)}
    model = timm.create_model(
        "vit_small_patch14_reg4_dinov2",
        pretrained=True,
        pretrained_cfg_overlay=config_overlay,
        img_size=224,
    )
    data_config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 224, 224)}
    model.eval().requires_grad_(False)
    assert_image_parity(
        "DINOv2-S/14", model, timm.data.create_transform(**data_config), monkeypatch
    )


def test_pretrained_siglip_2_matches_open_clip(monkeypatch, cache_directory):
    clip = load_reference_clip("SigLIP2-B/16", "ViT-B-16-SigLIP2")
    transform = open_clip.image_transform(224, False, **models.SQUASHED)
    assert_image_parity("SigLIP2-B/16", clip.visual, transform, monkeypatch)
    backbone = Backbone.load("SigLIP2-B/16", "cpu")
    token_ids = [235250, 2686, 576, 476, 4401, 1]  # "a photo of a cat", EOS
    expected = clip.encode_text(torch.tensor([token_ids + [0] * 58]), normalize=True)
    assert_close(backbone.encode_names(["Cat"], "a photo of a {}."), expected)
    assert backbone.logit_scale == pytest.approx(float(clip.logit_scale.exp()))

    words = load_nouns().negative_words[:4000]
    bundled_features = get_word_features(backbone, words, DEFAULT_TEMPLATE)
    assert not (cache_directory / "words").exists()
    assert bundled_features[-1] @ backbone.encode_names(words[-1:], DEFAULT_TEMPLATE)[0] > 0.999


def test_segmented_attention_of_the_gpu_path_matches_the_reference(clip, backbone, monkeypatch):
    monkeypatch.setattr(prefix_attention, "MAX_UNSEGMENTED_TOKENS", 0)
    build_uncached = prefix_attention.build_token_layout.__wrapped__
    monkeypatch.setattr("utl.encoders.fast.text_tower.build_token_layout", build_uncached)
    assert_text_parity(clip, backbone, NAMES)


def test_nan_in_one_prompt_group_does_not_propagate_to_another(backbone):
    suffixes = backbone.embed_names(NAMES * 8, 4)
    context = torch.zeros(4, backbone.width)
    nan_prompts = backbone.prompts(context + torch.nan, suffixes)
    prompts = backbone.prompts(context, suffixes)
    assert_close(backbone.text_tower(nan_prompts, prompts)[1], backbone.text_tower(prompts)[0])


def test_checkpointed_micro_batches_match_the_reference(clip, backbone, monkeypatch):
    monkeypatch.setattr("utl.encoders.runtime.CPU_MICRO_BATCH_TOKENS", 40)
    monkeypatch.setattr("utl.encoders.fast.text_tower.RETAINED_MICRO_BATCHES", 3)
    assert_text_parity(clip, backbone, NAMES * 6)


def test_vit_patch_attends_only_to_itself_in_the_last_block(clip, backbone):
    visual = clip.visual
    pixels = torch.randn(2, 3, 32, 32)
    block = visual.transformer.resblocks[-1]
    block_inputs = []
    with block.register_forward_pre_hook(lambda _, args: block_inputs.append(args[0])):
        global_features = clip.encode_image(pixels, normalize=True)
    x = block_inputs[0][:, 1:]
    values = block.ln_1(x) @ block.attn.in_proj_weight[256:].T + block.attn.in_proj_bias[256:]
    x = x + block.attn.out_proj(values)
    patch_features = normalize(visual.ln_post(x + block.mlp(block.ln_2(x))) @ visual.proj, dim=-1)
    expected = torch.cat([global_features[:, None], patch_features], dim=1)
    assert_close(backbone.encode_pixels(pixels, patches=True), expected)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_reduced_precision_is_close_and_independent_of_the_batch(clip, backbone, precision):
    if precision == "int8" and not is_int8_available(torch.device("cpu")):
        pytest.skip("int8 needs an x86 CPU")
    reduced_backbone = Backbone.from_model(clip, "tiny", "cpu", precision)
    pixels = torch.randn(4, 3, 32, 32)
    features = reduced_backbone.encode_pixels(pixels)
    float32_features = backbone.encode_pixels(pixels)
    assert not torch.equal(features, float32_features)
    assert (features * float32_features).sum(dim=1).min() > 0.999
    assert_close(reduced_backbone.encode_pixels(pixels[:1]), features[:1], atol=2e-3, rtol=0)


@pytest.mark.skipif(not is_int8_available(torch.device("cpu")), reason="int8 needs an x86 CPU")
def test_int8_matmul_error_is_bounded_by_the_quantization_error():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(24, 64, generator=generator)
    bias = torch.randn(24, generator=generator)
    weight[0] = 1  # with the all-ones input, this gives the largest possible accumulator value
    x = torch.randn(6, 64, generator=generator)
    x = torch.cat([x, 1e3 * x, x.abs() + 5, -x.abs(), torch.ones(1, 64), torch.zeros(1, 64)])
    input_range = x.amax(1, keepdim=True).clamp_min(0) - x.amin(1, keepdim=True).clamp_max(0)
    input_error = input_range / 254 / 2
    weight_error = weight.abs().amax(1) / 63 / 2
    bound = input_error * weight.abs().sum(1) + weight_error * x.abs().sum(1, keepdim=True)
    error = Int8Linear(weight, bias)(x) - (x @ weight.T + bias)
    assert (error.abs() <= bound / 2 + 1e-6).all()


def test_siglip_patch_feature_is_the_attention_pool_of_that_patch_alone(siglip):
    pixels = torch.randn(2, 3, 32, 32)
    trunk = siglip.visual.trunk
    tokens = trunk.forward_features(pixels)
    patch_features = trunk.attn_pool(tokens.flatten(0, 1)[:, None]).unflatten(0, (2, -1))
    expected = torch.cat([trunk.attn_pool(tokens)[:, None], patch_features], dim=1)
    backbone = Backbone.load("hf-hub:tiny/siglip", "cpu")
    assert_close(backbone.encode_pixels(pixels, patches=True), normalize(expected, dim=-1))
