"""Valid calls with something changed: those that the rules refuse, and those that they do not."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from opforge.core.arrays import flatten
from opforge.core.binding import Arguments, bind
from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef
from opforge.core.schema import MAX_RANK
from opforge.runner.backends import get_backend

from ..guards import fresh_arguments
from ..tensors import extent, tensors_in
from .candidate import has_long_loops, is_affordable
from .changes import Way, stretched, ways_to_change
from .coverage import rules_of
from .disputes import domain_of, has_vast_dim, objection
from .hints import hint_of
from .recipe import Recipe, Scale
from .rng import Rng
from .valid import accepted_dtypes, generate_by, rng_for_changes

_CALLS_PER_WAY = 3
_TRIES_PER_CALL = 4
_TRIES_PER_RULE, _SINGLE_CHANGES = 800, 100
_BORDERLINE_TRIES = 32
_MOST_BORDERLINE_COPIES = 40  # each is planned three times, and padding has up to 27
_MOST_RESULT_ELEMENTS = 10**7
_MOST_BORDERLINE_ELEMENTS = 20_000


@dataclass(frozen=True)
class InvalidCall:
    arguments: Arguments
    refusal: str  # the words of `op.plan`


def generate_start(op: OpDef, np_rng: np.random.Generator, dtype: str | None = None) -> Arguments:
    """A valid call to make invalid ones from."""
    rng = Rng(np_rng)
    scale = rng.pick(Scale.PLAIN, Scale.SMALL, Scale.SMALL, Scale.VECTOR)
    allowed = (dtype,) if dtype else accepted_dtypes(op)
    values = rng.pick("everyday", "ties")
    return generate_by(op, Recipe(scale, rng.pick(*allowed), allowed, values=values), np_rng)


def generate_invalid(
    op: OpDef,
    np_rng: np.random.Generator,
    turn: int = 0,
    start: Callable[[], Arguments] | None = None,
) -> InvalidCall | None:
    """Early turns seek out each rule, and the others take each way of changing each argument.

    `start` gives a valid call, which is left as it is. None if nothing is refused.
    """
    rng = rng_for_changes(op, np_rng)
    ways, rules = ways_to_change(op, vast=True), rules_of(op)
    if not ways:
        return None

    @functools.cache
    def valid_call(number: int) -> Arguments:
        return fresh_arguments(op, start()) if start else generate_start(op, np_rng)

    if turn % 2 == 0 and turn // 2 < len(rules):
        rule = rules[turn // 2]
        likely = ways_to_change(op, vast=True, among=re.findall(r"\w+", rule.text))
        for arguments in _changed_at_random(op, rng, ways + likely * 3, valid_call):
            call = _refused(op, arguments)
            if call and rule.gave(call.refusal):
                return call
    way_turn = turn // 2 if turn < 2 * len(rules) else turn - len(rules)
    # An op with no rules of its own is refused only at the limits, which few ways reach.
    for way in [ways[way_turn % len(ways)], *rng.shuffled(ways)]:
        for attempt in range(_CALLS_PER_WAY * _TRIES_PER_CALL if rules else _TRIES_PER_CALL):
            if call := _refused(op, way(rng, valid_call(attempt // _TRIES_PER_CALL))):
                return call
    return None


def _changed_at_random(
    op: OpDef, rng: Rng, ways: list[Way], valid_call: Callable[[int], Arguments]
) -> Iterator[Arguments]:
    """One change at first, and then up to three: some rules lie behind others."""
    for attempt in range(_TRIES_PER_RULE):
        arguments = valid_call(attempt // 10)
        for _ in range(1 if attempt < _SINGLE_CHANGES else rng.pick(1, 2, 2, 3)):
            if _is_small(op, arguments):
                arguments = rng.pick(*ways)(rng, arguments)
        yield arguments


def _is_small(op: OpDef, arguments: Arguments) -> bool:
    fits = all(extent(tensor.shape) <= _MOST_RESULT_ELEMENTS for tensor in tensors_in(arguments))
    return fits and not (op.body.nest and _binds(op, arguments) and has_long_loops(op, arguments))


def _refused(op: OpDef, arguments: Arguments) -> InvalidCall | None:
    if not _binds(op, arguments) or _is_plainly_valid(op, arguments):
        return None
    if has_long_loops(op, arguments):
        return None
    try:
        op.plan(arguments)
    except OpError as error:
        return None if _may_exhaust_memory(op, arguments) else InvalidCall(arguments, str(error))
    return None


def _is_plainly_valid(op: OpDef, arguments: Arguments) -> bool:
    """The domain is quicker to ask than the rules, which plan the call, but it knows no limits."""
    lists = [value if isinstance(value, list) else [value] for value in arguments.values()]
    numbers = [item for items in lists for item in items if isinstance(item, int | float)]
    is_far_from_limits = (
        all(len(items) <= MAX_RANK for items in lists)
        and all(abs(number) < _MOST_RESULT_ELEMENTS for number in numbers)
        and not has_vast_dim(arguments)
    )
    return is_far_from_limits and domain_of(op) is not None and objection(op, arguments) is None


def _may_exhaust_memory(op: OpDef, arguments: Arguments) -> bool:
    """Results are allocated before data is read, so such a call has two right refusals."""
    try:
        outputs = op.plan(arguments, has_data=False).outputs
    except (OpError, Unsupported):
        return False
    return sum(output.numel for output in outputs) > _MOST_RESULT_ELEMENTS


def _binds(op: OpDef, arguments: Arguments) -> bool:
    """What the binder refuses never reaches a backend."""
    try:
        bind(op.schema, (), arguments)
    except OpError:
        return False
    return True


def generate_borderline(op: OpDef, recipe: Recipe, np_rng: np.random.Generator) -> Arguments:
    """A changed call that the rules still accept. If one is missing or too loose, it shows here.

    Of many such calls, this is one that the reference cannot answer, or else the first.
    """
    rng = Rng(np_rng, recipe)
    ways = rng.shuffled(ways_to_change(op, vast=False))
    if hint_of(op) and rng.happens(0.5):
        ways = [stretched]
    start = replace(recipe, turn=None, mixed=False, values="everyday", layout="contiguous")
    first, copies = None, 0
    for attempt in range(_BORDERLINE_TRIES):
        if attempt % 8 == 0:
            valid = generate_by(
                op, replace(start, scale=Scale.SMALL, rank=rng.pick(1, 2, 3)), np_rng
            )
        if not ways or (first and (len(ways) == 1 or copies > _MOST_BORDERLINE_COPIES)):
            break
        arguments = ways[attempt % len(ways)](rng, valid)
        if not _binds(op, arguments) or has_long_loops(op, arguments):
            continue
        with contextlib.suppress(OpError):
            plan = op.plan(arguments)
            results, copies = plan.outputs, copies + len(plan.copies)
            size = sum(extent(result.shape) for result in results)
            is_long = op.body.nest and not is_affordable(op, arguments, plan)
            if size > _MOST_BORDERLINE_ELEMENTS or is_long:
                continue
            if _confounds_reference(op, arguments, [tuple(result.shape) for result in results]):
                return arguments
            if first is None and any(arguments[name] is not valid[name] for name in valid):
                first = arguments
    return first or valid


def _confounds_reference(op: OpDef, arguments: Arguments, shapes: list[tuple[int, ...]]) -> bool:
    try:
        result = get_backend("reference").run(op, fresh_arguments(op, arguments))
    except Unsupported:
        return False
    except Exception:
        return True
    return bool(shapes) and [array.shape for array in flatten(result)] != shapes
