"""The LaTeX formatter of a `Table`. Its floats fit one- and two-column documents."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from itertools import batched, chain, groupby
from operator import itemgetter

from utl.common.escaping import to_printable
from utl.experiments.tables.table import BOLD_LEGEND, Cell, Table, format_blocks, get_notes

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"±": r"$\pm$", "[": "{[}", "*": "{*}", "<": "$<$", ">": "$>$", "|": "$|$"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
)
# LaTeX truncates a float that exceeds the page. This many rows and the notes fit in `article`.
MAX_LATEX_ROWS = 32
# pdfLaTeX has no Greek text font by default, and row titles often name a hyperparameter.
GREEK_COMMANDS = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
GREEK_ESCAPES = {
    ord(letter): f"$\\{command}$"
    for letter, command in zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", GREEK_COMMANDS.split(), strict=True
    )
}
# At \small, about this many characters fit in a column of 3.25 inches, with 10% of shrinkage.
MAX_COLUMN_CHARACTERS = 62
COLUMN_GAP_CHARACTERS = 2
MIN_TITLE_CHARACTERS = 14  # of a wrapped title
# `\bfdefault` makes bold digits as wide as the others.
LATEX_TABLE = r"""\begin{%(environment)s}
\centering
\caption{%(caption)s}
\label{tab:%(label)s}
\smallskip
\small
\setlength{\tabcolsep}{4pt}
\renewcommand{\bfdefault}{b}
\providecommand{\resizebox}[3]{#3}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{%(alignment)s}
\toprule
%(rows)s\bottomrule
\end{tabular}}
\par\smallskip
\parbox{\linewidth}{\footnotesize %(notes)s}
\end{%(environment)s}"""


def format_latex(table: Table) -> str:
    """Return floats that need booktabs. With graphicx, a wide table shrinks to the line width."""
    table = _select_columns(table.move_constants_to_caption())
    blocks = format_blocks(table, _escape_latex, r"\textbf{{{}}}", r"\underline{{{}}}")
    for column_index, column in enumerate(table.columns):
        column_cells = table.get_cells(column)
        for row, texts in zip(table.rows, chain(*blocks), strict=True):
            if isinstance(cell := row.get(column), Cell):
                texts[column_index] = _get_latex_padding(cell, column_cells) + texts[column_index]
    caption = [part for part in table.caption if not part.startswith(("Data:", "Run by:"))]
    fields = {
        "environment": "table*" if _estimate_width(table) > MAX_COLUMN_CHARACTERS else "table",
        "caption": _escape_latex(" ".join(f"{part}." for part in caption)),
        "alignment": "l" * len(table.columns),
        "notes": _escape_latex(" ".join(get_notes(table, BOLD_LEGEND))),
    }
    header = _format_header(table)
    indexed_rows = [(index, row) for index, block in enumerate(blocks) for row in block]
    floats = []
    for page_number, page in enumerate(batched(indexed_rows, MAX_LATEX_ROWS), 1):
        sections = [header]
        for _, block_rows in groupby(page, key=itemgetter(0)):
            sections.append("".join(_format_latex_row(row) for _, row in block_rows))
        label = (table.label or "results") + (f"-{page_number}" if page_number > 1 else "")
        floats.append(
            LATEX_TABLE % (fields | {"label": label, "rows": "\\midrule\n".join(sections)})
        )
    return "\n\n".join(floats)


def _select_columns(table: Table) -> Table:
    """Put a row's settings before its numbers. Keep the data hash only if it distinguishes rows."""
    columns = list(table.columns)
    if "Settings" in columns:
        columns.remove("Settings")
        columns.insert(columns.index("Method") + 1, "Settings")
    data_hashes = {
        (row.get("Data set"), row.get("Shots"), row["Data"]) for row in table.rows if "Data" in row
    }
    if "Data" in columns and len(data_hashes) == len({entry[:2] for entry in data_hashes}):
        columns.remove("Data")
    return table._replace(columns=columns)


def _estimate_width(table: Table) -> int:
    """Return the table's natural width in characters."""
    titles = chain.from_iterable(titles for _, titles in table.get_header_groups())
    width = 0
    for column, title in zip(table.columns, titles, strict=True):
        texts = [*title.split(), *(str(row.get(column, "")) for row in table.rows)]
        width += max(map(len, texts)) + COLUMN_GAP_CHARACTERS
    return width


def _format_header(table: Table) -> str:
    """Return the row of column titles, below a row of group headings if the table has groups."""
    headings = []
    rules = []
    titles: list[str] = []
    for heading, group_titles in table.get_header_groups():
        if heading:
            headings.append(
                rf"\multicolumn{{{len(group_titles)}}}{{c}}{{{_escape_latex(heading)}}}"
            )
            rules.append(rf"\cmidrule(lr){{{len(titles) + 1}-{len(titles) + len(group_titles)}}}")
        else:
            headings += [""] * len(group_titles)
        titles += group_titles
    title_row = _format_latex_row(
        [
            _format_numeric_title(title, table.get_cells(column))
            if table.get_cells(column)
            else _escape_latex(title)
            for column, title in zip(table.columns, titles, strict=True)
        ]
    )
    return f"{_format_latex_row(headings)}{' '.join(rules)}\n{title_row}" if rules else title_row


def _format_numeric_title(title: str, cells: Sequence[Cell]) -> str:
    """Wrap a title that is wider than its `cells`, so that it does not widen the column."""
    width = max(MIN_TITLE_CHARACTERS, *(len(str(cell)) for cell in cells))
    lines = textwrap.wrap(title, width, break_long_words=False)
    if len(title) > width and ", " in title:  # keeps "16 shots" on one line
        lines = re.split(r"(?<=[,:]) ", title)
    if len(lines) < 2:
        return _escape_latex(title)
    body = r"\\".join(map(_escape_latex, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}l@{{}}}}{body}\end{{tabular}}"


def _escape_latex(text: object) -> str:
    """Escape special characters, and typeset the sign of a negative number as a minus."""
    escaped = to_printable(text).translate(LATEX_ESCAPES | GREEK_ESCAPES)
    return re.sub(r"(?<![^=])-(?=[\d.])", "$-$", escaped)


def _format_latex_row(texts: Sequence[str]) -> str:
    return " & ".join(texts) + " \\\\\n"


def _get_latex_padding(cell: Cell, column_cells: Sequence[Cell]) -> str:
    """Return the phantom digits that align the decimal point of `cell` with its column."""
    widest = max(map(_format_unsigned_mean, column_cells), key=len)
    missing_digits = widest[: -len(_format_unsigned_mean(cell))]
    return rf"\phantom{{{missing_digits}}}" if missing_digits else ""


def _format_unsigned_mean(cell: Cell) -> str:
    return format(cell.mean, cell.format_spec).lstrip("+-")
