"""The functions that formulas may call, against NumPy in a wider float and Python's arithmetic."""

import ctypes
import functools
import itertools
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

import opforge
from opforge.runner.backends.cpu.toolchain import find_compiler

RUNTIME = Path(__file__).parents[1] / "templates" / "c" / "runtime"

APPROXIMATE = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "expm1": np.expm1,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}
OF_TWO = {"pow": np.power, "atan2": np.arctan2}
EXACT = {
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "sqrt": np.sqrt,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "isinf": np.isinf,
    "isnan": np.isnan,
}
FORMULAS = {name: f"{name}(a)" for name in APPROXIMATE | EXACT} | {
    "exp2": "2 ** a",
    "min": "min(a, b)",
    "max": "max(a, b)",
    "floor_div": "a // b",
    "mod": "a % b",
    "pow": "a ** b",
    "atan2": "atan2(a, b)",
}
# Functions share an op, as each op costs a compilation for each dtype and backend.
FLOAT_ONLY = [*APPROXIMATE, "sqrt", "pow", "atan2"]
OPS = {
    "floats": ("Float", FLOAT_ONLY),
    "numbers": ("Real", [name for name in FORMULAS if name not in FLOAT_ONLY]),
}

floats = pytest.mark.parametrize("dtype", ["float32", "float64"])
integers = pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])


def entry(kind, names):
    branches = [f"{FORMULAS[name]} if which == '{name}' else" for name in names]
    return {
        "doc": "Applies the function that `which` names.",
        "args": f"a: {kind}, b: {kind}, which: Literal{names}",
        "rules": "out = new(a.shape, a.dtype)",
        "map": f"out = {' '.join(branches)} a",
    }


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    registry = tmp_path_factory.mktemp("maths") / "ops.yaml"
    ops = {f"maths::{name}": entry(*op) for name, op in OPS.items()}
    registry.write_text(yaml.safe_dump({"ops": ops}, width=10_000, sort_keys=False))
    return opforge.load(registry)


@pytest.fixture(params=["cpu", "portable"])
def apply(request, catalog):
    def call(name, a, b=None):
        op = "maths::floats" if name in FLOAT_ONLY else "maths::numbers"
        return catalog.call(op, a, a if b is None else b, name, backend=request.param)

    return call


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    info = np.finfo(dtype)
    whole = 2.0**info.nmant
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 1e30]
    sizes = np.array([*sizes, whole - 0.5, whole + 1, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


@functools.cache
def samples(dtype, count=60_000):
    """Every exponent, the everyday range, and where results overflow, vanish or turn denormal."""
    rng = np.random.default_rng(0)
    any_bits = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    ranges = [(-0.1, 0.1), (0.6, 1.5), (-10, 10), (-110, 90), (-180, -170), (88.72, 88.725)]
    if dtype == "float64":
        ranges += [(-750, 712), (-1430, -1410), (709.78, 709.785), (710.47, 710.48), (1020, 1025)]
        ranges += [(-1080, -1020), (-(2**21), 2**21)]
    spread = [rng.uniform(low, high, count).astype(dtype) for low, high in ranges]
    spread.append(rng.uniform(89.41, 89.42, count // 10).astype(dtype))
    right_angles = (np.arange(3 * count) * (np.pi / 2)).astype(dtype)
    return np.concatenate([edges(dtype), any_bits, *spread, right_angles])


@functools.cache
def sample_pairs(dtype, count=20_000):
    """Edges, any bits, whole powers of either sign, and powers that span the range of results."""
    rng = np.random.default_rng(2)
    anything = rng.choice(samples(dtype)[:60_000], (3, count))
    info = np.finfo(dtype)
    powers = info.minexp - info.nmant - 3, info.maxexp + 2
    everyday = rng.uniform(-4, 4, (3, count))
    bases = np.concatenate([np.abs(anything[2]), rng.uniform(0.5, 2, count)]).astype(dtype)
    groups = [
        pairs(edges(dtype)),
        anything[:2],
        everyday[:2],
        (everyday[2], rng.integers(-40, 40, count)),
        (bases, rng.uniform(*powers, len(bases)) / np.log2(bases)),
    ]
    return np.concatenate(groups, axis=1).astype(dtype)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def near_multiples(dtype, count=20_000):
    """Pairs whose quotient is a rounding error from a whole number."""
    rng = np.random.default_rng(4)
    b = rng.normal(size=count).astype(dtype)
    return b * np.rint(2 ** rng.uniform(0, np.finfo(dtype).nmant + 3, count)).astype(dtype), b


def assert_same(got, expected):
    """Equal, down to the sign of zero. Any NaN matches any other."""
    np.testing.assert_array_equal(got, expected, strict=True)
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]))


def widened(x):
    return x.astype(float if x.dtype == np.float32 else np.longdouble)


def assert_within_4_ulp(got, exact, x):
    rounded = exact.astype(got.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    assert_same(got[special], rounded[special])
    ulp = np.abs(rounded) - np.nextafter(np.abs(rounded), -1, dtype=got.dtype)
    errors = np.where(special, 0, np.abs(got - exact) / ulp)
    worst = errors.argmax()
    assert errors[worst] <= 4, f"{got[worst]} at {x[worst]}, expected {exact[worst]}"


@floats
@pytest.mark.parametrize("name", APPROXIMATE)
def test_is_within_4_ulp(apply, name, dtype):
    x = samples(dtype) if dtype == "float32" else samples(dtype, 4000)
    assert_within_4_ulp(apply(name, x), APPROXIMATE[name](widened(x)), x)


@floats
@pytest.mark.parametrize(("name", "exact"), OF_TWO.items())
def test_function_of_two_is_within_4_ulp(apply, name, exact, dtype):
    a, b = sample_pairs(dtype)
    assert_within_4_ulp(apply(name, a, b), exact(widened(a), widened(b)), a)


def whole_powers_of_two(dtype):
    info = np.finfo(dtype)
    return np.arange(info.minexp - info.nmant, info.maxexp)


@floats
def test_a_power_that_fits_a_float_is_exact(apply, dtype):
    most, twos = 2 ** (np.finfo(dtype).nmant + 1), whole_powers_of_two(dtype)
    cases = [(a, b, a**b) for a in range(-4096, 4097) for b in range(54) if abs(a**b) <= most]
    cases += [(2, b, math.ldexp(1, b)) for b in twos.tolist()]
    cases += [(a * a, 0.5, a) for a in range(4097)]
    a, b, expected = np.array(cases, dtype).T
    assert_same(apply("pow", a, b), expected)
    assert_same(apply("exp2", twos.astype(dtype)), np.ldexp(np.ones(1, dtype), twos))


@floats
def test_logarithm_of_a_power_of_its_base_is_whole(apply, dtype):
    twos, tens = whole_powers_of_two(dtype), range(11 if dtype == "float32" else 23)
    assert_same(apply("log2", np.ldexp(np.ones(1, dtype), twos)), twos.astype(dtype))
    assert_same(apply("log10", np.array([10**n for n in tens], dtype)), np.array(tens, dtype))


@floats
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_reach_one_and_never_pass_it(apply, name, dtype):
    assert np.nanmax(np.abs(apply(name, samples(dtype, 4000)))) == 1


@floats
@pytest.mark.parametrize("name", EXACT)
def test_is_exact(apply, name, dtype):
    x = samples(dtype, 1000)
    assert_same(apply(name, x), EXACT[name](x).astype(dtype))


@pytest.mark.parametrize(
    ("name", "dtype", "start"),
    [("erf", "f4", 3.95), ("tanh", "f4", 9.1), ("erf", "f8", 6), ("tanh", "f8", 19.1)],
)
def test_saturates_to_exactly_one(apply, name, dtype, start):
    beyond = np.append(np.geomspace(start, 3e38, 500), np.inf).astype(dtype)
    assert_same(apply(name, beyond), np.ones_like(beyond))
    assert_same(apply(name, -beyond), -np.ones_like(beyond))
    assert apply(name, np.linspace(start / 2, start, 500_000, dtype=dtype)).max() == 1


def test_softmax_sees_exact_ones_and_zeros(apply):
    scores = np.float32([0, -0.0, -104, -200, -10_000, -1e30, np.finfo(np.float32).min, -np.inf])
    assert_same(apply("exp", scores), np.float32([1, 1, 0, 0, 0, 0, 0, 0]))


@pytest.mark.parametrize("name", APPROXIMATE)
def test_result_does_not_depend_on_position_or_neighbours(apply, name):
    rng = np.random.default_rng(1)
    x = rng.permutation(np.append(edges("float32"), rng.normal(0, 3, 222).astype(np.float32)))
    body = apply(name, x)
    assert_same(np.concatenate([apply(name, x[i : i + 1]) for i in range(len(x))]), body)
    assert_same(apply(name, x[::-1])[::-1], body)
    for start in range(1, 17):
        assert_same(apply(name, x[start:]), body[start:])


@pytest.mark.parametrize("name", [*OF_TWO, "mod"])
def test_result_of_two_does_not_depend_on_neighbours(apply, name):
    a, b = sample_pairs("float32")
    order = np.random.default_rng(3).permutation(len(a))
    assert_same(apply(name, a[order], b[order]), apply(name, a, b)[order])


@floats
@pytest.mark.parametrize(("name", "exact"), [("min", np.minimum), ("max", np.maximum)])
def test_nan_wins_from_either_side(apply, name, exact, dtype):
    a, b = pairs(edges(dtype))
    np.testing.assert_array_equal(apply(name, a, b), exact(a, b), strict=True)


@floats
def test_float_division_floors(apply, dtype):
    a, b = np.append(sample_pairs(dtype), near_multiples(dtype), axis=1)
    assert_same(apply("floor_div", a, b), np.floor_divide(a, b))
    assert_same(apply("mod", a, b), np.remainder(a, b))


def test_floor_division_is_not_the_floor_of_the_rounded_quotient(apply):
    assert apply("floor_div", np.array([1.0]), np.array([0.1])).tolist() == [9]


def integer_edges(dtype):
    info = np.iinfo(dtype)
    near = {info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 100, info.max - 1, info.max}
    return np.array(sorted(n for n in near if n >= info.min), dtype)


def wrapped(numbers, dtype):
    return np.array([n % 2**64 for n in numbers], np.uint64).astype(dtype)


@integers
def test_integer_pairs_follow_python_and_never_trap(apply, dtype):
    # Whole vectors of int64 are divided as doubles, up to 2^52.
    sizes = np.array([0, 1, 2, 3, 7, 2**26 + 1, 2**52 - 2, 2**52 - 1, 2**52, 2**53 + 1])
    quick, beyond = (np.concatenate([n, -n]).astype(dtype) for n in (sizes[:-2], sizes))
    a, b = np.hstack([pairs(quick), pairs(beyond), pairs(integer_edges(dtype))])
    for name, exact in {
        "floor_div": lambda p, q: p // q if q else 0,
        "mod": lambda p, q: p % q if q else 0,
        "min": min,
        "max": max,
    }.items():
        expected = itertools.starmap(exact, zip(a.tolist(), b.tolist(), strict=True))
        assert_same(apply(name, a, b), wrapped(expected, dtype))


@integers
def test_functions_of_one_integer(apply, dtype):
    x = integer_edges(dtype)
    for name in ["floor", "ceil", "trunc", "round"]:
        assert_same(apply(name, x), x)
    for name in ["isinf", "isnan"]:
        assert_same(apply(name, x), np.zeros_like(x))
    assert_same(apply("abs", x), wrapped(map(abs, x.tolist()), dtype))
    assert_same(apply("sign", x), np.sign(x))


HARNESS = """
#include "maths.h"
#define EXPORT(name, ...) \\
    void run_##name(of_real *out, const of_real *a, const of_real *b, int count) { \\
        for (int i = 0; i < count; i += OF_LANES) v_store(out + i, v_##name(__VA_ARGS__)); \\
    }
#define ONE(name) EXPORT(name, v_load(a + i))
#define TWO(name) EXPORT(name, v_load(a + i), v_load(b + i))
ONE(sqrt) ONE(floor) ONE(ceil) ONE(trunc) ONE(round) TWO(min) TWO(max) TWO(mod) TWO(pow) TWO(atan2)
""" + " ".join(f"ONE({name})" for name in APPROXIMATE)


@pytest.mark.parametrize(
    ("dtype", "vector_bytes"), [("float32", 16), ("float32", 64), ("float64", 16)]
)
def test_holds_without_fma_or_recent_instructions(tmp_path, dtype, vector_bytes):
    """The oldest instruction set has no 64-byte vectors, so that width takes every fallback."""
    source, library = tmp_path / "harness.c", tmp_path / "harness.so"
    source.write_text(HARNESS)
    flags = ["-O1", "-ffp-contract=off", "-w", "-fPIC", "-shared", f"-I{RUNTIME}"]
    flags += [f"-DOF_VECTOR_BYTES={vector_bytes}", f"-DOF_COMPUTE=OF_{dtype.upper()}"]
    subprocess.run([*find_compiler().command, *flags, source, "-o", library, "-lm"], check=True)

    def apply(name, a, b=None):
        count = len(a)
        arrays = [np.resize(x, count + -count % 16) for x in (a, a, a if b is None else b)]
        function = ctypes.CDLL(str(library))[f"run_{name}"]
        function(*(x.ctypes for x in arrays), len(arrays[0]))
        return arrays[0][:count]

    x = samples(dtype) if dtype == "float32" else samples(dtype, 4000)
    for name, exact in APPROXIMATE.items():
        assert_within_4_ulp(apply(name, x), exact(widened(x)), x)
    for name in ["sqrt", "floor", "ceil", "trunc", "round"]:
        assert_same(apply(name, x), EXACT[name](x))
    a, b = np.append(sample_pairs(dtype), near_multiples(dtype), axis=1)
    for name, exact in OF_TWO.items():
        assert_within_4_ulp(apply(name, a, b), exact(widened(a), widened(b)), a)
    assert_same(apply("mod", a, b), np.remainder(a, b))
    np.testing.assert_array_equal(apply("min", a, b), np.minimum(a, b))
    np.testing.assert_array_equal(apply("max", a, b), np.maximum(a, b))
