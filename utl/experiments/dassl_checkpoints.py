"""Checkpoints in Dassl's directory layout, written atomically and read with `weights_only`."""

from __future__ import annotations

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from utl.common.errors import UTLError
from utl.common.file_kinds import FileKind, reject_other_kinds
from utl.common.files import write_atomically
from utl.common.serialization import FileFormat

CHECKPOINT_FORMAT = FileFormat("checkpoints")
MODEL_NAME = "prompt_learner"
BEST_FILE = "model-best.pth.tar"
POINTER_FILE = "checkpoint"  # holds the file name of the latest checkpoint
_EPOCH_PREFIX = "model.pth.tar-"

type Checkpoint = dict[str, Any]


def format_file_name(epoch: int) -> str:
    return f"{_EPOCH_PREFIX}{epoch}"


def get_checkpoint_path(directory: str | Path, file_name: str) -> Path:
    """Return the path of the checkpoint `file_name` of the run in `directory`."""
    return Path(directory, MODEL_NAME, file_name)


def save_checkpoint(directory: str, file_name: str, checkpoint: Checkpoint) -> Path:
    """Write `checkpoint`, update the pointer file, and return the checkpoint's path."""
    buffer = io.BytesIO()
    torch.save(CHECKPOINT_FORMAT.with_version(checkpoint), buffer)
    path = get_checkpoint_path(directory, file_name)
    write_atomically(path, buffer.getvalue())
    write_atomically(get_checkpoint_path(directory, POINTER_FILE), f"{file_name}\n".encode())
    return path


def find_latest_file_name(directory: str | Path) -> str | None:
    """Return the file name in the pointer file or, if that is invalid, of the highest epoch."""
    file_names = [path.name for path in Path(directory, MODEL_NAME).glob("model*.pth.tar*")]
    pointer_path = get_checkpoint_path(directory, POINTER_FILE)
    if pointer_path.is_file():
        pointed_name = pointer_path.read_text(errors="replace").strip()
        if pointed_name in file_names:
            return pointed_name
    suffixes = [file_name.removeprefix(_EPOCH_PREFIX) for file_name in file_names]
    epochs = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
    return format_file_name(max(epochs)) if epochs else None


def has_valid_checksums(path: Path) -> bool:
    """Verify the CRCs of a PyTorch zip archive, which `torch.load` does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return False


def reject_other_model_directory(directory: Path, *expected_kinds: FileKind) -> None:
    """Raise if --model-dir is a file or a bench run, or its checkpoints are of another kind."""
    if directory.is_file():
        reject_other_kinds(directory, *expected_kinds)
        raise UTLError(
            f"--model-dir {directory} is a file. Pass the output directory of its run, and select "
            "the checkpoint with --load-epoch."
        )
    reject_other_kinds(directory, *expected_kinds)
    if path := next(directory.glob("*/model*.pth.tar*"), None):
        reject_other_kinds(path, *expected_kinds)


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of a `MethodTrainer` onto the CPU. Raise `UTLError` for any other file."""
    if not path.is_file():
        reject_other_model_directory(path.parent.parent, FileKind.CHECKPOINT)
        raise UTLError(f"The checkpoint {path} does not exist. Check --model-dir and --load-epoch.")
    reject_other_kinds(path, FileKind.CHECKPOINT)
    if not has_valid_checksums(path):
        raise UTLError(
            f"The checkpoint {path} is corrupt. Delete it to resume from an earlier checkpoint or "
            "to restart, or pass another directory."
        )
    format_error = UTLError(
        f"{path} was not written by a UTL trainer: expected a dict with format_version. "
        "Pass another directory."
    )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise format_error from error
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise format_error
    CHECKPOINT_FORMAT.check_version(path, checkpoint["format_version"])
    return checkpoint
