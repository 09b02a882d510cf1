"""Reads words that stand for numbers, names and lists."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import dtype_named
from opforge.core.errors import did_you_mean
from opforge.core.schema import Param

Number = bool | int | float

TIMES = "[xX\N{MULTIPLICATION SIGN}]"
_CLOSER = {"[": "]", "(": ")"}
_BOOLS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)")


class Misread(Exception):
    """Why a word cannot be what its parameter needs. The caller adds the op and the parameter."""


def quoted(word: str) -> str:
    return repr(word if len(word) <= 60 else word[:57] + "...")


def is_none(word: str) -> bool:
    return word.lower() == "none"


def is_number(word: str) -> bool:
    return bool(_INTEGER.fullmatch(word) or _FLOAT.fullmatch(word.lower()))


def is_bracketed(word: str) -> bool:
    """Whether one pair of brackets holds the whole word, unlike in `[1],[2]`."""
    return word[:1] in _CLOSER and word[-1] == _CLOSER[word[0]] and len(_split(word)) == 1


def list_items(word: str) -> list[str]:
    """The items of `1,2`, `[1, 2]` or `(1, 2)`. A trailing comma is allowed."""
    inside = word[1:-1].strip() if is_bracketed(word) else word
    items = _split(inside)
    if not items[-1]:
        items.pop()
    if "" in items:
        raise Misread("an item is missing before a comma")
    return items


def _split(text: str) -> list[str]:
    items, start = [], 0
    expected: list[str] = []
    for mark in re.finditer(r"[][(),]", text):
        if mark[0] in _CLOSER:
            expected.append(_CLOSER[mark[0]])
        elif mark[0] != ",":
            if not expected or expected.pop() != mark[0]:
                raise Misread(f"its '{mark[0]}' closes nothing")
        elif not expected:
            items.append(text[start : mark.start()].strip())
            start = mark.end()
    if expected:
        raise Misread(f"a '{expected[-1]}' is missing; quote a word that has spaces in it")
    return [*items, text[start:].strip()]


def read_int(word: str) -> int:
    if not _INTEGER.fullmatch(word):
        raise Misread(f"{quoted(word)} is not an integer")
    low, high = dtypes.integer_range("int64")
    if len(word) > 40 or not low <= int(word) <= high:
        raise Misread(f"{quoted(word)} does not fit int64")
    return int(word)


def read_float(word: str) -> float:
    if not is_number(word):
        raise Misread(f"{quoted(word)} is not a number")
    value = float(word)
    if math.isinf(value) and "inf" not in word.lower():
        raise Misread(f"{quoted(word)} does not fit float64")
    return value


def read_bool(word: str) -> bool:
    value = {**_BOOLS, "1": True, "0": False}.get(word.lower())
    if value is None:
        raise Misread(f"{quoted(word)} is neither true nor false")
    return value


def read_scalar(word: str) -> Number:
    if word.lower() in _BOOLS:
        return read_bool(word)
    return read_int(word) if _INTEGER.fullmatch(word) else read_float(word)


def read_ints(word: str) -> list[int]:
    """A list, one number, or sizes such as 2x3."""
    if re.fullmatch(rf"-?[0-9]+( *{TIMES} *-?[0-9]+)+", word):
        return [read_int(item.strip()) for item in re.split(TIMES, word)]
    return [read_int(item) for item in list_items(without_size_class(word))]


def without_size_class(word: str) -> str:
    """PyTorch prints a shape as torch.Size([2, 3])."""
    match = re.fullmatch(r"torch\.Size\((.*)\)", word)
    return match[1] if match else word


def read_floats(word: str) -> list[float]:
    return [read_float(item) for item in list_items(word)]


def read_bools(word: str) -> list[bool]:
    return [read_bool(item) for item in list_items(word)]


def read_element(word: str) -> Number | complex:
    """Of a typed-in tensor: a scalar, or a complex number such as 1-2j."""
    if not word.lower().endswith("j"):
        return read_scalar(word)
    try:
        return complex(word)
    except ValueError:
        raise Misread(f"{quoted(word)} is not a complex number, such as 1-2j") from None


def read_dtype(word: str) -> np.dtype[Any]:
    dtype = dtype_named(word.lower())
    if dtype is None:
        advice = did_you_mean(word.lower(), [*dtypes.ITEM_SIZE, *dtypes.NAMES_IN_RULES])
        advice = advice or f"; the dtypes are {', '.join(dtypes.NAMES_IN_RULES)}"
        raise Misread(f"unknown dtype {quoted(word)}{advice}")
    return dtype


def read_choice(word: str, param: Param) -> str:
    if not param.choices or word in param.choices:
        return word
    if word.removeprefix("torch.") in param.choices:
        return word.removeprefix("torch.")
    choices = ", ".join(param.choices)
    raise Misread(f"it must be one of {choices}{did_you_mean(word.lower(), param.choices)}")
