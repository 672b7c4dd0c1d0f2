"""Read the tensors of OpenAI's .pt files, which are TorchScript archives, without `torch.jit`."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch


def is_torchscript(path: Path) -> bool:
    """Return whether `path` is a TorchScript archive, as opposed to a `torch.save` file."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(member.endswith("/constants.pkl") for member in archive.namelist())


class _ModuleStub(dict[str, Any]):
    """Replaces every class and function that the pickle references, so that none is executed."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Collect the module's tensors, and those of its submodules under dotted keys."""
        for attribute, value in state.items():
            if isinstance(value, _ModuleStub):
                self.update({f"{attribute}.{key}": tensor for key, tensor in value.items()})
            elif isinstance(value, torch.Tensor):
                self[attribute] = value


def _rebuild_tensor(
    storage: torch.Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object
) -> torch.Tensor:
    return storage.as_strided(size, stride, offset)


def read_torchscript(path: Path) -> dict[str, torch.Tensor]:
    """Return the state dict of the module in the TorchScript archive `path`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "_rebuild_tensor_v2":
                return _rebuild_tensor
            if name.endswith("Storage"):
                return name.removesuffix("Storage").lower()  # the dtype's name
            return _ModuleStub

        def persistent_load(self, storage_id: Any) -> torch.Tensor:
            _, dtype_name, storage_key, *_ = storage_id
            buffer = bytearray(archive.read(f"{root}/data/{storage_key}"))
            return torch.frombuffer(buffer, dtype=getattr(torch, dtype_name))

    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        return dict(Unpickler(archive.open(f"{root}/data.pkl")).load())
