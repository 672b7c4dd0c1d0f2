"""Time training steps, image encoding and whole commands on a CUDA device, beside their peers."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import click
import numpy as np
import open_clip
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from utl.cache.feature_extractor import FeatureExtractor
from utl.data.benchmarks import get_benchmark
from utl.encoders.backbone import Backbone
from utl.images.file_discovery import list_images
from utl.methods.utl import UTL
from utl.training import step
from utl.training.batched_step import BatchedStepRunner
from utl.training.overrides import build_run_configs

TIMED_STEP_COUNT = 40
JPEG_COUNT = 12_000
JPEG_SIZE = (500, 375)  # ImageNet's most common size
SPLITS = range(5)


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / repeat_count


def time_steps(backbone_name: str, root: str) -> dict[str, float]:
    """Return milliseconds per run and step of `utl` on Tiny-ImageNet, in float32."""
    (config,) = build_run_configs([UTL], {"MODEL.BACKBONE.NAME": backbone_name})
    extractor = FeatureExtractor(config.load_backbone())
    tasks = get_benchmark("tinyimagenet").make_tasks(root, SPLITS, [16], [1])
    states = [config.create_training_state(config.build_problem(task, extractor)) for task in tasks]
    steps = [state.next_step for state in states if state.next_step]

    def time_batch(run_count: int) -> float:
        runner = BatchedStepRunner() if run_count > 1 else step.StepRunner()
        measure_seconds(lambda: runner.run_step(steps[:run_count]), 5)
        seconds = measure_seconds(lambda: runner.run_step(steps[:run_count]), TIMED_STEP_COUNT)
        return 1000 * seconds / run_count

    return {f"{count} in a batch": time_batch(count) for count in (1, len(steps))}


def write_jpegs(directory: Path) -> None:
    """Write textured JPEGs of about 100 KB, each with a different trailer and thus hash."""
    rng = np.random.default_rng(0)
    (directory / "class").mkdir()
    contents = []
    for _ in range(50):
        coarse = Image.fromarray(rng.integers(0, 200, (30, 40, 3), np.uint8)).resize(JPEG_SIZE)
        noise = rng.integers(0, 24, (*JPEG_SIZE[::-1], 3), np.uint8)
        Image.fromarray(np.asarray(coarse) // 2 + noise).save(directory / "base.jpg", quality=95)
        contents.append((directory / "base.jpg").read_bytes())
    (directory / "base.jpg").unlink()
    for index in range(JPEG_COUNT):
        content = contents[index % len(contents)] + str(index).encode()
        (directory / "class" / f"{index}.jpg").write_bytes(content)


def time_encoding(backbone_name: str) -> dict[str, float]:
    """Return images per second from JPEG files to features, for ViT-B/16."""
    rates: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as directory:
        write_jpegs(Path(directory))
        for precision in ("float32", "tf32", "bfloat16"):
            rates |= _time_feature_store(backbone_name, precision, Path(directory))
        model, _, transform = open_clip.create_model_and_transforms(
            "ViT-B-16-quickgelu", precision="pure_fp16", device="cuda"
        )
        dataset = ImageFolder(directory, transform)
        loader = DataLoader(dataset, 256, num_workers=os.cpu_count() or 1, pin_memory=True)

        @torch.inference_mode()
        def encode(pixels: torch.Tensor) -> torch.Tensor:
            return model.encode_image(pixels.cuda(non_blocking=True).half(), normalize=True)

        encode(torch.zeros(256, 3, 224, 224))
        seconds = measure_seconds(lambda: torch.cat([encode(pixels) for pixels, _ in loader]).cpu())
    return rates | {"DataLoader with open_clip, float16": JPEG_COUNT / seconds}


def _time_feature_store(backbone_name: str, precision: str, directory: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, UTL_CACHE=cache):
        extractor = FeatureExtractor(Backbone.load(backbone_name, "cuda", precision))
        (encoder,) = extractor.backbone.image_encoders
        pixels = torch.randint(256, (256, 224, 224, 3), dtype=torch.uint8, device="cuda")
        encoder.encode_uint8(pixels)
        encoder_seconds = measure_seconds(lambda: encoder.encode_uint8(pixels), 3)
        images = list_images(directory)[: JPEG_COUNT // (4 if precision == "float32" else 1)]
        store_seconds = measure_seconds(lambda: extractor.populate_cache(images))
    return {
        f"encoder alone, {precision}": len(pixels) / encoder_seconds,
        f"files to store, {precision}": len(images) / store_seconds,
    }


def time_commands(backbone_name: str, root: str, coop: Path | None) -> dict[str, float]:
    """Return wall seconds of `utl bench tinyimagenet 16`, each in a new process."""
    variants = {
        "five splits, first run": [],
        "five splits, warm store": [],
        "five splits, fresh crops, bfloat16": ["--precision", "bfloat16", "INPUT.CROPS", "-1"],
    }
    if coop:
        variants["one split, CoOp's trainer"] = [f"--coop={coop}", "--trainer=CoOp", "--split=0"]
    seconds = {}
    for title, options in variants.items():
        with tempfile.TemporaryDirectory() as output:
            command = [sys.executable, "-m", "utl", "bench", "tinyimagenet", "16", "--root", root]
            command += ["--backbone", backbone_name, "--output", output, *options]
            start_time = time.perf_counter()
            subprocess.run(command, check=True, stdout=sys.stderr)
            seconds[title] = time.perf_counter() - start_time
    return seconds


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["steps", "encoding", "commands"]))
@click.option("--backbone", default="ViT-B/16", help="ViT-B/16, or a weights file of its shape.")
@click.option("--root", envvar="DATA", default="", help="The data root with Tiny-ImageNet.")
@click.option("--coop", type=Path, help="A CoOp clone, whose own trainer is timed too.")
def main(parts: tuple[str, ...], backbone: str, root: str, coop: Path | None) -> None:
    functions: dict[str, Callable[[], dict[str, float]]] = {
        "commands": lambda: time_commands(backbone, root, coop),
        "steps": lambda: time_steps(backbone, root),
        "encoding": lambda: time_encoding(backbone),
    }
    for part in parts or functions:
        report = {part: functions[part](), "device": torch.cuda.get_device_name()}
        click.echo(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
