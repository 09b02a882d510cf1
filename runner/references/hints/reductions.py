"""Hints for reductions, normalisation and distances."""

HINTS = {
    "topk": """
        n = (self.shape or [1])[dim]
        k = min(pick(0, 1, 2, 5, n // 2, n), n)
    """,
    "linalg_vector_norm": """
        ord = pick(2, 2, 2.0, 1, 0, inf, -inf, 3, 0.5, 1.5, -1, -2.5)
        dtype = pick(None, None, None, f32, f64)
    """,
    "cumsum": """
        self = tuned(self, tensor([1100, 3], f64), tensor([3, 1100], f64))  # which is summed in blocks
        dim = tuned(dim, 0, 1)
        dtype = tuned(dtype, None)
    """,
    "_softmax _log_softmax": "half_to_float = False",
    "native_layer_norm": """
        input = tensor(shape()[:3] + [size()])
        normalized_shape = input.shape[pick(*range(input.rank)):]
        P = pick(input.dtype, input.dtype, f64 if input.dtype == f64 else f32)
        weight = pick(None, tensor(normalized_shape, P))
        bias = pick(None, tensor(normalized_shape, P))
        eps = pick(1e-5, 0.001, 0.5)
    """,
    "native_group_norm": """
        group = pick(1, 2, 3)
        N = pick(0, 1, 1, 2, 3)
        C = group * pick(1, 2, 5)
        input = tensor([N, C] + [size() + 1 for _ in range(pick(0, 1, 2))])
        HxW = prod(input.shape[2:])
        weight = pick(None, tensor([C], input.dtype))
        bias = pick(None, tensor([C], input.dtype))
        eps = pick(1e-5, 0.5)
    """,
    "native_layer_norm_backward": """
        input = tensor(shape()[:3] + [size()])
        grad_out = tensor(input.shape, input.dtype)
        lead = pick(*range(input.rank))
        normalized_shape = input.shape[lead:]
        P = pick(input.dtype, input.dtype, f64 if input.dtype == f64 else f32)
        mean = tensor(input.shape[:lead] + [1] * len(normalized_shape), P)
        rstd = uniform(mean.shape, 0.1, 4, P)
        output_mask = pick([True, True, True], [True, False, False], [pick(False, True) for _ in range(3)])
        weight = tensor(normalized_shape, P) if output_mask[1] or pick(False, True) else None
        bias = tensor(normalized_shape, P) if output_mask[2] or pick(False, True) else None
    """,
    "native_group_norm_backward": """
        group = pick(1, 2, 3)
        N = pick(0, 1, 1, 2, 3)
        C = group * pick(1, 2, 5)
        input = tensor([N, C] + [size() + 1 for _ in range(pick(0, 1, 2))])
        grad_out = tensor(input.shape, input.dtype)
        HxW = prod(input.shape[2:])
        P = pick(input.dtype, input.dtype, f64 if input.dtype == f64 else f32)
        mean = tensor([N, group], P)
        rstd = uniform(mean.shape, 0.1, 4, P)
        output_mask = pick([True, True, True], [True, False, False], [pick(False, True) for _ in range(3)])
        weight = tensor([C], P) if output_mask[1] or pick(False, True) else None
    """,
    "_native_batch_norm_legit.no_stats": """
        training = True
        input = tuned(tensor([size(), size()] + shape()[:3]), repeated(tensor([1, 5, 1]), [3, 5, 7]))
        eps = tuned(pick(1e-5, 1e-5, 0.5, 0.0), 0.0)  # a flat channel then divides 0 by 0
    """,
    "_native_batch_norm_legit": """
        running_var = uniform([C], 0.1, 4, running_mean.dtype)
        momentum = pick(0.0, 0.1, 1.0)
        eps = pick(1e-5, 0.5)
    """,
    "_native_batch_norm_legit_no_training": """
        input = tensor([size(), size()] + shape()[:3])
        P = pick(input.dtype, input.dtype, f64 if input.dtype == f64 else f32)
        weight = pick(None, tensor(input.shape[1:2], P))
        bias = pick(None, tensor(input.shape[1:2], P))
        running_mean = tensor(input.shape[1:2], P)
        running_var = uniform(input.shape[1:2], 0.1, 4, P)
        eps = pick(1e-5, 0.001, 0.5)
    """,
    "_cdist_forward opforge::_cdist_by_rows": """
        s = shape()[:2]
        x1 = tensor(tuned(shrunk(s) + [pick(0, 1, 2, 5), size()], [18, 130], [2, 3, 1100]))
        x2 = tensor(tuned(shrunk(s) + [size(), x1.shape[-1]], [270, x1.shape[-1]], [37, x1.shape[-1]]), x1.dtype)
        p = pick(0.0, 0.5, 1.0, 2.0, 2.0, 3.0, inf)
        compute_mode = pick(None, 0, 1, 2)
    """,
    "_pdist_forward": """
        deep = [between(18, 22), between(520, 560)]
        self = tensor(tuned([pick(0, 1, 2, 3, 5, 9, 34), size()], deep, deep, deep, deep, deep, [260, 3]))
        p = tuned(pick(0.0, 0.5, 1.0, 2.0, 2.0, 3.0, inf), 0.0, 1.0, 2.0, 3.0, inf, 2.0)
    """,
}
