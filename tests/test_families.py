"""What the families can do beyond the built-in entries, and how they guard careless ones."""

import numpy as np
import pytest
from registries import load

import opforge
from opforge.testing import JUDGED, working_backend

REGISTRY = """
ops:
  test::split_sign:
    args: "x: Real, low: Scalar, flip: bool = False"
    rules: |
      size = new(x.shape, x.dtype)
      inside = new(x.shape, bool)
    map: |
      size = -abs(x) if flip else abs(x)
      inside = low <= x < 3 and not isnan(x)
  test::awkward_names:
    args: "int: Float, row: Float, min: float, call: int"
    rules: |
      args = min(call, 5)
      out = new(int.shape, int.dtype)
    map: |
      i = int * min
      out = i + row + args
  test::halved:
    args: "x: Integer"
    rules: out = new(x.shape, x.dtype)
    map: out = 0.5 * x
  test::spread:
    args: "x: Real, dims: Dims[x]"
    rules: |
      span = new(reduced(x.shape, dims, False), x.dtype)
      positive = new(span.shape, bool)
      product = new(span.shape, x.dtype)
      is_top = new(x.shape, bool)
    reduce:
      over: dims
      do: |
        top = MAX(x)
        span = top - MIN(x)
        positive = ALL(x > 0)
        product = PROD(-1 if x < 0 else 1)
        is_top = x == top
  test::dense_relu:
    args: "a: Real[M, K], b: Real[K, N], bias: Real[N] | None = None"
    rules: out = new([M, N], a.dtype)
    matmul: out = max(DOT(a, b) + default(bias, 0), 0)
  test::unchecked_take:
    args: "x: Any[_], index: Index"
    rules: |
      out = new([index.numel], x.dtype)
      assert all(v >= 0 for v in index.data)
    gather: {from: x, dim: 0, index: index, to: out}
  test::quantize:
    args: "x: Float, scale: float"
    rules: |
      level = new(x.shape, i8)
      is_odd_one = new(x.shape, bool)
    map: |
      level = round(x / scale)
      is_odd_one = x > 0.1 if x < 0.25 else x < 0
  test::scaled:
    args: "x: Integer, SIZE_MAX: float"
    rules: out = new(x.shape, x.dtype)
    map: out = x * SIZE_MAX
  test::count_in_last:
    args: "x: Any"
    rules: out = new(x.shape[:-1], i64)
    reduce: {over: -1, do: out = SUM(x != 0)}
  test::connected:
    args: "a: Real[M, K], b: Real[K, N]"
    rules: out = new([M, N], bool)
    matmul: out = not not DOT(a, b)
  test::join:
    args: "x: Any[A], y: Any[B], parts: Pos = 2"
    rules: out = new([A + B], x.dtype)
    copy: {from: "[x, y]", to: "chunks(out, 0, [A, B][:parts])"}
  test::scale_by_area:
    args: "x: Float, size: Pos[2], dim: Dim[x] = -1"
    rules: out = new(x.shape, x.dtype)
    map: out = x * prod(size)
    fold: {after: "x = scale_by_area(y, inner)", to: "scale_by_area(y, [prod(inner), prod(size)])"}
    reference: refs.py:scale_by_area
"""
REFERENCES = """
from __future__ import annotations
from dataclasses import dataclass
from area_of import area

@dataclass
class Scale:
    by: int

def scale_by_area(x, size, dim):
    assert dim == x.ndim - 1
    return x * Scale(area(size)).by
"""
backends = pytest.mark.parametrize("backend", ["cpu", "portable"])


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    (folder / "area_of.py").write_text("def area(size):\n    return size[0] * size[1]\n")
    (folder / "refs.py").write_text(REFERENCES)
    return load(folder, REGISTRY)


@backends
def test_map_with_two_results(mine, backend):
    x = np.resize(np.float32([-2, np.nan, 0, 2.5, 3]), (7, 11))
    size, inside = mine.call("split_sign", x, 0, flip=True, backend=backend)
    np.testing.assert_array_equal(size, -np.abs(x))
    np.testing.assert_array_equal(inside, (x >= 0) & (x < 3), strict=True)


def test_names_that_c_or_python_keep_for_themselves(mine):
    x = np.float32([1, 2])
    assert mine.call("awkward_names", x, x, 3, 9).tolist() == [9, 13]


def test_float_maths_on_integers_is_done_in_float64(mine):
    assert mine.call("halved", np.int32([-3, 2**30 + 2])).tolist() == [-1, 2**29 + 1]


@backends
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("dims", [(0,), (2,), (0, 2), (1,), (0, 1, 2)])
def test_every_reducer(mine, backend, dtype, dims):
    x = np.random.default_rng(0).integers(-1, 400, (131, 3, 45)).astype(dtype)
    span, positive, product, is_top = mine.call("spread", x, dims, backend=backend)
    np.testing.assert_array_equal(span, np.ptp(x, dims))
    np.testing.assert_array_equal(positive, (x > 0).all(dims))
    np.testing.assert_array_equal(product, np.where(x < 0, -1, 1).prod(dims))
    np.testing.assert_array_equal(is_top, x == x.max(dims, keepdims=True))


@backends
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_product_with_an_epilogue(mine, backend, dtype):
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((5, 9), (9, 21), 21))
    got = mine.call("dense_relu", a, b, bias, backend=backend)
    np.testing.assert_array_equal(got, np.maximum(a @ b + bias, 0), strict=True)
    np.testing.assert_array_equal(mine.call("dense_relu", a, b, backend=backend), (a @ b).clip(0))


def test_an_entry_that_forgets_a_rule_is_still_safe(mine):
    x = np.float32([5, 6, 7])
    assert mine.call("unchecked_take", x, np.array([2, 0])).tolist() == [7, 5]
    with pytest.raises(opforge.OpError, match="the index 3 is outside a dim of size 3"):
        mine.call("unchecked_take", x, np.array([3]))
    mine.call("awkward_names", x, x, 1, 1)
    with pytest.raises(opforge.OpError, match=r"float32\[2\], which does not broadcast to \[3\]"):
        mine.call("awkward_names", x, x[:2], 1, 1)


@backends
@pytest.mark.parametrize("shape_and_dim", [((2**24 + 64,), 0), ((2**21, 8), 0)])
def test_long_sums_keep_their_accuracy(backend, shape_and_dim):
    shape, dim = shape_and_dim
    total = opforge.call("sum", np.full(shape, 0.1, np.float32), [dim], backend=backend)
    np.testing.assert_allclose(total, shape[dim] * float(np.float32(0.1)), rtol=4e-6)


@backends
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_float_converts_both_ways(backend, name):
    def converted(array, dtype):
        out = [np.empty(array.shape, dtype)]
        return opforge.call("split_with_sizes_copy", array, [array.size], out=out, backend=backend)[
            0
        ]

    halves = np.arange(2**16, dtype=np.uint16).view(opforge.call("empty", [], dtype=name).dtype)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        np.testing.assert_array_equal(converted(halves, np.float32), wide)
        ties = (wide[:-1] / 2 + wide[1:] / 2).view(np.int32)
        edges = np.float32([65519.99, 65520, 3.4e38, 1e-45]).view(np.int32)
        near = np.concatenate([ties - 1, ties, ties + 1, edges]).view(np.float32)
        for source in (near, near[::-1]):
            got, expected = converted(source, halves.dtype), source.astype(halves.dtype)
            np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


@backends
def test_layer_norm_of_values_whose_squares_overflow(backend):
    x = np.float32([[1e30, -1e30], [3e38, -3e38], [1e30, 1e30]])
    out, _, _ = opforge.call("native_layer_norm", x, [2], None, None, 1e-5, backend=backend)
    np.testing.assert_allclose(out, [[1, -1], [1, -1], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("name", JUDGED)
def test_operands_are_not_cut_to_an_integer_result_first(mine, name):
    backend = working_backend(name).name
    x = np.float32([0.5, 0.2, 3, 0])
    level, is_odd_one = mine.call("quantize", x, 0.1, backend=backend)
    assert level.tolist() == [5, 2, 30, 0]
    assert is_odd_one.tolist() == [False, True, False, False]


def test_more_integer_and_truth_results_of_floats(mine):
    assert mine.call("scaled", np.int64([6]), 0.5).tolist() == [3]
    assert mine.call("count_in_last", np.float32([[0.5, 0, 0.2]])).tolist() == [2]
    a = np.float32([[0.5, 0], [256, 0], [0, 0]])
    assert mine.call("connected", a, np.float32([[0.5], [1]])).tolist() == [[True], [True], [False]]


def test_a_written_out_list_of_tensors(mine):
    x, y = np.int32([1, 2]), np.int32([3])
    assert mine.call("join", x, y).tolist() == [1, 2, 3]
    with pytest.raises(opforge.OpError, match="cannot copy 2 tensors into 1"):
        mine.call("join", x, y, parts=1)


def test_references_and_folds_see_normalised_arguments(mine, tmp_path):
    x = np.ones((1, 1), np.float32)
    assert mine.call("scale_by_area", x, 3, backend="reference").item() == 9
    text = "def main(x: f32[1, 1]):\n    return scale_by_area(scale_by_area(x, 3), 2)"
    (tmp_path / "twice.ops").write_text(text)
    net = mine.program(tmp_path / "twice.ops")
    assert (len(net.program.steps), net(x).item()) == (1, 36)


@pytest.mark.parametrize("backend", ["cpu", "portable", "reference"])
def test_huge_sizes_that_hold_no_work(backend):
    empty = np.empty((2**40, 0), np.float32)
    assert opforge.call("_softmax", empty, 1, False, backend=backend).shape == empty.shape
    x, far = np.full((1, 1, 3), 2, np.float32), [2**40]
    got = opforge.call(
        "convolution", x, x[..., :1], None, far, far, 1, False, 0, 1, backend=backend
    )
    assert got.tolist() == [[[0, 4, 0]]]


@backends
def test_an_absent_tensor_does_not_turn_integers_into_floats(mine, backend):
    large = np.int64([[2**62 + 1]])
    assert opforge.call("clamp.Tensor", large, large - 1, backend=backend).item() == 2**62 + 1
    assert mine.call("dense_relu", large, np.int64([[1]]), backend=backend).item() == 2**62 + 1
