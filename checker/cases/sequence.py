"""The numbered calls of a run. Each depends only on the op, the seed and its number."""

from __future__ import annotations

import functools
import zlib

import numpy as np

from opforge.core.binding import Arguments
from opforge.core.errors import BadInput
from opforge.core.op import OpDef

from .audit import Disputed, audit
from .covering import covering_attempts
from .disputes import domain_of
from .features import has_options
from .hints import hint_of
from .invalid import InvalidCall, generate_borderline, generate_invalid, generate_start
from .recipe import Recipe, Scale
from .rng import Rng
from .rounds import ROUND, deal_round
from .valid import accepted_dtypes, generate_by

_STARTS = 40  # valid calls that a round's invalid ones share, since making them is the main cost


def valid_call(op: OpDef, seed: int, index: int, dtype: str | None = None) -> Arguments:
    """With `dtype`, which must be among `accepted_dtypes(op)`, every call has a tensor of it."""
    _check_dtype(op, dtype)
    if (found := _disputed(op, seed, index, dtype)) and found.refusal is None:
        return found.arguments
    recipe = _round(op, seed, index // ROUND, dtype)[index % ROUND]
    np_rng = _generator(op, seed, index, "valid")
    if recipe.scale is Scale.PLAIN:
        return generate_borderline(op, recipe, np_rng)
    if recipe.covering and index in (attempts := _covering(op, seed, index // ROUND, dtype)):
        np_rng = _attempt_generator(op, seed, index, attempts[index])
    return generate_by(op, recipe, np_rng)


def invalid_call(op: OpDef, seed: int, index: int, dtype: str | None = None) -> InvalidCall | None:
    """With `dtype`, the valid call that is changed has a tensor of it."""
    _check_dtype(op, dtype)
    if (found := _disputed(op, seed, index, dtype)) and found.refusal is not None:
        return InvalidCall(found.arguments, found.refusal)
    np_rng, first = _generator(op, seed, index, "invalid"), index // ROUND * _STARTS
    return generate_invalid(
        op, np_rng, index, lambda: _start(op, seed, first + int(np_rng.integers(_STARTS)), dtype)
    )


@functools.lru_cache(maxsize=2 * _STARTS)
def _start(op: OpDef, seed: int, number: int, dtype: str | None) -> Arguments:
    return generate_start(op, _generator(op, seed, number, "start"), dtype)


def _disputed(op: OpDef, seed: int, index: int, dtype: str | None) -> Disputed | None:
    """A call on which the rules and the domain disagree takes the place of a round's last."""
    is_due = index % ROUND == ROUND - 1 and dtype is None and domain_of(op)
    return _audit(op, seed, index) if is_due else None


@functools.lru_cache(maxsize=4)
def _audit(op: OpDef, seed: int, index: int) -> Disputed | None:
    return audit(op, _generator(op, seed, index, "audit"))


def _check_dtype(op: OpDef, dtype: str | None) -> None:
    if dtype is not None and dtype not in accepted_dtypes(op):
        takes = ", ".join(accepted_dtypes(op))
        raise BadInput(f"{op.schema.short_name} has no call with {dtype}; it takes {takes}")


def _generator(op: OpDef, seed: int, index: int, kind: str) -> np.random.Generator:
    """One for each call, so that a call can be generated again without those before it."""
    return np.random.default_rng([seed, index, zlib.crc32(f"{op.schema.name} {kind}".encode())])


@functools.lru_cache(maxsize=4)
def _round(op: OpDef, seed: int, number: int, only: str | None) -> list[Recipe]:
    return deal_round(op, Rng(_generator(op, seed, number, "round")), number, only)


def _attempt_generator(op: OpDef, seed: int, index: int, attempt: int) -> np.random.Generator:
    return _generator(op, seed, index, f"draft {attempt}")  # the word is part of the seed


@functools.lru_cache(maxsize=4)
def _covering(op: OpDef, seed: int, number: int, only: str | None) -> dict[int, int]:
    if hint_of(op) == "python" or not has_options(op):
        return {}
    numbered = enumerate(_round(op, seed, number, only), number * ROUND)
    recipes = {index: recipe for index, recipe in numbered if recipe.covering}
    return covering_attempts(op, recipes, functools.partial(_attempt_generator, op, seed))
