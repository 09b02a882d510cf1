"""The weights file: every constant that a step reads, in the form in which it reads it."""

from __future__ import annotations

import hashlib
import struct

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opforge.core.arrays import Array
from opforge.generator.rules.printing import c_string

FILE = "src/weights.c.bin"
_MARK = "ofweigh1"  # ends with the format's version
_HEADER = struct.Struct("<8s16sQQQ")  # of_weights_header
_START = 64  # OF_WEIGHTS_START
_WORDS_AT_ONCE = 1 << 20
_MOST_AS_AN_ARRAY = 1 << 17  # of bytes. An array suits any compiler, but is slow to compile.
_BYTES_IN_A_LINE = 24


class Blob:
    """Arrays side by side. Those with the same bytes are there once."""

    def __init__(self, alignment: int, start: int = 0) -> None:
        self.content, self._alignment = bytearray(start), alignment
        self._by_content: dict[bytes, int] = {}
        self._by_place: dict[tuple[int, int], tuple[int, Array]] = {}

    def add(self, array: Array) -> int:
        """The offset of its first element. It keeps its strides."""
        if not array.size:
            return 0
        low, high = bounds = byte_bounds(array)
        if bounds not in self._by_place:
            span = _bytes_behind(array, array.ctypes.data - low, high - low)
            key = hashlib.sha256(span.data).digest()
            if key not in self._by_content:
                self.content += bytes(-len(self.content) % self._alignment)
                self._by_content[key] = len(self.content)
                self.content += span.data
            self._by_place[bounds] = self._by_content[key], array  # held, to keep its address
        return self._by_place[bounds][0] + array.ctypes.data - low

    @property
    def is_large(self) -> bool:
        return len(self.content) > _MOST_AS_AN_ARRAY

    def lines(self) -> list[str] | None:
        """Of a C array, unless it is large."""
        if self.is_large:
            return None
        content = self.content or b"\0"
        starts = range(0, len(content), _BYTES_IN_A_LINE)
        return ["".join(f"{n}," for n in content[at : at + _BYTES_IN_A_LINE]) for at in starts]


def _bytes_behind(array: Array, before: int, count: int) -> Array:
    first = np.lib.stride_tricks.as_strided(array.view(f"V{array.itemsize}"), (1,), (0,))
    from_first = np.ascontiguousarray(first).view(np.uint8)
    lowest = np.lib.stride_tricks.as_strided(from_first, (2,), (-before,))[1:]
    return np.lib.stride_tricks.as_strided(lowest, (count,), (1,))


class Weights(Blob):
    def __init__(self, alignment: int) -> None:
        super().__init__(alignment, _START)

    def seal(self) -> None:
        """Fills in the header, once everything has been added."""
        self.content += bytes(-len(self.content) % 4)
        self.size, self.identity = len(self.content), hashlib.sha256(self.content).digest()[:16]
        self._sums = _sums(np.frombuffer(self.content, "<u4", offset=_HEADER.size))
        _HEADER.pack_into(self.content, 0, _MARK.encode(), self.identity, self.size, *self._sums)

    @property
    def header_in_c(self) -> str:
        mark = ", ".join(c_string(letter).replace('"', "'") for letter in _MARK)
        numbers = ", ".join(f"{number}u" for number in (self.size, *self._sums))
        return f"{{{{{mark}}}, {{{', '.join(map(str, self.identity))}}}, {numbers}}}"


def _sums(words: Array) -> tuple[int, int]:
    """Fletcher's two, modulo 2^64, as `of_check_weights` makes them."""
    total = total_of_totals = 0
    for start in range(0, len(words), _WORDS_AT_ONCE):
        running = np.cumsum(words[start : start + _WORDS_AT_ONCE], dtype=np.uint64)
        total_of_totals += total * len(running) + int(running.sum())
        total += int(running[-1])
    return total % 2**64, total_of_totals % 2**64
