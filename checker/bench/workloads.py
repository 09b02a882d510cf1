"""Workloads: the distinct calls of a model, with how often each is made, given random inputs."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import Array, describe, dtype_named, total_bytes
from opforge.core.binding import Arguments
from opforge.core.errors import BadInput, OpError, Unsupported
from opforge.core.json_keys import require_known, without_repeats
from opforge.core.op import OpDef
from opforge.core.paths import DATA
from opforge.core.system.memory import check_fits
from opforge.generator.registry.source import read_text
from opforge.runner.catalog import Catalog

from ..adapters.call import Call, as_written
from ..cases.contents import random_array
from ..cases.valid import fit_indices
from ..tensors import tensors_in

FOLDER = DATA / "benchmarks" / "workloads"
REMAP = "remap"
REMAP_OP = "fbgemm::remap_indices_update_utils"
SUITES = ("catalogue", "facts")  # of unrelated calls, so they have no model ratio
REMAP_TABLES = 26
REMAP_ROWS = 100_000
REMAP_INDICES = 1_000_000
_REMAP_LINE = {"op": REMAP_OP}
_MOST_LISTED = 4
_CALL_KEYS = ("op", "args", "kwargs", "count", "channels_last", "id", "source", "include")
_TENSOR_KEYS = ("dtype", "shape", "range", "step")


@dataclass(frozen=True)
class Item:
    op: OpDef
    arguments: Arguments
    count: int = 1
    channels_last: bool = False

    @property
    def call(self) -> Call:
        return as_written(self.op, self.arguments, self.channels_last)

    @property
    def label(self) -> str:
        call = self.call
        words = [*map(_show, call.args), *(f"{k}={_show(v)}" for k, v in call.kwargs.items())]
        return " ".join([self.op.schema.short_name, *words])

    @property
    def elements(self) -> int:
        """Of the largest tensor, results included."""
        sizes = [tensor.size for tensor in tensors_in([*self.arguments.values()])]
        sizes += [result.numel for result in self.op.plan(self.arguments).outputs]
        return max(sizes, default=0)

    @property
    def is_view(self) -> bool:
        """An eager model would make a view here, at no cost."""
        stem = self.op.schema.short_name.partition(".")[0]
        return stem.endswith("_copy") and stem != "_to_copy"


@dataclass(frozen=True)
class Workload:
    name: str
    items: tuple[Item, ...]
    is_model: bool = True


def built_in_names() -> list[str]:
    return [*sorted(path.stem for path in FOLDER.glob("*.jsonl")), REMAP]


def is_workload(word: str) -> bool:
    return word.endswith(".jsonl") or word in built_in_names()


def load_workload(
    catalog: Catalog, word: str, seed: int = 0, ops: Collection[str] | None = None
) -> Workload:
    """`word` is a built-in name or the path of a .jsonl file. `ops` are the only ones to keep."""
    path = FOLDER / f"{word}.jsonl" if word in built_in_names() else Path(word)
    lines = {1: _REMAP_LINE} if word == REMAP else read_lines(path)
    if ops is not None:
        lines = {n: line for n, line in lines.items() if _may_call(catalog, line["op"], ops)}
    lacking = sorted({line["op"] for line in lines.values() if not _has(catalog, line["op"])})
    if lacking:
        raise Unsupported(f"{path} calls ops that the registry lacks: {', '.join(lacking)}")
    items = []
    for number, line in lines.items():
        try:
            items.append(item_of(catalog, line, np.random.default_rng([seed, number])))
        except BadInput as error:
            raise BadInput(f"{path}:{number}: {error}") from error
    kept = tuple(item for item in items if ops is None or item.op.schema.name in ops)
    return Workload(path.stem, kept, is_model=word not in SUITES)


def shader_suite(catalog: Catalog, seed: int = 0) -> Workload:
    """Large maps and copies, and a mobile network's depthwise and pointwise convolutions."""

    def floats(*shape: int) -> dict[str, Any]:
        return {"dtype": "float32", "shape": list(shape)}

    def convolution(image: list[int], weight: list[int], stride: int) -> list[Any]:
        tensors = floats(*image), floats(*weight), floats(weight[0])
        geometry = [stride], [weight[2] // 2], [1], False, [0], image[1] // weight[1]
        return ["convolution", *tensors, *geometry]

    large = floats(1, 32, 512, 512)
    calls: list[list[Any]] = [
        ["add.Tensor", large, large],
        ["mul.Tensor", large, floats(32, 1, 1)],
        ["clone", large],
        ["permute_copy", large, [0, 1, 3, 2]],
        convolution([1, 144, 56, 56], [144, 1, 3, 3], 1),
        convolution([1, 96, 112, 112], [96, 1, 3, 3], 2),
        convolution([1, 24, 56, 56], [144, 24, 1, 1], 1),
        convolution([1, 384, 14, 14], [96, 384, 1, 1], 1),
    ]
    rng = np.random.default_rng(seed)
    lines = [{"op": op, "args": args, "kwargs": {}, "count": 1} for op, *args in calls]
    return Workload("shader suite", tuple(item_of(catalog, line, rng) for line in lines))


def single_call(op: OpDef, arguments: Arguments) -> Workload:
    op.plan(arguments)
    return Workload(op.schema.short_name, (Item(op, _with_positive_variances(arguments)),))


def _has(catalog: Catalog, name: str) -> bool:
    try:
        return bool(catalog.overloads(name))
    except OpError:
        return False


def _may_call(catalog: Catalog, name: str, ops: Collection[str]) -> bool:
    return _has(catalog, name) and any(op.schema.name in ops for op in catalog.overloads(name))


def read_lines(path: Path) -> dict[int, dict[str, Any]]:
    lines = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip() and not line.lstrip().startswith(("#", "//")):
                lines[number] = _parse_line(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}:{number}: {error}") from error
    if not lines:
        raise BadInput(f"{path} holds no calls")
    return lines


def _parse_line(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        advice = "each line must be one whole object"
        raise BadInput(f"not JSON at column {error.colno}: {error.msg}; {advice}") from error
    if fields == {"include": REMAP}:
        return _REMAP_LINE
    if not isinstance(fields, dict):
        raise BadInput('a line must be an object with "op" and "args"')
    require_known(fields, _CALL_KEYS, "a call")
    if "include" in fields:
        raise BadInput(f'the only line with "include" is {json.dumps({"include": REMAP})}')
    line = {"kwargs": {}, "count": 1, "channels_last": False, **fields}
    kinds: dict[str, tuple[type, str]] = {
        "op": (str, "a name"),
        "args": (list, "a list"),
        "kwargs": (dict, "an object"),
        "channels_last": (bool, "true or false"),
    }
    for key, (kind, wanted) in kinds.items():
        if not isinstance(line.get(key), kind):
            raise BadInput(f'"{key}" must be {wanted}, but is {json.dumps(line.get(key))}')
    if type(line["count"]) is not int or not 1 <= line["count"] < 2**63:
        raise BadInput(f'"count" must be a positive integer, but is {json.dumps(line["count"])}')
    _vet_tensor_keys([*line["args"], *line["kwargs"].values()])
    return line


def _vet_tensor_keys(field: Any) -> None:
    if isinstance(field, list):
        for item in field:
            _vet_tensor_keys(item)
    elif isinstance(field, dict):
        require_known(field, _TENSOR_KEYS, "a tensor")
        if "range" in field and "shape" not in field:
            raise BadInput('a tensor has "range" but no "shape"')


def item_of(catalog: Catalog, line: dict[str, Any], rng: np.random.Generator) -> Item:
    if line is _REMAP_LINE:
        return _remap_item(catalog, rng)
    kwargs = {name: _value(value, rng) for name, value in line["kwargs"].items()}
    op, arguments = catalog.resolve(line["op"], _value(line["args"], rng), kwargs)
    fields = dict(zip((p.name for p in op.schema.params), line["args"], strict=False))
    ranged = {n for n, field in (fields | line["kwargs"]).items() if _sets_values(field)}
    fit_indices(op, arguments, [name for name in arguments if name not in ranged], rng)
    results = op.plan(arguments).outputs
    check_fits(total_bytes(results), "its result")
    return Item(
        op, _with_positive_variances(arguments), line["count"], line.get("channels_last", False)
    )


def _sets_values(field: Any) -> bool:
    if isinstance(field, list):
        return any(map(_sets_values, field))
    return isinstance(field, dict) and ("range" in field or "step" in field)


def _value(field: Any, rng: np.random.Generator) -> Any:
    if isinstance(field, list):
        return [_value(item, rng) for item in field]
    if not isinstance(field, dict):
        return field
    dtype = dtype_named(str(field.get("dtype")))
    if dtype is None:
        raise BadInput(f"{json.dumps(field)} has no known dtype")
    if "shape" not in field:
        return dtype
    shape = field["shape"]
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in shape):
        raise BadInput(f"shape {json.dumps(shape)} must be a list of sizes, each 0 or more")
    check_fits(math.prod(shape) * dtype.itemsize, f"a tensor of shape {shape}")
    try:
        values = random_array(rng, shape, dtype)
    except (MemoryError, ValueError) as error:
        raise BadInput(f"a tensor of shape {shape} cannot be allocated: {error}") from error
    if "step" in field:
        return _stepped_like(values, field["step"])
    return _uniform_like(values, field["range"], rng) if "range" in field else values


def _stepped_like(like: Array, step: Any) -> Array:
    if like.dtype.kind not in "iu" or type(step) is not int or step < 0:
        raise BadInput(f"step {json.dumps(step)} must be a count, in a tensor of integers")
    if step * max(like.size - 1, 1) > np.iinfo(like.dtype).max:
        raise BadInput(f"step {step} takes {like.size} elements past {like.dtype.name}")
    return (np.arange(like.size) * step).astype(like.dtype).reshape(like.shape)


def _uniform_like(like: Array, bounds: Any, rng: np.random.Generator) -> Array:
    is_whole = like.dtype.kind in "biu"
    kinds = (int,) if is_whole else (int, float)
    wrong = f"range {json.dumps(bounds)} must be [low, high) within {like.dtype.name}, not empty"
    if (
        not isinstance(bounds, list)
        or len(bounds) != 2
        or any(type(n) not in kinds for n in bounds)
    ):
        raise BadInput(wrong)
    low, high = bounds
    if not low < high:
        raise BadInput(wrong)
    try:
        if is_whole:
            return np.asarray(rng.integers(low, high, like.shape, like.dtype))
        with np.errstate(over="raise"):
            return np.asarray(rng.uniform(low, high, like.shape)).astype(like.dtype)
    except (ValueError, ArithmeticError) as error:
        raise BadInput(wrong) from error


def _with_positive_variances(arguments: Arguments) -> Arguments:
    """A negative one would fill a channel with NaN, which no model does."""
    return {
        name: np.abs(value) if name.endswith("_var") and isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def _remap_item(catalog: Catalog, rng: np.random.Generator) -> Item:
    """The k-th most used row of a table is used 1/k as often as the first, and lies anywhere."""
    popularity = 1 / np.arange(1, REMAP_ROWS + 1)
    popularity /= popularity.sum()
    bounds = np.arange(REMAP_TABLES + 1) * REMAP_INDICES // REMAP_TABLES
    lengths = np.diff(bounds)
    arguments = {
        "iter": 0,
        "buffer_idx": np.arange(REMAP_TABLES, dtype=np.int32),
        "feature_lengths": lengths,
        "feature_offsets": bounds[:-1],
        "values": np.concatenate(
            [rng.choice(rng.permutation(REMAP_ROWS), length, p=popularity) for length in lengths]
        ),
        "address_lookup": np.concatenate([rng.permutation(REMAP_ROWS) for _ in lengths]),
        "row_util": np.zeros(REMAP_TABLES * REMAP_ROWS, np.float32),
        "buffer_offsets": np.arange(REMAP_TABLES + 1) * REMAP_ROWS,
        "update_util": True,
    }
    return Item(*catalog.resolve(REMAP_OP, (), arguments))


def _show(value: Any) -> str:
    if isinstance(value, list):
        rest = ["..."] * (len(value) > _MOST_LISTED)
        return f"[{','.join([*map(_show, value[:_MOST_LISTED]), *rest])}]"
    if not isinstance(value, np.ndarray):
        return f"{value:g}" if isinstance(value, float) else str(value).lower()
    if value.dtype == np.float32 and value.ndim:
        return "x".join(map(str, value.shape))
    return describe(value)
