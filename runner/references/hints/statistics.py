"""Hints for ranks, bins and random draws."""

HINTS = {
    "kthvalue": """
        n = (self.shape or [1])[dim]
        k = max(pick(1, 2, n // 2, n), 1)
    """,
    "searchsorted.Tensor": """
        lead = pick([], [], shape()[:2])
        n = pick(0, 1, 2, 7, 8, size())
        sorted_sequence = pick(tensor(lead + [n]), tensor(lead + [n]), rising(n, -4, 9))
        keys = shape() if sorted_sequence.rank == 1 else lead + [size()]
        self = pick(tensor(keys, sorted_sequence.dtype), tensor(keys))
        sorter = pick(None, None, ints(sorted_sequence.shape, 0, n))
        side = pick(None, 'right' if right else 'left', 'right')
    """,
    "bincount": """
        self = ints([size()], 0, pick(1, 3, 100))
        weights = pick(None, tensor(self.shape))
        minlength = pick(0, 0, 2, 120)
    """,
    "histc": """
        bins = pick(1, 2, 7, 100)
        is_given = pick(False, True, True)
        min = pick(-3, -0.5, 0, 1) if is_given else 0
        max = min + pick(1, 2.5, 10) if is_given else 0
    """,
    "randint.low": """
        low = pick(0, 0, 0, 1, -5, -2**40)
        high = low + pick(1, 2, 7, 100, 2**16, 2**16 + 1, 2**62 + 5)
    """,
    "randperm": "n = tuned(size(), 20_000, 270_000)",
    "bernoulli.p": "p = pick(0.0, 0.1, 0.5, 0.9, 1.0)",
    "exponential": "lambd = pick(1.0, 0.25, 3.0, 100.0)",
    # Rounding decides a close race, so the rows are short enough to have none.
    "multinomial": """
        n = pick(1, 2, 5, 17)
        self = pick(uniform(pick([], [0], [1], [3]) + [n], 0, pick(1, 1000)), from_list([0, 2.5, 0, 0, 1, 0]))
        num_samples = pick(1, 2, n, 9)
    """,
}
