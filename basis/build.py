"""Sample outlier names with WordNet 3.0, and write their U²WO basis for a backbone.

Use the result with `TRAINER.UTL.BASIS_FILE basis.safetensors`. With the default options it equals
the basis that a run computes from the bundled word list.
"""

from __future__ import annotations

from pathlib import Path

import click
from wordnet import filter_candidates, read_imagenet21k_names, sample_words

from utl.cli.options import report_errors
from utl.common.errors import UTLError
from utl.common.files import check_writable, write_atomically
from utl.encoders.backbone import Backbone
from utl.encoders.registry import parse_backbone_name
from utl.learning.basis import BASIS_FORMAT, Basis
from utl.methods.utl import UTLSettings
from utl.vocabulary.word_filter import read_words

FILE = click.Path(dir_okay=False, path_type=Path)
POSITIVE = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--backbone", default="ViT-B/16", help="A backbone with a text encoder.")
@click.option("-o", "--output", type=FILE, default="basis.safetensors", help="The basis to write.")
@click.option("--seed", type=int, default=1, help="Seed for sampling the names.")
@click.option(
    "-T",
    "--count",
    type=click.IntRange(min=2),
    help=f"Number of names.  [default: {UTLSettings.basis_words}, or all of a shorter --words]",
)
@click.option(
    "-F", "--size", type=POSITIVE, default=UTLSettings.basis_size, help="Number of components."
)
@click.option(
    "-M",
    "--word-length",
    type=click.IntRange(1, 73),
    default=UTLSettings.word_length,
    help="Tokens per word.",
)
@click.option(
    "--words", type=FILE, help="Candidate names, one per line, instead of ImageNet-21K's."
)
@click.option("--exclude", multiple=True, help="A class to exclude, by name or WordNet id.")
@click.option("--exclude-file", type=FILE, help="Classes to exclude, one per line.")
@click.option("--save-words", type=FILE, help="Also write the sampled names to this file.")
@report_errors()
def main(
    backbone: str,
    output: Path,
    seed: int,
    count: int | None,
    size: int,
    word_length: int,
    words: Path | None,
    exclude: tuple[str, ...],
    exclude_file: Path | None,
    save_words: Path | None,
) -> None:
    parse_backbone_name(backbone)  # validates the name before WordNet is loaded
    BASIS_FORMAT.check_replaceable(output, "words")
    if save_words:
        check_writable(save_words)
    excluded = [*exclude, *(read_words(exclude_file) if exclude_file else [])]
    candidates = [("", word) for word in read_words(words)] if words else read_imagenet21k_names()
    allowed_words = filter_candidates(candidates, excluded)
    click.echo(f"{len(allowed_words):,} of {len(candidates):,} names are allowed.", err=True)
    sampled_words = sample_words(allowed_words, count or UTLSettings.basis_words, seed)
    if len(sampled_words) < (count or 2):
        raise UTLError(f"Only {len(sampled_words)} names are left. Lower -T, or pass more --words.")
    basis = Basis.from_words(Backbone.load(backbone, "cpu"), sampled_words, size, word_length)
    if len(basis.vectors) < size:
        click.echo(f"F is capped at {len(basis.vectors)}, the rank of the names.", err=True)
    basis.save(output)
    if save_words:
        write_atomically(save_words, "".join(f"{word}\n" for word in sampled_words).encode())
    click.echo(f"Wrote {len(basis.vectors)} components of {len(sampled_words)} names to {output}")


if __name__ == "__main__":
    main()
