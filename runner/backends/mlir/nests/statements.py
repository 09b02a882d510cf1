"""A nest's statements, one after another. The checks are the host's, and are not in the module."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace

from opforge.core.errors import Unsupported
from opforge.core.nest import Statement, Store, Sweep, stores_of

from ..ir.value import Value
from ..stablehlo.loops import counted_loop
from ..steps import StepLowering
from .arrays import Arrays
from .fields import Field
from .frames import Binding, Frame
from .stores import run_store
from .values import value_of

MOST_UNROLLED = 1024


def lower_nest(step: StepLowering) -> None:
    call = step.builder.step
    assert call is not None and call.op.body.nest is not None
    nest = call.op.body.nest
    arrays = Arrays(step, nest)
    try:
        _run((*nest.validation, *nest.statements), Frame(arrays))
    except Unsupported as error:
        with call.blamed():
            raise Unsupported(f"{call.op.schema.short_name}: {error}") from None
    arrays.finish()


def _run(statements: Iterable[Statement], frame: Frame) -> None:
    for statement in statements:
        if isinstance(statement, Store):
            run_store(statement, replace(frame, built=ChainMap()))
        elif isinstance(statement, Sweep):
            _sweep(statement, frame)


def _sweep(sweep: Sweep, frame: Frame) -> None:
    arrays, builder, index = frame.arrays, frame.builder, sweep.over.index
    names = arrays.carried(store.target.name for store in stores_of([sweep]))
    steps = range(frame.bounds(sweep.over.start)[0], frame.bounds(sweep.over.stop)[0])
    if not names:
        return
    backwards = value_of(sweep.backwards, frame).value.is_all(1)
    if len(steps) > 1 and builder.HAS_LOOPS:

        def turn(counter: Value, values: list[Value]) -> list[Value]:
            arrays.restore(names, values)
            at = Field(steps[-1] - counter if backwards else counter + steps[0])
            _run(sweep.statements, frame.bound(index, Binding(at, (steps[0], steps[-1]))))
            return arrays.save(names)

        trips = builder.constant(len(steps), "int64")
        arrays.restore(names, counted_loop(trips, arrays.save(names), turn, len(steps)))
        return
    if len(steps) > MOST_UNROLLED:
        cause = f"{builder.TITLE} has no loops, and a scan of {len(steps)} steps is not unrolled"
        raise Unsupported(f"{cause} (the limit is {MOST_UNROLLED})")
    for step in reversed(steps) if backwards else steps:
        _run(sweep.statements, frame.fixed(index, step))
