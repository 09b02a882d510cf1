"""Faulty kernels that were written after the check was tuned on the others."""

import math

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import rand, randint, randn

from .kit import fault


@fault("mask")
def pooling_counts_its_padding(faulty):
    def kernel(x, lengths):
        kept = torch.arange(x.shape[1]) < lengths[:, None]
        total = (x * kept if faulty else torch.where(kept, x, 0)).sum(1)
        return total / lengths.clamp(min=1)

    def reference(x, lengths):
        return torch.stack([row[:n].sum() / max(n, 1) for row, n in zip(x, lengths, strict=True)])

    return kernel, reference, (randn(6, 24), torch.tensor([24, 3, 17, 9, 1, 20]))


@fault("tail")
def strided_pool_drops_a_window(faulty):
    def kernel(x):
        if x.shape[-1] % 2:
            x = x[..., :-1] if faulty else F.pad(x, (0, 1), value=-math.inf)
            x = F.pad(x, (0, 2)) if faulty else x
        return torch.maximum(x[..., ::2], x[..., 1::2])

    return kernel, lambda x: F.max_pool1d(x, 2, ceil_mode=True), (randn(2, 4, 32),)


@fault("stride")
def one_pitch_for_two_tensors(faulty):
    def kernel(a, b):
        if faulty and a.stride() != b.stride() and b.is_contiguous() and a.mT.is_contiguous():
            b = b.as_strided(a.shape, a.stride())
        return a - b

    return kernel, torch.sub, (randn(12, 20), randn(12, 20))


@fault("overflow")
def tanh_by_exponentials(faulty):
    def kernel(x):
        if faulty:
            return (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1)
        return 1 - 2 / (np.exp(2 * x) + 1)

    return kernel, np.tanh, (randn(300).numpy(),)


@fault("overflow")
def half_mean(faulty):
    def kernel(x):
        total = x.sum(-1, dtype=torch.float32)
        return ((total.half() if faulty else total) / x.shape[-1]).half()

    return kernel, lambda x: x.mean(-1), (randn(4, 96).half(),)


@fault("cancellation")
def log_of_softmax(faulty):
    def kernel(x, target):
        if faulty:
            logs = x.softmax(1).log()
        else:
            shifted = x - x.amax(1, keepdim=True)
            logs = shifted - shifted.exp().sum(1, keepdim=True).log()
        return -logs.gather(1, target[:, None]).mean()

    return kernel, F.cross_entropy, (randn(16, 50), randint(50, (16,)))


@fault("cancellation")
def covariance_from_moments(faulty):
    def kernel(x, y):
        if faulty:
            return (x * y).mean(0) - x.mean(0) * y.mean(0)
        return np.einsum("ij,ij->j", x - x.mean(0), y - y.mean(0)) / np.float32(len(x))

    def reference(x, y):
        return ((x - x.mean(0)) * (y - y.mean(0))).mean(0)

    return kernel, reference, (randn(100, 6).numpy(), randn(100, 6).numpy())


@fault("16-bit sum")
def bfloat16_denominator(faulty):
    def kernel(x):
        powers = (x.float() - x.amax(1, keepdim=True)).exp()
        total = x.new_zeros(len(x), 1, dtype=x.dtype if faulty else torch.float32)
        for block in powers.split(64, 1):
            total = (total + block.sum(1, keepdim=True)).to(total.dtype)
        return (powers / total).to(x.dtype)

    return kernel, lambda x: x.softmax(1), (randn(8, 128).bfloat16(),)


@fault("stale output")
def table_built_for_the_first_base(faulty):
    tables = {}

    def angles(length, width, base):
        return torch.arange(length)[:, None] * base ** (-torch.arange(width) / width)

    def kernel(x, base):
        key = (x.shape, None if faulty else base)
        return x * tables.setdefault(key, angles(*x.shape, base).cos())

    return kernel, lambda x, base: x * angles(*x.shape, base).cos(), (randn(16, 32), 10000.0)


@triton.jit
def _attend(q, k, v, out, n, scale, RESCALE: tl.constexpr, D: tl.constexpr, d):
    rows, width = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + rows * d + width, (rows < n) & (width < d), 0.0)
    peak, total = tl.full((64,), float("-inf"), tl.float32), tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, D), tl.float32)
    for start in range(0, n, 64):
        at = start + tl.arange(0, 64)
        place, inside = at[:, None] * d + width, (at[:, None] < n) & (width < d)
        scores = tl.dot(queries, tl.trans(tl.load(k + place, inside, 0.0))) * scale
        scores = tl.where(at[None, :] < n, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        powers, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total, peak = total * decay + tl.sum(powers, 1), higher
        if RESCALE:
            sums *= decay[:, None]
        sums += tl.dot(powers.to(queries.dtype), tl.load(v + place, inside, 0.0))
    tl.store(out + rows * d + width, sums / total[:, None], (rows < n) & (width < d))


@fault("tail")
def triton_attention_forgets_to_rescale(faulty):
    def kernel(q, k, v):
        (n, d), out = q.shape, q.new_empty(q.shape)
        tensors = (q.contiguous(), k.contiguous(), v.contiguous(), out)
        width = max(triton.next_power_of_2(d), 16)
        if width > 256:
            raise NotImplementedError("the head is too wide")
        _attend[(triton.cdiv(n, 64),)](*tensors, n, d**-0.5, not faulty, width, d)
        return out

    example = tuple(randn(48, 32).half() for _ in "qkv")
    return kernel, F.scaled_dot_product_attention, example


@triton.jit
def _bias(x, bias, out, total, columns, MASKED: tl.constexpr):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    column = at & (columns - 1) if MASKED else at % columns
    tl.store(out + at, tl.load(x + at, at < total) + tl.load(bias + column), at < total)


@fault("index")
def triton_modulo_by_a_bit_mask(faulty):
    def kernel(x, bias):
        out, grid = x.new_empty(x.shape), (triton.cdiv(x.numel(), 512),)
        _bias[grid](x.contiguous(), bias.contiguous(), out, x.numel(), x.shape[1], faulty)
        return out

    return kernel, torch.add, (randn(8, 64), randn(64))


@triton.jit
def _histogram(index, counts, n, ATOMIC: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    place = counts + tl.load(index + at, at < n, 0)
    if ATOMIC:
        tl.atomic_add(place, 1, at < n)
    else:
        tl.store(place, tl.load(place) + 1, at < n)


@fault("race")
def triton_counts_without_atomics(faulty):
    def kernel(index):
        counts = torch.zeros(256, dtype=torch.int64)
        _histogram[(triton.cdiv(len(index), 128),)](
            index.contiguous(), counts, len(index), not faulty
        )
        return counts

    return kernel, lambda index: index.bincount(minlength=256), (rand(256).argsort()[:40],)
