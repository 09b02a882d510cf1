"""The references against answers worked out on paper or with plain loops."""

import itertools
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from opforge.checker.verdict.compare import compare
from opforge.checker.verdict.oracle import rounded_bounds
from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.dtypes import ALL
from opforge.runner import references
from opforge.runner.catalog import load_catalog
from opforge.runner.references import find, number_tensor
from opforge.runner.references.numbers import convert, promote
from opforge.runner.references.table import REFERENCES, reference

FOLDER = Path(references.__file__).parent
REMAP = "fbgemm::remap_indices_update_utils"


def judge(got, expected, scales):
    return compare(got, expected, bounds=rounded_bounds(expected, scales))


def call(name, *args, **kwargs):
    with np.errstate(all="ignore"):
        return find(name if "::" in name else f"aten::{name}").function(*args, **kwargs)


def same(got, values, dtype):
    assert_array_equal(got, np.array(values, dtype), strict=True)


def test_every_op_has_a_reference_and_every_reference_an_op():
    assert find("aten::no_such_op") is None
    assert set(REFERENCES) == set(load_catalog().names)


def test_every_module_with_references_is_a_topic():
    registers = re.compile(r"^ *@?reference\(", re.MULTILINE).search
    modules = {path.stem for path in FOLDER.glob("*.py") if registers(path.read_text())}
    assert modules == set(references.TOPICS)


def test_a_second_reference_for_an_op_is_refused():
    find("aten::tanh")
    with pytest.raises(ValueError, match="aten::tanh has two references"):
        reference("tanh")(np.tanh)


def test_promotion_is_pytorchs(torch):
    operands = [(number, number) for number in (True, 3, 2.5)] + [
        (np.zeros(shape, dtype), torch.zeros(shape, dtype=getattr(torch, name)))
        for name, dtype in NUMPY_DTYPES.items()
        if name in ALL
        for shape in [(), (2,)]
    ]
    for (a, torch_a), (b, torch_b) in itertools.product(operands, repeat=2):
        assert f"torch.{promote(a, b)}" == str(torch.result_type(torch_a, torch_b)), (a, b)


def test_a_number_keeps_its_exact_value_but_does_not_widen_the_result():
    tenth = number_tensor(0.1)
    assert (tenth.shape, tenth.dtype) == ((), np.float32)
    same(call("mul.Tensor", np.ones(1), tenth), [0.1], np.float64)
    same(call("mul.Tensor", np.ones((), np.float16), tenth), 0.1, np.float16)
    same(call("mul.Tensor", np.ones(1, np.int8), tenth), [0.1], np.float32)
    assert (np.ones(1) * tenth)[0] == np.where([True], tenth, np.ones(1))[0] == 0.1


def test_a_number_beyond_float16_is_not_rounded_before_it_is_used():
    same(call("mul.Scalar", np.array([2.0**-10], np.float16), 2.0**20), [1024], np.float16)


def test_a_comparison_rounds_its_number():
    same(call("eq.Scalar", np.array([0.1], bfloat16), 0.1), [True], bool)


def test_integers_are_exact_and_wrap():
    big = np.array([2**62 + 1], np.int64)
    same(call("add.Tensor", big, big, alpha=1), [-(2**63) + 2], np.int64)
    same(call("mm", big[None], np.ones((1, 1), np.int64)), [[2**62 + 1]], np.int64)
    same(call("sum.dim_IntList", np.full(3, 100, np.int8), None, False, dtype=None), 300, np.int64)
    same(call("arange.start_step", 2**62, 2**62 + 2, 1, dtype=None), [2**62, 2**62 + 1], np.int64)


def test_floats_become_integers_towards_zero_and_saturate():
    floats = np.array([-1.9, 1.9, np.nan, 1e30, -np.inf])
    same(convert(floats, np.dtype(np.int64)), [-1, 1, 0, 2**63 - 1, -(2**63)], np.int64)


def test_sums_do_not_lose_small_terms():
    terms = np.array([2.0**24, 1, 1, -(2.0**24)], np.float32)
    same(call("sum.dim_IntList", terms, [], False, dtype=None), 2, np.float32)


@pytest.mark.parametrize(
    ("approximate", "at_one", "at_minus_ten"),
    [("none", 0.8413447460685429, -7.6198530e-23), ("tanh", 0.8411919906082768, -1.2040924e-37)],
)
def test_gelu_keeps_its_digits_in_the_tail(approximate, at_one, at_minus_ten):
    got = call("gelu", np.array([1.0, -10.0]), approximate=approximate)
    assert_allclose(got, [at_one, at_minus_ten], rtol=1e-7)


def test_softmax_of_huge_and_masked_entries():
    rows = np.array([[1e30, 1e30], [-np.inf, 0], [-np.inf, -np.inf]], np.float32)
    same(call("_softmax", rows, -1, False), [[0.5, 0.5], [0, 1], [np.nan, np.nan]], np.float32)


def test_addmm_does_not_read_a_term_whose_factor_is_zero():
    nan, two = np.full((1, 1), np.nan), np.full((1, 1), 2.0)
    same(call("addmm", nan, two, two, beta=0, alpha=3), [[12]], np.float64)
    same(call("addmm", two, nan, two, beta=3, alpha=0), [[6]], np.float64)


def test_split_broadcasts_and_converts_into_the_buffers():
    out = [np.zeros((2, 4), np.float32), np.zeros((2, 2), np.int32)]
    got = call("split_with_sizes_copy.out", np.arange(6).reshape(2, 3), [1, 2], -1, out=out)
    assert got[0] is out[0] and got[1] is out[1]
    same(out[0], [[0, 0, 0, 0], [3, 3, 3, 3]], np.float32)
    same(out[1], [[1, 2], [4, 5]], np.int32)


def convolve_by_loops(x, weight, stride, padding, dilation, transposed, groups, shape):
    out = np.zeros(shape, np.int64)
    small, large = (x, out) if transposed else (out, x)
    for n, a, *position in np.ndindex(small.shape):
        for b, *tap in np.ndindex(weight.shape[1:]):
            at = np.multiply(position, stride) - padding + np.multiply(tap, dilation)
            if (at >= 0).all() and (at < large.shape[2:]).all():
                here = (n, a, *position)
                there = (n, a // (len(weight) // groups) * weight.shape[1] + b, *at)
                source, target = (here, there) if transposed else (there, here)
                out[target] += weight[a, b, *tap] * x[source]
    return out


@pytest.mark.parametrize(
    ("image", "kernel", "geometry", "groups", "shape"),
    [
        ((2, 3, 7), (2, 3, 3), ([2], [1], [1], False, [0]), 1, (2, 2, 4)),
        ((1, 4, 5, 6), (6, 2, 2, 3), ([1, 2], [2, 0], [2, 1], False, [0]), 2, (1, 6, 7, 2)),
        ((1, 3, 4, 4), (3, 1, 3, 3), ([1], [1], [1], False, [0]), 3, (1, 3, 4, 4)),
        ((1, 4, 3, 2), (4, 3, 2, 3), ([2, 3], [1, 0], [1, 2], True, [1, 2]), 2, (1, 6, 5, 10)),
        ((1, 1, 2, 2, 2), (1, 2, 2, 1, 2), ([2], [0], [1], True, [0]), 1, (1, 2, 4, 3, 4)),
    ],
)
def test_convolution_equals_plain_loops(image, kernel, geometry, groups, shape):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.integers(-9, 10, size) for size in (image, kernel, shape[1]))
    expected = convolve_by_loops(x, weight, *geometry[:4], groups, shape)
    expected += bias.reshape(-1, *[1] * (len(shape) - 2))
    same(call("convolution", x, weight, bias, *geometry, groups), expected, np.int64)


def remap_calls(count):
    return [find(REMAP).sample(np.random.default_rng(seed)) for seed in range(count)]


def remap_by_loops(a):
    values, row_util = a["values"].tolist(), a["row_util"].copy()
    if len(a["buffer_offsets"]) <= 1 or not values:
        return values, row_util
    due = a["iter"] < 10 or a["iter"] in (18, 37, 56, 75, 94) or a["iter"] % 39 == 38
    for f, (start, count) in enumerate(
        zip(a["feature_offsets"], a["feature_lengths"], strict=True)
    ):
        if count == 0:
            continue
        base = a["buffer_offsets"][a["buffer_idx"][f]]
        if due if a["update_util"] is None else a["update_util"]:
            full = a["full_values_list"]
            for v, uses in Counter(full[f] if full else values[start : start + count]).items():
                row_util[base + v] += np.float32(uses)
        for i in range(start, start + count):
            values[i] = a["address_lookup"][base + values[i]]
    return values, row_util


def test_remap_equals_plain_loops():
    for arguments in remap_calls(200):
        values, row_util = remap_by_loops(arguments)
        assert call(REMAP, **arguments) is arguments["values"]
        assert arguments["values"].tolist() == values
        same(arguments["row_util"], row_util, np.float32)


def test_remap_samples_are_valid_and_varied():
    op, seen = load_catalog().op(REMAP), Counter()
    for a in remap_calls(200):
        op.plan(a)
        live = a["feature_lengths"] > 0
        traits = {
            "int32": a["values"].dtype == np.int32,
            "int64": a["values"].dtype == np.int64,
            "junk in an empty feature": (a["buffer_idx"][~live] < 0).any(),
            "unordered": (np.diff(a["feature_offsets"][live]) < 0).any(),
            "shared table": len(set(a["buffer_idx"][live])) < live.sum(),
            "full values": a["full_values_list"] is not None,
            "gap": a["feature_lengths"].sum() < a["values"].size,
            "no tables": a["buffer_offsets"].size <= 1,
            "no values": a["values"].size == 0,
        }
        seen.update({trait: int(present) for trait, present in traits.items()})
    assert min(seen.values()) >= 2, seen
    assert seen["no tables"] + seen["no values"] < 40


def test_layer_norm_returns_its_statistics_in_the_dtype_of_its_parameters():
    x, weight = np.array([[1, 3]], np.float16), np.array([2, 4], np.float32)
    out, mean, rstd = call("native_layer_norm", x, [2], weight, None, 3.0)
    same(out, [[-1, 2]], np.float16)
    same(mean, [[2]], np.float32)
    same(rstd, [[1 / math.sqrt(1 + 3)]], np.float32)


def floats(*values):
    return np.array(values, np.float32)


def test_rounded_division_of_floats_follows_the_steps_of_its_precision():
    same(call("floor_divide", np.ones(1), number_tensor(0.1)), [9], np.float64)
    same(call("div.Scalar_mode", floats(1), 0.1, rounding_mode="floor"), [9], np.float32)
    same(call("div.Scalar_mode", floats(1), 0.1, rounding_mode="trunc"), [10], np.float32)


def test_integer_division_is_exact_and_wraps():
    a, b = np.array([-7, 7, 2**62 + 1, -(2**63)]), np.array([2, -2, 1, -1])
    truncated = call("div.Tensor_mode", a, b, rounding_mode="trunc")
    same(truncated, [-3, -3, 2**62 + 1, -(2**63)], np.int64)
    same(call("floor_divide", a, b), [-4, -4, 2**62 + 1, -(2**63)], np.int64)
    same(call("fmod.Tensor", a, b), [-1, 1, 0, 0], np.int64)
    same(call("remainder.Tensor", a, b), [1, -1, 0, 0], np.int64)


def test_negative_integer_powers_are_zero_unless_the_base_is_one_or_minus_one():
    bases, exponents = np.array([[2], [1], [-1], [0]], np.int8), np.array([-3, -2], np.int8)
    same(call("pow.Tensor_Tensor", bases, exponents), [[0, 0], [1, 1], [-1, 1], [0, 0]], np.int8)


def test_a_shift_outside_the_width_leaves_only_the_sign():
    x, counts = np.array([[5], [-5]], np.int8), np.array([-1, 8, 1], np.int8)
    same(call("bitwise_left_shift.Tensor", x, counts), [[0, 0, 10], [0, 0, -10]], np.int8)
    same(call("bitwise_right_shift.Tensor", x, counts), [[0, 0, 2], [-1, -1, -3]], np.int8)


def test_no_dims_means_all_of_them_except_for_any():
    x = np.array([[0, 2], [0, 0]], np.uint8)
    same(call("amax", x, [], False), 2, np.uint8)
    same(call("any.dims", x, [], False), [[0, 1], [0, 0]], np.uint8)
    same(call("any.dims", x, None, True), [[1]], np.uint8)


@pytest.mark.parametrize(
    ("values", "correction", "expected"),
    [((1, 3), None, 2), ((1, 3), 0, 1), ((1, 3), 5, np.inf), ((1,), 1, np.nan), ((), -1, np.nan)],
)
def test_variance_and_its_degrees_of_freedom(values, correction, expected):
    got = call("var.correction", floats(*values), None, correction=correction, keepdim=False)
    same(got, expected, np.float32)


def sum_in_order(x):
    return np.cumsum(x, -1, x.dtype)[..., -1]


def two_pass_variance(x):
    mean = sum_in_order(x) / x.shape[-1]
    return sum_in_order(np.square(x - mean[..., None])) / (x.shape[-1] - 1)


def running_variance(x):
    mean, squares = np.zeros((2, len(x)), x.dtype)
    for seen, column in enumerate(x.T, 1):
        step = column - mean
        mean += step / seen
        squares += step * (column - mean)
    return squares / (x.shape[-1] - 1)


def plain_log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(sum_in_order(np.exp(shifted)))[..., None]


def plain_glu(x):
    value, gate = np.split(x, 2, -1)
    return value * (1 / (1 + np.exp(-gate)))


def plain_elu(x):
    return np.where(x > 0, x * 0.3, np.expm1(x * -1.7) * 1.1 * 0.3)


# The op, its other arguments, a kernel in float32, and the centre and spread of its input.
FLOAT32_KERNELS = [
    ("var.dim", ([-1], True, False), {}, two_pass_variance, 0, 1),
    ("var.dim", ([-1], True, False), {}, two_pass_variance, 100, 1),
    ("var.dim", ([-1], True, False), {}, running_variance, 100, 1),
    ("prod.dim_int", (-1, False), {"dtype": None}, lambda x: np.cumprod(x, -1)[:, -1], 1, 0.01),
    ("_log_softmax", (-1, False), {}, plain_log_softmax, 0, 20),
    ("logit", (None,), {}, lambda x: np.log(x / (1 - x)), 0.5, 0.01),
    ("elu", (1.1, 0.3, -1.7), {}, plain_elu, -20, 5),
    ("glu", (-1,), {}, plain_glu, 0, 50),
]


@pytest.mark.parametrize("length", [2, 10, 3000])
@pytest.mark.parametrize(("name", "args", "kwargs", "kernel", "centre", "spread"), FLOAT32_KERNELS)
def test_error_scales_excuse_rounding_but_not_a_small_error(
    name, args, kwargs, kernel, centre, spread, length
):
    x = np.random.default_rng(0).normal(centre, spread, (100, length)).astype(np.float32)
    expected = [call(name, x, *args, **kwargs)]
    with np.errstate(all="ignore"):
        got, scales = kernel(x), find(f"aten::{name}").error_scale(x, *args, **kwargs)
    assert judge([got], expected, scales).problem is None
    assert judge([got * 1.0005], expected, scales).failed


def test_a_variance_that_cancels_its_digits_is_caught():
    x = np.random.default_rng(0).normal(1000, 1, (20, 50)).astype(np.float32)
    cancelled = np.square(x).mean(-1) - np.square(x.mean(-1))
    scales = find("aten::var.dim").error_scale(x, [-1], False, False)
    assert judge([cancelled], [call("var.dim", x, [-1], False, False)], scales).failed


@pytest.mark.parametrize(
    ("x", "weight", "got", "is_right"),
    [
        (np.inf, 1e-45, np.nan, True),  # PyTorch's answer
        (np.inf, 1e-37, np.nan, False),
        (1e30, 1e-45, 0, True),
        (1e30, 1e-45, np.nan, False),
        (1e30, 1e-30, 0, False),
    ],
)
def test_a_batch_norms_gain_may_vanish_only_where_it_underflows(x, weight, got, is_right):
    name = "_native_batch_norm_legit_no_training"
    x, weight, mean, variance = (np.float32(v) for v in ([[x]], [weight], [0], [4]))
    args = x, weight, None, mean, variance, 0.0, 0.0
    expected, scales = call(name, *args)[:1], find(f"aten::{name}").error_scale(*args)[:1]
    assert judge([np.float32([[got]])], expected, scales).failed != is_right


@pytest.mark.parametrize(("gate", "is_right"), [(-95, True), (-80, False)])
def test_a_gate_that_underflows_may_turn_an_infinity_into_nan(gate, is_right):
    x = np.float32([np.inf, gate])
    scales = find("aten::glu").error_scale(x, 0)
    assert judge([np.float32([np.nan])], [call("glu", x, 0)], scales).failed != is_right


@pytest.mark.parametrize(("x", "is_right"), [(-1e-45, True), (-1e-30, False)])
def test_an_elu_that_underflows_may_turn_an_infinite_scale_into_nan(x, is_right):
    args = np.float32([x]), 1, -np.inf, 0.5
    scales = find("aten::elu").error_scale(*args)
    assert judge([np.float32([np.nan])], [call("elu", *args)], scales).failed != is_right


def test_equal_terms_added_to_a_large_start_may_all_round_one_way():
    start, term = np.float32([89]), np.float32(0.21229164)
    args = start, [np.zeros(34, np.int64)], np.array(term), True
    expected, scales = [call("index_put", *args)], find("aten::index_put").error_scale(*args)
    in_order = np.cumsum(np.float32([89] + 34 * [term]))[-1:]  # PyTorch's bits
    assert judge([in_order], expected, scales).ok
    assert judge([in_order * np.float32(1.00001)], expected, scales).failed
