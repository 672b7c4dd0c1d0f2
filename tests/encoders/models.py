"""Tiny random models of each family, and helpers that put them in a Hugging Face cache."""

import json

import numpy as np
import open_clip
import timm
import torch
from safetensors.torch import load_file, save_file

VISION = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2}
TEXT = {"width": 64, "heads": 1, "layers": 2}
RESNET = {"image_size": 32, "layers": (1, 1, 1, 1), "width": 8}
TRUNK = {"img_size": 32, "embed_dim": 48, "depth": 2, "num_heads": 3}
DINOV3 = "vit_small_patch16_dinov3"
DINOV3_ARGS = TRUNK | {"patch_size": 8, "init_values": 0.5}
LETTERS = ["<pad>", "<eos>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz", "▁c"]

SIGLIP = {
    "embed_dim": 48,
    "init_logit_bias": -10,
    "custom_text": True,
    "vision_cfg": {
        "image_size": 32,
        "timm_model_name": "vit_base_patch16_siglip_224",
        "timm_model_kwargs": TRUNK,
        "timm_pool": "map",
        "timm_proj": "none",
    },
    "text_cfg": {
        **TEXT,
        "heads": 4,
        "context_length": 64,
        "vocab_size": len(LETTERS),
        "hf_tokenizer_name": "tiny/siglip",
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "no_causal_mask": True,
        "proj_bias": True,
        "pool_type": "last",
        "norm_kwargs": {"eps": 1e-6},
        "act_kwargs": {"approximate": "tanh"},
    },
}
SQUASHED = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}


def make_clip_config(vision=None, text=None, **options):
    """Return an open_clip model config, with overrides for the two towers."""
    return {
        "embed_dim": 32,
        "vision_cfg": VISION | (vision or {}),
        "text_cfg": TEXT | (text or {}),
        **options,
    }


def perturb_parameters(model):
    """Freeze `model` and add noise, so that a test detects a dropped bias, norm or layer scale."""
    model.eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += (0.1 if parameter.ndim == 1 else 0.02) * torch.randn_like(parameter)
    return model


def build_clip(config):
    torch.manual_seed(0)
    config = dict(config)
    model_class = open_clip.CustomTextCLIP if config.pop("custom_text", False) else open_clip.CLIP
    if "multimodal_cfg" in config:
        model_class = open_clip.CoCa
    return perturb_parameters(model_class(**config))


def save_clip(directory, config, preprocessing=None):
    """Build the model of `config`, save it in open_clip's hub format, and return it."""
    model = build_clip(config)
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    hub_config = {"model_cfg": config, "preprocess_cfg": preprocessing or {}}
    (directory / "open_clip_config.json").write_text(json.dumps(hub_config))
    return model


def save_tokenizer(directory):
    """Write a per-letter tokenizer, with one token that has a leading space, as SigLIP's have."""
    eos = {"SpecialToken": {"id": "<eos>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": token, "special": True, **flags}
            for token_id, token in enumerate(LETTERS[:3])
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, eos],
            "pair": [text, eos, {"Sequence": {"id": "B", "type_id": 0}}, eos],
            "special_tokens": {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}},
        },
        "decoder": {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {token: token_id for token_id, token in enumerate(LETTERS)},
            "merges": [["▁", "c"]],
        },
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))


def save_timm(directory, architecture, model_args, num_classes=0, **preprocessing):
    """Build a timm model, save it in timm's hub format, and return it."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=num_classes, **model_args)
    perturb_parameters(model)
    save_file(model.state_dict(), directory / "model.safetensors")
    model.pretrained_cfg |= {"input_size": (3, 32, 32), **preprocessing}
    keys = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation", "classifier")
    hub_config = {
        "architecture": architecture,
        "model_args": model_args,
        "num_classes": num_classes,
        "pretrained_cfg": {key: model.pretrained_cfg[key] for key in keys},
    }
    (directory / "config.json").write_text(json.dumps(hub_config))
    return model


def create_snapshot(hub_cache, repository, commit="0" * 40):
    """Create the snapshot directory of `commit` in `hub_cache`, point `main` to it, return it."""
    root = hub_cache / f"models--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    (root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
    return root / "snapshots" / commit


def write_integer_weights(directory):
    """Overwrite the weights in `directory` with values that are identical on every machine."""
    (path,) = directory.glob("*.safetensors")
    rng = np.random.RandomState(0)
    state_dict = {
        key: torch.tensor(rng.randint(1, 65, tensor.shape, np.int32) / 512).to(tensor.dtype)
        for key, tensor in sorted(load_file(path).items())
    }
    path.unlink()
    save_file(state_dict, path)
