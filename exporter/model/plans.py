"""A model's launches, for one range of its dynamic dims, and the scratch that each needs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opforge.core.abi import CCall, CTensor, Packer
from opforge.core.graph import Step
from opforge.core.layout import Layout
from opforge.core.schedule import Call
from opforge.core.schema import Kind
from opforge.runner.backends.cpu.launches import Launch, Launcher
from opforge.runner.backends.cpu.workspace import usual_strides

from .dims import Domain, Point, are_few, thinned
from .flattening import Flattened, Jump
from .targets import StandIn

Values = Callable[[Any], Any]  # gives each symbolic size its value, and anything else back
Place = tuple[int, int]  # an argument, or -1 for the results; and an entry of that list, or -1
_MOST_BOUND = 8000  # launches that are planned to find the scratch
_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


@dataclass(eq=False)
class Plan:
    flat: Flattened
    steps: list[Launch | Jump]  # one for each of its entries
    domain: Domain
    kept: object  # its packed weights
    points: list[Point] = field(default_factory=list)  # of its domain

    @staticmethod
    def of(flat: Flattened, domain: Domain, stand_in: StandIn) -> Plan:
        nodes = [entry for entry in flat.entries if not isinstance(entry, Jump)]
        launcher = Launcher(nodes, stand_in, flat.program.name)
        steps = [x if isinstance(x, Jump) else launcher.launch(x) for x in flat.entries]
        for _, layout in (each for step in steps for each in layouts_of(step)):
            usual_strides(layout)  # which may add guards
        return Plan(flat, steps, domain, launcher.packed)

    def most(self, size: int) -> int:
        return self.domain.most(size)


def layouts_of(step: Launch | Jump) -> Iterator[tuple[Place, Layout]]:
    if isinstance(step, Jump):
        yield from [((0, -1), step.unless)] if step.unless else []
        return
    for position, (kind, value) in [*enumerate(step.arguments), (-1, (Kind.TENSORS, step.results))]:
        items = enumerate(value) if kind is Kind.TENSORS and value else [(-1, value)]
        yield from (((position, entry), x) for entry, x in items if isinstance(x, Layout))


def written_by(launch: Launch) -> Iterator[tuple[Place, Layout]]:
    node = launch.node
    if not isinstance(node, Call):
        return iter([*layouts_of(launch)][: len(node.writes())])
    params = node.steps[0].op.schema.params
    return (
        ((position, entry), layout)
        for (position, entry), layout in layouts_of(launch)
        if (params[position].mutable if position >= 0 else not node.only_checks)
    )


def may_refuse(step: Launch | Jump) -> bool:
    return isinstance(step, Launch) and isinstance(step.node, Call)


def label_of(step: Launch | Jump) -> str:
    """Its module or its line, then its ops."""
    if isinstance(step, Jump):
        return f"jump {step.about}"
    node = step.node
    if not node.steps:
        return "copy"
    place = next((_place_of(x) for x in node.steps if x.module or x.location), "")
    title = node.title
    if isinstance(node, Call) and (assertion := node.steps[0].assertion) is not None:
        title = f"assert {assertion!r}"
    elif isinstance(node, Call) and node.only_checks:
        title = f"rules of {title}"
    return f"{place}: {title}" if place else title


def _place_of(step: Step) -> str:
    """The folders of a program's file are no part of its export."""
    place = step.location
    return step.module if place is None else str(replace(place, file=Path(place.file).name))


class Bound(Packer):
    """A launch's arguments as C structures, for some values of the sizes."""

    def __init__(
        self, launch: Launch, values: Values, address: Callable[[Layout], int | None]
    ) -> None:
        super().__init__()
        self._values, self._address = values, address
        self.args = self.values(
            (kind, [*map(values, value)] if kind is Kind.INTS and value else values(value))
            for kind, value in launch.arguments
        )
        self._results = self.tensors(launch.results)

    def describe(self, tensor: CTensor, value: Layout | float) -> None:
        if not isinstance(value, Layout):
            super().describe(tensor, self._values(value))
            return
        plain = at(value, self._values)
        tensor.describe(plain.dtype, plain.shape, usual_strides(plain))
        tensor.data = self._address(plain)

    def call(self, threads: int = 1) -> CCall:
        results = ctypes.cast(self._results.items, ctypes.POINTER(CTensor))
        return CCall(threads=threads, outputs=results, output_capacity=self._results.count)


def at(layout: Layout, values: Values) -> Layout:
    shape, strides = (tuple(map(values, sizes)) for sizes in (layout.shape, layout.strides))
    return replace(layout, shape=shape, strides=strides, offset=values(layout.offset))


def scratch_sizes(plan: Plan, threads: int) -> list[int]:
    """For each step, the most that it needs on up to so many threads. Where the plan has too many
    points to try them all, there is a quarter to spare; a run checks it in any case."""
    keys = [_key(step) for step in plan.steps]
    distinct = {key: step for key, step in zip(keys, plan.steps, strict=True) if key}
    ordered = sorted(plan.points, key=lambda point: math.prod(point.values()))
    tried = thinned(ordered, _MOST_BOUND // max(len(distinct), 1))
    spare = 1 if len(tried) == len(ordered) and are_few(plan.domain.dims) else 1.25
    points = [*map(plan.domain.values_at, tried)]
    needs = {
        key: math.ceil(spare * max(_scratch(step, values, threads) for values in points))
        for key, step in distinct.items()
        if isinstance(step, Launch)
    }
    return [needs.get(key, 0) for key in keys]


def _key(step: Launch | Jump) -> str:
    """The same for steps that need the same scratch, as a model's layers do. Empty for none."""
    if isinstance(step, Jump) or step.plan is None:
        return ""
    return repr((step.plan, [_form(x) for _, x in step.arguments], _form(step.results)))


def _form(value: Any) -> Any:
    if isinstance(value, Layout):
        return value.dtype, value.shape, value.strides
    return [*map(_form, value)] if isinstance(value, list) else value


def _scratch(launch: Launch, values: Values, threads: int) -> int:
    bound, most = Bound(launch, values, lambda layout: None), 0
    call, function = bound.call(), _ENTRY_POINT(launch.plan or 0)
    for call.threads in range(1, threads + 1):
        # A refusal is left for the run to report, as it may be for these sizes alone.
        if function(bound.args, ctypes.byref(call)) == 0:
            most = max(most, call.scratch_bytes)
    return most
