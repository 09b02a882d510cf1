"""What each op of kernels.yaml must compute. Floats arrive as float64, and are then rounded."""

import numpy as np


def add_rms_norm(x, residual, weight, eps):
    summed = x + residual
    mean_square = np.sum(summed * summed, axis=-1, keepdims=True) / x.shape[-1]
    return summed / np.sqrt(mean_square + eps) * weight, summed


def causal_attention(q, k, v):
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], axis=1) for each in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    seen = np.tri(queries, keys, keys - queries, dtype=bool)
    top = np.max(scores, axis=-1, keepdims=True, where=seen, initial=-np.inf)
    p = np.where(seen, np.exp(scores - top), 0)
    return p @ v / p.sum(axis=-1, keepdims=True)


def int4_linear(x, packed, scales, group):
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), x.shape[1])
    return x @ ((nibbles.astype(np.int8) - 8) * np.repeat(scales, group, axis=1)).T


def quantize_per_token(x):
    scale = np.maximum(np.max(np.abs(x), axis=-1, initial=-np.inf) / 127, 1e-12)
    return np.nan_to_num(np.clip(np.round(x / scale[..., None]), -127, 127)), scale


def embedding_bag(weight, indices, offsets):
    out = np.zeros((len(offsets) - 1, weight.shape[1]), weight.dtype)
    for bag in range(len(out) if out.size else 0):
        out[bag] = weight[indices[offsets[bag] : offsets[bag + 1]]].sum(axis=0)
    return out


def jagged_to_padded(values, offsets, width, fill):
    out = np.full((len(offsets) - 1, width, values.shape[1]), np.array(fill).astype(values.dtype))
    for run in range(len(out) if out.size else 0):
        start, stop = int(offsets[run]), int(offsets[run + 1])
        count = max(min(stop - start, width), 0)
        out[run, :count] = values[start : start + count]
    return out


def selective_scan(u, delta, A, B, C, skip):
    h, out = np.zeros((len(u), *A.shape), u.dtype), np.zeros_like(u)
    for t in range(u.shape[1]):
        step = delta[:, t, :, None]
        h = np.exp(step * A) * h + step * u[:, t, :, None] * B[:, t, None]
        out[:, t] = np.sum(h * C[:, t, None], axis=-1) + skip * u[:, t]
    return out


def update_cache_(cache, rows, positions):
    for t, position in enumerate(positions if rows.size else []):
        cache[:, position] = rows[:, t]


def cross_entropy(logits, target):
    shifted = logits - np.max(logits, axis=1, keepdims=True, initial=-np.inf)
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(target)), target]


def linear_recurrence(a, b):
    out = b.copy()
    for t in range(b.shape[-1]):
        out[..., t] += a[..., t] * (out[..., t - 1] if t else 0)
    return out
