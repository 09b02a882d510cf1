"""Maps, reductions and copies at the sizes and layouts where the C changes its method."""

import itertools

import numpy as np
import pytest
from test_native import python

import opforge
from opforge.core.arrays import NUMPY_DTYPES, flatten

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def any_bits(*shape, dtype="float32"):
    return np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


every_size = pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])


def assert_same_bits(found, wanted):
    assert found.shape == wanted.shape
    assert found.tobytes() == wanted.tobytes()


@every_size
def test_transposing_keeps_every_bit(dtype):
    sides = (1, 2, 3, 4, 5, 7, 8, 9, 17, 33, 64, 67)
    large = [(256, 1024), (1024, 256), (19, 1027), (501, 403)]
    for shape in [*itertools.product(sides, sides), *large]:
        x = any_bits(*shape, dtype=dtype)
        assert_same_bits(opforge.call("permute_copy", x, [1, 0]), x.T)
    page_apart = any_bits(256, 2048, dtype=dtype)[:, :67]
    assert_same_bits(opforge.call("permute_copy", page_apart, [1, 0]), page_apart.T)
    wide = np.zeros((67, 256), dtype)
    opforge.call("copy_", wide[:, :69], page_apart[:69].T)
    assert_same_bits(wide, np.pad(page_apart[:69].T, [(0, 0), (0, 187)]))


@every_size
def test_every_order_of_short_dims_is_copied(dtype):
    x = any_bits(3, 2, 9, 4, 11, dtype=dtype)
    for order in itertools.permutations(range(5)):
        assert_same_bits(opforge.call("permute_copy", x, list(order)), x.transpose(order))
    for run in 2, 3, 4, 8, 15, 63:
        x = any_bits(2, 37, 21, run, dtype=dtype)
        assert_same_bits(opforge.call("permute_copy", x, [0, 2, 1, 3]), x.swapaxes(1, 2))


@every_size
def test_short_rows_and_transposed_indices_are_gathered(dtype):
    for width in 1, 2, 3, 5, 9, 17, 40, 65, 600:
        table, rows = any_bits(19, width, dtype=dtype), rng.integers(0, 19, 50)
        assert_same_bits(opforge.call("embedding", table, rows), table[rows])
    x, index = any_bits(70, 50, dtype=dtype), rng.integers(0, 50, (37, 70)).T
    assert_same_bits(opforge.call("gather", x, 1, index), np.take_along_axis(x, index, 1))


@every_size
def test_short_runs_are_copied_reversed_and_padded(dtype):
    for n in (*range(3, 20), 63, 64, 65, 128, 129):
        x = rng.integers(0, 256, (2, 11, n)).astype(dtype)
        assert_same_bits(opforge.call("slice_copy.Tensor", x, 2, 1), x[..., 1:])
        assert_same_bits(opforge.call("flip", x, [2]), x[..., ::-1])
        for op, mode in [("reflection_pad2d", "reflect"), ("replication_pad2d", "edge")]:
            wanted = np.pad(x, [(0, 0), (1, 2), (2, min(n - 1, 9))], mode)
            assert_same_bits(opforge.call(op, x, [2, min(n - 1, 9), 1, 2]), wanted)


def test_vector_conversions_agree_with_portable_ones():
    edges = [np.nan, np.inf, -np.inf, 2.0**31, -(2.0**31), 2.0**31 - 128, 1e19, 1e-40, -0.0]
    floats = np.concatenate([normal(70) * 300, normal(70) * 1e8, edges, normal(70)])
    integers = rng.integers(-(2**62), 2**62, 200) >> rng.integers(0, 63, 200)
    dtypes = [dtype for name, dtype in NUMPY_DTYPES.items() if "complex" not in name]
    for source, target in itertools.product(dtypes, dtypes):
        x = opforge.call("_to_copy", integers if source.kind in "iu" else floats, dtype=source)
        x = x[: len(x) // 20 * 20].reshape(20, -1)
        for view in x, np.repeat(x, 2, 1)[:, ::2], np.tile(x, (4, 4)).T:
            found, wanted = (
                opforge.call("_to_copy", view, dtype=target, backend=backend).astype(np.float64)
                for backend in ("cpu", "portable")
            )
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 15, 16, 17, 33, 70, 1030])
def test_maps_take_repeated_and_transposed_operands(count):
    for rows in (5, 19, 1100):
        x, mask = normal(rows, count), normal(rows, 1) > 0
        for other in (normal(count), normal(rows, 1), normal(count, rows).T):
            assert_same_bits(opforge.call("mul.Tensor", x, other), x * other)
            assert_same_bits(opforge.call("where.self", mask, other, x), np.where(mask, other, x))
        turned = normal(count, rows).T
        assert_same_bits(opforge.call("mul.Tensor", turned, turned[::-1]), turned * turned[::-1])
        assert_same_bits(opforge.call("mul.Tensor", turned, turned), turned * turned)
        assert_same_bits(
            opforge.call("full", [rows, count], 0.3, dtype="float16"),
            np.full_like(x, 0.3, np.float16),
        )
        assert_same_bits(opforge.call("tril", x, -2), np.tril(x, -2))


@pytest.mark.parametrize("count", [16, 33, 1024, 1027, 3100, 5500, 17000])
def test_staged_rows_give_what_dense_float32_ones_do(count):
    x, gain = normal(2, 37, count).astype(np.float16), normal(count).astype(np.float16)
    wide = x.astype(np.float32)
    for op, rest in ("_softmax", (2, False)), ("native_layer_norm", ([count], gain, gain, 0.1)):
        rest32 = [a.astype(np.float32) if a is gain else a for a in rest]
        wanted = flatten(opforge.call(op, wide, *rest32))[0]
        found = flatten(opforge.call(op, x, *rest))[0]
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)
        found = flatten(opforge.call(op, wide.swapaxes(1, 2).copy().swapaxes(1, 2), *rest32))[0]
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("count", [1, 7, 8, 15, 16, 33, 49, 384, 385, 1024, 1027, 1600, 3100])
def test_each_row_of_a_batch_has_its_own_statistics(count):
    x = normal(19, count) + np.arange(19, dtype=np.float32)[:, None]
    wide, gain = x.astype(np.float64), normal(count)
    mean, rstd = wide.mean(1, keepdims=True), (wide.var(1, keepdims=True) + 0.1) ** -0.5
    found = opforge.call("native_layer_norm", x, [count], gain, None, 0.1)
    for result, wanted in zip(found, [(wide - mean) * rstd * gain, mean, rstd], strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=2e-5)
    shares = np.exp(wide) / np.exp(wide).sum(1, keepdims=True)
    np.testing.assert_allclose(opforge.call("_softmax", x, 1, False), shares, rtol=1e-5)
    np.testing.assert_allclose(opforge.call("_softmax", x.T.copy(), 0, False), shares.T, rtol=1e-5)
    truths = rng.random((19, count)) < 0.7 / count
    assert_same_bits(opforge.call("any.dim", truths, 1), truths.any(1))


@pytest.mark.parametrize("pixels", [5, 127, 128, 131, 1027, 30_001])
def test_each_channel_of_a_group_has_its_own_gain(pixels):
    x, gain, shift = normal(2, 6, pixels), normal(6), normal(6)
    groups = x.reshape(4, -1).astype(np.float64)
    scaled = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 0.1)
    wanted = scaled.reshape(x.shape) * gain[:, None] + shift[:, None]
    found, _, _ = opforge.call("native_group_norm", x, gain, shift, 2, 6, pixels, 2, 0.1)
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("count", [1, 9, 1024, 1030])
def test_elements_are_gathered_across_blocks_of_indices(count):
    x, index = any_bits(5, 70), rng.integers(0, 70, (5, count))
    for view, picks in [(x, index), (x[:, ::-1], index.astype(np.int32))]:
        assert_same_bits(opforge.call("index_select", view, 1, picks[0]), view[:, picks[0]])
        assert_same_bits(opforge.call("gather", view, 1, picks), np.take_along_axis(view, picks, 1))


@pytest.mark.parametrize("columns", [2, 3, 4, 8, 67, 200, 1030])
def test_columns_are_summed_across_blocks_of_steps(columns):
    for rows in (7, 33, 128, 129, 300, 2100):
        x = rng.integers(-99, 99, (rows, columns)).astype(np.float32)
        np.testing.assert_array_equal(opforge.call("sum", x, [0]), x.sum(0))


def test_a_rows_place_in_its_batch_never_changes_a_bit():
    code = """
import hashlib, numpy as np, opforge
results = []
for shape in [(1003, 49), (333, 400), (9001, 5), (301, 1029)]:
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    results += [opforge.call("sum", x, [1]), opforge.call("sum", x, [0]),
                opforge.call("_softmax", x, 1, False), opforge.call("_softmax", x, 0, False),
                *opforge.call("native_layer_norm", x, [shape[1]], x[0], x[1], 1e-5)]
print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())
"""
    assert python(code, OPFORGE_THREADS="1") == python(code, OPFORGE_THREADS="3")


@pytest.mark.parametrize("length", [2048, 2049, 5000])
def test_a_run_is_copied_at_every_distance_within_a_cache_line(length):
    memory = np.random.default_rng(0).integers(0, 256, 5 * 4096, dtype=np.uint8)
    source = memory[7 : 7 + length]
    for start in range(2 * 4096, 2 * 4096 + 72):
        expected = memory.copy()
        expected[start : start + length] = source
        opforge.call("copy_", memory[start : start + length], source)
        assert np.array_equal(memory, expected)
        memory[2 * 4096 :] += 1


@pytest.mark.parametrize("length", [300, 1024, 3000, 200_000])
def test_any_stops_early_only_for_the_row_with_the_true_element(length):
    for position in (0, 127, 128, 256, length // 2, length - 1):
        flags = np.zeros((3, length), bool)
        flags[1, position] = True
        assert opforge.call("any.dim", flags, 1).tolist() == [False, True, False]
