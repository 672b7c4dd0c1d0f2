"""Identification of stored files by content, so that an error can name the loader that applies."""

from __future__ import annotations

import json
import pickletools
import re
import zipfile
import zlib
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from utl.common.errors import UTLError

MAX_HEADER_BYTES = 100_000_000  # the limit in safetensors
MAX_PICKLE_BYTES = 10_000_000  # a pickle holds keys and shapes; the tensor data is separate
SIGNATURE_BYTES = 64
# Formats that are passed by mistake for an image or a manifest, by their first bytes.
FOREIGN_SIGNATURES = {
    rb"PK\x03\x04.{26}(\[Content_Types|_rels|docProps|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "a spreadsheet or another office document",
        "Export it as CSV in UTF-8.",
    ),
    rb"PK\x03\x04": ("a ZIP archive", "Unpack it."),
    rb"\x1f\x8b|7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|BZh\d1AY": ("a compressed archive", "Unpack it."),
    rb"PAR1\x15": ("a Parquet table", "Export its images, and a CSV file of labels."),
    rb"%PDF-": ("a PDF document", "Export its pages as images."),
    # HEIF, AVIF and Canon's CR3 share the container of MP4.
    rb"\0...ftyp(?!hei|hev|m[is]f|avi|crx)|RIFF....AVI |\x1aE\xdf\xa3|\0\0\x01\xba": (
        "a video",
        "Extract its frames as images.",
    ),
}


class FileKind(Enum):
    """A kind of stored file or directory: its description, and how to load it."""

    CLASSIFIER = (
        "a classifier model of utl fit",
        "Pass it to utl predict, or to utl.OpenSetClassifier.load.",
    )
    RUN_MODEL = (
        "the model of a utl bench run",
        "Pass its directory to utl.load_run, or to utl explain.",
    )
    BENCH_RUN = ("a run directory of utl bench", "Pass it to utl.load_run, or to utl explain.")
    CHECKPOINT = (
        "a checkpoint of one of UTL's Dassl trainers",
        "Pass it to utl.load_run, or evaluate it with that trainer and --eval-only --model-dir.",
    )
    COOP_CHECKPOINT = (
        "a checkpoint of CoOp's own trainer, or of one derived from it",
        "Evaluate it with that trainer and --eval-only --model-dir, or start from its context "
        "with TRAINER.OPENCOOP.CTX_INIT or TRAINER.UTL.CTX_INIT.",
    )
    EXTERNAL_CHECKPOINT = (
        "a checkpoint of an external Dassl trainer",
        "Evaluate it with that trainer and --eval-only --model-dir.",
    )
    BASIS = ("a basis of basis/build.py", "Pass it as TRAINER.UTL.BASIS_FILE.")
    ENCODER_WEIGHTS = ("the weights of an encoder", "Pass it as --backbone.")
    ONNX = ("an exported ONNX model", "Load it with onnxruntime.InferenceSession.")

    def __init__(self, description: str, usage: str) -> None:
        self.description = description
        self.usage = usage


def reject_other_kinds(path: Path, *expected_kinds: FileKind) -> FileKind | None:
    """Return the kind of `path`, or None if it is unidentified. Raise for an unexpected kind."""
    kind = identify_file(path)
    if kind and kind not in expected_kinds:
        raise UTLError(
            f"{path} is {kind.description}, not {expected_kinds[0].description}. {kind.usage}"
        )
    return kind


def describe_foreign_content(prefix: bytes) -> str | None:
    """Return the format that starts with `prefix` and how to convert it, or None."""
    for signature, (description, conversion) in FOREIGN_SIGNATURES.items():
        if re.match(signature, prefix, re.DOTALL):
            return f"{description}. {conversion}"
    return None


def describe_binary_file(path: Path) -> str | None:
    """Return what `path` is and how to use it, if it is a stored file or has a foreign format."""
    if kind := identify_file(path):
        return f"{kind.description}. {kind.usage}"
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return describe_foreign_content(file.read(SIGNATURE_BYTES))
    return None


def identify_file(path: Path) -> FileKind | None:
    """Return the kind of `path`, or None. Only headers are read, and nothing is unpickled."""
    if path.is_dir():
        is_run = identify_file(path / "model.safetensors") is FileKind.RUN_MODEL
        return FileKind.BENCH_RUN if is_run else None
    if not path.is_file():
        return None
    if header := read_safetensors_header(path):
        return _identify_safetensors(path, header)
    if strings := _read_pickled_strings(path):
        return _identify_torch_archive(strings)
    return FileKind.ONNX if path.suffix.lower() == ".onnx" else None


def read_safetensors_header(path: Path) -> dict[str, Any]:
    """Return the JSON header of a possibly truncated safetensors file, or {} for another file."""
    with suppress(OSError, ValueError, TypeError), path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes <= MAX_HEADER_BYTES:
            return dict(json.loads(file.read(header_bytes)))
    return {}


def read_metadata(path: Path) -> dict[str, Any]:
    """Return a JSON file's object, UTL's metadata in a safetensors header, or {}."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        if header := read_safetensors_header(path):
            return dict(json.loads(header["__metadata__"]["utl"]))
        prefix = file.read(8)
        if prefix.lstrip().startswith(b"{"):
            return dict(json.loads(prefix + file.read()))
    return {}


def _identify_safetensors(path: Path, header: dict[str, Any]) -> FileKind | None:
    metadata = read_metadata(path)
    if "model" in metadata:
        return FileKind.CLASSIFIER
    if metadata.keys() >= {"method", "classes", "settings"}:
        return FileKind.RUN_MODEL
    if "basis" in header and "words" in metadata:
        return FileKind.BASIS
    return FileKind.ENCODER_WEIGHTS if any(key.startswith("visual.") for key in header) else None


def _identify_torch_archive(strings: set[str]) -> FileKind | None:
    if strings >= {"state_dict", "format_version"}:
        return FileKind.CHECKPOINT
    if strings >= {"state_dict", "ctx", "token_prefix"}:
        return FileKind.COOP_CHECKPOINT
    if strings >= {"state_dict", "scheduler"}:
        return FileKind.EXTERNAL_CHECKPOINT
    is_encoder = any(string.partition(".")[0] == "visual" for string in strings)
    return FileKind.ENCODER_WEIGHTS if is_encoder else None


def _read_pickled_strings(path: Path) -> set[str]:
    """Return the strings in the pickle of a `torch.save` archive, or none for another file."""
    errors = (OSError, EOFError, ValueError, LookupError, RuntimeError, zipfile.BadZipFile)
    with suppress(*errors, zlib.error), zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            opcodes = pickletools.genops(file.read(MAX_PICKLE_BYTES))
            return {argument for _, argument, _ in opcodes if isinstance(argument, str)}
    return set()
