"""The calls of the sweep: each line of the catalogue, varied in dtype, size and layout."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opforge.checker.bench.workloads import FOLDER, Item, item_of, read_lines
from opforge.checker.tensors import tensors_in
from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.errors import BadInput, OpError
from opforge.runner.catalog import Catalog

DTYPES = (
    *("float32", "float64", "float16", "bfloat16"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
SIZES = ("small", "large")
LAYOUTS = ("contiguous", "channels-last", "transposed")
SHRINK = 8  # of each long dim, for a small call

Line = dict[str, Any]


def catalogue() -> list[Line]:
    files = FOLDER / "catalogue.jsonl", Path(__file__).with_name("more_calls.jsonl")
    return [line for file in files for line in read_lines(file).values()]


def label(line: Line) -> str:
    name = line["op"].rpartition("::")[2]
    return f"{name}:{line['id']}" if "id" in line else str(name)


def draw(seed: int, *names: str) -> float:
    """From 0 to 1. It depends on nothing else, so a new op leaves the rest of a sample as it is."""
    return int(hashlib.sha256(" ".join([str(seed), *names]).encode()).hexdigest()[:8], 16) / 2**32


def sized(catalog: Catalog, line: Line, dtype: str, size: str, seed: int) -> Item | None:
    """None if the op takes no such call."""
    for typed in _retyped(catalog, line, dtype):
        for candidate in [typed] if size == "large" else _shrunk(typed):
            try:
                return item_of(catalog, candidate, np.random.default_rng(seed))
            except (BadInput, OpError):
                continue
    return None


def laid_out(item: Item, layout: str, allocate: Callable[[Array], Array]) -> Item | None:
    """None if no tensor has such a layout. `allocate` copies an array, in row-major order."""
    ranks = {x.ndim for x in tensors_in([*item.arguments.values()]) if max(x.shape, default=1) > 1}
    folds = layout == "channels-last" and ranks == {2}
    changed = False

    def arranged(value: Any) -> Any:
        nonlocal changed
        if isinstance(value, list):
            return [arranged(each) for each in value]
        if not isinstance(value, np.ndarray):
            return value
        if folds and value.ndim == 2 and value.shape[0] % 2 == value.shape[1] % 8 == 0:
            value = value.reshape(2, value.shape[0] // 2, 8, -1)  # a matrix as images
        order = list(range(value.ndim))
        if layout == "transposed":
            order[-2:] = reversed(order[-2:])
        elif layout == "channels-last" and value.ndim in (4, 5):
            order.append(order.pop(1))
        result = allocate(value.transpose(order)).transpose(np.argsort(order))
        changed |= not result.flags.c_contiguous
        return result

    arguments = {name: arranged(value) for name, value in item.arguments.items()}
    try:
        item.op.plan(arguments)
    except OpError:
        return None
    return replace(item, arguments=arguments) if changed or layout == "contiguous" else None


def _tensors(field: Any) -> list[Line]:
    if isinstance(field, list):
        return [tensor for each in field for tensor in _tensors(each)]
    return [field] if isinstance(field, dict) and "shape" in field else []


def _rewritten(line: Line, change: Callable[[Any], Any]) -> Line:
    def each(field: Any) -> Any:
        return [each(item) for item in field] if isinstance(field, list) else change(field)

    kwargs = {name: each(field) for name, field in line.get("kwargs", {}).items()}
    return {**line, "args": each(line["args"]), "kwargs": kwargs}


def _retyped(catalog: Catalog, line: Line, dtype: str) -> Iterator[Line]:
    """The first tensor and all of its dtype change, or else that one alone, as beside scales.
    Integers that are offsets or packed bytes would lose their meaning, so they stay."""
    if "args" not in line:
        yield from [line] * (dtype == "int64")
        return
    tensors = _tensors([*line["args"], *line["kwargs"].values()])
    op = catalog.overloads(line["op"])[0]
    if not tensors:
        yield {**line, "kwargs": {**line["kwargs"], "dtype": {"dtype": dtype}}}
        return
    floats = [tensor for tensor in tensors if tensor["dtype"] == "float32"]
    first = floats[0] if floats and tensors[0]["dtype"] == "bool" else tensors[0]
    is_free = first["dtype"] == "float32" or op.schema.family in ("map", "reduce")
    if dtype == (first["dtype"] if first["dtype"] in DTYPES else "float32"):
        yield line
    elif is_free:
        for chosen in ([x for x in tensors if x["dtype"] == first["dtype"]], [first]):
            yield _rewritten(line, lambda field, chosen=chosen: _in_dtype(field, chosen, dtype))


def _in_dtype(field: Any, chosen: Collection[Line], dtype: str) -> Any:
    if not any(field is tensor for tensor in chosen):
        return field
    if "range" not in field or dtypes.is_float(dtype):
        return {**field, "dtype": dtype}
    lowest, highest = (0, 1) if dtype == "bool" else dtypes.integer_range(dtype)
    low = min(max(int(np.ceil(field["range"][0])), lowest), highest)
    high = max(min(int(np.ceil(field["range"][1])), highest + 1), low + 1)
    return {**field, "dtype": dtype, "range": [low, high]}


def _shrunk(line: Line) -> Iterator[Line]:
    """Long dims shrink, with the indices into them. Other numbers may be sizes too, or not."""

    def less(n: Any) -> Any:
        return n // SHRINK if type(n) is int and n >= 4 * SHRINK and n % SHRINK == 0 else n

    def tensor(field: Any) -> Any:
        if not _tensors(field):
            return field
        ranges = {"range": list(map(less, field["range"]))} if "range" in field else {}
        return {**field, **ranges, "shape": list(map(less, field["shape"]))}

    if "args" in line:
        for change in (lambda field: less(tensor(field)), tensor):
            if (smaller := _rewritten(line, change)) != line:
                yield smaller
