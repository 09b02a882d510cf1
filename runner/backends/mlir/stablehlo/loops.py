"""`while`, and the slices whose starts are computed. Those ops move a start into range."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..ir.printing import needed
from ..ir.value import Body, Loop, Made, Shape, Value

Turn = Callable[[Value, list[Value]], list[Value]]


def counted_loop(trips: Value, states: Sequence[Value], turn: Turn, expected: int) -> list[Value]:
    """The states after `trips` turns, of which `expected` is a guess. A turn is given its number
    and the states. What it builds from neither is built outside the loop."""
    builder = trips.builder
    starts, first = [trips.like(0), *states], len(builder.values)
    arguments = [builder.add(Made.INPUT, each.shape, each.dtype, name="state") for each in starts]
    counter = arguments[0]
    counter.name = "turn"
    test = counter < trips
    results = [counter + 1, *turn(counter, arguments[1:])]

    varying = set(arguments)
    for value in builder.values[first:]:
        if not varying.isdisjoint(value.operands):
            varying.add(value)
    made, builder.values[first:] = builder.values[first:], []
    builder.values += [value for value in made if value not in varying]
    body = needed([value for value in made if value in varying], results)

    used = [trips, *results, *(operand for value in body for operand in value.operands)]
    captured = dict.fromkeys(value for value in used if value not in varying)
    loop = builder.add(
        Made.CONTROL,
        (),
        "int64",
        operands=(*starts, *captured),
        loop=Loop(arguments, Body([test], [test]), Body(body, results)),
        work=expected * sum(value.work or value.numel for value in body),
    )
    return parts_of(loop, arguments)[1:]


def parts_of(whole: Value, likes: Sequence[Value]) -> list[Value]:
    return [
        whole.builder.add(Made.PART, like.shape, like.dtype, operands=(whole,), text=f"#{i}")
        for i, like in enumerate(likes)
    ]


def slice_at(value: Value, starts: Mapping[int, Value], shape: Shape) -> Value:
    """The other dims start at 0."""
    zero = value.builder.constant(0, "int64")
    operands = [value, *(starts.get(dim, zero) for dim in range(value.rank))]
    return _op("dynamic_slice", operands, f", sizes = {list(shape)}", shape)


def update_at(base: Value, piece: Value, starts: Sequence[Value]) -> Value:
    return _op("dynamic_update_slice", [base, piece, *starts], "", base.shape)


def _op(name: str, operands: Sequence[Value], attributes: str, shape: Shape) -> Value:
    builder, dtype = operands[0].builder, operands[0].dtype
    types = f"({', '.join(map(builder.type_of, operands))}) -> {builder.type(shape, dtype)}"
    text = f"stablehlo.{name} {', '.join(['%s'] * len(operands))}{attributes} : {types}"
    return builder.op(text, operands, shape, dtype)
