"""What each op of ops.yaml must compute. Floats arrive as float64, and are rounded afterwards."""

import numpy as np


def rms_norm(x, weight, eps):
    mean_square = np.sum(x * x, axis=-1, keepdims=True) / x.shape[-1]
    return x / np.sqrt(mean_square + eps) * weight


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def rotary(x, cos, sin):
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def capped_attention(q, k, v, cap):
    capped = np.tanh(q @ k.transpose(0, 2, 1) / cap) * cap
    weights = np.exp(capped - capped.max(axis=-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis=-1, keepdims=True) @ v
