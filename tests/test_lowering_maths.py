"""Every primitive of formulas and every conversion, as the dialects' tools compute them."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import yaml
from lowerings import dialects, installed

import opforge
from opforge.generator.formula import FLOAT_FUNCTIONS, FUNCTIONS
from opforge.runner.checking.compare import compare

FORMULAS = {name: f"{name}({', '.join('ab'[:count])})" for name, count in FUNCTIONS.items()}
FORMULAS |= {sign: f"a {sign} b" for sign in "+ - * / // % == != < <= > >= and or".split()}  # noqa: SIM905
FORMULAS |= {"neg": "-a", "not": "not a"}
OF_FLOATS = [*FLOAT_FUNCTIONS, "/"]
OF_ANY = [name for name in FORMULAS if name not in OF_FLOATS]
OF_BITS = ["a & b", "a | b", "a ^ b", "a << b", "a >> b", "~a"]
INEXACT = [*OF_FLOATS, "//", "pow", "divide"]
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
DTYPES = [*map(np.dtype, DTYPES), np.dtype(ml_dtypes.bfloat16)]


def entry(names):
    branches = [f"({FORMULAS.get(name, name)}) if which == '{name}' else" for name in names]
    return {
        "args": f"a: Any, b: Any, which: Literal{names}",
        "rules": "out = new(broadcast(a.shape, b.shape), a.dtype)",
        "map": f"out = {' '.join(branches)} a",
    }


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    registry = tmp_path_factory.mktemp("lowered_maths") / "ops.yaml"
    ops = {"test::of_floats": entry(OF_FLOATS), "test::of_any": entry(OF_ANY)}
    if OF_BITS:
        ops["test::of_bits"] = entry(OF_BITS)
    registry.write_text(yaml.safe_dump({"ops": ops}, width=10_000))
    catalog = opforge.load(registry)

    def call(name, a, b, where):
        op = "of_floats" if name in OF_FLOATS else "of_bits" if name in OF_BITS else "of_any"
        return catalog.call(op, a, b, name, backend=where)

    return call


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        small = np.array([0, 1, -1, 2, -2, 7, -7, 100]).astype(dtype)
        return np.concatenate([small, np.array([low, low + 1, high - 1, high], dtype)])
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-5, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 89, 300.7]
    sizes += [2.0**31, 3e9, 2.0**63, 1e30, info.max, math.inf, math.nan]
    with np.errstate(over="ignore"):
        sizes = np.array([float(size) for size in sizes]).astype(dtype)
    return np.concatenate([sizes, -sizes])


def operands(dtype):
    a, b = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T
    if dtype.kind != "f":
        return a, b
    rng = np.random.default_rng(0)
    usual = rng.standard_normal((2, 1500)) * rng.choice([0.01, 0.5, 1, 4, 20], (2, 1500))
    return np.concatenate([[a, b], usual.astype(dtype)], axis=1)


def assert_close(got, expected, exact):
    assert compare([got], [expected], exact=exact).problem is None


FLOAT_CASES = [("tosa", "float32"), ("stablehlo", "float32"), ("stablehlo", "float64")]


@pytest.mark.parametrize(("where", "dtype"), FLOAT_CASES)
@pytest.mark.parametrize("name", FORMULAS)
def test_floats_match_the_c_library(apply, where, dtype, name):
    a, b = operands(np.dtype(dtype))
    if name in ("min", "max"):  # which of two zeros wins is left open
        a, b = a + 0, b + 0
    got, expected = (apply(name, a, b, side) for side in (installed(where), "portable"))
    assert_close(got, expected, name not in INEXACT)
    zeros = (expected == 0) & (got == 0)
    assert np.array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))


@dialects
@pytest.mark.parametrize("name", ["pow", "/", "%", "//", "atan2", "min"])
def test_a_constant_operand_folds_the_guards_away_rightly(apply, dialect, name):
    a = edges(np.dtype("float32"))
    a = a[np.abs(a) < 8] if name == "pow" else a
    for b in (3.0, -1.0, 0.0, math.inf):
        got, expected = (apply(name, a, b, side) for side in (installed(dialect), "portable"))
        assert_close(got, expected, False)


@dialects
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64"])
def test_integers_wrap_and_floor_as_in_c(apply, dialect, dtype):
    backend = installed(dialect)
    a, b = operands(np.dtype(dtype))
    if (backend, dtype) == ("tosa", "int64"):
        with pytest.raises(opforge.Unsupported, match="no int64"):
            apply("+", a, b, backend)
        return
    for name in OF_ANY + OF_BITS:
        assert apply(name, a, b, backend).tolist() == apply(name, a, b, "portable").tolist(), name


@dialects
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_conversions_match_c(dialect, source):
    backend = installed(dialect)
    x = edges(source)
    for target in DTYPES:
        expected = opforge.call("_to_copy", x, dtype=target, backend="portable")
        is_wide = source.itemsize == 8 or target == np.float64
        if backend == "tosa" and (is_wide or (target == np.int64 and source.kind not in "biu")):
            with pytest.raises(opforge.Unsupported, match=r"no (int|float)64"):
                opforge.call("_to_copy", x, dtype=target, backend=backend)
        else:
            assert_close(opforge.call("_to_copy", x, dtype=target, backend=backend), expected, True)


def test_tosa_rounds_to_bfloat16_on_and_beside_every_tie():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    with np.errstate(all="ignore"):
        expected = x.astype(ml_dtypes.bfloat16)
    got = opforge.call("_to_copy", x, dtype="bfloat16", backend=installed("tosa"))
    assert_close(got, expected, exact=True)
