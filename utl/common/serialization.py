"""Versioned JSON and safetensors files. Each kind declares its `FileFormat` beside its reader."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from utl.common.errors import UTLError
from utl.common.file_kinds import FileKind, identify_file, read_metadata, reject_other_kinds
from utl.common.files import check_writable, hash_json, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

CHECKSUMS_KEY = "checksums"
# The formats that a user passes by path, and so may confuse, by `FileFormat.kind`.
USER_FILE_KINDS = {
    "models": FileKind.CLASSIFIER,
    "run models": FileKind.RUN_MODEL,
    "bases": FileKind.BASIS,
}


class NewerFormatError(UTLError):
    """The file is from a later release. It is valid, so it must not be regenerated or replaced."""


@dataclass(frozen=True)
class FileFormat:
    """Writes files of `version`, and reads that or any earlier version. The caller migrates.

    `kind` is a plural noun for error messages, such as "models".
    """

    kind: str
    version: int = 1

    def check_version(self, path: Path, version: object) -> None:
        """Raise unless `version`, the format version found in `path`, is supported."""
        if type(version) is not int or version < 1:
            raise UTLError(f"{path} has no format_version, so it is not in one of UTL's formats.")
        if version > self.version:
            raise NewerFormatError(
                f"{path} has format version {version}, and this release reads {self.kind} up to "
                f"version {self.version}. Upgrade UTL."
            )

    def with_version(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Return `content` with the current `format_version` as its first key."""
        return {"format_version": None, **content} | {"format_version": self.version}

    def write_json(self, path: Path, content: Mapping[str, Any], indent: int | None = 1) -> None:
        write_atomically(
            path, f"{json.dumps(self.with_version(content), indent=indent)}\n".encode()
        )

    def read_json(self, path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            if kind := identify_file(path):
                raise UTLError(f"{path} is {kind.description}, not JSON. {kind.usage}") from error
            raise UTLError(f"Cannot read {path} as JSON ({error}). Fix or remove it.") from error
        self.check_version(path, _get_format_version(content))
        return dict(content)

    def write_tensors(
        self, path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
    ) -> None:
        """Write a safetensors file whose header holds `metadata` and checksums as JSON."""
        from safetensors.torch import save

        cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        # The checksum must cover the values that a reader gets after a JSON round trip.
        header = json.loads(json.dumps(self.with_version(metadata)))
        header.pop(CHECKSUMS_KEY, None)
        header[CHECKSUMS_KEY] = {
            "header": hash_json([header, sorted(cpu_tensors)]),
            "tensors": {name: _compute_checksum(tensor) for name, tensor in cpu_tensors.items()},
        }
        write_atomically(path, save(cpu_tensors, {"utl": json.dumps(header)}))

    def read_tensors(
        self, path: Path, *names: str, verify: bool = True
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the file's tensors that are in `names` (all, by default), and its metadata.

        With `verify`, raise if a checksum differs. Without it, tensor values are read on first use.
        """
        from safetensors import SafetensorError, safe_open

        if self.kind in USER_FILE_KINDS:
            reject_other_kinds(path, USER_FILE_KINDS[self.kind])
        try:
            if path.exists() and not path.is_file():  # opening a pipe could block indefinitely
                raise OSError("it is not a regular file")
            with safe_open(path, "pt") as file:
                metadata = json.loads((file.metadata() or {}).get("utl", "{}"))
                self.check_version(path, _get_format_version(metadata))
                stored_names = file.keys()
                selected_names = [name for name in stored_names if not names or name in names]
                tensors = {name: file.get_tensor(name) for name in selected_names}
        except (OSError, ValueError, SafetensorError) as error:
            raise UTLError(
                f"Cannot read {path} ({error}). Check the path, or regenerate the file."
            ) from error
        checksums = metadata.pop(CHECKSUMS_KEY, None)
        if verify and (part := _find_corrupt_part(checksums, metadata, stored_names, tensors)):
            raise UTLError(f"{path} is damaged, in its {part}. Copy it again, or regenerate it.")
        return tensors, metadata

    def check_replaceable(self, path: Path, *required_keys: str) -> None:
        """Raise unless `path` is writable, and is absent, empty or a supported file of this kind.

        A file is of this kind if its metadata has all of `required_keys`.
        """
        check_writable(path)
        if not path.is_file() or not path.stat().st_size:
            return
        metadata = read_metadata(path)
        if "format_version" in metadata:
            self.check_version(path, metadata["format_version"])
        if not metadata.keys() >= {"format_version", *required_keys}:
            raise UTLError(
                f"{path} exists and is not one of UTL's {self.kind}. Remove it, or choose "
                "another path."
            )


def _get_format_version(content: object) -> object:
    return content.get("format_version") if isinstance(content, dict) else None


def _compute_checksum(tensor: Tensor) -> int:
    """Return the CRC-32 of the dtype, shape and bytes of `tensor`."""
    import torch

    layout_checksum = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode())
    if not tensor.numel():
        return layout_checksum
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, layout_checksum)


def _find_corrupt_part(
    checksums: Any,
    metadata: Mapping[str, Any],
    stored_names: Iterable[str],
    tensors: Mapping[str, Tensor],
) -> str | None:
    """Return "header", "tensor NAME" for the first corrupt tensor, or None."""
    if checksums is None:
        corrupt_names = [name for name, tensor in tensors.items() if _has_invalid_row(tensor)]
    elif checksums.get("header") != hash_json([metadata, sorted(stored_names)]):
        return "header"
    else:
        expected = checksums.get("tensors", {})
        corrupt_names = [
            name for name in tensors if expected.get(name) != _compute_checksum(tensors[name])
        ]
    return f"tensor {corrupt_names[0]}" if corrupt_names else None


def _has_invalid_row(tensor: Tensor) -> bool:
    """Files of 0.2.1 have no checksums, but no valid matrix in them has a zero row or a NaN."""
    if not tensor.is_floating_point() or tensor.ndim < 2 or not tensor.numel():
        return False
    return bool(tensor.isnan().any() or not tensor.flatten(1).any(dim=1).all())
