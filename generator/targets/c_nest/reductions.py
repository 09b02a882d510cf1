"""Prints reductions. One that varies along the lanes round it has a total in each. Any other may
run lanes along an index of its own, and join them at the end."""

from __future__ import annotations

import math

from opforge.core.expr import Expr, Index, Number, Range, Reduce, expressions_of
from opforge.core.nest import is_integer

from .bounds import bounds_of
from .lanes import length_of, reduce_lanes, vectors_at_once, with_lanes_last
from .loops import Loops
from .scopes import bare
from .values import PREFIXES

_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_IDENTITIES = {"sum": "0", "prod": "1", "max": "OF_LOWEST", "min": "OF_HIGHEST"}
_INTEGER_IDENTITIES = _IDENTITIES | {"max": "INT64_MIN", "min": "INT64_MAX"}
_TERMS_PER_BLOCK = 128  # in each lane; a longer sum of floats is made in blocks, to keep its digits


class Reductions(Loops):
    def reduction(self, node: Reduce, form: str) -> str:
        lanes = None if self.varies(node) else reduce_lanes(node)
        kind = "wide" if is_integer(node.value) else "real"
        if node.name.startswith("arg"):
            return self._position(node, lanes, kind)
        kind = "integer" if kind == "wide" and not (lanes or self.varies(node)) else kind
        if kind == "wide" and node.name == "sum" and self._fits_in_blocks(node.value):
            kind = "small"
        total = self._total(node, lanes, kind)
        if lanes and kind == "real":
            finish = "of_extreme" if node.name in ("max", "min") else "of_finish_vector"
            return f"v_splat({finish}_{node.name}({total}))"
        return f"of_int_finish_{node.name}({total})" if lanes else total

    def _total(self, node: Reduce, lanes: str | None, kind: str) -> str:
        varies, prefix, identity = self.varies(node), PREFIXES[kind], _identity(node.name, kind)
        clauses = (lanes and with_lanes_last(node.clauses, lanes, True)) or node.clauses
        nodes = [*expressions_of(clauses), node.value]
        vectors = min(vectors_at_once(nodes, lanes), 4) if lanes and kind == "real" else 1
        if vectors > 1:
            name = self.names.new(node.name)
            self.emit(f"of_vec {name}[] = {{{', '.join([identity] * 4)}}};")
            total, merged = f"{name}[u]", f"of_merge_{node.name}(of_partial_of({name}))"
        else:
            total = merged = self.variable(node.name, kind, identity, varies)
        is_long = node.name == "sum" and kind == "real" and _terms(node) > _TERMS_PER_BLOCK
        is_blocked, outer = is_long or kind == "small", "wide" if kind == "small" else kind
        if is_blocked:
            earlier = self.variable("earlier", outer, _identity("sum", outer), varies)
            merged = f"v_widened({merged})" if kind == "small" else merged
            merged = f"{PREFIXES[outer]}add({earlier}, {merged})"
            count = self.variable("terms", "integer", "0", False)
        with self.under(clauses, lanes, vectors):
            joined = (
                f"{prefix}{_FUNCTIONS[node.name]}({total}, {bare(self.value(node.value, kind))})"
            )
            if lanes or (varies and self.scope.active != "active"):
                joined = f"{prefix}where({self.scope.active}, {joined}, {total})"
            self._update(total, joined, lanes)
            if is_blocked:
                with self.when(f"!OF_USUALLY(++{count} % {_TERMS_PER_BLOCK})"):
                    self.assign(earlier, merged)
                    if vectors > 1:
                        self.emit(f"for (int u = 0; u < 4; u++) {total} = {identity};")
                    else:
                        self.assign(total, identity)
        return merged

    def _fits_in_blocks(self, term: Expr) -> bool:
        """Whether a block of such integers can be added up in 32 bits."""
        return max(map(abs, bounds_of(term, self.arrays))) * _TERMS_PER_BLOCK < 2**31

    def _update(self, variable: str, text: str, lanes: str | None) -> None:
        if lanes:
            self.emit(f"OF_EACH({variable} = {text});")
        else:
            self.assign(variable, text)

    def _position(self, node: Reduce, lanes: str | None, kind: str) -> str:
        """Each lane keeps its best term and where that was."""
        varies, extreme, prefix = self.varies(node), node.name.removeprefix("arg"), PREFIXES[kind]
        over, moves = node.clauses[0], varies or bool(lanes)
        assert isinstance(over, Range)
        best = self.variable("best", kind, _identity(extreme, kind), varies)
        places = self.variable("places", "wide", "v_int_splat(OF_NOWHERE)", varies)
        with self.under(node.clauses, lanes):
            term = self.let("term", kind, self.value(node.value, kind), moves)
            active = self.scope.active if moves else "OF_ALL_LANES"
            takes = f"v_takes({active}, {prefix}beats_{extreme}({term}, {best}), {places})"
            takes = self.let("takes", "mask", takes, moves)
            index = self.value(Index(over.index), "wide")
            self._update(best, f"{prefix}select({takes}, {term}, {best})", lanes)
            self._update(places, f"v_int_select({takes}, {index}, {places})", lanes)
        start = self.value(over.start, "integer")
        if varies:
            return f"v_places_or({places}, {start})"
        finish = "of_finish_vector_" if kind == "real" else "of_int_finish_"
        is_extreme = f"{prefix}eq({best}, {prefix}splat({finish}{extreme}({best})))"
        is_extreme += f" | v_isnan({best})" * (kind == "real")
        return f"of_first_place({is_extreme}, {places}, {start})"


def _identity(reducer: str, kind: str) -> str:
    text = (_IDENTITIES if kind == "real" else _INTEGER_IDENTITIES)[reducer]
    return text if kind == "integer" else f"{PREFIXES[kind]}splat({text})"


def _terms(node: Reduce) -> float:
    loops = [clause for clause in node.clauses if isinstance(clause, Range)]
    is_constant = all(isinstance(end, Number) for end in expressions_of(loops))
    return math.prod(map(length_of, loops)) if is_constant else math.inf
