"""Time `utl serve` and `utl review` on a directory with JPEG images in `train/` and `test/`.

    python benchmarks/serving.py DATA/domains/flowers [--only serve|review] [--precision auto]

Two thirds of the classes are known. The review images are copies of the test images with an index
appended to their bytes. They are not encoded: a temporary feature store holds the features of the
originals plus noise. Requires the extra `dev` and Chromium.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

import click
import torch
from playwright.sync_api import Page, sync_playwright
from timing import describe_machine, time_interleaved, time_once
from torch.nn import functional

from utl import OpenSetClassifier
from utl.cache.feature_extractor import FeatureExtractor
from utl.cache.file_hashes import MIN_FILE_AGE_SECONDS, hash_images
from utl.classifier.fitting.config import DEFAULT_BACKBONE
from utl.common.escaping import to_csv
from utl.common.files import get_cache_directory
from utl.encoders.backbone import Backbone
from utl.images.class_directories import read_classes
from utl.images.file_discovery import list_images
from utl.images.image_ref import ImageRef

CLIENT_COUNT = 16
REQUESTS_PER_CLIENT = 4
ROUND_COUNT = 20
NOISE_NORM = 0.2  # L2 norm of the noise; features have norm 1
# Returns the milliseconds until the next frame is drawn, and until the list is written.
ANNOTATE_SCRIPT = """async () => {
    const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const start = performance.now();
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "x", bubbles: true }));
    await frame();
    const shown = performance.now() - start;
    while (document.querySelector("#saved").textContent.startsWith("Saving")) await frame();
    return [shown, performance.now() - start];
}"""


@contextmanager
def run_server(*arguments: object) -> Iterator[str]:
    """Run a `utl` server command, and yield the URL that it prints."""
    command = [sys.executable, "-m", "utl", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def time_serve(model: Path, backbone: Backbone, images: list[ImageRef]) -> None:
    extractor = FeatureExtractor(backbone)
    opener = build_opener(ProxyHandler({}))
    bodies = [image.read_bytes() for image in images[: CLIENT_COUNT * REQUESTS_PER_CLIENT]]
    with run_server("serve", model) as url:

        def send_request(body: bytes) -> None:
            with opener.open(url, body) as response:  # raises on an HTTP error
                response.read()

        workloads = {
            "request": lambda: send_request(bodies[0]),
            "encoding": lambda: extractor.encode_uncached([ImageRef("image", data=bodies[0])]),
        }
        time_interleaved(workloads, 2)
        request, encoding = time_interleaved(workloads, ROUND_COUNT).values()
        click.echo(f"A request: {request:.3f} s, {request / encoding:.2f} times the encoding")
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            seconds = time_once(lambda: list(executor.map(send_request, bodies)))
        click.echo(
            f"{CLIENT_COUNT} clients: all {len(bodies)} succeeded, {len(bodies) / seconds:.1f}/s "
            f"(one client: {1 / request:.1f})"
        )


def write_review_images(
    directory: Path, backbone: Backbone, images: list[ImageRef], count: int
) -> None:
    """Write `count` review images, and set UTL_CACHE to a new store with their features."""
    features = FeatureExtractor(backbone).get_cached_features(images)[
        torch.arange(count) % len(images)
    ]
    (directory / "review").mkdir()
    for index, image in zip(range(count), cycle(images)):
        (directory / "review" / f"{index:07}.jpg").write_bytes(image.read_bytes() + b"%d" % index)
    time.sleep(MIN_FILE_AGE_SECONDS)
    (directory / "cache").mkdir()
    for entry in get_cache_directory().resolve().iterdir():  # such as the weights
        if entry.name not in ("features", "files"):
            (directory / "cache" / entry.name).symlink_to(entry)
    os.environ["UTL_CACHE"] = str(directory / "cache")
    hash_images(review_images := list_images(directory / "review"))
    for column, span in zip(
        FeatureExtractor(backbone).get_cache_fields(), backbone.spans, strict=True
    ):
        encoder_features = functional.normalize(features[:, span])
        noisy = encoder_features + NOISE_NORM * functional.normalize(
            torch.randn_like(encoder_features)
        )
        column.store.add(list(map(column.get_key, review_images)), functional.normalize(noisy))


def time_review(page: Page, model: Path, directory: Path, title: str) -> None:
    start = time.perf_counter()
    with run_server(
        "review", model, directory / "review", "-o", directory / "l.csv", "--no-browser"
    ) as url:
        page.goto(url)
        page.wait_for_selector(".tile", timeout=300_000)
        startup_seconds = time.perf_counter() - start
        render_ms, save_ms = zip(
            *(page.evaluate(ANNOTATE_SCRIPT) for _ in range(ROUND_COUNT)), strict=True
        )
    click.echo(
        f"{title}: the page opens in {startup_seconds:.1f} s. "
        f"An annotation renders in {median(render_ms):.0f} ms "
        f"(maximum {max(render_ms):.0f}), and is saved in {median(save_ms):.0f} ms."
    )


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--backbone", default=DEFAULT_BACKBONE)
@click.option("--precision", default="float32")
@click.option("--photos", "image_count", default=20_000)
@click.option("--only", type=click.Choice(["serve", "review"]))
def main(
    directory: Path, backbone: str, precision: str, image_count: int, only: str | None
) -> None:
    click.echo(describe_machine())
    loaded_backbone = Backbone.load(backbone, precision=precision)
    test = list_images(directory / "test")
    classes = list(read_classes(directory / "train").items())
    shots = {
        image: name
        for name, class_images in classes[: len(classes) * 2 // 3]
        for image in class_images
    }
    with TemporaryDirectory() as name:
        work_directory = Path(name)
        classifier = OpenSetClassifier(backbone=loaded_backbone).fit(
            list(shots), list(shots.values())
        )
        classifier.save(model := work_directory / "model.safetensors")
        if only != "review":
            time_serve(model, loaded_backbone, test)
        if only != "serve":
            write_review_images(work_directory, loaded_backbone, test, image_count)
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(
                    executable_path=shutil.which("chromium")
                ).new_page()
                time_review(page, model, work_directory, f"{image_count:,} images")
                annotated = list_images(work_directory / "review")[::2]
                rows = [(image.name, "decided") for image in annotated]
                (work_directory / "l.csv").write_text(to_csv([("path", "label"), *rows]))
                time_review(page, model, work_directory, "With half of them annotated")


if __name__ == "__main__":
    main()
