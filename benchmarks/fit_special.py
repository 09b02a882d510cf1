"""Prints generator/formulas/fits.py, the polynomials of the special functions. It needs mpmath.

python benchmarks/fit_special.py > generator/formulas/fits.py
"""

import textwrap

import mpmath as mp

mp.mp.dps = 60
NODES = 64
ERROR = 6e-17  # relative, which is half of float64's rounding
HALF = mp.mpf(1) / 2


def fitted(function):
    """The shortest Chebyshev series on [-1, 1] that is within ERROR, in powers of its variable."""
    angles = [mp.pi * (j + HALF) / NODES for j in range(NODES)]
    values = [function(mp.cos(angle)) for angle in angles]
    series = [mp.fdot(values, [mp.cos(k * a) for a in angles]) * 2 / NODES for k in range(NODES)]
    series[0] /= 2
    allowed = ERROR * min(map(abs, values))
    count = next(k for k in range(NODES) if sum(map(abs, series[k:])) < allowed)
    powers, before, chebyshev = [0] * count, [0, 1], [1]
    for weight in series[:count]:
        for k, factor in enumerate(chebyshev[:count]):
            powers[k] += weight * factor
        older = before + [0] * count
        before, chebyshev = chebyshev, [2 * a - b for a, b in zip([0, *chebyshev], older)]  # noqa: B905
    return powers


def erfcx(t):
    x = 4 * (1 + t) / (1 - t)
    return (x + HALF) * mp.exp(x * x) * mp.erfc(x)


def inverse_ratio(w):
    """erfinv(x) / x, where w is -log(1 - x^2)."""
    x = mp.sqrt(-mp.expm1(-w))
    if w < 40:
        return mp.erfinv(x) / x
    return mp.findroot(lambda y: mp.log(mp.erfc(y) * (1 + x)) + w, mp.sqrt(w - 3)) / x


def near_inverse(t):
    root = 9.75 / (t + mp.mpf(2.447265625))
    return inverse_ratio(root * root - 8) / root


def far_inverse(t):
    w = mp.exp((t + mp.mpf(3.25)) / mp.mpf(0.625))
    return inverse_ratio(w) / mp.sqrt(w)


def far_bessel(order):
    def scaled(t):
        x = 16 / (1 + t)
        return mp.sqrt(x) * mp.exp(-x) * mp.besseli(order, x)

    return scaled


def temme(orders=9, length=40):
    """The series in eta of each c_k in Temme's expansion of the incomplete gamma function."""
    mu = [0, mp.mpf(1)]  # of mu - log(1 + mu) = eta^2 / 2, which gives mu mu' = eta (1 + mu)
    for n in range(2, length + 2):
        mu.append((mu[n - 1] - sum(j * mu[j] * mu[n + 1 - j] for j in range(2, n))) / (n + 1))
    inverse = [mp.mpf(1)]  # eta / mu
    for n in range(1, length + 1):
        inverse.append(-sum(mu[j + 1] * inverse[n - j] for j in range(1, n + 1)))
    rows = [inverse[1:]]
    for _ in range(
        1, orders
    ):  # c_k is c_(k-1)' / eta, and the multiple of 1 / mu that leaves no pole
        last = rows[-1]
        rows.append(
            [(n + 2) * last[n + 2] - last[1] * inverse[n + 1] for n in range(len(last) - 2)]
        )
    # It serves where a is 50 or more, and eta is within 0.48 of 0.
    matter = [
        [n for n, c in enumerate(row) if abs(c) * 0.48**n / 50**k > ERROR]
        for k, row in enumerate(rows)
    ]
    return [row[: max(used) + 1] for row, used in zip(rows, matter, strict=True) if used]


def wrapped(coefficients, indent=""):
    text, inner = " ".join(f"{float(c)!r}," for c in coefficients), indent + "    "
    return (
        f"(\n{textwrap.fill(text, 100, initial_indent=inner, subsequent_indent=inner)}\n{indent})"
    )


TABLES = {
    "ERFCX": ("(x + 0.5) erfcx(x), in t = (x - 4) / (x + 4)", erfcx),
    "NEAR_INVERSE": (
        "erfinv(x) / (x r), in t = 9.75 / r - 2.447265625, where r^2 = 8 - log(1 - x^2)",
        near_inverse,
    ),
    "FAR_INVERSE": (
        "erfinv(x) / (x sqrt(w)), in t = 0.625 log(w) - 3.25, where w = -log(1 - x^2)",
        far_inverse,
    ),
    "LGAMMA": ("lgamma(2 + x) / x, in t = 2 x", lambda t: mp.loggamma(2 + t / 2) / (t / 2)),
    "FAR_I0": ("sqrt(x) i0e(x), in t = 16 / x - 1", far_bessel(0)),
    "FAR_I1": ("sqrt(x) i1e(x), in t = 16 / x - 1", far_bessel(1)),
}

if __name__ == "__main__":
    print('"""Polynomials, lowest power first, as benchmarks/fit_special.py prints them. Each t is')
    print('from -1 to 1."""\n\n# fmt: off')
    for name, (meaning, function) in TABLES.items():
        print(f"\n# {meaning}\n{name} = {wrapped(fitted(function))}")
    print("\n# For each power of 1 / a in Temme's expansion, a polynomial in eta\nTEMME = (")
    print("".join(f"    {wrapped(row, '    ')},\n" for row in temme()) + ")")
