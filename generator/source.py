"""Pieces of Python syntax inside a file: parsed, never run, and able to say where they are."""

from __future__ import annotations

import ast
import warnings
from dataclasses import dataclass
from functools import cached_property

from .errors import Location, SourceError

MAX_NESTING = 100


@dataclass(frozen=True)
class Snippet:
    """`text` is what YAML made of `raw`, which starts at `start` in the file."""

    text: str
    raw: str
    start: Location

    @cached_property
    def _raw_offsets(self) -> list[int]:
        # Quoting and folding only drop characters, so the text is a subsequence of the raw form.
        offsets, at = [], 0
        for character in self.text:
            found = -1 if character.isspace() else self.raw.find(character, at)
            offsets.append(max(found, at))
            at = max(found + 1, at)
        return [*offsets, at]

    def locate(self, line: int = 1, column: int = 0) -> Location:
        """The place in the file of a position in `text`, counted as `ast` does."""
        offset = sum(len(before) + 1 for before in self.text.split("\n")[: line - 1]) + column
        before = self.raw[: self._raw_offsets[max(min(offset, len(self.text)), 0)]]
        if "\n" not in before:
            return Location(self.start.file, self.start.line, self.start.column + len(before))
        line_in_file = self.start.line + before.count("\n")
        return Location(self.start.file, line_in_file, len(before) - before.rfind("\n"))

    def location_of(self, node: ast.AST) -> Location:
        return self.locate(getattr(node, "lineno", 1), getattr(node, "col_offset", 0))

    def error(self, node: ast.AST, cause: str) -> SourceError:
        return SourceError(self.location_of(node), cause)

    def parse(self, prefix: str = "", suffix: str = "") -> ast.Module:
        """The text as statements. Positions leave out `prefix`, which must be one line."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                module = ast.parse(prefix + self.text + suffix)
        except SyntaxError as error:
            line = error.lineno or 1
            column = (error.offset or 1) - 1 - (len(prefix) if line == 1 else 0)
            raise SourceError(self.locate(line, column), error.msg) from None
        except (RecursionError, MemoryError):
            raise SourceError(self.locate(), _TOO_DEEP) from None
        except ValueError as error:
            raise SourceError(self.locate(), str(error)) from None
        pending: list[tuple[ast.AST, int]] = [(module, 0)]
        while pending:
            node, depth = pending.pop()
            if isinstance(node, ast.expr | ast.stmt | ast.arg) and node.lineno == 1:
                node.col_offset -= len(prefix)
            if depth > MAX_NESTING:
                raise self.error(node, _TOO_DEEP)
            name = getattr(node, "id", None) or getattr(node, "arg", None) or ""
            if not name.isascii():
                raise self.error(node, f"the name '{name}' must be ASCII")
            depth += isinstance(node, ast.expr)
            pending += [(child, depth) for child in ast.iter_child_nodes(node)]
        return module

    def expression(self) -> ast.expr:
        match self.parse().body:
            case [ast.Expr(value)]:
                return value
        raise SourceError(self.locate(), "expected one expression")


_TOO_DEEP = f"expressions may be nested at most {MAX_NESTING} deep (a limit)"


def moved_to(node: ast.AST, line: int, column: int) -> None:
    """Makes errors in a tree that was parsed on its own point at the text that caused it."""
    for child in ast.walk(node):
        if isinstance(child, ast.expr | ast.stmt):
            child.lineno, child.col_offset = line, column


def names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
