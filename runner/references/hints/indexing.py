"""Hints for gather, scatter and indexing."""

HINTS = {
    "embedding": """
        weight = tensor([size() + 1, size()])
        indices = ints(shape()[:3], 0, weight.shape[0])
    """,
    "index_select": """
        self = tensor(tuned([n + 1 for n in shape()], [5, between(30, 60)]))
        dim = tuned(dim, 1)
        index = ints(tuned(pick([], [size()], [size()]), [between(1030, 1100)]) if self.rank > 0 else [], 0, self.shape[dim] if self.rank > 0 else 1)
    """,
    "gather": """
        self = tensor([n + 1 for n in shape()])
        s = [size() if d == dim % max(self.rank, 1) else pick(n, n, n // 2) for d, n in enumerate(self.shape)]
        index = ints(s, 0, self.shape[dim] if self.rank > 0 else 1)
    """,
    "scatter.src scatter_add _scatter_combine scatter_reduce.two": """
        self = tuned(self, tensor([between(20, 50), between(70, 100)]), tensor([1, 2]), tensor([900]), tensor([300, 40]))
        dim = tuned(dim, 0)
        s = self.shape or [1]
        index = tuned(ints([size() if d == dim % len(s) else pick(n, n, n // 2) for d, n in enumerate(s)], 0, s[dim]),
                      repeated(ints([60, 1], 0, s[0]), [60, s[1]]), ints([4500, 2], 0, 1), ints([4500], 0, 900),
                      ints([4200, 40], 0, 2))
        src = tensor([n + pick(0, 0, 1) for n in index.shape], self.dtype)
    """,
    "index_reduce": """
        s = self.shape or [1]
        index = ints([size() if s[dim] > 0 else 0] if self.rank > 0 else pick([], [1]), 0, s[dim])
        source = tensor(replace(self.shape, dim % len(s), index.numel), self.dtype)
    """,
    "_reduce_segments": """
        data = tensor([pick(0, 1, 1, 2, 3), size(), pick(1, 1, 3, size())])
        count = pick(1, 2, 3, 9, 40)
        offsets = from_list([sorted([between(0, data.shape[1]) for _ in range(count)]) for _ in range(data.shape[0])], pick(i32, i64)) if data.shape[0] > 0 else ints([0, count], 0, 1)
        initial = pick(None, None, 1, -0.5)
    """,
    "segment_reduce": """
        outer = pick([], [], [2], [3, 1])
        data = tensor(outer + [size()] + shape()[:2])
        axis = pick(len(outer), len(outer) - data.rank)
        cuts = [[0] + sorted([between(0, data.shape[axis]) for _ in range(count)]) + [data.shape[axis]] for count in [pick(0, 1, 4, 20)] * prod(outer)]
        by_length = pick(False, True)
        rows = [[b - a for a, b in zip(row, row[1:])] for row in cuts] if by_length else cuts
        given = from_list(rows[0] if len(outer) == 0 else rows if len(outer) == 1 else [[row] for row in rows], pick(i32, i64))
        lengths = given if by_length else None
        offsets = None if by_length else given
        indices = None
        initial = pick(None, None, 1, -0.5)
    """,
    "embedding_dense_backward": """
        num_weights = size() + 1
        indices = ints(shape()[:3], 0, num_weights)
        grad_output = tensor(indices.shape + [size()])
        padding_idx = pick(-1, 0, num_weights - 1)
    """,
    "diagonal_scatter": """
        self = tensor(shape()[:3] + [size(), size()])
        dims = shuffled(range(self.rank))
        dim1 = dims[0]
        dim2 = pick(dims[1], dims[1] - self.rank)
        offset = pick(0, 0, 1, -1, 3, -20)
        src = tensor(diagonal_shape(self, offset, dim1, dims[1]))
    """,
    "as_strided_scatter": """
        size = shape()[:3]
        order = shuffled(range(len(size)))
        gap = pick(1, 1, 2)
        stride = [gap * prod([size[e] + 1 for e in range(len(size)) if order[e] > order[d]]) for d in range(len(size))]
        storage_offset = pick(None, 0, 1, 5)
        self = tensor([(8 + sum([max(n - 1, 0) * step for n, step in zip(size, stride)])) // 2, 2])
        src = tensor(size)
    """,
    "scatter.value": """
        s = self.shape or [1]
        index = ints([size() if d == dim % len(s) else pick(n, n, n // 2) for d, n in enumerate(s)], 0, s[dim])
    """,
    "select_scatter": """
        index = pick(0, -1, -self.shape[dim], self.shape[dim] // 2)
        src = tensor(reduced(self.shape, [dim % self.rank], False))
    """,
    "slice_scatter": """
        n = self.shape[dim]
        count = slice_length(0 if start is None else clamped(start, n), n if end is None else clamped(end, n), step)
        src = tensor(replace(self.shape, dim % self.rank, count))
    """,
    "index.Tensor": """
        self = tuned(tensor([size() + 1] + shape()[:3]), tensor([9, 2], u8), tensor([9, 3], i8),
                     tensor([9, 3]), tensor([9, 7]), tensor([40, between(65, 90)]),
                     laid_out(tensor([3, 4, 9, 5]), [1, 0, 2, 3]))
        s = tuned(shape()[:2], [between(520, 600)])
        picks = [pick(None, ints(shrunk(s), -n, n), ints(s, -n, n)) for n in self.shape[:pick(1, 2, 3)]]
        indices = tuned(pick(picks, picks, picks[:1] + [tensor(self.shape[1:2], pick(bool, u8))], [tensor(self.shape[:pick(1, 2)], bool)]),
                        [None, None, ints(s, -9, 9)] if self.rank == 4 else [ints(s, -self.shape[0], self.shape[0])])
    """,
    "index_put index_put_": """
        self = tensor(tuned([size() + 1] + shape()[:3], [40, between(65, 90)], [3, between(17, 30)], [2], [1, 530], [1], [3, 5], [4, 37], [70_001]))
        self = tuned(self, self, self, self, self, self, laid_out(self, [1, 0]))
        s = tuned(shape()[:2], [between(1500, 1600)], [between(900, 1000)], [30, 31], [between(260, 280)], [1], [between(900, 1000)], [250], [90_001])
        picks = [tuned(pick(None, ints(s, -n, n), ints(s, -n, n)), ints(s, -n, n)) for n in self.shape[:tuned(pick(1, 2, 3), 1)]]
        mask = tensor(self.shape[:1], bool)
        indices = tuned(pick(picks, picks, picks, [mask], [mask, *[ints([], -n, n) for n in self.shape[1:2]]]), picks)
        rest = self.shape[len(indices):]
        values = tensor(tuned(pick([], shrunk(rest), s + rest, s + rest, shrunk(s + rest)), s + rest), self.dtype)
        accumulate = tuned(accumulate, True, True, True, True, pick(False, True), True)
    """,
    "masked_scatter": """
        s = tuned(shape(), [12, 20])
        self = tensor(tuned(pick(s, s, shrunk(s)), s))
        mask = tuned(tensor(pick(s, shrunk(s)), bool), ints([12, 1], 0, 2, bool))
        # With these, a row of the result straddles two runs of the source.
        source = tuned(tensor(pick(s, [prod(s) + 1], [prod(s) * 2 // 3]), self.dtype),
                       laid_out(tensor([35, 7], self.dtype), [1, 0]))
    """,
    "repeat_interleave.Tensor": """
        n = size()
        each = pick(0, 1, 3)
        output_size = pick(None, None, n * each)
        repeats = ints([n], 0, 5) if output_size is None else ints([n], each, each + 1)
    """,
    "fbgemm::remap_indices_update_utils": "python",
}
