"""Time image encoding in UTL and in the baseline runtimes.

ONNX Runtime and OpenVINO run an ONNX export of the library's module, with PyTorch's thread count.
Runtimes that are not installed are skipped.
"""

from __future__ import annotations

import copy
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from timed_encoder import TimedEncoder
from timing import Measurements, time_interleaved
from torch import Tensor
from torch.nn import functional

from utl.encoders.devices import disable_reduced_precision, has_bfloat16, has_tf32
from utl.encoders.int8_linear import is_int8_available

RUNTIMES = {
    "utl": "UTL",
    "library": "Library",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
ROUND_COUNT = 3

Encoders = Iterator[tuple[str, Callable[[Tensor], Tensor]]]  # keys: "runtime_precision"


def _build_utl_encoders(timed_encoder: TimedEncoder, precisions: list[str]) -> Encoders:
    def build_encoder(precision: str) -> Callable[[Tensor], Tensor]:
        (encoder,) = timed_encoder.build_backbone(precision).image_encoders
        batch_size = encoder.micro_batch_size
        return lambda pixels: torch.cat(
            [encoder.encode(batch) for batch in pixels.split(batch_size)]
        )

    for precision in precisions:
        yield f"utl_{precision}", build_encoder(precision)


def _build_library_encoders(timed_encoder: TimedEncoder, precisions: list[str]) -> Encoders:
    if "float32" in precisions:
        yield "library_float32", timed_encoder.image_module
    if "bfloat16" in precisions:
        bfloat16_module = copy.deepcopy(timed_encoder.image_module).bfloat16()
        yield "library_bfloat16", lambda pixels: bfloat16_module(pixels.bfloat16())


def _build_onnxruntime_encoders(onnx_path: Path, precisions: list[str]) -> Encoders:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    onnxruntime.disable_telemetry_events()

    def build_encoder(path: Path) -> Callable[[Tensor], Tensor]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])

    if "float32" in precisions:
        yield "onnxruntime_float32", build_encoder(onnx_path)
    if "int8" in precisions:
        model = onnx.load(onnx_path)
        quantized = onnx_path.with_name("int8.onnx")
        del model.graph.value_info[:]  # the quantizer repeats shape inference
        quantize_dynamic(model, quantized, ["MatMul"], per_channel=True, reduce_range=True)
        yield "onnxruntime_int8", build_encoder(quantized)


def _build_openvino_encoders(
    onnx_path: Path, precisions: list[str], calibration: Sequence[Tensor]
) -> Encoders:
    # Importing OpenVINO sends telemetry, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    def build_encoder(model: object, precision_hint: str) -> Callable[[Tensor], Tensor]:
        settings = {
            "INFERENCE_PRECISION_HINT": precision_hint,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        compiled = openvino.Core().compile_model(model, "CPU", settings)
        return lambda pixels: torch.from_numpy(compiled(pixels.numpy())[0])

    for precision, precision_hint in {"float32": "f32", "bfloat16": "bf16"}.items():
        if precision in precisions:
            yield f"openvino_{precision}", build_encoder(onnx_path, precision_hint)
    if calibration and find_spec("nncf"):
        os.environ["NNCF_CI"] = "1"  # disables its telemetry
        import nncf

        batches = nncf.Dataset([batch.numpy() for batch in calibration])
        options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(calibration)}
        with redirect_stdout(sys.stderr):
            quantized = nncf.quantize(openvino.Core().read_model(onnx_path), batches, **options)
        yield (
            "openvino_int8",
            build_encoder(quantized, "bf16" if "bfloat16" in precisions else "f32"),
        )


def build_baselines(
    timed_encoder: TimedEncoder,
    pixels: Tensor,
    precisions: list[str],
    directory: str,
    calibration: Sequence[Tensor] = (),
) -> Encoders:
    """Yield the installed baselines, compiled for batches with the shape of `pixels`."""
    yield from _build_library_encoders(timed_encoder, precisions)
    runtimes: dict[str, Callable[..., Encoders]] = {
        "onnxruntime": _build_onnxruntime_encoders,
        "openvino": partial(_build_openvino_encoders, calibration=calibration),
    }
    installed = [name for name in runtimes if name in sys.modules or find_spec(name)]
    if not installed or not find_spec("onnxscript") or not pixels.is_cpu:
        return
    onnx_path = Path(directory, "float32.onnx")
    with redirect_stdout(io.StringIO()):
        torch.onnx.export(
            timed_encoder.image_module, (pixels,), onnx_path, input_names=["pixels"], dynamo=True
        )
    for name in installed:
        yield from runtimes[name](onnx_path, precisions)


@torch.no_grad()
def time_images(timed_encoder: TimedEncoder) -> Measurements:
    """Return seconds per image and the minimum cosine to float32, per runtime and precision."""
    device = timed_encoder.device
    (encoder,) = timed_encoder.build_backbone().image_encoders
    is_supported = {
        "float32": True,
        "tf32": has_tf32(device),
        "bfloat16": has_bfloat16(device),
        "int8": is_int8_available(device) and encoder.uses_fast_tower,
    }
    precisions = [precision for precision in is_supported if is_supported[precision]]
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(encoder.micro_batch_size, 3, 12, 12, generator=generator)
    pixels = functional.interpolate(noise, encoder.resolution, mode="bicubic").to(device)
    with tempfile.TemporaryDirectory() as directory, disable_reduced_precision(device):
        encoders = dict(
            [
                *build_baselines(timed_encoder, pixels, precisions, directory),
                *_build_utl_encoders(timed_encoder, precisions),
            ]
        )
        features = {name: encode(pixels).float() for name, encode in encoders.items()}
        seconds = time_interleaved(
            {name: partial(encoders[name], pixels) for name in encoders}, ROUND_COUNT
        )
    measurements = {}
    for name in encoders:
        cosines = torch.cosine_similarity(features[name], features["library_float32"])
        measurements[f"{name}_seconds"] = seconds[name] / len(pixels)
        measurements[f"{name}_cosine"] = float(cosines.min())
    return measurements
