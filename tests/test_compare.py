"""The judge is judged: it must catch planted faults, and pass honest float32 arithmetic."""

import textwrap

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opforge.checker.guards import fresh_arguments
from opforge.checker.verdict.bounds import Bound, rounded_at_each_step, rounded_once
from opforge.checker.verdict.compare import compare
from opforge.checker.verdict.oracle import rounded_bounds
from opforge.checker.verdict.verify import verify
from opforge.runner.backends import Backend, get_backend
from opforge.runner.catalog import load_catalog

LARGEST = np.finfo(np.float32).max


def f32(*values):
    return np.array(values, np.float32)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def agree(got, expected, magnitude=None, **options):
    bounds = rounded_bounds([expected], [magnitude])
    return not compare([got], [expected], bounds=bounds, **options).failed


def test_the_problem_names_the_first_wrong_element():
    comparison = compare([f32(1, 2, np.nan, 4)], [f32(1, 2, 14, 4)])
    assert comparison.problem == "1 of 4 wrong; out[2] is nan, expected 14.0"
    assert comparison.largest_error == np.inf


def test_the_reason_says_what_was_allowed():
    def reason(got, expected, **options):
        return compare([got], [expected], **options).reason

    assert reason(f32(3), f32(2)) == "rounding explains at most 1.43e-06: 6 ulp of itself"
    summed = reason(f32(3), f32(2), bounds=[rounded_once(f32(2), f32(500))])
    assert summed == "rounding explains at most 0.000358: 6 ulp of what was summed or cancelled"
    assert reason(np.int8([1]), np.int8([2])) == "integers and bools must be equal"


def test_each_part_of_a_complex_number_counts():
    expected = np.complex128([1 + 2j, complex(np.nan, 3)])
    assert agree(expected.copy(), expected, exact=True)
    assert not agree(np.complex128([1 + 2j, complex(np.nan, -3)]), expected)


def test_the_largest_error_is_taken_over_all_results():
    comparison = compare([f32(1), f32(2, 5).reshape(1, 2)], [f32(1), f32(2.5, 3).reshape(1, 2)])
    assert comparison.problem == "2 of 2 wrong; out1[0,0] is 2.0, expected 2.5"
    assert comparison.largest_error == 2


@pytest.mark.parametrize(
    ("got", "problem"),
    [
        ([np.zeros(2)], "out is float64[2], expected float32[2]"),
        ([f32(0)], "out is float32[1], expected float32[2]"),
        ([np.float32(0)], "out is a float32, expected an ndarray"),
        ([], "0 results, expected 1"),
    ],
)
@pytest.mark.parametrize("values", [True, False])
def test_shapes_and_dtypes_always_count(got, problem, values):
    assert compare(got, [f32(0, 0)], values=values).problem == problem


def test_undefined_contents_are_not_compared():
    assert agree(f32(np.nan), f32(0), values=False)


def test_integers_must_be_equal_however_large():
    comparison = compare([np.array(2**62 + 1)], [np.array(2**62)], bounds=[Bound(np.array(1e30))])
    assert not comparison.ok and comparison.largest_error == 1
    assert compare([np.array([-(2**63)])], [np.array([2**63 - 1])]).largest_error == 2.0**64
    assert compare([np.int8([-128])], [np.int8([127])]).largest_error == 255


def test_a_bool_must_be_zero_or_one():
    comparison = compare([np.uint8([255]).view(bool)], [np.array([True])])
    assert comparison.problem == "1 of 1 wrong; out[0] is the byte 255, expected True"


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_moved_floats_must_be_equal(dtype):
    one = np.ones(1, dtype)
    assert not agree(np.nextafter(one, one + one), one, exact=True)
    assert not agree(np.array([-0.0], dtype), np.array([0.0], dtype), exact=True)
    assert agree(np.array([np.nan], dtype), -np.array([np.nan], dtype), exact=True)


@pytest.mark.parametrize(
    ("dtype", "passing", "failing"),
    [(np.float16, 1, 3), (bfloat16, 1, 3), (np.float32, 5, 16), (np.float64, 5, 16)],
)
def test_computed_floats_may_miss_by_a_few_ulps(dtype, passing, failing):
    expected = normal(500, dtype=dtype)
    bits = expected.view(f"u{expected.itemsize}")
    assert agree((bits + passing).view(dtype), expected)
    problem = compare([(bits + failing).view(dtype)], [expected]).problem
    assert problem.startswith("500 of 500 wrong")


def test_a_magnitude_counts_in_the_precision_of_the_arithmetic():
    assert agree(f32(1.0001), f32(1), f32(1000))
    assert not agree(f32(1.01), f32(1), f32(1000))
    got, expected = np.float16([1.01]), np.float16([1])
    assert not agree(got, expected, f32(1000))
    stepwise = rounded_at_each_step(rounded_once(expected), expected, f32(5), groups=1)
    assert compare([got], [expected], bounds=[stepwise]).ok


@pytest.mark.parametrize(
    ("got", "expected", "magnitude", "ok"),
    [
        (0, 1e-40, 0, True),
        (0, 1e-36, 0, False),
        (np.inf, LARGEST, 0, True),
        (LARGEST, np.inf, 0, True),
        (np.inf, LARGEST / 2, 0, False),
        (np.inf, -np.inf, 0, False),
        (np.nan, np.inf, 0, False),
        (0, np.nan, 1e30, False),
        (np.nan, 3e38, 9e38, True),
        (0, 3e38, 9e38, False),
    ],
)
def test_the_ends_of_float32(got, expected, magnitude, ok):
    assert agree(f32(got), f32(expected), np.array(magnitude, np.float64)) == ok


def test_given_tolerances_replace_the_usual_ones():
    assert agree(f32(101, np.inf, np.nan), f32(100, np.inf, np.nan), rtol=0.02, exact=True)
    assert not agree(f32(103), f32(100), f32(1e30), rtol=0.02)
    assert not agree(f32(5), f32(np.inf), rtol=0.02)
    assert agree(np.int8([4]), np.int8([5]), atol=1)
    assert not agree(np.nextafter(f32(1), 2), f32(1), atol=0)


class Kernel(Backend):
    """A backend made of one function."""

    name = "planted"

    def __init__(self, function):
        self.function = function

    def run(self, op, arguments):
        return self.function(*arguments.values())


def problem_of(function, name, *args, registry=None, **kwargs):
    op, arguments = load_catalog(registry).resolve(name, args, kwargs)
    return verify(op, arguments, Kernel(function)).comparison.problem


def sum_in_order(x, *_):
    return np.add.accumulate(x, -1, np.float32)[..., -1].copy()


def mm_in_order(a, b):
    return sum_in_order(a[:, None, :].astype(np.float32) * b.T.astype(np.float32)).astype(a.dtype)


def softmax(x, *_):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / sum_in_order(e)[..., None]


def layer_norm(x, _, weight, bias, eps):
    mean = sum_in_order(x)[..., None] / x.shape[-1]
    rstd = 1 / np.sqrt(sum_in_order(np.square(x - mean))[..., None] / x.shape[-1] + eps)
    return (x - mean) * rstd * weight + bias, mean, rstd


def batch_norm(x, weight, bias, mean, variance, _, eps):
    gain = weight / np.sqrt(variance + eps)
    return x * gain + (bias - mean * gain), f32(), f32()


def gelu(x, _):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def convolution(x, weight, *_):
    return mm_in_order(weight[:, :, 0], x[0])[None]


ROW = normal(768)
STATISTICS = [normal(8, seed=1), normal(8, seed=2), normal(8, seed=3), normal(8) ** 2]
POINTWISE = [normal(1, 960, 9), normal(5, 960, 1), None, [1], [0], [1], False, [0], 1]
HONEST = {
    "add": (lambda a, b, alpha: a + alpha * b, "add.Tensor", [ROW, ROW[::-1]], {"alpha": 0.3}),
    "gelu": (gelu, "gelu", [3 * normal(9999)], {"approximate": "tanh"}),
    "sum": (sum_in_order, "sum.dim_IntList", [normal(50, 4000), [1]], {}),
    "equal terms": (sum_in_order, "sum.dim_IntList", [np.tile(normal(99, 1), 4000), [1]], {}),
    "mean": (lambda x, *_: sum_in_order(x) / 49, "mean.dim", [normal(500, 49), [1]], {}),
    "mm": (mm_in_order, "mm", [normal(20, 3072), normal(3072, 20)], {}),
    "convolution": (convolution, "convolution", POINTWISE, {}),
    "softmax": (softmax, "_softmax", [20 * normal(50, 300), -1, False], {}),
    "layer norm": (layer_norm, "native_layer_norm", [normal(50, 768), [768], ROW, ROW, 1e-5], {}),
    "batch norm": (
        batch_norm,
        "_native_batch_norm_legit_no_training",
        [normal(500, 8), *STATISTICS, 0.1, 1e-5],
        {},
    ),
}


def spoiled(kernel, change):
    def run(*args):
        result = kernel(*args)
        change((result[0] if isinstance(result, tuple) else result).reshape(-1))
        return result

    return run


def scale_slightly(out):
    out *= 1.0005


def spoil_the_tail(out):
    out[-1] = out[-2]


@pytest.mark.parametrize("case", HONEST)
def test_plain_float32_arithmetic_passes(case):
    kernel, name, args, kwargs = HONEST[case]
    assert problem_of(kernel, name, *args, **kwargs) is None


@pytest.mark.parametrize("fault", [scale_slightly, spoil_the_tail])
@pytest.mark.parametrize("case", HONEST)
def test_a_slight_fault_is_caught(case, fault):
    kernel, name, args, kwargs = HONEST[case]
    assert " wrong; out[" in problem_of(spoiled(kernel, fault), name, *args, **kwargs)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_one_dropped_term_in_thousands_is_caught(dtype):
    a, b = normal(8, 3072, dtype=dtype), normal(3072, 8, dtype=dtype)
    assert problem_of(mm_in_order, "mm", a, b) is None
    assert problem_of(lambda a, b: mm_in_order(a[:, 1:], b[1:]), "mm", a, b)


def test_the_wrong_gelu_is_caught():
    assert problem_of(gelu, "gelu", normal(16))


def test_a_variance_that_cancels_is_caught():
    def one_pass(x, _, weight, bias, eps):
        mean = x.mean(-1, keepdims=True)
        rstd = 1 / np.sqrt(np.square(x).mean(-1, keepdims=True) - mean * mean + eps)
        return (x - mean) * rstd * weight + bias, mean, rstd

    args = (normal(9, 64) + 1000, [64], ROW[:64], ROW[:64], 1e-5)
    assert problem_of(layer_norm, "native_layer_norm", *args) is None
    assert problem_of(one_pass, "native_layer_norm", *args)


def test_an_infinite_term_excuses_nothing():
    assert problem_of(lambda *_: f32(1), "sum.dim_IntList", f32(np.inf, 1)[None], [1])


def test_movement_is_exact():
    assert problem_of(lambda x, _: np.nextafter(x, 9), "clone", f32(1, 2))


def test_broken_promises_are_caught():
    def overwrite(x, _):
        x[0] = 7
        return x.copy()

    assert problem_of(overwrite, "clone", f32(1, 2)) == "the input self was changed"
    assert "shares memory with the input self" in problem_of(lambda x, _: x[:], "clone", f32(1))
    assert "expected ndarray" in problem_of(lambda x, _: x[0], "clone", f32(1))
    assert "expected list" in problem_of(lambda x, *_: (+x,), "split_with_sizes_copy", f32(1), [1])
    assert "only ndarrays" in problem_of(lambda *_: [1.0], "split_with_sizes_copy", f32(1), [1])


def test_a_buffer_must_be_filled_and_returned():
    def problem(kernel):
        return problem_of(kernel, "split_with_sizes_copy.out", f32(1), [1], out=[f32(0)])

    assert "is not the argument" in problem(lambda x, *_: [x.copy()])
    assert problem(lambda *args: args[-1]) == "1 of 1 wrong; out[0][0] is 0.0, expected 1.0"


def test_an_argument_that_is_written_but_not_returned_is_compared_exactly():
    def forget_to_count(*args):
        args[4][:] = 5
        return args[4]

    one, zero = np.int64([1]), np.int64([0])
    args = (0, np.int32([0]), one, zero, np.int64([0]), 5 * one, f32(2**23), np.int64([0, 1]))
    assert "row_util[0] is" in problem_of(forget_to_count, "remap_indices_update_utils", *args)


def test_verify_leaves_the_callers_buffers_alone():
    buffer = f32(0, 0)
    op, arguments = load_catalog().resolve(
        "split_with_sizes_copy.out", (f32(3), [1]), {"out": [buffer]}
    )
    verdict = verify(op, arguments, get_backend("reference"))
    assert verdict.comparison.ok
    assert (verdict.arguments["out"][0].tolist(), buffer.tolist()) == ([3, 3], [0, 0])


def test_fresh_arguments_keep_the_layout():
    buffer = np.ndarray((2, 3), np.float32, np.arange(99, dtype=np.uint8), 41, (-40, 8))
    op = load_catalog().op("split_with_sizes_copy.out")
    [copy] = fresh_arguments(op, {"out": [buffer]})["out"]
    assert (copy.strides, copy.flags.aligned) == ((-40, 8), False)
    assert copy.tobytes() == buffer.tobytes() and not np.shares_memory(copy, buffer)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    (folder / "refs.py").write_text(
        "import numpy as np\n"
        "def squares(a, b): return a.astype(float) ** 2 - b.astype(float) ** 2\n"
        "def gate(a, b): return (1 + np.tanh(a.astype(float))) * b\n"
        "def dots(a, b): return (a.astype(float) * b).sum(1)\n"
    )
    entry = """
      acme::{0}:
        args: "a: Float[M, N], b: Float[M, N]"
        rules: out = new({1}, a.dtype)
        {2}
    """
    entries = [
        ("squares", "[M, N]", "map: out = a * a - b * b"),
        ("gate", "[M, N]", "map: out = (1 + tanh(a)) * b"),
        ("dots", "[M]", "reduce: {over: '[1]', do: out = SUM(a * b)}"),
    ]
    text = "".join(entry.format(*e) + f"    reference: refs.py:{e[0]}\n" for e in entries)
    text += entry.format("unjudged", "[M, N]", "map: out = a + b")
    (folder / "ops.yaml").write_text("ops:" + textwrap.indent(textwrap.dedent(text), "  "))
    return folder / "ops.yaml"


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("squares", lambda a, b: a * a - b * b),
        ("gate", lambda a, b: (1 + np.tanh(a)) * b),
        ("dots", lambda a, b: sum_in_order(a * b)),
    ],
)
def test_a_users_formula_may_cancel_but_not_be_wrong(registry, name, kernel):
    a, b = 5 * normal(40, 2000), 5 * normal(40, 2000, seed=1)
    assert problem_of(kernel, name, a, b, registry=registry) is None
    assert problem_of(spoiled(kernel, scale_slightly), name, a, b, registry=registry)


def test_an_op_without_a_reference_is_not_judged(registry):
    op, arguments = load_catalog(registry).resolve("unjudged", (normal(1, 2), normal(1, 2)), {})
    assert verify(op, arguments, Kernel(np.subtract)).comparison is None
