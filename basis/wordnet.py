"""Selection of basis words: names that WordNet 3.0 relates to no benchmark class."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from utl.common.errors import UTLError
from utl.common.files import hash_json, read_resource_table
from utl.common.optional_dependencies import require_extra
from utl.data.task import read_categories
from utl.vocabulary.word_filter import WordFilter, parse_lemmas

Synset = Any  # NLTK has no type annotations
STANDARD_CLASSES = ("cifar10", "cifar100", "tinyimagenet")


@cache
def load_wordnet() -> Any:
    require_extra("wordnet", "Reading WordNet")

    from nltk.corpus import wordnet

    fix = "Install it with: python -m nltk.downloader wordnet"
    try:
        version = wordnet.get_version()
    except (LookupError, OSError) as error:
        raise UTLError(f"NLTK finds no WordNet 3.0. {fix}") from error
    if version != "3.0":
        raise UTLError(f"NLTK has WordNet {version}, but ImageNet's ids are 3.0's. {fix}")
    return wordnet


def get_synset(wnid: str) -> Synset:
    try:
        node = load_wordnet().synset_from_pos_and_offset("n", int(wnid[1:]))
    except ValueError:
        node = None
    if node is None:
        raise UTLError(f"{wnid} is not a noun of WordNet 3.0. Check the id, or pass a name.")
    return node


def get_wnid(node: Synset) -> str:
    return f"n{node.offset():08}"


def read_imagenet21k_names() -> list[tuple[str, str]]:
    """Return each class's WordNet id and comma-separated lemmas, from timm."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-21k-goog")
    return [(wnid, info.label_name_to_description(wnid)) for wnid in info.label_names()]


def filter_candidates(
    candidates: Iterable[tuple[str, str]], excluded: Sequence[str] = ()
) -> list[str]:
    """Return the allowed entries of the (WordNet id or "", entry) pairs `candidates`.

    The classes of the standard benchmarks and of `excluded` (names or ids) are removed with their
    ancestors and descendants. Those of the large benchmarks are removed with their ancestors and
    children only: they include "artifact" and "animal", whose descendants are nearly all nouns.
    """
    standard_classes = {
        get_synset(category.wnid) for name in STANDARD_CLASSES for category in read_categories(name)
    }
    large_classes = {
        get_synset(row["wnid"]) for row in read_resource_table("classes/large_benchmarks.tsv")
    }
    user_classes = {sense for name in excluded for sense in _find_senses(name)}

    all_classes = standard_classes | large_classes | user_classes
    related = set(all_classes)
    for node in all_classes:
        related.update(node.closure(get_hypernyms))
        related.update(_get_hyponyms(node))
    for node in standard_classes | user_classes:
        related.update(node.closure(_get_hyponyms))
    excluded_wnids = {get_wnid(node) for node in related}
    excluded_names = _get_lemma_names(all_classes).union(
        *(parse_lemmas(row["name"]) for row in read_resource_table("classes/places365.tsv"))
    )
    related_names = excluded_names | _get_lemma_names(related)  # for entries without an id
    word_filter = WordFilter.from_names(excluded)
    return [
        entry
        for wnid, entry in candidates
        if wnid not in excluded_wnids
        and parse_lemmas(entry).isdisjoint(excluded_names if wnid else related_names)
        and word_filter.allows(entry)
    ]


def sample_words(names: Iterable[str], count: int, seed: int) -> list[str]:
    """Return the first `count` names in seeded hash order, which exclusions do not change."""
    return sorted(set(names), key=lambda name: hash_json([seed, name]))[:count]


def _find_senses(name: str) -> list[Synset]:
    if re.fullmatch(r"n\d{8}", name.lower()):
        return [get_synset(name)]
    spellings = (lemma.replace(" ", "_") for lemma in parse_lemmas(name))
    return [sense for word in spellings for sense in load_wordnet().synsets(word, "n")]


def get_hypernyms(node: Synset) -> list[Synset]:
    return [*node.hypernyms(), *node.instance_hypernyms()]


def _get_hyponyms(node: Synset) -> list[Synset]:
    return [*node.hyponyms(), *node.instance_hyponyms()]


def _get_lemma_names(nodes: Iterable[Synset]) -> set[str]:
    return {name for node in nodes for name in parse_lemmas(",".join(node.lemma_names()))}
