"""An FFT as a list of stages, for the backends that run each as one step on whole tensors.

Lengths with small factors take Stockham's algorithm, and the others Bluestein's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opforge.core.arrays import Array

_LARGEST_PRIME, _LARGEST_PRODUCT = 61, 16  # as a radix


@dataclass(frozen=True)
class Stage:
    """The dim is cut, or padded with zeros, to `length`, and seen as [radix, groups, rest]. Then
    out[g, k, r] = factors[g, k] * sum(matrix[k, j] * x[j, g, r] for j in range(radix))."""

    length: int
    matrix: Array
    factors: Array


@dataclass(frozen=True)
class Pass:
    """The transform along one dim, to `kept` elements."""

    dim: int
    length: int
    kept: int
    weights: Array | None  # for the operand, if it is half of a real signal's spectrum

    def scale(self, normalization: int) -> float:
        return float(self.length ** (-normalization / 2))


def passes(out: Sequence[int], source: Sequence[int], dims: Sequence[int]) -> Iterator[Pass]:
    """The shapes end with the parts. A result with one part is the real part of the last pass's."""
    if out[-1] == 2:
        yield from (Pass(dim, source[dim], out[dim], None) for dim in reversed(dims))
        return
    *others, last = dims
    yield from (Pass(dim, out[dim], out[dim], None) for dim in others)
    frequencies = np.arange(source[last])
    is_own_conjugate = 2 * frequencies % out[last] == 0
    yield Pass(last, out[last], out[last], np.where(is_own_conjugate, 1.0, 2.0))


def stages(length: int, is_inverse: bool, scale: float) -> list[Stage]:
    sign = 1 if is_inverse else -1
    if (radices := _radices(length)) is not None:
        *earlier, last = _stockham(length, radices or [1], sign)
        return [*earlier, replace(last, factors=last.factors * scale)]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    return [
        weighting(chirp),
        *stages(padded, False, 1),
        weighting(np.fft.fft(taps) / padded),
        *stages(padded, True, 1),
        weighting(chirp * scale),
    ]


def weighting(weights: Array) -> Stage:
    return Stage(len(weights), np.ones((1, 1)), weights[:, None])


def parts_of(numbers: Array, dtype: str) -> Array:
    return np.asarray(np.stack([numbers.real, numbers.imag], -1), dtype)


def _radices(length: int) -> list[int] | None:
    found = []
    for radix in (*range(_LARGEST_PRODUCT, 1, -1), *range(_LARGEST_PRODUCT, _LARGEST_PRIME + 1)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _stockham(length: int, radices: Sequence[int], sign: int) -> Iterator[Stage]:
    left = length
    for radix in radices:
        own, groups = np.arange(radix), np.arange(left // radix)
        matrix = _roots(np.outer(own, own), radix, sign)
        yield Stage(length, matrix, _roots(np.outer(groups, own), left, sign))
        left //= radix


def _roots(powers: Array, order: int, sign: int) -> Array:
    """Of unity. The nearest quarter turn is taken out exactly."""
    quarters, rest = np.divmod(4 * (sign * powers % order) + order // 2, order)
    turned = np.array([1, 1j, -1, -1j])[quarters % 4]
    return np.asarray(turned * np.exp(0.5j * np.pi * (rest - order // 2) / order))
