"""What kind of answer an op has."""

from __future__ import annotations

import functools

from opforge.core import dtypes
from opforge.core.binding import Arguments
from opforge.core.composed import Called, ComposedOp
from opforge.core.expr import Apply, Element, Expr, Number, Uniform, parts_of
from opforge.core.nest import is_integer, is_truth, stores_of
from opforge.core.op import OpDef
from opforge.core.schema import NESTS
from opforge.runner import references

MOVING_FAMILIES = ("copy", "gather")


def is_exact(op: OpDef) -> bool:
    """Whether float results have one right value."""
    built_in = None if op.schema.reference else references.find(op.schema.name)
    return only_moves(op) or (built_in is not None and built_in.exact)


@functools.lru_cache(maxsize=512)
def only_moves(op: OpDef) -> bool:
    """Whether each float that it writes is an input's element or a given number."""
    nest = op.body.nest if op.schema.family in NESTS else None
    if nest is None:
        return op.schema.family in MOVING_FAMILIES
    stores = stores_of((*nest.validation, *nest.statements))
    reals = [store for store in stores if not store.target.is_integer]
    counts = all(_is_from_integers(store.value) for store in stores if store not in reals)
    return counts and all(_is_moved(store.value) and not store.combine for store in reals)


def _is_moved(node: Expr) -> bool:
    if isinstance(node, Apply) and node.name == "select":
        return _is_from_integers(node.args[0]) and all(map(_is_moved, node.args[1:]))
    return isinstance(node, Element | Uniform | Number)


def _is_from_integers(node: Expr) -> bool:
    return all(is_integer(part) or is_truth(part) for part in parts_of(node))


def has_ties(op: OpDef) -> bool:
    """Whether it quantizes, so that a quotient's last digit can move a result by a level."""
    built_in = None if op.schema.reference else references.find(op.schema.name)
    return built_in is not None and built_in.has_ties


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
