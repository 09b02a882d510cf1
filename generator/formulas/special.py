"""Special functions, written in the language of formulas, so that every backend has them.

Each is accurate in float64, and serves float32 as it is. Names that start with `_` are steps of
these functions and of the built-in ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import factorial

from . import fits

# B_2, B_4, ...
_BERNOULLI = (
    *(1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730),
    *(7 / 6, -3617 / 510, 43867 / 798, -174611 / 330),
)
_EVEN = list(enumerate(_BERNOULLI, 1))


def _nested(x: str, terms: Sequence[object]) -> str:
    return f"{terms[0]} + {x} * ({_nested(x, terms[1:])})" if len(terms) > 1 else str(terms[0])


def _polynomial(name: str, coefficients: Sequence[float]) -> str:
    """The even and the odd powers make two chains, which a processor runs side by side."""
    even, odd = (_nested("square", coefficients[start::2]) for start in (0, 1))
    return f"def {name}(t):\n    square = t * t\n    return {even} + t * ({odd})\n"


def _bessel_series(order: int) -> list[float]:
    """In (x / 8)^2, which keeps the coefficients within float32."""
    return [16**k / (factorial(k) * factorial(k + order)) for k in range(22)]


def _zeta_terms() -> str:
    """Euler and Maclaurin's corrections, each as a multiple of the one before."""
    weights, text = [b / factorial(2 * k) for k, b in _EVEN], "1"
    for k in range(len(weights) - 1, 0, -1):
        ratio = weights[k] / weights[k - 1]
        text = f"1 + {ratio} * ((s + {2 * k - 1}) * inverse) * ((s + {2 * k}) * inverse) * ({text})"
    return text


def _from_the_last(terms: int, step: Callable[[int], tuple[str, str]]) -> str:
    """Lines that leave in `p` a series or a continued fraction. `step` takes a term into the
    fraction p / q. It is divided out only now and then, as a division is long code on a GPU."""
    lines = ["p = 0", "q = 1"]
    for n in range(terms, 0, -1):
        above, below = step(n)
        if n % 7 == 1:
            lines += [f"p = {above} / ({below})", "q = 1"]
        else:
            lines += [f"r = {above}", f"q = {below}", "p = r"]
    return "\n".join(f"    {line}" for line in lines)


_POLYNOMIALS = {
    "_erfcx_fit": fits.ERFCX,
    "_near_inverse_fit": fits.NEAR_INVERSE,
    "_far_inverse_fit": fits.FAR_INVERSE,
    "_lgamma_fit": fits.LGAMMA,
    "_far_i0_fit": fits.FAR_I0,
    "_far_i1_fit": fits.FAR_I1,
    "_i0_series": _bessel_series(0),
    "_i1_series": _bessel_series(1),
    "_stirling_series": [b / (2 * k * (2 * k - 1)) for k, b in _EVEN[:9]],
    "_digamma_series": [b / (2 * k) for k, b in _EVEN[:8]],
    "_atanh_series": [1 / (2 * k + 3) for k in range(17)],
}
_TEMME = _nested("inverse", [f"({_nested('eta', row)})" for row in fits.TEMME])

SPECIAL_FUNCTIONS = "".join(_polynomial(*each) for each in _POLYNOMIALS.items())
SPECIAL_FUNCTIONS += f"""\
def copysign(x, y): return -abs(x) if y < 0 or 1 / y < 0 else abs(x)

def _exp_of_square(x, sign):  # for x of 0 or more. The square of `head` is exact.
    y = min(x, 28)
    head = trunc(y * 128) * 0.0078125
    return exp(sign * head * head) * exp(sign * (y - head) * (y + head))
def _erfcx(x):  # for x of 0 or more
    y = min(x, 1e18)
    return _erfcx_fit((y - 4) / (y + 4)) / (x + 0.5)
def erfcx(x):
    tail = _erfcx(abs(x))
    return 2 * _exp_of_square(abs(x), 1) - tail if x < 0 else tail
def erfc(x):
    tail = _exp_of_square(abs(x), -1) * _erfcx(abs(x))
    return 2 - tail if x < 0 else tail

def _inverse_ratio(w):  # erfinv(x) / x, where w is -log(1 - x^2), up to 36.4
    root = sqrt(w + 8)
    return root * _near_inverse_fit(9.75 / root - 2.447265625)
def erfinv(x):
    w = -log((1 - x) * (1 + x))
    return x * (inf if w == inf else _inverse_ratio(w))
def ndtri(p):
    w = -log(4.0 * p * (1.0 - p))
    far = inf if w == inf else sqrt(w) * _far_inverse_fit(0.625 * log(w) - 3.25)
    return (p - 0.5) * sqrt(8.0) * (far if w > 36.4 else _inverse_ratio(w))

def _stirling(x):  # what Stirling's formula lacks of lgamma(x), for x of 8 or more
    inverse = 1 / x
    return inverse * _stirling_series(inverse * inverse)
def _lgamma(x):  # for x above -0.5. Below 8, it is moved to within 0.5 of 2.
    n = round(x)
    t = x - n
    rising = {" * ".join(f"(t + {k} if n > {k} else 1)" for k in range(2, 8))}
    logarithm = log(x if x >= 8 or n == 1 else abs(x) * (1 + x) if n < 1 else rising)
    far = (x - 0.5) * (logarithm - 1) + (_stirling(x) + 0.4189385332046728)
    return far if x >= 8 else t * _lgamma_fit(2 * t) + (-logarithm if n < 2 else logarithm)
def _lgamma1p(x):  # lgamma(1 + x), for x of 0 or more
    return x * _lgamma_fit(2 * x) - log1p(x) if x < 0.5 else _lgamma(1 + x)
def lgamma(x):
    value = _lgamma(-x if x <= -0.5 else x)
    offset = abs(x - round(x))
    reflected = -log(sin(pi * offset) * x * (-1 / pi)) - value if offset > 0 else inf
    return reflected if x <= -0.5 else value

def digamma(x):
    y = 1.0 - x if x <= -0.5 else 1.0 * x
    inverse = 1 / (y + 10)
    square = inverse * inverse
    steps = {" + ".join(f"1 / (y + {k})" for k in range(9, 0, -1))}
    value = log(y + 10) - (square * _digamma_series(square) + 0.5 * inverse + steps) - 1 / y
    offset = x - round(x)
    reflected = value - pi / tan(pi * offset) if offset != 0 else offset / offset
    return reflected if x <= -0.5 else value

def _zeta_tail(s, w):  # the sum of (w + k)^-s over w^(1 - s), from w = 9 on, or 4 in float32
    inverse = 1 / w
    return 1 / (s - 1) + inverse * (0.5 + s * inverse * (1 / 12) * ({_zeta_terms()}))

def trigamma(x):
    y = 1.0 - x if x < 0 else 1.0 * x
    steps = {" + ".join(f"1 / (y + {k}) ** 2" for k in range(8, -1, -1))}
    value = _zeta_tail(2.0, y + 9) / (y + 9) + steps
    return (pi / sin(pi * (x - round(x)))) ** 2 - value if x < 0 else value

def i0e(x):
    y = abs(x)
    return _far_i0_fit(16 / y - 1) / sqrt(y) if y > 8 else _i0_series(y * y * 0.015625) * exp(-y)
def i1e(x):
    y = abs(x)
    far = _far_i1_fit(16 / y - 1) / sqrt(y)
    return sign(x) * far if y > 8 else 0.5 * x * _i1_series(y * y * 0.015625) * exp(-y)

def _log_gap(x, a):  # mu - log(1 + mu), where mu is x / a - 1
    mu = (x - a) / a
    r = mu / (2 + mu)
    return r * (mu - 2 * r * r * _atanh_series(r * r)) if abs(mu) < 0.5 else mu - log(x / a)
def _temme(eta, a):  # for a of 50 or more, and eta within 0.48 of 0
    inverse = 1 / a
    return {_TEMME}
def _lower_series(a, x):
{_from_the_last(76, lambda n: ("x * (q + p)", f"(a + {n}) * q"))}
    return 1 + p
def _upper_fraction(a, x):  # for x of 1.5 or more
    gap = x - a
{_from_the_last(64, lambda n: (f"{n} * (a - {n}) * q", f"(gap + {2 * n + 1}) * q + p"))}
    return a / (gap + 1 + p)
def _upper_series(a, x):  # for x below 1.5
{_from_the_last(21, lambda n: (f"x * {1 / n} * (q - (a + {n}) * p)", f"(a + {n}) * q"))}
    return a * p
def _incomplete_gamma(a, x, is_upper):  # The smaller part is found, and taken from 1 for the other.
    gap = _log_gap(x, a)
    lead = a * log(x) - _lgamma1p(a)
    front = exp(lead - x if a < 8 else -a * gap)
    root = sqrt(2 * pi) * sqrt(a)
    scaled = front if a < 8 else front * exp(-_stirling(a)) / root
    is_central = a >= 50 and abs(x - a) < 0.4 * a
    is_lower = x < a if is_central else x < 1.5 or x - a < 1
    side = -1 if x < a else 1
    central = 0.5 * _erfcx(sqrt(a * gap)) + side * _temme(side * sqrt(2 * gap), a) / root
    outer = scaled * (_lower_series(a, x) if is_lower else _upper_fraction(a, x))
    part = front * central if is_central else outer if scaled > 0 else 0
    near_zero = exp(lead) * _upper_series(a, x) - expm1(lead)
    upper = near_zero if a < 0.5 and x < 1.5 else 1 - part if is_lower else part
    value = upper if is_upper else part if is_lower else 1 - part
    is_undefined = not (a >= 0 and x >= 0) or (a == x and (a == 0 or a == inf))
    limit = inf - inf if is_undefined else 1 - is_upper if x > a else is_upper
    return value if 0 < a < inf and 0 < x < inf else limit
"""
