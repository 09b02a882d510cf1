"""What kind of answer an op has."""

from __future__ import annotations

from opforge.core.op import OpDef
from opforge.runner import references

MOVING_FAMILIES = ("copy", "gather")


def is_exact(op: OpDef) -> bool:
    """Whether float results have one right value."""
    built_in = None if op.schema.reference else references.find(op.schema.name)
    return op.schema.family in MOVING_FAMILIES or (built_in is not None and built_in.exact)


def has_free_order(op: OpDef) -> bool:
    """Whether a float result takes many steps, in an order that the kernel chooses.

    Nothing is known of the steps behind a user's reference.
    """
    operands = sum(bool(param.dtypes) for param in op.schema.params)
    is_simple = op.schema.family == "map" and op.schema.reference is None and operands <= 3
    return not is_simple and not is_exact(op)
