"""The shortcuts that generated C takes along a row, each at the edges of where it applies."""

import numpy as np
import pytest

import opforge
from opforge.core.errors import OpError

ENTRIES = """
ops:
  rows::words:
    args: "x: u8[N], at: Nat, n: Nat"
    rules: out = new([n], i64)
    indexed: |
      half[k] = x[k] | x[k + 1] << 8
      out[i] = (half[at + 4 * i] | half[at + 4 * i + 2] << 16) + half[at + 2 * i] - half[at]

  rows::fourths:
    args: "x: f32[N], n: Nat"
    rules: out = new([n], f32)
    indexed: out[i] = x[4 * i + 3] + x[2 * i]

  rows::cut:
    args: "x: f32[N], starts: i64[B], stops: i64[B], n: Nat"
    rules: out = new([B, n], f32)
    indexed: out[b, k] = x[starts[b] + k] if starts[b] + k < stops[b] else -1

  rows::ramps:
    args: "x: f32[N], starts: Index[B], counts: Index[B], step: int"
    rules: out = new([B], f32)
    indexed: out[b] = SUM(x[starts[b] + step * k] for k in range(counts[b]))

  rows::tables:
    args: "x: f32[N], bases: i64[T], offsets: i64[P], picks: i64[L]"
    rules: out = new([T, 2], f32)
    indexed: |
      out[t, d] = SUM(x[bases[t] + 2 * picks[j] + d]
                      for j in range(offsets[t], offsets[t + 1]) if picks[j] >= 0)
"""
X = np.arange(400, dtype=np.float32)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "ops.yaml"
    path.write_text(ENTRIES)
    return opforge.load(path).call


@pytest.mark.parametrize("n", [1, 15, 16, 70])
@pytest.mark.parametrize("stride", [1, 2])
def test_bytes_that_make_words(call, n, stride):
    x = np.random.default_rng(n).integers(256, size=(4 * n + 1) * stride, dtype=np.uint8)[::stride]
    fours, twos = (x[1:].copy().view(dtype).astype(np.int64) for dtype in ("<u4", "<u2"))
    assert call("words", x, 1, n).tolist() == (fours + twos[:n] - twos[0]).tolist()
    with pytest.raises(OpError, match=f"is {4 * n}, but dim 0 of x has size {4 * n}"):
        call("words", x[:-1], 1, n)


@pytest.mark.parametrize("n", [1, 5, 16, 32, 45])
def test_every_second_and_fourth_element(call, n):
    assert call("fourths", X[: 4 * n], n).tolist() == [6 * i + 3 for i in range(n)]


def test_a_row_that_is_cut(call):
    starts, stops = [0, 7, 390, 9, 2**62, 2**63 - 1 - 60], [60, 40, 400, 3, 0, -(2**63)]
    expected = [
        [start + k if start + k < stop else -1 for k in range(50)]
        for start, stop in zip(starts, stops, strict=True)
    ]
    assert call("cut", X, np.array(starts), np.array(stops), 50).tolist() == expected


@pytest.mark.parametrize(("start", "step", "most"), [(390, 1, 10), (9, -3, 4), (1, 2**62, 1)])
def test_both_ends_of_a_ramp_are_checked(call, start, step, most):
    starts = np.array([0, start])
    total = sum(start + step * k for k in range(most))
    assert call("ramps", X, starts, np.array([1, most]), step).tolist() == [0, total]
    for count in (most + 1, most + 4):
        with pytest.raises(OpError, match=f"is {start + step * most}, but dim 0 of x"):
            call("ramps", X, starts, np.array([1, count]), step)


def test_each_table_is_checked_with_its_own_indices(call):
    bases, offsets = np.array([0, 396]), np.array([0, 2, 4])
    sums = call("tables", X, bases, offsets, np.array([100, -1, 0, 1]))
    assert sums.tolist() == [[200, 201], [794, 796]]
    with pytest.raises(OpError, match="is 400, but dim 0 of x"):
        call("tables", X, bases, offsets, np.array([100, -1, 0, 2]))
