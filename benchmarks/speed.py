"""Time UTL's training step and encoders against baselines. No data set is needed."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import data_loading
import scaling
import timing
from commands import SIZES, CommandBenchmark, write_dataset
from encoders import BATCH_SIZE, SPLIT_COUNT, PromptBenchmark, measure_peak_flops
from prediction import time_prediction
from runtimes import RUNTIMES, time_images
from tabulate import tabulate
from timed_encoder import TimedEncoder
from timing import Measurements, describe_machine

from utl.classifier.fitting.config import DEFAULT_BACKBONE
from utl.cli.main import configure_process
from utl.cli.options import DIRECTORY_PATH, report_errors
from utl.encoders.devices import select_device
from utl.encoders.registry import OPENAI_ENCODERS, parse_backbone_name
from utl.encoders.runtime import PRECISIONS

ENCODER_PARTS = ("step", "text", "images")
DEFAULT_PARTS = (*ENCODER_PARTS, "feed", "folder")
COMMAND_PARTS = ("commands", "piles", "methods", "web")
PARTS = (*DEFAULT_PARTS, "scale", *COMMAND_PARTS)
# (ratio key, workload title, baseline title, baseline time key, UTL time key)
RATIOS = [
    ("step", "TINY training step", "reference", "plain_step", "fast_step"),
    ("batched_step", "The same, five splits at once", "reference", "plain_step", "batched_step"),
    (
        "cut_step",
        "TINY training step",
        "cached features, truncated prompts",
        "cut_step",
        "fast_step",
    ),
    ("text", "1,000 names, with gradient", "77 tokens, in chunks", "plain_text", "fast_text"),
    ("image", "One image, float32", "the library", "library_float32", "utl_float32"),
    (
        "bfloat16",
        "One image, bfloat16",
        "the library in float32",
        "library_float32",
        "utl_bfloat16",
    ),
    ("int8", "One image, int8", "the library in float32", "library_float32", "utl_int8"),
    ("best_peer_image", "One image, float32", "fastest baseline", "peer_float32", "utl_float32"),
    (
        "best_peer_bfloat16",
        "One image, bfloat16",
        "fastest baseline",
        "peer_bfloat16",
        "utl_bfloat16",
    ),
    ("best_peer_int8", "One image, int8", "the fastest in any precision", "peer_int8", "utl_int8"),
    ("folder", "One image, with --fast", "the fastest, not in int8", "folder_peer", "folder_fast"),
    *(
        (
            name,
            f"Loading a JPEG, {image_set}, {cores} cores",
            "DataLoader",
            f"peer_{name}",
            f"utl_{name}",
        )
        for image_set in data_loading.IMAGE_SETS
        for cores in data_loading.CORE_COUNTS
        for name in [f"feed_{image_set}_{cores}"]
    ),
    ("cold_job", "TINY job, empty store", "CoOp", "coop_job", "cold_job"),
    ("warm_job", "TINY job, warm store", "CoOp", "coop_job", "warm_job"),
    ("fresh_job", "TINY job, fresh crops", "CoOp", "coop_job", "fresh_job"),
]
STEP_COUNT = 500
TEST_IMAGE_COUNT = 10_000
SUPPORT_IMAGE_COUNT = 80 * 16  # the five splits have 80 distinct known classes


def estimate_job_seconds(measurements: Measurements) -> Measurements:
    """Return the time of five splits at 16 shots, extrapolated from step and image timings."""
    image = measurements["utl_float32_seconds"]
    training = SPLIT_COUNT * STEP_COUNT * measurements["batched_step_seconds"]
    coop = (
        STEP_COUNT * measurements["coop_step_seconds"]
        + TEST_IMAGE_COUNT * measurements["library_float32_seconds"]
    )
    return {
        "coop_job_seconds": SPLIT_COUNT * coop,
        "warm_job_seconds": training,
        "cold_job_seconds": training + (TEST_IMAGE_COUNT + SUPPORT_IMAGE_COUNT) * image,
        "fresh_job_seconds": training
        + (TEST_IMAGE_COUNT + SPLIT_COUNT * STEP_COUNT * BATCH_SIZE) * image,
    }


def time_image_encoders(encoders: Sequence[TimedEncoder]) -> Measurements:
    """Return totals over all encoders. A baseline may use the same or a higher precision."""
    per_encoder = [time_images(encoder) for encoder in encoders]
    measurements = {}
    for key in per_encoder[0]:
        if all(key in timings for timings in per_encoder):
            values = [timings[key] for timings in per_encoder]
            measurements[key] = sum(values) if key.endswith("_seconds") else min(values)
    baseline_seconds: list[float] = []
    for precision in PRECISIONS:
        keys = [f"{runtime}_{precision}_seconds" for runtime in RUNTIMES if runtime != "utl"]
        baseline_seconds += [measurements[key] for key in keys if key in measurements]
        measurements[f"peer_{precision}_seconds"] = min(baseline_seconds)
    return measurements


def time_encoders(encoders: Sequence[TimedEncoder], parts: Sequence[str]) -> Measurements:
    first_encoder = encoders[0]
    measurements = Measurements()
    if "images" in parts:
        measurements |= time_image_encoders(encoders)
    if len(encoders) == 1 and first_encoder.name in OPENAI_ENCODERS:
        benchmark = PromptBenchmark(first_encoder)
        if "step" in parts:
            measurements |= benchmark.time_step()
        if "text" in parts:
            measurements |= benchmark.time_text_encoder()
        if "images" in parts and "visual.class_embedding" in first_encoder.weights:
            token_count = len(first_encoder.weights["visual.positional_embedding"])
            measurements["image_flop"] = first_encoder.count_flops(token_count, 1, "visual.")
        if {"step", "images", "scale"} <= set(parts):
            measurements |= estimate_job_seconds(measurements | benchmark.time_coop_step())
    return measurements


def add_ratios(measurements: Measurements) -> None:
    for ratio, _, _, baseline_key, utl_key in RATIOS:
        if f"{utl_key}_seconds" in measurements:
            measurements[f"{ratio}_speedup"] = (
                measurements[f"{baseline_key}_seconds"] / measurements[f"{utl_key}_seconds"]
            )
        if flop := measurements.get(f"{ratio}_flop"):
            rate = flop / measurements[f"{utl_key}_seconds"]
            measurements[f"{ratio}_share"] = rate / measurements["product_flop_per_second"]


def _format_seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 100 else f"{value:.3g} s"


def render_ratios(measurements: Measurements) -> str:
    rows = [
        [
            workload,
            baseline_title,
            *(_format_seconds(measurements[f"{name}_seconds"]) for name in (baseline_key, utl_key)),
            f"{measurements[f'{ratio}_speedup']:.3g}x",
            f"{peak_fraction:.0%}" if (peak_fraction := measurements.get(f"{ratio}_share")) else "",
        ]
        for ratio, workload, baseline_title, baseline_key, utl_key in RATIOS
        if f"{ratio}_speedup" in measurements
    ]
    table = tabulate(rows, ["Workload", "Baseline", "Baseline time", "UTL", "Speed-up", "Of peak"])
    rate = measurements["product_flop_per_second"] / 1e9
    return f"{table}\n\nPeak matmul rate: {rate:.0f} GFLOP/s. TINY jobs are extrapolated."


def render_runtimes(measurements: Measurements) -> str:
    def format_cell(name: str) -> str:
        if f"{name}_seconds" not in measurements:
            return "-"
        return f"{1 / measurements[f'{name}_seconds']:.1f} ({measurements[f'{name}_cosine']:.4f})"

    rows = [
        [title, *(format_cell(f"{runtime}_{precision}") for precision in PRECISIONS)]
        for runtime, title in RUNTIMES.items()
    ]
    table = tabulate(rows, ["Images/s (minimum cosine)", *PRECISIONS])
    return f"{table}\n\n-: not installed, or not supported by this runtime or device."


def render_prediction(measurements: Measurements) -> str:
    names = [key.removesuffix("_same") for key in measurements if key.endswith("_same")]
    rows = [
        [
            name.removeprefix("folder_"),
            1 / measurements[f"{name}_seconds"],
            measurements[f"{name}_same"],
        ]
        for name in names
    ]
    titles = [
        f"{measurements['folder_photos']:.0f} images",
        "Images/s",
        "Agreement with default, %",
    ]
    return tabulate(rows, titles, floatfmt=".1f")


def render_tasks(measurements: Measurements) -> str:
    names = [key.removesuffix("_seconds") for key in measurements if key.endswith("_seconds")]
    rows = [
        [
            name.replace("_", " "),
            _format_seconds(measurements[f"{name}_seconds"]),
            measurements.get(f"{name}_gb"),
        ]
        for name in names
    ]
    sizes = [f"{key}: {value:.1f}" for key, value in measurements.items() if key.endswith("_mb")]
    return "\n".join([tabulate(rows, ["Task", "Time", "Peak GB"], floatfmt=".2f"), *sizes])


@click.command(help=__doc__)
@click.option(
    "--backbone", help="Named encoders.  [default: ViT-B/16; for classifiers, the default pair]"
)
@click.option("--device", default="cpu", show_default=True)
@click.option(
    "--random-weights",
    is_flag=True,
    help="Use random weights, and skip the parts that fit a model.",
)
@click.option(
    "--photos",
    "image_directories",
    type=DIRECTORY_PATH,
    multiple=True,
    help="Directory with train/ and test/, for --part folder. Repeatable.  [default: synthetic]",
)
@click.option(
    "--part", "parts", type=click.Choice(PARTS), multiple=True, help="Run only this part."
)
@click.option("--all", "run_all", is_flag=True, help="Run all parts.")
@click.option("--method", "methods", multiple=True, help="With --all: time only this method.")
@click.option(
    "--coop",
    type=DIRECTORY_PATH,
    envvar="COOP",
    help="With --all: a checkout, for runs through Dassl.",
)
@click.option("--clock", type=click.Choice(list(timing.CLOCKS)), default="wall", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print the measurements as JSON.")
@report_errors()
def main(
    backbone: str | None,
    device: str,
    random_weights: bool,
    image_directories: Sequence[Path],
    parts: Sequence[str],
    run_all: bool,
    methods: Sequence[str],
    coop: Path | None,
    clock: str,
    as_json: bool,
) -> None:
    configure_process()
    default_parts = DEFAULT_PARTS[:-1] if random_weights else DEFAULT_PARTS
    parts = PARTS if run_all else parts or default_parts
    name = backbone or "ViT-B/16"
    if random_weights and not set(parts) <= set(default_parts):
        raise click.UsageError(
            f"--random-weights supports only --part {', '.join(default_parts)}, "
            f"got {', '.join(parts)}. Remove --random-weights."
        )
    torch_device = select_device(device)
    backbone_sources = parse_backbone_name(name)
    if any(source.kind != "named" for source in backbone_sources):
        raise click.UsageError(f"--backbone must be a named encoder such as ViT-B/16, got {name}.")
    timing.clock = clock
    clip = (
        backbone_sources[0].target if backbone_sources[0].target in OPENAI_ENCODERS else "ViT-B/16"
    )
    measurements = {"product_flop_per_second": measure_peak_flops(torch_device)}
    tasks: Measurements = {}
    if set(parts) & set(ENCODER_PARTS):
        encoders = [
            TimedEncoder(source.target, torch_device, random_weights) for source in backbone_sources
        ]
        measurements |= time_encoders(encoders, parts)
    if "feed" in parts:
        measurements |= data_loading.time_data_loading()
    if "scale" in parts:
        tasks |= scaling.time_large_class_counts(clip, device) | scaling.time_large_store()
    with tempfile.TemporaryDirectory() as work_directory:
        if "folder" in parts:
            directories = image_directories or [
                write_dataset(Path(work_directory, "images"), SIZES["large"])
            ]
            measurements |= time_prediction(
                directories, backbone or DEFAULT_BACKBONE, device, bool(image_directories)
            )
        if set(parts) & set(COMMAND_PARTS):
            commands = CommandBenchmark(
                Path(work_directory), backbone or DEFAULT_BACKBONE, clip, device
            )
            if "commands" in parts:
                commands.time_all_commands()
            if "piles" in parts:
                commands.time_unlabelled_pools()
            if "methods" in parts:
                commands.time_methods(methods, coop)
            if "web" in parts:
                commands.time_servers()
            tasks |= commands.measurements
    add_ratios(measurements)

    machine = describe_machine(str(torch_device))
    if as_json:
        click.echo(json.dumps({**measurements, **tasks, "backbone": name, "machine": machine}))
        return
    click.echo(f"{name}. {machine}")
    if set(parts) & set(DEFAULT_PARTS):
        click.echo(f"\n{render_ratios(measurements)}")
    if "images" in parts:
        click.echo(f"\n{render_runtimes(measurements)}")
    if "folder" in parts:
        click.echo(f"\n{render_prediction(measurements)}")
    if tasks:
        click.echo(f"\n{render_tasks(tasks)}")


if __name__ == "__main__":
    main()
