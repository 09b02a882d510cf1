"""Prints expressions as Triton, in the functions of runner/backends/triton/kernels/language.py."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from opforge.core import expr as f
from opforge.core.expr import Apply, Expr, Number
from opforge.core.nest import FROM_BITS, TO_BITS

# What the compute dtype can be: a float, anything but bool, or anything.
Reals = Literal["float", "number", "any"]

_CHOICE, _COMPARISON, _OR, _XOR, _AND, _SUM, _PRODUCT, _PREFIX, _ATOM = range(9)
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    **dict.fromkeys(("and", "bit_and"), ("&", _AND)),
    **dict.fromkeys(("or", "bit_or"), ("|", _OR)),
    "bit_xor": ("^", _XOR),
    **{name: (sign, _COMPARISON) for name, sign in _COMPARISONS.items()},
}
_PREFIXES = {"neg": "-", "not": "~", "bit_not": "~"}
_FUNCTIONS = {
    # Triton's own `exp`, `log` and so on are approximations.
    **{name: f"libdevice.{name}" for name in f.FLOAT_FUNCTIONS},
    **{name: f"of.{name}" for name in ("sqrt", "rsqrt", "atan2")},
    "abs": "tl.abs",
    "max": "of.maximum",
    "min": "of.minimum",
    "div": "of.divide",
}
# What kernels and their modules use, and then the variables of Triton's own launch code.
_RESERVED = [
    "of",
    "tl",
    "triton",
    "libdevice",
    "launch",
    "nests",
    "call",
    "nest",
    "range",
    "float",
    "len",
    "max",
    "_",
    "index",
    "inside",
    "REAL",
    "INDEX",
    "ROWS",
    "COLUMNS",
    "LANES",
    "DEPTH",
    "PARTS",
    "PASS",
    "grid",
    "warmup",
    "debug",
    "options",
    "params",
    "specialization",
    "specialize_impl",
    "backend",
    "interpreter_semantic",
    "num_warps",
    "num_stages",
    "num_ctas",
    "device",
    "device_type",
    "stream",
    "arch",
]


class Code(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def conjunction(truths: Iterable[Code]) -> str:
    distinct = list(dict.fromkeys(truths))
    if len(distinct) == 1:
        return distinct[0].text
    return " & ".join(each.within(_AND) for each in distinct) or "True"


def less(a: str, b: str) -> Code:
    return Code(f"{a} < {b}", _COMPARISON)


def as_tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


class Names:
    """The registry's names, changed only where they would clash."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = {*_RESERVED, *keyword.kwlist, *reserved}

    def new(self, hint: str) -> str:
        stem = re.sub(r"^(?=\d)|^_{2,}|\W", "_", hint, flags=re.ASCII)
        name, count = stem, 1
        while name in self.taken:
            count += 1
            name = f"{stem}_{count}"
        self.taken.add(name)
        return name


def reals_of(nodes: Iterable[Expr], otherwise: Reals = "any") -> Reals:
    """As far as the functions show it."""
    for node in nodes:
        if isinstance(node, Apply) and (node.name in f.FLOAT_FUNCTIONS or node.name == "div"):
            return "float"
    return otherwise


class Printer:
    """A subclass names the leaves."""

    def __init__(self, reals: Reals, integers: str) -> None:
        self._reals, self._integers = reals, f"tl.{integers}"

    def dtype(self, is_integer: bool) -> str:
        return self._integers if is_integer else "REAL"

    def text(self, node: Expr) -> str:
        return self.code(node).text

    def code(self, node: Expr) -> Code:
        """A tensor, and never a Python number."""
        match node:
            case Number(value):
                return Code(f"of.constant({_literal(value).text}, {self.dtype(node.is_integer)})")
            case f.Flag():
                return Code(f"tl.full((), {self.name(node)}, tl.int1)")
            case Apply("select", (f.Flag() as flag, chosen, other)):
                arms = self.code(chosen).within(_COMPARISON), self.code(other).within(_CHOICE)
                return Code(f"{arms[0]} if {self.name(flag)} else {arms[1]}", _CHOICE)
            case Apply("select", (test, *arms_)):
                condition = self.text(test)
                a, b = self.pair(arms_)
                return Code(f"tl.where({condition}, {a.text}, {b.text})")
            case Apply():
                return self.applied(node)
        return Code(self.name(node))

    def name(self, leaf: Expr) -> str:
        raise NotImplementedError

    def pair(self, nodes: Sequence[Expr], is_converted: bool = False) -> list[Code]:
        """A literal stays bare beside a tensor, if it then gets that tensor's dtype."""
        codes: list[Code] = []
        for node, other in zip(nodes, nodes[::-1], strict=True):
            may_be_bare = isinstance(node, Number) and (codes or not isinstance(other, Number))
            if isinstance(node, Number) and may_be_bare and (is_converted or self._fits(node)):
                codes.append(_literal(node.value))
            else:
                codes.append(self.code(node))
        return codes

    def _fits(self, number: Number) -> bool:
        if self._reals == "float" and not number.is_integer:
            return True
        if isinstance(number.value, float):
            return False
        if number.is_integer:
            return abs(number.value) < 2**31
        return self._reals == "number" and 0 <= number.value < 128

    def applied(self, node: Apply) -> Code:
        name, args = node.name, node.args
        is_square = name == "pow" and args[1] == Number(2, node.is_integer)
        if is_square and not isinstance(args[0], Apply | Number):
            return Code(" * ".join([self.text(args[0])] * 2), _PRODUCT)
        may_add_bools = name == "add" and self._reals == "any" and not node.is_integer
        if name in _INFIX and not may_add_bools:
            (sign, precedence), (a, b) = _INFIX[name], self.pair(args)
            # Bit operators get brackets even where Python needs none.
            least = _SUM if precedence < _SUM else precedence
            left = a.text if a.precedence == precedence != _COMPARISON else a.within(least)
            return Code(f"{left} {sign} {b.within(max(least, precedence + 1))}", precedence)
        if len(args) == 2:
            a, b = self.pair(args, is_converted=True)
            return Code(f"{_FUNCTIONS.get(name, f'of.{name}')}({a.text}, {b.text})")
        return self._of_one(node, self.code(args[0]))

    def _of_one(self, node: Apply, a: Code) -> Code:
        name, dtype = node.name, node.name.rpartition("_")[2]
        if name in _PREFIXES:
            return Code(f"{_PREFIXES[name]}{a.within(_ATOM)}", _PREFIX)
        if name == "nonzero":
            return Code(f"{a.within(_SUM)} != 0", _COMPARISON)
        if name in ("number", "real"):
            return Code(f"{a.within(_ATOM)}.to({self.dtype(name == 'number' and node.is_integer)})")
        if name == "int":
            return Code(f"of.cast({a.text}, tl.int64)")
        if name.startswith((f.ROUND_TO, TO_BITS, FROM_BITS)):
            real = ", REAL" * name.startswith(FROM_BITS)
            return Code(f"of.{name.removesuffix(f'_{dtype}')}({a.text}, tl.{dtype}{real})")
        return Code(f"{_FUNCTIONS.get(name, f'of.{name}')}({a.text})")


def _literal(value: float) -> Code:
    if isinstance(value, float) and not math.isfinite(value):
        return Code(f'float("{value}")')
    return Code(repr(value), _PREFIX if repr(value).startswith("-") else _ATOM)
