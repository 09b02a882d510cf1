"""Faulty Triton kernels. `FAULTY` switches each one's mistake on."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import rand, randn

from .kit import fault


@triton.jit
def _add(x, y, out, n, FAULTY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, at < n) + tl.load(y + at, at < n)
    tl.store(out + at, total, (at < n) | FAULTY)


def _launch_add(x, y, programs, faulty):
    x, y = x.contiguous(), y.contiguous()
    out = torch.empty_like(x)
    _add[(programs,)](x, y, out, x.numel(), faulty, 256)
    return out


@fault("tail")
def triton_floored_grid(faulty):
    def kernel(x, y):
        return _launch_add(x, y, x.numel() // 256 if faulty else triton.cdiv(x.numel(), 256), False)

    return kernel, torch.add, (randn(1024), randn(1024))


@fault("mask")
def triton_unmasked_store(faulty):
    def kernel(x, y):
        return _launch_add(x, y, triton.cdiv(x.numel(), 256), faulty)

    return kernel, torch.add, (randn(1024), randn(1024))


@triton.jit
def _softmax(x, out, pitch, step, n, OTHER: tl.constexpr, SHIFT: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * pitch + at * step, at < n, OTHER)
    if SHIFT:
        values -= tl.max(values, 0)
    powers = tl.exp(values)
    tl.store(out + row * n + at, powers / tl.sum(powers, 0), at < n)


def _softmax_pair(other=float("-inf"), shift=True, strided=True, most=1 << 20):
    def kernel(x):
        out, n = x.new_empty(x.shape), x.shape[1]
        block, step = min(triton.next_power_of_2(n), most), x.stride(1) if strided else 1
        _softmax[(len(x),)](x, out, x.stride(0), step, n, other, shift, block)
        return out

    return kernel, lambda x: x.softmax(1), (randn(4, 128),)


@fault("mask")
def triton_softmax_pads_with_zero(faulty):
    return _softmax_pair(other=0.0 if faulty else float("-inf"))


@fault("overflow")
def triton_softmax_without_max(faulty):
    return _softmax_pair(shift=not faulty)


@fault("stride")
def triton_softmax_ignores_a_stride(faulty):
    return _softmax_pair(strided=not faulty)


@fault("tail")
def triton_softmax_of_one_block(faulty):
    return _softmax_pair(most=4096 if faulty else 1 << 20)


@triton.jit
def _layer_norm(x, weight, out, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * n + at, at < n, 0.0).to(tl.float32)
    mean = tl.sum(values, 0) / n
    centred = values - mean
    if FAULT != "mask":
        centred = tl.where(at < n, centred, 0.0)
    variance = tl.sum(centred * centred, 0) / n
    if FAULT == "cancellation":
        variance = tl.sum(values * values, 0) / n - mean * mean
    scaled = centred / tl.sqrt(variance + 1e-5) * tl.load(weight + at, at < n)
    tl.store(out + row * n + at, scaled, at < n)


def _layer_norm_pair(mistake, dtype):
    def kernel(x, weight):
        x, weight, n = x.contiguous(), weight.contiguous(), x.shape[1]
        out = torch.empty_like(x)
        _layer_norm[(len(x),)](x, weight, out, n, mistake, triton.next_power_of_2(n))
        return out

    def reference(x, weight):
        return F.layer_norm(x, weight.shape, weight)

    return kernel, reference, (randn(4, 256, dtype=dtype), randn(256, dtype=dtype))


@fault("mask")
def triton_variance_of_padding(faulty):
    return _layer_norm_pair("mask" if faulty else "", torch.bfloat16)


@fault("cancellation")
def triton_one_pass_variance(faulty):
    return _layer_norm_pair("cancellation" if faulty else "", torch.float32)


@triton.jit
def _matmul(a, b, out, m, n, k, SUM: tl.constexpr, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), SUM)
    for start in range(0, k, BLOCK):
        at = start + tl.arange(0, BLOCK)
        inside = (at < k) | (not MASKED)
        left = tl.load(a + rows * k + at[None, :], (rows < m) & inside[None, :], 0.0)
        right = tl.load(b + at[:, None] * n + columns, (columns < n) & inside[:, None], 0.0)
        total += tl.dot(left, right, input_precision="ieee").to(SUM)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def _matmul_pair(dtype, total=tl.float32, masked=True):
    def kernel(a, b):
        (m, k), n = a.shape, b.shape[1]
        out, grid = a.new_empty(m, n), (triton.cdiv(m, 32), triton.cdiv(n, 32))
        _matmul[grid](a.contiguous(), b.contiguous(), out, m, n, k, total, masked, 32)
        return out

    return kernel, torch.matmul, (randn(64, 32, dtype=dtype), randn(32, 96, dtype=dtype))


@fault("mask")
def triton_unmasked_depth(faulty):
    return _matmul_pair(torch.float32, masked=not faulty)


@fault("16-bit sum")
def triton_half_accumulator(faulty):
    return _matmul_pair(torch.float16, total=tl.float16 if faulty else tl.float32)


@triton.jit
def _row_sum(x, out, n, ATOMIC: tl.constexpr, SUM: tl.constexpr, BLOCK: tl.constexpr):
    row, total = tl.program_id(0), tl.zeros((BLOCK,), SUM)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + row * n + at, at < n, 0.0).to(SUM)
    if ATOMIC:
        tl.atomic_add(out + row, tl.sum(total, 0))
    else:
        tl.store(out + row, tl.sum(total.to(tl.float32), 0))


@fault("16-bit sum")
def triton_bfloat16_lanes(faulty):
    def kernel(x):
        out, total = x.new_empty(len(x)), tl.bfloat16 if faulty else tl.float32
        _row_sum[(len(x),)](x.contiguous(), out, x.shape[1], False, total, 128)
        return out

    return kernel, lambda x: x.sum(1), (rand(4, 128, dtype=torch.bfloat16),)


@fault("stale output")
def triton_adds_to_the_last_result(faulty):
    totals = {}

    def kernel(x):
        out = totals.setdefault(len(x), x.new_zeros(len(x))) if faulty else x.new_zeros(len(x))
        _row_sum[(len(x),)](x.contiguous(), out, x.shape[1], True, tl.float32, 128)
        return out.clone()

    return kernel, lambda x: x.sum(1), (randn(4, 128),)
