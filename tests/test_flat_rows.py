"""A constant row has no variance, however large it is; and FIRST, which makes that exact."""

import numpy as np
import pytest
from every_backend import each_backend
from registries import load

import opforge
from opforge.core.arrays import NUMPY_DTYPES

CONSTANTS = {
    "float32": [0.1, -7.7e9, 1.1e25, -3.3e30, 3.4028234e38],
    "bfloat16": [0.1, -7.7e9, 1.1e25, -3.3e30, 3.38e38],
    "float64": [0.1, -7.7e19, 1.1e170, -3.3e300, 1.7976931348623157e308],
}
EPS = 2.0**-10


backend = each_backend()


def flat_rows(backend, length):
    for dtype, values in CONSTANTS.items():
        if (backend, dtype) != ("tosa", "float64"):
            yield np.repeat(np.array(values, NUMPY_DTYPES[dtype])[:, None], length, 1)


@pytest.mark.parametrize("length", [3, 1001, 70_001])
def test_the_variance_of_a_constant_is_zero(backend, length):
    for x in flat_rows(backend, length):
        variance, mean = opforge.call("var_mean.correction", x, [1], backend=backend)
        assert not variance.any()
        assert np.array_equal(mean, x[:, 0])
        columns = np.tile(x[:, :1001].T, (1, 4))
        assert not opforge.call("var.dim", columns, [0], backend=backend).any()


@pytest.mark.parametrize("length", [3, 1001])
def test_norms_of_a_constant_are_zero(backend, length):
    for x in flat_rows(backend, length):
        rows = len(x)
        running = np.zeros(rows, x.dtype), np.ones(rows, x.dtype)
        calls = [
            ("native_layer_norm", x, [length], None, None),
            ("native_group_norm", x[None], None, None, 1, rows, length, rows),
            ("_native_batch_norm_legit.no_stats", x[None], None, None, True, 1.0),
            ("_native_batch_norm_legit", x[None], None, None, *running, True, 1.0),
        ]
        for call in calls:
            out, mean, rstd = opforge.call(*call, EPS, backend=backend)
            assert not out.any(), call[0]
            assert np.array_equal(mean.ravel(), x[:, 0]), call[0]
            np.testing.assert_allclose(rstd.astype(float), 32, rtol=1e-6, err_msg=call[0])
        assert not running[1].any()


@pytest.mark.parametrize("place", [0, 777])
def test_one_step_away_from_a_constant_is_not_flat(backend, place):
    x = np.repeat(np.float32([[0.1], [7.7e9], [1.1e26]]), 20_000, 1)
    x[:, place] = np.nextafter(x[:, 1], np.float32(0))
    wanted = (x - x[:, 1:2]).astype(float).var(1)
    variance = opforge.call("var.dim", x, [1], False, backend=backend)
    np.testing.assert_allclose(variance, wanted, rtol=1e-5)
    *_, rstd = opforge.call("native_layer_norm", x, [20_000], None, None, 0.0, backend=backend)
    np.testing.assert_allclose(rstd.ravel(), wanted**-0.5, rtol=1e-5)


def test_a_first_element_that_is_not_finite_reaches_the_mean(backend):
    x = np.float32([[np.inf, 1, 2], [-np.inf, 1, np.inf], [np.nan, 1, 2]])
    variance, mean = opforge.call("var_mean.correction", x, [1], backend=backend)
    np.testing.assert_array_equal(mean, [np.inf, np.nan, np.nan])
    assert np.isnan(variance).all()


FIRSTS = """
ops:
  acme::firsts:
    args: "x: Real, dim: Dims[x]"
    rules: |
      alone = new(reduced(x.shape, dim, True), x.dtype)
      beside = new(x.shape, x.dtype)
    reduce:
      over: dim
      do: |
        rest = x % 7
        alone = FIRST(rest)
        beside = FIRST(x - alone) + MAX(rest + alone) + rest
"""


@pytest.mark.parametrize("shape", [(21, 3), (2, 70_001), (37, 1100), (5, 6, 40)])
def test_first_is_the_element_at_position_zero(backend, tmp_path_factory, shape):
    ops = load(tmp_path_factory.getbasetemp(), FIRSTS)
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.int32)
    for view, dims in ((x, (0,)), (x[::-1, ::-1], (1,)), (x.T, (0, x.ndim - 1))):
        first = view[tuple(slice(1 if d in dims else None) for d in range(x.ndim))]
        alone, beside = ops.call("firsts", view, list(dims), backend=backend)
        assert np.array_equal(alone, first % 7)
        assert np.array_equal(beside, first + (view % 7).max(dims, keepdims=True) + view % 7)


def test_a_long_run_of_zeros_does_not_skew_the_variance(backend):
    x = np.zeros((40, 341), np.float32)
    x[:, :3] = np.random.default_rng(0).standard_normal((40, 3))
    variance = opforge.call("var.dim", x, [1], False, backend=backend)
    np.testing.assert_allclose(variance, x.var(1, np.float64), rtol=3e-6)
