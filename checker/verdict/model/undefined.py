"""Which elements of a program's results depend on uninitialised memory.

The program runs with each `empty` filled in several ways. An element is defined if all agree on it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opforge.checker.tensors import equal
from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import OpError
from opforge.core.graph import Graph, Step

from .lockstep import Lockstep, compared_tensors, evaluate, made_by

_FLOAT_FILLS = (0, np.nan, np.inf, -np.inf)
_INTEGER_FILLS = (0, 1, -1, 100)


def undefined_elements(program: Graph, inputs: Sequence[Array]) -> list[Array | None]:
    """A mask for each output and written input, or None where every element is defined."""
    if not any(map(_leaves_unwritten, program.steps)):
        return [None] * len(compared_tensors(program))
    with np.errstate(all="ignore"):
        return _masks(program, inputs, False) or _masks(program, inputs, True)


def _masks(program: Graph, inputs: Sequence[Array], with_data: bool) -> list[Array | None]:
    """Copies move a fill alike whatever the data, so padding needs none computed. Without data,
    the list is empty if any other step reads a fill."""
    runs = Lockstep(program, inputs)
    for step in runs.steps():
        zeros = [np.zeros(t.shape, NUMPY_DTYPES[t.dtype]) for t in made_by(step)]
        if _leaves_unwritten(step):
            runs.store(step, _filled(zeros))
        elif not any(map(runs.differs, step.reads())):
            runs.store(step, [evaluate(step, runs.operands(step, 0)) if with_data else zeros])
        elif not with_data and step.op.schema.family != "copy":
            return []
        else:
            try:
                fills = range(len(_FLOAT_FILLS))
                runs.store(step, [evaluate(step, runs.operands(step, fill)) for fill in fills])
            except OpError:  # it took a fill for an index, so it may read anywhere
                runs.store(step, _filled(zeros))
    return [_disputed(runs.values[tensor]) for tensor in compared_tensors(program)]


def _leaves_unwritten(step: Step) -> bool:
    return not step.op.schema.writes_values and any(tensor.numel for tensor in made_by(step))


def _filled(arrays: Sequence[Array]) -> list[list[Array]]:
    return [
        [np.full(x.shape, whole if x.dtype.kind in "biu" else real).astype(x.dtype) for x in arrays]
        for real, whole in zip(_FLOAT_FILLS, _INTEGER_FILLS, strict=True)
    ]


def _disputed(arrays: Sequence[Array]) -> Array | None:
    first, *others = arrays
    mask = np.zeros(first.shape, bool)
    for other in others:
        mask |= ~equal(first, other)
    return mask if mask.any() else None
