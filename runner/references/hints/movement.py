"""Hints for copies, views, splitting, joining and padding."""

HINTS = {
    "_to_copy": """
        every = [bool, u8, i8, i16, i32, i64, f16, bf16, f32, f64, f8e4m3, f8e5m2]
        # A stride of 0 keeps the conversion from using vectors.
        self = tuned(self, ties([3000], f16), ties([3000], bf16), ties([3000], f8e4m3), ties([3000], f8e5m2),
                     repeated(ties([3000, 1], f16), [3000, 3]), repeated(ties([3000, 1], bf16), [3000, 3]))
        dtype = tuned(pick(None, *every) if self.dtype == f32 else pick(None, f32, f32, i32, i64, pick(*every)),
                      f16, bf16, f8e4m3, f8e5m2, f16, bf16)
    """,
    "copy copy_": "src = tensor(shrunk(self.shape))",
    "broadcast_to expand_copy": """
        s = shape()
        self = tensor(shrunk(s))
        size = [pick(n, n, -1) if i >= len(s) - self.rank else n for i, n in enumerate(s)]
    """,
    "view_copy": """
        size = shuffled(self.shape + pick([], [1]))
        size = pick(size, [self.numel], replace(size, 0, -1) if self.numel > 0 else size)
    """,
    "view_copy.dtype": """
        self = pick(self, tensor(shape()[:2] + [8 * size()]), tensor(shape()[:2] + [8 * size()]))
        dtype = pick(u8, i8, i16, i32, i64, f16, bf16, f32, f64, f8e4m3, f8e5m2)
    """,
    "unsqueeze_copy": "dim = pick(*range(-self.rank - 1, self.rank + 1))",
    "t_copy": """
        self = tensor(tuned(pick([size(), size()], [size(), size()], shape()[:2]),
                            [256, 1024], [33_001, 9], [9, 33_001], [99, 2], [99, 3], [2, 99], [3, 99], [4, 99]))
    """,
    "permute_copy": "dims = [pick(d, d - self.rank) for d in shuffled(range(self.rank))]",
    "narrow_copy": """
        n = self.shape[dim]
        start = pick(0, *range(-n, n + 1))
        length = pick(*range(n - (start + n if start < 0 else start) + 1))
    """,
    "select_copy.int": "index = pick(0, *range(-self.shape[dim], self.shape[dim]))",
    "as_strided_copy": """
        size = shape()[:3]
        stride = [pick(0, 1, 1, 2, 3, 7) for _ in size]
        storage_offset = pick(None, 0, 1, 5)
        self = tensor([(8 + sum([n * step for n, step in zip(size, stride)])) // 2, 2])
    """,
    "diagonal_copy": "self = tensor(shape()[:3] + [size(), size()])",
    "unfold_copy": "size = min(pick(0, 1, 2, 3, 9), (self.shape or [1])[dimension])",
    "split_with_sizes_copy": "split_sizes = partition(self.shape[dim])",
    "split_with_sizes_copy.out": """
        split_sizes = partition(self.shape[dim])
        wider = [self.dtype, f32, f64] + ([f16, bf16] if is_float(self.dtype) else [i32, i64])
        out = [tensor(grown(replace(self.shape, dim % self.rank, n)), pick(self.dtype, *wider)) for n in split_sizes]
    """,
    "split_copy.Tensor": "split_size = self.shape[dim] // pick(1, 2, 3, 5) + pick(0, 1)",
    "unbind_copy.int": """
        s = [size()] + shape()[:3]
        dim = pick(*range(-len(s), len(s)))
        self = tensor(replace(s, dim % len(s), min(s[dim], 9)))
    """,
    "stack": """
        s = shape()[:4]
        dim = pick(*range(-len(s) - 1, len(s) + 1))
        tensors = [tensor(s) for _ in range(pick(1, 2, 3, 9))]
    """,
    "cat": """
        s = [size()] + shape()[:3]
        dim = pick(*range(-len(s), len(s)))
        tensors = [tensor(pick([0], *[replace(s, dim % len(s), size())] * 7)) for _ in range(pick(1, 2, 3, 20))]
    """,
    "roll": """
        dims = [pick(*range(-self.rank, self.rank)) for _ in range(pick(0, 1, 1, 2, 3) if self.rank > 0 else 0)]
        shifts = [pick(-9, -1, 0, 1, 2, 3, 1000) for _ in range(max(len(dims), 1))]
    """,
    "repeat": "repeats = [pick(0, 1, 1, 1, 1, 2, 2, 3) for _ in range(self.rank + pick(0, 0, 1))]",
    "pixel_shuffle": """
        upscale_factor = pick(1, 2, 2, 3)
        self = tensor(shape()[:2] + [pick(0, 1, 1, 2, 3) * upscale_factor * upscale_factor, size(), size()])
    """,
    "pixel_unshuffle": """
        downscale_factor = pick(1, 2, 2, 3)
        self = tensor(shape()[:2] + [pick(1, 2, 3), size() * downscale_factor, size() * downscale_factor])
    """,
    "constant_pad_nd": """
        pad = [pick(-1, 0, 0, 1, 1, 2, 9) for _ in range(2 * pick(*range(self.rank + 1)))]
    """,
    "reflection_pad1d": """
        self = tensor(pick([], [size()]) + [pick(1, 2, 3)] + [size() + 1 for _ in range(1)])
        padding = [min(pick(-2, -1, 0, 1, 1, 2, 5), self.shape[-1 - i // 2] - 1) for i in range(2)]
    """,
    "reflection_pad2d": """
        self = tensor(pick([], [size()]) + [pick(1, 2, 3)] + [size() + 1 for _ in range(2)])
        padding = [min(pick(-2, -1, 0, 1, 1, 2, 5), self.shape[-1 - i // 2] - 1) for i in range(4)]
    """,
    "reflection_pad3d": """
        self = tensor(pick([], [size()]) + [pick(1, 2, 3)] + [size() + 1 for _ in range(3)])
        padding = [min(pick(-2, -1, 0, 1, 1, 2, 5), self.shape[-1 - i // 2] - 1) for i in range(6)]
    """,
    "replication_pad1d": """
        self = tensor(pick([], [size()]) + [pick(1, 2, 3)] + [size() + 1 for _ in range(1)])
        padding = [pick(-2, -1, 0, 1, 1, 2, 9) for i in range(2)]
    """,
    "replication_pad2d": """
        self = tensor(pick([], [size()]) + [pick(1, 2, 3)] + [size() + 1 for _ in range(2)])
        padding = [pick(-2, -1, 0, 1, 1, 2, 9) for i in range(4)]
    """,
    "replication_pad3d": """
        self = tensor(pick([], [size()]) + [pick(1, 2, 3)] + [size() + 1 for _ in range(3)])
        padding = [pick(-2, -1, 0, 1, 1, 2, 9) for i in range(6)]
    """,
}
