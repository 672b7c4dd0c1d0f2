"""Normalization of user-typed names, for comparison."""

from __future__ import annotations

import re
import unicodedata


def normalize_whitespace(text: str) -> str:
    """Collapse whitespace, and compose accents (NFC), which macOS stores decomposed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores case, word separators and a number's leading zeros.

    `TShirt` equals `t-shirt`, and `001` equals `1`, as a spreadsheet saves it. Signs, and
    separators between digits, are significant: `A-` differs from `A`, and `11-2` from `1-12`.
    """
    text = normalize_whitespace(unicodedata.normalize("NFKC", name).replace("_", " ")).casefold()
    text = re.sub(r"(?<=[\w)])(-| - )(?=[\w(])", " ", text)
    return re.sub(r"(?<!\d) | (?!\d)|^0+(?=\d+$)", "", text)
