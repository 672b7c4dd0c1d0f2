"""Bounding boxes, in pixels of the upright image."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from utl.common.errors import UTLError
from utl.common.escaping import to_printable

BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
MAX_COORDINATE = 2**31 - 1


class Box(NamedTuple):
    """The pixels with xmin <= x < xmax and ymin <= y < ymax. The origin is the top left corner."""

    xmin: int
    ymin: int
    xmax: int
    ymax: int

    @classmethod
    def parse_values(cls, values: str | Iterable[Any]) -> Self:
        """Round four numbers, or the text XMIN,YMIN,XMAX,YMAX, to a box that is not empty."""
        items = values.split(",") if isinstance(values, str) else list(values)
        text = to_printable(",".join(map(str, items)))
        try:
            numbers = [float(item) for item in items]
            box = cls(*(math.floor(number + 0.5) for number in numbers))
        except (TypeError, ValueError, OverflowError):
            raise UTLError(f"Expected a box as XMIN,YMIN,XMAX,YMAX, got '{text}'.") from None
        if max(map(abs, box)) > MAX_COORDINATE:
            raise UTLError(f"The box {text} has a coordinate beyond {MAX_COORDINATE:,}.")
        if max(numbers) <= 1 and not all(number.is_integer() for number in numbers):
            raise UTLError(f"The box {text} has fractions of the image size. Convert to pixels.")
        if box.shorter_side <= 0:
            raise UTLError(f"The box {text} is empty. Expected xmin < xmax and ymin < ymax.")
        return box

    @property
    def shorter_side(self) -> int:
        return min(self.xmax - self.xmin, self.ymax - self.ymin)

    def clip_to(self, size: tuple[int, int]) -> Box:
        """Return the part inside an image of `size` (width, height). Raise if there is none."""
        width, height = size
        clipped = Box(
            max(self.xmin, 0), max(self.ymin, 0), min(self.xmax, width), min(self.ymax, height)
        )
        if clipped.shorter_side <= 0:
            raise UTLError(f"The box {self} is outside the image of {width} x {height} pixels.")
        return clipped

    def scale_to(self, size: tuple[int, int], new_size: tuple[int, int]) -> Box:
        """Return the box, of at least one pixel, after a resize from `size` to `new_size`."""
        factors = [new_side / side for side, new_side in zip(size, new_size, strict=True)] * 2
        xmin, ymin, xmax, ymax = (round(x * f) for x, f in zip(self, factors, strict=True))
        xmin = min(xmin, new_size[0] - 1)
        ymin = min(ymin, new_size[1] - 1)
        return Box(xmin, ymin, max(xmax, xmin + 1), max(ymax, ymin + 1))

    def __str__(self) -> str:
        return ",".join(map(str, self))
