"""Pieces of Python syntax inside a file: parsed, never run, and able to say where they are."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput, Location, SourceError

from .advice import for_syntax

MAX_BYTES = 10 * 1024 * 1024
MAX_NESTING = 100
MAX_CODE = 100_000  # characters under one key of a registry


@dataclass(frozen=True)
class Snippet:
    """`text` is what YAML made of `raw`, which starts at `start` in the file."""

    text: str
    raw: str
    start: Location
    longest: int = MAX_CODE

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
        if self.raw == self.text:
            shift = self.start.column if line == 1 else 1
            return Location(self.start.file, self.start.line + line - 1, max(column, 0) + shift)
        offset = sum(len(before) + 1 for before in self.text.split("\n")[: line - 1]) + column
        before = self.raw[: self._raw_offsets[max(min(offset, len(self.text)), 0)]]
        if "\n" not in before:
            return Location(self.start.file, self.start.line, self.start.column + len(before))
        line_in_file = self.start.line + before.count("\n")
        return Location(self.start.file, line_in_file, len(before) - before.rfind("\n"))

    def location_of(self, node: ast.AST) -> Location:
        line, column = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        in_bytes = self._line(line).encode(errors="replace")[: max(column, 0)]
        return self.locate(line, len(in_bytes.decode(errors="ignore")))

    def _line(self, number: int) -> str:
        return "".join(self.text.split("\n", number)[number - 1 : number])

    def error(self, node: ast.AST, cause: str) -> SourceError:
        return SourceError(self.location_of(node), cause)

    def parse(self, prefix: str = "", suffix: str = "") -> ast.Module:
        """The text as statements. Positions leave out `prefix`, which must be one line."""
        if len(self.text) > self.longest:
            cause = f"the code under one key may have at most {self.longest:,} characters (a limit)"
            raise SourceError(self.start, cause)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                module = ast.parse(prefix + self.text + suffix)
        except SyntaxError as error:
            line = error.lineno or 1
            column = (error.offset or 1) - 1 - (len(prefix) if line == 1 else 0)
            raise SourceError(self.locate(line, column), self._explained(error, line)) from None
        except (RecursionError, MemoryError):
            raise SourceError(self.locate(), _TOO_DEEP) from None
        except ValueError as error:
            raise SourceError(self.locate(), str(error)) from None
        self._vet(module, len(prefix))
        return module

    def _explained(self, error: SyntaxError, line: int) -> str:
        if "too many" in error.msg:  # brackets, or levels of indentation
            return _TOO_DEEP
        if "Exceeds the limit" in error.msg:
            return _TOO_LARGE
        if isinstance(error, IndentationError):
            return f"{error.msg}; line it up with its neighbours, with spaces"
        if "default argument follows" in error.msg or "follows parameter with" in error.msg:
            return (
                "a parameter with no default follows one that has; reorder them, or put * between"
            )
        advice = for_syntax(self._line(line))
        if not advice and "\n" in self.raw.strip() and "\n" not in self.text.strip():
            advice = "; YAML joins these lines into one, unless | follows their key"
        return error.msg + advice

    def _vet(self, module: ast.Module, shift: int) -> None:
        pending: list[tuple[Any, int]] = [(module, 0)]
        while pending:
            node, depth = pending.pop()
            kind = type(node)
            if shift and getattr(node, "lineno", 0) == 1:
                node.col_offset -= shift
            if depth > MAX_NESTING:
                raise self.error(node, _TOO_DEEP)
            if kind is ast.Constant:
                if type(node.value) is int and node.value >> 64:
                    raise self.error(node, _TOO_LARGE)
                continue
            name = node.id if kind is ast.Name else node.arg if kind is ast.arg else ""
            if not name.isascii():
                raise self.error(node, f"the name '{name}' must be ASCII; spell it out")
            if kind is not ast.Name:
                depth += isinstance(node, ast.expr | ast.If)
                pending += [(child, depth) for child in ast.iter_child_nodes(node)]

    def expression(self) -> ast.expr:
        match self.parse().body:
            case [ast.Expr(value)]:
                return value
        raise SourceError(self.locate(), "expected one expression")


_TOO_DEEP = f"expressions may be nested at most {MAX_NESTING} deep (a limit)"
_TOO_LARGE = "this number does not fit int64 (a limit)"


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with any line ends and trailing blanks."""
    return plain_lines(text_as_saved(path)[0])


def text_as_saved(path: Path) -> tuple[str, str]:
    """With any byte order mark, and with the encoding that gives the file's bytes back."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise BadInput(f"{path} is larger than 10 MB (a limit)")
    encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(content[:2], "utf-8")
    try:
        return content.decode(encoding), encoding
    except UnicodeDecodeError as error:
        before = plain_lines(content[: error.start].decode(encoding) + "?")
        place = Location.within(str(path), before, len(before) - 1)
        raise SourceError(place, "this is not UTF-8 text; save the file as UTF-8") from None


def plain_lines(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if " \n" in text or "\t\n" in text:
        text = "\n".join([line.rstrip(" \t") for line in text.split("\n")])
    return text.rstrip(" \t")


def op_name(node: ast.expr, namespaces: Collection[str]) -> str | None:
    """The op that a dotted name spells, such as `sub.Tensor` or `torch.ops.aten.cat.default`."""
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        return None
    name = ".".join([node.id, *parts]).removeprefix("torch.ops.").removesuffix(".default")
    return name.replace(".", "::", 1) if name.partition(".")[0] in namespaces else name


def moved_to(node: ast.AST, line: int, column: int) -> None:
    """Makes errors in a tree that was parsed on its own point at the text that caused it."""
    for child in ast.walk(node):
        if isinstance(child, ast.expr | ast.stmt):
            child.lineno, child.col_offset = line, column


def names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
