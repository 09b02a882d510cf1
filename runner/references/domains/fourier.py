"""The domains of Fourier transforms."""

from __future__ import annotations

from ..numbers import FLOAT32, FLOAT64, Array
from .terms import Shape, domain, need, position


def _transformed(shape: Shape, dim: list[int], normalization: int) -> list[int]:
    """The sizes of those dims."""
    dims = [position(each, len(shape)) for each in dim]
    need(len(set(dims)) == len(dims) and normalization in (0, 1, 2))
    need(all(shape[each] for each in dims))
    return [shape[each] for each in dims]


@domain("view_as_complex_copy")
def view_as_complex(self: Array) -> None:
    need(self.dtype in (FLOAT32, FLOAT64) and self.shape[-1:] == (2,))


@domain("_fft_parts")
def fft(self: Array, dim: list[int], normalization: int, kind: str, length: int) -> None:
    need(self.dtype in (FLOAT32, FLOAT64) and dim)
    need(self.shape[-1:] == (1 if kind == "from_real" else 2,))
    size = _transformed(self.shape[:-1], dim, normalization)[-1]
    lengths = {"forward": [size], "inverse": [size], "from_real": [size, size // 2 + 1]}
    need(0 < length < 2 * size if kind == "to_real" else length in lengths.get(kind, []))


@domain("_fft_c2c")
def complex_to_complex(self: Array, dim: list[int], normalization: int, _: bool) -> None:
    need(self.dtype.kind == "c")
    _transformed(self.shape, dim, normalization)


@domain("_fft_r2c")
def real_to_complex(self: Array, dim: list[int], normalization: int, _: bool) -> None:
    need(self.dtype in (FLOAT32, FLOAT64) and dim)
    _transformed(self.shape, dim, normalization)


@domain("_fft_c2r")
def complex_to_real(self: Array, dim: list[int], normalization: int, length: int) -> None:
    need(self.dtype.kind == "c" and dim)
    need(0 < length < 2 * _transformed(self.shape, dim, normalization)[-1])
