"""Load models that open_clip or timm build from a config. Remote code is never executed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from utl.common.errors import UTLError
from utl.common.optional_dependencies import require_extra
from utl.encoders.config import CLEANING_MODES, PretrainedModel, TokenizerConfig
from utl.encoders.hub import HubWeights, fetch_file, fetch_weights
from utl.encoders.introspection import convert_module
from utl.encoders.registry import OPEN_CLIP_WEIGHTS_FILES, TIMM_CONFIG_FILE, TIMM_WEIGHTS_FILES

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def load_open_clip(
    name: str, path: Path, architecture: str = "", hub_weights: HubWeights | None = None
) -> PretrainedModel:
    """Load the weights file `path` as the open_clip model `architecture`.

    Without `architecture`, the config file in the same directory defines the model. `hub_weights`
    is the origin of a downloaded file.
    """
    import open_clip

    directory = path.parent.absolute()
    model_name = f"local-dir:{directory}"
    preprocess_config = {}
    if architecture:
        names_by_lowercase = {known.lower(): known for known in open_clip.list_models()}
        model_name = names_by_lowercase.get(architecture.replace("/", "-").lower(), "")
        if not model_name:
            raise UTLError(
                f"open_clip has no architecture '{architecture}'. See open_clip.list_models()."
            )
        if tags := open_clip.list_pretrained_tags_by_model(model_name):
            preprocess_config = open_clip.get_pretrained_cfg(model_name, tags[0])
    text_config = open_clip.get_model_config(model_name).get("text_cfg", {})
    if "hf_model_name" in text_config:
        _check_transformers_model(name, text_config["hf_model_name"])
    module = open_clip.create_model(
        model_name,
        load_weights=False,
        pretrained_text=False,
        force_preprocess_cfg=preprocess_config,
    )
    open_clip.load_checkpoint(module, str(path), weights_only=True)
    return convert_module(name, module, _get_tokenizer_config(text_config, directory, hub_weights))


def _check_transformers_model(name: str, repository: str) -> None:
    """Raise `UTLError` if `transformers` is missing, or if `repository` requires remote code."""
    require_extra("transformers", f"The text encoder of {name}")
    config_path = Path(repository, "config.json")
    if not config_path.is_file():
        config_path = fetch_file(repository, "config.json")
    if "auto_map" in json.loads(config_path.read_bytes()):
        raise UTLError(
            f"The text encoder of {name} requires remote code (auto_map) from {repository}, which "
            "UTL does not execute. Choose another backbone."
        )


def _get_tokenizer_config(
    text_config: Mapping[str, Any], directory: Path, hub_weights: HubWeights | None
) -> TokenizerConfig | bool:
    """Translate open_clip's `text_cfg` into the `tokenizer` argument of `convert_module`."""
    options = text_config.get("tokenizer_kwargs") or {}
    if text_config.get("tokenizer_type") or text_config.get("tokenizer_mode"):
        return False
    repository = text_config.get("hf_tokenizer_name")
    if not repository:
        return options.get("clean", "lower") == "lower"
    cleaning_mode = options.get("clean", "whitespace")
    if cleaning_mode not in CLEANING_MODES:
        return False
    revision = None
    if all((directory / file_name).is_file() for file_name in TOKENIZER_FILES):
        repository = str(directory)
    elif hub_weights and hub_weights.repository == repository:
        revision = hub_weights.commit
    has_eos = not options.get("strip_sep_token")
    return TokenizerConfig(repository, revision, cleaning_mode, has_eos)


def load_timm(name: str, model_name: str, revision: str | None) -> PretrainedModel:
    """Load a pretrained timm model, or a hub repository in timm's format, without its head."""
    import timm

    model_args: dict[str, Any] = {}
    config_overlay = None
    if "/" in model_name:
        repository = model_name.removeprefix("hf-hub:")
        weights = fetch_weights(name, repository, revision, TIMM_WEIGHTS_FILES, TIMM_CONFIG_FILE)
        config = json.loads(weights.path.with_name(TIMM_CONFIG_FILE).read_bytes())
        model_args = config.get("model_args") or {}
        model_name = f"local-dir:{weights.path.parent}"
    else:
        model_name, repository, file_names = _find_timm_model(model_name)
        weights = fetch_weights(name, repository, revision, file_names)
        config_overlay = {"file": str(weights.path), "custom_load": False}
    module = timm.create_model(
        model_name, pretrained=True, pretrained_cfg_overlay=config_overlay, num_classes=0
    )
    if is_headless_dinov3(module) and "global_pool" not in model_args:
        module.global_pool = "token"  # as in DINOv3's reference code; timm defaults to "avg"
    return replace(convert_module(name, module), revision=weights.commit)


def _find_timm_model(model_name: str) -> tuple[str, str, tuple[str, ...]]:
    """Return timm's spelling of `model_name`, its hub repository and its weights file names."""
    import timm

    tagged_names = timm.list_pretrained()
    untagged_names = [tagged_name.partition(".")[0] for tagged_name in tagged_names]
    names_by_lowercase = {known.lower(): known for known in tagged_names + untagged_names}
    timm_name = names_by_lowercase.get(model_name.lower(), "")
    config = timm.models.get_pretrained_cfg(timm_name) if timm_name else None
    if not (config and config.hf_hub_id):
        raise UTLError(
            f"timm has no pretrained model '{model_name}' on the hub. See timm.list_pretrained()."
        )
    file_name = config.hf_hub_filename
    if file_name in OPEN_CLIP_WEIGHTS_FILES:
        return timm_name, config.hf_hub_id, OPEN_CLIP_WEIGHTS_FILES
    return timm_name, config.hf_hub_id, (file_name,) if file_name else TIMM_WEIGHTS_FILES


def is_headless_dinov3(module: Any) -> bool:
    """Return whether `module` is a timm DINOv3 transformer that was published without a head.

    A checkpoint with a classifier was fine-tuned with timm's pooling, and keeps it.
    """
    config = getattr(module, "pretrained_cfg", {})
    is_dinov3 = "dinov3" in config.get("architecture", "")
    has_class_token = getattr(module, "cls_token", None) is not None
    return is_dinov3 and has_class_token and not config.get("num_classes")
