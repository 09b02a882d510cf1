"""The nested blocks of one C function, so that each value can be put outside the loops that it does
not depend on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from opforge.core.expr import Expr, Range
from opforge.core.nest import unused_name

from ...names import safe_name
from ...rules.printing import INDENT

# The parameters and the variables of templates/c/indexed.c.j2 and of the macros in nest.h.
_TAKEN = (
    "u vectors active stored is_plain frame first stop worker batch line count to at tile tiling "
    "done index_dtype"
)


@dataclass
class Scope:
    parent: Scope | None = None
    loop: Range | None = None
    is_guard: bool = False  # what is read inside may be out of range outside
    lanes: str | None = None  # the index that lanes run along
    active: str = "active"  # the lanes that take part
    lines: list[str] = field(default_factory=list)
    known: dict[tuple[Expr, str], str] = field(default_factory=dict)

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


class Names:
    """C names. A tensor, a uniform and an index may all have one name in the registry."""

    def __init__(self) -> None:
        self._given: dict[tuple[str, str], str] = {}
        self._used = set(_TAKEN.split())

    def of(self, kind: str, name: str) -> str:
        if (kind, name) not in self._given:
            self._given[kind, name] = self.new(name)
        return self._given[kind, name]

    def rename(self, kind: str, name: str, hint: str) -> str:
        self._given[kind, name] = self.new(hint)
        return self._given[kind, name]

    def new(self, hint: str) -> str:
        name = unused_name(safe_name(hint), self._used)
        self._used.add(name)
        return name

    def copy(self) -> Names:
        names = Names()
        names._given, names._used = dict(self._given), set(self._used)
        return names


class Blocks:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.scope = Scope()

    def emit(self, *lines: str) -> None:
        self.scope.lines += lines

    @contextlib.contextmanager
    def at(self, scope: Scope) -> Iterator[None]:
        """What is emitted meanwhile comes ahead of the blocks that are open inside that scope."""
        inner, self.scope = self.scope, scope
        yield
        self.scope = inner

    def child(self, loop: Range | None = None, is_guard: bool = False) -> Scope:
        return Scope(self.scope, loop, is_guard, self.scope.lanes, self.scope.active)

    @contextlib.contextmanager
    def block(self, opening: str, scope: Scope, closing: str = "}") -> Iterator[None]:
        with self.at(scope):
            yield
        self.emit(opening, *(INDENT + line for line in scope.lines), closing)

    def when(self, condition: str) -> contextlib.AbstractContextManager[None]:
        return self.block(f"if ({bare(condition)}) {{", self.child(is_guard=True))

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when`. Both arms are printed together, after all that they hoist."""
        scope = self.child(is_guard=True)
        start = len(self.scope.lines)
        first = max(k for k in range(start) if self.scope.lines[k].startswith("if ("))
        then = self.scope.lines[first:-1]
        del self.scope.lines[first:]
        with self.at(scope):
            yield
        self.emit(*then, "} else {", *(INDENT + line for line in scope.lines), "}")


def bare(text: str) -> str:
    """Without brackets round the whole."""
    depth = 0
    for character in text[:-1]:
        depth += (character == "(") - (character == ")")
        if not depth:
            return text
    return text[1:-1] if text.startswith("(") else text
