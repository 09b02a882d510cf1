import math

import numpy as np


def functions(x, y):
    u = np.tanh(x) * 0.9
    a = np.arcsin(u) + 2 * np.arccos(u * u) + np.arctan(x) + np.arctanh(u) + np.arcsinh(y)
    a += np.arccosh(2 + y * y) + np.arctan2(x, y)
    b = np.sin(x) * np.cos(y) + np.tan(u) + np.sinh(x) + np.cosh(y) + np.expm1(y)
    b += np.array([math.erf(each) for each in x]) + np.fmod(x, y) + x % y
    c = np.log(1 + x * x) + np.log1p(y * y) + np.log2(3 + x) + np.log10(3 + y)
    c += np.sqrt(3 - x) + 1 / np.sqrt(3 - y) + np.logaddexp(0, x) / (1 + np.exp(-y))
    return a + b + c + (3 + x) ** y + np.minimum(x, y) + np.floor(y) + x**5


def affine_relu(x, w, bias, leaky):
    y = x * w.T + (0 if bias is None else bias * bias)
    return np.maximum(y, 0.1 * y * leaky)


def statistics(x):
    spread = np.ptp(x, -1) + (np.tanh(x) + 1).prod(-1) + x.sum(-1)
    return spread, x.argmax(-1), (x - x[:, :1]) * spread[:, None]


def linear_tanh(x, weight, bias):
    return np.tanh(x @ weight.T + bias)


def overwrites(x, rest, at, gain, bias):
    t = np.sin(rest)
    size = (t * t).sum()
    for place, value in zip(at, x, strict=True):
        t[place] = value * value
    out = t * size * gain + (0 if bias is None else bias)
    out[1::3] = 7
    return out


def rnn(x, weight, first, backwards):
    out, h = np.zeros(x.shape), first
    for t in range(1, len(x))[:: -1 if backwards else 1]:
        out[t] = h = np.tanh(x[t] * np.exp(first) + weight @ h / (len(h) + 1))
    return out, h * h


def gated(x, bias, smooth):
    x = x if bias is None else x + bias
    gate = x[:, :2] ** 3 if smooth else np.maximum(x[:, :2], 0)
    return np.concatenate([gate * x[:, 2:], x[:, 1::2]], 1)


def cubed(x):
    return x**3


def round_through(x):
    return np.round(x)
