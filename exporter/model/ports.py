"""A model's inputs and results, with shapes that are true of every plan."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.sizes import Size, Values
from opforge.core.tensor import Tensor

from .dims import Point, thinned
from .interface import Names, Port
from .plans import Plan
from .subject import Subject

_POINTS_OF_A_PLAN = 40


def ports_of(subject: Subject, plans: Sequence[Plan], names: Names) -> list[Port]:
    def tensors(body: Graph | Flow) -> list[Tensor]:
        return [*body.inputs[: subject.port_count], *body.outputs]

    given, written = subject.body.inputs[: subject.port_count], subject.body.written_inputs()
    roles = [(x.name, "written in place" if x in written else "input") for x in given]
    roles += ((name, "result") for name in subject.result_names)
    ports = []
    for place, (example, (name, role)) in enumerate(zip(tensors(subject.body), roles, strict=True)):
        planned = {plan: tensors(plan.flat.program)[place] for plan in plans}
        most = max(plan.most(tensor.numel) for plan, tensor in planned.items())
        shape = ["..."]  # as after `squeeze()`, whose rank follows the sizes
        if all(tensor.rank == example.rank for tensor in planned.values()):
            sizes = ({plan: x.shape[d] for plan, x in planned.items()} for d in range(example.rank))
            shape = [*map(_spelled, sizes)]
        ports.append(Port(names.new(name), role, example.dtype, shape, most, example.numel))
    return ports


def _spelled(sizes: Mapping[Plan, int]) -> str:
    """One plan's size, or a dim, if the others agree with it. Otherwise only a bound is known."""
    cases: list[tuple[Point, int]] = [
        (point, _value(size, point))
        for plan, size in sizes.items()
        for point in thinned(plan.points, _POINTS_OF_A_PLAN)
    ]
    for size in sizes.values():
        with contextlib.suppress(ZeroDivisionError):
            if all(_value(size, point) == value for point, value in cases):
                return str(size)
    for name in cases[0][0]:
        if all(point[name] == value for point, value in cases):
            return name
    return f"at most {max(plan.most(size) for plan, size in sizes.items())}"


def _value(size: int, point: Point) -> int:
    return int(Values(size.symbols, point)(size)) if isinstance(size, Size) else size
