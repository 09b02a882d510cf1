"""The base of every implementation under test: kernels that are not ours, as a backend."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, Result
from opforge.core.binding import Arguments, tensors_of
from opforge.core.errors import OpError
from opforge.core.op import OpDef
from opforge.core.schema import Kind
from opforge.runner.backends.base import Backend

_VIEWS = ("aten::broadcast_to",)  # elsewhere these return a view, where ours copy
_DEFAULT_DTYPES = {bool: "bool", int: "int64", float: "float32"}


class Dispute(NamedTuple):
    """One result, on which two sides disagree."""

    got: Array
    expected: Array
    wrong: Array  # a mask


class Departure(NamedTuple):
    """A documented way in which an implementation's answer differs from the reference's."""

    reason: str
    ops: str  # names or globs, apart by spaces
    explains: Callable[[Arguments, Dispute], Array | bool]  # which of the implementation's elements


def is_among(op: OpDef, names: str) -> bool:
    return any(fnmatch.fnmatchcase(op.schema.short_name, name) for name in names.split())


class Implementation(Backend):
    """A subclass gives `call`. Unlike a backend it never sees the rules, so it may be wrong about
    which calls are valid."""

    departures: Sequence[Departure] = ()

    def call(self, op: OpDef, arguments: Arguments) -> Any:
        """The results as arrays. Raises OpError to refuse, in any words, or Unsupported."""
        raise NotImplementedError

    def require(self, op: OpDef) -> None:
        """Raises BadInput if no call of the op could be made."""

    def checks_calls(self, op: OpDef) -> bool:
        """Whether it is meant to refuse invalid calls. If not, it is given none."""
        return True

    def may_accept(self, op: OpDef, arguments: Arguments, refusal: str) -> str | None:
        """The documented difference, if any, by which it accepts a call that the rules refuse."""
        if any(tensor.size == 0 for tensor in arrays_of(op, arguments)):
            return "for opforge, being empty excuses no invalid argument"
        return None

    def may_refuse(self, op: OpDef, arguments: Arguments, words: str) -> str | None:
        """The documented difference, if any, by which it refuses a valid call."""
        return None

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        schema = op.schema
        answer = self.call(op, arguments)
        if schema.returned_argument:
            answer = arguments[schema.returned_argument]
        elif schema.name in _VIEWS and isinstance(answer, np.ndarray):
            answer = answer.copy()
        elif isinstance(answer, list | tuple) and (schema.returns_list or len(schema.results) > 1):
            answer = list(answer) if schema.returns_list else tuple(answer)
        result: Result = answer  # whatever else it is, verifying will say so
        return result


def is_our_limit(refusal: str) -> bool:
    """Nobody else need refuse such a call, and making it could take all the memory."""
    return re.search(r"\blimit\b", refusal) is not None


def arrays_of(op: OpDef, arguments: Arguments) -> Iterator[np.ndarray[Any, Any]]:
    return (t for _, _, t in tensors_of(op.schema, arguments) if isinstance(t, np.ndarray))


def without_shorthand(op: OpDef, arguments: Arguments) -> Arguments:
    """The call as a kernel gets it, once a library's public function has spelled it out."""
    return _with_full_lists(op, without_numbers(op, arguments))


def _with_full_lists(op: OpDef, arguments: Arguments) -> Arguments:
    """In a list of a fixed length, one entry stands for all, and none for the default."""
    short = [
        param.name
        for param in op.schema.params
        if param.length and arguments[param.name] is not None and len(arguments[param.name]) < 2
    ]
    try:
        full = op.plan(arguments, has_data=False).normalise(arguments) if short else {}
    except OpError:
        return arguments
    return arguments | {name: full[name] for name in short}


def without_numbers(op: OpDef, arguments: Arguments) -> Arguments:
    """The call with a 0-d array for each Python number that stands for a tensor.

    Like the number, the array goes along with the call's other tensors where it can.
    """
    if not any(type(t) in _DEFAULT_DTYPES for _, _, t in tensors_of(op.schema, arguments)):
        return arguments
    present = [array.dtype.name for array in arrays_of(op, arguments)]

    def converted(companions: list[str]) -> Arguments:
        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return [convert(item) for item in value]
            if (default := _DEFAULT_DTYPES.get(type(value))) is None:
                return value
            alike = (n for n in companions if dtypes.category(n) == dtypes.category(default))
            with np.errstate(all="ignore"):
                return np.array(value).astype(next(alike, default))

        tensors = [p.name for p in op.schema.params if p.kind in (Kind.TENSOR, Kind.TENSORS)]
        return arguments | {name: convert(arguments[name]) for name in tensors}

    try:
        op.plan(alike := converted(present))
    except OpError:
        return converted([])
    return alike
