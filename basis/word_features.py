"""Write the bundled text features of the negative words to utl/resources."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
import torch

from utl.cache.word_features import WORD_FEATURES_FORMAT, encode_words_cached, get_bundled_path
from utl.cli.options import report_errors
from utl.encoders.backbone import Backbone
from utl.encoders.templates import DEFAULT_TEMPLATE
from utl.vocabulary.wordnet import load_nouns


def write_quantized_features(path: Path, words: Sequence[str], features: torch.Tensor) -> None:
    """Write `features` [words, dim] as their mean and int8 residuals, with one scale per word."""
    mean = features.mean(dim=0)
    scales = (features - mean).abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / 127
    residuals = ((features - mean) / scales).round().to(torch.int8)
    tensors = {"mean": mean, "steps": scales, "levels": residuals}
    WORD_FEATURES_FORMAT.write_tensors(path, tensors, {"words": words})


@click.command(help=__doc__)
@click.argument("count", type=click.IntRange(1))
@click.option("--backbone", "backbone_name", default="SigLIP2-B/16", show_default=True)
@click.option("--precision", default="bfloat16", show_default=True)
@report_errors()
def main(count: int, backbone_name: str, precision: str) -> None:
    backbone = Backbone.load(backbone_name, "auto", precision)
    words = load_nouns().negative_words[:count]
    path = get_bundled_path(backbone, DEFAULT_TEMPLATE)
    write_quantized_features(path, words, encode_words_cached(backbone, words, DEFAULT_TEMPLATE))
    click.echo(f"Wrote the features of {len(words):,} words to {path}")


if __name__ == "__main__":
    main()
