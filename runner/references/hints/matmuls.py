"""Hints for matmul and convolution."""

HINTS = {
    "mm": """
        self = tuned(self, tensor([between(27, 32), between(700, 780)]), tensor([between(200, 230), 400]))
        mat2 = tuned(mat2, tensor([K, between(760, 800)], self.dtype), laid_out(tensor([K, 37], self.dtype), [1, 0]))
    """,
    "bmm": """
        m, k, n, order = tuned([size(), size(), size(), [0, 1, 2]], [between(20, 40), 32, between(65, 130), [0, 2, 1]],
                               [between(7, 20), between(770, 900), 32, [0, 1, 2]],
                               [between(2, 4), pick(128, between(70, 900)), between(17, 40), [0, 2, 1]])
        self = tensor([tuned(size(), 3), m, k])
        mat2 = tensor([self.shape[0], k, n], self.dtype)
        mat2 = tuned(mat2, laid_out(mat2, order))
    """,
    "addmm": """
        m, k, n = tuned([size(), size(), size()], [between(33, 45), between(770, 800), between(1160, 1200)],
                        [between(200, 230), between(390, 420), between(20, 70)],
                        [1, between(520, 600), between(70, 130)])
        mat1 = tensor([m, k])
        mat2 = tensor([k, n], mat1.dtype)
        self = tensor(shrunk([m, n]), mat1.dtype)
        alpha = tuned(alpha, pick(1, 0.5) if is_float(self.dtype) else 1)
    """,
    "addmv": """
        mat = tensor(tuned([size(), size()], [between(130, 150), between(500, 600)]))
        vec = tensor(mat.shape[1:], mat.dtype)
        self = tensor(shrunk(mat.shape[:1]), mat.dtype)
    """,
    "_trilinear": """
        sizes = tuned([pick(0, 1, 2, 3, 5, 9, 17) for _ in range(4)], [between(33, 40), 30, 9, 20])
        bilinear = [[1, 3], [0], [1, 2], [2, 3]]
        expand1, expand2, expand3, sumdim = tuned(
            pick(bilinear, bilinear, [[0], [-1], [1, 2], []], [[], [0, 1, 2], [3], [-1, 0]]), bilinear)
        i1 = tensor(reduced(sizes, [d % 4 for d in expand1], False))
        i2 = tensor(reduced(sizes, [d % 4 for d in expand2], False), i1.dtype)
        i3 = tensor(reduced(sizes, [d % 4 for d in expand3], False), i1.dtype)
        unroll_dim = pick(0, 1, 3)
    """,
    "convolution": """
        kind = pick("any", "any", "any", "any", "any", "depthwise", "depthwise", "deep", "volume", "slices")
        n = pick(1, 2, 2, 2, 3)
        # The channels are those of one group.
        images, groups, inputs, outputs, kernel, space, stride, transposed = tuned(
            [1, 1, 35, 3, [3, 3], [13, pick(14, 51)], [1], pick(False, False, True)] if kind == "deep"
            else [1, pick(1, 2), pick(2, 5), pick(2, 8), [pick(2, 3), pick(1, 3), 2], [between(6, 9), 7, between(5, 9)],
                  [pick(2, 3), pick(1, 2), pick(1, 2)], pick(False, False, True)] if kind == "volume"
            else [1, pick(1, 3), 1, 1, [pick(2, 3), 3, 3], [between(5, 7), 6, between(5, 20)], [1], False] if kind == "slices"
            else [pick(1, 2), pick(1, 3, 8), 1, pick(1, 1, 2), [3, 3], [size() + 2, size() + 2],
                  pick([1], [2], [3], [pick(1, 2), pick(1, 2)]), pick(False, False, False, True)] if kind == "depthwise"
            else [pick(0, 1, 1, 1, 2), pick(1, 1, 2, 3, 8), pick(1, 1, 3, 5), pick(1, 1, 2, 7),
                  pick([1] * n, [3] * n, [pick(1, 2, 3, 5) for _ in range(n)]),
                  [pick(5, 7, size() + 1, size() + 1) for _ in range(n)],
                  pick([1], [2], [pick(1, 2, 3) for _ in range(n)]), pick(False, False, True)],
            [2, between(20, 40), 1, 1, [3, 3], [between(9, 20), between(17, 30)], [1], False],
            [2, between(41, 50), 1, 1, [5, 3], [between(12, 20), between(23, 30)], [pick(1, 2)], False],
            [1, 5, 1, pick(1, 2), [3, 3], [between(185, 200), between(185, 200)], [2], False],
            [1, 4, 1, 1, [5, 7], [between(60, 80), between(90, 130)], [pick(1, 2)], False],
            [2, 3, 1, 1, [pick(4, 71)], [between(1100, 1500)], [1], True],
            [2, 1, 3, between(7, 20), [7, pick(3, 7)], [between(185, 200), between(185, 200)], [2], False],
            [1, 1, between(390, 450), between(13, 30), [1, 1], [9, between(20, 25)], [1], False],
            [1, 1, between(45, 60), between(7, 15), [3, 3], [21, between(35, 45)], [2], False],
            [1, 1, between(128, 134), between(100, 110), [3, 3], [14, 14], [1], False],
            [1, 2, between(128, 140), between(17, 22), [3, 3], [between(12, 16), pick(13, 19)], [1], pick(False, True)],
            [1, 1, between(260, 300), between(4, 9), [4, 4], [5, between(9, 20)], [2], True],
            [2, 1, 5, between(100, 120), [3, 3], [7, 11], [3], True],
            [1, 1, 3, 4, [9, 8], [between(20, 30), between(70, 80)], [pick(1, 2)], True])
        sides = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
        weight = tensor(sides + kernel)
        input = tensor([images, groups * inputs] + space, weight.dtype)
        # Two choices take Winograd's method. Only the first is channels-last and has a bias.
        # The depthwise choice with the most groups is channels-last too.
        is_winograd = inputs >= 128 and kernel == [3, 3]
        is_first = is_winograd and outputs >= 100
        input = laid_out(input, [0, 2, 3, 1]) if is_first or groups > 40 else input
        bias = tensor([groups * outputs], weight.dtype)
        bias = bias if is_first else None if is_winograd else pick(None, bias)
        padding = tuned(pick([0], [1], [pick(0, 1, 2) for _ in kernel]), [k // 2 for k in kernel])
        dilation = tuned(pick([1], [1], [pick(1, 2) for _ in kernel]), [1])
        output_padding = [pick(0, min(stride) - 1)]
    """,
    "convolution_backward": """
        n = pick(1, 2, 2, 2, 3)
        groups, sides, kernel, space, stride = tuned(
            [pick(1, 1, 2, 3), [pick(1, 2, 7), pick(1, 1, 3)], [pick(1, 2, 3) for _ in range(n)],
             [pick(5, 7, size() + 5) for _ in range(n)], [pick(1, 1, 2, 3) for _ in range(n)]],
            [1, [between(7, 20), between(3, 9)], [3, 3], [between(25, 35), between(35, 50)], [2, 2]],
            [1, [between(33, 50), between(60, 70)], [3, 3], [13, 15], [1, 1]],
            [5, [1, 1], [5, 7], [between(20, 30), between(35, 50)], [1, pick(1, 2)]],
            [1, [between(20, 40), between(20, 40)], [1, 1], [between(20, 30), 23], [1, 1]],
            [1, [between(2, 9), 3], [2, 3], [7, between(60, 80)], [1, 3]])
        transposed = tuned(transposed, False)
        weight = tensor([groups * sides[0], sides[1]] + kernel)
        channels = [weight.shape[0], weight.shape[1] * groups]
        input = tensor([tuned(pick(0, 1, 1, 1, 2), 2), channels[0 if transposed else 1]] + space, weight.dtype)
        padding = [pick(0, 1, 2) for _ in kernel]
        dilation = [pick(1, 1, 2) for _ in kernel]
        output_padding = [pick(0, s - 1) for s in stride]
        sizes = [max((m - 1) * s + d * (k - 1) + 1 + e - 2 * p, 0) if transposed else window_count(m, k, s, p, d, False)
                 for m, k, s, p, d, e in zip(space, kernel, stride, padding, dilation, output_padding)]
        grad_output = tensor([input.shape[0], channels[1 if transposed else 0]] + sizes, weight.dtype)
        bias_sizes = pick(None, grad_output.shape[1:2])
        output_mask = [tuned(pick(True, True, False), True) for _ in range(3)]
    """,
}
