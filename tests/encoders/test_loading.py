"""Encoders loaded by name, from a file or from a module return their library's features."""

import json
import logging
import os
import pickle
import re
import shutil
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import open_clip
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn.functional import normalize
from torch.testing import assert_close

from tests.conftest import OPENAI_METADATA, make_random_clip
from tests.encoders import models
from tests.synthetic_datasets import make_noise
from utl.cache.feature_extractor import FeatureExtractor
from utl.common.errors import UTLError
from utl.encoders.backbone import Backbone
from utl.encoders.config import CLEANING_MODES
from utl.encoders.fast.image_tower import VisionTransformer
from utl.encoders.registry import (
    OPENAI_ENCODERS,
    get_capabilities,
    make_backbone_name_absolute,
    normalize_backbone_name,
    parse_backbone_name,
)
from utl.encoders.tokenizer import clean_text
from utl.encoders.weights import get_weights_path, read_weights
from utl.images.image_ref import ImageRef

CLASS_NAMES = ["cat", "go-kart", "pop bottle"]
IMAGES = [
    ImageRef("wide", make_noise(0, size=90)[:53]),
    ImageRef("tall", make_noise(1, size=70)[:, :41]),
]
# Each open_clip config, and whether UTL's native towers implement it.
CLIP_VARIANTS = {
    "plain GELU": (models.make_clip_config(), True),
    "narrow heads": (
        models.make_clip_config({"head_width": 16}, {"heads": 8}, quick_gelu=True),
        True,
    ),
    "layer scale": (models.make_clip_config({"ls_init_value": 0.5}, {"ls_init_value": 0.5}), True),
    "mean pooling": (models.make_clip_config({"pool_type": "avg"}, {"pool_type": "last"}), False),
    "QK norm": (models.make_clip_config({"qk_norm": True}, {"qk_norm": True}), False),
}
COCA_POOLER = {"output_tokens": True, "attn_pooler_queries": 4, "attn_pooler_heads": 2}
COCA_TIMM_TRUNK = {
    "timm_model_name": "vit_tiny_patch16_224",
    "timm_model_kwargs": models.TRUNK,
    "timm_pool": "token",
}
COCA_VISION_CONFIGS = {
    "pooler in visual": COCA_POOLER | {"attentional_pool": True},
    "parallel poolers": COCA_POOLER | COCA_TIMM_TRUNK | {"attentional_pool": "parallel"},
    "cascaded poolers": COCA_POOLER | COCA_TIMM_TRUNK | {"attentional_pool": "cascade"},
}
# Arguments of timm's VisionTransformer that UTL's native tower does and does not implement.
NATIVE_VIT_OPTIONS = [
    {"pre_norm": True, "act_layer": "quick_gelu"},
    {"global_pool": "map", "class_token": False},
    {"global_pool": "map", "pool_include_prefix": True},
    {"reg_tokens": 4},  # 9 positions with the class token, which is also a square number
    {"dynamic_img_size": True},
    {"patch_size": 7},
]
LIBRARY_VIT_OPTIONS = [
    {"global_pool": "avg", "fc_norm": False},
    {"global_pool": "map"},
    {"fc_norm": True},
    {"final_norm": False},
    {"pos_embed": "none"},
    {"qkv_bias": False},
    {"proj_bias": False},
    {"qk_norm": True},
    {"scale_mlp_norm": True},
    {"embed_norm_layer": "layernorm"},
    {"norm_layer": "rmsnorm"},
    {"act_layer": "relu"},
    {"dynamic_img_size": True, "dynamic_img_pad": True, "patch_size": 7},
]


def compute_reference_features(encode, transform):
    return normalize(encode(torch.stack([transform(image.open()) for image in IMAGES])))


def create_timm_transform(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def assert_matches_open_clip(backbone, clip):
    transform = open_clip.image_transform(32, is_train=False)
    expected = compute_reference_features(clip.encode_image, transform)
    assert_close(FeatureExtractor(backbone).encode_uncached(IMAGES), expected)
    token_ids = open_clip.tokenize([f"a {class_name}." for class_name in CLASS_NAMES])
    expected = clip.encode_text(token_ids, normalize=True)
    assert_close(backbone.encode_names(CLASS_NAMES, "a {}."), expected)


class ScriptedModule:
    """Pickles as a TorchScript module does: tensors and submodules are direct attributes."""

    def __init__(self, module):
        self.training = False
        self._is_full_backward_hook = None
        for name, tensor in module.state_dict().items():
            if "." not in name:
                setattr(self, name, tensor)
        for name, submodule in module.named_children():
            setattr(self, name, ScriptedModule(submodule))


def save_torchscript_archive(module, path):
    """Write the members of a TorchScript archive that hold the tensors. PyTorch no longer can."""
    torch.save(ScriptedModule(module), path)
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(f"{root}/constants.pkl", pickle.dumps(()))


@pytest.mark.parametrize("variant", CLIP_VARIANTS)
def test_clip_variants_match_open_clip_by_name_file_and_module(hub, variant):
    config, is_native = CLIP_VARIANTS[variant]
    directory = models.create_snapshot(hub, "tiny/clip")
    clip = models.save_clip(directory, config)
    from_hub = Backbone.load("hf-hub:tiny/clip", "cpu")
    assert_matches_open_clip(from_hub, clip)
    assert isinstance(from_hub.image_encoders[0].tower, VisionTransformer) == is_native
    assert from_hub.text.shares_prefix == is_native
    from_file = Backbone.load(str(directory / "open_clip_model.safetensors"), "cpu")
    from_module = Backbone.from_model(clip, device="cpu")
    assert from_hub.fingerprint == from_file.fingerprint == from_module.fingerprint
    assert_matches_open_clip(from_module, clip)


def build_coca_config(vision_config):
    text_config = {"width": 32, "output_tokens": True}
    decoder_config = {"width": 32, "heads": 1, "layers": 1, "vocab_size": 8}
    return models.make_clip_config(
        vision_config, text_config, multimodal_cfg=decoder_config, custom_text=True
    )


@pytest.mark.parametrize("variant", COCA_VISION_CONFIGS)
def test_coca_matches_open_clip_wherever_it_pools(hub, variant):
    config = build_coca_config(COCA_VISION_CONFIGS[variant])
    coca = models.save_clip(models.create_snapshot(hub, "tiny/coca"), config)
    assert_matches_open_clip(Backbone.load("hf-hub:tiny/coca", "cpu"), coca)


def test_same_weights_in_another_architecture_have_another_fingerprint():
    vision_configs = [
        {},
        {"head_width": 32},
        {"pool_type": "avg"},
        {"pool_type": "avg", "head_width": 32},
    ]
    configs = [
        models.make_clip_config(vision_config, quick_gelu=quick_gelu)
        for vision_config in vision_configs
        for quick_gelu in (True, False)
    ]
    backbones = (Backbone.from_model(models.build_clip(config), device="cpu") for config in configs)
    assert len({backbone.fingerprint for backbone in backbones}) == len(configs)


@pytest.mark.usefixtures("matmul_backend")
def test_siglip_matches_open_clip_with_its_preprocessing_and_tokenizer(siglip):
    backbone = Backbone.load("HF-Hub:tiny/siglip", "cpu")
    assert isinstance(backbone.image_encoders[0].tower, VisionTransformer)
    transform = open_clip.image_transform(32, is_train=False, **models.SQUASHED)
    image_features = FeatureExtractor(backbone).encode_uncached(IMAGES)
    assert_close(image_features, compute_reference_features(siglip.encode_image, transform))

    token_ids = [models.LETTERS.index(token) for token in ("a", "▁c", "a", "t", "<eos>")]
    text_features = siglip.encode_text(torch.tensor([token_ids + [0] * 59]), normalize=True)
    assert_close(backbone.encode_names(["Cat"], "a {}."), text_features)
    prompts = backbone.prompts(backbone.embed(token_ids[:1]), backbone.embed_names(["cat"], 1))
    assert_close(backbone.text_tower(prompts)[0], text_features)

    logits = backbone.logits(image_features, text_features) + backbone.text.logit_bias
    expected = siglip.logit_scale.exp() * image_features @ text_features.T + siglip.logit_bias
    assert_close(logits, expected)
    assert backbone.find_nearest_tokens(backbone.embed([5, 30]), 1) == [["b"], ["c"]]
    with pytest.raises(UTLError, match=r"x{60}.*\b64\b.*N_CTX"):
        backbone.embed_names(["x" * 60], 4)


@pytest.mark.parametrize(
    ("architecture", "model_args", "preprocessing", "is_native"),
    [
        ("vit_small_patch14_reg4_dinov2", models.TRUNK | {"init_values": 0.5}, {}, True),
        ("vit_tiny_patch16_224", models.TRUNK, {"crop_pct": 0.875}, True),
        *[("vit_tiny_patch16_224", models.TRUNK | args, {}, True) for args in NATIVE_VIT_OPTIONS],
        *[("vit_tiny_patch16_224", models.TRUNK | args, {}, False) for args in LIBRARY_VIT_OPTIONS],
        (
            "vit_base_patch16_rpn_224",
            models.TRUNK | {"global_pool": "token", "class_token": True, "qkv_bias": True},
            {},
            False,
        ),
        ("test_resnet", {}, {"crop_mode": "squash", "interpolation": "bilinear"}, False),
    ],
)
def test_timm_models_match_timm(hub, architecture, model_args, preprocessing, is_native):
    directory = models.create_snapshot(hub, "tiny/model")
    model = models.save_timm(directory, architecture, model_args, **preprocessing)
    backbone = Backbone.load("timm:tiny/model", "cpu")
    expected = compute_reference_features(model, create_timm_transform(model))
    assert_close(FeatureExtractor(backbone).encode_uncached(IMAGES), expected)
    assert isinstance(backbone.image_encoders[0].tower, VisionTransformer) == is_native
    assert backbone.dim == expected.shape[1]
    assert not backbone.has_text
    with pytest.raises(UTLError, match="timm:tiny/model"):
        backbone.encode_names(CLASS_NAMES, "{}")
    if not is_native:
        with pytest.raises(UTLError, match=r"patches.*timm:tiny/model"):
            FeatureExtractor(backbone, patches=True)


@pytest.mark.parametrize(
    ("model_args", "class_count", "expected_pooling"),
    [({}, 0, "token"), ({"global_pool": "avg"}, 0, "avg"), ({}, 5, "avg")],
    ids=["pretrained", "declared pooling", "fine-tuned"],
)
def test_dinov3_uses_the_class_token_unless_it_was_trained_with_another_pooling(
    hub, model_args, class_count, expected_pooling
):
    directory = models.create_snapshot(hub, "tiny/dinov3")
    model = models.save_timm(directory, models.DINOV3, models.DINOV3_ARGS | model_args, class_count)
    pixels = torch.randn(2, 3, 32, 32)
    tokens = model.forward_features(pixels)
    pooled = {"token": tokens[:, 0], "avg": tokens[:, model.num_prefix_tokens :].mean(dim=1)}
    features = Backbone.load("timm:tiny/dinov3", "cpu").encode_pixels(pixels)
    assert_close(features, normalize(pooled[expected_pooling]))


def test_dinov3_by_its_timm_name_uses_the_class_token(hub, monkeypatch):
    directory = models.create_snapshot(hub, f"timm/{models.DINOV3}.lvd1689m")
    model = models.save_timm(directory, models.DINOV3, models.DINOV3_ARGS)
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **models.DINOV3_ARGS))
    pixels = torch.randn(2, 3, 32, 32)
    features = Backbone.load(f"timm:{models.DINOV3}", "cpu").encode_pixels(pixels)
    assert_close(features, normalize(model.forward_features(pixels)[:, 0]))


@pytest.mark.parametrize(
    ("preprocessing", "expected_value"),
    [
        ({"crop_pct": 1.15}, "crop_pct 1.15"),  # as in volo_d4_448
        ({"crop_pct": 1.15, "crop_mode": "squash"}, "crop_pct 1.15"),
        ({"crop_mode": "border"}, "border"),
        ({"input_size": (3, 32, 48)}, "48 x 32"),
    ],
)
def test_preprocessing_that_pads_or_is_not_square_raises(hub, preprocessing, expected_value):
    models.save_timm(models.create_snapshot(hub, "tiny/model"), "test_resnet", {}, **preprocessing)
    with pytest.raises(UTLError, match=f"timm:tiny/model.*{expected_value}"):
        Backbone.load("timm:tiny/model", "cpu")


def test_timm_name_needs_no_tag_and_an_unknown_name_raises(hub):
    directory = models.create_snapshot(hub, "timm/test_resnet.r160_in1k")
    model = models.save_timm(directory, "test_resnet", {})
    backbone = Backbone.load("timm:Test_ResNet", "cpu")
    pixels = torch.randn(1, 3, 160, 160)
    assert_close(backbone.encode_pixels(pixels), normalize(model(pixels)))
    with pytest.raises(UTLError, match=r"'resnet19'.*timm\.list_pretrained"):
        Backbone.load("timm:resnet19")


def test_loaded_backbone_is_unaffected_by_a_change_to_its_file(
    weights_file, other_weights_file, backbone, tmp_path
):
    path = shutil.copy(weights_file, tmp_path / "clip.safetensors")
    loaded_backbone = Backbone.load(str(path), "cpu")
    path.write_bytes(other_weights_file.read_bytes())
    assert Backbone.load(str(path), "cpu").fingerprint != backbone.fingerprint
    pixels = torch.randn(1, 3, 32, 32)
    assert_close(loaded_backbone.encode_pixels(pixels), backbone.encode_pixels(pixels))


def test_bare_weights_file_requires_an_architecture(weights_file, tmp_path, monkeypatch):
    monkeypatch.setattr(open_clip.factory, "_MODEL_CONFIGS", {"ViT-T": models.make_clip_config()})
    clip = models.build_clip(models.make_clip_config())
    path = tmp_path / "tuned.pt"
    torch.save(clip.state_dict(), path)
    with pytest.raises(UTLError, match=r"openai@.*tuned\.pt.*ARCHITECTURE@"):
        Backbone.load(str(path))
    assert_matches_open_clip(Backbone.load(f"vit-t@{path}", "cpu"), clip)
    openai_clip = models.build_clip(models.make_clip_config(quick_gelu=True))
    assert_matches_open_clip(Backbone.load(f"OpenAI@{path}", "cpu"), openai_clip)
    with pytest.raises(UTLError, match=r"'ViT-X'.*open_clip\.list_models"):
        Backbone.load(f"ViT-X@{path}")

    for template in ("{}", f"{{}}+{weights_file}"):  # a model that was stored with the bare path
        fingerprint = Backbone.load(template.format(f"openai@{path}"), "cpu").fingerprint
        reopened = Backbone.load(template.format(path), "cpu", fingerprint=fingerprint)
        assert reopened.fingerprint == fingerprint


@pytest.mark.parametrize("metadata", [None, {"architecture": "vit"}])
def test_safetensors_file_without_openai_metadata_requires_an_architecture(tmp_path, metadata):
    path = tmp_path / "bare.safetensors"
    save_file(models.build_clip(models.make_clip_config()).state_dict(), path, metadata)
    with pytest.raises(UTLError, match=r"openai@.*bare\.safetensors"):
        Backbone.load(str(path))


def test_openai_weights_are_recognized_by_hash_despite_a_config_file(tmp_path, monkeypatch):
    clip = models.save_clip(tmp_path, models.make_clip_config(quick_gelu=True))
    (tmp_path / "open_clip_config.json").write_text("{}")
    fingerprint = Backbone.from_model(clip, device="cpu").fingerprint
    monkeypatch.setitem(OPENAI_ENCODERS, "RN50", SimpleNamespace(fingerprint=fingerprint))
    backbone = Backbone.load(str(tmp_path / "open_clip_model.safetensors"), "cpu")
    assert_matches_open_clip(backbone, clip)


@pytest.mark.parametrize("vision", [{"no_ln_pre": True}, {"width": 80, "head_width": 40}], ids=str)
def test_weights_that_do_not_fit_the_declared_openai_architecture_raise(tmp_path, vision):
    path = tmp_path / "clip.safetensors"
    save_file(
        models.build_clip(models.make_clip_config(vision)).state_dict(), path, OPENAI_METADATA
    )
    with pytest.raises(UTLError, match="ARCHITECTURE@"):
        Backbone.load(str(path))


def test_text_encoder_that_requires_remote_code_raises(hub):
    (models.create_snapshot(hub, "tiny/text") / "config.json").write_text('{"auto_map": {}}')
    directory = models.create_snapshot(hub, "tiny/clip")
    models.save_clip(directory, models.make_clip_config())
    config = models.make_clip_config(text={"hf_model_name": "tiny/text"})
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with (
        mock.patch("utl.encoders.library_loaders.require_extra"),
        pytest.raises(UTLError, match=r"auto_map.*tiny/text"),
    ):
        Backbone.load("hf-hub:tiny/clip")


@pytest.mark.parametrize("vision", [None, models.RESNET], ids=["vit", "resnet"])
def test_every_file_format_loads_the_same_backbone(vision, tmp_path):
    clip = make_random_clip(vision=vision)
    expected = Backbone.from_model(clip, device="cpu").fingerprint
    torch.save(clip.state_dict(), tmp_path / "state.pt")
    save_file(clip.state_dict(), tmp_path / "clip.safetensors", OPENAI_METADATA)
    clip.register_buffer("input_resolution", torch.tensor(32))  # as in OpenAI's archives
    save_torchscript_archive(clip.half(), tmp_path / "archive.pt")
    for name in ("{}/archive.pt", "openai@{}/state.pt", "{}/clip.safetensors"):
        assert Backbone.load(name.format(tmp_path), "cpu").fingerprint == expected


def test_torchscript_reader_restores_offsets_strides_and_dtypes(tmp_path):
    storage = torch.arange(12, dtype=torch.float16)
    module = torch.nn.Sequential(torch.nn.Module())
    module.register_buffer("count", torch.tensor(7))
    module[0].register_buffer("transposed", storage[2:8].view(2, 3).T)
    module[0].register_buffer("tail", storage[8:])
    save_torchscript_archive(module, tmp_path / "archive.pt")
    assert_close(read_weights(tmp_path / "archive.pt"), dict(module.state_dict()), rtol=0, atol=0)


def test_function_that_an_archive_references_is_not_called(tmp_path):
    created_directory = tmp_path / "created"
    with zipfile.ZipFile(tmp_path / "code.pt", "w") as archive:
        archive.writestr("code/constants.pkl", b"")
        archive.writestr("code/data.pkl", f"cos\nmkdir\n(V{created_directory.as_posix()}\ntR.")
    with pytest.raises(UTLError, match=r"code\.pt.*ARCHITECTURE@"):
        Backbone.load(str(tmp_path / "code.pt"))
    assert not created_directory.exists()


@pytest.mark.usefixtures("hub")
def test_file_in_openai_cache_is_used_without_a_download(clip, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    path = tmp_path / ".cache" / "clip" / "ViT-B-16.pt"
    path.parent.mkdir(parents=True)
    torch.save(clip.state_dict(), path)
    assert get_weights_path("vit-b/16") == path
    assert Backbone.load("ViT-B/16", "cpu").fingerprint == backbone.fingerprint


def test_prompts_of_a_fork_are_ignored_and_changed_weights_get_their_own_store(backbone):
    fork = make_random_clip()
    fork.visual.VPT = torch.nn.Parameter(torch.randn(4, 128))
    fork.visual.transformer.resblocks[1].VPT_shallow = torch.nn.Parameter(torch.randn(4, 128))
    fork.visual.forward = None
    fork_backbone = Backbone.from_model(fork, device="cpu")
    assert fork_backbone.fingerprint == backbone.fingerprint

    fork.visual.proj += 1
    pixels = torch.randn(1, 3, 32, 32)
    assert torch.equal(fork_backbone.encode_pixels(pixels), backbone.encode_pixels(pixels))
    tuned_backbone = Backbone.from_model(fork, device="cpu")
    assert (
        FeatureExtractor(tuned_backbone).store.directory
        != FeatureExtractor(backbone).store.directory
    )


def test_model_that_is_not_an_encoder_raises(tmp_path):
    with pytest.raises(UTLError, match="Linear"):
        Backbone.from_model(torch.nn.Linear(2, 2))
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "linear.pt")
    with pytest.raises(UTLError, match=r"linear\.pt.*ARCHITECTURE@"):
        Backbone.load(f"openai@{tmp_path / 'linear.pt'}")


def test_names_are_case_insensitive_and_a_path_may_contain_a_plus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a+b.pt"
    path.touch()
    assert normalize_backbone_name("siglip2-b/16 + DINOV2-s/14") == "SigLIP2-B/16+DINOv2-S/14"
    assert make_backbone_name_absolute("rn50+a+b.pt") == f"RN50+{path}"
    assert make_backbone_name_absolute("RN50@a+b.pt+timm:x") == f"RN50@{path}+timm:x"
    assert get_capabilities("timm:resnet18+hf-hub:a/b") == (False, 2)


@pytest.mark.parametrize(
    ("name", "expected_value"),
    [("RN50+", "''"), ("RN50+ViT", "'ViT'"), ("RN50+rn50", r"'RN50\+rn50'")],
)
def test_empty_unknown_or_repeated_encoder_name_raises(name, expected_value):
    with pytest.raises(UTLError, match=expected_value):
        parse_backbone_name(name)


def test_all_downloads_are_logged_before_the_first_starts(hub, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    with caplog.at_level(logging.WARNING), pytest.raises(UTLError, match="timm/ViT-B-16-SigLIP2"):
        Backbone.load("SigLIP2-B/16+DINOv2-B/14")
    assert re.search(r"SigLIP2-B/16.*1,501 MB.*Apache-2\.0", caplog.text)
    assert re.search(r"DINOv2-B/14.*346 MB.*Apache-2\.0", caplog.text)

    directory = models.create_snapshot(hub, "tiny/clip")
    (directory / "open_clip_config.json").write_text("{}")
    (directory / "README.md").write_text("---\nlicense: mit\n---\n")
    file_metadata = SimpleNamespace(size=7e6)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: file_metadata)
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda *_, **__: True)
    with pytest.raises(UTLError, match=r"open_clip_model\.safetensors.*tiny/clip"):
        Backbone.load("hf-hub:tiny/clip")
    assert re.search(r"hf-hub:tiny/clip.*7 MB.*mit", caplog.text)


@pytest.mark.usefixtures("siglip", "dino", "matmul_backend")
def test_used_backbone_can_be_unpickled_without_its_weights_file(weights_file, tmp_path):
    path = shutil.copy(weights_file, tmp_path / "clip.safetensors")
    backbone = Backbone.load(f"{path}+hf-hub:tiny/siglip+timm:tiny/dino", "cpu")
    image_features = FeatureExtractor(backbone).encode_uncached(IMAGES)
    text_features = backbone.encode_names(CLASS_NAMES, "{}")
    serialized = pickle.dumps(backbone)
    os.remove(path)
    restored = pickle.loads(serialized)
    assert torch.equal(FeatureExtractor(restored).encode_uncached(IMAGES), image_features)
    assert torch.equal(restored.encode_names(CLASS_NAMES, "{}"), text_features)


@pytest.mark.parametrize("cleaning_mode", CLEANING_MODES)
def test_text_cleaning_matches_open_clip(cleaning_mode):
    clean_reference = open_clip.tokenizer.get_clean_fn(cleaning_mode)
    for text in [" Potter's_Wheel,  (old)! ", "CrÃ¨me &amp;amp; 猫\t42", "a - b", ""]:
        assert clean_text(text, cleaning_mode) == clean_reference(text)
