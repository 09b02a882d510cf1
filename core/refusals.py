"""How the generated Python checks refuse a call. `of_refuse` in C uses the same words."""

from __future__ import annotations

from typing import Any

from .errors import OpError
from .schema import MAX_RANK
from .tensor import Tensor

ABSENT = Tensor.dense([0], "bool")
_MESSAGE_BYTES = 511
_SHOWN_ENTRIES = 16
FLOAT8_IS_STORED = "which is only for storage: cast with _to_copy"
OVERFLOW = "a size or an integer overflows 64 bits (a limit)"
TOO_MANY_DIMS = f"a shape would have more than {MAX_RANK} dims (a limit)"


class Refusal(OpError):
    """A broken rule. The caller adds the op's name."""


class NoData(Refusal):
    """A rule reads values that the caller does not have."""


class UnknownData(OpError):
    """`NoData`, once it has the op's name."""


def _shown(value: Any) -> str:
    if value is ABSENT:
        return "None"
    if isinstance(value, float):
        text = f"{value:.15g}"
        return text + ".0" * text.lstrip("-").isdigit()
    if isinstance(value, list):
        entries = [*map(str, value[:_SHOWN_ENTRIES])] + ["..."] * (len(value) > _SHOWN_ENTRIES)
        return f"[{', '.join(entries)}]"
    return str(value)


def refusal(template: str, *values: object) -> Refusal:
    """Each % and the letter after it stand for the next value; C needs the letter."""
    shown = iter(values)
    pieces = [piece.split("%") for piece in template.split("%%")]
    text = "%".join(
        head + "".join(_shown(next(shown)) + part[1:] for part in rest) for head, *rest in pieces
    )
    return Refusal(text.encode()[:_MESSAGE_BYTES].decode(errors="replace"))


def checked(value: int) -> int:
    if not -(2**63) <= value < 2**63:
        raise Refusal(OVERFLOW)
    return value


def position(index: int, length: int) -> int:
    if not -length <= index < length:
        raise refusal("a rule reads entry %i of a list of %i", index, length)
    return index + length if index < 0 else index
