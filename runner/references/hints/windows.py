"""Hints for pooling and resampling."""

HINTS = {
    "avg_pool2d max_pool2d_with_indices": """
        kernel_size = tuned(pick([2], [3], [pick(1, 2, 3, 7), pick(1, 2, 3, 5)]),
                            [3], [12, 13], [3], [2, 530], [130, 3], [40, 30], [2], [3], [3], [3], [3], [2])
        stride = tuned(pick([], [1], [2], [pick(1, 2, 3), pick(1, 2, 3)]),
                       [2], [3], [pick(1, 2)], [3, 200], [9, 1], [9, 60], [1], [1, 2], [pick(1, 2)], [2], [1], [2])
        # With [2], the windows step over the one row that there is.
        dilation = tuned(pick([1], [1], [2], [pick(1, 2, 3), pick(1, 2, 5)]), [1], [1], [1], [1], [1], [1], [2], [2, 3], [2, 1], [1], [1], [1])
        padding = [k // 2 if dilation == [2] else pick(0, k // 2) for k in kernel_size]
        self = tuned(tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3, 9), size() + 2, size() + 2]),
                     laid_out(tensor([2, between(33, 50), 13, 17]), [0, 2, 3, 1]),
                     laid_out(tensor([1, between(9, 40), 15, 22]), [0, 2, 3, 1]),
                     tensor([2, 5, between(30, 60), between(60, 120)]),
                     tensor([2, 7, between(1100, 1200)]), tensor([2, 150, 20]), tensor([1, 60, 700]),
                     tensor([2, 1, 5]), laid_out(tensor([1, between(17, 40), 7, 12]), [0, 2, 3, 1]),
                     tensor([2, 11, 70]), tensor([1, 32800, 9]), tensor([1, 3, 33_001]), tensor([33_001, 2, 3]))
    """,
    "avg_pool1d": """
        kernel_size = [pick(1, 2, 3, 7)]
        stride = pick([], [1], [2], [3])
        padding = [pick(0, kernel_size[0] // 2)]
        self = tuned(tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3, 9), size() + 2]), tensor([2, 40, 700]))
    """,
    "avg_pool3d max_pool3d_with_indices": """
        kernel_size = pick([2], [3], [pick(1, 2, 3), pick(1, 2, 3), pick(1, 2, 5)])
        stride = pick([], [1], [2], [pick(1, 2, 3) for _ in range(3)])
        dilation = pick([1], [1], [pick(1, 2) for _ in range(3)])
        padding = [pick(0, k // 2) for k in kernel_size]
        self = tuned(tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3), between(2, 7), between(2, 9), size() + 2]),
                     laid_out(tensor([2, between(17, 40), 5, 7, 9]), [0, 2, 3, 4, 1]),
                     tensor([1, 3, 12, between(20, 30), between(60, 80)]))
    """,
    "adaptive_avg_pool1d": """
        self = tuned(tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3, 9), size() + 1]), tensor([2, 90, 700]))
        output_size = tuned([pick(0, 1, 2, 3, 7, 20)], [290])
    """,
    "_adaptive_avg_pool3d adaptive_max_pool3d": """
        self = tuned(tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3), between(1, 7), between(1, 9), size() + 1]),
                     laid_out(tensor([2, between(17, 40), 5, 7, 9]), [0, 2, 3, 4, 1]),
                     tensor([1, 3, 12, between(20, 30), between(60, 80)]))
        output_size = pick([1], [pick(0, 1, 2, 3), pick(1, 2, 5), pick(1, 2, 7, 20)])
    """,
    "max_pool2d_with_indices_backward": """
        kernel_size = pick([2, 2], [3, 3], [pick(1, 2, 3), pick(1, 2, 3)])
        stride = [pick(1, 2, 3), pick(1, 2)]
        padding = [pick(0, k // 2) for k in kernel_size]
        dilation = [pick(1, 1, 2), 1]
        self = tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3), size() + 5, size() + 3])
        counts = [window_count(n, k, s, p, d, ceil_mode) for n, k, s, p, d in zip(self.shape[-2:], kernel_size, stride, padding, dilation)]
        grad_output = tensor(self.shape[:-2] + counts, self.dtype)
        indices = ints(grad_output.shape, 0, prod(self.shape[-2:]))
    """,
    "avg_pool2d_backward": """
        kernel_size = pick([2, 2], [3, 3], [pick(1, 2, 3, 7), pick(1, 2, 3, 5)])
        stride = [pick(1, 2, 3), pick(1, 2, 4)]
        padding = [pick(0, k // 2) for k in kernel_size]
        self = tuned(tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3), size() + 5, size() + 3]),
                     laid_out(tensor([2, between(33, 50), 13, 17]), [0, 2, 3, 1]))
        counts = [window_count(n, k, s, p, 1, ceil_mode) for n, k, s, p in zip(self.shape[-2:], kernel_size, stride, padding)]
        grad_output = tensor(self.shape[:-2] + counts, self.dtype)
    """,
    "_adaptive_avg_pool2d_backward": """
        self = tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3, 9), size() + 1, size() + 1])
        grad_output = tensor(self.shape[:-2] + pick([1, 1], [pick(1, 2, 3, 7), pick(1, 2, 5, 20)]), self.dtype)
    """,
    "col2im": """
        kernel_size = pick([2, 2], [3, 3], [pick(1, 2, 3), pick(1, 2, 5)])
        stride = pick([1, 1], kernel_size, [pick(1, 2, 3), pick(1, 2, 3)])
        dilation = pick([1, 1], [1, 1], [pick(1, 2), pick(1, 3)])
        padding = [pick(0, 0, 1, 3), pick(0, 1, 2)]
        output_size = [size() + 2, size() + 3]
        counts = [max(window_count(n, k, s, p, d, False), 1) for n, k, s, p, d in zip(output_size, kernel_size, stride, padding, dilation)]
        self = tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3) * prod(kernel_size), prod(counts)])
    """,
    "_adaptive_avg_pool2d adaptive_max_pool2d": """
        self = tuned(tensor(pick([], [pick(0, 1, 1, 2)]) + [pick(1, 3, 9), size() + 1, size() + 1]),
                     laid_out(tensor([2, between(33, 50), 13, 14]), [0, 2, 3, 1]),
                     laid_out(tensor([1, between(9, 40), 20, 21]), [0, 2, 3, 1]),
                     tensor([2, 3, between(33, 45), between(35, 60)]), tensor([2, 30, 700]))
        output_size = tuned(pick([1], [pick(0, 1, 2, 3, 7), pick(1, 2, 5, 20)]), [1], [5, 7], [1], [7, 290])
    """,
    "upsample_nearest2d.vec upsample_bilinear2d.vec": """
        input = tuned(tensor([pick(0, 1, 1, 2), pick(1, 3), size() + 1, size() + 1]),
                      laid_out(tensor([2, between(33, 50), 9, 11]), [0, 2, 3, 1]),
                      tensor([1, 2, between(17, 30), between(300, 600)]))
        output_size = tuned(pick(None, [size() + 1, size() + 1]), pick(None, [14, 20]), [37, between(1030, 1100)])
        scale_factors = [pick(0.6, 1.0, 1.7, 2.0, 3.0) for _ in range(2)] if output_size is None else None
    """,
    "_upsample_bilinear2d_aa": """
        self = tuned(tensor([pick(0, 1, 1, 2), pick(1, 3), size() + 1, size() + 1]),
                     laid_out(tensor([2, between(33, 50), 19, 17]), [0, 2, 3, 1]),
                     laid_out(tensor([1, between(9, 20), 30, 33]), [0, 2, 3, 1]))
        # Each column of the result may cost a pass over the whole input.
        output_size = tuned([size() + 1, min(size() + 1, 4_000_000 // (self.numel + 1) + 2)], [9, 11], [3, 4])
        scales_h = pick(None, None, (output_size[0] + 0.5) / self.shape[2])
        scales_w = pick(None, None, (output_size[1] + 0.25) / self.shape[3])
    """,
    "grid_sampler_2d": """
        input = tuned(tensor([pick(0, 1, 1, 2), pick(1, 3, 3, 10), size() + 1, size() + 1]),
                      tensor([2, between(13, 15), 9, 11]), tensor([2, between(5, 8), 9, 11]),
                      laid_out(tensor([2, between(33, 50), 9, 11]), [0, 2, 3, 1]),
                      laid_out(tensor([1, between(520, 540), 8, 9]), [0, 2, 3, 1]))
        reach = tuned(pick(1, 1.5, 5), 1.2)
        grid = uniform([input.shape[0], *tuned([size(), size()], [7, between(10, 20)]), 2], -reach, reach, input.dtype)
        interpolation_mode = pick(0, 1, 2)
        padding_mode = pick(0, 1, 2)
    """,
}
