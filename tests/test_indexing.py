"""Indexing, masks and repeats on every backend, against NumPy's own indexing."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from lowerings import DIALECTS, installed
from vulkan_setup import validated_device

import opforge

ALL = slice(None)


@pytest.fixture(params=["cpu", "portable", "vulkan", "stablehlo", "tosa"])
def backend(request):
    name = request.param
    with validated_device() if name == "vulkan" else contextlib.nullcontext():
        yield installed(name) if name in DIALECTS else name


def numbered(*shape, dtype=np.float32):
    return (np.arange(math.prod(shape)) % 251).astype(dtype).reshape(shape)


def random_mask(*shape, share=0.5):
    return np.random.default_rng(math.prod(shape)).random(shape) < share


def random_indices(size, *shape):
    return np.random.default_rng(size).integers(-size, size, shape)


def flags(text):
    return np.array([letter == "x" for letter in text])


def key_of(indices):
    return tuple(ALL if index is None else index for index in indices)


def same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def put_in_order(x, indices, values, accumulate):
    places = np.arange(x.size).reshape(x.shape)[key_of(indices)]
    result, values = x.flatten(), np.broadcast_to(values, places.shape).ravel()
    if accumulate:
        np.add.at(result, places.ravel(), values)
    else:
        kept, last = np.unique(places.ravel()[::-1], return_index=True)
        result[kept] = values[::-1][last]
    return result.reshape(x.shape)


def check_indexing(x, indices, **options):
    picked = x[key_of(indices)]
    same(opforge.call("index.Tensor", x, indices, **options), picked)
    values = numbered(*picked.shape, dtype=x.dtype)
    for accumulate in (False, True):
        result = opforge.call("index_put", x, indices, values, accumulate, **options)
        same(result, put_in_order(x, indices, values, accumulate))


def check_masks(x, mask, **options):
    whole = np.broadcast_to(mask, x.shape)
    same(opforge.call("masked_select", x, mask, **options), x[whole])
    same(opforge.call("nonzero", x * whole, **options), np.argwhere(x * whole))
    for source in (numbered(x.size, dtype=x.dtype), numbered(3, x.size, dtype=x.dtype).T):
        expected = x.copy()
        expected[whole] = source.ravel()[: whole.sum()]
        same(opforge.call("masked_scatter", x, mask, source, **options), expected)


def check_repeats(repeats, **options):
    expected = np.repeat(np.arange(repeats.size, dtype=repeats.dtype), repeats)
    same(opforge.call("repeat_interleave.Tensor", repeats, **options), expected)


@pytest.mark.parametrize(
    "indices",
    [
        [None, np.array([[3], [-1], [0]]), np.array([4, -1], np.int32)],
        [None, np.array([1, 1, -4]), None, np.array([[0], [-2]])],
        [flags("x.x"), None, flags("...x."), np.array([[1], [1]])],
        [None, random_mask(4, 5)],
    ],
    ids=["neighbours", "apart", "broadcast masks", "one mask"],
)
def test_picks_take_their_place_and_repeat_in_order(backend, indices):
    check_indexing(numbered(2, 5, 3, 4).transpose(2, 3, 1, 0)[::-1], indices, backend=backend)


@pytest.mark.parametrize("rows", ["....", ".x..", "xx.x"])
def test_a_put_needs_no_known_count_of_a_mask(backend, rows):
    x, values = numbered(4, 3, 2), np.float32([100, 200])
    for indices in [flags(rows)], [flags(rows), np.array([[2], [0], [2]])]:
        result = opforge.call("index_put", x, indices, values, True, backend=backend)
        same(result, put_in_order(x, indices, values, True))


def test_16_bit_sums_are_rounded_once(backend):
    memory = np.full((3, 4), 2048, np.float16)
    indices, one = [np.array([0, -3, 0, 0, 2, 2])], np.array(1, np.float16)
    opforge.call("index_put_", memory[::-1, ::2], indices, one, True, backend=backend)
    assert memory.tolist() == [[2050, 2048] * 2, [2048] * 4, [2052, 2048] * 2]


def test_a_long_sum_does_not_drift(backend):
    x, indices = numbered(2, 3), [np.ones(9000, np.int32)]
    result = opforge.call("index_put", x, indices, np.array(0.1, x.dtype), True, backend=backend)
    np.testing.assert_allclose(result, [[0, 1, 2], [903, 904, 905]], rtol=1e-5)


@pytest.mark.parametrize("backend", ["vulkan", "stablehlo"], indirect=True)
def test_a_long_scatter_add_does_not_drift(backend):
    index, terms = np.ones(9000, np.int64), np.full(9000, 0.1, np.float32)
    result = opforge.call("scatter_add", numbered(3), 0, index, terms, backend=backend)
    np.testing.assert_allclose(result, [0, 901, 2], rtol=1e-5)


def test_masks_and_repeats(backend):
    check_masks(numbered(7, 3, 5).transpose(1, 0, 2), random_mask(7, 1), backend=backend)
    check_repeats(np.array([0, 0, 3, 1, 0, 20, 2, 0])[::-1], backend=backend)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_repeats_are_totalled_in_groups_with_large_counts_apart(dtype):
    for place in 0, 63, 64, 130, 199:
        repeats = np.arange(200, dtype=dtype) % 3
        check_repeats(repeats)
        repeats[place] = 2**24
        assert opforge.call("repeat_interleave.Tensor", repeats).size == repeats.sum()
        repeats[place] = -1
        with pytest.raises(opforge.OpError, match="holds -1"):
            opforge.call("repeat_interleave.Tensor", repeats)


def test_a_total_of_repeats_that_wraps_is_refused():
    check_repeats(np.ones(64, np.int64))  # from now on, the checks run in C
    with pytest.raises(opforge.OpError, match="overflow"):
        opforge.call("repeat_interleave.Tensor", np.full(64, 2**58))


def test_nan_is_not_zero_and_minus_zero_is(backend):
    x = np.float32([0, -0.0, np.nan, 1e-45, -np.inf])
    assert opforge.call("nonzero", x, backend=backend).tolist() == [[2], [3], [4]]


def test_a_python_float_counts_as_float32(backend):
    x, mask = numbered(3), flags(".x.")
    for name, arguments, expected in [
        ("index_put", (x, [mask], 2.5), [0, 2.5, 2]),
        ("masked_select", (2.5, mask), [2.5]),
        ("masked_scatter", (x, mask, 2.5), [0, 2.5, 2]),
        ("masked_scatter", (2.5, mask, x), [2.5, 0, 2.5]),
    ]:
        same(opforge.call(name, *arguments, backend=backend), np.float32(expected))


def check_large_calls():
    for x, indices in [
        (numbered(5000), [random_indices(5000, 70, 1001)]),
        (numbered(90, 100), [random_indices(90, 3000)]),
        (numbered(3, 90_001), [random_indices(3, 4)]),
        (numbered(40, 700, 3), [None, random_indices(700, 900)]),
        (numbered(500, 701), [random_mask(701, 500).T]),
        (numbered(7, 50_000), [random_indices(7, 5, 1), random_mask(50_000, share=0.3)]),
    ]:
        check_indexing(x, indices)
    for mask in random_mask(300, 701), random_mask(300, 701, share=0.01), random_mask(300, 1):
        check_masks(numbered(300, 701), mask)
    check_repeats((random_indices(12, 90_000).clip(0)).astype(np.int32))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_large_calls_are_shared_between_threads(threads):
    subprocess.run(
        [sys.executable, "-c", "import test_indexing; test_indexing.check_large_calls()"],
        env={**os.environ, "OPFORGE_THREADS": threads},
        cwd=Path(__file__).parent,
        check=True,
    )


def test_work_past_the_binding_range_is_split():
    with validated_device() as device, device.restricted(binding_range=16_384):
        check_indexing(numbered(9000), [random_indices(9000, 5000)], backend="vulkan")
        check_indexing(numbered(2, 40, 128), [None, random_indices(40, 70)], backend="vulkan")
        check_masks(numbered(90, 101), random_mask(90, 101), backend="vulkan")
        check_repeats(random_indices(4, 9000).clip(0), backend="vulkan")


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_first_stray_index_is_found_in_any_part_of_a_long_list(dtype):
    """Indices are checked in groups of vectors, and a long list by several threads."""
    table, limits = np.zeros((5, 1), np.float32), np.iinfo(dtype)
    for place in (0, 63, 64, 50_000, 50_047, 50_048, 99_999, 100_002):
        for stray in (5, -1, limits.min, limits.max, limits.min + 2):
            indices = np.full(100_003, 4, dtype)
            indices[-1], indices[place] = 6, stray
            with pytest.raises(opforge.OpError, match=f"indices holds {stray},"):
                opforge.call("embedding", table, indices)


def test_repeated_indices_are_checked_once():
    table = np.zeros((3, 0), np.float32)
    opforge.call("embedding", table, np.array([1]))  # from now on, the checks run in C
    indices = np.broadcast_to(np.array([[1], [2]]), (2**20, 2, 2**20))
    assert opforge.call("embedding", table, indices).shape == (2**20, 2, 2**20, 0)
    with pytest.raises(opforge.OpError, match="indices holds 2,"):
        opforge.call("embedding", table[:2], indices)
