"""Matrix products and convolution, on every path and tile edge.

Most data here is small whole numbers. Their sums are exact in any order, so a result must equal
the reference exactly, and one dropped or repeated term shows.
"""

import itertools
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import opforge

both_backends = pytest.mark.parametrize("backend", ["cpu", "portable"])
LAYOUTS = ["dense", "transposed", "reversed", "spaced", "cropped", "repeated"]
BFLOAT16 = ml_dtypes.bfloat16
OTHER_DTYPES = [np.float16, BFLOAT16, np.float64, np.int64, np.int8]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw(rng, shape, dtype=np.float32, layout="dense"):
    def whole(sizes):
        return rng.integers(-3, 4, tuple(sizes)).astype(dtype)

    def with_poisoned_gaps(outer, view):
        inside = np.full(outer, np.nan if np.dtype(dtype).kind != "i" else 99, dtype)[view]
        inside[...] = whole(shape)
        return inside

    match layout:
        case "transposed":
            return whole(shape[::-1]).T
        case "reversed":
            return np.flip(whole(shape))
        case "spaced":
            return with_poisoned_gaps([*shape[:-1], 2 * shape[-1]], np.s_[..., ::2])
        case "cropped":
            return with_poisoned_gaps([n + 2 for n in shape], (slice(1, -1),) * len(shape))
        case "repeated":
            return np.broadcast_to(whole([*shape[:-1], 1]), shape)
    return whole(shape)


def assert_matches_reference(backend, op, *args):
    got = opforge.call(op, *args, backend=backend)
    with np.errstate(invalid="ignore"):
        expected = opforge.call(op, *args, backend="reference")
    call = [(a.shape, a.strides) if isinstance(a, np.ndarray) else a for a in args]
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), call
    if got.dtype.kind != "i":
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected, err_msg=str(call))


# Matrix products

# (M, K, N), each past a limit of the blocking or on a path of its own.
PRODUCTS = [
    (13, 21, 37),
    (14, 800, 49),  # several blocks of depth, and a column of dots
    (9, 70, 1100),  # several blocks of columns
    (400, 70, 20),  # several blocks of staged rows, and rows shared among threads
    (1, 603, 77),
    (1, 7, 17001),
    (77, 603, 1),
    (1, 9001, 1),
]


@both_backends
def test_every_tile_edge(backend, rng):
    for m, n in itertools.product(range(1, 15), [*range(1, 35), 47, 48, 49, 63, 64, 65, 72, 113]):
        k = int(rng.choice([1, 3, 4, 19, 131]))
        assert_matches_reference(backend, "mm", draw(rng, (m, k)), draw(rng, (k, n)))


@both_backends
@pytest.mark.parametrize(("m", "k", "n"), PRODUCTS)
def test_product_layouts(backend, rng, m, k, n):
    for left, right in itertools.product(LAYOUTS, repeat=2):
        a, b = draw(rng, (m, k), layout=left), draw(rng, (k, n), layout=right)
        assert_matches_reference(backend, "mm", a, b)


@both_backends
@pytest.mark.parametrize("dtype", OTHER_DTYPES)
def test_product_dtypes(backend, rng, dtype):
    for (m, k, n), layout in itertools.product(PRODUCTS, LAYOUTS[:3]):
        a, b = draw(rng, (m, k), dtype, layout), draw(rng, (k, n), dtype, layout)
        assert_matches_reference(backend, "mm", a, b)


@both_backends
@pytest.mark.parametrize("sizes", [(300, 4, 5, 3), (3, 50, 40, 70), (9, 1, 64, 1), (70, 1, 90, 33)])
def test_batches(backend, rng, sizes):
    batch, m, k, n = sizes
    for layout in LAYOUTS:
        a, b = draw(rng, (batch, m, k), layout=layout), draw(rng, (batch, k, n), layout=layout)
        assert_matches_reference(backend, "bmm", a, b)
    assert_matches_reference(backend, "bmm", a, np.broadcast_to(draw(rng, (k, n)), b.shape))


@pytest.mark.parametrize("m", [27, 32, 33, 38, 70])
def test_strips_pack_the_next_block(rng, m):
    """Blocks differ in depth and in width, and the last has a partial panel."""
    for (k, n), layout in zip([(790, 675), (70, 7600)], ["cropped", "dense"], strict=True):
        a, b = draw(rng, (2, m, k)), draw(rng, (2, k, n), layout=layout)
        np.testing.assert_array_equal(opforge.call("bmm", a, b), a @ b)


@both_backends
@pytest.mark.parametrize("added", [(), (1100,), (70, 1), (70, 1100)])
def test_each_part_of_a_product_gets_its_own_addends(backend, rng, added):
    a, b = draw(rng, (70, 9)), draw(rng, (9, 1100))
    c = np.asarray(draw(rng, added, layout="reversed"))
    got = opforge.call("addmm", c, a, b, beta=2, alpha=3, backend=backend)
    np.testing.assert_array_equal(got, 2 * c + 3 * (a @ b))


@both_backends
def test_empty_products(backend, rng):
    for batch, m, k, n in itertools.product([0, 2], repeat=4):
        assert_matches_reference(backend, "bmm", draw(rng, (batch, m, k)), draw(rng, (batch, k, n)))


@both_backends
def test_integer_products_wrap(backend, rng):
    a, b = (rng.integers(-(2**63), 2**63, shape) for shape in [(7, 40), (40, 9)])
    np.testing.assert_array_equal(opforge.call("mm", a, b, backend=backend), a @ b)


@both_backends
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 16), (4, 17)])
def test_long_sums_are_blocked(backend, m, n):
    """Added one by one in float32, these terms are off by more than 0.1%."""
    k = 2**18
    a, b = np.full((m, k), 0.1, np.float32), np.ones((k, n), np.float32)
    np.testing.assert_allclose(opforge.call("mm", a, b, backend=backend), 0.1 * k, rtol=5e-5)


@both_backends
def test_an_infinity_stays_in_its_row_and_column(backend, rng):
    a, b = draw(rng, (7, 70)), draw(rng, (70, 17))
    a[0, 69], b[69, 16] = np.inf, -np.inf
    assert_matches_reference(backend, "mm", a, b)


@pytest.mark.parametrize(("left", "right"), [(-130, 100), (100, -130), (-65, -65)])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_bfloat16_keeps_denormal_terms_and_sums(rng, left, right, layout):
    """The instructions for bfloat16 take both for zero."""
    a, b = draw(rng, (9, 70), BFLOAT16), draw(rng, (70, 83), BFLOAT16, layout)
    a[:, 69] = a[8] = b[69] = b[:, 82] = 0
    a[8, 69], b[69, 82] = 2.0**left, 2.0**right
    assert float(opforge.call("mm", a, b)[8, 82]) == 2.0 ** (left + right)
    assert_matches_reference("cpu", "mm", a, b)


def test_an_odd_depth_of_bfloat16_takes_in_no_neighbour(rng):
    a, b = (draw(rng, shape, BFLOAT16) for shape in [(7, 66), (20, 66)])
    a[:, 65] = b[:, 65] = np.inf
    assert_matches_reference("cpu", "mm", a[:, :65], b[:, :65].T)


@pytest.mark.parametrize(("dtype", "term"), [(np.int8, -128), (np.uint8, 255)])
@pytest.mark.parametrize("m", [1, 3])
def test_sums_of_bytes_wrap_in_int32(dtype, term, m):
    k = 140_001
    a, b = np.full((m, k), term, dtype), np.full((k, 2), -128, np.int8)
    expected = np.full((m, 2), -128 * term * k).astype(np.int32)
    np.testing.assert_array_equal(opforge.call("_int_mm", a, b), expected)


# Convolution


def conv(input, weight, stride=1, padding=0, dilation=1, groups=1, transposed=False, extra=0):
    """Shapes, and the arguments after the bias."""
    steps = [stride, padding, dilation, extra]
    steps = [n if isinstance(n, list) else [n] * (len(input) - 2) for n in steps]
    return input, weight, [*steps[:3], transposed, steps[3], groups]


def draw_conv(rng, case, dtype=np.float32, layout="dense", bias=True):
    input, weight, options = case
    channels = weight[1] * options[5] if options[3] else weight[0]
    biases = draw(rng, (channels,), dtype, layout) if bias else None
    return [draw(rng, input, dtype, layout), draw(rng, weight, dtype, layout), biases, *options]


HUGE = 2**59
CONVOLUTIONS = {
    "pointwise 7x7": conv((2, 400, 7, 7), (70, 400, 1, 1)),
    "pointwise 14x14, grouped": conv((1, 140, 14, 14), (26, 70, 1, 1), groups=2),
    "pointwise 1x1": conv((3, 50, 1, 1), (9, 50, 1, 1)),
    "pointwise 3d": conv((1, 5, 9, 10, 11), (7, 5, 1, 1, 1)),
    "pointwise, strided": conv((1, 9, 21, 21), (5, 9, 1, 1), stride=2),
    "pointwise, padded": conv((1, 9, 6, 6), (5, 9, 1, 1), padding=1),
    "3x3, depth in blocks": conv((1, 50, 15, 15), (10, 50, 3, 3), padding=1),
    "3x3, stride 2": conv((2, 3, 50, 75), (8, 3, 3, 3), stride=2, padding=1),
    "patches": conv((1, 3, 24, 40), (7, 3, 4, 4), stride=4),
    "stem": conv((2, 3, 30, 71), (5, 3, 7, 7), stride=2, padding=3),
    "stem, even window": conv((1, 4, 19, 50), (4, 2, 3, 4), [1, 2], [0, 8], groups=2),
    "1d, window deeper than a block": conv((1, 2, 600), (3, 2, 450), padding=9),
    "a column": conv((1, 4, 40, 1), (5, 4, 3, 1), padding=[1, 0]),
    "3d": conv((2, 4, 6, 7, 19), (6, 2, 2, 3, 3), [2, 1, 3], [1, 0, 4], [1, 2, 2], groups=2),
    "huge stride": conv((1, 2, 5, 9), (4, 2, 2, 2), stride=HUGE),
    "depthwise 3x3, many planes": conv((2, 300, 7, 7), (300, 1, 3, 3), padding=1, groups=300),
    "depthwise 3x3, bands": conv((1, 3, 70, 90), (3, 1, 3, 3), padding=1, groups=3),
    "depthwise 3x3, stride 2": conv((1, 4, 71, 90), (8, 1, 3, 3), 2, [2, 1], groups=4),
    "depthwise 5x5": conv((2, 20, 19, 19), (40, 1, 5, 5), padding=2, groups=20),
    "depthwise 7x7, stride 2": conv((1, 3, 150, 90), (3, 1, 7, 7), 2, 3, groups=3),
    "depthwise, dilated": conv((1, 3, 20, 30), (3, 1, 3, 3), [1, 3], 4, 4, groups=3),
    "depthwise, wide": conv((1, 2, 4, 1100), (2, 1, 2, 3), padding=1, groups=2),
    "depthwise 1d": conv((2, 5, 1300), (5, 1, 4), padding=3, groups=5),
    "depthwise 3d": conv((1, 3, 5, 6, 9), (3, 1, 3, 3, 3), [2, 1, 1], 1, groups=3),
    "depthwise, too strided to stage": conv((1, 3, 30, 30), (3, 1, 2, 2), 9, groups=3),
    "transposed": conv((2, 6, 19, 21), (6, 4, 4, 4), 2, 1, groups=2, transposed=True, extra=1),
    "transposed, many channels": conv((1, 200, 4, 5), (200, 50, 3, 3), transposed=True),
    "transposed, many taps": conv((1, 3, 6, 20), (3, 2, 5, 5), 1, 2, 2, transposed=True),
    "transposed 1d": conv((1, 2, 500), (2, 3, 2), 3, transposed=True, extra=2),
    "transposed 3d": conv((1, 2, 3, 4, 5), (2, 3, 3, 2, 2), [2, 3, 1], 1, transposed=True),
    "transposed depthwise": conv((1, 5, 9, 33), (5, 2, 3, 3), 2, 1, groups=5, transposed=True),
    "transposed depthwise, stride 1": conv((2, 5, 9, 13), (5, 1, 3, 5), 1, [2, 1], 1, 5, True),
    "transposed, in boxes": conv((1, 3, 20, 70), (3, 2, 4, 3), 2, 1, transposed=True),
    "transposed, in depth": conv((1, 260, 2, 3), (260, 5, 2, 2), 2, transposed=True),
    "transposed, taps far apart": conv((1, 2, 60, 70), (2, 2, 2, 2), 1, 9, 40, transposed=True),
    "no images": conv((0, 2, 5, 5), (3, 2, 3, 3)),
}


@both_backends
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_layouts(backend, rng, name):
    for layout, bias in [("dense", False), *((layout, True) for layout in LAYOUTS)]:
        args = draw_conv(rng, CONVOLUTIONS[name], layout=layout, bias=bias)
        assert_matches_reference(backend, "convolution", *args)


@both_backends
@pytest.mark.parametrize("dtype", OTHER_DTYPES[:4])
def test_convolution_dtypes(backend, rng, dtype):
    for case in CONVOLUTIONS.values():
        assert_matches_reference(backend, "convolution", *draw_conv(rng, case, dtype))


@pytest.mark.parametrize(("window", "groups"), [(3, 6), (5, 6), (3, 1)])
def test_every_image_width(rng, window, groups):
    for width, stride, padding in itertools.product(range(1, 37), [1, 2], [0, 1, 2]):
        if width + 2 * padding >= window:
            input, weight = (1, 6, 5 + width % 7, width), (6, 6 // groups, window, window)
            args = draw_conv(rng, conv(input, weight, stride, padding, groups=groups))
            assert_matches_reference("cpu", "convolution", *args)


@both_backends
@pytest.mark.parametrize("groups", [1, 2])
def test_huge_steps_leave_only_the_middle_tap(backend, rng, groups):
    x, w = draw(rng, (1, 2, 3)), draw(rng, (2, 2 // groups, 3))

    def run(weight, *steps, **options):
        options = conv(x.shape, weight.shape, *steps, groups=groups, **options)[2]
        return opforge.call("convolution", x, weight, None, *options, backend=backend)

    for transposed in [False, True]:
        middle = run(w[..., 1:2], transposed=transposed)
        assert middle.any()
        np.testing.assert_array_equal(run(w, 1, HUGE, HUGE, transposed=transposed), middle)


@both_backends
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_an_infinite_input_reaches_only_its_windows(backend, rng, name):
    args = draw_conv(rng, CONVOLUTIONS[name])
    args[0][:, 1, ..., -1] = np.inf
    assert_matches_reference(backend, "convolution", *args)


@both_backends
@pytest.mark.parametrize("channels", [1, 3])
def test_transposing_invents_no_nan(backend, channels):
    x, w = np.ones((1, channels, 20), np.float32), np.full((channels, 1, 1), np.inf, np.float32)
    options = conv(x.shape, w.shape, stride=2, transposed=True)[2]
    out = opforge.call("convolution", x, w, None, *options, backend=backend)
    assert out[0, 0].tolist() == [np.inf, 0] * 19 + [np.inf]


@pytest.mark.parametrize(
    "name", ["pointwise 7x7", "stem", "depthwise 5x5", "transposed, many taps"]
)
def test_a_large_bias_swallows_no_small_terms(rng, name):
    x, w, bias, *options = draw_conv(rng, CONVOLUTIONS[name])
    args = [np.ones_like(x), np.full_like(w, 0.125), np.full_like(bias, 2**23), *options]
    expected = opforge.call("convolution", *args, backend="reference")
    np.testing.assert_allclose(opforge.call("convolution", *args), expected, rtol=0, atol=1)


def test_a_mirrored_infinity_meets_no_padding(rng):
    args = draw_conv(rng, CONVOLUTIONS["transposed depthwise, stride 1"])
    args[1][-1, 0, -1, -1] = np.inf
    assert_matches_reference("cpu", "convolution", *args)


@pytest.mark.parametrize("groups", [1, 4])
def test_weight_gradients_over_several_blocks(rng, groups):
    for width, stride, padding, window in itertools.product([7, 17, 35], [1, 2], [0, 1], [1, 3]):
        x, w = draw(rng, (3, 4, 19, width)), draw(rng, (4, 4 // groups, window, window))
        options = conv(x.shape, w.shape, stride, padding, groups=groups)[2]
        grad = draw(rng, opforge.call("convolution", x, w, None, *options).shape)
        args = ["convolution_backward", grad, x, w, [4], *options, [True] * 3]
        expected = opforge.call(*args, backend="reference")
        for ours, theirs in zip(opforge.call(*args), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)


# Winograd's transform, which is also exact on whole numbers

WINOGRAD = {
    "odd sizes, grouped": conv((2, 262, 13, 11), (38, 131, 3, 3), padding=1, groups=2),
    "several patches": conv((1, 128, 31, 37), (16, 128, 3, 3), padding=[0, 2]),
    "wide": conv((1, 128, 4, 403), (16, 128, 3, 3), padding=1),
    "parts that span narrow images": conv((3, 128, 75, 4), (16, 128, 3, 3), padding=1),
    "many channels": conv((1, 134, 14, 14), (135, 134, 3, 3), padding=1),
    "transposed": conv(
        (1, 258, 12, 13), (258, 17, 3, 3), padding=[0, 1], groups=2, transposed=True
    ),
}


def draw_winograd(rng, name, layout="dense"):
    args = draw_conv(rng, WINOGRAD[name], layout=layout)
    args[1] = np.ascontiguousarray(args[1])
    return args


@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd_layouts(rng, name):
    for layout in LAYOUTS:
        assert_matches_reference("cpu", "convolution", *draw_winograd(rng, name, layout))


def draw_normal(rng, name):
    x, w, _, *options = draw_winograd(rng, name)
    return *(rng.standard_normal(a.shape, np.float32) for a in (x, w)), options


@pytest.mark.parametrize("name", WINOGRAD)
def test_ordinary_data_takes_winograd(rng, name):
    """A NaN turns the whole call to the direct path, which rounds the other outputs differently."""
    x, w, options = draw_normal(rng, name)
    fast = opforge.call("convolution", x, w, None, *options)
    x[-1, -1, -1, -1] = np.nan
    direct = opforge.call("convolution", x, w, None, *options)
    assert np.mean(fast != direct) > 0.5
    assert np.nanmax(np.abs(fast - direct)) < 1e-4


def test_transposed_winograd_keeps_an_infinite_weight_off_the_edges(rng):
    args = draw_winograd(rng, "transposed")
    args[1][-1, 0, -1, -1] = np.inf
    assert_matches_reference("cpu", "convolution", *args)


def one_in(rng, odds, like):
    return rng.integers(odds, size=like.shape) == 0


SPOILERS = {
    "nothing": lambda rng, x, w: (x, w),
    "relu": lambda rng, x, w: (np.maximum(x, 0), w),
    "spikes": lambda rng, x, w: (np.where(one_in(rng, 2000, x), 1e6, x), w),
    "sparse input": lambda rng, x, w: (x * one_in(rng, 300, x), w),
    "pruned weights": lambda rng, x, w: (x * one_in(rng, 10, x), w * one_in(rng, 50, w)),
    "masked taps": lambda rng, x, w: (x, w * np.array([[1], [0], [0]])),
    "infinite input": lambda rng, x, w: (np.where(one_in(rng, 5000, x), np.inf, x), w),
    "infinite weight": lambda rng, x, w: (x, np.where(one_in(rng, 9000, w), np.inf, w)),
    "huge input": lambda rng, x, w: (np.sign(x) * 3e38, w * 1e-9),
    "huge weights": lambda rng, x, w: (x * 1e-9, np.sign(w) * 3e38),
    "tiny spikes": lambda rng, x, w: (x * one_in(rng, 300, x) * 1e-25, w),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_winograd_keeps_the_accuracy_of_a_direct_sum(rng, spoiler):
    *tensors, options = draw_normal(rng, "many channels")
    x, w = (a.astype(np.float32) for a in SPOILERS[spoiler](rng, *tensors))
    got = opforge.call("convolution", x, w, None, *options)
    with np.errstate(invalid="ignore"):
        expected, size = (
            opforge.call("convolution", *pair, None, *options, backend="reference")
            for pair in [(x, w), (np.abs(x), np.abs(w))]
        )
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    # No more than `opforge check` allows a sum of so many terms.
    magnitude = size[finite] + np.abs(expected[finite]) * (w[0].size / 40)
    assert np.all(np.abs(got[finite] - expected[finite]) <= 6 * 2.0**-23 * magnitude)


# Other thread counts and vector widths, each in a process of its own


def all_calls(rng):
    for (m, k, n), layout in itertools.product(
        [*PRODUCTS, (1, 300, 500), (40, 790, 675)], LAYOUTS[:2]
    ):
        yield "mm", [draw(rng, (m, k)), draw(rng, (k, n), layout=layout)]
    for case in CONVOLUTIONS.values():
        yield "convolution", draw_conv(rng, case)
    for name in WINOGRAD:
        yield "convolution", draw_winograd(rng, name)


def bfloat16_products(rng):
    """Their sums nearly cancel, so that 16 bits show their order. The second has a denormal."""
    a, b = (rng.standard_normal(shape).astype(BFLOAT16) for shape in [(60, 400), (400, 300)])
    a, b = np.hstack([a, a]), np.vstack([b, -b])
    a[:, [399, 799]] = 0
    yield opforge.call("mm", a, b).view(np.uint16)
    a[59, 399] = 2.0**-130
    yield opforge.call("mm", a, b).view(np.uint16)


def run_elsewhere(path, divisor, **environment):
    command = [sys.executable, __file__, str(path), str(divisor)]
    subprocess.run(command, env=os.environ | environment, check=True)
    with np.load(path) as results:
        return list(results.values())


def test_thread_counts_give_the_same_bits(tmp_path):
    runs = [run_elsewhere(tmp_path / f"{n}.npz", 7, OPFORGE_THREADS=str(n)) for n in [1, 2, 5]]
    for alone, *shared in zip(*runs, strict=True):
        assert all(result.tobytes() == alone.tobytes() for result in shared)


@pytest.mark.parametrize("width", [16, 64])
@pytest.mark.slow
def test_vector_widths(tmp_path, require_tool, width):
    compiler = f"{require_tool('cc')} -DOF_VECTOR_BYTES={width} -Wno-psabi"
    results = run_elsewhere(tmp_path / "results.npz", 1, CC=compiler)
    for got, (op, args) in zip(results, all_calls(np.random.default_rng(0)), strict=True):
        np.testing.assert_array_equal(got, opforge.call(op, *args, backend="reference"))


if __name__ == "__main__":
    # Dividing by 7 makes the sums inexact, so that their order shows.
    calls, divisor = all_calls(np.random.default_rng(0)), int(sys.argv[2])
    results = [opforge.call(op, a / divisor, *rest) for op, (a, *rest) in calls]
    narrow = bfloat16_products(np.random.default_rng(0)) if divisor > 1 else ()
    np.savez(sys.argv[1], *results, *narrow)
