"""The verdict on what a call produced: ok, FAIL or inconclusive."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import BadInput, OpError, Unsupported

from ..implementation import Dispute, is_our_limit
from ..tensors import as_real
from ..traits import is_exact
from .compare import Comparison, compare, same_bits, wrong_elements
from .oracle import Bounds, Oracle, WiderOracle, error_scales, forms, rounded_bounds

if TYPE_CHECKING:
    from opforge.core.binding import Arguments
    from opforge.core.op import OpDef

    from .choices import Masks


@dataclass(frozen=True)
class CallVerdict:
    comparison: Comparison
    disputes: tuple[Dispute, ...] = ()  # the results with wrong elements


def compare_call(
    oracle: Oracle,
    arguments: Arguments,
    got: dict[str, Array],
    flushes: bool,
    orders_zeros: bool = False,
) -> CallVerdict:
    """`flushes` says that either side may take a denormal input for zero, and `orders_zeros` that
    its pooling takes -0 to be below 0."""
    op = oracle.op
    try:
        expected = oracle.answer(arguments)
    except (MemoryError, Unsupported):
        raise
    except Exception as error:
        if isinstance(error, BadInput) and not isinstance(error, OpError):
            raise
        if oracle.backend.name == "reference" and is_our_limit(str(error)):
            raise BadInput(str(error)) from None
        cause = f"{oracle.backend.name} raised {type(error).__name__}: {error}"
        return CallVerdict(Comparison(f"the rules accept this call, but {cause}", np.inf))
    if not is_exact(op) and forms(list(got.values())) == forms(expected):
        oracle, expected = replace(oracle, in_parts=True), list(map(as_real, expected))
        got = {name: as_real(result) for name, result in got.items()}
    comparer = _Comparer(oracle, arguments, got, expected)
    with np.errstate(all="ignore"):
        if oracle.external and any(param.is_seed for param in op.schema.params):
            return comparer.of_other_random_numbers()
        verdict = comparer.decide(flushes, orders_zeros)
        if verdict.comparison.ok or oracle.backend.name == "reference" or is_exact(op):
            return verdict
        wider = WiderOracle(
            op,
            oracle.backend,
            oracle.external,
            [x.dtype for x in expected],
            between_steps=oracle.between_steps,
            in_parts=oracle.in_parts,
        )
        try:
            comparer = _Comparer(wider, arguments, got, wider.answer(arguments))
            second = comparer.decide(flushes, orders_zeros)
        except (OpError, Unsupported):
            return verdict
    # A dtype can be part of an op's meaning, so the first answer stays right too.
    return min(verdict, second, key=lambda each: (each.comparison.failed, not each.comparison.ok))


def against_saved(
    op: OpDef, arguments: Arguments, got: dict[str, Array], saved: dict[str, Array]
) -> Comparison:
    """Another device may sum in another order, so it is allowed what a backend is."""
    ours, theirs = list(got.values()), list((got | saved).values())
    against = functools.partial(
        compare, exact=is_exact(op), values=op.schema.writes_values, names=list(got)
    )
    if forms(ours) != forms(theirs):
        return against(ours, theirs)
    ours, theirs = list(map(as_real, ours)), list(map(as_real, theirs))
    with np.errstate(all="ignore"):
        for scales in error_scales(op, arguments, ours):
            comparison = against(ours, theirs, bounds=rounded_bounds(theirs, scales))
            if not comparison.failed:  # either side may be the one that is all zeros
                doubt = against(theirs, ours, bounds=rounded_bounds(ours, scales)).doubt
                return replace(comparison, doubt=comparison.doubt or doubt)
    return comparison


class _Comparer:
    """The bound and the answer are moved towards `got` step by step, as far as they rightly can."""

    def __init__(
        self, oracle: Oracle, arguments: Arguments, got: dict[str, Array], expected: list[Array]
    ) -> None:
        self.oracle, self.op, self.arguments = oracle, oracle.op, arguments
        self.names, self.got, self.expected = list(got), list(got.values()), expected
        self.bounds: Bounds = [None] * len(expected)

    def decide(self, flushes: bool, orders_zeros: bool) -> CallVerdict:
        pairs = zip(self.got, self.expected, strict=False)
        is_settled = forms(self.got) != forms(self.expected) or not self.op.schema.writes_values
        if is_settled or all(same_bits(*pair) for pair in pairs):
            return CallVerdict(self._compare())
        doubted = None
        for bounds in self.oracle.bounds(self.arguments, self.expected):
            self.bounds = bounds
            if (comparison := self._compare()).ok:
                return CallVerdict(comparison)
            doubted = doubted or (comparison if comparison.doubt else None)
        if doubted:
            return CallVerdict(doubted)
        if flushes or self.op.schema.reference or self.op.schema.family == "compose":
            comparison = self._with_other_answers(flushes, orders_zeros)
        disputes = map(Dispute, self.got, self.expected, self._wrong())
        return CallVerdict(comparison, tuple(each for each in disputes if each.wrong.any()))

    def of_other_random_numbers(self) -> CallVerdict:
        from .randomness import compare_random

        if forms(self.got) != forms(self.expected):
            return CallVerdict(self._compare())
        return CallVerdict(compare_random(self.op, self.arguments, self.got, self.expected))

    def _with_other_answers(self, flushes: bool, orders_zeros: bool) -> Comparison:
        from . import answers

        call = answers.Answered(
            self.op, self.arguments, self.got, self.expected, self.oracle.answer, self._matches
        )
        if self.oracle.external:
            for masks in answers.other_right_answers(call):
                self._accept(masks)
        if orders_zeros:
            for masks in answers.with_zeros_ordered(call):
                self._accept(masks)
        had_values = list(map(_has_values, self.expected))
        for masks in answers.otherwise_rounded(call, flushes, self.oracle.external):
            self._accept(masks)
        doubts = [
            f"zeros pass for {name}, as an input or a step may be rounded away"
            for name, before, x in zip(self.names, had_values, self.expected, strict=True)
            if before and not _has_values(x)
        ]
        half = self.oracle.between_steps
        for reason, masks in answers.with_no_answer(call, self.oracle.external, half):
            for name, mask, wrong in zip(self.names, masks, self._wrong(), strict=True):
                if count := np.count_nonzero(mask & wrong):
                    doubts.append(f"{count} of {wrong.size} elements of {name} {reason}")
            self._accept(masks)
        comparison = self._compare()
        if doubts and not comparison.failed:
            return replace(comparison, doubt=doubts[0])
        return comparison

    def _compare(self) -> Comparison:
        return compare(
            self.got,
            self.expected,
            bounds=self.bounds if len(self.got) == len(self.bounds) else None,
            exact=is_exact(self.op),
            values=self.op.schema.writes_values,
            names=self.names,
        )

    def _wrong(self) -> list[Array]:
        wrong = functools.partial(wrong_elements, exact=is_exact(self.op))
        return list(map(wrong, self.got, self.expected, self.bounds))

    def _accept(self, masks: Masks) -> None:
        """Only elements that need it, so that the others still count in the whole tensor."""
        if not any(map(np.any, masks)):
            return
        masks = [mask & wrong for mask, wrong in zip(masks, self._wrong(), strict=True)]
        self.expected = list(map(np.where, masks, self.got, self.expected))
        self.bounds = [
            bound and bound.accepting(mask, got)
            for bound, mask, got in zip(self.bounds, masks, self.got, strict=True)
        ]

    def _matches(self, arguments: Arguments) -> Masks:
        try:
            others = self.oracle.answer(arguments)
        except OpError:
            others = []
        if forms(others) != forms(self.got):
            return [False] * len(self.got)
        *_, widest = self.oracle.bounds(arguments, others)
        wrong = functools.partial(wrong_elements, exact=is_exact(self.op))
        return [~each for each in map(wrong, self.got, others, widest)]


def _has_values(x: Array) -> bool:
    """Whether it holds a float that differs from its multiples."""
    return x.dtype.kind not in "biu" and bool((np.isfinite(x) & (x != 0)).any())
