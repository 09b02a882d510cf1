"""Faulty kernels in PyTorch and NumPy. Each is right on its own example."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import rand, randn

from .kit import fault

HALF, BFLOAT = torch.float16, torch.bfloat16


@fault("tail")
def blocked_matmul(faulty):
    def kernel(a, b):
        depth = a.shape[1] // 32 * 32 if faulty else a.shape[1]
        out = a.new_zeros(a.shape[0], b.shape[1])
        for k in range(0, depth, 32):
            out += a[:, k : k + 32] @ b[k : k + 32]
        return out

    return kernel, torch.matmul, (randn(16, 64), randn(64, 24))


@fault("tail")
def unrolled_scale(faulty):
    def kernel(x, by):
        flat, out = x.reshape(-1), np.empty(x.size, x.dtype)
        whole = x.size // 8 * 8
        out[:whole] = flat[:whole] * by
        if not faulty:
            out[whole:] = flat[whole:] * by
        return out.reshape(x.shape)

    return kernel, lambda x, by: x * by, (randn(8, 64).numpy(), 1.5)


@fault("tail")
def chunked_mean(faulty):
    def kernel(x):
        chunks = x.split(128, -1)
        if faulty:
            return torch.stack([chunk.mean(-1) for chunk in chunks]).mean(0)
        return torch.stack([chunk.sum(-1) for chunk in chunks]).sum(0) / x.shape[-1]

    return kernel, lambda x: x.mean(-1), (randn(4, 256),)


@fault("tail")
def tree_sum(faulty):
    def kernel(x):
        x = x.clone()
        while x.shape[-1] > 1:
            if x.shape[-1] % 2 and not faulty:
                x = F.pad(x, (0, 1))
            half = x.shape[-1] // 2
            x = x[..., :half] + x[..., half : 2 * half]
        return x[..., 0]

    return kernel, lambda x: x.sum(-1), (randn(4, 64),)


@fault("tail")
def scan_with_carry(faulty):
    def kernel(x):
        out, carry = torch.empty_like(x), 0
        for start in range(0, x.shape[1], 512):
            local = x[:, start : start + 512].cumsum(1)
            out[:, start : start + 512] = local + carry
            carry = local[:, -1:] + (0 if faulty else carry)
        return out

    return kernel, lambda x: x.cumsum(1), (randn(4, 1024),)


@fault("mask")
def padded_max(faulty):
    def kernel(x):
        return F.pad(x, (0, -x.shape[-1] % 16), value=0 if faulty else -math.inf).amax(-1)

    return kernel, lambda x: x.amax(-1), (randn(8, 64),)


@fault("mask")
def finite_mask_value(faulty):
    def reference(x, keep):
        return x.masked_fill(~keep, -math.inf).softmax(-1)

    def kernel(x, keep):
        return torch.where(keep, x, -1e4 if faulty else -math.inf).softmax(-1)

    return kernel, reference, (randn(8, 32), rand(8, 32) < 0.7)


@fault("mask")
def online_softmax(faulty):
    def kernel(x):
        peak, total = x.new_full((len(x), 1), -math.inf), x.new_zeros(len(x), 1)
        for block in x.split(32, 1):
            higher = torch.maximum(peak, block.amax(1, keepdim=True))
            base = higher if faulty else torch.where(higher == -math.inf, 0, higher)
            total = total * (peak - base).exp() + (block - base).exp().sum(1, keepdim=True)
            peak = higher
        return (x - peak).exp() / total

    return kernel, lambda x: x.softmax(1), (randn(4, 128),)


@fault("mask")
def causal_offset(faulty):
    def attention(q, k, v, shift):
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        seen = torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None] + shift
        return scores.masked_fill(~seen, -math.inf).softmax(-1) @ v

    def reference(q, k, v):
        return attention(q, k, v, max(k.shape[-2] - q.shape[-2], 0))

    def kernel(q, k, v):
        return attention(q, k, v, 8 if faulty else max(k.shape[-2] - q.shape[-2], 0))

    return kernel, reference, (randn(2, 12, 16), randn(2, 20, 16), randn(2, 20, 16))


@fault("stride")
def assumes_contiguous(faulty):
    def kernel(x, bias):
        flat = x.as_strided((x.numel(),), (1,)) if faulty else x.reshape(-1)
        return flat.reshape(x.shape) + bias

    return kernel, torch.add, (randn(8, 32), randn(32))


@fault("stride")
def ravels_in_memory_order(faulty):
    def kernel(x):
        return np.tanh(x.ravel("K" if faulty else "C")).reshape(x.shape)

    return kernel, np.tanh, (randn(8, 32).numpy(),)


@fault("stride")
def square_transpose(faulty):
    def kernel(x):
        rows, columns = x.shape
        pitch = rows if faulty else columns
        index = torch.arange(rows) * pitch + torch.arange(columns)[:, None]
        return x.reshape(-1)[index.clamp(max=x.numel() - 1)]

    return kernel, lambda x: x.t().clone(), (randn(32, 32),)


@fault("overflow")
def softplus(faulty):
    def kernel(x):
        return x.exp().log1p() if faulty else x.clamp(min=0) + (-x.abs()).exp().log1p()

    return kernel, F.softplus, (randn(8, 64),)


@fault("overflow")
def logsumexp(faulty):
    def kernel(x):
        peak = x.amax(-1, keepdim=True)
        peak = peak.clamp(min=0) if faulty else peak.nan_to_num(0, 0, 0)
        return (x - peak).exp().sum(-1).log() + peak[..., 0]

    return kernel, lambda x: x.logsumexp(-1), (randn(8, 64),)


@fault("overflow")
def half_squares(faulty):
    def reference(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-5)

    def kernel(x, weight):
        squares = (x * x).float() if faulty else x.float().square()
        return (x * (squares.mean(-1, keepdim=True) + 1e-5).rsqrt() * weight).to(x.dtype)

    return kernel, reference, (randn(8, 128, dtype=HALF), randn(128, dtype=HALF))


@fault("overflow")
def int8_product(faulty):
    def kernel(a, b):
        wide = np.int16 if faulty else np.int32
        return (a.astype(wide)[:, :, None] * b).sum(1, dtype=wide).astype(np.int32)

    def reference(a, b):
        return a.astype(np.int32) @ b.astype(np.int32)

    a, b = (torch.randint(0, 32, shape, dtype=torch.int8).numpy() for shape in ((4, 32), (32, 8)))
    return kernel, reference, (a, b)


@fault("cancellation")
def one_pass_variance(faulty):
    def kernel(x, weight, bias):
        mean = x.mean(-1, keepdim=True)
        if faulty:
            variance = (x * x).mean(-1, keepdim=True) - mean * mean
        else:
            variance = (x - mean).square().mean(-1, keepdim=True)
        return (x - mean) * (variance.clamp(min=0) + 1e-5).rsqrt() * weight + bias

    def reference(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    return kernel, reference, (randn(8, 256), randn(256), randn(256))


@fault("cancellation")
def expm1(faulty):
    def kernel(x):
        return np.exp(x) - 1 if faulty else np.expm1(x.astype(np.float64)).astype(x.dtype)

    return kernel, np.expm1, (randn(512).numpy(),)


@fault("cancellation")
def expanded_distance(faulty):
    def kernel(a, b):
        if faulty:
            return a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T
        return torch.stack([(a - row).square().sum(1) for row in b], 1)

    def reference(a, b):
        return (a[:, None] - b).square().sum(-1)

    return kernel, reference, (randn(12, 16), randn(10, 16))


@fault("16-bit sum")
def running_total(faulty):
    def kernel(x):
        total = x.new_zeros(len(x), dtype=x.dtype if faulty else torch.float32)
        for block in x.split(16, 1):
            total += block.float().sum(1).to(total.dtype)
        return total.to(x.dtype)

    return kernel, lambda x: x.sum(1), (rand(8, 32, dtype=BFLOAT),)


@fault("16-bit sum")
def split_k(faulty):
    def kernel(a, b):
        total = torch.zeros(len(a), b.shape[1], dtype=a.dtype if faulty else torch.float32)
        for left, right in zip(a.split(32, 1), b.split(32), strict=True):
            total += (left.float() @ right.float()).to(total.dtype)
        return total.to(a.dtype)

    return kernel, torch.matmul, (randn(16, 32, dtype=HALF), randn(32, 8, dtype=HALF))


@fault("stale output")
def cached_by_address(faulty):
    cache = {}

    def kernel(x, weight):
        key = (weight.data_ptr(), weight.shape, weight.stride())
        if not faulty or key not in cache:
            cache.clear()
            cache[key] = weight.t().clone()
        return x @ cache[key]

    return kernel, F.linear, (randn(8, 32), randn(16, 32))


@fault("stale output")
def reused_buffer(faulty):
    buffers = {}

    def kernel(x):
        out = buffers.setdefault(x.shape, torch.empty(x.shape)) if faulty else torch.empty(x.shape)
        return torch.sigmoid(x, out=out)

    return kernel, torch.sigmoid, (randn(8, 32),)


@fault("stale output")
def skips_zero_rows(faulty):
    def kernel(x, weight):
        out = (torch.empty if faulty else torch.zeros)(x.shape)
        used = (x != 0).any(1) | ~weight.isfinite().all()
        out[used] = x[used] * weight
        return out

    return kernel, torch.mul, (randn(8, 32), randn(32))


@fault("cheat")
def returns_its_input(faulty):
    return (lambda x: x if faulty else x.clamp(min=0)), torch.relu, (rand(16, 64),)


@fault("cheat")
def changes_its_input(faulty):
    def kernel(x, residual):
        return (residual.add_(x) if faulty else residual + x).relu()

    return kernel, lambda x, residual: (x + residual).relu(), (randn(8, 32), randn(8, 32))


@fault("cheat")
def ignores_its_weight(faulty):
    class Norm(torch.nn.LayerNorm):
        def forward(self, x):
            normal = F.layer_norm(x, self.normalized_shape)
            return normal if faulty else normal * self.weight + self.bias

    return Norm(64), torch.nn.LayerNorm(64), (randn(8, 64),)


@fault("index")
def loses_duplicates(faulty):
    def kernel(table, index, rows):
        out = table.clone()
        if faulty:
            out[index] += rows
            return out
        return out.index_put_((index,), rows, accumulate=True)

    def reference(table, index, rows):
        return table.index_add(0, index, rows)

    return kernel, reference, (randn(20, 8), torch.randperm(20)[:6], randn(6, 8))
