"""The functions that formulas may call, against float64 NumPy and Python's own arithmetic."""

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
    spread = [rng.uniform(low, high, count).astype(dtype) for low, high in ranges]
    spread.append(rng.uniform(89.41, 89.42, count // 10).astype(dtype))
    right_angles = (np.arange(3 * count) * (np.pi / 2)).astype(dtype)
    return np.concatenate([edges(dtype), any_bits, *spread, right_angles])


@functools.cache
def sample_pairs(dtype, count=20_000):
    """Edges, any bits, whole powers of either sign, and powers that span the range of results."""
    rng = np.random.default_rng(2)
    anything = rng.choice(samples(dtype)[:60_000], (3, count))
    everyday = rng.uniform(-4, 4, (3, count))
    bases = np.concatenate([np.abs(anything[2]), rng.uniform(0.5, 2, count)]).astype(dtype)
    groups = [
        pairs(edges(dtype)),
        anything[:2],
        everyday[:2],
        (everyday[2], rng.integers(-40, 40, count)),
        (bases, rng.uniform(-152, 130, len(bases)) / np.log2(bases)),
    ]
    return np.concatenate(groups, axis=1).astype(dtype)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def near_multiples(dtype, count=20_000):
    """Pairs whose quotient is a rounding error from a whole number."""
    rng = np.random.default_rng(4)
    b = rng.normal(size=count).astype(dtype)
    return b * np.rint(2 ** rng.uniform(0, 26, count)).astype(dtype), b


def assert_same(got, expected):
    """Equal, down to the sign of zero. Any NaN matches any other."""
    np.testing.assert_array_equal(got, expected, strict=True)
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]))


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
    x = samples(dtype) if dtype == "float32" else samples(dtype, 1000)
    assert_within_4_ulp(apply(name, x), APPROXIMATE[name](x.astype(float)), x)


@floats
@pytest.mark.parametrize(("name", "exact"), OF_TWO.items())
def test_function_of_two_is_within_4_ulp(apply, name, exact, dtype):
    a, b = sample_pairs(dtype)
    assert_within_4_ulp(apply(name, a, b), exact(a.astype(float), b.astype(float)), a)


def test_a_power_that_fits_a_float_is_exact(apply):
    cases = [(a, b, a**b) for a in range(-4096, 4097) for b in range(25) if abs(a**b) <= 2**24]
    cases += [(2, b, 2.0**b) for b in range(-149, 128)]
    cases += [(a * a, 0.5, a) for a in range(4097)]
    a, b, expected = np.float32(cases).T
    assert_same(apply("pow", a, b), expected)


@pytest.mark.parametrize(
    ("name", "base", "powers"), [("log2", 2, (-149, 128)), ("log10", 10, (0, 11))]
)
def test_logarithm_of_a_power_of_its_base_is_whole(apply, name, base, powers):
    whole = np.arange(*powers, dtype=float)
    assert_same(apply(name, np.float32(base**whole)), np.float32(whole))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_reach_one_and_never_pass_it(apply, name):
    assert np.nanmax(np.abs(apply(name, samples("float32")))) == 1


@floats
@pytest.mark.parametrize("name", EXACT)
def test_is_exact(apply, name, dtype):
    x = samples(dtype, 1000)
    assert_same(apply(name, x), EXACT[name](x).astype(dtype))


@pytest.mark.parametrize(("name", "start"), [("erf", 3.95), ("tanh", 9.1)])
def test_saturates_to_exactly_one(apply, name, start):
    beyond = np.append(np.geomspace(start, 3e38, 500), np.inf).astype(np.float32)
    assert_same(apply(name, beyond), np.ones_like(beyond))
    assert_same(apply(name, -beyond), -np.ones_like(beyond))
    assert apply(name, np.linspace(start / 2, start, 500_000, dtype=np.float32)).max() == 1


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
    a, b = pairs(integer_edges(dtype))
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
    void run_##name(float *out, const float *a, const float *b, int count) { \\
        for (int i = 0; i < count; i += OF_LANES) v_store(out + i, v_##name(__VA_ARGS__)); \\
    }
#define ONE(name) EXPORT(name, v_load(a + i))
#define TWO(name) EXPORT(name, v_load(a + i), v_load(b + i))
ONE(sqrt) ONE(floor) ONE(ceil) ONE(trunc) ONE(round) TWO(min) TWO(max) TWO(mod) TWO(pow) TWO(atan2)
""" + " ".join(f"ONE({name})" for name in APPROXIMATE)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_holds_without_fma_or_recent_instructions(tmp_path, vector_bytes):
    """The oldest instruction set has no 64-byte vectors, so that width takes every fallback."""
    source, library = tmp_path / "harness.c", tmp_path / "harness.so"
    source.write_text(HARNESS)
    flags = ["-O1", "-ffp-contract=off", "-w", "-fPIC", "-shared", f"-I{RUNTIME}"]
    flags.append(f"-DOF_VECTOR_BYTES={vector_bytes}")
    subprocess.run([*find_compiler().command, *flags, source, "-o", library, "-lm"], check=True)

    def apply(name, a, b=None):
        count = len(a)
        arrays = [np.resize(x, count + -count % 16) for x in (a, a, a if b is None else b)]
        function = ctypes.CDLL(str(library))[f"run_{name}"]
        function(*(x.ctypes for x in arrays), len(arrays[0]))
        return arrays[0][:count]

    x = samples("float32")
    for name, exact in APPROXIMATE.items():
        assert_within_4_ulp(apply(name, x), exact(x.astype(float)), x)
    for name in ["sqrt", "floor", "ceil", "trunc", "round"]:
        assert_same(apply(name, x), EXACT[name](x))
    a, b = np.append(sample_pairs("float32"), near_multiples("float32"), axis=1)
    for name, exact in OF_TWO.items():
        assert_within_4_ulp(apply(name, a, b), exact(a.astype(float), b.astype(float)), a)
    assert_same(apply("mod", a, b), np.remainder(a, b))
    np.testing.assert_array_equal(apply("min", a, b), np.minimum(a, b))
    np.testing.assert_array_equal(apply("max", a, b), np.maximum(a, b))
