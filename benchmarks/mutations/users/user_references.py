"""What each op of ops.yaml must compute, written as a user would: with no check of arguments."""

import numpy as np


def masked_softmax(scores, mask, scale):
    z = scores * scale + mask
    e = np.exp(z - z.max(-1, keepdims=True, initial=-np.inf))
    return e / e.sum(-1, keepdims=True)


def logsumexp(x, dim, keepdim):
    peak = x.max(dim, keepdims=True)
    shift = np.where(np.isinf(peak), 0, peak)
    out = np.log(np.exp(x - shift).sum(dim, keepdims=True)) + shift
    return out if keepdim else out.squeeze(dim)


def add_layer_norm(x, residual, gain, bias, eps):
    h = x + residual
    centred = h - h.sum(-1, keepdims=True) / h.shape[-1]
    variance = (centred**2).sum(-1, keepdims=True) / h.shape[-1]
    return centred / np.sqrt(variance + eps) * gain + bias


def masked_mean(x, keep):
    total = np.where(keep[..., None], x, 0).sum(1)
    return total / np.maximum(keep.sum(1, keepdims=True), 1).astype(x.dtype)


def cosine_similarity(a, b, eps):
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return (a * b).sum(-1) / np.maximum(lengths, eps)


def geglu(x):
    gate, up = np.split(x, 2, axis=-1)
    return 0.5 * gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up


def soft_cap(x, cap):
    return cap * np.tanh(x / cap)


def mish(x):
    return x * np.tanh(np.logaddexp(0, x))


def huber(x, target, delta):
    gap = np.abs(x - target)
    return np.where(gap < delta, gap**2 / 2, delta * (gap - delta / 2))


def dequantize(q, scale, zero_point):
    return (q.astype(scale.dtype) - zero_point) * scale[:, None]


def linear_silu(x, weight, bias):
    h = x @ weight.T + bias
    return h / (1 + np.exp(-h))


def moving_average(x, width, stride):
    return np.lib.stride_tricks.sliding_window_view(x, width, -1)[..., ::stride, :].mean(-1)
