"""Device selection, and isolation of the encoders from the calling program's PyTorch flags."""

from __future__ import annotations

import logging
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from utl.common.distributed import get_local_rank
from utl.common.errors import UTLError, make_choice_error
from utl.encoders.linear import is_onednn_available

CPU = torch.device("cpu")
DEVICE_NAMES = ["auto", "cpu", "cuda", "cuda:N", "mps"]
GPU_INSTALL_HINT = (
    "Use the device 'cpu', or install a PyTorch build that matches your GPU and driver from "
    "pytorch.org (CUDA 12.6 for a V100 or older)."
)

# PyTorch's backend flags are process-wide, so the last active context restores them.
_flags_lock = threading.RLock()
_flag_restorers = ExitStack()
_active_context_count = 0

logger = logging.getLogger(__name__)


def select_device(name: str = "auto") -> torch.device:
    """Return the device for one of `DEVICE_NAMES`. Raise `UTLError` if it is unusable."""
    if name == "auto" and torch.cuda.is_available():
        name = f"cuda:{get_local_rank() % torch.cuda.device_count()}"
    elif name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    device_type, _, index = name.partition(":")
    if name not in ("cpu", "cuda", "mps") and not (device_type == "cuda" and index.isdecimal()):
        raise make_choice_error("device", name, DEVICE_NAMES)
    try:
        torch.ones(1, device=name)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise UTLError(
            f"PyTorch {torch.__version__} cannot run on '{name}' ({cause}). {GPU_INSTALL_HINT}"
        ) from error
    return torch.device(name)


def warn_if_gpu_unavailable() -> None:
    """Warn if an NVIDIA driver is installed but PyTorch is CPU-only or too new for it."""
    is_gpu_disabled = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if shutil.which("nvidia-smi") and not (is_gpu_disabled or torch.cuda.is_available()):
        message = "An NVIDIA driver is installed, but PyTorch %s detects no GPU. %s"
        logger.warning(message, torch.__version__, GPU_INSTALL_HINT)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulated bfloat16 is slower than float32."""
    if device.type != "cpu":
        return has_tf32(device)  # both require compute capability 8.0
    is_bf16_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # private
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and is_bf16_supported() and is_onednn_available(torch.bfloat16)


def has_tf32(device: torch.device) -> bool:
    """Return whether `device` is an NVIDIA GPU of compute capability 8.0 or higher."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _set_tf32(device: torch.device, enabled: bool, restorers: ExitStack) -> None:
    """Set TF32 for matmuls and convolutions, and push the undo callbacks onto `restorers`."""
    backends: Any = torch.backends
    if device.type == "cuda":
        operator_flags = [backends.cuda.matmul, backends.cudnn.conv]
    else:
        operator_flags = [backends.mkldnn.matmul, backends.mkldnn.conv]
    for flags in operator_flags:
        if enabled or flags.fp32_precision not in ("ieee", "none"):
            restorers.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "tf32" if enabled else "ieee"


@contextmanager
def disable_reduced_precision(device: torch.device) -> Iterator[None]:
    """Disable the calling program's autocast and TF32, which would change the features."""
    global _active_context_count
    try:
        with _flags_lock:
            _active_context_count += 1
            _set_tf32(device, False, _flag_restorers)
            # cuDNN's attention takes about a second to plan each new shape.
            if device.type == "cuda" and torch.backends.cuda.cudnn_sdp_enabled():
                _flag_restorers.callback(torch.backends.cuda.enable_cudnn_sdp, True)
                torch.backends.cuda.enable_cudnn_sdp(False)
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        with _flags_lock:
            _active_context_count -= 1
            if _active_context_count == 0:
                _flag_restorers.close()


@contextmanager
def disable_gradients(device: torch.device) -> Iterator[None]:
    """Disable gradients, autocast and TF32.

    Inference mode is disabled too, so that the results can be used in an autograd graph later.
    """
    with torch.inference_mode(False), torch.no_grad(), disable_reduced_precision(device):
        yield


@contextmanager
def configure_image_forward(device: torch.device, tf32: bool) -> Iterator[None]:
    """Disable gradients and autocast for an image forward pass, and enable TF32 if `tf32`.

    On CUDA, passes hold a lock, so that one thread's TF32 flag cannot affect another's pass.
    """
    with disable_gradients(device), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_flags_lock)
        if tf32:
            _set_tf32(device, True, stack)
        yield
