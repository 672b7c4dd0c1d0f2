"""CTX_INIT: the initial vectors of a learned context, from words or from a CoOp checkpoint."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from utl.common.errors import UTLError
from utl.common.file_kinds import FileKind, reject_other_kinds
from utl.common.serialization import FileFormat
from utl.common.torch_pickle import load_without_objects
from utl.encoders.backbone import Backbone
from utl.encoders.tokenizer import CLIP_EOS_ID
from utl.methods.base import Problem, require_setting

CHECKPOINT_KINDS = (FileKind.COOP_CHECKPOINT, FileKind.CHECKPOINT, FileKind.RUN_MODEL)
# A value with a path separator or a file extension is a path, whether or not the file exists.
PATH_PATTERN = re.compile(r"[/\\]|\.[A-Za-z]")
EMBEDDING_TOLERANCE = 1e-3  # relative; CoOp stores token embeddings in float16
SEARCH_CHUNK_SIZE = 256  # embeddings per step of the token search


class StoredContext(NamedTuple):
    vectors: Tensor  # [n_ctx, width], or [classes, n_ctx, width] if it is class-specific
    class_names: Sequence[str]  # the classes that it was trained on


def get_checkpoint_path(ctx_init: str) -> Path | None:
    """Return the path that a CTX_INIT value names, or None if the value is words."""
    return Path(ctx_init).expanduser() if PATH_PATTERN.search(ctx_init) else None


def check_context_init(ctx_init: str) -> None:
    """Run the checks of CTX_INIT that need no backbone."""
    path = get_checkpoint_path(ctx_init)
    if path is None:
        if ctx_init and Path(ctx_init).exists():
            raise UTLError(
                f"CTX_INIT '{ctx_init}' is both words and a path. Write ./{ctx_init} for the path, "
                f"or {ctx_init}_ for the words."
            )
        return
    if path.is_dir():
        files = sorted([*path.rglob("model*.pth.tar*"), *path.rglob("model.safetensors")])
        example = files[-1] if files else path / "prompt_learner" / "model.pth.tar-50"
        raise UTLError(f"CTX_INIT {path} is a directory. Pass a checkpoint, such as {example}")
    if not path.is_file():
        raise UTLError(
            f"CTX_INIT {path} does not exist. A value with a slash or a file extension is a path."
        )
    if not reject_other_kinds(path, *CHECKPOINT_KINDS):
        raise UTLError(
            f"CTX_INIT {path} is damaged, or is not a CoOp checkpoint. Expected a file such as "
            "prompt_learner/model.pth.tar-50, from PyTorch 1.6 or later."
        )


def load_initial_context(problem: Problem, settings: Any, class_specific: bool = False) -> Tensor:
    """Return the context [n_ctx, width] of `settings.ctx_init`, which also determines n_ctx.

    With `class_specific`, the result is [classes, n_ctx, width].
    """
    backbone = problem.backbone
    if path := get_checkpoint_path(settings.ctx_init):
        stored = _read_context(path, backbone)
        _check_classes(path, stored, problem, class_specific)
        context = stored.vectors.float()
    else:
        tokens = backbone.tokenize(settings.ctx_init.replace("_", " "))
        require_setting(bool(tokens), "CTX_INIT", settings.ctx_init, "words or a checkpoint")
        context = backbone.embed(tokens)
    length = context.shape[-2]
    is_consistent = settings.n_ctx in (length, type(settings).n_ctx)
    expected = f"omitted or {length}, the length of CTX_INIT '{settings.ctx_init}'"
    require_setting(is_consistent, "N_CTX", settings.n_ctx, expected)
    return context.expand(len(problem.class_names), -1, -1) if class_specific else context


def _read_context(path: Path, backbone: Backbone) -> StoredContext:
    """Read the context of CoOp's trainer or of UTL's `coop`. Its backbone must be `backbone`."""
    check_context_init(str(path.absolute()))
    kind = reject_other_kinds(path, *CHECKPOINT_KINDS)
    if kind is FileKind.RUN_MODEL:
        state_dict, run = FileFormat("run models").read_tensors(path)
    else:
        checkpoint = load_without_objects(path)
        state_dict = checkpoint["state_dict"]
        run = checkpoint.get("run", {}) | checkpoint.get("data", {})
    backbone_error = UTLError(
        f"CTX_INIT {path} was trained with another text encoder than that of {backbone.name}. "
        "Pass its encoder with --backbone."
    )
    if kind is FileKind.COOP_CHECKPOINT:
        stored_start = state_dict["token_prefix"][0].float()
        start = backbone.text.start_embeddings.cpu()
        tolerance = EMBEDDING_TOLERANCE * start.norm()
        if stored_start.shape != start.shape or torch.dist(stored_start, start) > tolerance:
            raise backbone_error
        return StoredContext(state_dict["ctx"], _decode_names(state_dict["token_suffix"], backbone))
    if "ctx" not in state_dict:
        raise UTLError(
            f"CTX_INIT {path} is a model of {run['method']}, which has no parameter `ctx`. Pass a "
            "checkpoint of CoOp or of coop. To load this model, use utl.load_run."
        )
    if run["settings"]["WEIGHTS"] != backbone.fingerprint:
        raise backbone_error
    return StoredContext(state_dict["ctx"], run["classes"])


def _check_classes(
    path: Path, stored: StoredContext, problem: Problem, class_specific: bool
) -> None:
    """Raise if `stored` was trained on an unknown class, or is specific to other classes."""

    def tokenize_names(names: Sequence[str]) -> list[list[int]]:
        return [problem.backbone.tokenize(name.replace("_", " ").rstrip(".")) for name in names]

    known_tokens = tokenize_names(problem.class_names)
    stored_tokens = tokenize_names(stored.class_names)
    for name, tokens in zip(stored.class_names, stored_tokens, strict=True):
        if not problem.word_filter.allows(name) and tokens not in known_tokens:
            raise UTLError(
                f"CTX_INIT {path} was trained on '{name}', which is an unknown class of this run. "
                "Pass the split of its training, or a checkpoint of other classes."
            )
    if stored.vectors.ndim == 3 and not (class_specific and stored_tokens == known_tokens):
        raise UTLError(
            f"CTX_INIT {path} has class-specific contexts. It requires coop with CSC True, and "
            f"its {len(stored_tokens)} classes in the same order."
        )


def _decode_names(token_suffix: Tensor, backbone: Backbone) -> list[str]:
    """Return the class names in CoOp's buffer of token embeddings [classes, tokens, width]."""
    from open_clip.tokenizer import SimpleTokenizer

    vocabulary = backbone.embed(range(CLIP_EOS_ID + 1)).cpu()
    embeddings, inverse = token_suffix.flatten(0, 1).float().unique(dim=0, return_inverse=True)
    token_ids = torch.cat(
        [
            torch.cdist(chunk, vocabulary).argmin(dim=1)
            for chunk in embeddings.split(SEARCH_CHUNK_SIZE)
        ]
    )
    tokenizer = SimpleTokenizer()
    names = []
    for row in token_ids[inverse].view(len(token_suffix), -1):
        text = tokenizer.decode(row[: row.argmax()].tolist())  # the end token has the largest id
        names.append(re.sub(r" ?([-']) ?", r"\1", text).rstrip(". "))
    return names
