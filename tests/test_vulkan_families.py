"""Views, made-up operands, searches, windows and scatters in shaders, under validation."""

import numpy as np
import pytest
from vulkan_setup import any_bits, call, check, counting, data, load_ops, validated_device

import opforge
from opforge.checker.verdict.compare import same_bits
from opforge.core.errors import OpError, Unsupported

both_backends = pytest.mark.parametrize("backend", ["vulkan", "vulkan-texture"])
SMALL_BINDINGS = {"binding_range": 16_384, "binding_alignment": 256}


@pytest.fixture(scope="module", autouse=True)
def device():
    with validated_device() as device:
        yield device


def check_exactly(name, *args, backend="vulkan", **kwargs):
    got, expected = (opforge.call(name, *args, backend=b, **kwargs) for b in (backend, "reference"))
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    for ours, theirs in pairs:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def few(*shape, dtype="float32"):
    """Whole numbers with many ties, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def picks(size, *shape):
    return np.random.default_rng(shape).integers(0, size, shape)


# Views


@pytest.mark.parametrize("limits", [{}, SMALL_BINDINGS], ids=["whole", "split"])
def test_copies_of_views_that_run_backwards_or_overlap(device, limits):
    x = any_bits(3, 100, 96, dtype="float32")
    with device.restricted(**limits):
        for dims in ([2], [0, 1]):
            assert same_bits(call("flip", x, dims), np.flip(x, dims))
        check_exactly("reflection_pad2d", few(2, 70, 90), [3, 80, 5, 0])
        check_exactly("constant_pad_nd", few(70, 90), [2, -3, 1, 1], 0.1)
        check_exactly("as_strided_copy", few(70, 90).T, [50, 60], [3, 2], 7)


@both_backends
def test_a_formula_reads_and_writes_any_view(tmp_path, backend):
    rules = """out = new([4, 6], x.dtype)
shaped = reshape(out, [2, 3, 4])
back = flip(x, [0, 2])
slid = strided(flat(permute(x, [2, 1, 0])), [2, 3, 4], [5, 1, 2], 3)
wide = expand(slice(x, 1, 1, 1, 1), [2, 3, 4])"""
    entry = {"args": "x: f32[2, 3, 4]", "rules": rules, "map": "shaped = back + 32 * slid - wide"}
    x = few(2, 3, 4)
    i, j, k = np.indices(x.shape)
    expected = x[::-1, :, ::-1] + 32 * x.T.ravel()[3 + 5 * i + j + 2 * k] - x[:, 1:2]
    got = load_ops(tmp_path, {"my::op": entry}).call("my::op", x, backend=backend)
    np.testing.assert_array_equal(got, expected.reshape(4, 6))


def test_complex_tensors_are_viewed_in_buffers_only():
    z = (few(3, 5) + 1j * few(5, 3).T).astype(np.complex64)
    np.testing.assert_array_equal(call("_conj_physical", z), z.conj(), strict=True)
    with pytest.raises(Unsupported, match="complex"):
        opforge.call("_conj_physical", z, backend="vulkan-texture")


# Made-up operands


@both_backends
def test_thresholds_and_noise_have_the_bits_of_the_reference(device, backend):
    with device.restricted(**SMALL_BINDINGS):
        for diagonal in (-(2**40), -7, 0, 30, 2**40):
            check_exactly("tril", few(2, 90, 100), diagonal, backend=backend)
        check_exactly("rand", [3, 5, 700], seed=-(2**40) - 5, backend=backend)
    check_exactly("rand", [7, 5], dtype="float64", seed=3, backend=backend)


# Searches


@pytest.mark.parametrize("limits", [{}, SMALL_BINDINGS], ids=["whole", "split"])
def test_a_search_finds_the_first_extreme_or_nan(device, limits):
    x = few(3, 70_000)
    x[1, [69_000, 40_001]], x[2] = np.nan, -np.inf
    with device.restricted(**limits):
        check_exactly("max.dim", x, 1)
        check_exactly("max.dim", x.T[:9000].copy(), 0)
        check_exactly("max.dim", few(50, 7), 1)


def test_a_position_is_row_major_in_any_layout_and_exact(tmp_path):
    rules = "out = new([], i64)\nturned = permute(x, [1, 0])"
    entry = {"args": "x: Real[_, _]", "rules": rules}
    entry["reduce"] = {"over": "[0, 1]", "do": "out = ARGMIN(turned)"}
    x = np.ones((4099, 4099), np.int8)
    x[4097, 4096] = x[2, 4097] = 0
    position = load_ops(tmp_path, {"my::op": entry}).call("my::op", x, backend="vulkan")
    assert position == 4096 * 4099 + 4097  # odd, and past 2^24


# Windows


def test_windows_with_more_taps_than_the_loop_cap():
    check_exactly("_adaptive_avg_pool2d", few(2, 300, 256), [1, 2])
    x = few(1, 2, 70_000)
    check_exactly("avg_pool2d", x, [2, 69_000], [1, 500], [0, 100], False, True, 4)
    x[0, 1, [5, 300]], x[0, 0, 400] = np.nan, np.nan
    check_exactly("max_pool2d_with_indices", x, [2, 68_000], [1, 350], [1, 0])
    check("_upsample_bilinear2d_aa", data(1, 2, 40, 1500), [3, 2], False)


def test_a_long_mean_of_16_bit_floats_is_rounded_once():
    x = np.full((1, 200, 200), 60_000, np.float16)
    assert call("_adaptive_avg_pool2d", x, [1, 1]).item() == 60_000


def test_integer_windows_divide_towards_zero():
    x = few(2, 9, 9, dtype="int64") * 2**55
    check_exactly("avg_pool2d", x + 1, [3, 2], [2, 1], [1, 1], True, False)
    check_exactly("avg_pool2d", x + 1, [3, 3], [2, 2], [0, 0], False, True, -7)


WINDOWS = [
    ("max_pool2d_with_indices", few(3, 90, 80), [3, 3], [2, 1], [1, 1], [1, 2], True),
    ("max_pool2d_with_indices", few(1, 100, 200), [90, 2], [5, 9]),
    ("avg_pool2d", few(1, 1, 9000), [1, 4], [1, 2], [0, 2]),
    ("upsample_nearest2d.vec", few(2, 2, 50, 40), [77, 91], None),
    ("upsample_bilinear2d.vec", few(1, 2, 65, 33), [129, 65], True, None),
]


@pytest.mark.parametrize("arguments", WINDOWS, ids=lambda arguments: arguments[0])
def test_windows_past_the_binding_range_are_split(device, arguments):
    with device.restricted(**SMALL_BINDINGS), counting(device) as counts:
        check_exactly(*arguments)
    assert counts["dispatches"] > 2


def test_taps_that_no_binding_holds_are_unsupported(device):
    with device.restricted(**SMALL_BINDINGS), pytest.raises(Unsupported, match="apart"):
        call("avg_pool2d", few(1, 2, 5000), [2, 2])


# Scatters


@pytest.mark.parametrize("is_software", [True, False])
def test_a_scatter_is_a_plain_loop(device, monkeypatch, is_software):
    """A GPU takes more lanes to a line. The sums are inexact, so their order shows."""
    monkeypatch.setattr(device, "is_software", is_software)
    onto, index, source = data(50), picks(50, 70_000), data(70_000)
    summed, written = onto.copy(), onto.copy()
    np.add.at(summed, index, source)
    for place, value in zip(index, source, strict=True):
        written[place] = value
    with device.restricted(float64=False):  # in which so long a line would be summed
        assert same_bits(call("scatter_add", onto, 0, index, source), summed)
    assert same_bits(call("scatter.src", onto, 0, index, source), written)


@pytest.mark.parametrize("dim", [0, 1])
def test_scatters_past_the_binding_range_are_split(device, dim):
    onto = few(90, 110)
    with device.restricted(**SMALL_BINDINGS), counting(device) as counts:
        check_exactly("scatter_add", onto, dim, picks(onto.shape[dim], 80, 70), few(85, 75))
    assert counts["dispatches"] > 6


def test_narrow_scatters(device):
    index, ones = np.zeros(4096, np.int64), np.ones(4096, np.float16)
    assert call("scatter_add", ones[:2] * 0, 0, index, ones).tolist() == [4096, 0]
    assert call("scatter_add", np.zeros(2, bool), 0, index, ones > 0).view("u1").tolist() == [1, 0]
    with device.restricted(storage8=False, storage16=False):
        check_exactly("scatter.value", few(40, 30, dtype="int8"), 0, picks(40, 25, 29), 77)


def test_a_stray_index_made_on_the_device_is_refused(tmp_path):
    path = tmp_path / "stray.ops"
    path.write_text(
        "def main(x: f32[4], at: i64[2]):\n    return scatter.value(x, 0, add.Tensor(at, at), 1)\n"
    )
    with pytest.raises(OpError, match=r"stray\.ops:2:.*4"):
        opforge.program(path, backend="vulkan")(few(4), np.array([0, 2]))


@pytest.mark.slow
def test_gpu_assisted_validation_sees_no_stray_access():
    with validated_device("gpu") as device, device.restricted(**SMALL_BINDINGS):
        check_exactly(*WINDOWS[1])
        check_exactly("scatter_add", few(90, 110), 0, picks(90, 81, 71), few(85, 75))
        check_exactly("flip", few(70, 90), [0, 1])
