"""ONNX graph rewrites: removal of float64, which small runtimes lack, and int8 quantization."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnxscript import opset18 as op
from scipy.linalg import hadamard

MIN_TENSOR_SIZE = 8192  # a tensor with fewer elements stays in float32
BLOCK_SIZE = 16
ROTATION = (hadamard(BLOCK_SIZE) / BLOCK_SIZE**0.5).astype(np.float32)

# An int8 matmul of x [batch, tokens, width], with one scale per token. A block-wise Hadamard
# rotation, which the weight inverts, first spreads outlier channels over their block.
INT8_MATMUL = onnx.parser.parse_graph(f"""
    product (float x, float rotation, int8 weight, float scales) => (float y) {{
        last = Constant <value_ints = [-1]> ()
        in_blocks = Constant <value_ints = [-1, {BLOCK_SIZE}]> ()
        epsilon = Constant <value_float = 1e-12> ()
        step = Constant <value_float = {1 / 127}> ()
        zero_point = Constant <value = uint8 {{128}}> ()
        shape = Shape (x)
        blocks = Reshape (x, in_blocks)
        rotated_blocks = MatMul (blocks, rotation)
        rotated = Reshape (rotated_blocks, shape)
        magnitudes = Abs (rotated)
        largest = ReduceMax (magnitudes, last)
        scale = Max (largest, epsilon)
        fractions = Div (rotated, scale)
        quantized = QuantizeLinear (fractions, step, zero_point)
        integers = MatMulInteger (quantized, weight, zero_point)
        floats = Cast <to = 1> (integers)
        scaled = Mul (floats, scales)
        y = Mul (scaled, scale)
    }}
""")


def compute_logaddexp(first: Any, second: Any) -> Any:
    """A stable logaddexp. With the exporter's log of a sum, confident scores tie in float32."""
    return op.Add(op.Max(first, second), op.Softplus(op.Neg(op.Abs(op.Sub(first, second)))))


def drop_float64(graph: onnx.GraphProto) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == TensorProto.DOUBLE:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
    for value in graph.value_info:
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def quantize_graph(graph: onnx.GraphProto) -> None:
    """Run the matmuls over image tokens in int8, and store other large tensors in float16."""
    large_tensors = {
        tensor.name: tensor
        for tensor in graph.initializer
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) >= MIN_TENSOR_SIZE
    }
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in graph.value_info
    }
    initializers = [tensor for tensor in graph.initializer if tensor.name not in large_tensors]
    nodes = []
    pixel_values = {value.name for value in graph.input}  # the patch embedding stays in float
    for index, node in enumerate(graph.node):
        if node.op_type in ("Slice", "Reshape", "Transpose") and node.input[0] in pixel_values:
            pixel_values.update(node.output)
        weight = large_tensors.get(node.input[1]) if node.op_type == "MatMul" else None
        shape = shapes.get(node.input[0], []) if weight and len(weight.dims) == 2 else []
        is_token_matmul = len(shape) == 3 and shape[1] != 1 and shape[2] % BLOCK_SIZE == 0
        if not is_token_matmul or node.input[0] in pixel_values:
            nodes.append(node)
            continue
        prefix = f"int8_{index}/"
        matmul_nodes = onnx.compose.add_prefix_graph(INT8_MATMUL, prefix).node
        matmul_nodes[-1].output[:] = node.output
        nodes += [onnx.helper.make_node("Identity", node.input[:1], [f"{prefix}x"]), *matmul_nodes]
        for name, array in _quantize_weight(numpy_helper.to_array(weight)).items():
            initializers.append(numpy_helper.from_array(array, prefix + name))
    used_names = {name for node in nodes for name in node.input}
    for name in sorted(large_tensors.keys() & used_names):
        array = numpy_helper.to_array(large_tensors[name]).astype(np.float16)
        initializers.append(numpy_helper.from_array(array, f"{name}/half"))
        cast = onnx.helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT)
        nodes.insert(0, cast)
    del graph.node[:], graph.initializer[:]
    graph.node.extend(nodes)
    graph.initializer.extend(initializers)


def _quantize_weight(weight: np.ndarray) -> dict[str, np.ndarray]:
    """Return the constants of `INT8_MATMUL` for `weight` [inputs, outputs]."""
    weight = (ROTATION.T @ weight.reshape(-1, BLOCK_SIZE, weight.shape[1])).reshape(weight.shape)
    # Without VNNI, a CPU sums two adjacent products in int16, which must not overflow.
    max_pair_sums = np.abs(weight[::2] + weight[1::2]).max(axis=0)
    scales = np.maximum(max_pair_sums, np.abs(weight).max(axis=0)).clip(min=1e-12) / 127
    quantized = (weight / scales).round().astype(np.int8)
    return {"rotation": ROTATION, "weight": quantized, "scales": scales / 127}
