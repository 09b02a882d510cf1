"""The dtypes that a value of the rules may have in some call, judged from the entry alone."""

from __future__ import annotations

from collections.abc import Mapping

from opforge.core import dtypes
from opforge.core.schema import Kind

from . import ir
from .op_rules import OpRules
from .primitives import VIEWS

Dtypes = frozenset[str]
ANY, FLOATS = frozenset(dtypes.CONVERTIBLE), frozenset(dtypes.FLOATS + dtypes.FLOAT8)

_FIXED = {
    **dict.fromkeys(("positions", "whole_constant", "int_to_scalar"), "int64"),
    **dict.fromkeys(("at_most", "bool_to_scalar"), "bool"),
    **dict.fromkeys(("constant", "float_to_scalar"), "float64"),
    "noise": "float32",
}
_AS_FIRST_ARGUMENT = (
    *(*VIEWS, "flat", "number", "dtype", "known_tensor", "tensor_at"),
    *("tensor_vote", "scalar_vote", "dtype_vote", "elected"),
)
_TRACKED = (Kind.TENSOR, Kind.TENSORS, Kind.DTYPE, Kind.SCALAR)


class PossibleDtypes:
    """For tensors, dtypes and Scalars. What it cannot follow may have any dtype."""

    def __init__(self, rules: OpRules) -> None:
        self._params = rules.params
        block = tuple(rules.builder.statements)
        self._functions = {function.name: function for function in rules.defs.used_by(block)}
        self._returned: dict[tuple[str, tuple[Dtypes, ...]], Dtypes] = {}
        self._variables: dict[ir.Expr, Dtypes] = {}
        self._follow(block, self._variables)

    def __call__(self, expr: ir.Expr) -> Dtypes:
        return self._of(expr, self._variables) or ANY

    def _follow(self, block: ir.Block, known: dict[ir.Expr, Dtypes]) -> Dtypes:
        """Fills `known`, and gives what the block may return."""
        returned: Dtypes = frozenset()
        for statement in ir.statements_in(block):
            match statement:
                case ir.Let(target, value) if target.kind in _TRACKED:
                    known[target] = self._of(value, known)
                case ir.Assign(target, value) if target.kind in _TRACKED:
                    known[target] = known.get(target, ANY) | self._of(value, known)
                case ir.Return(value) if value is not None:
                    returned |= self._of(value, known)
        return returned

    def _of(self, expr: ir.Expr, known: Mapping[ir.Expr, Dtypes]) -> Dtypes:
        match expr:
            case ir.Const(None):
                return frozenset()
            case ir.Const(str(name), Kind.DTYPE):
                return frozenset([dtypes.PART_OF.get(name, name)])
            case ir.Argument(name=name) if self._params[name].dtypes:
                return frozenset(dtypes.PART_OF.get(d, d) for d in self._params[name].dtypes)
            case ir.Apply(name) if name in _FIXED:
                return frozenset([_FIXED[name]])
            case ir.Apply(name, (first, *_)) if name in _AS_FIRST_ARGUMENT:
                return self._of(first, known)
            case ir.Apply("new", (_, dtype, _)):
                return self._of(dtype, known)
            case ir.Apply("choose", (_, tensor, ir.Apply("whole_constant"))) if (
                found := self._of(tensor, known)
            ) <= FLOATS:
                return found  # the number only stands in for an absent float
            case ir.Apply("choose", (_, then, otherwise)):
                return self._of(then, known) | self._of(otherwise, known)
            case ir.Apply("join_votes", (left, right)):
                return _promoted(self._of(left, known), self._of(right, known))
            case ir.CallDef(name, args) if name in self._functions:
                return self._call(self._functions[name], tuple(self._of(a, known) for a in args))
        return known.get(expr, ANY)

    def _call(self, function: ir.Function, given: tuple[Dtypes, ...]) -> Dtypes:
        key = function.name, given
        if key not in self._returned:
            known: dict[ir.Expr, Dtypes] = dict(zip(function.params, given, strict=True))
            self._returned[key] = self._follow(function.body, known)
        return self._returned[key]


def _promoted(left: Dtypes, right: Dtypes) -> Dtypes:
    """Ranks decide the width, so only the category is known."""
    if left <= FLOATS or right <= FLOATS:
        return FLOATS
    return ANY if (left | right) & FLOATS else ANY - FLOATS
