"""Calls on which a built-in op's rules and its domain disagree.

Without a domain, the rules would be their own oracle: a lost one, or one that is too strict, only
moves calls between the valid and the invalid.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY
from opforge.core.schema import Kind
from opforge.runner.references import number_tensor
from opforge.runner.references.domains import DOMAINS, Outside

from ..findings import Finding, Status
from ..implementation import is_our_limit
from ..tensors import tensors_in
from .coverage import is_worded_by

_LONGEST_DIM = 2**24  # beyond it a tensor is empty or a view, generated to reach a limit


def domain_of(op: OpDef) -> Callable[..., object] | None:
    is_built_in = op.registry == REGISTRY and op.schema.reference is None
    return DOMAINS.get(op.schema.name) if is_built_in else None


def objection(op: OpDef, arguments: Arguments) -> Outside | None:
    """That of the op's domain, which it must have."""
    values = []
    for param in op.schema.params:
        value = arguments[param.name]
        if param.kind is Kind.TENSOR:
            value = _as_array(value)
        elif param.kind is Kind.TENSORS and value:
            value = list(map(_as_array, value))
        values.append(value)
    try:
        with np.errstate(all="ignore"):
            DOMAINS[op.schema.name](*values)
    except Outside as outside:
        return outside
    return None


def _as_array(value: object) -> object:
    return number_tensor(value) if isinstance(value, int | float) else value


def has_vast_dim(arguments: Arguments) -> bool:
    return any(n > _LONGEST_DIM for t in tensors_in(arguments) for n in t.shape)


def dispute(op: OpDef, arguments: Arguments, refusal: str | None) -> Finding | None:
    """`refusal` is that of the rules."""
    if not domain_of(op) or has_vast_dim(arguments):
        return None
    return disagreement(op, objection(op, arguments), refusal)


def disagreement(op: OpDef, outside: Outside | None, refusal: str | None) -> Finding | None:
    if refusal and is_our_limit(refusal):
        return None
    if refusal and not outside:
        cause = f'the rules say "{refusal}", but its domain in references/domains holds it'
        return Finding(Status.REFUSED, f"refused a valid call: {cause}")
    if outside and not refusal:
        cause = f"the rules take it, but its domain does not ({_place(outside)})"
        return Finding(Status.ACCEPTED, f"accepted an invalid call: {cause}")
    if outside and refusal and not is_worded_by(op, refusal):
        cause = f"no rule says what its domain needs ({_place(outside)})"
        return Finding(Status.BAD_REFUSAL, f'{cause}, so it was refused with "{refusal}"')
    return None


def _place(outside: Outside) -> str:
    frames = traceback.extract_tb(outside.__traceback__)
    frame = next(f for f in reversed(frames) if Path(f.filename).stem != "terms")
    return f"references/domains/{Path(frame.filename).name}:{frame.lineno}: {frame.line}"
