"""`utl bench`, `utl episodes`, `utl encode` and `utl dassl`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from utl.cli.options import (
    ALLOW_NEGATIVE_NUMBERS,
    DIRECTORY_PATH,
    FILE_PATH,
    SEED_RANGE,
    backbone_options,
    combine_decorators,
    format_option,
    get_backbone_overrides,
    names_option,
    outliers_option,
    overrides_argument,
    parse_dataset_keys,
    parse_shots,
    reject_unknown_options,
    resolve_benchmark,
    root_option,
    seeds_option,
    splits_option,
    unlabelled_option,
)
from utl.common.errors import UTLError, raise_if_errors

if TYPE_CHECKING:
    from utl.data.benchmarks import Benchmark
    from utl_dassl.checkout import Checkout

dataset_argument = click.argument("dataset", metavar="DATASET|DIRECTORY")
seed_per_split_option = click.option(
    "--seed-per-split", is_flag=True, help="Give split i the seed S + 100 i, for each --seed S."
)
# The arguments and options that `bench` and `episodes` share, and receive as `**options`.
run_options = combine_decorators(
    dataset_argument,
    click.argument("shots"),
    overrides_argument,
    click.option(
        "--method", multiple=True, help="A name, FILE.py or a module. Repeatable.  [default: utl]"
    ),
    root_option,
    names_option,
    backbone_options,
    click.option("--output", type=DIRECTORY_PATH, default="output", show_default=True),
    click.option("--config-file", type=FILE_PATH, help="Keys that override the method's defaults."),
    click.option("--force", is_flag=True, help="Rerun finished runs."),
)


def _parse_run_options(
    command: str, options: Mapping[str, Any], checkout_benchmark: Benchmark | None = None
) -> tuple[Benchmark, list[int], list[str]]:
    """Return the benchmark, the shot counts and the KEY VALUE arguments."""
    reject_unknown_options(command, options["shots"], *options["overrides"])
    benchmark = resolve_benchmark(
        command,
        options["dataset"],
        options["names"],
        options.get("outliers", ()),
        checkout_benchmark=checkout_benchmark,
    )
    pairs = ["DATASET.UNLABELLED", options["unlabelled"]] if options.get("unlabelled") else []
    pairs += [*get_backbone_overrides(options), *options["overrides"]]
    return benchmark, parse_shots(options["shots"]), pairs


def _open_checkout(directory: Path | None) -> Checkout | None:
    if not directory:
        return None
    from utl_dassl.checkout import Checkout

    return Checkout(directory)


@click.command(context_settings=ALLOW_NEGATIVE_NUMBERS)
@run_options
@outliers_option
@unlabelled_option
@splits_option
@seeds_option
@seed_per_split_option
@click.option("--sweep", multiple=True, metavar="KEY=V1,V2", help="Run each value. Repeatable.")
@click.option(
    "--coop",
    type=DIRECTORY_PATH,
    help="Run through this checkout's train.py. $DASSL names a clone of Dassl.",
)
@click.option(
    "--trainer",
    multiple=True,
    metavar="NAME[=FILE]",
    help="A trainer that the checkout defines, and its config file. Repeatable.",
)
def bench(root: str, trainer: tuple[str, ...], coop: Path | None, **options: Any) -> None:
    """Run methods on a benchmark or a directory of class directories, and print a table.

    SHOTS is a number, `all`, or a list such as 1,2,4. A finished run is skipped if its settings,
    images and code are unchanged. With --coop, DATASET may be one of the checkout's, such as dtd.
    """
    if trainer and not coop:
        raise UTLError(f"--trainer {trainer[0]} needs a checkout. Pass it with --coop DIRECTORY.")
    checkout = _open_checkout(coop)
    checkout_benchmark = None
    if checkout:
        checkout_benchmark = checkout.load_benchmark(options["dataset"], root, options["names"])
    benchmark, shots, pairs = _parse_run_options("bench", options, checkout_benchmark)

    from utl.experiments.bench import run_all
    from utl.experiments.experiment import Experiment, ExternalExperiment, make_experiments
    from utl.experiments.planning import list_runs

    config_arguments = benchmark.base_name, pairs, options["config_file"], options["sweep"]
    methods = options["method"] or ([] if trainer else ["utl"])
    experiments: list[Experiment | ExternalExperiment] = []
    external_keys: set[str] = set()
    if checkout:
        external_experiments, external_keys = checkout.build_trainer_experiments(
            trainer, *config_arguments, not options["method"]
        )
        experiments += external_experiments
    if methods:
        experiments += make_experiments(
            methods, *config_arguments, external_keys=external_keys, uses_plugin=bool(checkout)
        )
    runs = list_runs(
        experiments,
        benchmark,
        root,
        options["splits"],
        shots,
        options["seeds"],
        options["seed_per_split"],
    )
    launcher = checkout.build_launcher() if checkout else None
    results, failures = run_all(runs, options["output"], launcher, options["force"])

    # Imported after the runs, so that pandas does not count in their peak memory.
    from utl.experiments.tables.comparison import render_comparison

    if results:
        click.echo(render_comparison(results))
    elif not failures:
        click.echo("This rank's runs are done. The last rank to finish prints the table.", err=True)
    raise_if_errors(failures, f"{len(failures)} of {len(runs)} runs failed:")


@click.command(context_settings=ALLOW_NEGATIVE_NUMBERS)
@run_options
@click.option(
    "--episodes", "episode_count", type=click.IntRange(1, 100_000), default=600, show_default=True
)
@click.option("--seed", type=SEED_RANGE, default=1, show_default=True)
@format_option
def episodes(root: str, episode_count: int, seed: int, output_format: str, **options: Any) -> None:
    """Run methods on episodes of five known and five unknown classes.

    SHOTS is a number, or a list such as 1,5. Finished episodes are skipped.
    """
    benchmark, shot_counts, pairs = _parse_run_options("episodes", options)

    from utl.experiments.episodes import EpisodeSampler
    from utl.experiments.episodes.runner import is_meta_trained, run_episodes
    from utl.experiments.experiment import make_experiments
    from utl.experiments.tables.formatters import FORMATTERS

    methods = options["method"] or ["utl"]
    experiments = make_experiments(
        methods, benchmark.base_name, pairs, options["config_file"], episodic=True
    )
    meta_training = any(map(is_meta_trained, experiments))
    samplers = [
        EpisodeSampler.from_benchmark(benchmark, root, shots, seed, meta_training)
        for shots in shot_counts
    ]
    all_failures = []
    for sampler in samplers:
        table, failures = run_episodes(
            experiments, sampler, episode_count, options["output"], options["force"]
        )
        if table:
            click.echo(FORMATTERS[output_format](table) + "\n")
        all_failures += failures
    raise_if_errors(all_failures, "These methods failed:")


@click.command(context_settings=ALLOW_NEGATIVE_NUMBERS)
@dataset_argument
@click.argument("pairs", nargs=-1, metavar="[DATASET.KEY VALUE]...")
@click.option("--shots", default="16", show_default=True, help="A number, or `all`.")
@click.option("--patches", is_flag=True, help="Patch features, for gl-mcm and locoop.")
@click.option("--coop", type=DIRECTORY_PATH, help="The checkout that defines DATASET, if one does.")
@root_option
@names_option
@outliers_option
@unlabelled_option
@backbone_options
@splits_option
@seeds_option
@seed_per_split_option
def encode(dataset: str, pairs: tuple[str, ...], shots: str, root: str, **options: Any) -> None:
    """Fill the feature store for a benchmark or an image directory before running on it."""
    from utl.common.distributed import shard_by_rank
    from utl.data.unlabelled import COUNT_KEY, with_unlabelled

    values = parse_dataset_keys("encode", pairs, COUNT_KEY)
    checkout = _open_checkout(options["coop"])
    checkout_benchmark = (
        checkout.load_benchmark(dataset, root, options["names"]) if checkout else None
    )
    benchmark = resolve_benchmark(
        "encode",
        dataset,
        options["names"],
        options["outliers"],
        checkout_benchmark=checkout_benchmark,
    )
    benchmark = benchmark.with_known_classes(values["DATASET.NUM_KNOWN"], values["DATASET.KNOWN"])
    splits = benchmark.choose_splits(options["splits"])
    seeds = options["seeds"]
    tasks = [
        with_unlabelled(task, options["unlabelled"] or "", values[COUNT_KEY])
        for task in benchmark.make_tasks(
            root, splits, parse_shots(shots), seeds, options["seed_per_split"]
        )
    ]
    images = shard_by_rank(list(dict.fromkeys(image for task in tasks for image in task.images)))

    from utl.cache.feature_extractor import FeatureExtractor
    from utl.encoders.backbone import Backbone

    load_options = {name: options[name] for name in ("device", "precision") if options[name]}
    backbone = Backbone.load(options["backbone"] or "ViT-B/16", **load_options)
    feature_extractor = FeatureExtractor(backbone, options["patches"])
    feature_extractor.populate_cache(images)
    directories = " and ".join(str(store.directory) for store in feature_extractor.stores.values())
    click.echo(f"The features of {len(images):,} images are in {directories}")


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("script", type=FILE_PATH)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def dassl(script: Path, flags: tuple[str, ...]) -> None:
    """Run a script of a CoOp checkout, unedited, with the plugin registered.

    SCRIPT is, for example, train.py or parse_test_res.py. $DASSL names a clone of Dassl.
    """
    from utl_dassl.launcher import launch_script

    launch_script(script, flags)
