"""Every primitive of the lowered rules, with its Python and its C spelling side by side.

`rt` is core/checks.py, and the `of_` functions are in templates/c/runtime/rules.h. A C
spelling that takes `call` can refuse the call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from opforge.core.schema import Kind

from . import ir
from .budget import check_size
from .step_primitives import BUILDERS, STEP_SPELLINGS

BOOL, INT, FLOAT, SCALAR = Kind.BOOL, Kind.INT, Kind.FLOAT, Kind.SCALAR
DTYPE, INTS, TENSOR, TENSORS = Kind.DTYPE, Kind.INTS, Kind.TENSOR, Kind.TENSORS

VIEWS = ("permute", "reshape", "slice", "box", "flip", "expand", "strided", "parts")

# How tightly a spelling binds; an operand that binds no tighter gets brackets.
CHOICE, LOGIC, COMPARISON, ARITHMETIC, ATOM = range(5)


@dataclass(frozen=True)
class Primitive:
    result: Kind | None  # None: the last argument's
    python: str
    c: str
    binding: int = ATOM
    reads_data: bool = False
    builds: bool = False  # in C, returns storage and not a pointer to it
    header: str | None = None  # what C must include for it, besides rules.h

    @property
    def can_refuse(self) -> bool:
        return "(call" in self.c


def _function(name: str, result: Kind, *, refuses: bool = False, **flags: Any) -> Primitive:
    """A primitive that is a function of the same name on both sides."""
    first = "call, " if refuses else ""
    return Primitive(result, f"rt.{name}({{all}})", f"of_{name}({first}{{all}})", ATOM, **flags)


def _infix(result: Kind, python: str, c: str, binding: int) -> Primitive:
    return Primitive(result, f"{{0}} {python} {{1}}", f"{{0}} {c} {{1}}", binding)


def _checked(name: str, operator: str) -> Primitive:
    return Primitive(INT, f"rt.checked({{0}} {operator} {{1}})", f"of_{name}(call, {{0}}, {{1}})")


def _planning(name: str, result: Kind) -> Primitive:
    return Primitive(result, f"call.{name}({{all}})", f"of_{name}(call, {{all}})")


PRIMITIVES: dict[str, Primitive] = {
    "choose": Primitive(None, "{1} if {0} else {2}", "{0} ? {1} : {2}", CHOICE),
    "and": _infix(BOOL, "and", "&&", LOGIC),
    "or": _infix(BOOL, "or", "||", LOGIC),
    "not": Primitive(BOOL, "not {0}", "!{0}", COMPARISON),
    **{sign: _infix(BOOL, sign, sign, COMPARISON) for sign in ("==", "!=", "<", "<=", ">", ">=")},
    "same_text": Primitive(BOOL, "{0} == {1}", "strcmp({0}, {1}) == 0", COMPARISON),
    "same_ints": Primitive(BOOL, "{0} == {1}", "of_same_ints({0}, {1})", COMPARISON),
    "other_ints": Primitive(BOOL, "{0} != {1}", "!of_same_ints({0}, {1})", COMPARISON),
    "omits": Primitive(BOOL, "{1} not in {0}", "!of_contains({0}, {1})", COMPARISON),
    "contains": Primitive(BOOL, "{1} in {0}", "of_contains({0}, {1})", COMPARISON),
    # Integers
    "add": _checked("add", "+"),
    "subtract": _checked("subtract", "-"),
    "multiply": _checked("multiply", "*"),
    "floor_divide": _function("floor_divide", INT, refuses=True),
    "modulo": _function("modulo", INT, refuses=True),
    "min": Primitive(INT, "min({all})", "of_min({all})"),
    "max": Primitive(INT, "max({all})", "of_max({all})"),
    # Floats and scalars
    **{f"float{sign}": _infix(FLOAT, sign, sign, ARITHMETIC) for sign in "+-"},
    "float*": Primitive(FLOAT, "{0} * {1}", "of_times({0}, {1})", ARITHMETIC),
    "single": _function("single", FLOAT),
    "float/": Primitive(FLOAT, "rt.divide({all})", "of_divide({all})"),
    "ceil": _function("ceil", INT, refuses=True),
    "floor": _function("floor", INT, refuses=True),
    "truncate": _function("truncate", INT, refuses=True),
    "negate_scalar": _function("negate_scalar", SCALAR),
    "bool_to_int": Primitive(INT, "int({0})", "(int64_t)({0})"),
    "int_to_float": Primitive(FLOAT, "rt.as_float({0})", "(double)({0})"),
    "scalar_to_float": Primitive(FLOAT, "rt.as_float({0})", "of_scalar_value({0})"),
    "bool_to_scalar": Primitive(SCALAR, "rt.scalar({0})", "of_bool_scalar({0})"),
    "int_to_scalar": Primitive(SCALAR, "rt.scalar({0})", "of_int_scalar({0})"),
    "float_to_scalar": Primitive(SCALAR, "rt.scalar({0})", "of_float_scalar({0})"),
    # dtypes
    "is_float": _function("is_float", BOOL),
    "is_float8": _function("is_float8", BOOL),
    "can_cast": _function("can_cast", BOOL),
    "fits": _function("fits", BOOL),
    "tensor_vote": _function("tensor_vote", INT),
    "scalar_vote": _function("scalar_vote", INT),
    "dtype_vote": _function("dtype_vote", INT),
    "join_votes": _function("join_votes", INT),
    "elected": _function("elected", DTYPE),
    # Lists
    "list": Primitive(INTS, "[{all}]", "OF_INTS({all})"),
    "length": Primitive(INT, "len({0})", "{0}.count"),
    "known_int": Primitive(INT, "{0}[{1}]", "{0}.items[{1}]"),
    "known_tensor": Primitive(TENSOR, "{0}[{1}]", "&{0}.items[{1}]"),
    "known_float": Primitive(FLOAT, "{0}[{1}]", "{0}.items[{1}]"),
    "float_at": Primitive(FLOAT, "rt.at({all})", "of_float_at(call, {all})"),
    "int_at": Primitive(INT, "rt.at({all})", "of_int_at(call, {all})"),
    "tensor_at": Primitive(TENSOR, "rt.at({all})", "of_tensor_at(call, {all})"),
    "position": _function("position", INT, refuses=True),
    "bound": _function("bound", INT),
    "sublist": Primitive(INTS, "{0}[{1}:{2}]", "of_sublist({all})"),
    "push": Primitive(BOOL, "rt.push({all})", "of_push(call, {owner}, {1})"),
    "extend": Primitive(BOOL, "rt.extend({all})", "of_extend(call, {owner}, {1})"),
    "axis": _function("axis", INT, refuses=True),
    "axes": _function("axes", INTS, refuses=True, builds=True),
    # Tensors
    "shape": Primitive(INTS, "{0}.shape", "of_shape({0})"),
    "rank": Primitive(INT, "{0}.rank", "{0}->rank"),
    "numel": Primitive(INT, "{0}.numel", "of_numel({0})"),
    "dtype": Primitive(DTYPE, "{0}.dtype", "of_dtype_of({0})"),
    "present": Primitive(BOOL, "{0} is not rt.ABSENT", "!of_absent({0})", COMPARISON),
    **{
        name: _function(name, TENSOR, refuses=True, builds=True)
        for name in (*VIEWS, "positions", "at_most", "noise")
    },
    "flat": _function("flat", TENSOR, refuses=True, builds=True, header="flat.h"),
    "number": Primitive(TENSOR, "rt.constant({0})", "of_number(call, {0})", builds=True),
    "count_nonzero": _function(
        "count_nonzero", INT, refuses=True, reads_data=True, header="count.h"
    ),
    "count_within": _function("count_within", INT, refuses=True, reads_data=True, header="count.h"),
    "constant": Primitive(TENSOR, "rt.constant({0})", "OF_CONSTANT({0})"),
    "whole_constant": Primitive(TENSOR, "rt.constant({0})", "OF_WHOLE_CONSTANT({0})"),
    "item": _function("item", INT, refuses=True, reads_data=True),
    "total": _function("data_total", INT, refuses=True, reads_data=True, header="total.h"),
    "taken_total": _function("taken_total", INT, refuses=True, reads_data=True, header="total.h"),
    "ascends": _function("ascends", BOOL, refuses=True, reads_data=True, header="total.h"),
    "first_outside": _function("first_outside", INT, refuses=True, reads_data=True),
    "first_taken_outside": _function("first_taken_outside", INT, refuses=True, reads_data=True),
    "first_shared": _function("first_shared", INT, refuses=True, reads_data=True),
    "highest": _function("highest", INT, refuses=True, reads_data=True, header="total.h"),
    "all_distinct": _function("all_distinct", BOOL, refuses=True, reads_data=True),
    # The plan
    "new": _planning("new", TENSOR),
    "output_count": Primitive(INT, "len(call.outputs)", "call->output_count"),
    "outputs_from": Primitive(TENSORS, "call.outputs[{0}:]", "of_outputs_from(call, {0})"),
    "normalised": Primitive(BOOL, "call.note({all})", "{1}"),
    "compute_in": _planning("compute_in", BOOL),
    "plan_copy": _planning("plan_copy", BOOL),
    "require_broadcast": _function("require_broadcast", BOOL, refuses=True),
    "require_gather": _function("require_gather", BOOL, refuses=True),
    "require_scatter": _function("require_scatter", BOOL, refuses=True),
    "plan_windows": _planning("plan_windows", BOOL),
    "plan_weights": _planning("plan_weights", BOOL),
    "add_window": Primitive(
        BOOL, "call.add_window({all})", "of_add_window(call, {1}, {2}, {3}, {4})"
    ),
    "add_weight": Primitive(BOOL, "call.add_weight({all})", "of_add_weight(call, {1})"),
    "require_product": _planning("require_product", BOOL),
    "reduced_count": _function("reduced_count", INT),
    "require_row_result": _function("require_row_result", BOOL, refuses=True),
    "copy": Primitive(BOOL, "", "of_copy(&call->context, {1}, {0})"),
}
PRIMITIVES |= {
    name: Primitive(*spellings, builds=name in BUILDERS)
    for name, spellings in STEP_SPELLINGS.items()
}
_COMPLEMENTS = {"same_ints": "other_ints", "contains": "omits"}
_COMPLEMENTS |= {second: first for first, second in _COMPLEMENTS.items()}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def apply(name: str, *args: ir.Expr) -> ir.Apply:
    size, depth = 1 + len(args), 1
    for arg in args:
        if isinstance(arg, ir.Apply):
            size, depth = size + arg.size, max(depth, arg.depth + 1)
    check_size(size, depth)
    return ir.Apply(name, args, PRIMITIVES[name].result or args[-1].kind, size, depth)


def builds(expr: ir.Expr) -> bool:
    """Whether the value needs a variable to live in."""
    if isinstance(expr, ir.CallDef):
        return expr.kind in (INTS, TENSOR)
    return isinstance(expr, ir.Apply) and PRIMITIVES[expr.name].builds


def can_refuse(expr: ir.Expr) -> bool:
    return any(
        isinstance(part, ir.CallDef)
        or (isinstance(part, ir.Apply) and PRIMITIVES[part.name].can_refuse)
        for part in ir.parts_of(expr)
    )


def negate(condition: ir.Expr) -> ir.Expr:
    match condition:
        case ir.Const(value):
            return ir.Const(not value, BOOL)
        case ir.Apply("not", (inner,)):
            return inner
        case ir.Apply(name, sides) if name in _COMPLEMENTS:
            return apply(_COMPLEMENTS[name], *sides)
        # With NaN about, "not less" is not "at least".
        case ir.Apply(sign, (left, right)) if sign in _OPPOSITES and left.kind is not FLOAT:
            return apply(_OPPOSITES[sign], left, right)
    return apply("not", condition)


def both(left: ir.Expr, right: ir.Expr) -> ir.Expr:
    return right if left == ir.TRUE else apply("and", left, right)


def either(left: ir.Expr, right: ir.Expr) -> ir.Expr:
    return right if left == ir.FALSE else apply("or", left, right)


def plus(left: ir.Expr, right: ir.Expr) -> ir.Expr:
    zero = ir.integer(0)
    return right if left == zero else left if right == zero else apply("add", left, right)


def minus(left: ir.Expr, right: ir.Expr) -> ir.Expr:
    return left if right == ir.integer(0) else apply("subtract", left, right)
