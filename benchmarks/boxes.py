"""Time `utl predict` on 10 boxes in each of 100 frames, beside the 1,000 crops as files."""

from __future__ import annotations

import csv
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import timing
from PIL import Image

from utl.cache.feature_extractor import FeatureExtractor
from utl.classifier.inputs.validation import find_images
from utl.encoders.backbone import Backbone
from utl.images.boxes import BOX_COLUMNS

BOXES_PER_FRAME = 10
BOX_SIDE = 144


def write_frames(directory: Path, frame_count: int, frame_size: Sequence[int]) -> None:
    """Write JPEG frames, the manifest `boxes.csv`, and each box as a JPEG in `crops/`."""
    rng = np.random.default_rng(0)
    width, height = frame_size
    (directory / "crops").mkdir()
    with (directory / "boxes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *BOX_COLUMNS])
        for frame_index in range(frame_count):
            texture = rng.integers(0, 256, (height // 8, width // 8, 3), np.uint8)
            frame = Image.fromarray(texture).resize((width, height))
            frame.save(directory / f"{frame_index}.jpg", quality=90)
            for box_index in range(BOXES_PER_FRAME):
                x, y = rng.integers([width - BOX_SIDE, height - BOX_SIDE]).tolist()
                box = (x, y, x + BOX_SIDE, y + BOX_SIDE)
                writer.writerow([f"{frame_index}.jpg", *box])
                frame.crop(box).save(directory / f"crops/{frame_index}_{box_index}.jpg", quality=90)


def encode_source(extractor: FeatureExtractor, source: Path) -> None:
    """Do all of a prediction but the head, which is the same for boxes and files."""
    extractor.encode_uncached(find_images(source))


@click.command(help=__doc__)
@click.option("--backbone", default="DINOv2-S/14", show_default=True)
@click.option("--frames", "frame_count", default=100, show_default=True)
@click.option("--size", "frame_size", type=(int, int), default=(1280, 720), show_default=True)
@click.option("--rounds", default=1, show_default=True)
@click.option("--clock", type=click.Choice(list(timing.CLOCKS)), default="wall", show_default=True)
def main(
    backbone: str, frame_count: int, frame_size: tuple[int, int], rounds: int, clock: str
) -> None:
    timing.clock = clock
    extractor = FeatureExtractor(Backbone.load(backbone))
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_frames(directory, frame_count, frame_size)
        extractor.encode_uncached(find_images(directory / "crops")[:8])  # builds the towers
        functions = {
            "boxes": partial(encode_source, extractor, directory / "boxes.csv"),
            "crops": partial(encode_source, extractor, directory / "crops"),
        }
        seconds = timing.time_interleaved(functions, rounds)
    click.echo(timing.describe_machine())
    click.echo(
        f"Boxes: {seconds['boxes']:.1f} s. Crops: {seconds['crops']:.1f} s. "
        f"Ratio: {seconds['boxes'] / seconds['crops']:.2f}."
    )


if __name__ == "__main__":
    main()
