"""Prints loops and guards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from opforge.core.expr import Clause, Expr, Index, Number, Range, Uniform

from ...rules.printing import INDENT
from .accesses import Accesses


class Loops(Accesses):
    @contextlib.contextmanager
    def under(
        self,
        clauses: Sequence[Clause],
        lanes: str | None = None,
        vectors: int = 1,
        later: Sequence[Range] = (),
    ) -> Iterator[None]:
        """The loop of `lanes` must be the last. The caller will open the `later` loops inside."""
        outer, own = self.loops, {each.index for each in clauses if isinstance(each, Range)}
        loops = [each for each in (*clauses, *later) if isinstance(each, Range)]
        known = [loop for loop in loops if _is_known(loop.start, own) and _is_known(loop.stop, own)]
        with contextlib.ExitStack() as stack:
            # What is hoisted to between such loops must run only if the innermost does.
            if known and clauses:
                stack.enter_context(self._unless_empty(known))
            for clause in clauses:
                if not isinstance(clause, Range):
                    stack.enter_context(self._guard(clause))
                    continue
                start, stop = self.ends(clause)
                if clause not in known:
                    stack.enter_context(self.when(f"{start} < {stop}"))
                stack.enter_context(
                    self._loop(clause, start, stop, vectors * (clause.index == lanes))
                )
                self.loops += (clause,)
            yield
        self.loops = outer

    def ends(self, loop: Range) -> list[str]:
        texts = (self.value(end, "integer") for end in (loop.start, loop.stop))
        return [self.let(f"{loop.index}_bound", "integer", text, False) for text in texts]

    @contextlib.contextmanager
    def _unless_empty(self, loops: Sequence[Range]) -> Iterator[None]:
        tests = dict.fromkeys(" < ".join(self.ends(loop)) for loop in loops)
        with self.at(scope := self.child(is_guard=True)):
            yield
        own_loop = f"for (int64_t {self.names.of('index', loops[0].index)} ", "OF_ALONG"
        if len(loops) == 1 and scope.lines[0].startswith(own_loop):
            self.emit(*scope.lines)
        else:
            self.emit(f"if ({' && '.join(tests)}) {{", *(INDENT + x for x in scope.lines), "}")

    def _guard(self, test: Expr) -> AbstractContextManager[None]:
        if self.varies(test):
            return self.masked(self.value(test, "mask"))
        return self.when(self.value(test, "truth"))

    def _loop(
        self, loop: Range, start: str, stop: str, vectors: int
    ) -> AbstractContextManager[None]:
        i, scope = self.names.of("index", loop.index), self.child(loop)
        if not vectors:
            return self.block(f"for (int64_t {i} = {start}; {i} < {stop}; {i}++) {{", scope)
        scope.lanes, scope.active = loop.index, "active"
        return self.block(f"OF_ALONG_{vectors}({i}, {start}, {stop}, {{", scope, "})")


def _is_known(end: Expr, own: set[str]) -> bool:
    """Before any of these loops is entered."""
    return isinstance(end, Number | Uniform) or (isinstance(end, Index) and end.name not in own)
