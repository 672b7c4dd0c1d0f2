"""The ONNX subgraph that resizes, crops and normalizes an image for each encoder."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from utl.common.errors import UTLError
from utl.images.boxes import MAX_COORDINATE, Box
from utl.images.transforms import MAX_ASPECT_RATIO, Preprocessing

# The attributes of ONNX's Resize that reproduce each Pillow filter.
RESIZE_ATTRIBUTES = {
    "bicubic": 'mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1',
    "bilinear": 'mode = "linear", antialias = 1, exclude_outside = 1',
    "nearest": 'mode = "nearest", nearest_mode = "round_prefer_ceil"',
}

# Slice clips the crop to the image.
CROP_NODES = """
    crop_start = Constant <value_ints = [{ymin}, {xmin}]> ()
    crop_end = Constant <value_ints = [{ymax}, {xmax}]> ()
    region = Slice (image, crop_start, crop_end)
"""
# An image beyond MAX_ASPECT_RATIO is center-cropped before resizing, to bound the memory use.
COMMON_NODES = f"""
    spatial_axes = Constant <value_ints = [2, 3]> ()
    first = Constant <value_ints = [0]> ()
    second = Constant <value_ints = [1]> ()
    two = Constant <value_int = 2> ()
    half = Constant <value_float = 0.5> ()
    min_value = Constant <value_float = 0.0> ()
    max_value = Constant <value_float = 255.0> ()
    aspect = Constant <value_int = {MAX_ASPECT_RATIO}> ()
    planes = Transpose <perm = [2, 0, 1]> (region)
    batch = Unsqueeze (planes, first)
    full = Cast <to = 1> (batch)
    full_sides = Shape <start = 2> (full)
    short = ReduceMin (full_sides)
    longest = Mul (short, aspect)
    middle_sides = Min (full_sides, longest)
    excess = Sub (full_sides, middle_sides)
    middle_start = Div (excess, two)
    middle_end = Add (middle_start, middle_sides)
    middle = Slice (full, middle_start, middle_end, spatial_axes)
"""
SQUARE_SIZE_NODES = """
    sides{n} = Constant <value_ints = [{scaled}, {scaled}]> ()
"""
PROPORTIONAL_SIZE_NODES = """
    scaled{n} = Constant <value_int = {scaled}> ()
    stretched{n} = Mul (middle_sides, scaled{n})
    sides{n} = Div (stretched{n}, short)
"""
# As in Pillow, each axis is resized in a separate pass that rounds and clips to 0..255.
RESIZE_AND_CROP_NODES = """
    height{n} = Gather (sides{n}, first)
    width{n} = Gather (sides{n}, second)
    narrow{n} = Resize <axes = [3], {filter}> ({source}, , , width{n})
    narrow_round{n} = Round (narrow{n})
    narrow_levels{n} = Clip (narrow_round{n}, min_value, max_value)
    small{n} = Resize <axes = [2], {filter}> (narrow_levels{n}, , , height{n})
    small_round{n} = Round (small{n})
    levels{n} = Clip (small_round{n}, min_value, max_value)
    size{n} = Constant <value_int = {size}> ()
    surplus{n} = Sub (sides{n}, size{n})
    surplus_float{n} = Cast <to = 1> (surplus{n})
    margin{n} = Mul (surplus_float{n}, half)
    margin_round{n} = Round (margin{n})
    start{n} = Cast <to = 7> (margin_round{n})
    end{n} = Add (start{n}, size{n})
    square{n} = Slice (levels{n}, start{n}, end{n}, spatial_axes)
"""
FIXED_SIZE_NODES = """
    first{n} = Constant <value_ints = [0]> ()
    planes{n} = Transpose <perm = [2, 0, 1]> (image{n})
    batch{n} = Unsqueeze (planes{n}, first{n})
    square{n} = Cast <to = 1> (batch{n})
"""
NORMALIZE_NODES = """
    mean{n} = Constant <value = float[3, 1, 1] {{{mean}}}> ()
    std{n} = Constant <value = float[3, 1, 1] {{{std}}}> ()
    centered{n} = Sub (square{n}, mean{n})
    pixels{n} = Div (centered{n}, std{n})
"""


def build_preprocessing_graph(
    configs: Sequence[Preprocessing], fixed_size: bool = False, crop: Box | None = None
) -> onnx.GraphProto:
    """Map `image`, uint8 [height, width, 3], to `pixels0`, `pixels1`, ..., each [1, 3, size, size].

    With `fixed_size`, the inputs are `image0`, `image1`, ..., each uint8 [size, size, 3], and the
    client applies `crop`.
    """
    region = (crop or Box(0, 0, MAX_COORDINATE, MAX_COORDINATE)).clip_to(
        (MAX_COORDINATE, MAX_COORDINATE)
    )
    body = "" if fixed_size else CROP_NODES.format(**region._asdict()) + COMMON_NODES
    fixed_inputs = []
    outputs = []
    for index, config in enumerate(configs):
        if fixed_size:
            template = FIXED_SIZE_NODES
        elif config.interpolation in RESIZE_ATTRIBUTES:
            size_nodes = SQUARE_SIZE_NODES if config.squash else PROPORTIONAL_SIZE_NODES
            template = size_nodes + RESIZE_AND_CROP_NODES
        else:
            raise UTLError(
                f"The backbone resizes with the filter {config.interpolation}, which ONNX does "
                "not support. Export with --fixed-size."
            )
        body += (template + NORMALIZE_NODES).format(
            n=index,
            source="full" if config.squash else "middle",
            scaled=config.scaled_size,
            size=config.size,
            filter=RESIZE_ATTRIBUTES.get(config.interpolation),
            mean=", ".join(f"{255 * value:f}" for value in config.mean),
            std=", ".join(f"{255 * value:f}" for value in config.std),
        )
        fixed_inputs.append(f"uint8[{config.size}, {config.size}, 3] image{index}")
        outputs.append(f"float[1, 3, {config.size}, {config.size}] pixels{index}")
    inputs = ", ".join(fixed_inputs) if fixed_size else "uint8[height, width, 3] image"
    return onnx.parser.parse_graph(f"pixels ({inputs}) => ({', '.join(outputs)}) {{{body}}}")
