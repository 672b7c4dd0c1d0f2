"""The exception that the command line reports without a traceback."""

import re
from collections.abc import Iterable, Sequence

MAX_LISTED_ITEMS = 10
OUT_OF_MEMORY_PATTERN = re.compile(
    "out of memory|allocate memory|memory allocation|bad_alloc|start new thread", re.IGNORECASE
)


class UTLError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. PyTorch and the image decoders say so only in the message."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError | ValueError)
        and not getattr(error, "filename", None)  # the message would include the user's text
        and bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


def make_choice_error(kind: str, value: object, choices: Iterable[str]) -> UTLError:
    return UTLError(f"Unknown {kind} '{value}'. Choose from: {', '.join(choices)}.")


def format_list(items: Sequence[object], summary: str) -> str:
    """Return `summary`, followed by up to `MAX_LISTED_ITEMS` items on indented lines."""
    lines = [summary, *map(str, items[:MAX_LISTED_ITEMS])]
    if len(items) > MAX_LISTED_ITEMS:
        lines.append(f"... and {len(items) - MAX_LISTED_ITEMS} more")
    return "\n  ".join(lines)


def raise_if_errors(errors: Sequence[object], summary: str) -> None:
    """Raise one `UTLError` that lists `errors` under `summary`, unless `errors` is empty."""
    if errors:
        raise UTLError(format_list(errors, summary))
