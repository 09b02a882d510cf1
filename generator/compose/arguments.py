"""Matches the values in a step to the parameters of its op, and passes each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opforge.core.errors import Mistake, did_you_mean
from opforge.core.refusals import FLOAT8_IS_STORED
from opforge.core.schema import REQUIRED, Kind, Param

from ..rules import ir, values
from ..rules.builder import Builder
from ..rules.lists import Literal, Maybe, Seq, Stored, Value, kind_of, unwrapped
from ..rules.primitives import apply

_KINDS: dict[type, Kind] = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT, str: Kind.STR}


class Misfit(Mistake):
    """An argument does not suit its parameter."""

    def __init__(self, cause: str, param: str = "") -> None:
        super().__init__(cause)
        self.param = param


def matched(
    params: Sequence[Param], args: Sequence[Value], kwargs: Mapping[str, Value]
) -> dict[Param, Value]:
    """Every parameter, in order."""
    positional = [param.name for param in params if not param.keyword_only]
    if len(args) > len(positional):
        takes = f"at most {len(positional)} arguments by position ({', '.join(positional)})"
        raise Misfit(f"it takes {takes}, but got {len(args)}")
    given = dict(zip(positional, args, strict=False))
    names = [param.name for param in params]
    for name, value in kwargs.items():
        if name in given:
            raise Misfit(f"{name} was given twice, by position and by name", name)
        if name not in names:
            hint = did_you_mean(name, names) or f"; it takes {', '.join(names)}"
            raise Misfit(f"there is no argument '{name}'{hint}", name)
        given[name] = value
    for param in params:
        if param.name not in given and param.is_seed:
            raise Misfit("it needs seed=seed, and this entry's args must end with '*, seed: Seed'")
        if param.name not in given and param.default is REQUIRED:
            raise Misfit(f"the argument '{param}' is missing")
    return {p: given[p.name] if p.name in given else _default(p) for p in params}


def _default(param: Param) -> Value:
    match param.default:
        case tuple(items):
            return Literal(tuple(ir.integer(int(item)) for item in items))
        case str(name) if param.kind is Kind.DTYPE:
            return ir.Const(name, Kind.DTYPE)
        case bool() | int() | float() | str() as constant:
            return ir.Const(constant, _KINDS[type(constant)])
    return None


def is_number_for_tensor(param: Param, value: Value) -> bool:
    return param.kind is Kind.TENSOR and kind_of(unwrapped(value)) in values.NUMBERS


def passed(builder: Builder, param: Param, value: Value) -> ir.Expr:
    """As an element of `step_arguments`."""
    if value is None and param.optional:
        return apply("pass_none")
    if isinstance(value, Maybe) and param.optional:
        return apply("pass_if", value.present, passed(builder, param, value.value))
    try:
        return apply(f"pass_{param.kind.name}", _converted(builder, param, value))
    except Mistake as mistake:
        raise Misfit(f"for '{param}', {mistake}", param.name) from None


def refuse_float8(builder: Builder, op: str, param: Param, value: Value) -> None:
    """As binding does for a call, which a step in C does not go through."""
    if value is None or param.takes_float8 or not param.allowed_dtypes:
        return
    if isinstance(value, Maybe):
        with builder.when(value.present):
            refuse_float8(builder, op, param, value.value)
    elif isinstance(value, Seq):
        value.each(builder, lambda item: refuse_float8(builder, op, param, item))
    elif isinstance(value, ir.Expr) and value.kind in (Kind.TENSOR, Kind.DTYPE):
        dtype = apply("dtype", value) if value.kind is Kind.TENSOR else value
        words = f"{op}: {param.name} is ", dtype, f", {FLOAT8_IS_STORED}"
        builder.refuse_if(apply("is_float8", dtype), *words)


def _converted(builder: Builder, param: Param, value: Value) -> ir.Expr:
    match param.kind, value:
        case Kind.TENSOR, _ if kind_of(value) in values.NUMBERS and not param.mutable:
            return apply("step_number", values.convert(builder, value, Kind.SCALAR))
        case Kind.TENSORS, Seq() as items:
            return tensor_list(builder, items, param.holes)
        case Kind.INTS, _ if kind_of(value) is Kind.INT and param.takes_one_number:
            value = Literal((value,))
        case Kind.INTS, Literal(truths) if param.truths:
            value = Literal(tuple(values.convert(builder, each, Kind.INT) for each in truths))
        case Kind.FLOATS, Literal(numbers) if numbers:
            return apply("step_floats", *(values.convert(builder, n, Kind.FLOAT) for n in numbers))
        case Kind.STR, ir.Const(text, Kind.STR) if text not in param.choices:
            raise Mistake(f"{text!r} is none of {', '.join(map(repr, param.choices))}")
    return values.convert(builder, value, param.kind)


def tensor_list(builder: Builder, items: Seq, has_holes: bool = False) -> ir.Expr:
    if isinstance(items, Stored):
        return values.convert(builder, items, Kind.TENSORS)
    if isinstance(items, Literal):
        listed = [apply("step_item", _entry(builder, item, has_holes)) for item in items.items]
        return apply("step_tensors", *listed) if listed else ir.Const(None, Kind.TENSORS)
    grown = builder.declare("tensors", apply("step_list"))
    append_all(builder, grown, items, has_holes)
    return grown


def append_all(builder: Builder, grown: ir.Var, items: Seq, has_holes: bool = False) -> None:
    def append(item: Value) -> None:
        entry = _entry(builder, item, has_holes)
        builder.emit(ir.Assign(grown, apply("step_appended", grown, entry)))

    items.each(builder, append)


def _entry(builder: Builder, item: Value, has_holes: bool) -> ir.Expr:
    if has_holes:
        item = ir.Const(None, Kind.TENSOR) if item is None else unwrapped(item)
    return values.convert(builder, item, Kind.TENSOR)


def holds_tensors(builder: Builder, value: Value) -> bool:
    """Whether it is a tensor, or a list of them."""
    item = value.example(builder) if isinstance(value, Seq) else value
    return kind_of(unwrapped(item)) is Kind.TENSOR
