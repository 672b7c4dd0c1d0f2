"""Options, argument parsing and error reporting that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from utl.common.errors import UTLError

if TYPE_CHECKING:
    from utl.data.benchmarks import Benchmark

FILE_PATH = click.Path(dir_okay=False, path_type=Path)
DIRECTORY_PATH = click.Path(file_okay=False, path_type=Path)
SEED_RANGE = click.IntRange(0, 2**32 - 1)
TABLE_FORMAT = click.Choice(["text", "markdown", "latex", "csv"])
# Context settings under which a negative SHOTS or VALUE is not parsed as an option.
ALLOW_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}

overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY VALUE]...")
root_option = click.option(
    "--root", default="", envvar="DATA", help="The data root.  [default: $DATA, or the cache]"
)
backbone_option = click.option(
    "--backbone",
    help="ViT-B/16 (the default), ViT-B/32, RN50, ViT-L/14, SigLIP2-B/16, DINOv2-B/14, "
    "DINOv2-S/14, hf-hub:REPO, timm:MODEL or a weights file. A+B concatenates two.",
)
device_option = click.option("--device", help="auto (the default), cpu, cuda, cuda:N or mps.")
precision_option = click.option(
    "--precision", help="float32 (the default), tf32, bfloat16 or int8."
)
format_option = click.option("--format", "output_format", type=TABLE_FORMAT, default="text")
splits_option = click.option(
    "--split", "splits", type=int, multiple=True, help="From 0. Repeatable.  [default: all]"
)
names_option = click.option(
    "--names",
    type=FILE_PATH,
    help="For a DIRECTORY: a CSV file of directory names and class names.",
)
outliers_option = click.option(
    "--outliers",
    type=click.Path(path_type=Path),
    multiple=True,
    help="A directory or list of images of no known class, scored as a separate set. Repeatable.",
)
unlabelled_option = click.option(
    "--unlabelled",
    metavar="test|train|DIRECTORY",
    help="The source of unlabelled images, for the methods that use them.",
)
seeds_option = click.option(
    "--seed", "seeds", type=SEED_RANGE, multiple=True, default=[1], help="Repeatable.  [default: 1]"
)


def combine_decorators(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    """Return one decorator that applies `decorators` as if they were stacked in this order."""
    return lambda command: reduce(
        lambda decorated, decorator: decorator(decorated), reversed(decorators), command
    )


backbone_options = combine_decorators(backbone_option, device_option, precision_option)


def get_backbone_overrides(options: Mapping[str, Any]) -> list[str]:
    """Return the values of `backbone_options` that are set in `options`, as KEY VALUE arguments."""
    keys = {
        "backbone": "MODEL.BACKBONE.NAME",
        "device": "MODEL.DEVICE",
        "precision": "MODEL.PRECISION",
    }
    pairs = []
    for option_name, key in keys.items():
        if options.get(option_name):
            pairs += [key, options[option_name]]
    return pairs


@contextmanager
def report_errors() -> Iterator[None]:
    """Report a `UTLError` or an `OSError` as one message and exit status 1, with no traceback."""
    try:
        yield
    except UTLError as error:
        raise click.ClickException(str(error)) from error
    except MemoryError as error:
        message = f"{str(error) or 'Out of memory.'} Free some memory, and run the command again."
        raise click.ClickException(message) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"{error}. Check the path, its permissions and the free disk space."
        raise click.ClickException(message) from error


def parse_shots(text: str) -> list[int]:
    """Return the distinct shot counts in a comma-separated SHOTS argument."""
    from utl.data.task import ALL_SHOTS

    items = [item.strip() for item in text.lower().split(",")]
    if not all(item == "all" or (item.isdecimal() and int(item) > 0) for item in items):
        raise UTLError(f"SHOTS must be a positive integer or 'all', got '{text}'.")
    return list(dict.fromkeys(ALL_SHOTS if item == "all" else int(item) for item in items))


def reject_unknown_options(command: str, *arguments: str) -> None:
    """Reject a misspelled option, which click passes as an argument if it ignores unknown ones."""
    for argument in arguments:
        if argument.startswith("--"):
            raise UTLError(f"Unknown option '{argument}'. See: utl {command} --help")


def resolve_benchmark(
    command: str,
    dataset: str,
    names: Path | None,
    outliers: Sequence[Path],
    pairs: Sequence[str] = (),
    checkout_benchmark: Benchmark | None = None,
) -> Benchmark:
    """Return `checkout_benchmark`, or else the benchmark or image directory named `dataset`.

    The KEY VALUE arguments in `pairs` select its known classes.
    """
    from utl.data.benchmarks import get_benchmark

    reject_unknown_options(command, dataset)
    values = parse_dataset_keys(command, pairs)
    benchmark = checkout_benchmark or get_benchmark(dataset, names)
    benchmark = benchmark.with_known_classes(values["DATASET.NUM_KNOWN"], values["DATASET.KNOWN"])
    return benchmark.with_outliers(outliers)


def parse_dataset_keys(command: str, pairs: Sequence[str], *extra_keys: str) -> dict[str, Any]:
    """Parse the KEY VALUE arguments of a command that runs no method.

    Return the value or the default of `DATASET.NUM_KNOWN`, `DATASET.KNOWN` and `extra_keys`.
    """
    from utl.training.config_keys import CONFIG_KEYS

    reject_unknown_options(command, *pairs)
    keys = ("DATASET.NUM_KNOWN", "DATASET.KNOWN", *extra_keys)
    values = {key: CONFIG_KEYS[key].default for key in keys}
    try:
        for key, text in zip(pairs[::2], pairs[1::2], strict=True):
            values[key.upper()] = type(values[key.upper()])(text)
    except (KeyError, ValueError) as error:
        raise UTLError(
            f"utl {command} accepts only {', '.join(keys)}, each with a value (an integer for a "
            f"NUM key), got '{' '.join(pairs)}'."
        ) from error
    return values
