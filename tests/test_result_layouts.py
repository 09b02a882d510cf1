"""Channels-last arguments, and results in other layouts than the planned one."""

import numpy as np
import pytest

import opforge
from opforge.core.arrays import NUMPY_DTYPES, flatten

rng = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(NUMPY_DTYPES[dtype])


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def spaced(x):
    return np.repeat(x, 2, -1)[..., ::2]


LAYOUTS = [channels_last, np.asfortranarray, spaced, lambda x: x.copy()[::-1]]


def convolution(x, weight, stride=1, padding=1, dilation=1, transposed=False, groups=1):
    bias = normal(weight.shape[1] * groups if transposed else len(weight)).astype(x.dtype)
    return "convolution", x, weight, bias, [stride], [padding], [dilation], transposed, [0], groups


def calls():
    x = channels_last(normal(2, 20, 7, 9))
    return [
        ("add.Tensor", x, normal(9)),
        ("tril", x),
        ("cat", [x, x], 2),
        ("pixel_shuffle", x, 2),
        ("reflection_pad2d", x, [1, 2, 3, 0]),
        ("gather", x, 1, rng.integers(0, 20, x.shape)),
        ("_softmax", x, 1, False),
        ("native_layer_norm", x, [7, 9], None, None, 0.1),
        ("max_pool2d_with_indices", x, [3, 3], [2, 2], [1, 1]),
        ("max_pool2d_with_indices", x[:, :3], [2, 2]),
        ("upsample_nearest2d.vec", x, [15, 20], None),
        ("upsample_bilinear2d.vec", x, [15, 20], False, None),
        convolution(x, normal(20, 1, 3, 3), groups=20),
        convolution(x, normal(5, 20, 3, 3)),
    ]


@pytest.mark.parametrize("call", calls(), ids=lambda call: call[0])
def test_out_may_have_any_layout(call):
    wanted = flatten(opforge.call(*call))
    for layout in LAYOUTS:
        out = [layout(np.full_like(result, 77)) for result in wanted]
        opforge.call(*call, out=out)
        for found, result in zip(out, wanted, strict=True):
            np.testing.assert_allclose(found, result, rtol=1e-5, atol=1e-6)
            assert layout is not spaced or (found.base[..., 1::2] == 77).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_convolutions_of_channels_last_tensors(dtype):
    def last(*shape):
        return channels_last(normal(*shape, dtype=dtype))

    for call in [
        convolution(last(2, 35, 9, 11), last(35, 1, 3, 3), groups=35),
        convolution(last(1, 16, 12, 13), last(16, 1, 5, 2), 2, 3, 2, groups=16),
        convolution(last(1, 17, 2, 1), last(17, 1, 7, 7), 1, 3, groups=17),
        convolution(last(3, 48, 70), last(48, 1, 4), 3, groups=48),
        convolution(last(1, 24, 4, 5, 6)[:, :20], last(20, 1, 2, 3, 3), groups=20),
        convolution(last(2, 6, 9, 8), last(10, 3, 3, 3), groups=2),
        convolution(last(2, 6, 5, 4), last(6, 5, 3, 3), 2, transposed=True),
    ]:
        assert opforge.run(call[0], call[1:]).ok
