"""Word lists, and the filter that excludes class names: the only use of unknown class names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from utl.common.errors import UTLError
from utl.common.files import RESOURCES
from utl.common.name_normalization import normalize_whitespace
from utl.vocabulary.wordnet import get_stems, load_nouns

BASIS_WORDS_FILE = RESOURCES / "basis_words.txt"
IGNORED_LINE_PREFIXES = ("#", "```", "sep=")  # comments, Markdown fences and Excel's first line


class Category(NamedTuple):
    id: str
    name: str
    wnid: str = ""  # the WordNet id
    synonyms: str = ""  # comma-separated


def parse_lemmas(entry: str) -> set[str]:
    """Return the comma-separated names in `entry`, case-folded and with normalized whitespace."""
    return {
        normalize_whitespace(name).casefold() for name in entry.replace("_", " ").split(",")
    } - {""}


def read_words(path: Path) -> list[str]:
    """Read a word list with one entry per line, and commas between an entry's synonyms.

    Comment lines, repeated entries and numeric columns beside the words are skipped.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UTLError(f"Cannot read {path} ({error}). Expected a UTF-8 text file.") from error
    entries = []
    for line in lines:
        if not line.strip(' "').startswith(IGNORED_LINE_PREFIXES):
            cells = list(
                filter(None, map(normalize_whitespace, re.split("[,;\t]", line.replace('"', ""))))
            )
            entries.append(", ".join([cell for cell in cells if not cell.isdecimal()] or cells))
    return list(dict.fromkeys(filter(None, entries)))


class WordFilter:
    """Tests words against a set of classes, without exposing those classes to a method."""

    def __init__(self, categories: Iterable[Category] = ()) -> None:
        self._categories = list(categories)
        self._excluded_stems: set[str] = set()
        for category in self._categories:
            self._excluded_stems |= get_stems(f"{category.name},{category.synonyms}")

    @classmethod
    def from_names(cls, class_names: Iterable[str]) -> Self:
        return cls(Category(name, name) for name in class_names)

    def allows(self, entry: str) -> bool:
        """Return whether no name in `entry` is a class name or a synonym of one."""
        return self._excluded_stems.isdisjoint(get_stems(entry))

    def are_unrelated(self, words: Iterable[str]) -> list[bool]:
        """Return for each word whether it is neither a class, nor a hypernym or hyponym of one."""
        hierarchy = load_nouns()
        related_words = {
            word.casefold()
            for category in self._categories
            for word in hierarchy.find_related_words(category.wnid, category.name)
        }
        return [word.casefold() not in related_words and self.allows(word) for word in words]
