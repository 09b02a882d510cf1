"""Calls in files: JSON lines in the conformance format, which docs/checking.md describes."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import lzma
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.binding import Arguments
from opforge.core.errors import BadInput, OpError
from opforge.core.json_keys import require_known, without_repeats
from opforge.core.op import OpDef
from opforge.core.system.atomic import replacing
from opforge.core.system.memory import check_fits
from opforge.core.tensor_files import shape_problem
from opforge.runner.catalog import Catalog

Fields = dict[str, Any]

OUR_SOURCE = "opforge check"
VERSION = 1  # of the format. A case that names none has this one.
_LONGEST_LINE = 1 << 28
_MOST_NESTING = 2
_LABELS = ("id", "source", "fault")
_CASE_KEYS = ("op", "args", "kwargs", "expect", "after", "raises", "version", *_LABELS)
_LAYOUT_KEYS = ("strides", "byte_strides", "reversed", "misaligned", "readonly")
_TENSOR_KEYS = ("dtype", "shape", "data", "rtol", "atol", *_LAYOUT_KEYS)
_NOT_JSON = "it is not JSON (each line must hold one whole object)"


@dataclass(frozen=True)
class Recorded:
    fields: Fields
    index: int = 0  # its line in the file

    @property
    def valid(self) -> bool:
        return not self.fields.get("raises")

    @property
    def is_ours(self) -> bool:
        """Then the reference is run again: one rtol and atol cannot state the checker's bounds."""
        return self.fields.get("source") == OUR_SOURCE

    def call(self) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {name: decode(value) for name, value in self.fields.get("kwargs", {}).items()}
        return decode(self.fields["args"]), kwargs

    def dtypes(self) -> set[str]:
        fields = self.fields
        values = [*fields["args"], *fields.get("kwargs", {}).values(), *fields.get("expect", [])]
        return {tensor["dtype"] for tensor in tensor_fields(values)}


def tensor_fields(value: Any) -> list[Fields]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensor_fields(item)]
    return [value] if isinstance(value, dict) and "shape" in value else []


# Writing


def record(op: OpDef, arguments: Arguments, valid: bool) -> Recorded:
    """The call alone, with no answers yet."""
    params = op.schema.params
    fields = {
        "source": OUR_SOURCE,
        "op": op.schema.name,
        "args": [encode(arguments[p.name]) for p in params if not p.keyword_only],
        "kwargs": {p.name: encode(arguments[p.name]) for p in params if p.keyword_only},
    }
    return Recorded(fields if valid else {**fields, "raises": "OpError"})


def encode(value: Any) -> Any:
    """Negative strides and misalignment get keys of their own, which other readers can ignore."""
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if not isinstance(value, np.ndarray):
        return value
    dense = value.astype(NUMPY_DTYPES[value.dtype.name], copy=False)
    fields: Fields = {
        "dtype": value.dtype.name,
        "shape": list(value.shape),
        "data": base64.b64encode(dense.tobytes()).decode(),
    }
    if not value.size:
        return fields
    if value.strides != _row_major(value.shape, value.itemsize):
        if any(step % value.itemsize for step in value.strides):
            fields["byte_strides"] = [abs(step) for step in value.strides]
        else:
            fields["strides"] = [abs(step) // value.itemsize for step in value.strides]
        if flipped := [dim for dim, step in enumerate(value.strides) if step < 0]:
            fields["reversed"] = flipped
    if misalignment := value.ctypes.data % value.dtype.alignment:
        fields["misaligned"] = misalignment
    if not value.flags.writeable:
        fields["readonly"] = True
    return fields


def save_case(folder: Path, fields: Fields) -> Path:
    """Named after its contents, so that runs side by side never spoil each other's files."""
    name = hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:10]
    path = folder / f"{fields['op'].partition('::')[2]}-{name}.jsonl"
    with replacing(path) as stream:
        stream.write(json.dumps({"id": name, **fields}).encode() + b"\n")
    return path


# Reading


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    dtype = NUMPY_DTYPES[value["dtype"]]
    if "shape" not in value:
        return dtype
    shape = value["shape"]
    if not math.prod(shape):
        return np.empty(shape, dtype)
    strides = _byte_strides(value)
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    start = value.get("misaligned", 0) - sum(min(reach, 0) for reach in reaches)
    extent = start + sum(max(reach, 0) for reach in reaches) + dtype.itemsize
    # Between the elements lie NaNs or -1s, which spoil a result if they are read.
    array: Array = np.ndarray(shape, dtype, np.full(extent, 0xFF, np.uint8), start, strides)
    if "data" in value:
        array[...] = np.frombuffer(base64.b64decode(value["data"]), dtype).reshape(shape)
    else:
        array[...] = 0
    array.flags.writeable = not value.get("readonly")
    return array


def _row_major(shape: tuple[int, ...] | list[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _byte_strides(tensor: Fields) -> list[int]:
    itemsize = NUMPY_DTYPES[tensor["dtype"]].itemsize
    strides = tensor.get("byte_strides") or [step * itemsize for step in tensor.get("strides", [])]
    steps = enumerate(strides or _row_major(tensor["shape"], itemsize))
    return [-step if dim in tensor.get("reversed", ()) else step for dim, step in steps]


def read_cases(path: Path, catalog: Catalog | None = None) -> list[Recorded]:
    """Every line is vetted before any is run: with `catalog`, the names in "kwargs" too."""
    cases = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        try:
            _vet_version(fields := json.loads(line, object_pairs_hook=without_repeats))
            _vet_case(fields)
            if catalog and fields.get("kwargs"):
                _vet_keywords(fields, catalog)
        except BadInput as error:  # too new, too large or misspelt, which is no damage
            raise BadInput(f"{path}:{number}: {error}") from None
        except (ValueError, RecursionError) as error:
            cause = f"{_NOT_JSON}: {error.msg}" if hasattr(error, "msg") else error
            raise BadInput(f"{path}:{number}: the case is damaged: {cause}") from None
        cases.append(Recorded(fields, number))
    if not cases:
        raise BadInput(f"{path}: it holds no cases")
    return cases


def _lines(path: Path) -> Iterator[str]:
    """In any encoding that JSON may have, and with any line ends."""
    try:
        with lzma.open(path) if path.suffix.lower() == ".xz" else path.open("rb") as raw:
            stream = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))
            while line := stream.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise BadInput(f"{path}: a line is past the limit of {_LONGEST_LINE >> 20} MB")
                yield line
    except UnicodeError:
        raise BadInput(f"{path}: it is damaged, or not text in UTF-8 or UTF-16") from None
    except (lzma.LZMAError, EOFError) as error:
        raise BadInput(f"{path}: it is damaged, or not an .xz file: {error}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None


def _need(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _vet_version(case: Any) -> None:
    """Comes first, since a newer format may differ in anything else."""
    version = case.get("version", VERSION) if isinstance(case, dict) else VERSION
    _need(type(version) is int and version > 0, '"version" must be a whole number above 0')
    if version > VERSION:
        newer = f"format version {version}, newer than the {VERSION} that this opforge reads"
        raise BadInput(f"the case has {newer}; upgrade opforge")


def _vet_case(case: Any) -> None:
    _need(isinstance(case, dict), "it is not an object")
    require_known(case, _CASE_KEYS, "a case")
    _need(isinstance(case.get("op"), str), '"op" must be a name')
    _need(isinstance(case.get("args"), list), '"args" must be a list')
    kwargs, after, expect = case.get("kwargs", {}), case.get("after", {}), case.get("expect", [])
    _need(isinstance(kwargs, dict), '"kwargs" must be an object')
    _need(isinstance(after, dict), '"after" must be an object')
    _need(isinstance(expect, list), '"expect" must be a list')
    _need(isinstance(case.get("raises"), str | bool | None), '"raises" must name an error')
    _need(bool(case.get("raises")) != ("expect" in case), 'it needs either "expect" or "raises"')
    for value in (*case["args"], *kwargs.values(), *after.values(), *expect):
        _vet_value(value, 0)
    for answer in expect:
        _need(answer is None or tensor_fields(answer) == [answer], '"expect" must hold tensors')
    _need(not (after and case.get("raises")), 'a call that "raises" has no "after"')
    for position, value in after.items():
        _need(position in map(str, range(len(case["args"]))), f"there is no argument {position}")
        before = tensor_fields(case["args"][int(position)])
        _need(len(before) == len(tensor_fields(value)), f'"after" misfits argument {position}')


def _vet_keywords(case: Fields, catalog: Catalog) -> None:
    """A misspelt one would be refused, and so pass any case that "raises"."""
    try:
        schema = catalog.op(case["op"]).schema
    except OpError:
        return  # whether an unknown op matters depends on which ops were asked for
    names = [param.name for param in schema.params]
    require_known(case["kwargs"], names, f'the "kwargs" of {schema.short_name}')


def _vet_value(value: Any, depth: int) -> None:
    if isinstance(value, list):
        _need(depth < _MOST_NESTING, "its lists nest too deep")
        for item in value:
            _vet_value(item, depth + 1)
    elif isinstance(value, dict):
        require_known(value, _TENSOR_KEYS, "a tensor")
        name = value.get("dtype")
        _need(isinstance(name, str) and name in NUMPY_DTYPES, f"unknown dtype {name!r}")
        if "shape" in value:
            _vet_tensor(value, NUMPY_DTYPES[value["dtype"]])
        elif others := value.keys() - {"dtype"}:  # it would be taken for a dtype
            raise ValueError(f'a tensor has "{min(others)}" but no "shape"')


def _vet_tensor(tensor: Fields, dtype: np.dtype[Any]) -> None:
    shape = tensor["shape"]
    for key in ("shape", "strides", "byte_strides", "reversed"):
        items: Any = tensor.get(key, shape)
        are_integers = isinstance(items, list) and all(type(item) is int for item in items)
        _need(are_integers, f'"{key}" must be a list of integers')
        _need(key == "reversed" or len(items) == len(shape), f'"{key}" needs one for each dim')
    _need(not (problem := shape_problem(shape, dtype)), f"a tensor {problem}")
    dims = range(len(shape))
    _need(all(dim in dims for dim in tensor.get("reversed", ())), '"reversed" must list its dims')
    has_both = "strides" in tensor and "byte_strides" in tensor
    _need(not has_both, 'a tensor has "strides" or "byte_strides", not both')
    _need(type(tensor.get("readonly", False)) is bool, '"readonly" must be true or false')
    misalignment = tensor.get("misaligned", 0)
    _need(type(misalignment) is int and 0 <= misalignment < 64, '"misaligned" must be 0 to 63')
    for key in ("rtol", "atol"):
        limit = tensor.get(key, 0)
        is_bound = type(limit) in (int, float) and 0 <= limit < math.inf
        _need(is_bound, f'"{key}" must be a finite number from 0 up')
    size = math.prod(shape) * dtype.itemsize
    if "data" in tensor:
        _need(isinstance(tensor["data"], str), '"data" must be base64')
        held = len(base64.b64decode(tensor["data"], validate=True))
        _need(held == size, f'"data" holds {held} bytes, but {dtype.name}{shape} takes {size}')
    if size:
        steps = _byte_strides(tensor)
        _need(all(abs(step) < 2**63 for step in steps), "a stride does not fit 64 bits")
        span = sum((n - 1) * abs(step) for n, step in zip(shape, steps, strict=True))
        check_fits(max(span, size), "a tensor")
