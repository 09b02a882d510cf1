"""Reductions over dims that do not merge, so that a row is many short runs."""

import numpy as np
import pytest

import opforge

# Rows of one line and of several, with runs that end inside a line and inside a block of steps.
SHAPES = [(5, 3, 2, 2), (40, 18, 2, 3), (33, 5, 7, 7), (9, 17, 13, 11), (3, 2, 300, 9)]
AXES = (0, 2, 3)


def layouts(shape):
    """Small whole numbers, whose sums are exact in any order."""
    n, c, h, w = shape
    whole = np.random.default_rng(0).integers(-9, 10, (n, c, h + 1, w + 2)).astype(np.float32)
    last = np.ascontiguousarray(whole.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    cropped = whole[:, :, :h, :w]
    return [cropped.copy(), cropped, cropped[::-1, :, :, ::-1], last[:, :, :h, :w]]


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_element_of_each_run_is_summed_once(shape, backend):
    for x in layouts(shape):
        for terms in (x, x.astype(np.float16)):
            total = opforge.call("sum.dim_IntList", terms, AXES, dtype="float32", backend=backend)
            np.testing.assert_array_equal(total, x.sum(AXES))


@pytest.mark.parametrize("shape", SHAPES)
def test_each_run_is_written_with_its_own_rows_gain(shape):
    gain, shift = np.random.default_rng(1).standard_normal((2, shape[1], 1, 1), np.float32)
    for x in layouts(shape):
        out, _, _ = opforge.call(
            "_native_batch_norm_legit.no_stats", x, gain.ravel(), shift.ravel(), True, 0.1, 0.0
        )
        wide = x.astype(np.float64)
        exact = (wide - wide.mean(AXES, keepdims=True)) / wide.std(AXES, keepdims=True)
        np.testing.assert_allclose(out, exact * gain + shift, atol=1e-5)
