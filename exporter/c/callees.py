"""The ops that an export needs because composed ones call them, and in which dtypes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from opforge.core import dtypes
from opforge.core.checks import Plan
from opforge.core.composed import ComposedOp
from opforge.core.op import OpDef

from ..selection import Selection
from .samples import plans_near, valid_calls


def callees_of(op: OpDef) -> list[OpDef]:
    """Those that its C calls. Beside `own`, that is none."""
    return op.callees if isinstance(op, ComposedOp) and op.schema.family == "compose" else []


def computed_by_callees(
    selection: Selection, plans: Mapping[OpDef, list[Plan]]
) -> dict[OpDef, set[str]]:
    """The dtypes that each callee computes in. `plans` are those of the selected ops' samples."""
    computed: dict[OpDef, set[str]] = {}
    possible: dict[OpDef, set[str]] = {}
    for op, own in plans.items():
        called = [each for plan in own if plan.steps for each in plan.steps.flattened()]
        held = {tensor.dtype for each in called for tensor in each.plan.outputs}
        held |= set(selection.dtypes_of(op))
        for callee in _reached(op):
            seen = {each.plan.compute for each in called if each.op is callee}
            wanted = computed.setdefault(callee, set())
            wanted.update(filter(None, seen))
            takers = (plan for plan in own if _calls(plan, callee))
            if sum(1 for _ in takers) < len(own) or not own:
                # No sample need have taken that branch in each dtype.
                if callee not in possible:
                    possible[callee] = _possible(callee)
                wanted |= possible[callee] & set(map(dtypes.compute_dtype, held))
    return computed


def stored_by_steps(plans: Iterable[Plan]) -> set[str]:
    called = (each for plan in plans if plan.steps for each in plan.steps.flattened())
    return {tensor.dtype for each in called for tensor in each.plan.outputs}


def _reached(op: OpDef) -> list[OpDef]:
    found = list(callees_of(op))
    for each in found:
        found += [callee for callee in callees_of(each) if callee not in found]
    return found


def _calls(plan: Plan, callee: OpDef) -> bool:
    return any(each.op is callee for each in plan.steps.flattened())


def _possible(op: OpDef) -> set[str]:
    everything = Selection((op,))
    plans = plans_near(everything, op, valid_calls(everything, op))
    return {plan.compute for plan in plans if plan.compute}
