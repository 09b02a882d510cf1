"""Contractions in `indexed` entries whose factors are 16-bit floats, bytes or fields of bytes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from registries import load

OPS = """
ops:
  t::heads:
    args: "q: Float[B, H, S, D], k: Float[B, H, T, D]"
    rules: out = new([B, H, S, T], f32)
    indexed: out[b, h, s, t] = SUM(q[b, h, s, d] * k[b, h, t, d] for d in range(D))
  t::int8_linear:
    args: "x: u8[M, K], w: i8[N, K], scale: f32[N]"
    rules: out = new([M, N], f32)
    indexed: out[m, n] = SUM(x[m, k] * w[n, k] for k in range(K)) * scale[n]
  t::int4_sums:
    args: "x: i8[M, K], w: u8[N, P]"
    rules: out = new([M, N], i32)
    indexed: |
      out[m, n] = SUM(x[m, k] * (((w[n, k // 2] >> 4 * (k % 2)) & 15) - 8) for k in range(K))
  t::fields:
    args: "x: i8[P], skip: Nat"
    rules: |
      nibbles = new([2 * P - skip], f32)
      pairs = new([4 * P], u8)
      bits = new([8 * P], u8)
    indexed: |
      nibbles[k] = (((x[(k + skip) // 2] >> (k + skip) % 2 * 4) & 15) - 7) * 0.5
      pairs[j] = (x[j // 4] >> 2 * (j % 4)) & 3
      bits[i] = (x[i // 8] >> i % 8) & 1
"""
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    return load(tmp_path_factory.mktemp("factors"), OPS)


def any_bytes(dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


def fields_of(packed, bits):
    fields = packed.view(np.uint8)[..., None] >> np.arange(0, 8, bits) & 2**bits - 1
    return fields.reshape(*packed.shape[:-1], -1)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)])
def test_16_bit_factors_whether_or_not_their_batches_merge(ops, dtype, order):
    for rows, depth in itertools.product([2, 9], [35, 801]):
        q, k = (rng.integers(-99, 100, (2, 3, n, depth)) for n in (rows, 37))
        laid_out = k.transpose(order).astype(dtype, order="C").transpose(order)
        got = ops.call("t::heads", q.astype(dtype), laid_out)
        np.testing.assert_array_equal(got, q @ k.swapaxes(2, 3))


def test_a_wider_factor_is_not_rounded_to_bfloat16(ops):
    q, k = np.full((1, 1, 8, 32), 257, np.float32), np.ones((1, 1, 8, 32), ml_dtypes.bfloat16)
    np.testing.assert_array_equal(ops.call("t::heads", q, k), 257 * 32)
    np.testing.assert_array_equal(ops.call("t::heads", k, q), 257 * 32)


@pytest.mark.parametrize(("m", "k"), list(itertools.product([1, 3, 9], [70, 512, 2101])))
def test_a_sum_of_bytes_is_exact_until_it_becomes_a_float(ops, m, k):
    x, w = any_bytes(np.uint8, m, k), any_bytes(np.int8, 37, k)
    x[0], w[0], w[1] = 255, -128, 127  # sums that float32 would round on the way
    expected = (x.astype(np.int64) @ w.T).astype(np.float32) / 2
    for weight in (w, np.asfortranarray(w)):
        got = ops.call("t::int8_linear", x, weight, np.full(37, 0.5, np.float32))
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(("m", "k"), [(1, 202), (9, 70), (5, 802)])
def test_a_formula_that_fits_a_byte(ops, m, k):
    x, w = any_bytes(np.int8, m, k), any_bytes(np.uint8, 83, k // 2)
    np.testing.assert_array_equal(ops.call("t::int4_sums", x, w), x @ (fields_of(w, 4) - 8).T)


@pytest.mark.parametrize(("step", "skip"), [(1, 0), (1, 1), (1, 6), (2, 0)])
def test_fields_of_bytes(ops, step, skip):
    x = any_bytes(np.int8, 150)[::step]
    nibbles, pairs, bits = ops.call("t::fields", x, skip)
    np.testing.assert_array_equal(nibbles, (fields_of(x, 4)[skip:] - 7) / 2)
    np.testing.assert_array_equal(pairs, fields_of(x, 2))
    np.testing.assert_array_equal(bits, fields_of(x, 1))
