"""The gamma function's relatives, in long double."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from .error_scales import size_of, underflow_in, unless_overflowing
from .maths import of_reals
from .numbers import Array, DType, convert, float_or_default, promote, rounded, widen
from .special import PI, longer
from .table import reference

_SHIFT = 16  # from here on, the asymptotic series are good to long double
_LARGE = 1000  # shapes above this are integrated, as their series are too long


def _even_bernoulli(count: int) -> list[tuple[int, Any]]:
    """Each even index from 2 on, with its Bernoulli number."""
    known = [Fraction(1)]
    for m in range(1, 2 * count + 1):
        known.append(-sum(math.comb(m + 1, k) * b for k, b in enumerate(known)) / Fraction(m + 1))
    return [(m, np.longdouble(b.numerator) / b.denominator) for m, b in enumerate(known)][2::2]


_BERNOULLI = _even_bernoulli(10)


def _real(x: Array, dtype: DType | None = None) -> Array:
    return longer(widen(convert(x, dtype or float_or_default(x.dtype))))


def _is_pole(x: Array) -> Array:
    return np.asarray((x <= 0) & (x == np.floor(x)))


def _in_inverse_squares(x: Array, coefficients: list[Any]) -> Array:
    total, inverse_square = np.zeros_like(x), 1 / (x * x)
    for coefficient in reversed(coefficients):
        total = total * inverse_square + coefficient
    return total


def _stirling(x: Array) -> Array:
    return np.asarray(_in_inverse_squares(x, [b / (m * (m - 1)) for m, b in _BERNOULLI]) / x)


def _power(base: Array, exponent: Array) -> Array:
    """Of a positive base. `**` takes several times as long in long double."""
    return np.where(base == 1, 1, np.exp(exponent * np.log(base)))


def _log_gamma(x: Array) -> Array:
    """Of positive numbers."""
    near = np.minimum(x, _SHIFT)
    z = np.where(x < _SHIFT, x + _SHIFT, x)
    rising = np.where(x < _SHIFT, math.prod(near + k for k in range(_SHIFT)), 1)
    value = (z - 0.5) * (np.log(z) - 1) + (np.log(2 * PI) - 1) / 2 + _stirling(z) - np.log(rising)
    return np.where((x == 1) | (x == 2), 0, value)


def _lgamma(given: Array) -> Array:
    x = longer(given)
    value, sine = _log_gamma(np.abs(x)), np.sin(PI * (x - np.rint(x)))
    reflected = np.where(_is_pole(x), np.inf, np.log(np.abs(PI / (x * sine))) - value)
    return np.where(x > 0, value, reflected)


def _of_lgamma(self: Array) -> list[Array]:
    """Below 2, logarithms cancel: log(x) against lgamma(x + 1), or those of the reflection."""
    x = _real(self)
    reflected = np.where(x < 0, 2 * size_of(_log_gamma(np.abs(x))) + 1, 0)
    return [
        size_of(_lgamma(x)) + size_of(np.log(np.minimum(np.abs(x), 2))) * (x < 2) + reflected + 0.02
    ]


def _digamma_terms(x: Array) -> list[Array]:
    y = np.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = 1 / (2 * z) + _in_inverse_squares(z, [b / m for m, b in _BERNOULLI]) / (z * z)
    cotangent = np.where(_is_pole(x), np.nan, PI / np.tan(PI * (x - np.rint(x))))
    steps = 1 / y + sum(1 / (y + k) for k in range(1, _SHIFT))
    return [np.log(z), -series - steps, np.where(x < 0, -cotangent, 0)]


def _digamma(x: Array) -> Array:
    return np.asarray(sum(_digamma_terms(longer(x))))


def _of_digamma(self: Array) -> list[Array]:
    return [np.asarray(sum(map(size_of, _digamma_terms(_real(self)))))]


reference("lgamma", error_scale=_of_lgamma)(of_reals(_lgamma))
reference("digamma", error_scale=_of_digamma)(of_reals(_digamma))


def _hurwitz(s: Array, q: Array) -> Array:
    """For s above 1 and q above 0, by Euler and Maclaurin's formula."""
    w = q + _SHIFT
    rest, tail, rising = _power(w, 1 - s), 1 / (s - 1) + 1 / (2 * w), s / (w * w)
    for m, b in _BERNOULLI:
        tail = tail + b / math.factorial(m) * rising
        rising = rising * ((s + m - 1) / w) * ((s + m) / w)
    return np.asarray(
        sum(_power(q + k, -s) for k in range(_SHIFT)) + np.where(rest > 0, rest * tail, 0)
    )


def _zeta(s: Array, q: Array) -> tuple[Array, Array]:
    """With its error scale. The rounding of a term's base counts s times, but q itself is exact."""
    s, q = np.broadcast_arrays(s, q)
    value, scale = np.full(s.shape, np.nan, np.longdouble), np.zeros(s.shape, np.longdouble)
    above, below = (s > 1) & (q > 0), (s > 1) & (q < 0) & (s == np.floor(s)) & ~_is_pole(q)
    value[above] = _hurwitz(power := s[above], base := q[above])
    scale[above] = value[above] + size_of(power) / 2 * size_of(value[above] - _power(base, -power))
    power, base = s[below], q[below]
    parts = [_hurwitz(power, x) for x in (base - np.floor(base), np.ceil(base) - base, 1 - base)]
    value[below] = parts[0] + np.where(np.fmod(power, 2) == 1, -1, 1) * (parts[1] - parts[2])
    scale[below] = sum(parts) * (1 + power / 2)
    return np.where((s == 1) | (~(s < 1) & _is_pole(q)), np.inf, value), scale


def _of_zeta(self: Array, other: Array) -> list[Array]:
    """Each of the terms may be flushed to zero."""
    dtype = float_or_default(promote(self, other))
    scale = _zeta(_real(self, dtype), _real(other, dtype))[1]
    return [unless_overflowing(scale.astype(np.float64), dtype) + 2 * underflow_in(dtype)]


@reference("special_zeta", error_scale=_of_zeta)
def zeta(self: Array, other: Array) -> Array:
    dtype = float_or_default(promote(self, other))
    return rounded(_zeta(_real(self, dtype), _real(other, dtype))[0], dtype)


def _factorial(n: int) -> Any:
    return np.prod(longer(np.arange(1, min(n, 1700) + 1)))


def _of_polygamma(n: int, self: Array) -> list[Array]:
    if n == 0:
        return _of_digamma(self)
    x = convert(self, dtype := float_or_default(self.dtype))
    (scale,) = _of_zeta(np.full(x.shape, n + 1.0, np.float64 if x.itemsize == 8 else np.float32), x)
    return [scale * unless_overflowing(_factorial(n).astype(np.float64), dtype)]


@reference("polygamma", error_scale=_of_polygamma)
def polygamma(n: int, self: Array) -> Array:
    x = _real(self)
    value = (
        (-1) ** (n + 1) * _factorial(n) * _zeta(longer(np.array(n + 1)), x)[0] if n else _digamma(x)
    )
    has_no_limit = (x == -np.inf) & (n == 1)  # for the others, PyTorch takes it for a pole
    return rounded(np.where(has_no_limit, np.nan, value), float_or_default(self.dtype))


reference("_trigamma", error_scale=partial(_of_polygamma, 1))(partial(polygamma, 1))


def _lower_series(a: Array, x: Array) -> Array:
    term = total = 1 / a
    for n in itertools.count(1):
        term = term * x / (a + n)
        total = total + term
        if (term <= 1e-20 * total).all():
            break
    return np.asarray(total)


def _upper_fraction(a: Array, x: Array) -> Array:
    rest = np.zeros_like(a)
    for n in range(200, 0, -1):
        rest = n * (a - n) / (x - a + 2 * n + 1 + rest)
    return np.asarray(1 / (x - a + 1 + rest))


def _beyond_linear(u: Array) -> Array:
    """exp(u) - 1 - u."""
    series = np.zeros_like(u)
    for n in range(12, 1, -1):
        series = (1 + series) * u / n
    return np.where(np.abs(u) < 0.1, series * u, np.expm1(u) - u)


def _gauss_legendre(count: int) -> tuple[Array, Array]:
    """NumPy's weights are good to only 14 digits."""
    nodes = longer(np.polynomial.legendre.leggauss(count)[0])
    for _ in range(2):
        before, value = np.ones_like(nodes), nodes
        for n in range(1, count):
            before, value = value, ((2 * n + 1) * nodes * value - n * before) / (n + 1)
        slope = count * (before - nodes * value) / (1 - nodes * nodes)
        nodes = nodes - value / slope
    return nodes, 2 / ((1 - nodes * nodes) * slope * slope)


def _integral(a: Array, x: Array) -> Array:
    """From x away from the peak, with t = x exp(u), as far as the integrand is above exp(-45)."""
    nodes, weights = _gauss_legendre(48)
    reach = np.minimum(50 / np.abs(x - a), 11 / np.sqrt(x))[:, None]
    u = np.where(x < a + 1, -1, 1)[:, None] * reach * (nodes + 1) / 2
    heights = np.exp((a - x)[:, None] * u - x[:, None] * _beyond_linear(u))
    return np.asarray((heights * weights * reach / 2).sum(-1))


def _small_upper(a: Array, x: Array) -> Array:
    """Integrates the power series of exp(-t) from x to 1.5, where the fraction takes over."""
    edge, total = np.full_like(x, 1.5), np.zeros_like(x)
    for n in range(30):
        rise = -np.expm1((a + n) * np.log(x / edge)) * _power(edge, a + n) / (a + n)
        total = total + (-1) ** n * rise / _factorial(n)
    return np.asarray(
        (total + edge**a * np.exp(-edge) * _upper_fraction(a, edge)) * np.exp(-_log_gamma(a))
    )


def _incomplete(a: Array, x: Array) -> list[Array]:
    """The lower and upper parts, and the error scale of each, for finite a and x above 0."""
    is_lower, is_large, log_ratio = (x < a + 1) | (x < 1.5), a > _LARGE, np.log1p((x - a) / a)
    log_ratio = np.where(x < a / 2, np.log(x / a), log_ratio)
    gap = a * _beyond_linear(log_ratio)
    pieces = a * np.log(x), -x, -_log_gamma(a)
    front = np.exp(np.where(a > _SHIFT, np.log(a / (2 * PI)) / 2 - gap - _stirling(a), sum(pieces)))
    ratio = np.zeros_like(a)
    for method, where in (
        (_lower_series, is_lower & ~is_large),
        (_upper_fraction, ~is_lower & ~is_large),
        (_integral, is_large & (front > 0)),
    ):
        ratio[where] = method(a[where], x[where])
    part = front * ratio
    # An exponent's absolute error is the part's relative one.
    cancelled = np.where(np.abs(x - a) < a / 2, gap, np.abs(x - a) + a * np.abs(log_ratio))
    scale = part * (3 + np.where(a < 8, np.abs(pieces[0]) + x + 1 + a, cancelled))
    upper, of_upper = np.where(is_lower, 1 - part, part), scale.copy()
    small = (a < 0.5) & (x < 1.5)
    upper[small] = _small_upper(a[small], x[small])
    of_upper[small] = (a * (np.abs(np.log(x)) + 1 + 2 * x))[small]
    return [np.where(is_lower, part, 1 - part), upper, scale, of_upper]


def _add_incomplete(name: str, is_upper: int) -> None:
    def parts(self: Array, other: Array) -> tuple[Array, Array]:
        dtype = promote(self, other)
        a, x = np.broadcast_arrays(_real(self, dtype), _real(other, dtype))
        is_plain = (a > 0) & (x > 0) & np.isfinite(a) & np.isfinite(x)
        is_defined = (a >= 0) & (x >= 0) & (a != x)
        value, scale = np.where(is_defined, (x > a) != is_upper, np.nan), np.zeros(a.shape)
        value[is_plain], scale[is_plain] = _incomplete(a[is_plain], x[is_plain])[is_upper::2]
        return rounded(value, dtype), scale + 8 * underflow_in(dtype)

    reference(name, error_scale=lambda *pair: [parts(*pair)[1]])(lambda *pair: parts(*pair)[0])


_add_incomplete("igamma", False)
_add_incomplete("igammac", True)
