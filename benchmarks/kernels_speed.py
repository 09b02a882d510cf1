"""Times each op of examples/kernels.yaml beside the fastest way that we know to write it in eager
PyTorch, at a small and a large size. OPFORGE_THREADS sets the threads of both sides.

    python benchmarks/kernels_speed.py [OP ...]
"""

import math
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import opforge
from opforge.core.system.settings import thread_count

RNG = np.random.default_rng(0)
ROUNDS, SECONDS = 5, 0.02


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def ragged(count, mean):
    return np.concatenate([[0], np.cumsum(RNG.integers(0, 2 * mean + 1, count))])


# Each gives our arguments, and then makes PyTorch's ways from the same as tensors.


def add_rms_norm(rows, width):
    def ways(x, residual, weight):
        def by_hand():
            summed = x + residual
            scale = torch.linalg.vector_norm(summed, dim=-1, keepdim=True)
            return (summed * scale.square_().div_(width).add_(1e-6).rsqrt_()).mul_(weight), summed

        return [lambda: (F.rms_norm(s := x + residual, [width], weight, 1e-6), s), by_hand]

    return (floats(rows, width), floats(rows, width), floats(width)), ways


def causal_attention(heads, groups, length, width):
    def ways(q, k, v):
        return [partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)]

    keys = (1, groups, length, width)
    return (floats(1, heads, length, width), floats(*keys), floats(*keys)), ways


def int4_linear(m, k, n):
    def ways(x, packed, scales):
        nibbles = torch.stack([packed & 15, packed >> 4], -1).reshape(n, k)
        tiled = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles.int(), 1)
        with_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()

        def unpacking():
            values = torch.stack([packed & 15, packed >> 4], -1).reshape(n, -1, 32).float()
            return F.linear(x, values.sub_(8).mul_(scales[..., None]).reshape(n, k))

        return [partial(torch._weight_int4pack_mm_for_cpu, x, tiled, 32, with_zeros), unpacking]

    return (floats(m, k), RNG.integers(0, 256, (n, k // 2), np.uint8), floats(n, k // 32)), ways


def quantize_per_token(rows, width):
    def ways(x):
        def quantize():
            scale = x.abs().amax(-1).div_(127).clamp_(min=1e-12)
            return (x / scale[:, None]).round_().clamp_(-127, 127).to(torch.int8), scale

        return [quantize]

    return (floats(rows, width),), ways


def embedding_bag(rows, width, bags, mean):
    def ways(weight, indices, offsets):
        options = {"mode": "sum", "include_last_offset": True}
        return [partial(F.embedding_bag, indices, weight, offsets, **options)]

    offsets = ragged(bags, mean)
    return (floats(rows, width), RNG.integers(0, rows, offsets[-1]), offsets), ways


def jagged_to_padded(runs, mean, width):
    def ways(values, offsets, length):
        return [
            partial(torch.ops.aten._jagged_to_padded_dense_forward, values, [offsets], [length])
        ]

    offsets = ragged(runs, mean)
    return (floats(offsets[-1], width), offsets, 2 * mean), ways


def selective_scan(batch, length, channels):
    def ways(u, delta, A, B, C, skip):
        def by_steps():
            h, outputs, pushes = torch.zeros(batch, channels, 16), [], delta * u
            for t in range(length):
                h.mul_((delta[:, t, :, None] * A).exp_())
                h.addcmul_(pushes[:, t, :, None], B[:, t, None])
                outputs.append(torch.bmm(h, C[:, t, :, None]))
            return torch.stack(outputs, 1)[..., 0].addcmul_(u, skip)

        return [by_steps]

    u, states = (batch, length, channels), (batch, length, 16)
    decay = -np.abs(floats(channels, 16))
    return (
        floats(*u),
        np.abs(floats(*u)) / 10,
        decay,
        floats(*states),
        floats(*states),
        floats(channels),
    ), ways


def update_cache_(batch, length, width, new):
    def ways(cache, rows, positions):
        return [
            partial(cache.index_copy_, 1, positions, rows),
            partial(torch.ops.aten.index_put_, cache, [None, positions], rows),
        ]

    return (floats(batch, length, width), floats(batch, new, width), np.arange(new) + 7), ways


def cross_entropy(rows, classes):
    def ways(logits, target):
        def by_hand():
            return torch.logsumexp(logits, 1) - logits.gather(1, target[:, None])[:, 0]

        return [partial(F.cross_entropy, logits, target, reduction="none"), by_hand]

    return (floats(rows, classes), RNG.integers(0, classes, rows)), ways


def linear_recurrence(rows, length):
    def ways(a, b):
        def by_steps():
            decay, out = a.T.contiguous(), b.T.contiguous()
            for t in range(1, length):
                out[t].addcmul_(decay[t], out[t - 1])
            return out.T

        return [by_steps]

    return (floats(rows, length) / 2, floats(rows, length)), ways


SIZES = {
    add_rms_norm: [(16, 768), (1024, 4096)],
    causal_attention: [(9, 3, 64, 64), (16, 4, 512, 64)],
    int4_linear: [(1, 1536, 576), (1, 4096, 4096), (128, 2048, 2048)],
    quantize_per_token: [(16, 768), (1024, 4096)],
    embedding_bag: [(10_000, 64, 128, 10), (500_000, 128, 2048, 40)],
    jagged_to_padded: [(32, 10, 64), (512, 64, 128)],
    selective_scan: [(1, 32, 256), (2, 256, 1536)],
    update_cache_: [(8, 256, 64, 1), (32, 2048, 128, 512)],
    cross_entropy: [(64, 1000), (256, 32000)],
    linear_recurrence: [(64, 128), (1024, 2048)],
}
UNSCORED = (causal_attention, linear_recurrence)


def microseconds(call):
    """The median of a burst. Each side's threads spin for a while, so the bursts are kept apart."""
    time.sleep(0.003)
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def ratio_of(ops, case, size):
    arrays, ways = case(*size)
    ours = partial(ops.call, f"acme::{case.__name__}", *arrays)
    theirs = ways(*(torch.from_numpy(a) if isinstance(a, np.ndarray) else a for a in arrays))
    for way in theirs:
        got, want = (x[0] if isinstance(x, tuple) else x for x in (ours(), way()))
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5 * np.abs(got).max())
    rounds = [[microseconds(call) for call in (ours, *theirs)] for _ in range(ROUNDS)]
    our_time, *their_times = np.min(rounds, axis=0)
    ratio = min(their_times) / our_time
    print(f"{case.__name__:20}{size!s:26}{our_time:12.1f}{min(their_times):13.1f}{ratio:7.2f}")
    return ratio


def main(names):
    torch.set_num_threads(thread_count())
    ops = opforge.load(Path(__file__).parents[1] / "examples" / "kernels.yaml")
    print(f"{'op':20}{'size':26}{'opforge, us':>12}{'PyTorch, us':>13}{'ratio':>7}")
    scored = []
    for case in (case for case in SIZES if case.__name__ in names or not names):
        ratios = [ratio_of(ops, case, size) for size in SIZES[case]]
        scored += [] if case in UNSCORED else ratios
    mean, worst = statistics.geometric_mean(scored or [1]), min(scored, default=math.inf)
    print(
        f"without {' and '.join(c.__name__ for c in UNSCORED)}: mean {mean:.2f}, worst {worst:.2f}"
    )
    return bool(mean < 2 or worst < 0.9)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
