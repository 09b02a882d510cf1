"""cumsum, topk, grid_sample, pdist, batch_norm and convolution_backward, at the sizes where each
backend changes its method, which drawn calls seldom reach."""

import contextlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from lowerings import dialects, installed
from vulkan_setup import validated_device

import opforge
from opforge.checker.verdict.verify import verify
from opforge.core.errors import Unsupported
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()
RNG = np.random.default_rng(0)
EDGES = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40])


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def whole(*shape):
    """Their sums are exact in any order, so one lost term shows."""
    return RNG.integers(1, 4, shape).astype(np.float32) * RNG.choice(np.float32([-1, 1]), shape)


def with_ties(*shape):
    return np.where(RNG.random(shape) < 0.1, RNG.choice(EDGES, shape), normal(*shape).round(1))


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def batch_norm(x, training=True):
    weight, bias, mean, var = normal(4, x.shape[1])
    return "_native_batch_norm_legit", x, weight, bias, mean, abs(var), training, 0.25, 1e-5


def gradients(image, weight, stride=1, padding=0, dilation=1, extra=None, groups=1):
    """`extra` is the output padding of a transposed convolution."""
    geometry = [stride], [padding], [dilation], extra is not None, [extra or 0], groups
    out = opforge.call("convolution", image, weight, None, *geometry, backend="reference")
    grad_output = whole(*out.shape).astype(image.dtype)
    return "convolution_backward", grad_output, image, weight, None, *geometry, [True] * 3


def check(backend, name, *args):
    comparison = verify(*CATALOG.resolve(name, args, {}), get_backend(backend)).comparison
    assert comparison.problem is None, (name, [np.shape(arg) or arg for arg in args])


def large_calls():
    yield "topk", with_ties(300, 16), 16, 1, False
    yield "topk", with_ties(128, 9), 2, 0
    yield "cumsum", whole(9, 4500), 1
    yield "cumsum", whole(3, 20, 1100), 1
    yield "cumsum", whole(3, 700).astype(np.float16).T, 0
    for k in (1, 32, 33, 300, 4500):
        yield "topk", with_ties(9, 4500), k, 1, k % 2 == 1
    yield "topk", np.sort(normal(3000, 2), 0), 70, 0, True  # every element beats the bar
    for p in (0, 1, 2, 3, np.inf):
        yield "_pdist_forward", whole(83, 9), p
        yield "_pdist_forward", whole(19, 1100), p
    for image in (normal(2, 7, 9, 11), channels_last(normal(2, 37, 9, 11))):
        yield "grid_sampler_2d", image, normal(2, 15, 14, 2), 0, 0, False
        yield "grid_sampler_2d", image, normal(2, 15, 14, 2), 2, 2, True
    for shape in ((130, 300), (4, 50, 7), (3, 4, 6001)):
        yield batch_norm(normal(*shape))
    yield batch_norm(channels_last(normal(2, 5, 12, 13)), training=False)
    yield gradients(whole(3, 18, 15, 21), whole(10, 9, 3, 3), padding=1, groups=2)
    yield gradients(whole(2, 6, 40, 37), whole(6, 1, 3, 3), stride=2, padding=1, groups=6)
    yield gradients(whole(2, 5, 30), whole(1, 5, 9))
    # More windows fit the gradient than the input has elements.
    yield gradients(whole(2, 4, 9, 20), whole(4, 1, 3, 3), dilation=3, extra=2, groups=4)
    yield gradients(whole(2, 4, 5, 6), whole(4, 3, 1, 1), dilation=2, extra=1)


def test_large_calls_on_the_cpu():
    for call in large_calls():
        check("cpu", *call)


def test_the_thread_count_changes_no_bit(tmp_path):
    def inexact(arg):
        return arg * np.float32(0.37) if isinstance(arg, np.ndarray) else arg

    (tmp_path / "calls").write_bytes(pickle.dumps([[*map(inexact, c)] for c in large_calls()]))
    script = (
        "import hashlib, pickle, sys, opforge\n"
        "for call in pickle.load(open(sys.argv[1], 'rb')):\n"
        "    print(hashlib.sha1(pickle.dumps(opforge.call(*call))).hexdigest())"
    )
    one, five = (
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path / "calls"],
            env=os.environ | {"OPFORGE_THREADS": threads},
        )
        for threads in "15"
    )
    assert one and one == five


@pytest.mark.parametrize("shape", [(2**20,), (2**18, 3)])
def test_a_long_float32_cumsum_does_not_drift(shape):
    terms = np.full(shape, 0.1, np.float32)
    exact = np.cumsum(terms, 0, np.float64).astype(np.float32)
    np.testing.assert_array_max_ulp(opforge.call("cumsum", terms, 0), exact, 1)


def test_batch_norm_keeps_a_small_spread_on_a_large_mean():
    x = np.float32(2**20 + RNG.integers(0, 2, (50, 2, 9)) / 8)
    mean, var = np.zeros((2, 2), np.float32)
    out, _, _ = opforge.call("_native_batch_norm_legit", x, None, None, mean, var, True, 1.0, 0.0)
    wide = x.astype(np.float64)
    exact = (wide - wide.mean((0, 2), keepdims=True)) / wide.std((0, 2), keepdims=True)
    np.testing.assert_allclose(out, exact, rtol=1e-6)
    np.testing.assert_allclose(var, wide.var((0, 2), ddof=1), rtol=1e-6)


@pytest.mark.parametrize("backend", ["cpu", "vulkan", "stablehlo"])
def test_a_channel_with_no_spread_and_no_eps_becomes_its_bias(backend):
    if backend == "stablehlo":
        installed(backend)
    x, (bias, mean, var) = np.ones((4, 2), np.float32), normal(3, 2)
    with validated_device() if backend == "vulkan" else contextlib.nullcontext():
        out, _, invstd = opforge.call(
            "_native_batch_norm_legit", x, None, bias, mean, var, True, 0.1, 0.0, backend=backend
        )
    assert (out == bias).all() and not invstd.any()


@pytest.mark.parametrize("interpolation", [0, 1, 2])
def test_wild_coordinates_read_nothing_but_the_image(interpolation):
    surrounded = np.full((1, 1, 9, 9), 1e20, np.float32)
    image = surrounded[:, :, 3:6, 3:6]
    image[...] = 1
    wild = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 2**63, 0])
    grid = np.stack(np.meshgrid(wild, wild), -1)[None]
    for padding in range(3):
        out = opforge.call("grid_sampler_2d", image, grid, interpolation, padding, False)
        assert np.nanmax(abs(out)) == pytest.approx(1)


def test_vulkan_splits_work_that_no_binding_holds():
    with validated_device() as device, device.restricted(binding_range=4096, loop_iterations=2000):
        check("vulkan", "cumsum", whole(2, 4200), 1)
        check("vulkan", "cumsum", whole(70, 30), 0)
        check("vulkan", "topk", with_ties(200, 7), 150, 0, True)
        check("vulkan", "topk", with_ties(3, 600), 9, 1, False)
        check("vulkan", "_pdist_forward", whole(50, 3), 2)
        check("vulkan", "_pdist_forward", whole(7, 300), 2)
        image = channels_last(normal(2, 9, 14, 15))
        check("vulkan", "grid_sampler_2d", image, normal(2, 6, 7, 2), 0, 1, False)
        check("vulkan", *batch_norm(normal(70, 3, 5, 14)))
        check("vulkan", *gradients(whole(2, 4, 11, 13), whole(6, 2, 3, 2), 2, 1, groups=2))
        with pytest.raises(Unsupported, match="binding size limit"):
            check("vulkan", "topk", normal(2000), 2)


@dialects
def test_lowered_topk_orders_ties_and_nans(dialect):
    for k, largest in ((3, True), (40, False)):
        check(installed(dialect), "topk", with_ties(2, 43), k, 1, largest)


def test_stablehlo_sorts_by_both_halves_of_a_64_bit_key():
    high, low = RNG.integers(-2, 2, 30), RNG.choice([0, 1, 2**31, 2**32 - 1], 30)
    check(installed("stablehlo"), "topk", high * 2**32 + low, 30, 0, True)


@dialects
def test_lowered_gradients_drop_the_windows_of_output_padding(dialect):
    check(installed(dialect), *gradients(whole(2, 4, 5), whole(4, 3, 2), 1, 1, 3, 2, groups=2))
