"""PyTorch's functions, each beside the decomposition that PyTorch itself has for it."""

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

_POINTWISE = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu
    selu silu softplus softshrink softsign tanhshrink glu normalize
"""
_UNARY = """
    sigmoid logit sinc frac sgn nan_to_num deg2rad reciprocal rsqrt exp2 log1p
    trace triu std var nansum mean sum norm std_mean var_mean diag_embed
"""
_SPECIAL = "entr ndtr i0e i1e"
_BINARY = """
    logaddexp logaddexp2 xlogy hypot copysign heaviside fmax fmin rsub floor_divide remainder dist
    kron
"""
_LOSSES = """
    mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss cosine_similarity pairwise_distance
"""

# The function, and its example: a shape for each float tensor, or (shape, end) for indices.
X, IMAGE = [6, 40], [2, 4, 10, 12]
FUNCTIONS = {
    **{name: (getattr(F, name), X) for name in _POINTWISE.split()},
    **{name: (getattr(torch, name), X) for name in _UNARY.split()},
    **{name: (getattr(torch.special, name), X) for name in _SPECIAL.split()},
    **{name: (getattr(torch, name), X, X) for name in _BINARY.split()},
    **{name: (getattr(F, name), X, X) for name in _LOSSES.split()},
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), X),
    "softmax": (lambda x: x.softmax(-1), X),
    "log_softmax": (lambda x: x.log_softmax(-1), X),
    "logsumexp": (lambda x: x.logsumexp(-1), X),
    "cumsum": (lambda x: x.cumsum(0), X),
    "renorm": (lambda x: x.renorm(2, 0, 1.5), X),
    "roll": (lambda x: x.roll(3, 1), X),
    "lerp": (torch.lerp, X, X, X),
    "addcmul": (torch.addcmul, X, X, X),
    "addcdiv": (torch.addcdiv, X, X, X),
    "addmm": (torch.addmm, [9], X, [40, 9]),
    "addmv": (torch.addmv, [6], X, [40]),
    "addr": (torch.addr, X, [6], [40]),
    "baddbmm": (torch.baddbmm, [3, 6, 9], [3, 6, 20], [3, 20, 9]),
    "mv": (torch.mv, X, [40]),
    "dot": (torch.dot, [40], [40]),
    "cross": (torch.linalg.cross, [6, 3], [6, 3]),
    "prelu": (F.prelu, IMAGE, [4]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), X, [40], [40]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, [4], [4]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, [4], [4]),
    "instance_norm": (F.instance_norm, IMAGE),
    "bce_with_logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()), X, X),
    "bce": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()), X, X),
    "cross_entropy": (F.cross_entropy, X, ([6], 40)),
    "nll_loss": (F.nll_loss, X, ([6], 40)),
    "embedding": (lambda table, index: F.embedding(index, table), [40, 8], ([6], 40)),
    "index_add": (lambda x, i, y: x.index_add(0, i, y), [40, 8], ([6], 40), [6, 8]),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "bicubic": (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), IMAGE),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 3), IMAGE),
    "reflection_pad": (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), IMAGE),
    "unfold": (lambda x: F.unfold(x, 3), IMAGE),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "attention": (F.scaled_dot_product_attention, *[[2, 3, 10, 16]] * 3),
}


class Decomposing(TorchDispatchMode):
    """Replaces each op by its entry in PyTorch's table, down to the ops that have none."""

    def __init__(self):
        super().__init__()
        self.active, self.count = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_left = func.is_view or func._schema.is_mutable or "empty" in str(func)
        if func in decomposition_table and func not in self.active and not is_left:
            self.active.add(func)
            try:
                with self:
                    result = decomposition_table[func](*args, **kwargs or {})
            finally:
                self.active.remove(func)
            if result is not NotImplemented:
                self.count += 1
                return result
        return func(*args, **kwargs or {})


def decomposed(function):
    def kernel(*args):
        with Decomposing():
            return function(*args)

    return kernel


def example(name, dtype):
    return tuple(
        torch.randint(spec[1], spec[0])
        if isinstance(spec, tuple)
        else torch.randn(spec, dtype=dtype)
        for spec in FUNCTIONS[name][1:]
    )
