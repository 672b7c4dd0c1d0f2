"""Export of a model to one ONNX file: preprocessing, encoders, head and threshold."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

import utl
from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.export.preprocessing_graph import build_preprocessing_graph
from utl.classifier.export.quantization import compute_logaddexp, drop_float64, quantize_graph
from utl.classifier.model import Model
from utl.common.errors import UTLError
from utl.common.files import check_writable, write_atomically
from utl.encoders.backbone import Backbone
from utl.images.boxes import Box
from utl.images.image_ref import ImageRef
from utl.images.transforms import CENTER_CROP

OPSET = 18  # the first whose Resize antialiases as Pillow does
IR_VERSION = 9  # the newest that onnxruntime 1.17 reads
OUTPUT_NAMES = ["nearest", "known", "score", "probabilities"]
TEST_IMAGE_SIZES = [(640, 480), (97, 301), (48, 48)]  # to downscale, to crop and to upscale
TOLERANCE = 0.02  # for a probability, and for a score in out-of-fold standard deviations
INT8_TOLERANCE = 0.5


class ExportModule(nn.Module):
    """Maps each encoder's pixels [1, 3, size, size] to the values of `OUTPUT_NAMES`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.encoders = nn.ModuleList(
            encoder.exportable() for encoder in model.backbone.image_encoders
        )

    def forward(self, *pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        features = [encoder(batch) for encoder, batch in zip(self.encoders, pixels, strict=True)]
        logits, scores = self.model.decide(self.model.backbone.join(features))
        is_known = scores >= self.model.metadata.threshold
        probabilities = self.model.compute_probabilities(logits)
        return logits.argmax(dim=1)[0], is_known[0], scores[0].float(), probabilities[0].float()


def export_onnx(model: Model, path: Path, int8: bool = False, fixed_size: bool = False) -> None:
    """Write the graph in float32 or int8, after verifying its outputs against `model`."""
    _check_replaceable(path)
    model.get_logit_factor()  # raises if the model has no probabilities
    encoder_models = [encoder.model for encoder in model.backbone.image_encoders]
    model = replace(model, backbone=Backbone(encoder_models, "cpu", "float32"))
    images = model.prepare_images(_generate_test_images(model.metadata.crop))
    features = FeatureExtractor(model.backbone).encode_uncached(images)
    with torch.no_grad():
        logits, scores = model.decide(features)  # this also builds the head before tracing
    content = serialize_graph(model, int8, fixed_size)
    inputs: list[Any] = [[image.array] for image in images]
    if fixed_size:
        configs = [encoder.preprocessing for encoder in model.backbone.image_encoders]
        inputs = [CENTER_CROP.load_pixels(image, configs) for image in images]
    _verify_outputs(content, model, inputs, model.compute_probabilities(logits), scores, int8)
    write_atomically(path, content)


def _check_replaceable(path: Path) -> None:
    check_writable(path)
    if path.exists() and path.resolve().suffix.lower() != ".onnx":
        raise UTLError(f"{path} exists and is not an .onnx file. Pass another path.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b"\x12\x03utl" not in file.read(16):  # the protobuf field `producer_name`
                raise UTLError(
                    f"{path} was not written by utl onnx. Remove it, or pass another path."
                )


def serialize_graph(model: Model, int8: bool, fixed_size: bool) -> bytes:
    """Return the content of the ONNX file, unverified."""
    configs = [encoder.preprocessing for encoder in model.backbone.image_encoders]
    preprocessing = build_preprocessing_graph(configs, fixed_size, model.metadata.crop)
    exported = _trace_model(model, [output.name for output in preprocessing.output])
    graph = exported.graph
    drop_float64(graph)
    if int8:
        quantize_graph(graph)
    # The preprocessing is prepended in place, because merging two graphs copies the weights.
    model_nodes = list(graph.node)
    preprocessing = onnx.compose.add_prefix_graph(
        preprocessing, "resize/", rename_inputs=False, rename_outputs=False
    )
    del graph.node[:], graph.input[:]
    graph.node.extend([*preprocessing.node, *model_nodes])
    graph.input.extend(preprocessing.input)
    for message in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.output):
        del message.metadata_props[:]  # PyTorch's stack traces, which contain local paths
    exported.producer_name = "utl"
    exported.producer_version = utl.__version__
    exported.ir_version = IR_VERSION
    properties: dict[str, Any] = {
        "labels": model.metadata.labels,
        "threshold": model.metadata.threshold,
        "levels": model.metadata.levels,
        "crop": model.metadata.crop,
    }
    if fixed_size:
        properties["inputs"] = {
            value.name: {
                "size": config.size,
                "scaled_size": config.scaled_size,
                "squash": config.squash,
                "interpolation": config.interpolation,
            }
            for value, config in zip(preprocessing.input, configs, strict=True)
        }
    onnx.helper.set_model_props(exported, {key: json.dumps(properties[key]) for key in properties})
    try:
        return exported.SerializeToString()
    except Exception as error:  # the exception type depends on protobuf's backend
        raise UTLError(
            f"{model.backbone.name} exceeds the 2 GB limit of an ONNX file. "
            "Export with --int8, or fit with a smaller backbone."
        ) from error


def _trace_model(model: Model, input_names: list[str]) -> onnx.ModelProto:
    sizes = [encoder.resolution for encoder in model.backbone.image_encoders]
    pixels = tuple(torch.zeros(1, 3, size, size) for size in sizes)
    try:
        with torch.no_grad():
            program = torch.onnx.export(
                ExportModule(model).eval(),
                pixels,
                input_names=input_names,
                output_names=OUTPUT_NAMES,
                opset_version=OPSET,
                dynamo=True,
                custom_translation_table={torch.ops.aten.logaddexp.default: compute_logaddexp},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UTLError(
            f"PyTorch cannot export the method {model.metadata.method} on {model.backbone.name} "
            f"({cause}). Its classifier must consist of tensor operations."
        ) from error
    assert program is not None
    return program.model_proto


def _generate_test_images(crop: Box | None) -> list[ImageRef]:
    """Return an image of noisy patches for each of `TEST_IMAGE_SIZES`, at the corner of `crop`."""
    margins = [(max(crop.ymin, 0), 0), (max(crop.xmin, 0), 0), (0, 0)] if crop else [(0, 0)] * 3
    rng = np.random.default_rng(0)
    images = []
    for width, height in TEST_IMAGE_SIZES:
        patches = Image.fromarray(rng.integers(20, 196, (6, 6, 3), dtype=np.uint8))
        noise = rng.integers(0, 40, (height, width, 3), dtype=np.uint8)
        pixels = np.asarray(patches.resize((width, height), Image.Resampling.BOX)) + noise
        images.append(ImageRef("test", np.pad(pixels, margins)))
    return images


def _verify_outputs(
    content: bytes,
    model: Model,
    inputs: list[Any],
    expected_probabilities: Tensor,
    expected_scores: Tensor,
    int8: bool,
) -> None:
    """Run the graph `content` on each image's `inputs`, and raise if its outputs differ."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors only
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        input_names = [value.name for value in session.get_inputs()]
        outputs = [
            session.run(["score", "probabilities"], dict(zip(input_names, arrays, strict=True)))
            for arrays in inputs
        ]
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise UTLError(
            f"onnxruntime cannot run the exported graph, so it was not written: {error}"
        ) from error
    assert model.out_of_fold_scores is not None
    scores = torch.tensor(np.stack([output[0] for output in outputs]))
    probabilities = torch.tensor(np.stack([output[1] for output in outputs]))
    score_scale = (0.1 * expected_scores.abs()).clamp_min(
        float(model.out_of_fold_scores.scores.std())
    )
    score_errors = (scores - expected_scores).abs() / score_scale
    errors = score_errors.maximum((probabilities - expected_probabilities).abs().amax(dim=1))
    # Quantization can shift one out-of-distribution image far, but a wrong graph shifts them all.
    is_within_tolerance = errors.min() <= INT8_TOLERANCE if int8 else errors.max() <= TOLERANCE
    if not is_within_tolerance:
        index = errors.argmax()
        fix = "Omit --int8" if int8 else "Upgrade onnxruntime"
        raise UTLError(
            f"The exported graph differs from the model (expected the score "
            f"{expected_scores[index]:.4g}, got {scores[index]:.4g}), so it was not written. "
            f"{fix}, or fit another method."
        )
