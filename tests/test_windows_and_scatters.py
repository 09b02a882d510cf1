"""The C side of the window and scatter families, on shapes chosen to reach every strategy."""

import numpy as np
import pytest
from registries import load

import opforge
from opforge.core.arrays import NUMPY_DTYPES

ARGS = ", ".join(f"{name}: list[int]" for name in ["size", "up", "down", "pad", "taps", "gap"])
SHAPE = "x.shape[:-len(size)] + size"
WINDOW = """axes: len(size)
      start: o * down[a] // up[a] - pad[a]"""
TAPS = f"""{WINDOW}
      count: taps[a]
      step: gap[a]"""
REGISTRY = f"""
ops:
  test::least:
    args: "x: Real, {ARGS}"
    rules: |
      out = new({SHAPE}, x.dtype)
      at = new(out.shape, i64)
    window:
      {TAPS}
      do: |
        out = MIN(x)
        at = ARGMIN(x)
  test::total:
    args: "x: Real, {ARGS}"
    rules: out = new({SHAPE}, x.dtype)
    window:
      {TAPS}
      divisor: 1 + o % 2
      do: out = SUM(x)
  test::blend:
    args: "x: Float, {ARGS}"
    rules: out = new({SHAPE}, x.dtype)
    window:
      {TAPS}
      weight: (o + k + a) % 3
      do: out = SUM(x)
  test::first:
    args: "x: Any"
    rules: |
      row = reshape(x, [1])
      out = new([2], x.dtype)
    window:
      axes: 1
      start: o
      do: out = row
  test::pick:
    args: "x: Real, {ARGS}"
    rules: out = new({SHAPE}, x.dtype)
    window:
      {WINDOW}
      do: out = x
"""
# The planes, then for each axis: inputs, outputs, up, down, pad, taps, gap.
GEOMETRIES = {
    "stride 1": ([2], (9, 9, 1, 1, 1, 3, 1), (37, 37, 1, 1, 1, 3, 1)),
    "stride 2": ([2, 37], (11, 6, 1, 2, 1, 3, 1), (70, 35, 1, 2, 1, 3, 1)),
    "stride 2, past the end": ([3], (6, 4, 1, 2, 1, 3, 1), (38, 19, 1, 2, 0, 3, 1)),
    "stride 2, few columns": ([3], (1, 2, 1, 1, 1, 2, 1), (9, 5, 1, 2, 1, 3, 1)),
    "pairs": ([3], (7, 3, 1, 2, 0, 2, 1), (71, 33, 1, 2, 0, 2, 1)),
    "padded pairs": ([2], (9, 4, 1, 2, 0, 3, 2), (36, 19, 1, 2, 1, 2, 1)),
    "stride 1, no padding": ([2], (6, 5, 1, 1, 0, 2, 1), (20, 18, 1, 1, 0, 3, 1)),
    "one axis of pairs": ([2, 3], (40, 20, 1, 2, 0, 2, 1)),
    "dilated stride 5": ([2], (20, 5, 1, 3, 2, 3, 4), (130, 27, 1, 5, 3, 3, 2)),
    "doubled": ([17], (5, 10, 2, 1, 0, 2, 1), (35, 70, 2, 1, 0, 2, 1)),
    "narrow": ([9], (3, 4, 1, 1, 1, 2, 1), (3, 5, 3, 2, 1, 2, 1)),
    "tiles and bands": ([], (150, 140, 14, 15, 0, 2, 1), (700, 1100, 11, 7, 1, 2, 1)),
    "windows outside": ([3, 8], (4, 9, 1, 1, 3, 2, 1), (19, 30, 1, 1, 6, 2, 1)),
    "whole planes": ([35], (40, 1, 1, 1, 0, 40, 1), (31, 1, 1, 1, 0, 31, 1)),
    "wide": ([2], (3, 2, 1, 1, 0, 2, 1), (1300, 3, 1, 90, 5, 1100, 1)),
    "one axis": ([2, 11], (90, 45, 1, 2, 1, 4, 1)),
    "three axes": ([9], (5, 4, 1, 2, 1, 2, 2), (6, 6, 1, 1, 1, 3, 1), (21, 11, 1, 2, 1, 3, 1)),
}
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    return load(tmp_path_factory.mktemp("windows"), REGISTRY)


def layouts(x, axes):
    yield x
    yield np.flip(np.flip(x).copy())
    if x.ndim > axes:
        channel = x.ndim - axes - 1
        yield np.moveaxis(np.moveaxis(x, channel, -1).copy(), -1, channel)


def drawn(shape, dtype):
    """Small whole numbers, so that ties are common and sums exact, with a few that are not."""
    x = rng.integers(-4, 5, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random(shape) < 0.02] = np.nan
        x[rng.random(shape) < 0.02] = np.inf
    return x


def taps_of(x, axes):
    """For each tap in row-major order: its value, position, presence and weight at every output."""
    sizes = [axis[0] for axis in axes]
    outputs = np.ix_(*(np.arange(axis[1]) for axis in axes))
    for ks in np.ndindex(*(axis[5] for axis in axes)):
        places, inside, weight = [], True, 1
        for a, (o, k, (size, _, up, down, pad, _, gap)) in enumerate(
            zip(outputs, ks, axes, strict=True)
        ):
            places.append(o * down // up - pad + k * gap)
            inside = inside & (places[-1] >= 0) & (places[-1] < size)
            weight = weight * ((o + k + a) % 3)
        position = np.ravel_multi_index(places, sizes, mode="clip")
        yield x.reshape(*x.shape[: -len(axes)], -1)[..., position], position, inside, weight


def expected(name, x, axes):
    if name == "pick":
        value, _, inside, _ = next(taps_of(x, axes))
        return [np.where(inside, value, 0)]
    if name == "least":
        best = x.dtype.type(np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).max)
        at, seen = 0, np.False_
        for value, position, inside, _ in taps_of(x, axes):
            takes = inside & (~seen | (value < best) | np.isnan(value))
            best, at = np.where(takes, value, best), np.where(takes, position, at)
            seen = seen | inside
        return [best, at]
    total = 0
    for value, _, inside, weight in taps_of(x.astype(np.float64), axes):
        factor = inside * (weight if name == "blend" else 1)
        total = total + np.where(factor, value, 0) * factor
    if x.dtype.kind != "f":
        total = total.astype(np.int64).astype(x.dtype)
    for o in np.ix_(*(np.arange(axis[1]) for axis in axes)) if name == "total" else []:
        total = total / (1 + o % 2)
    return [total.astype(x.dtype)]


@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [
        *((name, "float32", "cpu") for name in ["least", "total", "blend", "pick"]),
        *((name, "float16", "cpu") for name in ["least", "blend", "pick"]),
        ("least", "float64", "cpu"),
        ("least", "int8", "cpu"),
        ("total", "int8", "portable"),
        ("blend", "float64", "portable"),
    ],
)
def test_windows(mine, name, dtype, backend):
    for title, (planes, *axes) in GEOMETRIES.items():
        inputs, *arguments = map(list, zip(*axes, strict=True))
        x = drawn(planes + inputs, dtype)
        if title in ("whole planes", "wide"):
            x[0] = np.nan_to_num(x[0], posinf=3)
        wanted = expected(name, x, axes)
        for laid_out in layouts(x, len(axes)):
            got = mine.call(name, laid_out, *arguments, backend=backend)
            for result, right in zip(got if name == "least" else [got], wanted, strict=True):
                np.testing.assert_array_equal(result, right, title, strict=True)


def test_a_python_float_is_picked_as_float32(mine):
    assert mine.call("first", 1.5).tolist() == [1.5, 0]


def test_a_window_may_reach_far_outside(mine):
    x, far = np.float32([5, 3, 1, 2, 0]), 2**60
    assert mine.call("total", x, [1], [1], [1], [far], [far + 2], [1]).tolist() == [8]
    values, at = mine.call("least", x, [1], [1], [1], [far - 3], [far], [far])
    assert (values.tolist(), at.tolist()) == ([2], [3])


def test_large_averages_do_not_drift(mine):
    x = np.full((16, 600, 500), 0.1, np.float32)
    for laid_out in layouts(x, 2):
        sums = mine.call("total", laid_out, [1, 1], [1, 1], [1, 1], [0, 0], [600, 500], [1, 1])
        np.testing.assert_allclose(sums, 30000, rtol=3e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "float64", "bool"])
@pytest.mark.parametrize(
    ("shape", "index_shape", "dim"),
    [
        ((40, 70), (40, 1200), 1),  # lines filled one at a time, in several runs
        ((40, 70), (37, 2), 1),  # short lines, side by side
        ((30, 1100), (90, 1090), 0),  # several tiles
        ((3, 5, 37), (2, 300, 37), 1),
        ((7,), (3000,), 0),
    ],
)
def test_scatters(shape, index_shape, dim, dtype):
    onto, source = (rng.integers(0, 9, s).astype(NUMPY_DTYPES[dtype]) for s in (shape, index_shape))
    index = rng.integers(0, shape[dim], index_shape)
    for each in (index, index.astype(np.int32), np.broadcast_to(index[..., :1], index_shape)):
        places = list(np.indices(index_shape).reshape(len(shape), -1))
        places[dim] = each.ravel()
        last, sums = onto.copy(), onto.astype(np.float64)
        last[tuple(places)] = source.ravel()
        np.add.at(sums, tuple(places), source.ravel().astype(np.float64))
        sums = (sums.astype(np.int64) if dtype == "int8" else sums).astype(onto.dtype)
        assert opforge.call("scatter.src", onto, dim, each, source).tobytes() == last.tobytes()
        assert opforge.call("scatter_add", onto, dim, each, source).tobytes() == sums.tobytes()
