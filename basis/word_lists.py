"""Write the word lists in utl/resources, from WordNet 3.0.

nouns.tsv: the ImageNet-21K names, which are the negative words, within their hierarchy.
neglabel_words.tsv: NegLabel's candidates.
"""

from __future__ import annotations

import click
from wordnet import (
    STANDARD_CLASSES,
    get_hypernyms,
    get_synset,
    get_wnid,
    load_wordnet,
    read_imagenet21k_names,
)

from utl.cli.options import report_errors
from utl.common.files import RESOURCES, read_resource_table, write_atomically
from utl.data.task import read_categories

NEGLABEL_EXCLUDED_LEXNAMES = ("noun.animal", "noun.food")  # as in its authors' lists


def make_noun_rows() -> list[str]:
    pool = {get_synset(wnid) for wnid, _ in read_imagenet21k_names()}
    nodes = pool | {
        get_synset(category.wnid) for name in STANDARD_CLASSES for category in read_categories(name)
    }
    nodes |= {
        get_synset(row["wnid"]) for row in read_resource_table("classes/large_benchmarks.tsv")
    }
    nodes |= {ancestor for node in nodes for ancestor in node.closure(get_hypernyms)}
    return sorted(
        "\t".join(
            [
                get_wnid(node),
                " ".join(sorted(map(get_wnid, get_hypernyms(node)))),
                str(int(node in pool)),
                ", ".join(node.lemma_names()).replace("_", " "),
            ]
        )
        for node in nodes
    )


def make_neglabel_rows() -> list[str]:
    return sorted(
        {
            f"{kind}\t{node.lemma_names()[0].replace('_', ' ').lower()}"
            for kind in ("n", "a")
            for node in load_wordnet().all_synsets(kind)
            if node.lexname() not in NEGLABEL_EXCLUDED_LEXNAMES
        }
    )


@click.command(help=__doc__)
@report_errors()
def main() -> None:
    for name, rows in {
        "nouns.tsv": ["wnid\tparents\tin_pool\tlemmas", *make_noun_rows()],
        "neglabel_words.tsv": ["kind\tword", *make_neglabel_rows()],
    }.items():
        write_atomically(RESOURCES / name, "".join(f"{row}\n" for row in rows).encode())
        click.echo(f"Wrote {len(rows) - 1:,} rows to {RESOURCES / name}")


if __name__ == "__main__":
    main()
