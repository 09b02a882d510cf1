"""Measures which pairs of features the default calls of each op have.

    python benchmarks/feature_pairs.py [--seed N] [--registry FILE] [--missed] [OP ...]

Features are read from the arguments, not from the recipes that made them, so a card that an op's
rules or hints turn down does not count.
"""

from __future__ import annotations

import argparse
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opforge.checker.cases.features import option_pairs
from opforge.checker.cases.sequence import valid_call
from opforge.checker.cases.valid import accepted_dtypes
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.tensors import tensors_in
from opforge.core import dtypes
from opforge.core.arrays import Array, finfo
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.runner.catalog import load_catalog

Pair = tuple[str, str]
Pairs = dict[str, set[Pair]]  # by the two features' names

BLOCK, LONG = 128, 2000
SPECIALS = ("-inf", "inf", "nan", "0", "lowest")
SPANS = ("leading", "trailing", "inner", "whole")
STYLES = ("ordinary", "not finite", "denormal", "ties", "large mean", "wide range", "negative")
MASKS = ("all true", "all false", "runs", "triangular")
LAYOUTS = ("contiguous", "strided", "stride 0")
OTHER_SEEDS = range(1000, 1004)  # which show the options and ranks that can meet at all


def _styles(rows: Array, tiny: float) -> Iterator[str]:
    size = np.abs(rows)
    spread, mean = rows.std(1), np.abs(rows.mean(1))
    least = np.where(size > 0, size, np.inf).min(1)
    distinct = 1 + (np.diff(np.sort(rows)) != 0).sum(1)
    holds = {
        "ordinary": (size.max(1) < 8) & (distinct > 12) & (spread > 0.3),
        "not finite": ~np.isfinite(rows).all(1),
        "denormal": least < tiny,
        "ties": (distinct > 1) & (distinct <= 8),
        "large mean": (mean > 20) & (spread > 0) & (spread < 2),
        "wide range": (np.median(size, 1) > 0) & (np.ptp(np.log10(size), 1) > 4) & (spread > 8),
        "negative": (rows < 0).all(1) & (distinct > 1),
    }
    return (name for name, rows_that_do in holds.items() if rows_that_do.any())


def _spans(rows: Array, special: Array) -> Iterator[str]:
    """Of runs longer than a block, in a tensor that has other finite values."""
    if not special.any() or not np.isfinite(rows[~special]).any():
        return
    steps = np.diff(np.pad(special, [(0, 0), (1, 1)]).astype(np.int8))
    starts, ends = np.nonzero(steps > 0)[1], np.nonzero(steps < 0)[1]
    for start, end in zip(starts[ends - starts > BLOCK], ends[ends - starts > BLOCK], strict=True):
        at_end = end == rows.shape[1]
        yield ("whole" if at_end else "leading") if start == 0 else SPANS[1 if at_end else 2]


def _is_triangular(kept: Array) -> bool:
    counts = kept.sum(1)
    is_prefix = (kept == (np.arange(kept.shape[1]) < counts[:, None])).all()
    return bool(is_prefix and (np.diff(counts) >= 0).all() and len(set(counts)) > 3)


def _masks(rows: Array) -> Iterator[str]:
    holds = (rows.all(1).any(), (~rows).all(1).any(), False, _is_triangular(rows))
    yield from itertools.compress(MASKS, holds)
    if set(_spans(rows, rows)) - {"whole"}:
        yield "runs"


def _layout(tensor: Array) -> str:
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    return "stride 0" if repeats else "contiguous" if tensor.flags.c_contiguous else "strided"


def _dims_worked_along(op: OpDef, arguments: Arguments, rank: int) -> set[int]:
    named = next((arguments[p.name] for p in op.schema.params if p.axis_of), -1)
    return {dim % rank for dim in np.ravel([] if named is None else named)} or set(range(rank))


def _width(dtype: str) -> str:
    return "16-bit" if dtype in ("float16", "bfloat16") else dtype


def _options(op: OpDef, arguments: Arguments) -> set[Pair]:
    """An empty call runs no kernel."""
    is_empty = any(tensor.size == 0 for tensor in tensors_in(arguments))
    return set() if is_empty else option_pairs(op, arguments)


def pairs_in(op: OpDef, arguments: Arguments) -> Iterator[tuple[str, Pair]]:
    yield from (("option x rank relation", pair) for pair in _options(op, arguments))
    for tensor in tensors_in(arguments):
        dtype = tensor.dtype.name
        if tensor.size < 16 or dtype not in (*dtypes.FLOATS, "bool"):
            continue
        axis = tensor.ndim - 1 - int(np.argmax(tensor.shape[::-1]))
        rows = np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis])[:256]
        if dtype == "bool":
            yield from (
                ("bool mask x long row", (m, "")) for m in _masks(rows) if rows[0].size > 16
            )
            continue
        limits, rows = finfo(tensor.dtype), rows.astype(np.float64)
        way = "along" if axis in _dims_worked_along(op, arguments, tensor.ndim) else "across"
        styles = [*_styles(rows, float(limits.smallest_normal))] if rows.shape[1] >= 16 else []
        yield "dtype x layout", (_width(dtype), _layout(tensor))
        yield from (("dtype x values", (dtype, style)) for style in styles)
        if rows.shape[1] >= LONG and "ordinary" in styles:
            yield "dtype x long ordinary row", (dtype, "")
        # Where the lowest float would overflow, a large negative one stands for it.
        lowest = np.isfinite(rows) & (rows <= -8192)
        specials = (rows == -np.inf, rows == np.inf, np.isnan(rows), rows == 0, lowest)
        for name, special in zip(SPECIALS, specials, strict=True):
            for span in set(_spans(rows, special)):
                yield "special run x direction", (f"{span} {name}", way)
                yield "special run x dtype", (name, _width(dtype))
        if _is_triangular(~(specials[0] | lowest)):
            yield "additive mask x long row", ("causal", "")


def met(op: OpDef, seed: int) -> Pairs:
    found: Pairs = {}
    with np.errstate(all="ignore"):
        for index in range(DEFAULT_COUNT):
            for table, pair in pairs_in(op, valid_call(op, seed, index)):
                found.setdefault(table, set()).add(pair)
    return found


def wanted(op: OpDef) -> Pairs:
    """Every pair that the op's types allow. Its hints may still rule some out."""
    taken = {name for param in op.schema.params for name in param.dtypes}
    floats = [name for name in accepted_dtypes(op) if name in dtypes.FLOATS and name in taken]
    widths = {_width(name) for name in floats} - {"float64"}
    runs = [f"{span} {name}" for span in SPANS for name in SPECIALS if floats]
    calls = (valid_call(op, seed, i) for seed in OTHER_SEEDS for i in range(DEFAULT_COUNT))
    has_mask = any(
        param.dtypes and "float32" not in param.dtypes
        for param in op.schema.params
        if "bool" in param.dtypes
    )
    tables = {
        "dtype x values": itertools.product(floats, STYLES),
        "dtype x layout": itertools.product(widths, LAYOUTS),
        "dtype x long ordinary row": itertools.product(set(floats) - {"float64"}, [""]),
        "special run x direction": itertools.product(runs, ("along", "across")),
        "special run x dtype": itertools.product(SPECIALS, widths),
        "additive mask x long row": itertools.product(["causal"] * bool(floats), [""]),
        "bool mask x long row": itertools.product(MASKS * has_mask, [""]),
    }
    options = {pair for call in calls for pair in _options(op, call)}
    return {name: set(pairs) for name, pairs in tables.items()} | {
        "option x rank relation": options
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("ops", nargs="*", help="all of them by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--registry", type=Path)
    parser.add_argument("--missed", action="store_true", help="list the pairs that were not met")
    options = parser.parse_args()
    catalog = load_catalog(options.registry)
    reached: Counter[str] = Counter()
    possible: Counter[str] = Counter()
    for op in map(catalog.op, options.ops or catalog.names):
        found = met(op, options.seed)
        for table, pairs in wanted(op).items():
            missed = pairs - found.get(table, set())
            reached[table] += len(pairs) - len(missed)
            possible[table] += len(pairs)
            if missed and options.missed:
                listed = "; ".join(", ".join(filter(None, pair)) for pair in sorted(missed))
                print(f"{op.schema.short_name}: {table}: {listed}", flush=True)
    for table, count in (+possible).items():
        print(f"{table:28}{reached[table]:6} of {count:<6}{reached[table] / count:7.1%}")


if __name__ == "__main__":
    main()
