"""What the references fix where PyTorch is silent, and how much their magnitudes excuse."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose
from test_references import call, floats, same

from opforge.checker.verdict.compare import compare
from opforge.checker.verdict.oracle import rounded_bounds
from opforge.runner.references import find
from opforge.runner.references.noise import threefry

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("seed", "counter", "words"),
    [
        (0, 0, [0x6B200159, 0x99BA4EFE]),
        (-1, 2**64 - 1, [0x1CB996FC, 0xBB002BE7]),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_threefry_gives_random123s_known_answers(seed, counter, words):
    assert np.concatenate(threefry(seed, np.array([counter], np.uint64))).tolist() == words


def judge(got, expected, scales):
    return compare(got, expected, bounds=rounded_bounds(expected, scales))


def test_every_random_op_takes_its_bits_from_the_same_stream():
    u, v = 0x6B2001 / 2**24, 0x99BA4E / 2**24
    for dtype, expected in [
        (np.float64, u + v / 2**24),
        (np.float32, u),
        (np.float16, 0x359 / 2**11),
        (bfloat16, 0x6B / 2**8),
    ]:
        same(call("rand", [], dtype=np.dtype(dtype), seed=0), expected, dtype)
    normal = np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * np.pi * v)
    assert_allclose(call("randn", [], dtype=None, seed=0), normal, rtol=1e-7)
    out, mask = call("native_dropout", np.ones((5, 9)).T, 0.75, None, seed=3)
    same(mask, call("rand", [9, 5], dtype=None, seed=3) >= 0.75, bool)
    same(out, mask * 4, np.float64)


@pytest.mark.parametrize(("name", "mean", "variance"), [("rand", 0.5, 1 / 12), ("randn", 0, 1)])
def test_random_ops_have_their_distributions(name, mean, variance):
    drawn = call(name, [100_000], dtype=None, seed=7)
    assert_allclose([drawn.mean(), drawn.var()], [mean, variance], atol=variance / 40)


def test_ties_go_to_the_lower_index_and_nan_is_the_largest():
    x = floats(1, NAN, 3, 1, NAN, 3)
    same(call("topk", x, 5, 0, True, False)[1], [1, 4, 2, 5, 0], np.int64)
    same(call("topk", x, 5, 0, False, False)[1], [0, 3, 2, 5, 1], np.int64)
    same(call("argmin", x, None, False), 1, np.int64)
    same(call("max.dim", np.array([2**62, 2**62 + 1, 2**62 + 1]), 0, False)[1], 1, np.int64)


def test_the_last_write_to_an_element_wins():
    zeros, index, values = floats(0, 0, 0), np.array([2, 0, 2]), floats(1, 2, 3)
    same(call("scatter.src", zeros, 0, index, values), [2, 0, 3], np.float32)
    same(call("index_put", zeros, [index], values, False), [2, 0, 3], np.float32)
    same(call("index_put", zeros, [index], values, True), [2, 0, 4], np.float32)


def test_scattered_halves_are_rounded_once():
    onto, ones = np.array([2048], np.float16), np.ones(4, np.float16)
    same(call("scatter_add", onto, 0, np.zeros(4, np.int64), ones), [2052], np.float16)


def test_as_strided_counts_in_row_major_order_whatever_the_layout():
    same(call("as_strided_copy", np.arange(6).reshape(2, 3).T, [3], [1], 1), [3, 1, 4], np.int64)


def test_max_pooling_finds_the_first_maximum_but_the_last_nan():
    x = floats(1, 7, NAN, 2, -INF, -INF, 7, 7, NAN, 9, -INF, -INF).reshape(1, 2, 6)
    values, positions = call("max_pool2d_with_indices", x, [2], [], [0], [1], False)
    same(values, [[[7, NAN, -INF]]], np.float32)
    same(positions, [[[1, 8, 4]]], np.int64)


def test_a_dilated_window_that_misses_the_input_gives_the_lowest_value():
    got = call("max_pool2d_with_indices", np.ones((1, 1, 1), np.int8), [2], [], [1], [2], False)
    assert [part.item() for part in got] == [-128, 0]


def test_a_tap_with_no_weight_does_not_spread_its_nan():
    got = call("upsample_bilinear2d.vec", floats(1, NAN).reshape(1, 1, 1, 2), [1, 3], True, None)
    same(got.ravel(), [1, NAN, NAN], np.float32)


def test_batch_norm_tracks_the_unbiased_variance_and_zeroes_a_constant_channel():
    x, mean, variance = np.array([[1.0, 5], [3, 5]]), np.zeros(2), np.ones(2)
    out, _, rstd = call("_native_batch_norm_legit", x, None, None, mean, variance, True, 0.5, 0.0)
    same(out, [[-1, 0], [1, 0]], np.float64)
    same(rstd, [1, 0], np.float64)
    same(np.stack([mean, variance]), [[1, 2.5], [1.5, 0.5]], np.float64)


def test_the_nearest_pixel_is_open_only_where_rounding_decides_it():
    image = np.arange(5, dtype=np.float32).reshape(1, 1, 1, 5)
    grid = floats(0.25, 0, np.nextafter(np.float32(0.25), 1), 0, 0.3, 0).reshape(1, 1, 3, 2)
    same(call("grid_sampler_2d", image, grid, 1, 0, True).ravel()[::2], [2, 3], np.float32)
    [scale] = find("aten::grid_sampler_2d").error_scale(image, grid, 1, 0, True)
    assert (scale.ravel() > 1000).tolist() == [False, True, False]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


IMAGE, GRID = normal(2, 4, 61, 90), normal(2, 20, 20, 2)
CROWDED = np.random.default_rng(0).integers(3, size=(500, 8))
STRIDED = ([2], [1], [1], False, [0], 2, [True] * 3)
COMPUTED_CALLS = [
    ("avg_pool2d", IMAGE, [7, 7], [2, 2], [3, 3], True, False, None),
    ("_adaptive_avg_pool2d", IMAGE, [2, 7]),
    ("upsample_bilinear2d.vec", IMAGE, [100, 37], True, None),
    ("upsample_bilinear2d.vec", IMAGE, None, False, [0.3, 1.7]),
    ("_upsample_bilinear2d_aa", IMAGE, [7, 133], False, None, None),
    *(("grid_sampler_2d", IMAGE, GRID, mode, pad, False) for mode in (0, 2) for pad in (0, 1, 2)),
    *(("_cdist_forward", normal(9, 300), normal(8, 300), p, 2) for p in (0.3, 2.0, 7.0)),
    ("_pdist_forward", normal(9, 300), 1.0),
    ("scatter_add", normal(3, 8), 0, CROWDED, normal(500, 8)),
    ("index_put", normal(3), [CROWDED], normal(500, 8), True),
    ("native_group_norm", IMAGE + 9, normal(4), normal(4), 2, 4, 61 * 90, 2, 1e-5),
    ("_native_batch_norm_legit.no_stats", IMAGE + 9, normal(4), normal(4), True, 0.1, 1e-5),
    ("convolution_backward", normal(2, 6, 9), normal(2, 4, 17), normal(6, 2, 3), None, *STRIDED),
]


@pytest.mark.parametrize("arguments", COMPUTED_CALLS, ids=lambda arguments: arguments[0])
def test_error_scales_excuse_pytorchs_float32_but_not_a_small_error(torch, arguments):
    def as_torch(value):
        if isinstance(value, list):
            return [as_torch(item) for item in value]
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    name, *args = arguments
    results = getattr(torch.ops.aten, name.partition(".")[0])(*as_torch(args)), call(name, *args)
    theirs, ours = (each if isinstance(each, tuple) else [each] for each in results)
    with np.errstate(all="ignore"):
        scales = find(f"aten::{name}").error_scale(*args)
    for tensor, expected, scale in zip(theirs, ours, scales, strict=True):
        assert judge([tensor.numpy()], [expected], [scale]).problem is None
        assert judge([expected * 1.0005], [expected], [scale]).failed
