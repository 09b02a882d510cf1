"""Prints loops and guards, and the reductions that run in them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from opforge.core.expr import Clause, Expr, Index, Number, Range, Reduce, Uniform, expressions_of
from opforge.core.nest import is_integer

from .accesses import Accesses
from .lanes import length_of, reduce_lanes, vectors_at_once, with_lanes_last
from .scopes import INDENT, bare
from .values import PREFIXES

_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_IDENTITIES = {"sum": "0", "prod": "1", "max": "OF_LOWEST", "min": "OF_HIGHEST"}
_INTEGER_IDENTITIES = _IDENTITIES | {"max": "INT64_MIN", "min": "INT64_MAX"}
_TERMS_PER_BLOCK = 128  # in each lane; a longer sum of floats is made in blocks, to keep its digits


class Loops(Accesses):
    @contextlib.contextmanager
    def under(
        self,
        clauses: Sequence[Clause],
        lanes: str | None = None,
        vectors: int = 1,
        later: Sequence[Range] = (),
    ) -> Iterator[None]:
        """The loop of `lanes` must be the last. `later` are loops that the caller will open inside."""
        outer = self.loops
        with contextlib.ExitStack() as stack:
            # Whatever lies between such loops is reached only if the innermost is.
            fixed = [
                c
                for c in (*clauses, *later)
                if isinstance(c, Range) and self._is_known_ahead(c, clauses)
            ]
            if fixed and clauses:
                stack.enter_context(self._unless_empty(fixed))
            for clause in clauses:
                if not isinstance(clause, Range):
                    stack.enter_context(self._guard(clause))
                    continue
                ends = [
                    self.let("bound", "integer", self.value(end, "integer"), False)
                    for end in (clause.start, clause.stop)
                ]
                if clause not in fixed:
                    stack.enter_context(self.when(" < ".join(ends)))
                stack.enter_context(
                    self._loop(clause, *ends, vectors if clause.index == lanes else 0)
                )
                self.loops += (clause,)
            yield
        self.loops = outer

    def _is_known_ahead(self, loop: Range, clauses: Sequence[Clause]) -> bool:
        own = {clause.index for clause in clauses if isinstance(clause, Range)}
        ends = loop.start, loop.stop
        return all(
            isinstance(end, Number | Uniform) or (isinstance(end, Index) and end.name not in own)
            for end in ends
        )

    @contextlib.contextmanager
    def _unless_empty(self, loops: Sequence[Range]) -> Iterator[None]:
        pairs = ([self.value(end, "integer") for end in (each.start, each.stop)] for each in loops)
        tests = [" < ".join(pair) for pair in pairs]
        scope, index = self.child(is_guard=True), self.names.of("index", loops[0].index)
        with self.at(scope):
            yield
        if len(loops) == 1 and scope.lines[0].startswith((f"for (int64_t {index} ", "OF_ALONG")):
            self.emit(*scope.lines)
        else:
            self.emit(
                f"if ({' && '.join(dict.fromkeys(tests))}) {{",
                *(INDENT + line for line in scope.lines),
                "}",
            )

    def _guard(self, test: Expr) -> contextlib.AbstractContextManager[None]:
        return (
            self.masked(self.value(test, "mask"))
            if self.varies(test)
            else self.when(self.value(test, "truth"))
        )

    def _loop(
        self, loop: Range, start: str, stop: str, vectors: int
    ) -> contextlib.AbstractContextManager[None]:
        index, scope = self.names.of("index", loop.index), self.child(loop)
        if not vectors:
            return self.block(
                f"for (int64_t {index} = {start}; {index} < {stop}; {index}++) {{", scope
            )
        scope.lanes, scope.active = loop.index, "active"
        return self.block(f"OF_ALONG_{vectors}({index}, {start}, {stop}, {{", scope, "})")

    def reduction(self, node: Reduce, form: str) -> str:
        """Its lanes are those of the loop round it if it varies along them, and else its own."""
        varies = self.varies(node)
        lanes = None if self.scope.lanes else reduce_lanes(node)
        clauses = (lanes and with_lanes_last(node.clauses, lanes, True)) or node.clauses
        kind = "real" if not is_integer(node.value) else "wide" if varies or lanes else "integer"
        if node.name.startswith("arg"):
            return self._position(node, lanes, "real" if kind == "real" else "wide")
        identity = (_IDENTITIES if kind == "real" else _INTEGER_IDENTITIES)[node.name]
        identity = identity if kind == "integer" else f"{PREFIXES[kind]}splat({identity})"
        nodes = [*expressions_of(clauses), node.value]
        vectors = min(vectors_at_once(nodes, lanes), 4) if lanes and kind == "real" else 1
        if vectors > 1:
            name = self.names.new(node.name)
            self.emit(f"of_vec {name}[] = {{{', '.join([identity] * 4)}}};")
            total = f"{name}[u]"
        else:
            total = self.variable(node.name, kind, identity, varies)
        terms = math.prod(
            length_of(c)
            if isinstance(c, Range) and isinstance(c.stop, Number) and isinstance(c.start, Number)
            else math.inf
            for c in clauses
            if isinstance(c, Range)
        )
        is_blocked = node.name == "sum" and kind == "real" and terms > _TERMS_PER_BLOCK
        merged = (
            f"of_merge_{node.name}(of_partial_of({total.removesuffix('[u]')}))"
            if vectors > 1
            else total
        )
        if is_blocked:
            before = self.variable("earlier", "real", identity, varies)
            count = self.variable("terms", "integer", "0", False)
        with self.under(clauses, lanes, vectors):
            joined = f"{PREFIXES[kind]}{_FUNCTIONS[node.name]}({total}, {bare(self.value(node.value, kind))})"
            if lanes or (varies and self.scope.active != "active"):
                joined = f"{PREFIXES[kind]}where({self.scope.active}, {joined}, {total})"
            self._update(total, joined, bool(lanes))
            if is_blocked:
                with self.when(f"!OF_USUALLY(++{count} % {_TERMS_PER_BLOCK})"):
                    self.assign(before, f"v_add({before}, {merged})")
                    if vectors > 1:
                        self.emit(f"for (int u = 0; u < 4; u++) {total} = {identity};")
                    else:
                        self.assign(total, identity)
        result = f"v_add({before}, {merged})" if is_blocked else merged
        if lanes:
            return (
                f"v_splat(of_finish_vector_{node.name}({result}))"
                if kind == "real"
                else f"of_int_finish_{node.name}({result})"
            )
        return result

    def _update(self, variable: str, text: str, is_in_lanes: bool) -> None:
        if is_in_lanes:
            self.emit(f"OF_EACH({variable} = {text});")
        else:
            self.assign(variable, text)

    def _position(self, node: Reduce, lanes: str | None, kind: str) -> str:
        """Each lane keeps its best term and where that was."""
        varies, extreme, prefix = self.varies(node), node.name.removeprefix("arg"), PREFIXES[kind]
        over = node.clauses[0]
        assert isinstance(over, Range)
        identity = (_IDENTITIES if kind == "real" else _INTEGER_IDENTITIES)[extreme]
        best = self.variable("best", kind, f"{prefix}splat({identity})", varies)
        places = self.variable("places", "wide", "v_int_splat(OF_NOWHERE)", varies)
        moves = varies or bool(lanes)
        with self.under(node.clauses, lanes):
            term = self.let("term", kind, self.value(node.value, kind), moves)
            active = self.scope.active if moves else "OF_ALL_LANES"
            takes = f"v_takes({active}, {prefix}beats_{extreme}({term}, {best}), {places})"
            takes = self.let("takes", "mask", takes, moves)
            index = self.value(Index(over.index), "wide")
            self._update(best, f"{prefix}select({takes}, {term}, {best})", bool(lanes))
            self._update(places, f"v_int_select({takes}, {index}, {places})", bool(lanes))
        start = self.value(over.start, "integer")
        if varies:
            return f"v_int_select(v_int_eq({places}, v_int_splat(OF_NOWHERE)), v_int_splat({start}), {places})"
        if kind == "real":
            is_extreme = (
                f"v_eq({best}, v_splat(of_finish_vector_{extreme}({best}))) | v_isnan({best})"
            )
        else:
            is_extreme = f"v_int_eq({best}, v_int_splat(of_int_finish_{extreme}({best})))"
        place = self.let("place", "integer", f"of_first_place({is_extreme}, {places})", False)
        return f"({place} == OF_NOWHERE ? {start} : {place})"
