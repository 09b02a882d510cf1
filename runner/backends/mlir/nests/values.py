"""A nest's expressions, at all points of a frame. Both arms of a choice are computed."""

from __future__ import annotations

from opforge.core.expr import Apply, Element, Expr, Index, Number, Reduce, Uniform
from opforge.core.integer_bounds import INT32, within
from opforge.core.nest import FROM_BITS, TO_BITS, free_indices, is_integer, is_truth

from . import reductions
from .bits import from_bits, to_bits
from .fields import Field, apply
from .frames import Evaluate, Frame
from .reads import read
from .truncation import LIMIT, truncated

_CONVERSIONS = ("int", "real", "number")
# The low bits of their results depend only on the low bits of their operands.
_WRAPPING = ("add", "sub", "mul", "neg", "bit_and", "bit_or", "bit_xor", "bit_not")
_TRUNCATING = {"floor_div": "quotient", "mod": "remainder"}
_UINT32 = 0, 2**32 - 1
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def dtype_of(node: Expr, frame: Frame) -> str:
    return "bool" if is_truth(node) else "int64" if is_integer(node) else frame.arrays.compute


def value_of(node: Expr, frame: Frame) -> Field:
    builder, dtype = frame.builder, dtype_of(node, frame)
    if dtype == "bool" and (holds := frame.decided(node)) is not None:
        return Field(builder.constant(holds, "bool"))
    match node:
        case Number(value):
            return Field(builder.constant(value, dtype))
        case Uniform(name):
            return Field(builder.constant(frame.arrays.operands[name], dtype))
        case Index(name):
            return frame.indices[name].field
        case Element() | Reduce():  # a name's value is put in wherever the name is read
            key = (node, *(frame.indices[name] for name in sorted(free_indices(node))))
            if key not in frame.built:
                frame.built[key] = _fetched(node, frame, dtype)
            return frame.built[key]
    assert isinstance(node, Apply)
    return _applied(node, frame, dtype)


def _applied(node: Apply, frame: Frame, dtype: str) -> Field:
    match node.name, node.args:
        case "select", _:
            return _chosen(node, frame, value_of)
        case "and" | "or" as name, (first, second):
            test = value_of(first, frame)
            is_open = test if name == "and" else apply("not", test)
            return apply(name, test, value_of(second, frame.guarded(is_open)))
        case "gt" | "le", (Reduce("max", _, Apply("number", (test,))) as over, Number(0)):
            found = reductions.any_point(over, frame, value_of, test)  # as ANY and ALL are spelled
            return found if node.name == "gt" else apply("not", found)
        case "nonzero", (operand,):
            return value_of(operand, frame).converted("bool")
        case "int", (operand,):
            return truncated(value_of(operand, frame), operand, frame, may_saturate=False)
        case "min" | "max", _ if _is_small(node, frame):
            return saturated(node, frame)
        case "mod", (dividend, Number(int(divisor), True)) if _is_power_of_two(divisor):
            return value_of(Apply("bit_and", (dividend, Number(divisor - 1, True)), True), frame)
        case "bit_and", _ if not frame.builder.has_int64 and within(frame.bounds(node), INT32):
            return low_bits(node, frame).converted(dtype)
        case name, args if name in _COMPARISONS and any(_is_small(arg, frame) for arg in args):
            return apply(name, *(saturated(arg, frame) for arg in args))
        case "real" | "number", (operand,):
            return value_of(operand, frame).converted(dtype)
        case name, (Apply(inner, (real,)),) if (name, inner) == _round_trip(name):
            return value_of(real, frame).converted(name.removeprefix(FROM_BITS)).converted(dtype)
        case name, (operand,) if name.startswith(FROM_BITS):
            return from_bits(low_bits(operand, frame), name.removeprefix(FROM_BITS)).converted(
                dtype
            )
        case name, _ if name.startswith(TO_BITS):
            bits = low_bits(node, frame).converted(dtype)
            return apply("bit_and", bits, 2**32 - 1) if name.endswith("32") else bits
    return apply(_primitive(node, frame), *(value_of(arg, frame) for arg in node.args))


def _round_trip(name: str) -> tuple[str, str]:
    stored = name.rpartition("_")[2]
    return FROM_BITS + stored, TO_BITS + stored


def _primitive(node: Apply, frame: Frame) -> str:
    """The builder's function that takes as much care as these operands need."""
    if node.name == "div" and frame.arrays.shows_last_bits:
        return "nearest_div" if "nearest_div" in frame.builder.DECOMPOSED else "div"
    if is_integer(node) and node.name in _TRUNCATING:
        dividend, divisor = map(frame.bounds, node.args)
        if dividend[0] >= 0 and divisor[0] > 0:
            return _TRUNCATING[node.name]
    if node.name in ("shift_left", "shift_right") and _is_short_shift(node, frame):
        return f"bare_{node.name}"
    return node.name


def _is_short_shift(node: Apply, frame: Frame) -> bool:
    return is_integer(node) and within(frame.bounds(node.args[1]), (0, 31))


def _chosen(node: Apply, frame: Frame, arm_of: Evaluate) -> Field:
    test, (_, then, otherwise) = value_of(node.args[0], frame), node.args
    if test.value.is_splat:
        return arm_of(then if test.value.is_all(1) else otherwise, frame)
    taken, other = frame.guarded(test), frame.guarded(apply("not", test))
    return apply("select", test, arm_of(then, taken), arm_of(otherwise, other))


def _fetched(node: Element | Reduce, frame: Frame, dtype: str) -> Field:
    if isinstance(node, Element):
        return read(node, frame, saturated).converted(dtype)
    if node.name.startswith("arg"):
        return reductions.position_in(node, frame, dtype_of(node.value, frame), value_of)
    if node.name in ("max", "min") and dtype == "int64":
        return reductions.extreme_of(node, frame, value_of, dtype)
    return reductions.total_of(node, frame, dtype, value_of, value_of)


def _is_small(node: Expr, frame: Frame) -> bool:
    return is_integer(node) and within(frame.bounds(node), (1 - LIMIT, LIMIT - 1))


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def saturated(node: Expr, frame: Frame) -> Field:
    """An integer for a subscript or a comparison. Beyond LIMIT it may be any on that side."""
    match node:
        case Apply("int", (real,)):
            return truncated(value_of(real, frame), real, frame, may_saturate=True)
        case Apply("select"):
            return _chosen(node, frame, saturated)
        case Apply("min" | "max" as name, args):
            return apply(name, *(saturated(arg, frame) for arg in args))
    return value_of(node, frame)


def low_bits(node: Expr, frame: Frame) -> Field:
    """The value converted to int32, computed with no int64 where that comes to the same."""
    if dtype_of(node, frame) == "int64":
        match node:
            case Apply("select"):
                return _chosen(node, frame, low_bits)
            case Apply(name, (operand,)) if name in _CONVERSIONS:
                return low_bits(operand, frame)
            case Apply(name, args) if name in _WRAPPING:
                return apply(name, *(low_bits(arg, frame) for arg in args))
            case Apply("shift_left", args) if _is_short_shift(node, frame):
                return apply("bare_shift_left", *(low_bits(arg, frame) for arg in args))
            case Apply("shift_right", args) if _is_short_shift(node, frame):
                if within(frame.bounds(args[0]), _UINT32):
                    shifted, count = (low_bits(arg, frame) for arg in args)
                    return apply("bare_shift_right_logical", shifted, count)
            case Apply(name, (real,)) if name.startswith(TO_BITS):
                return to_bits(value_of(real, frame), name.removeprefix(TO_BITS))
            case Reduce("sum" | "prod"):
                return reductions.total_of(node, frame, "int32", value_of, low_bits)
            case Reduce("max" | "min"):
                return reductions.extreme_of(node, frame, value_of, "int32")
    return value_of(node, frame).converted("int32")
