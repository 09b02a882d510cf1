"""Runs the reference: as it is, in float64, and with rounding errors in its steps."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import BadInput

from ..adapters.steps import OVERWRITING, Steps
from ..adapters.traced_arrays import is_inexact
from ..tensors import is_float
from ..verdict.compare import same_bits
from . import trees
from .calls import Call
from .outcomes import Reaction, Traits
from .sides import Answer, Pair, array_of, copied, is_module, keeping_buffers, run, state_of

Results = dict[str, Array]  # with the arguments that were written
SPOILS_CUDA = "CUDA error"  # as for an index out of range; the process can launch nothing more


class Refusal(Exception):
    """The reference raised, so the call is not valid."""


@dataclass(frozen=True)
class Expected:
    answer: Answer
    results: Results
    written: frozenset[str]
    aliases: bool


class Oracle:
    def __init__(self, pair: Pair, function: Any, shared: Iterable[str]) -> None:
        """`shared` names the parameters whose gradients are compared."""
        self._pair, self._function, self._shared = pair, function, list(shared)

    @functools.cached_property
    def _wide_function(self) -> Any:
        own = copied(self._function)
        return own if own is self._function else own.double()

    def _run(self, function: Any, call: Call, tensors: Mapping[str, Any]) -> Answer:
        state = state_of(function) if call.gradients else {}
        parameters = {name: state[name] for name in self._shared if name in state}
        try:
            with self._pair.kind.precise():
                return run(function, self._pair, call, tensors, parameters)
        except (Exception, SystemExit) as error:
            raise Refusal(self._pair.reference.describe(error)) from error

    def expected(self, call: Call, traits: Traits, seed: int = 0) -> Expected:
        kind = self._pair.kind
        placed = {n: kind.placed(held.strided(), held.offset) for n, held in call.tensors.items()}
        if traits.is_random:
            kind.seed(seed)
        with keeping_buffers(self._function):
            answer = self._run(self._function, call, {n: x.tensor for n, x in placed.items()})
            arrays = answer.arrays
        after = {name: each.read() for name, each in placed.items()}
        changed = {
            n for n, values in after.items() if not same_bits(values, call.tensors[n].values)
        }
        written = (traits.written | changed) - self._pair.mutable
        aliases = any(each.holds(x) for each in placed.values() for x in answer.leaves.values())
        results = arrays | {name: after[name] for name in after if name in written}
        return Expected(answer, results, written, aliases or traits.aliases)

    def stepped(self, call: Call, expected: Expected, steps: Steps, wide: bool) -> Results | None:
        """None if the reference cannot run so, or gives results of other shapes."""
        kind, function = self._pair.kind, self._wide_function if wide else self._function
        tensors = {}
        for name, held in call.tensors.items():
            values = held.values
            if wide and is_inexact(values):
                values = values.astype(np.float64 if is_float(values) else np.complex128)
            if steps.is_opaque and steps.error and is_inexact(values):
                values = steps.operand("", values)
            tensors[name] = kind.followed(kind.tensor(np.asarray(values, order="C")), steps)
        try:
            with keeping_buffers(function), kind.stepping(steps, wide):
                answer = self._run(function, call, tensors)
        except Refusal:
            return None
        # What is allocated empty may be filled by code that shows no steps.
        is_filled = not steps.names or any("empty" in name for name in steps.names)
        steps.is_opaque |= is_filled or not all(map(kind.is_followed, answer.leaves.values()))
        written = {name: array_of(tensors[name]) for name in expected.written}
        results = answer.arrays | {name: x for name, x in written.items() if x is not None}
        shapes = {name: x.shape for name, x in results.items()}
        return results if shapes == {n: x.shape for n, x in expected.results.items()} else None

    def reaction(self, call: Call, traits: Traits) -> Reaction | None:
        try:
            results = self.expected(call, traits).results.values()
        except Refusal as refusal:
            if SPOILS_CUDA in str(refusal):
                raise
            return None
        is_finite = all(np.isfinite(x).all() for x in results)
        return Reaction(is_finite, hash(tuple((x.shape, zlib.crc32(x.tobytes())) for x in results)))

    def traits(self, example: Call, briefly: bool = False) -> Traits:
        """Raises Refusal."""
        first = self.expected(example, Traits(is_random=True))
        if not first.results:
            found = trees.outline(first.answer.result)
            cause = f"the reference returns {found}, and writes to no argument"
            raise BadInput(f"there is nothing to compare: {cause}")
        traits = Traits(first.written, first.aliases)
        if briefly:
            return traits
        seeded = replace(traits, is_random=True)
        is_alike = _are_same(first.results, self.expected(example, seeded, seed=1).results)
        is_steady = is_alike or _are_same(first.results, self.expected(example, seeded).results)
        steps = Steps()
        wide = self.stepped(example, first, steps, wide=True)
        if not is_alike and not is_steady:
            # It may only add in another order each time, as atomics do.
            is_alike = _roughly_agree(first.results, self.expected(example, traits).results, 1e-2)
        state = (str(x.dtype).removeprefix("torch.") for x in state_of(self._function).values())
        return replace(
            traits,
            is_random=not is_alike,
            is_steady=is_steady,
            is_wide=is_alike and wide is not None and _roughly_agree(first.results, wide, 0.5),
            dtypes=frozenset({*steps.dtypes, *state}),
            overwrites=bool(steps.names & OVERWRITING),
        )

    def evaluate(self) -> None:
        if is_module(self._function):
            self._function.eval()
            vars(self).pop("_wide_function", None)


def _are_same(first: Results, second: Results) -> bool:
    return first.keys() == second.keys() and all(same_bits(x, second[n]) for n, x in first.items())


def _roughly_agree(first: Results, second: Results, share: float) -> bool:
    """C code that takes float64 for float32 raises nothing, but gives nonsense."""
    for name, ours in first.items():
        theirs = second.get(name)
        if theirs is None or theirs.shape != ours.shape:
            return False
        a, b = (x.astype(np.complex128)[np.isfinite(ours)] for x in (ours, theirs))
        with np.errstate(all="ignore"):
            is_far = ~(
                np.abs(a - b) <= share * np.maximum(np.abs(a), np.abs(a).sum() / max(a.size, 1))
            )
        if np.count_nonzero(is_far) > a.size * share / 4:
            return False
    return True
