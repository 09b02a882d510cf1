"""Times special functions, scatters, backward ops, ranks, random draws and FFTs beside PyTorch.

Prints PyTorch's time over ours at a small and a large size, and exits 1 if any is under 0.8, or 0.5
for an FFT. Arguments are globs of ops. OPFORGE_THREADS sets the threads of both sides.
"""

import fnmatch
import sys
import timeit
from functools import partial

import torch

import opforge
from opforge.checker.adapters.torch_calls import exact_overload
from opforge.core.system.settings import thread_count

WANTED, WANTED_OF_FFT = 0.8, 0.5
ALL = [True] * 3


def between(low, high, *shape):
    return torch.rand(shape) * (high - low) + low


def calls(n):
    """Of about n * n elements. A name may end in a remark."""
    x, y, positive = torch.randn(n, n), torch.randn(n, n), between(0.1, 10, n, n)
    rows, side = torch.randint(n // 4, (n,)), n // 4
    images, stats = torch.randn(2, 8, side, side), (torch.randn(n, 1), between(0.5, 2, n, 1))
    for name in ("erfc", "special_erfcx", "special_i0e", "special_i1e", "i0"):
        yield name, x
    for name in ("fmax", "fmin", "copysign.Tensor", "hypot", "nextafter"):
        yield name, x, y
    yield from [("erfinv", between(-1, 1, n, n)), ("special_ndtri", between(0, 1, n, n))]
    yield from [("lgamma", positive), ("digamma", positive)]
    yield from [(f"polygamma {order}", order, positive) for order in (1, 3)]
    for name in ("special_zeta", "igamma", "igammac"):
        yield name, between(1.5, 10, side, n), positive[:side]
    for how in ("prod", "amax", "mean"):
        yield f"scatter_reduce.two {how}", x, 1, torch.randint(n, (n, n)), y, how
        yield f"scatter_reduce.two {how} of rows", x, 0, rows[:, None].expand(n, n), y, how
        yield f"index_reduce {how}", x, 0, rows, y, how
    for how in ("sum", "max"):
        yield f"segment_reduce {how}", x, how, {"lengths": torch.full([n // 8], 8)}
        yield f"segment_reduce {how} of a vector", x.flatten(), how, {"lengths": torch.full([n], n)}
    yield "diagonal_scatter", x, y[0]
    yield "as_strided_scatter", x, y[: n // 2], [n // 2, n], [2 * n, 1]
    yield "embedding_dense_backward", x, rows, n, -1, False
    yield "native_layer_norm_backward", x, y, [n], *stats, x[0], x[1], ALL
    groups = torch.randn(2, 4), between(0.5, 2, 2, 4), torch.randn(8), 2, 8, side * side, 4
    yield "native_group_norm_backward", images, -images, *groups, ALL
    halved = torch.randn(2, 8, side // 2, side // 2)
    yield "avg_pool2d_backward 2x2", halved, images, [2, 2], [2, 2], [0, 0], False, True, None
    yield "avg_pool2d_backward 3x3", halved, images, [3, 3], [2, 2], [1, 1], False, True, None
    for size in (1, 7):
        yield f"_adaptive_avg_pool2d_backward {size}", torch.randn(2, 8, size, size), images
    yield "col2im 3x3", torch.randn(2, 9, side * side), [side] * 2, [3, 3], [1, 1], [1, 1], [1, 1]
    yield (
        "col2im 4x4",
        torch.randn(16, 16, side * side // 16),
        [side] * 2,
        [4, 4],
        [1, 1],
        [0, 0],
        [4, 4],
    )


def ranks_draws_and_ffts(n):
    x, weights = torch.randn(n, n), torch.rand(n, n)
    z = torch.randn(n, n, dtype=torch.complex64)
    for remark, t in (("", x), (" of a vector", x.flatten())):
        yield f"kthvalue{remark}", t, t.shape[-1] // 3
        yield f"mode{remark}", (4 * t).round()
        yield f"cumprod{remark}", 1 + t / n, -1
        for name in ("sort", "median.dim", "nanmedian.dim", "cummax", "cummin", "logcumsumexp"):
            yield name + remark, t, -1
    yield from [("searchsorted.Tensor", x[0].sort()[0], x), ("histc", x)]
    yield "bincount", torch.randint(n, (n * n,))
    yield from [("randint.low", 0, 50_000, [n, n]), ("randperm", n * n)]
    yield from [("bernoulli.p", x, 0.3), ("exponential", x), ("multinomial", weights, 1)]
    yield "multinomial with replacement", weights, 8, True
    yield "view_as_complex_copy", torch.randn(n, n, 2)
    yield from [("_fft_c2c", z, [1], 0, True), ("_fft_c2c of two dims", z, [0, 1], 0, True)]
    yield "_fft_c2c of a vector", z.flatten(), [0], 0, True
    yield "_fft_c2c of a prime length", z[:, : n - 3].contiguous(), [1], 0, True
    yield "_fft_r2c", x, [1], 0, True
    yield "_fft_c2r", z[:, : n // 2 + 1].contiguous(), [1], 2, n


def seconds(call):
    call()
    number = max(int(0.002 / timeit.timeit(call, number=1)), 1)
    return min(timeit.repeat(call, number=number, repeat=5)) / number


def ratio(label, *args):
    name, options = label.split()[0], args[-1] if isinstance(args[-1], dict) else {}
    args = args[:-1] if options else args
    ours = partial(opforge.call, name, *args, **options)
    theirs = partial(exact_overload(torch, f"aten::{name}"), *args, **options)
    return seconds(theirs) / seconds(ours)


def main(globs):
    torch.set_num_threads(thread_count())
    torch.manual_seed(0)
    print(f"{'op':38}{'32 x 32':>9}{'512 x 512':>11}")
    is_slow = False
    sizes = ([*calls(n), *ranks_draws_and_ffts(n)] for n in (32, 512))
    for small, large in zip(*sizes, strict=True):
        if any(fnmatch.fnmatch(small[0], glob) for glob in globs):
            ratios = ratio(*small), ratio(*large)
            is_slow |= min(ratios) < (WANTED_OF_FFT if "fft" in small[0] else WANTED)
            print(f"{small[0]:38}{ratios[0]:9.2f}{ratios[1]:11.2f}", flush=True)
    return is_slow


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
