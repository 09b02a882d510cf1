"""Hints for Fourier transforms."""

# Folded rows, whole tiles, columns, large radices, and primes, each even and odd.
_SIGNAL = """
        s = tuned([n + 1 for n in shape()[:3]] + [size() + 1], [4320], [35, 256], [2, 30, 41], [3, 1155],
                  [2, 134], [67, 3], [20, 122])
        dim = tuned(shuffled(range(-len(s), 0))[:pick(1, 1, 2, 3)], [0], [1], [2, 1], [1], [1], [1, 0], [1])
        n = s[dim[-1]]
        normalization = pick(0, 1, 2)
"""

HINTS = {
    "view_as_complex_copy": "self = tensor(shape() + [2])",
    "_fft_parts": _SIGNAL
    + """
        kind = pick('forward', 'inverse', 'from_real', 'to_real')
        kept = n // 2 + 1 + pick(0, 0, 1) if kind == 'to_real' else n
        self = tensor(replace(s, dim[-1] % len(s), kept) + [1 if kind == 'from_real' else 2])
        length = pick(n, n // 2 + 1) if kind == 'from_real' else n
    """,
    "_fft_c2c _fft_r2c": _SIGNAL
    + """
        self = tensor(s)
    """,
    "_fft_c2r": _SIGNAL
    + """
        self = tensor(replace(s, dim[-1] % len(s), n // 2 + 1))
        last_dim_size = n
    """,
}
