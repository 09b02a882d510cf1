"""Prints formulas as GLSL, in the functions of templates/glsl/maths.glsl."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from opforge.core import expr as f
from opforge.core.dtypes import macro

_LOGIC = {"and": "({} && {})", "or": "({} || {})", "not": "!{}", "select": "({} ? {} : {})"}


def name(text: str) -> str:
    """A name is always pasted to a prefix, so keywords do no harm; predefined macros would."""
    return f"my_{text}" if text == "VULKAN" or text.startswith("GL_") else text


def value(text: str) -> str:
    return f"v_{name(text)}"


def code(node: f.Expr) -> str:
    match node:
        case f.Number(int(number), is_integer=True):
            low, high = number % 2**32, (number >> 32) % 2**32
            is_short = abs(number) < 2**31
            return f"of_integer({number})" if is_short else f"of_int_of(uvec2({low}u, {high}u))"
        case f.Number(number):
            return _number(number)
        case f.Apply():
            return applied(node, [code(arg) for arg in node.args])
    return value(node.name)


def applied(node: f.Apply, args: Sequence[str]) -> str:
    if node.name in _LOGIC:
        return _LOGIC[node.name].format(*args)
    if node.name.startswith(f.ROUND_TO):
        return f"of_round_to({args[0]}, {macro(node.name.removeprefix(f.ROUND_TO))})"
    if node.name == "real":
        return f"of_int_to_real({args[0]})"
    return f"of_{'int_' * node.is_integer}{node.name}({', '.join(args)})"


def _number(number: float) -> str:
    if isinstance(number, int):
        if number in (0, 1):  # the same in every dtype
            return f"of_real({number})"
        low, high = number % 2**32, (number >> 32) % 2**32
        return f"of_whole({low:#x}u, {high:#x}u)" if high else f"of_whole({low}u, 0u)"
    if math.isnan(number):
        return "of_nan()"
    if math.isinf(number):
        return "of_highest()" if number > 0 else "of_lowest()"
    if math.copysign(1, number) < 0:
        return f"of_neg({_number(-number)})"
    low, high = struct.unpack("<II", struct.pack("<d", number))
    return f"OF_NUMBER({number!r}, {low:#x}u, {high:#x}u)"
