"""Kinds of fault that users have met in kernel libraries, each ruled out on every backend.

The right values are worked out here, apart from the references.
"""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import opforge
from opforge.runner.backends import BACKENDS
from opforge.testing import COMPLETE, working_backend

INF, NAN = math.inf, math.nan
LOWEST = {np.int32: -(2**31), np.int64: -(2**63)}


class Judge:
    """Compares calls on one backend. Only an incomplete backend may lack some, and never all."""

    def __init__(self, backend):
        self.backend = working_backend(backend).name
        self.compared, self.lacked = 0, None

    def expects(self, expected, op, *args, rtol=0.0, result=0, **kwargs):
        try:
            got = opforge.call(op, *args, backend=self.backend, **kwargs)
        except opforge.Unsupported as error:
            assert self.backend not in COMPLETE
            self.lacked = str(error)
            return
        got, expected = got[result] if isinstance(got, tuple) else got, np.asarray(expected)
        assert (op, got.dtype, got.shape) == (op, expected.dtype, expected.shape)
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, expected, err_msg=op)
        else:
            np.testing.assert_allclose(got.astype("f8"), expected.astype("f8"), rtol, err_msg=op)
        self.compared += 1

    def refuses(self, words, op, *args, **kwargs):
        with pytest.raises(opforge.OpError, match=words):
            opforge.call(op, *args, backend=self.backend, **kwargs)
        self.compared += 1

    def finish(self):
        if not self.compared:
            pytest.skip(self.lacked)


def floats(*values):
    return np.array(values, np.float32)


def counting(*shape):
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def either_operand_may_expand(judge):
    pairs = [
        ((1, 5), (3, 1)),
        ((2, 3, 2, 4), (2, 1, 2, 4)),
        ((3, 3), (3, 1)),
        ((1, 1, 9), (5, 1, 1)),
    ]
    for first, second in pairs:
        a, b = counting(*first), 10 * counting(*second)
        for x, y in (a, b), (b, a):
            judge.expects(x - y, "sub.Tensor", x, y)
            judge.expects(x > y, "gt.Tensor", x, y)


def a_tensor_with_no_dims_is_one_element(judge):
    x = np.array(2.5, np.float32)
    judge.expects(x, "constant_pad_nd", x, [], 7)
    judge.expects(x, "flip", x, [0])
    judge.expects(x, "roll", x, [3])
    judge.expects(x, "cumsum", x, -1)
    judge.expects(np.int64(0), "argmax", x, 0)
    judge.expects(np.float32(1), "_softmax", x, -1, False)
    judge.expects(floats(2.5, 2.5), "repeat", x, [2])


def an_index_must_lie_inside_its_dim(judge):
    nothing, table = np.zeros((0, 3), np.float32), counting(4, 3)
    for source, stray in (nothing, 0), (table, -5), (table, 4):
        rows, cells = np.array([stray]), np.array([[stray]])
        judge.refuses(str(stray), "index_select", source, 0, rows)
        judge.refuses(str(stray), "gather", source, 0, cells)
        judge.refuses(str(stray), "embedding", source, rows)
        judge.refuses(str(stray), "index.Tensor", source, [rows])
        judge.refuses(str(stray), "index_put", source, [rows], floats(1))
        judge.refuses(str(stray), "scatter_add", source, 0, cells, counting(1, 1))
    judge.refuses("-1", "embedding", table, np.array([0, -1]))
    judge.refuses("-1", "scatter.value", table, 0, np.array([[-1]]), 1)


def negative_dims_count_from_the_end(judge):
    x = counting(2, 3, 4)
    for dim in -1, -2, -3:
        judge.expects(x.swapaxes(dim, 0), "transpose_copy.int", x, dim, -3)
        judge.expects(np.flip(x, dim), "flip", x, [dim])
        judge.expects(np.roll(x, 1, dim), "roll", x, [1], [dim])
        judge.expects(x.max(dim), "amax", x, [dim])
        judge.expects(np.expand_dims(x, dim), "unsqueeze_copy", x, dim)
    judge.refuses("-4 is out of range", "transpose_copy.int", x, -4, 0)


def negative_padding_crops(judge):
    row = floats(1, 2, 3, 4, 5)[None]
    judge.expects(floats(3, 4, 5, 9)[None], "constant_pad_nd", row, [-2, 1], 9)
    judge.expects(floats(3, 2, 1, 2)[None], "reflection_pad1d", row, [2, -3])
    judge.expects(floats(5, 4, 3, 2)[None], "reflection_pad1d", row, [-4, 3])
    judge.expects(floats(4, 5, 5, 5)[None], "replication_pad1d", row, [-3, 2])
    judge.expects(floats(1, 1)[None], "replication_pad1d", row, [3, -6])


def a_number_takes_the_dtype_of_the_tensor(judge):
    for dtype in bfloat16, np.float16:
        x = np.array([1, -3, 0.5], dtype)
        judge.expects(np.array([1.5, -4.5, 0.75], dtype), "mul.Scalar", x, 1.5)
        judge.expects(np.array([1.5, -4.5, 0.75], dtype), "mul.Tensor", x, 1.5)


def a_number_alone_is_a_float32(judge):
    judge.expects(True, "logical_not", 1e-50)
    judge.expects(False, "any", 1e-50)
    judge.expects(True, "isinf", 1e50)
    judge.expects(np.float32(0), "sign", 1e-50)
    for op, nearly_one in ("floor", 1 - 1e-9), ("trunc", 1 - 1e-9), ("ceil", 1 + 1e-9):
        judge.expects(np.float32(1), op, nearly_one)


def true_ranks_above_false(judge):
    # A true byte need not be 1.
    x = np.array([[0, 255, 0], [128, 0, 1]], np.uint8).view(bool)
    judge.expects([True, True], "max.dim", x, 1)
    judge.expects([1, 0], "max.dim", x, 1, result=1)
    judge.expects([0, 1], "min.dim", x, 1, result=1)
    judge.expects([True, True, True], "maximum", x[0], x[1])


def short_floats_are_summed_in_float32(judge):
    ones = np.ones((1, 1024), bfloat16)
    judge.expects(np.full((1, 1024), 2**-10, bfloat16), "_softmax", ones, 1, False)
    judge.expects(np.array([1024], bfloat16), "sum.dim_IntList", ones, [1])
    judge.expects(np.array([[1024]], bfloat16), "mm", ones, ones.T)
    judge.expects(np.arange(1, 1025).astype(bfloat16)[None], "cumsum", ones, 1)
    judge.expects(np.ones((1, 1, 1), bfloat16), "avg_pool2d", ones.reshape(1, 32, 32), 32)
    onto, zeros = np.zeros((1, 1), bfloat16), np.zeros((1, 1024), np.int64)
    judge.expects(np.array([[1024]], bfloat16), "scatter_add", onto, 1, zeros, ones)


def textbook_formulas_do_not_cancel(judge):
    for op, points in {
        "asinh": (-1e30, -1e8, -3e3, -1e-20),
        "expm1": (1e-20, -1e-7),
        "log1p": (1e-20, -1e-7),
        "tanh": (1e-20, -1e-4),
    }.items():
        expected = floats(*(getattr(math, op)(np.float32(x)) for x in points))
        judge.expects(expected, op, floats(*points), rtol=5e-7)


def saturating_functions_do_not_overflow(judge):
    x = floats(-1e10, -100, 100, 1e10)
    judge.expects(floats(0, 0, 100, 1e10), "gelu", x, approximate="tanh")
    judge.expects(floats(-1, -1, 1, 1), "tanh", x)
    judge.expects(floats(0, 0, 1), "_softmax", floats(-1e30, 1e3, 1e30), 0, False)


def norms_survive_the_largest_floats(judge):
    x, signs = floats(3e38, 3e38, -3e38, 3e38)[None], floats(1, 1, -3, 1)[None] / np.float32(3**0.5)
    judge.expects(signs, "native_layer_norm", x, [4], None, None, 1e-5, rtol=1e-6)
    judge.expects(signs, "native_group_norm", x, None, None, 1, 4, 1, 1, 1e-5, rtol=1e-6)
    judge.expects(
        signs.T, "_native_batch_norm_legit.no_stats", x.T, None, None, True, 0, 0, rtol=1e-6
    )


def a_constant_has_no_spread(judge):
    """Its mean is rounded, so its deviations are all alike, but not 0."""
    zeros = np.zeros((2, 77), np.float32)
    for value in 0.1, -3e20:  # from about 1e25, the square of that rounding overflows
        judge.expects(zeros[:, 0], "var.dim", zeros + value, [1])
        judge.expects(zeros[:, 0], "var_mean.correction", zeros + value, [1])
    for x in zeros + 0.1, zeros - 3e30:
        judge.expects(zeros, "native_layer_norm", x, [77], None, None, 1e-30)
        judge.expects(zeros, "native_group_norm", x, None, None, 2, 77, 1, 1, 1e-30)
        for eps in 0, 1e-30:
            op = "_native_batch_norm_legit.no_stats"
            judge.expects(zeros.T, op, x.T, None, None, True, 0, eps)


def long_float64_sums_do_not_drift(judge):
    """There is nothing wider to sum in. One term after another, these are off by 1e-12."""
    n, rtol = 70_001, 1e-13
    column = np.full((n, 2), 0.1)
    totals = np.arange(1, n + 1)[:, None] * column
    judge.expects(totals[-1], "sum.dim_IntList", column, [0], rtol=rtol)
    judge.expects(totals[-1:], "mm", np.ones((1, n)), column, rtol=rtol)
    judge.expects(column[None, :1], "_adaptive_avg_pool2d", column[None], [1, 2], rtol=rtol)
    judge.expects(totals, "cumsum", column, 0, rtol=rtol)
    judge.expects(totals.T, "cumsum", column.T.copy(), 1, rtol=rtol)


def nan_is_passed_on(judge):
    x = np.where(np.arange(19) % 9 == 0, NAN, 30).astype(np.float32)  # in the body and the tail
    for op in "erf", "tanh", "sigmoid":
        judge.expects(x / 30, op, x)
    judge.expects(x, "relu", x)
    judge.expects(np.float32(NAN), "amax", x[1:])
    judge.expects(np.int64(8), "argmin", x[1:])
    judge.expects(floats(NAN)[None, None], "max_pool2d_with_indices", x[None, None, 1:], [1, 18])


def extremes_start_from_infinity(judge):
    low = np.full((1, 2, 2), -INF, np.float32)
    judge.expects(np.float32(-INF), "amax", low)
    judge.expects(np.float32(INF), "amin", -low)
    judge.expects(low[:, 0], "max.dim", low, 1)
    judge.expects(low, "max_pool2d_with_indices", low, 3, 1, 1)
    judge.expects(low[..., :1], "topk", low, 1)


def remainders_are_exact_in_body_and_tail(judge):
    a, b = (np.tile(floats(*v), 5) for v in ((3, -3, 1e30, -2.5e38), (INF, INF, 7, 0.3)))
    judge.expects(np.fmod(a, b), "fmod.Tensor", a, b)
    judge.expects(np.remainder(a, b), "remainder.Tensor", a, b)


def a_negative_base_has_whole_powers(judge):
    x = floats(-2, -0.5, -3)
    judge.expects(floats(-32, -1 / 32, -243), "pow.Tensor_Scalar", x, 5, rtol=5e-7)
    judge.expects(floats(16, -2, NAN), "pow.Tensor_Tensor", x, floats(4, -1, 0.5), rtol=5e-7)


def integer_division_never_traps(judge):
    for dtype, lowest in LOWEST.items():
        a, b = np.full(9, lowest, dtype), np.full(9, -1, dtype)
        for op, expected, kwargs in (
            ("fmod.Tensor", 0 * a, {}),
            ("remainder.Tensor", 0 * a, {}),
            ("floor_divide", a, {}),
            ("div.Tensor_mode", a, {"rounding_mode": "trunc"}),
        ):
            judge.expects(expected, op, a, b, **kwargs)
            judge.refuses("division by zero", op, a, b + 1, **kwargs)
    image = np.full((1, 1, 1), LOWEST[np.int64])
    judge.expects(image, "avg_pool2d", image, 1, divisor_override=-1)
    judge.refuses("zero", "avg_pool2d", image, 1, divisor_override=0)


def positions_are_wider_than_16_bits(judge):
    x = np.zeros(70_001, np.float16)
    x[-2] = 1
    judge.expects(np.int64(69_999), "argmax", x)
    judge.expects(np.zeros(70_001, np.int64), "argmin", x[:, None], 1)
    judge.expects([69_999], "topk", x, 1, result=1)
    judge.expects([[69_999]], "nonzero", x)
    judge.expects(x[::-1], "flip", x, [0])
    ramp = (np.arange(2500) % 7).astype(np.float16).reshape(1, 1, 1, -1)
    doubled, both = ramp.repeat(2, 3), np.ones((1, 1, 1, 2), np.float16)
    judge.expects(doubled, "upsample_nearest2d.vec", ramp, [1, 5000], None)
    judge.expects(doubled, "convolution", ramp, both, None, [1, 2], 0, 1, True, 0, 1)


def a_pool_counts_what_its_options_say(judge):
    row = np.ones((1, 1, 4), np.float32)
    window = [1, 3], [1, 2], [0, 1], True  # the last one hangs over the padding by one

    def expects(means, *options):
        judge.expects(floats(*means)[None, None], "avg_pool2d", row, *window, *options, rtol=2e-7)

    expects((2 / 3, 1, 1 / 2), True)
    expects((1, 1, 1), False)
    expects((2 / 5, 3 / 5, 1 / 5), True, 5)


KINDS = (
    either_operand_may_expand,
    a_tensor_with_no_dims_is_one_element,
    an_index_must_lie_inside_its_dim,
    negative_dims_count_from_the_end,
    negative_padding_crops,
    a_number_takes_the_dtype_of_the_tensor,
    a_number_alone_is_a_float32,
    true_ranks_above_false,
    short_floats_are_summed_in_float32,
    textbook_formulas_do_not_cancel,
    saturating_functions_do_not_overflow,
    norms_survive_the_largest_floats,
    a_constant_has_no_spread,
    long_float64_sums_do_not_drift,
    nan_is_passed_on,
    extremes_start_from_infinity,
    remainders_are_exact_in_body_and_tail,
    a_negative_base_has_whole_powers,
    integer_division_never_traps,
    positions_are_wider_than_16_bits,
    a_pool_counts_what_its_options_say,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_that(kind, backend):
    judge = Judge(backend)
    kind(judge)
    judge.finish()
