"""Time each command and `OpenSetClassifier` on a small and a large input, in a new process.

The images are synthetic, so only time and memory are meaningful.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from timing import Measurements, get_peak_gigabytes, time_once

from utl.methods import get_installed_methods


class InputSize(NamedTuple):
    class_count: int
    shots: int  # training images per class, and test images per class
    feature_count: int  # feature vectors for `OpenSetClassifier`
    config_count: int  # configurations for `utl compare`, and episodes for `utl episodes`


SIZES = {"small": InputSize(5, 4, 10_000, 100), "large": InputSize(10, 16, 100_000, 1000)}
POOL_SIZES = (10_000, 100_000)

# The child reports its own peak memory, because getrusage would include the parent's.
MEMORY_REPORT_SOURCE = """
import atexit, os, shutil, sys
if os.path.exists("/proc/self/status"):
    atexit.register(shutil.copyfile, "/proc/self/status", "status")
"""
CLI_SOURCE = "from utl.cli.main import main; main()"
# Replaces the encoder by a random projection of 64 pixels, with a separate cache directory.
NO_OP_ENCODER_SOURCE = """
import torch
from utl.encoders.image_encoder import ImageEncoder
os.environ["UTL_CACHE"] += "-free"
projection = torch.randn(3 * 64, 4096, generator=torch.Generator().manual_seed(0))
ImageEncoder.tower = property(lambda self: lambda pixels, _: (
    pixels[..., 14::28, 14::28].flatten(1).cpu() @ projection[:, : self.dim]
))
"""
SINGLE_IMAGE_SOURCE = """
import torch
from utl.encoders.backbone import Backbone
backbone = Backbone.load(sys.argv[1], sys.argv[2], "auto")
for encoder in backbone.image_encoders:
    encoder.encode(torch.zeros(1, 3, encoder.resolution, encoder.resolution))
"""
ESTIMATOR_SOURCE = """
import numpy, utl
from utl.encoders.backbone import Backbone
backbone, count = Backbone.load(sys.argv[1], sys.argv[2], "auto"), int(sys.argv[3])
rng = numpy.random.default_rng(0)
labels = numpy.arange(count) % 10
features = rng.standard_normal((count, backbone.dim), numpy.float32)
for label in range(10):
    features[label::10] += rng.standard_normal(backbone.dim, numpy.float32)
names = dict(enumerate("cat dog oak car cup hat fox pen bed map".split()))
utl.OpenSetClassifier(backbone=backbone, names=names).fit(features, labels).predict(features)
"""
CLASS_NAMES = ("cat", "dog", "oak", "car", "cup", "hat", "fox", "pen", "bed", "map")


def write_image(path: Path, label: int, seed: int, size: tuple[int, int] = (640, 480)) -> None:
    """Write a noisy image of a polygon whose color and side count depend on `label`."""
    rng = np.random.default_rng([label, seed])
    side = min(size)
    background = Image.fromarray(rng.integers(0, 200, (9, 12, 3), dtype=np.uint8))
    image = background.resize(size, Image.Resampling.BILINEAR)
    circle = *(rng.uniform(0.35, 0.65, 2) * size), side * rng.uniform(0.2, 0.35)
    color = tuple(np.random.default_rng(label).integers(0, 230, 3).tolist())
    ImageDraw.Draw(image).regular_polygon(circle, 3 + label % 5, rng.uniform(0, 360), color)
    noise = rng.integers(0, 24, (size[1], size[0], 1), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(image) + noise).save(path, quality=85, compress_level=1)


def write_dataset(directory: Path, size: InputSize) -> Path:
    for label, class_name in enumerate(CLASS_NAMES[: size.class_count]):
        for index in range(2 * size.shots):
            subset = "train" if index < size.shots else "test"
            write_image(
                directory / subset / class_name / f"{index}.jpg", label, size.config_count + index
            )
    return directory


class CommandBenchmark:
    """Command timings. `fit_backbone` is used by `utl fit`, and `clip` by the experiments."""

    def __init__(self, directory: Path, fit_backbone: str, clip: str, device: str) -> None:
        self.directory = directory
        self.fit_backbone = fit_backbone
        self.device = device
        self.clip_options = ["--backbone", clip, "--device", device]
        self.measurements: Measurements = {}
        for size_name, size in SIZES.items():
            write_dataset(directory / size_name, size)

    def time_program(self, title: str, program: str, *arguments: object) -> None:
        def run_program() -> None:
            command = [sys.executable, "-c", MEMORY_REPORT_SOURCE + program, *map(str, arguments)]
            environment = {**os.environ, "UTL_CACHE": str(self.directory / "cache")}
            process = subprocess.run(
                command, cwd=self.directory, env=environment, capture_output=True
            )
            if process.returncode:
                raise RuntimeError(f"{title} failed:\n{process.stderr.decode()[-2000:]}")

        seconds = time_once(run_program)
        gigabytes = get_peak_gigabytes(self.directory / "status")
        self.measurements |= {f"{title}_seconds": seconds, f"{title}_gb": gigabytes}
        print(f"{title}: {seconds:.1f} s", file=sys.stderr)

    def time_command(self, title: str, *arguments: object) -> None:
        self.time_program(title, CLI_SOURCE, *arguments)

    def time_classifier(self, size_name: str) -> None:
        model = f"{size_name}.model"
        device_options = ["--device", self.device]
        fit_arguments = [
            "fit",
            f"{size_name}/train",
            "-o",
            model,
            "--backbone",
            self.fit_backbone,
            *device_options,
        ]
        self.time_command(f"fit_{size_name}_cold", *fit_arguments)
        self.time_command(f"fit_{size_name}_warm", *fit_arguments)
        model_arguments = [model, f"{size_name}/test", *device_options]
        self.time_command(f"predict_{size_name}", "predict", *model_arguments)
        self.time_command(f"predict_fast_{size_name}", "predict", *model_arguments, "--fast")
        self.time_command(f"predict_adapt_{size_name}", "predict", *model_arguments, "--adapt")
        self.time_command(
            f"evaluate_{size_name}", "evaluate", *model_arguments
        )  # caches features for the next two
        self.time_command(
            f"calibrate_{size_name}_warm", "calibrate", *model_arguments, "-o", "calibrated.model"
        )
        pool_options = ["--unlabelled", f"{size_name}/test", "-o", "unlabelled.model"]
        self.time_command(f"fit_unlabelled_{size_name}_warm", *fit_arguments, *pool_options)
        self.time_program(
            f"class_{size_name}",
            ESTIMATOR_SOURCE,
            self.fit_backbone,
            self.device,
            SIZES[size_name].feature_count,
        )

    def time_single_images(self) -> None:
        """Time single-image commands. Needs the model from `time_classifier("small")`."""
        self.time_command("help", "--help")
        self.time_program(
            "torch_and_one_image", SINGLE_IMAGE_SOURCE, self.fit_backbone, self.device
        )
        for title, file, size in [
            ("predict", "12.jpg", (4000, 3000)),
            ("predict_100_megapixels", "100.png", (12_500, 8000)),
        ]:
            write_image(self.directory / file, 0, 0, size)
            self.time_command(title, "predict", "small.model", file, "--device", self.device)
        self.time_command("onnx", "onnx", "small.model", "-o", "small.onnx")
        self.time_command(
            "onnx_int8", "onnx", "small.model", "-o", "small.onnx", "--int8", "--fixed-size"
        )

    def time_unlabelled_pools(self) -> None:
        """Time `utl fit` with large unlabelled pools, on an empty and on a warm feature store."""
        for pool_size in POOL_SIZES:
            (self.directory / f"{pool_size}").mkdir()
            for index in range(pool_size):
                path = self.directory / f"{pool_size}" / f"{index}.jpg"
                write_image(path, index % 20, pool_size + index, (64, 48))
            fit_arguments = [
                "fit",
                "large/train",
                "--unlabelled",
                pool_size,
                "-o",
                model := "unlabelled.model",
            ]
            fit_arguments += ["--backbone", self.fit_backbone, "--device", self.device]
            for store_state in ("cold", "warm"):
                self.time_program(
                    f"pile_{pool_size}_{store_state}_without_encoder",
                    NO_OP_ENCODER_SOURCE + CLI_SOURCE,
                    *fit_arguments,
                )
            self.measurements[f"pile_{pool_size}_model_mb"] = (
                self.directory / model
            ).stat().st_size / 1e6

    def time_experiments(self, size_name: str) -> None:
        shots = SIZES[size_name].shots
        runs_directory = self.directory / f"{size_name}-runs"
        self.time_command(
            f"encode_{size_name}", "encode", size_name, "--shots", shots, *self.clip_options
        )
        self.time_command(
            f"export_{size_name}", "export", size_name, shots, "-o", f"{size_name}.json"
        )
        self.time_command(
            f"bench_{size_name}",
            "bench",
            size_name,
            shots,
            "--split",
            0,
            "--output",
            runs_directory,
            *self.clip_options,
        )
        result = next(runs_directory.rglob("results.json"))
        self.time_command(f"explain_{size_name}", "explain", result.parent, "--device", self.device)
        bench = ["bench", size_name, shots, "--split", 0, "--method", "utl+", *self.clip_options]
        self.time_command(f"bench_plus_{size_name}", *bench, "--output", runs_directory)
        self.time_command(
            f"bench_plus_unlabelled_{size_name}",
            *bench,
            "--output",
            runs_directory,
            "--unlabelled",
            "test",
        )
        plot_options = ["--curves", "curves.png", "--histograms", "histograms.png"]
        self.time_command(
            f"compare_with_curves_{size_name}", "compare", runs_directory, "--cost", *plot_options
        )
        episodes = [
            "episodes",
            "large",
            1,
            "--episodes",
            SIZES[size_name].config_count,
            "--output",
            runs_directory,
        ]
        self.time_command(
            f"episodes_{size_name}", *episodes, "--method", "prototypes", *self.clip_options
        )
        content = json.loads(result.read_text())
        for index in range(SIZES[size_name].config_count):
            content["settings"]["OPTIM.LR"] = index + 1.0
            copy_path = self.directory / f"{size_name}-sweep" / str(index) / result.name
            copy_path.parent.mkdir(parents=True)
            copy_path.write_text(json.dumps(content))
        self.time_command(f"compare_{size_name}", "compare", f"{size_name}-sweep")

    def time_methods(self, methods: Sequence[str], coop: Path | None) -> None:
        """Time one split of the small data set per method, also through Dassl if `coop` is set."""
        for method in methods or get_installed_methods():
            arguments = ["bench", "small", SIZES["small"].shots, "--split", 0, "--method", method]
            arguments += self.clip_options
            try:
                self.time_command(
                    f"{method}_cold", *arguments, "--output", "cold"
                )  # fills the caches
                self.time_command(f"{method}_through_bench", *arguments, "--output", "bench")
                if coop:
                    arguments += ["--coop", coop.absolute()]
                    self.time_command(f"{method}_through_dassl", *arguments, "--output", "dassl")
                    del self.measurements[f"{method}_through_dassl_gb"]  # it runs in a subprocess
            except RuntimeError as error:  # continue with the remaining methods
                print(error, file=sys.stderr)

    def time_servers(self) -> None:
        """Time `utl serve` and `utl review`. `serving.py` prints the results."""
        script = Path(__file__).with_name("serving.py")
        arguments = [script, self.directory / "large", "--backbone", self.fit_backbone]
        environment = {**os.environ, "UTL_CACHE": str(self.directory / "cache")}
        subprocess.run([sys.executable, *map(str, arguments)], env=environment, stdout=sys.stderr)

    def time_all_commands(self) -> None:
        for size_name in reversed(SIZES):  # episodes use the cached features of "large"
            self.time_classifier(size_name)
            self.time_experiments(size_name)
        self.time_single_images()
