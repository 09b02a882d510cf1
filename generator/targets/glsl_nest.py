"""Prints a pass of a loop nest as GLSL. templates/glsl/nest.glsl says how its loops pause."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from opforge.core.dtypes import macro
from opforge.core.expr import Apply, Clause, Element, Expr, Index, Number, Range, Reduce, Uniform
from opforge.core.nest import FROM_BITS, TO_BITS, Store, free_indices, is_integer

from ..nests.passes import Pass
from .glsl_formula import applied, code, name

_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_REAL_STARTS = {
    "sum": "of_real(0)",
    "prod": "of_real(1)",
    "max": "of_lowest()",
    "min": "of_highest()",
}
_INTEGER_STARTS = {
    "sum": "of_integer(0)",
    "prod": "of_integer(1)",
    "max": "OF_INT_LOWEST",
    "min": "OF_INT_HIGHEST",
}


@dataclass
class _Statement:
    text: str
    loops_after: int  # how many loops have been opened by its end
    body: list[_Statement] | None = None
    results: dict[Expr, str] = field(
        default_factory=dict
    )  # of the reductions that its body has made


class PassCode:
    def __init__(self, shown: Pass) -> None:
        self._pass = shown
        self.variables: list[tuple[str, str]] = []  # "real" or "integer", and the name
        self._indices = {each.index: f"i_{name(each.index)}" for each in shown.grid}
        self._loops = 0
        self._block = top = _Statement("", 0, [])
        with self._under([shown.over] if shown.over else []):
            for store in shown.stores:
                self._store(store)
        self.lines = list(_lines(top.body or []))

    def _store(self, store: Store) -> None:
        self._block.results = {}  # the last store may have changed what they read
        target, array = store.target, name(store.target.name)
        with self._under(store.clauses):
            value = store.value
            if store.combine:
                value = Apply(store.combine, (target, value), target.is_integer)
            text, at = self._value(value), self._offset(target)
            if self._pass.is_atomic:
                self._emit(f"atomicMax(OF_WORD({array}, {at}), of_low_word({text}));")
            elif target.is_integer:
                self._emit(f"write_{array}({at}, of_int_encode({text}, OF_DTYPE({array})));")
            else:
                self._emit(f"store_{array}({at}, {text});")

    def _value(self, node: Expr) -> str:
        """An expression, after statements for the reductions in it."""
        match node:
            case Index(index):
                return self._indices[index]
            case Element():
                array, at = name(node.name), self._offset(node)
                if node.is_integer:
                    return f"of_int_decode(read_{array}({at}), OF_DTYPE({array}))"
                return f"load_{array}({at})"
            case Reduce():
                if node not in self._block.results:
                    result = (
                        self._search(node) if node.name.startswith("arg") else self._total(node)
                    )
                    self._block.results[node] = result
                return self._block.results[node]
            case Apply("select" | "and" | "or", (first, *arms)):
                texts = [test := self._value(first)]
                for arm, guard in zip(arms, [test, f"!{test}"][node.name == "or" :], strict=False):
                    with self._within(f"if ({guard})"):
                        texts.append(self._value(arm))
                return applied(node, texts)
            case Apply("int", (real,)):
                return f"of_int_from_real({self._value(real)})"
            case Apply(function, (arg,)) if function.startswith((TO_BITS, FROM_BITS)):
                kind, _, dtype = function.rpartition("_")
                return f"of_stored_{kind}({self._value(arg)}, {macro(dtype)})"
            case Apply():
                return applied(node, [self._value(arg) for arg in node.args])
        return code(node)

    def _offset(self, element: Element) -> str:
        array = name(element.name)
        terms = (
            f"of_low_word({self._value(subscript)}) * stride{dim}_{array}"
            for dim, subscript in enumerate(element.subscripts)
        )
        return " + ".join([f"start_{array}", *terms])

    def _total(self, node: Reduce) -> str:
        starts = _INTEGER_STARTS if node.is_integer else _REAL_STARTS
        total = self._variable(node.name, node.is_integer, starts[node.name])
        if node.name == "sum" and not node.is_integer:
            lost = self._variable("lost", False, starts["sum"])
            with self._under(node.clauses):
                self._emit(f"of_accumulate({total}, {lost}, {self._value(node.value)});")
            return f"of_accumulated({total}, {lost})"
        function = f"of_{'int_' * node.is_integer}{_FUNCTIONS[node.name]}"
        with self._under(node.clauses):
            self._emit(f"{total} = {function}({total}, {self._value(node.value)});")
        return total

    def _search(self, node: Reduce) -> str:
        over, of_integers = node.clauses[0], is_integer(node.value)
        assert isinstance(over, Range)
        best = self._variable("best", of_integers, code(Number(0, of_integers)))
        found = self._variable("found", True, "of_integer(0)")
        place = self._variable("place", True, self._value(over.start))
        function, seeks_max = f"of_{'int_' * of_integers}seek", str(node.name == "argmax").lower()
        with self._under(node.clauses):
            candidate = f"{self._value(node.value)}, {self._indices[over.index]}"
            self._emit(f"{function}({best}, {place}, {found}, {candidate}, {seeks_max});")
        return place

    @contextlib.contextmanager
    def _under(self, clauses: Sequence[Clause]) -> Iterator[None]:
        outer = self._indices
        with contextlib.ExitStack() as stack:
            for clause in clauses:
                if isinstance(clause, Range):
                    stack.enter_context(self._loop(clause))
                else:
                    stack.enter_context(self._within(f"if ({self._value(clause)})"))
            yield
        self._indices = outer

    @contextlib.contextmanager
    def _loop(self, loop: Range) -> Iterator[None]:
        start, stop = self._value(loop.start), self._value(loop.stop)
        index = self._variable(f"k_{name(loop.index)}", True, start)
        if not isinstance(loop.stop, Number | Uniform):
            stop = self._variable("stop", True, stop)
        self._indices = {**self._indices, loop.index: index}
        with self._within(f"OF_LOOP({self._loops + 1}, {index}, {stop})"):
            self._loops += 1
            known = self._block.results.items()
            self._block.results = {
                n: text for n, text in known if loop.index not in free_indices(n)
            }
            yield

    @contextlib.contextmanager
    def _within(self, heading: str) -> Iterator[None]:
        outer = self._block
        self._block = inner = _Statement(heading, 0, [], dict(outer.results))
        yield
        self._block, inner.loops_after = outer, self._loops
        if inner.body and outer.body is not None:
            outer.body.append(inner)

    def _variable(self, hint: str, holds_integer: bool, first: str) -> str:
        variable = f"{hint.rstrip('_')}_{len(self.variables) + 1}"
        self.variables.append(("integer" if holds_integer else "real", variable))
        self._emit(f"{variable} = {first};")
        return variable

    def _emit(self, text: str) -> None:
        assert self._block.body is not None
        self._block.body.append(_Statement(text, self._loops))


def _lines(statements: Sequence[_Statement]) -> Iterator[str]:
    """What has a loop after it is passed over on the way back into that loop."""
    for each in statements:
        is_passed = each.loops_after < statements[-1].loops_after
        text = f"OF_UNLESS_PAST({each.loops_after}) {each.text}" if is_passed else each.text
        if each.body is None:
            yield text
        else:
            yield f"{text} {{"
            yield from (f"    {line}" for line in _lines(each.body))
            yield "}"
