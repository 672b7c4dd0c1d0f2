"""The bundled subset of WordNet: the candidate negative words, and their hierarchy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from utl.common.files import hash_json, read_resource_table
from utl.common.name_normalization import normalize_name


def get_stems(entry: str) -> set[str]:
    """Return the normalized singular names in `entry`, so that "t-shirts" matches "T shirt"."""
    names = (normalize_name(name.replace("-", " ")) for name in entry.split(","))
    return {name.removesuffix("s") for name in names if name}


class NounHierarchy:
    """`lemmas` maps a WordNet id to its comma-separated lemmas."""

    def __init__(self, rows: Sequence[Mapping[str, str]]) -> None:
        self.lemmas = {row["wnid"]: row["lemmas"] for row in rows}
        self._parents = {row["wnid"]: row["parents"].split() for row in rows}
        self._children: dict[str, list[str]] = defaultdict(list)
        self._senses: dict[str, list[str]] = defaultdict(list)
        for wnid, entry in self.lemmas.items():
            for parent in self._parents[wnid]:
                self._children[parent].append(wnid)
            for stem in get_stems(entry):
                self._senses[stem].append(wnid)
        words = {row["lemmas"].split(",")[0] for row in rows if row["in_pool"] == "1"}
        self.negative_words = sorted(
            words, key=hash_json
        )  # in hash order, every prefix is a uniform sample

    def find_related_words(self, wnid: str, class_name: str) -> set[str]:
        """Return the first lemmas of a class, its ancestors and its descendants.

        If `wnid` is empty, every sense of `class_name` counts.
        """
        senses = [wnid] if wnid else self._find_senses(class_name)
        related = _find_reachable(senses, self._parents) | _find_reachable(senses, self._children)
        return set(self._get_first_lemmas(related))

    def find_neighbors(self, word: str) -> list[str]:
        """List the first lemmas of a word's parents and grandparents, then of their children."""
        parents = [parent for wnid in self._find_senses(word) for parent in self._parents[wnid]]
        grandparents = [wnid for parent in parents for wnid in self._parents.get(parent, ())]
        ancestors = parents + grandparents
        children = [child for wnid in ancestors for child in self._children.get(wnid, ())]
        return self._get_first_lemmas(ancestors + children)

    def _find_senses(self, word: str) -> list[str]:
        return [wnid for stem in sorted(get_stems(word)) for wnid in self._senses.get(stem, ())]

    def _get_first_lemmas(self, wnids: Iterable[str]) -> list[str]:
        return [self.lemmas[wnid].split(",")[0] for wnid in wnids if wnid in self.lemmas]


@cache
def load_nouns() -> NounHierarchy:
    return NounHierarchy(read_resource_table("nouns.tsv"))


def _find_reachable(start_nodes: Sequence[str], edges: Mapping[str, list[str]]) -> set[str]:
    visited = set(start_nodes)
    frontier = set(start_nodes)
    while frontier := {target for node in frontier for target in edges.get(node, ())} - visited:
        visited |= frontier
    return visited
