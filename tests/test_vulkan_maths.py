"""The shaders' maths and conversions, against NumPy in a wider precision."""

import functools
import math
import re

import numpy as np
import pytest
from vulkan_setup import load_ops, validated_device

from opforge.core import dtypes
from opforge.core import expr as formula
from opforge.core.arrays import NUMPY_DTYPES, number_as
from opforge.runner.backends.vulkan.buffers.kernels import Bound, Kernels, Shader
from opforge.runner.backends.vulkan.host import GLSL

APPROXIMATE = {
    "exp(a)": np.exp,
    "expm1(a)": np.expm1,
    "log(a)": np.log,
    "log1p(a)": np.log1p,
    "log2(a)": np.log2,
    "log10(a)": np.log10,
    "tanh(a)": np.tanh,
    "sinh(a)": np.sinh,
    "cosh(a)": np.cosh,
    "erf(a)": np.vectorize(math.erf, otypes=[np.longdouble]),
    "sin(a)": np.sin,
    "cos(a)": np.cos,
    "tan(a)": np.tan,
    "asin(a)": np.arcsin,
    "acos(a)": np.arccos,
    "atan(a)": np.arctan,
    "sqrt(a)": np.sqrt,
    "rsqrt(a)": lambda a: 1 / np.sqrt(a),
}
APPROXIMATE_PAIRS = {"pow(a, b)": np.power, "atan2(a, b)": np.arctan2, "a / b": np.divide}
EXACT = {
    "abs(a)": lambda a, b: np.abs(a),
    "-a": lambda a, b: -a,
    "floor(a)": lambda a, b: np.floor(a),
    "ceil(a)": lambda a, b: np.ceil(a),
    "trunc(a)": lambda a, b: np.trunc(a),
    "round(a)": lambda a, b: np.round(a),
    "sign(a)": lambda a, b: (a > 0).astype(a.dtype) - (a < 0),
    "min(a, b)": lambda a, b: np.where((b < a) | (b != b), b, a),
    "max(a, b)": lambda a, b: np.where((b > a) | (b != b), b, a),
    "isnan(a) + 2 * isinf(a) + 4 * (not a)": lambda a, b: (
        np.isnan(a) + 2 * np.isinf(a) + 4 * (a == 0)
    ),
    "(a < b) + 2 * (a <= b) + 4 * (a == b) + 8 * (a != b) + 16 * (a > b or a >= b and b)": (
        lambda a, b: (
            (a < b)
            + 2 * (a <= b)
            + 4 * (a == b)
            + 8 * (a != b)
            + 16 * ((a > b) | (a >= b) & (b != 0))
        )
    ),
}
ARITHMETIC = {
    "a // b": np.floor_divide,
    "a % b": np.mod,
    "a + b": np.add,
    "a - b": np.subtract,
    "a * b": np.multiply,
    "(a * 300 - 5000000000) // 7": lambda a, b: (
        (a * np.array(300).astype(a.dtype) - np.array(5000000000).astype(a.dtype)) // 7
    ),
}
# Formulas share an op, as each op costs a compilation for each dtype.
_FLOAT_ONLY, _ANY = [*APPROXIMATE, *APPROXIMATE_PAIRS], [*EXACT, *ARITHMETIC]
GROUPS = [_FLOAT_ONLY[:10], _FLOAT_ONLY[10:18], _FLOAT_ONLY[18:], _ANY[:10], _ANY[10:]]

CALLER = """#version 450
#extension GL_GOOGLE_include_directive : require
#include "indexing.glsl"
#include "parameters.glsl"
#include "maths.glsl"
#include "tensors.glsl"
layout(local_size_x = OF_GROUP_SIZE) in;
OF_OUTPUT(1, results)
OF_INPUT(2, a)
OF_INPUT(3, b)
void main() {
    const uint i = of_invocation_index(OF_GROUP_SIZE), count = of_parameter(0).x;
    if (i >= count) return;
    const of_real a = load_a(i), b = load_b(i), results[] = {CALLS};
    OF_EACH_LANE(k, results.length()) store_results(k * count + i, results[k]);
}
"""

floats = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(scope="module")
def device():
    with validated_device() as device:
        yield device


@pytest.fixture(scope="module")
def apply(device, tmp_path_factory):
    entries = {
        f"maths::group{number}": {
            "args": "a: Real, b: Real",
            "rules": "\n".join(f"y{i} = new(a.shape, a.dtype)" for i in range(len(group))),
            "map": "\n".join(f"y{i} = {text}" for i, text in enumerate(group)),
        }
        for number, group in enumerate(GROUPS)
    }
    catalog = load_ops(tmp_path_factory.mktemp("maths"), entries)

    def call(text, a, b):
        number = next(number for number, group in enumerate(GROUPS) if text in group)
        # Short calls all take the same pipeline.
        cuts = range(4096, len(a), 4096)
        results = [
            catalog.call(f"maths::group{number}", *pair, backend="vulkan")
            for pair in zip(np.split(a, cuts), np.split(b, cuts), strict=True)
        ]
        return np.concatenate([result[GROUPS[number].index(text)] for result in results])

    return call


@pytest.fixture
def call_directly(device, tmp_path):
    """Calls functions of maths.glsl from a hand-written shader."""

    def call(calls, a, b):
        source, dtype = tmp_path / "caller.comp", a.dtype.name
        source.write_text(CALLER.replace("CALLS", ", ".join(f"of_{text}" for text in calls)))
        results = np.empty((len(calls), len(a)), dtype)
        with device.batch() as batch:
            kernels = Kernels(device, batch, 32)
            tensors = kernels.empty(results.shape, dtype), kernels.upload(a), kernels.upload(b)
            groups = len(a) // 128 + 1
            kernels.dispatch(Shader(source, dtype), [*map(Bound, tensors)], [[len(a)]], groups)
            kernels.download(tensors[0], results)
        return results

    return call


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    if dtype in dtypes.INTEGERS:
        low, high = dtypes.integer_range(dtype)
        return np.array([0, 1, -1, 2, -2, 3, 7, -7, 100, low, low + 1, high]).astype(dtype)
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny, 1e-4, 0.1, 0.5, 1, 1.5, 2, 2.5]
    sizes += [3, 7, 50, 1e30, whole - 0.5, whole + 1, 1 - info.epsneg, info.max, np.inf, np.nan]
    return np.concatenate([np.array(sizes, dtype), -np.array(sizes, dtype)])


def any_bits(dtype, count, seed=0):
    dtype = NUMPY_DTYPES[dtype]
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)


@functools.cache
def samples(dtype, count=2000):
    """Every exponent, everyday ranges, where exp overflows, and the zeros of sine and cosine."""
    rng = np.random.default_rng(0)
    top = math.log(np.finfo(dtype).max)
    ranges = [(-0.1, 0.1), (-1, 1), (0.6, 1.5), (-7, 7), (-top - 20, top), (top - 1, top + 1)]
    spread = [rng.uniform(low, high, count) for low, high in ranges]
    hardest = 6381956970095103 * 2.0**797 if dtype == "float64" else 16367173 * 2.0**72
    zeros = np.append(np.arange(count) * (np.pi / 2), hardest)
    return np.concatenate([edges(dtype), any_bits(dtype, 2 * count), *spread, zeros], dtype=dtype)


def pairs(dtype, count=4000):
    rng, ends = np.random.default_rng(1), edges(dtype)
    a = [np.repeat(ends, len(ends)), any_bits(dtype, count, 1), rng.uniform(-9, 9, count)]
    b = [np.tile(ends, len(ends)), any_bits(dtype, count, 2), rng.uniform(-9, 9, count)]
    return (np.concatenate([part.astype(dtype) for part in side]) for side in (a, b))


def is_denormal(x):
    return (x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)


def assert_same(got, expected):
    """Equal, down to the sign of zero. Any NaN matches any other."""
    np.testing.assert_array_equal(got, expected, strict=True)
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]))


def assert_within_4_ulp(got, exact, *arguments):
    """A device may flush a denormal result to zero."""
    rounded = exact.astype(got.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    assert_same(got[special], rounded[special])
    ulp = np.abs(rounded) - np.nextafter(np.abs(rounded), -1, dtype=got.dtype)
    flushed = (got == 0) & (np.abs(exact) < np.finfo(got.dtype).tiny)
    errors = np.where(special | flushed, 0, np.abs(got - exact) / ulp)
    worst = errors.argmax()
    at = [x[worst] for x in arguments]
    assert errors[worst] <= 4, f"{got[worst]} at {at}, expected {exact[worst]}"


def test_every_function_of_the_language_is_defined():
    text = "".join(path.read_text() for path in [GLSL / "maths.glsl", *GLSL.glob("maths/*")])
    defined = set(re.findall(r"^(?:of_real|bool) of_(\w+)\(", text, re.MULTILINE))
    assert {*formula.FUNCTIONS, *formula.OPERATORS} - defined == set()


@floats
def test_inverse_hyperbolics_are_within_4_ulp(call_directly, dtype):
    x = samples(dtype)
    results = call_directly(["asinh(a)", "acosh(a)", "atanh(a)"], x, x)
    for got, exact in zip(results, [np.arcsinh, np.arccosh, np.arctanh], strict=True):
        assert_within_4_ulp(got, exact(x.astype(np.longdouble)), x)


@floats
def test_truncating_float_division(call_directly, dtype):
    a, b = pairs(dtype)
    quotient, rest = call_directly(["divide(a, b)", "fmod(a, b)"], a, b)
    assert_same(np.trunc(quotient), np.trunc(a / b))
    kept = ~is_denormal(np.fmod(a, b))
    assert_same(rest[kept], np.fmod(a, b)[kept])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_integer_powers_truncation_and_bits(call_directly, dtype):
    width = 8 * dtypes.ITEM_SIZE[dtype]

    def truncated(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0

    expected = {
        "divide(a, b)": truncated,
        "fmod(a, b)": lambda a, b: a - truncated(a, b) * b if b else 0,
        "pow(a, b)": lambda a, b: pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0,
        "bit_and(a, b)": lambda a, b: a & b,
        "bit_or(a, b)": lambda a, b: a | b,
        "bit_xor(a, b)": lambda a, b: a ^ b,
        "bit_not(a)": lambda a, b: ~a,
        "shift_left(a, b)": lambda a, b: a << b if 0 <= b < width else 0,
        "shift_right(a, b)": lambda a, b: a >> (b if 0 <= b < width else width),
    }
    a, b = pairs(dtype, 300)
    b[-70:] = np.arange(70)
    for got, (text, exact) in zip(call_directly(expected, a, b), expected.items(), strict=True):
        wide = [exact(*pair) % 2**64 for pair in zip(a.tolist(), b.tolist(), strict=True)]
        np.testing.assert_array_equal(got, np.array(wide, np.uint64).astype(dtype), text)


@floats
@pytest.mark.parametrize("text", APPROXIMATE)
def test_is_within_4_ulp(apply, text, dtype):
    x = samples(dtype)
    assert_within_4_ulp(apply(text, x, x), APPROXIMATE[text](x.astype(np.longdouble)), x)


@floats
@pytest.mark.parametrize("text", APPROXIMATE_PAIRS)
def test_pairs_are_within_4_ulp(apply, text, dtype):
    a, b = pairs(dtype)
    # A signalling NaN is no number to C's pow, even as the base of a zeroth power.
    a, b = (np.where(x != x, np.nan, x) for x in (a, b))
    exact = APPROXIMATE_PAIRS[text](a.astype(np.longdouble), b.astype(np.longdouble))
    assert_within_4_ulp(apply(text, a, b), exact, a, b)


@floats
def test_pow_holds_up_to_overflow(apply, dtype):
    rng, top = np.random.default_rng(0), math.log(np.finfo(dtype).max)
    a = rng.uniform(0.5, 2, 8000).astype(dtype)
    b = (rng.uniform(-top, top, 8000) / np.log(a)).astype(dtype)
    exact = np.power(a.astype(np.longdouble), b.astype(np.longdouble))
    assert_within_4_ulp(apply("pow(a, b)", a, b), exact, a, b)


@floats
def test_whole_answers_are_exact(apply, dtype):
    """They may be truncated to an integer next."""
    base, power = (x.ravel() for x in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    assert_same(
        apply("pow(a, b)", base.astype(dtype), power.astype(dtype)) + 0, (base**power).astype(dtype)
    )
    n = np.arange(1, 4000).astype(dtype)
    assert_same(apply("sqrt(a)", n * n, n), n)
    assert_same(apply("log2(a)", 2 ** n[:120], n[:120]), n[:120])
    tens = (10 ** np.arange(1, 11)).astype(dtype)
    assert_same(apply("log10(a)", tens, tens), n[:10])


@floats
@pytest.mark.parametrize("text", EXACT)
def test_tests_and_choices_are_exact_even_for_denormals(apply, text, dtype):
    a, b = pairs(dtype)
    assert_same(apply(text, a, b), EXACT[text](a, b).astype(dtype))


@floats
@pytest.mark.parametrize("text", ARITHMETIC)
def test_float_arithmetic_is_pythons(apply, text, dtype):
    a, b = pairs(dtype)
    got, expected = apply(text, a, b), ARITHMETIC[text](a, b)
    # Denormals may flush, even as a remainder on the way; so may a result that rounds up from one.
    flushing = [a, b, expected / 2, np.fmod(a, b)]
    kept = ~np.any([is_denormal(x) for x in flushing], axis=0)
    assert kept.mean() > 0.8
    assert_same(got[kept], expected[kept])


@floats
def test_division_is_correctly_rounded(apply, dtype):
    a, b = pairs(dtype)
    kept = ~is_denormal(a / b / 2) & ~is_denormal(a / b)
    assert_same(apply("a / b", a, b)[kept], (a / b)[kept])


@pytest.mark.parametrize("dtype", dtypes.INTEGERS)
def test_integers_wrap_and_divide_towards_minus_infinity(apply, dtype):
    a, b = pairs(dtype, 1500)
    for text, expected in (EXACT | ARITHMETIC).items():
        got = apply(text, a, b)
        np.testing.assert_array_equal(got, expected(a, b).astype(dtype), text, strict=True)


def hard_values(dtype):
    """All values of a narrow dtype. Of a wide one: ties, overflows, denormals and noise."""
    size = dtypes.ITEM_SIZE[dtype]
    if dtype == "bool":
        return np.array([False, True])
    if size <= 2:
        return np.arange(256**size).astype(f"u{size}").view(NUMPY_DTYPES[dtype])
    noise = any_bits(dtype, 6000)
    shifts = np.arange(len(noise)) % (8 * size)
    ties = (noise.view(f"u{size}") >> shifts.astype("u1") << shifts.astype("u1")).view(dtype)
    if dtype in dtypes.INTEGERS:
        return np.concatenate([edges(dtype), noise, ties, noise >> shifts], dtype=dtype)
    scaled = np.frexp(ties)[0] * 2.0 ** np.resize(np.arange(-155, 132), len(ties))
    limits = [65519.9, 65520, 2**-25, 2**63, -(2**63), 2**31, 255.9, -0.9]
    return np.concatenate([edges(dtype), noise, scaled, limits], dtype=dtype)


def converted(values, dtype):
    if dtype in dtypes.INTEGERS and values.dtype.name in dtypes.FLOATS:
        wide = np.nan_to_num(values.astype(np.float64), nan=0)
        inside = np.where(np.abs(wide) < 2**63, wide, 0).astype(np.int64)
        values = np.select([wide >= 2**63, wide <= -(2**63)], [2**63 - 1, -(2**63)], inside)
    elif dtype in ("float16", "bfloat16"):
        values = values.astype(np.float32)
    return values.astype(NUMPY_DTYPES[dtype])


@pytest.mark.parametrize("source", dtypes.ALL)
@pytest.mark.slow
def test_conversions_are_exact(device, source):
    values = hard_values(source)
    values = np.resize(values, -(-len(values) // 16) * 16)  # one pipeline, with no ragged end
    for target in dtypes.ALL:
        expected = converted(values, target)
        got = np.empty_like(expected)
        with device.batch() as batch:
            kernels = Kernels(device, batch, 32)
            kernels.download(kernels.dense(kernels.upload(values), target), got)
        bits = f"u{got.itemsize}"
        wrong = (got.view(bits) != expected.view(bits)) & ~((got != got) & (expected != expected))
        assert not wrong.any(), f"{target}: {values[wrong][:3]} gave {got[wrong][:3]}"


@pytest.mark.parametrize("source", ["int64", "float64"])
def test_the_host_converts_numbers_as_shaders_do(source):
    values = hard_values(source)[::37]
    for target in dtypes.ALL:
        got = np.array([number_as(value, target) for value in values.tolist()])
        np.testing.assert_array_equal(got.astype(float), converted(values, target).astype(float))
