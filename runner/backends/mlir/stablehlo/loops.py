"""`while`, and the slices whose starts are computed. Those ops move a start into range."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..ir.printing import needed
from ..ir.value import Loop, Made, Shape, Value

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
        Made.LOOP,
        (),
        "int64",
        operands=(*starts, *captured),
        loop=Loop(arguments, test, body, results),
        work=expected * sum(value.work or value.numel for value in body),
    )
    return [
        builder.add(Made.PART, state.shape, state.dtype, operands=(loop,), text=f"#{i + 1}")
        for i, state in enumerate(states)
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
