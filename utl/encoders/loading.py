"""Resolve an encoder name to its weights, model config and fingerprint."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from utl.common.errors import UTLError
from utl.common.file_kinds import FileKind, reject_other_kinds
from utl.encoders.build_context import guard_model_build
from utl.encoders.config import PretrainedModel
from utl.encoders.hub import fetch_weights, find_cached_file, log_download
from utl.encoders.introspection import infer_openai_config
from utl.encoders.library_loaders import load_open_clip, load_timm
from utl.encoders.migrations import migrate_encoders
from utl.encoders.registry import (
    NAMED_ENCODERS,
    OPEN_CLIP_CONFIG_FILE,
    OPEN_CLIP_WEIGHTS_FILES,
    OPENAI_ENCODERS,
    EncoderName,
)
from utl.encoders.weights import (
    LazyStateDict,
    find_openai_download,
    has_openai_architecture,
    hash_weights,
    read_weights,
    select_clip_parameters,
)


def load_encoders(
    encoder_names: list[EncoderName], stored_fingerprint: str | None
) -> list[PretrainedModel]:
    """Load each encoder. Downloads of named encoders are all logged before the first starts.

    `stored_fingerprint` is that of a stored model or run which is being reopened.
    """
    for encoder_name in encoder_names:
        if encoder_name.kind == "named":
            _log_pending_download(encoder_name.target)
    with guard_model_build("+".join(map(str, encoder_names))):
        models = [_load_encoder(name, stored_fingerprint) for name in encoder_names]
        return migrate_encoders(models, stored_fingerprint) if stored_fingerprint else models


def _log_pending_download(name: str) -> None:
    config = NAMED_ENCODERS[name]
    if find_openai_download(name):
        return
    if not find_cached_file(config.repository, config.weights_file_name, config.revision):
        log_download(name, config.repository, config.size_megabytes, config.license)


def _load_encoder(encoder_name: EncoderName, stored_fingerprint: str | None) -> PretrainedModel:
    name = str(encoder_name)
    if encoder_name.kind == "file":
        path = Path(encoder_name.target).expanduser()
        return _load_file(name, path, encoder_name.architecture, stored_fingerprint)
    if encoder_name.kind == "named":
        if openai_path := find_openai_download(name):
            return _load_file(name, openai_path, "openai", stored_fingerprint)
        return _load_named_encoder(name, name)
    target, _, revision = encoder_name.target.partition("@")
    if encoder_name.kind == "timm":
        return load_timm(name, target, revision or None)
    return _load_open_clip_repository(name, target, revision or None)


def _load_named_encoder(name: str, registered_name: str) -> PretrainedModel:
    config = NAMED_ENCODERS[registered_name]
    return PretrainedModel(
        name, LazyStateDict(registered_name), config.model_config, config.fingerprint
    )


def _load_open_clip_repository(name: str, repository: str, revision: str | None) -> PretrainedModel:
    """Load an `hf-hub:` model. The commit of a named encoder loads as that encoder."""
    weights = fetch_weights(
        name, repository, revision, OPEN_CLIP_WEIGHTS_FILES, OPEN_CLIP_CONFIG_FILE
    )
    for registered_name, config in NAMED_ENCODERS.items():
        if (config.repository, config.revision) == (repository, weights.commit):
            model = _load_named_encoder(name, registered_name)
            break
    else:
        model = load_open_clip(name, weights.path, hub_weights=weights)
    return replace(model, revision=weights.commit)


def _load_file(
    name: str, path: Path, architecture: str, stored_fingerprint: str | None
) -> PretrainedModel:
    """Load a weights file as `architecture`, or as the architecture that the file declares."""
    reject_other_kinds(path, FileKind.ENCODER_WEIGHTS)
    if architecture.lower() not in ("", "openai"):
        return load_open_clip(name, path, architecture)
    weights = select_clip_parameters(read_weights(path))
    weights_hash = hash_weights(weights)
    openai_hashes = [
        stored_fingerprint,
        *(config.fingerprint for config in OPENAI_ENCODERS.values()),
    ]
    if not (architecture or weights_hash in openai_hashes or has_openai_architecture(path)):
        if path.with_name(OPEN_CLIP_CONFIG_FILE).is_file():
            return load_open_clip(name, path)
        # The fingerprint of a stored pair is not in openai_hashes. The caller verifies it.
        if not stored_fingerprint:
            raise UTLError(
                f"{path} does not declare its architecture (activation and head count). Pass "
                f"openai@{path} if it was trained from OpenAI's weights, or ARCHITECTURE@{path} "
                "with an open_clip model name such as ViT-B-16. Or put the model's "
                f"{OPEN_CLIP_CONFIG_FILE} in the same directory."
            )
    return PretrainedModel(name, weights, infer_openai_config(name, weights), weights_hash)
