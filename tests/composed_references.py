"""What the ops of composed_ops.yaml must compute."""

import numpy as np


def twice(x):
    return 2 * x


def gated(x, bias, squash, by):
    shifted = x if bias is None else x + bias
    return 2 * x * (1 / (1 + np.exp(-shifted)) if squash else shifted * by)


def nested(x):
    return gated(x, None, True, 3) - x.sum(axis=-1, keepdims=True) / x.shape[-1]


def masked_halves(x):
    return np.where(np.tri(*x.T.shape, dtype=bool), x.T[::-1], -x.T[:, :1])


def extreme(x, largest):
    return (x.max(axis=1), x.argmax(axis=1)) if largest else (x.min(axis=1), x.argmin(axis=1))


def scaled_parts(xs, by):
    return [x * by for x in xs]


def swap_(a, b):
    a[...], b[...] = b.copy(), a.copy()


def bag(table, ids):
    return table[ids].sum(axis=1)


def shift(x):
    return x + 1


def descend_(params, grads, steps, rate):
    for param, grad in zip(params, grads, strict=True):
        param[...] = param.astype(np.float64) - rate * grad
    if steps is not None:
        steps += 1


def head(x, count):
    return -x[: count[0]]
