"""Makes as many plans as it takes to serve every value of a model's dynamic dims."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from opforge.core.errors import OpError, Unsupported
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.sizes import NotGeneral, Symbols

from .. import Note
from .dims import Dim, Domain, Point, are_few, points_of
from .plans import Plan
from .subject import Subject
from .unserved import Search, TooIntricate

MOST_PLANS = 32

Planner = Callable[[Graph | Flow, Domain], Plan]


def plans_for(subject: Subject, dims: Sequence[Dim], planner: Planner, note: Note) -> list[Plan]:
    """The first serves the example. The engine plans with symbolic sizes where it can, and says
    which guards such a plan needs; the next plan is for a point that those leave out."""
    if not dims:
        (only := planner(subject.body, Domain())).points.append({})
        return [only]
    plans: list[Plan] = []
    refused: list[Domain] = []  # where the model itself is invalid
    causes: list[str] = []

    def points() -> Iterator[Point]:
        yield {dim.name: dim.example for dim in dims}
        yield from points_of(dims)
        search = None if are_few(dims) else Search(dims)
        try:
            while search and (point := search.outside([*(x.domain for x in plans), *refused])):
                yield point
        except TooIntricate:
            note(
                "the dims have too many combinations to show that each is served; one that needs "
                "steps of its own is refused as a bad size"
            )

    for point in points():
        plan = next((x for x in plans if x.domain.values_at(point)), None)
        if plan is None and any(domain.values_at(point) for domain in refused):
            continue
        if plan is None:
            made, cause = _plan_at(subject, dims, point, planner)
            causes += [cause] if cause else []
            if isinstance(made, Domain):
                refused.append(made)
                continue
            plans.append(plan := made)
        if len(plans) > MOST_PLANS:
            raise Unsupported(_too_many(subject, dims, causes))
        plan.points.append(point)
    return plans


def _plan_at(
    subject: Subject, dims: Sequence[Dim], point: Point, planner: Planner
) -> tuple[Plan | Domain, str | None]:
    """A domain alone is one that the model refuses. Also says why a plan has plain sizes."""
    fixed = {name: value for name, value in point.items() if value < 2}
    symbols = Symbols({name: n for name, n in point.items() if name not in fixed})
    symbols.is_needed = True
    general, plain, cause = Domain(dims, fixed, symbols), Domain(dims, point), None

    def planned(domain: Domain, sizes: Point) -> Plan:
        return planner(subject.body_at({dim.symbol: sizes[dim.name] for dim in dims}), domain)

    try:
        plan = planned(general, {**fixed, **symbols.dims})
        if symbols.is_general:
            general.prune()
            return plan, None
    except OpError:  # plain sizes will show whether the model is to blame
        pass
    except (NotGeneral, Unsupported) as error:
        cause, symbols.is_general = str(error), False
    try:
        return planned(plain, point), cause
    except OpError:
        return general if symbols.is_general else plain, None


def _too_many(subject: Subject, dims: Sequence[Dim], causes: Sequence[str]) -> str:
    names = " and ".join(dim.name for dim in dims)
    why = f"a step needs {causes[0]} as a plain number" if causes else "its steps change with it"
    return (
        f"{subject.body.name} cannot be exported as C:\n  {names} would need more than "
        f"{MOST_PLANS} lists of steps (a limit), as {why}; export it with fewer dynamic sizes"
    )
