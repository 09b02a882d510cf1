"""What kind of answer an op has."""

from __future__ import annotations

from opforge.core import dtypes
from opforge.core.binding import Arguments
from opforge.core.composed import Called, ComposedOp
from opforge.core.op import OpDef
from opforge.runner import references

MOVING_FAMILIES = ("copy", "gather")


def is_exact(op: OpDef) -> bool:
    """Whether float results have one right value."""
    built_in = None if op.schema.reference else references.find(op.schema.name)
    return op.schema.family in MOVING_FAMILIES or (built_in is not None and built_in.exact)


def rounded_between_steps(op: OpDef, arguments: Arguments) -> str | None:
    """The 16-bit dtype that a composed op's steps round to before its results are final, if any."""
    if not isinstance(op, ComposedOp):
        return None
    steps = op.steps(op.described(arguments))
    roundings = [
        {tensor.dtype for tensor in each.plan.outputs} & set(dtypes.NARROW_FLOATS)
        for each in steps.flattened()
        if _computes(each)
    ]
    results = {tensor.dtype for tensor in steps.results if tensor.dtype in dtypes.FLOATS}
    if roundings and results and results <= roundings[-1]:
        roundings.pop()  # as any kernel rounds its result
    return min(set().union(*roundings), key=lambda name: dtypes.DTYPES[name].digits, default=None)


def _computes(called: Called) -> bool:
    if called.op.schema.family == "copy":
        return any(source.dtype != target.dtype for source, target in called.plan.copies)
    return called.plan.steps is None and not is_exact(called.op)


def has_free_order(op: OpDef) -> bool:
    """Whether a float result takes many steps, in an order that the kernel chooses.

    Nothing is known of the steps behind a user's reference.
    """
    operands = sum(bool(param.dtypes) for param in op.schema.params)
    is_simple = op.schema.family == "map" and op.schema.reference is None and operands <= 3
    return not is_simple and not is_exact(op)
