"""The numbered calls of a run. Each depends only on the op, the seed and its number.

Every hundred calls reach each size class, rank, broadcast, option, dtype, layout and style of
values: these are dealt from decks, and chance decides only which of them meet.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ...generator import dtypes
from ...generator.errors import BadInput
from ..binding import Arguments
from ..op import Op
from .audit import Disputed, audit
from .chance import BROADCASTS, VECTOR_SIZES, Chance
from .contents import MOST_EDGES, STYLES
from .disputes import domain_of
from .draw import draw_by, drawn_dtypes, main_dtypes
from .hints import tuned_choices
from .invalid import InvalidCall, draw_borderline, draw_invalid, draw_start
from .layouts import LAYOUTS
from .recipe import Focus, Place, Recipe, Scale

T = TypeVar("T")

ROUND = 100
_MOST_TUNED = 12
_STARTS = 40  # valid calls that a round's invalid ones share, since drawing them is the main cost
# Each compute dtype costs a build. Before this call, use only so many beside float32.
_EARLY_DTYPES = {10: 1, 26: 3}
_AS_FLOAT32 = ("float32", "float16", "bfloat16")
_LONG_SIZES = (256, 2048, 32768, 65536)
_WHOLE = ("whole", "whole")
_PATTERNS = (
    *[_WHOLE] * 6,
    *(pair for name in list(BROADCASTS)[1:] for pair in (("whole", name), (name, "whole"))),
    ("row", "column"),
    ("column", "row"),
    ("odd", "even"),
    None,
)
_VALUES = (*(name for name in STYLES if name != "edges"), "everyday", "everyday", "specials")
_LAYOUTS = (*LAYOUTS, "contiguous", "contiguous", "contiguous", "transposed", "sliced", None)
_BORDERLINE = Recipe(Scale.PLAIN, "")  # stands for a changed call that the rules still accept
# Too few to give each thread its own.
_FEW_LONG_ROWS = Recipe(
    Scale.VECTOR, "", focus=Focus(70_001, Place.INNER, rows=3), values="everyday"
)
_EDGES = Recipe(
    Scale.VECTOR, "", focus=Focus(MOST_EDGES**2, Place.INNER), broadcast=_WHOLE, values="edges"
)


def valid_call(op: Op, seed: int, index: int, dtype: str | None = None) -> Arguments:
    """With `dtype`, which must be among `drawn_dtypes(op)`, every call has a tensor of it."""
    _check_dtype(op, dtype)
    if (found := _disputed(op, seed, index, dtype)) and found.refusal is None:
        return found.arguments
    recipe = _round(op, seed, index // ROUND, dtype)[index % ROUND]
    rng = _generator(op, seed, index, "valid")
    if recipe.scale is Scale.PLAIN:
        return draw_borderline(op, recipe, rng)
    return draw_by(op, recipe, rng)


def invalid_call(op: Op, seed: int, index: int, dtype: str | None = None) -> InvalidCall | None:
    """With `dtype`, the valid call that is changed has a tensor of it."""
    _check_dtype(op, dtype)
    if (found := _disputed(op, seed, index, dtype)) and found.refusal is not None:
        return InvalidCall(found.arguments, found.refusal)
    rng, first = _generator(op, seed, index, "invalid"), index // ROUND * _STARTS
    return draw_invalid(
        op, rng, index, lambda: _start(op, seed, first + int(rng.integers(_STARTS)), dtype)
    )


@functools.lru_cache(maxsize=2 * _STARTS)
def _start(op: Op, seed: int, number: int, dtype: str | None) -> Arguments:
    return draw_start(op, _generator(op, seed, number, "start"), dtype)


def _disputed(op: Op, seed: int, index: int, dtype: str | None) -> Disputed | None:
    """A call on which the rules and the domain disagree takes the place of a round's last."""
    is_due = index % ROUND == ROUND - 1 and dtype is None and domain_of(op)
    return _audit(op, seed, index) if is_due else None


@functools.lru_cache(maxsize=4)
def _audit(op: Op, seed: int, index: int) -> Disputed | None:
    return audit(op, _generator(op, seed, index, "audit"))


def _check_dtype(op: Op, dtype: str | None) -> None:
    if dtype is not None and dtype not in drawn_dtypes(op):
        takes = ", ".join(drawn_dtypes(op))
        raise BadInput(f"{op.schema.short_name} has no call with {dtype}; it takes {takes}")


def _generator(op: Op, seed: int, index: int, kind: str) -> np.random.Generator:
    """One for each call, so that a call can be drawn again without those before it."""
    return np.random.default_rng([seed, index, zlib.crc32(f"{op.schema.name} {kind}".encode())])


def _deck(chance: Chance, cards: Iterable[T]) -> Iterator[T]:
    """Deals every card before any comes again."""
    cards = list(cards)
    while True:
        yield from chance.shuffled(cards)


@functools.lru_cache(maxsize=4)
def _round(op: Op, seed: int, number: int, only: str | None) -> list[Recipe]:
    chance = Chance(_generator(op, seed, number, "round"))
    drawn = (only,) if only else drawn_dtypes(op)
    order = _dtypes_in_order(chance, drawn)
    edges = _edge_recipes(order)
    # float32 has the most tuned paths, so it takes every other call, and has decks of its own.
    values = [_deck(chance, _VALUES) for _ in range(2)]
    layouts = [_deck(chance, _LAYOUTS) for _ in range(2)]
    patterns = [_deck(chance, _PATTERNS) for _ in range(2)]
    mixed = _deck(chance, [False] * 3 + [only is None])
    others: dict[tuple[str, ...], Iterator[str]] = {}
    first_turn = chance.between(0, 10**6) * 27720  # which every count of options divides
    recipes = []
    for index, recipe in enumerate(_shapes(chance, _tuned(op, number)), number * ROUND):
        usable = _usable(order, index)
        partners = usable if only or usable != order else (*main_dtypes(op), *dtypes.ALL)
        turn_or_none = first_turn + index if recipe.tuned is None else None
        recipe = replace(recipe, dtypes=tuple(dict.fromkeys(partners)), turn=turn_or_none)
        if recipe.values == "edges":
            dtype, turn, scalar = next(edges)
            layout = chance.pick("contiguous", "contiguous", "sliced")
            recipes.append(
                replace(recipe, dtype=dtype, turn=first_turn + turn, number=scalar, layout=layout)
            )
            continue
        rest = [name for name in usable if name != "float32"] or usable
        dtype = "float32"
        if (index % 2 and recipe.dtype != dtype) or dtype not in usable:
            dtype = next(others.setdefault(usable, _deck(chance, rest)))
        side = dtype == "float32"
        recipes.append(
            replace(
                recipe,
                dtype=dtype,
                mixed=not recipe.dtype and next(mixed),
                broadcast=next(patterns[side]),
                values=recipe.values or next(values[side]),
                layout=recipe.layout or next(layouts[side]),
            )
        )
    return recipes


def _dtypes_in_order(chance: Chance, names: tuple[str, ...]) -> tuple[str, ...]:
    """Those computed as float32, then int32 and int64. The rest differ from op to op."""
    return tuple(
        sorted(
            chance.shuffled(names),
            key=lambda name: (name not in _AS_FLOAT32, name != "int32", name != "int64"),
        )
    )


def _usable(order: tuple[str, ...], index: int) -> tuple[str, ...]:
    free = sum(name in _AS_FLOAT32 for name in order)
    extra = next((count for end, count in _EARLY_DTYPES.items() if index < end), len(order))
    return order[: free + extra]


def _edge_recipes(order: tuple[str, ...]) -> Iterator[tuple[str, int, float | None]]:
    """The dtype, the turn and the number of each call that pairs edge values.

    The lowest integer meets -1, as a tensor and as a number, under each of three options.
    Floats meet 0.5 and -0.5, which turn a power into a root.
    """
    single = [name for name in order if name == "float32"]
    built = [name for name in order if name not in _AS_FLOAT32]
    halves = [name for name in order if name in _AS_FLOAT32[1:]]
    wide = [name for name in built if name in ("int32", "int64")]
    names = single + built[:1] + halves + single + built[1:] + wide[:1] + single
    turns = {"float32": itertools.count(), "wide": itertools.count(), "": itertools.count()}
    for name in itertools.cycle(names):
        group = "wide" if name in wide else name if name in single else ""
        turn = next(turns[group])
        of_floats = {1: 0.5, 2: -0.5}.get(turn) if group == "float32" else None
        yield name, turn, -1 if name in dtypes.INTEGERS[1:] else of_floats


def _tuned(op: Op, number: int) -> list[Recipe]:
    """Each choice of a hint's `tuned` comes once as kernels are tuned for it, and once in whatever
    dtype, layout and values are dealt. Those past the most wait for the next round."""
    count = min(tuned_choices(op.schema.sample or ""), _MOST_TUNED)
    dealt = [Recipe(Scale.VECTOR, "", tuned=number * count + choice) for choice in range(count)]
    plain = [replace(r, dtype="float32", values="everyday", layout="contiguous") for r in dealt]
    return plain + dealt


def _shapes(chance: Chance, tuned: list[Recipe]) -> list[Recipe]:
    """A round's sizes, in an order of which every beginning is a fair sample."""
    widths = _deck(chance, VECTOR_SIZES)
    offsets = {size: _deck(chance, (-1, 0, 1, 1)) for size in _LONG_SIZES}

    def focused(size: int | None, places: Iterable[Place]) -> list[Recipe]:
        """None stands for the widths of vectors."""
        return chance.shuffled(
            Recipe(Scale.VECTOR, "", focus=Focus(near(size), place, leading))
            for place in places
            for leading in (True, False)
        )

    def near(size: int | None) -> int:
        if size is None:
            return next(widths)
        return size + next(offsets[size]) if size in offsets else size

    def ranked(rank: int) -> Recipe:
        return Recipe(Scale.SMALL, "", rank=rank)

    ends = (Place.INNER, Place.OUTER)
    empty, medium = focused(0, Place), focused(256, Place)
    large = Recipe(Scale.LARGE, "")
    tail = Focus(chance.pick(33, 65, 97), Place.INNER)
    head = [
        Recipe(Scale.VECTOR, "", focus=tail, values="everyday", layout="contiguous"),
        ranked(chance.pick(2, 3)),
        _EDGES,
        _EDGES,
        empty.pop(),
        medium.pop(),
        ranked(0),
        Recipe(Scale.VECTOR, ""),
        large,
        ranked(chance.pick(4, 5, 6)),
    ]
    groups = [
        empty,
        focused(1, ends),
        focused(None, Place) + focused(None, ends),
        medium,
        focused(2048, Place),
        chance.shuffled(focused(32768, ends) + focused(65536, ends)),
        chance.shuffled(ranked(rank) for rank in (0, 1, 1, 2, 3, 4, 4, 5, 6)),
        [large, _FEW_LONG_ROWS, large],
        chance.shuffled(Recipe(Scale.BLOCKS, "", rank=rank) for rank in (3, 4, 4, 5)),
        tuned,
    ]
    plentiful = [[_EDGES] * 11, [_BORDERLINE] * 14, [Recipe(Scale.VECTOR, "")] * 8]
    groups += [*plentiful, [Recipe(Scale.SMALL, "")] * 3]
    for _ in range(len(head) + sum(map(len, groups)) - ROUND):
        max(plentiful, key=len).pop()
    evenly = [
        ((place + chance.rng.random()) / len(group), recipe)
        for group in groups
        for place, recipe in enumerate(group)
    ]
    return head + [recipe for _, recipe in sorted(evenly, key=lambda pair: pair[0])]
