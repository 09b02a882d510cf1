"""A model's own branches and loops, as `if` and `while`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir.builder import Builder
from ..ir.printing import needed
from ..ir.value import Body, Loop, Made, Value
from .loops import parts_of

Make = Callable[[], list[Value]]
Turn = Callable[[list[Value]], list[Value]]


def branched(predicate: Value, then: Make, otherwise: Make) -> list[Value]:
    builder = predicate.builder
    bodies = _enclosed(builder, then), _enclosed(builder, otherwise)
    operands = predicate, *_captured(bodies, ())
    whole = builder.add(Made.CONTROL, (), "bool", operands=operands, branches=bodies)
    return parts_of(whole, bodies[0].results)


def looped(starts: Sequence[Value], test: Turn, turn: Turn) -> list[Value]:
    """The states once `test` is false of them."""
    builder = starts[0].builder
    states = [Value(builder, Made.INPUT, each.shape, each.dtype, name="state") for each in starts]
    bodies = _enclosed(builder, lambda: test(states)), _enclosed(builder, lambda: turn(states))
    operands = *starts, *_captured(bodies, states)
    whole = builder.add(Made.CONTROL, (), "bool", operands=operands, loop=Loop(states, *bodies))
    return parts_of(whole, states)


def _enclosed(builder: Builder, make: Make) -> Body:
    """Constants stay outside, where weights can become parameters."""
    with builder.scope() as made:
        results = make()
    builder.values += [value for value in made if value.made is Made.CONSTANT]
    inside = [value for value in made if value.made is not Made.CONSTANT]
    return Body(needed(inside, results), results)


def _captured(bodies: Sequence[Body], states: Sequence[Value]) -> list[Value]:
    inside = [value for body in bodies for value in body.values]
    used = [each for value in inside for each in value.operands]
    used += [result for body in bodies for result in body.results]
    own = {*inside, *states}
    return [value for value in dict.fromkeys(used) if value not in own]
