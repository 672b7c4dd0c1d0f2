"""`utl new`: the source of a built-in method's module, rewritten to define a new method."""

from __future__ import annotations

import ast
import builtins
import inspect
import keyword
import re
import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from utl.common.errors import UTLError, make_choice_error
from utl.methods.base import Method
from utl.methods.registry import get_installed_methods

NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_+-]*")
HEADER = """\
# The method {name}, which `utl new` copied from {original}. Edit it, and run it with:
#
#   utl {command} --method {file_name} --method {original}
#
# Its config keys are TRAINER.{node}.*. To edit an inherited member, override it.
"""

type Node = ast.stmt | ast.expr | ast.keyword


class MethodCopy(NamedTuple):
    name: str
    trainer: str
    source: str


class Replacement(NamedTuple):
    """`text` replaces the bytes from `start` to `end` of the UTF-8 source."""

    start: int
    end: int
    text: str


def copy_method(name: str, original_name: str, file_name: str) -> MethodCopy:
    """Return a copy of the method `original_name`, called `name`, to be saved as `file_name`."""
    installed = get_installed_methods(episodic=True)
    built_in = {
        method.name: method
        for method in installed.values()
        if method.__module__.startswith(f"{__package__}.")
    }
    if original_name.lower() not in built_in:
        raise make_choice_error("--from method", original_name, built_in)
    if not NAME_PATTERN.fullmatch(name):
        raise UTLError(
            f"NAME must be a letter, followed by letters, digits, -, _ or +, got '{name}'. "
            "To set the file, use --output."
        )
    original = built_in[original_name.lower()]
    source = inspect.getsource(sys.modules[original.__module__])
    class_name = _make_class_name(name, source)
    name = name.lower()
    trainer = f"Open{class_name}"
    for method in installed.values():
        if name == method.name or trainer.upper() == method.trainer.upper():
            raise UTLError(
                f"NAME '{name}' collides with the installed method {method.name} "
                f"(trainer {method.trainer}). Choose another name."
            )
    header = HEADER.format(
        name=name,
        original=original.name,
        command="episodes DATASET SHOTS" if original.episodes_only else "bench digits 16",
        file_name=file_name,
        node=trainer.upper(),
    )
    rewriter = _Rewriter(source, original, name, class_name, trainer)
    return MethodCopy(name, trainer, header + rewriter.rewrite_source())


def _make_class_name(name: str, source: str) -> str:
    """Return `name` in CamelCase, with a suffix if that would shadow an identifier of `source`."""
    words = re.findall(r"[A-Za-z0-9]+", name.replace("+", "-plus"))
    class_name = "".join(word[0].upper() + word[1:] for word in words)
    identifiers = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    while class_name in {*identifiers, *keyword.kwlist, *dir(builtins)}:
        class_name += "Method"
    return class_name


class _Rewriter:
    """Edits the text at the positions of syntax nodes, so that comments and layout are kept."""

    def __init__(
        self, source: str, original: type[Method], name: str, class_name: str, trainer: str
    ) -> None:
        self.source = source.encode()
        self.line_offsets = [0, *accumulate(map(len, self.source.splitlines(keepends=True)))]
        self.original = original
        self.name = name
        self.class_name = class_name
        self.trainer = trainer

    def rewrite_source(self) -> str:
        parts = []
        offset = 0
        for start, end, text in sorted(self._find_replacements(ast.parse(self.source))):
            if start >= offset:  # otherwise it is inside the previous replacement
                parts += [self.source[offset:start].decode(), text]
                offset = end
        source = "".join([*parts, self.source[offset:].decode()])
        # The command line shows only the records of UTL's logger.
        source = source.replace("getLogger(__name__)", 'getLogger("utl")')
        return source.rstrip() + "\n"

    def _find_replacements(self, tree: ast.Module) -> Iterator[Replacement]:
        for node in ast.walk(tree):
            match node:
                case ast.ClassDef():
                    yield from self._rewrite_class(node)
                case ast.Name(id=self.original.__name__):
                    yield Replacement(*self._get_span(node), self.class_name)

    def _rewrite_class(self, node: ast.ClassDef) -> Iterator[Replacement]:
        cls = getattr(sys.modules[self.original.__module__], node.name, object)
        if cls is self.original:
            start = self._get_span(node)[0] + len("class ")
            yield Replacement(start, start + len(node.name), self.class_name)
        elif issubclass(cls, Method) and "name" in vars(cls) and cls not in self.original.__mro__:
            yield self._replace_lines(node, "")  # another method of the same module
        for statement in node.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id="name")]) if cls is self.original:
                    text = (
                        f'    name = "{self.name}"\n'
                        f'    trainer = "{self.trainer}"\n'
                        f'    copied_from = "{self.original.name}"\n'
                    )
                    yield self._replace_lines(statement, text)
                case ast.Assign(targets=[ast.Name(id="name" | "trainer")]):
                    if issubclass(cls, Method):  # a base class must not be a method itself
                        yield self._replace_lines(statement, "")
                # Stored models identify a head by its kind, so the original's must not be reused.
                case ast.Assign(targets=[ast.Name(id="kind")], value=ast.Constant(str(kind))):
                    yield self._replace_lines(statement, f'    kind = "{self.name}/{kind}"\n')

    def _get_span(self, node: Node) -> tuple[int, int]:
        start = self.line_offsets[node.lineno - 1] + node.col_offset
        return start, self.line_offsets[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def _replace_lines(self, node: Node, text: str) -> Replacement:
        start = self.line_offsets[node.lineno - 1]
        return Replacement(start, self.line_offsets[node.end_lineno or node.lineno], text)
