"""The recipes of a hundred calls.

Each size class, rank, broadcast, option, dtype, layout and style of values is dealt from a deck.
Pairs that matter and that chance would miss, such as a 16-bit dtype with a long sum, have calls of
their own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from opforge.core import dtypes
from opforge.core.op import OpDef
from opforge.core.schema import Kind

from ..traits import MOVING_FAMILIES, has_free_order
from . import lines
from .contents import MOST_EDGES, STYLES
from .hints import hint_of, tuned_choices
from .layouts import LAYOUTS, WRITABLE_LAYOUTS
from .recipe import Focus, Place, Recipe, Scale
from .rng import BROADCASTS, VECTOR_SIZES, Rng
from .valid import accepted_dtypes, main_dtypes
from .values import ADDITIVE_MASKS, BY_LINE, PATCHWORK, PATCHWORK_LINES, WHOLE_TENSOR_STYLES

T = TypeVar("T")

ROUND = 100
_MOST_TUNED = 12
# Each compute dtype costs a build. Before this call, use only so many beside float32.
_EARLY_DTYPES = {10: 1, 26: 3}
_AS_FLOAT32 = ("float32", *dtypes.NARROW_FLOATS)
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
_VALUES = (*(name for name in STYLES if name != "edges"), "everyday", "specials")
_LAYOUTS = (*LAYOUTS, "contiguous", "contiguous", "contiguous", "transposed", "sliced", None)
_LINE_LAYOUTS = (*WRITABLE_LAYOUTS, *["contiguous"] * 4)  # a stride of 0 would undo the lines
_MASKS = (*lines.MASKS, *[None] * 4)
_BORDERLINE = Recipe(Scale.PLAIN, "")  # stands for a changed call that the rules still accept
# Too few to give each thread its own.
_FEW_LONG_ROWS = Recipe(
    Scale.VECTOR, "", focus=Focus(70_001, Place.INNER, rows=3), values="everyday"
)
_EDGES = Recipe(
    Scale.VECTOR, "", focus=Focus(MOST_EDGES**2, Place.INNER), broadcast=_WHOLE, values="edges"
)


def deal_round(op: OpDef, rng: Rng, number: int, only: str | None) -> list[Recipe]:
    """With `only`, every recipe has that dtype."""
    order = _dtypes_in_order(rng, (only,) if only else accepted_dtypes(op))
    edges = _edge_recipes(order)
    decks: dict[object, Iterator[object]] = {}

    def deal(cards: Iterable[T], *owner: object, first: Iterable[T] = ()) -> T:
        cards = tuple(cards)
        deck = itertools.chain(first, _deck(rng, cards))
        return next(decks.setdefault((cards, owner), deck))  # type: ignore[return-value]

    first_turn = rng.between(0, 10**6) * 27720  # which every count of options divides
    recipes = []
    for index, recipe in enumerate(_shapes(op, rng, number, len(order)), number * ROUND):
        usable = _usable(order, index)
        partners = usable if only or usable != order else (*main_dtypes(op), *dtypes.ALL)
        is_in_turn = recipe.tuned is None and not recipe.covering
        own_turn = index if is_in_turn else recipe.turn
        turn_or_none = None if own_turn is None else first_turn + own_turn
        recipe = replace(recipe, dtypes=tuple(dict.fromkeys(partners)), turn=turn_or_none)
        if recipe.values == "edges" and not recipe.dtype:
            dtype, turn, scalar = next(edges)
            layout = rng.pick("contiguous", "contiguous", "sliced")
            recipe = replace(recipe, dtype=dtype, turn=first_turn + turn, layout=layout)
            if _pairs_edges(op, dtype):
                recipes.append(replace(recipe, number=scalar))
            else:
                recipes.append(replace(recipe, values=PATCHWORK, focus=_patchwork(rng).focus))
            continue
        # Calls with few elements or none have decks of their own, and so use up no card.
        is_slight = recipe.scale in (Scale.SMALL, Scale.PLAIN) or (
            recipe.focus is not None and recipe.focus.size <= 1
        )
        # float32 has the most tuned paths, so it takes every other call.
        dtype = recipe.dtype if recipe.dtype in usable else "float32"
        if (index % 2 and recipe.dtype != dtype) or dtype not in usable:
            dtype = deal([name for name in usable if name != "float32"] or usable, is_slight)
        side = dtype == "float32"
        # A dtype's patchwork or edge pairs have its other styles.
        lacking = () if side or is_slight else rng.shuffled(WHOLE_TENSOR_STYLES)
        owner = (side, dtype in dtypes.NARROW_FLOATS, is_slight)
        layouts = _LAYOUTS if side else tuple(LAYOUTS)  # the others' own calls are contiguous
        if recipe.values in BY_LINE:
            layouts = _LINE_LAYOUTS
        broadcast = recipe.broadcast or deal(_PATTERNS, side)
        recipes.append(
            replace(
                recipe,
                dtype=dtype,
                mixed=not recipe.dtype and deal([False] * 3 + [only is None]),
                broadcast=broadcast,
                bare=deal((False, True)) if "0-d" in (broadcast or ()) else None,
                values=recipe.values or deal(_VALUES, *owner, first=lacking),
                layout=recipe.layout or deal(layouts, *owner),
                mask=None if recipe.values else deal(_MASKS, dtype == "bool", is_slight),
            )
        )
    return recipes


def _deck(rng: Rng, cards: Iterable[T]) -> Iterator[T]:
    """Deals every card before any comes again."""
    cards = list(cards)
    while True:
        yield from rng.shuffled(cards)


def _dtypes_in_order(rng: Rng, names: tuple[str, ...]) -> tuple[str, ...]:
    """Those computed as float32, then int32 and int64. The rest differ from op to op."""
    return tuple(
        sorted(
            rng.shuffled(names),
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
        yield name, turn, -1 if name in dtypes.SIGNED else of_floats


def _tuned(op: OpDef, rng: Rng, number: int) -> list[Recipe]:
    """Each choice of a hint's `tuned` comes as kernels are tuned for it, in a 16-bit dtype, and
    with no stride of 1. The first two take turns, so a `pick` of two goes both ways. Those past the
    most wait for the next round."""
    count = min(tuned_choices(hint_of(op)), _MOST_TUNED)
    dealt = [Recipe(Scale.VECTOR, "", tuned=number * count + choice) for choice in range(count)]
    usual = [replace(r, turn=2 * place) for place, r in enumerate(dealt)]
    plain = [replace(r, dtype="float32", values="everyday", layout="contiguous") for r in usual]
    names = _deck(rng, dtypes.NARROW_FLOATS)
    halves = [
        replace(r, turn=2 * place + 1, dtype=next(names), values="off centre")
        for place, r in enumerate(dealt)
    ]
    if 3 * count > 2 * _MOST_TUNED:  # then the 16-bit calls are those with a dealt layout
        return plain + halves
    stepped = [replace(r, layout="stepped") for r in dealt]
    others = dealt if count < 4 else []  # with few choices, there is room for a dealt layout too
    return plain + [replace(r, layout="contiguous") for r in halves] + stepped + others


def _is_elementwise(op: OpDef) -> bool:
    """Whether a special value spoils only the result at its own place."""
    return op.schema.family in ("map", *MOVING_FAMILIES)


def _pairs_edges(op: OpDef, dtype: str) -> bool:
    """Elsewhere, a NaN or an overflow would hide the rest, and the call is a patchwork instead."""
    return _is_elementwise(op) and (dtype not in dtypes.FLOATS or not has_free_order(op))


def _lined(values: str, dtype: str, size: int, count: int, along: bool = True) -> Recipe:
    focus = Focus(size, Place.ANY, along, lines=count)
    return Recipe(Scale.VECTOR, dtype, focus=focus, values=values, broadcast=_WHOLE)


def _patchwork(rng: Rng, dtype: str = "") -> Recipe:
    return _lined(PATCHWORK, dtype, rng.between(255, 290), PATCHWORK_LINES)


def _by_line(op: OpDef, rng: Rng) -> tuple[list[Recipe], list[Recipe]]:
    """The calls whose lines lie along the op's dim, and those where they lie across it."""
    floats = _deck(rng, _AS_FLOAT32)

    def lined(values: str, dtype: str, count: int, along: bool = True) -> Recipe:
        return _lined(values, dtype, rng.between(300, 400), count, along)

    masks = [lined(name, next(floats), 9) for name in ADDITIVE_MASKS]
    if _is_elementwise(op):
        count = (lines.RUN_LINES - 1) * len(lines.SPECIALS)
        one, other = rng.shuffled(["float32", rng.pick(*dtypes.NARROW_FLOATS)])
        along, across = lined("runs", one, count), lined("runs", other, count, along=False)
        # Edge pairs leave out the values in between.
        others = [_patchwork(rng, name) for name in (*dtypes.NARROW_FLOATS, "float64")]
        return [along, *masks, *others * _pairs_edges(op, "float32")], [across]
    names = [f"runs of {name}" for name in lines.SPECIALS]
    # Longer than the blocks that threads and accumulators take.
    long = _lined(names[0], "float32", rng.between(9000, 9100), lines.RUN_LINES)
    return (
        [*(lined(name, "float32", lines.RUN_LINES) for name in names), *masks, long],
        [lined(name, next(floats), lines.RUN_LINES, along=False) for name in names],
    )


def _long_halves(op: OpDef, rng: Rng) -> list[Recipe]:
    """A 16-bit sum of such terms stops growing."""
    halves = rng.shuffled(dtypes.NARROW_FLOATS)[:2]
    inner, outer = Focus(4099, Place.INNER, lines=2), Focus(4099, Place.OUTER, lines=2)
    plain = Recipe(Scale.VECTOR, "", values="off centre", broadcast=_WHOLE, layout="contiguous")
    if _is_elementwise(op):  # in the second, a length that wraps at 16 bits looks like a few
        pairs = list(zip(halves, (inner, Focus(2**16 + 5, Place.INNER)), strict=True))
    else:
        pairs = [(name, focus) for focus in (inner, outer) for name in halves]
    return [replace(plain, dtype=name, focus=focus) for name, focus in pairs]


def _past_16_bits(op: OpDef) -> list[Recipe]:
    """Strides that a narrow integer loses, and rows as long where a copy shuffles vectors."""
    far = [Recipe(Scale.BLOCKS, "", rank=rank, layout="far apart") for rank in (3, 4)]
    if op.schema.family != "copy":
        return far
    long = replace(_FEW_LONG_ROWS, dtype="float32", focus=Focus(33_001, Place.INNER, rows=9))
    return [*far, replace(long, layout="transposed"), replace(long, layout="reversed")]


def _special_numbers(op: OpDef, rng: Rng) -> list[Recipe]:
    """Each edge value meets a Scalar that is infinite, and one that is NaN."""
    if not _pairs_edges(op, "float32") or all(p.kind is not Kind.SCALAR for p in op.schema.params):
        return []
    names = rng.shuffled(["float32", rng.pick(*dtypes.NARROW_FLOATS)])
    return [
        replace(_EDGES, dtype=name, number=number, layout="contiguous")
        for name, number in zip(names, (math.inf, math.nan), strict=True)
        if name in accepted_dtypes(op)
    ]


def _shapes(op: OpDef, rng: Rng, number: int, dtype_count: int) -> list[Recipe]:
    """A round's sizes, in an order of which every beginning is a fair sample."""
    widths = _deck(rng, VECTOR_SIZES)
    offsets = {size: _deck(rng, (-1, 0, 1, 1)) for size in _LONG_SIZES}

    def focused(size: int | None, places: Iterable[Place]) -> list[Recipe]:
        """None stands for the widths of vectors."""
        return rng.shuffled(
            Recipe(Scale.VECTOR, "", focus=Focus(near(size), place, leading))
            for place in places
            for leading in (True, False)
        )

    def near(size: int | None) -> int:
        if size is None:
            return next(widths)
        return size + next(offsets[size]) if size in offsets else size

    def ranked(rank: int | None, covering: bool = False) -> Recipe:
        return Recipe(Scale.SMALL, "", rank=rank, covering=covering)

    ends = (Place.INNER, Place.OUTER)
    places = (*ends, Place.MIDDLE)
    empty, medium = focused(0, places), focused(256, places)
    large = Recipe(Scale.LARGE, "")
    tail = Focus(rng.pick(33, 65, 97), Place.INNER)
    head = [
        Recipe(Scale.VECTOR, "", focus=tail, values="everyday", layout="contiguous"),
        ranked(rng.pick(2, 3)),
        _EDGES,
        _EDGES,
        empty.pop(),
        medium.pop(),
        ranked(0),
        Recipe(Scale.VECTOR, ""),
        large,
        ranked(rng.pick(4, 5, 6)),
    ]
    along, across = _by_line(op, rng)
    halves, wide = _long_halves(op, rng), _past_16_bits(op)
    tiles = focused(None, places) + focused(None, ends)
    ranks = [ranked(rank, True) for rank in (0, 1, 2, 3, 4, 5, 6, 1, None, None, None, None)]
    has_pairs = any(_pairs_edges(op, name) for name in accepted_dtypes(op))
    edges = [_EDGES] * (11 if has_pairs else max(dtype_count - 1, 1))
    borderline, vectors = [_BORDERLINE] * 14, [Recipe(Scale.VECTOR, "")] * 20
    groups = [
        empty,
        focused(1, ends),
        medium,
        focused(2048, places),
        rng.shuffled(focused(32768, ends) + focused(65536, ends)),
        [large, _FEW_LONG_ROWS, large],
        rng.shuffled(Recipe(Scale.BLOCKS, "", rank=rank) for rank in (3, 4, 4, 5)),
        _tuned(op, rng, number),
        _special_numbers(op, rng),
        *(along, across, halves, wide, tiles, ranks, edges, borderline, vectors),
    ]
    # Where there are too many, these give way in this order, each down to so many.
    giving_way = [(vectors, 2), (borderline, 10), (tiles, 7), (vectors, 0), (borderline, 7)]
    giving_way += [(ranks, 9), (tiles, 5), (edges, 4), (ranks, 7), (halves, 2), (across, 2)]
    giving_way += [(wide, 0), (borderline, 4), (edges, 2), (tiles, 0)]
    for group, fewest in giving_way:
        excess = len(head) + sum(map(len, groups)) - ROUND
        del group[max(fewest, len(group) - excess) :]
    ranks[:] = rng.shuffled(ranks)
    evenly = [
        ((place + rng.numpy.random()) / len(group), recipe)
        for group in groups
        for place, recipe in enumerate(group)
    ]
    return head + [recipe for _, recipe in sorted(evenly, key=lambda pair: pair[0])]
