"""Hints for elementwise ops, activations and creation."""

HINTS = {
    "clamp": """
        bounds = pick([0, None], [None, 6], [-1, 1], [0.5, 2.5], [3, 1], [-inf, 0.1])
        min = bounds[0]
        max = bounds[1]
    """,
    "glu": """
        s = shape()[:3] + [size()]
        dim = pick(*range(-len(s), len(s)))
        self = tensor(replace(s, dim % len(s), 2 * s[dim]))
    """,
    "hardtanh": """
        min_val = pick(0, 1, 2.5) if self.dtype == u8 else pick(-1, 0, -0.5, 3)
        max_val = pick(1, 6, 0.5)
    """,
    "erfinv": "self = pick(self, uniform(self.shape, -1, 1, self.dtype if is_float(self.dtype) else f32))",
    "special_ndtri": "self = pick(self, uniform(self.shape, 0, 1, self.dtype if is_float(self.dtype) else f32))",
    "polygamma": "n = pick(0, 1, 1, 2, 3, 4, 9)",
    "special_zeta": """
        s = shape()[:3]
        T = pick(f32, f32, f64, f16, bf16)
        self = pick(tensor(shrunk(s)), uniform(s, 1, pick(3, 30), T), ints(s, 2, 9))
        other = pick(tensor(s), uniform(s, 0, pick(2, 100), T))
    """,
    "igamma igammac": """
        s = shape()[:3]
        T = pick(f32, f32, f64, f16, bf16)
        low = pick(0, 0, 0, 0, 30, 9000)
        high = 1.1 * low + pick(0.5, 3, 12, 60)
        self = pick(tensor(shrunk(s)), uniform(s, low, high, T), uniform(s, low, high, T))
        other = pick(tensor(s), uniform(s, low, high + 2, T), uniform(s, low, high + 2, T))
    """,
    "arange": "end = size() + pick(0, 0, 0.5)",
    "arange.start_step": """
        start = pick(0, -3, 5, 0.5)
        step = pick(1, 2, -1, -3, 1.5)
        end = start + step * size() + pick(0, step // 2)
        dtype = pick(dtype, dtype, dtype, i64)
    """,
    "native_dropout": "p = pick(0.0, 0.1, 0.5, 0.9, 1.0)",
}
