"""Workloads: the distinct calls of a model, with how often each is made, given random inputs."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...generator.errors import BadInput, OpError, Unsupported
from ...generator.paths import DATA
from ..arrays import describe, dtype_named
from ..binding import Arguments
from ..catalog import Catalog
from ..checking.draw import fit_indices, random_array, tensors_in
from ..memory import check_fits
from ..op import Op
from .call import Call

FOLDER = DATA / "benchmarks" / "workloads"
REMAP = "remap"
REMAP_TABLES = 26
REMAP_ROWS = 100_000
REMAP_INDICES = 1_000_000
_MOST_LISTED = 4


@dataclass(frozen=True)
class Item:
    op: Op
    arguments: Arguments
    count: int = 1

    @property
    def call(self) -> Call:
        """As a person would write it: by position where possible, and without defaults."""
        positional = [param for param in self.op.schema.params if not param.keyword_only]
        named = [param for param in self.op.schema.params if param.keyword_only]
        defaults = {p.name for p in self.op.schema.params if self._equals(p.name, p.default)}
        while positional and positional[-1].name in defaults:
            positional.pop()
        return Call(
            self.op.schema.name,
            tuple(self.arguments[param.name] for param in positional),
            {p.name: self.arguments[p.name] for p in named if p.name not in defaults},
            (
                *(position for position, param in enumerate(positional) if param.mutable),
                *(p.name for p in named if p.mutable and p.name not in defaults),
            ),
        )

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

    def _equals(self, name: str, default: object) -> bool:
        value = self.arguments[name]
        return type(value) is type(default) and value == default


@dataclass(frozen=True)
class Workload:
    name: str
    items: tuple[Item, ...]


def built_in_names() -> list[str]:
    return [*sorted(path.stem for path in FOLDER.glob("*.jsonl")), REMAP]


def is_workload(word: str) -> bool:
    return word.endswith(".jsonl") or word in built_in_names()


def load_workload(catalog: Catalog, word: str, seed: int = 0) -> Workload:
    """`word` is a built-in name or the path of a .jsonl file."""
    rng = np.random.default_rng(seed)
    if word == REMAP:
        return Workload(REMAP, (_remap_item(catalog, rng),))
    path = FOLDER / f"{word}.jsonl" if word in built_in_names() else Path(word)
    lines = _read_lines(path)
    lacking = sorted({line["op"] for line in lines.values() if not _has(catalog, line["op"])})
    if lacking:
        raise Unsupported(f"{path} calls ops that the registry lacks: {', '.join(lacking)}")
    items = []
    for number, line in lines.items():
        try:
            items.append(_item(catalog, line, rng))
        except BadInput as error:
            raise BadInput(f"{path}:{number}: {error}") from error
    return Workload(path.stem, tuple(items))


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
    return Workload("shader suite", tuple(_item(catalog, line, rng) for line in lines))


def single_call(op: Op, arguments: Arguments) -> Workload:
    op.plan(arguments)
    return Workload(op.schema.short_name, (Item(op, _with_positive_variances(arguments)),))


def _has(catalog: Catalog, name: str) -> bool:
    try:
        return bool(catalog.overloads(name))
    except OpError:
        return False


def _read_lines(path: Path) -> dict[int, dict[str, Any]]:
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text") from error
    lines = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                lines[number] = _parse_line(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}:{number}: {error}") from error
    if not lines:
        raise BadInput(f"{path} holds no calls")
    return lines


def _parse_line(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(f"not JSON at column {error.colno}: {error.msg}") from error
    if not isinstance(fields, dict):
        raise BadInput('a line must be an object with "op" and "args"')
    line = {"kwargs": {}, "count": 1, **fields}
    kinds = {"op": (str, "a name"), "args": (list, "a list"), "kwargs": (dict, "an object")}
    for key, (kind, wanted) in kinds.items():
        if not isinstance(line.get(key), kind):
            raise BadInput(f'"{key}" must be {wanted}, but is {json.dumps(line.get(key))}')
    if type(line["count"]) is not int or not 1 <= line["count"] < 2**63:
        raise BadInput(f'"count" must be a positive integer, but is {json.dumps(line["count"])}')
    return line


def _item(catalog: Catalog, line: dict[str, Any], rng: np.random.Generator) -> Item:
    kwargs = {name: _value(value, rng) for name, value in line["kwargs"].items()}
    op, arguments = catalog.resolve(line["op"], _value(line["args"], rng), kwargs)
    fit_indices(op, arguments, list(arguments), rng)
    op.plan(arguments)
    return Item(op, _with_positive_variances(arguments), line["count"])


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
        return random_array(rng, shape, dtype)
    except (MemoryError, ValueError) as error:
        raise BadInput(f"a tensor of shape {shape} cannot be allocated: {error}") from error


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
    return Item(*catalog.resolve("fbgemm::remap_indices_update_utils", (), arguments))


def _show(value: Any) -> str:
    if isinstance(value, list):
        rest = ["..."] * (len(value) > _MOST_LISTED)
        return f"[{','.join([*map(_show, value[:_MOST_LISTED]), *rest])}]"
    if not isinstance(value, np.ndarray):
        return f"{value:g}" if isinstance(value, float) else str(value).lower()
    if value.dtype == np.float32 and value.ndim:
        return "x".join(map(str, value.shape))
    return describe(value)
