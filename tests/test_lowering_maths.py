"""Every primitive of formulas and every conversion, as the dialects' tools compute them."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import yaml
from lowerings import dialects, installed, together, unoptimised_c

import opforge
from opforge.checker.verdict.compare import compare
from opforge.core.expr import FLOAT_FUNCTIONS, FUNCTIONS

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
def both(tmp_path_factory):
    """Each formula of `a` and `b`, as a dialect and as C compute it."""
    registry = tmp_path_factory.mktemp("lowered_maths") / "ops.yaml"
    groups = {"of_floats": OF_FLOATS, "of_any": OF_ANY, "of_bits": OF_BITS}
    ops = {f"test::{op}": entry(names) for op, names in groups.items()}
    registry.write_text(yaml.safe_dump({"ops": ops}, width=10_000))
    catalog = opforge.load(registry)
    op_of = {name: op for op, names in groups.items() for name in names}

    def results(where, cases):
        calls = [(op_of[name], a, b, name) for name, a, b in cases]
        for (op, *args), [got] in zip(calls, together(where, calls, catalog), strict=True):
            yield args[-1], got, unoptimised_c().run(*catalog.resolve(op, args, {}))

    return results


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


def assert_close(got, expected, exact, name=""):
    assert compare([got], [expected], exact=exact).problem is None, name


FLOAT_CASES = [("tosa", "float32"), ("stablehlo", "float32"), ("stablehlo", "float64")]


@pytest.mark.parametrize(("where", "dtype"), FLOAT_CASES)
def test_floats_match_the_c_library(both, where, dtype):
    a, b = operands(np.dtype(dtype))
    # Which of two zeros wins is left open.
    cases = [(name, a + 0, b + 0) if name in ("min", "max") else (name, a, b) for name in FORMULAS]
    for name, got, expected in both(where, cases):
        assert_close(got, expected, name not in INEXACT, name)
        zeros = (expected == 0) & (got == 0)
        assert np.array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros])), name


@dialects
def test_a_constant_operand_folds_the_guards_away_rightly(both, dialect):
    a = edges(np.dtype("float32"))
    cases = [
        (name, a[np.abs(a) < 8] if name == "pow" else a, b)
        for name in ("pow", "/", "%", "//", "atan2", "min")
        for b in (3.0, -1.0, 0.0, math.inf)
    ]
    for name, got, expected in both(dialect, cases):
        assert_close(got, expected, False, name)


@dialects
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64"])
def test_integers_wrap_and_floor_as_in_c(both, dialect, dtype):
    a, b = operands(np.dtype(dtype))
    if (dialect, dtype) == ("tosa", "int64"):
        with pytest.raises(opforge.Unsupported, match="no int64"):
            next(both(dialect, [("+", a, b)]))
        return
    for name, got, expected in both(dialect, [(name, a, b) for name in OF_ANY + OF_BITS]):
        assert got.tolist() == expected.tolist(), name


@dialects
def test_conversions_match_c(dialect):
    backend, calls = installed(dialect), []
    for source, target in itertools.product(DTYPES, repeat=2):
        call = ("copy", np.zeros(edges(source).shape, target), edges(source))
        is_wide = source.itemsize == 8 or (source, target) == (np.int32, np.float64)
        if backend == "tosa" and (is_wide or (target == np.int64 and source.kind not in "biu")):
            with pytest.raises(opforge.Unsupported, match=r"no (int|float)64"):
                opforge.call(*call, backend=backend)
        else:
            calls.append(call)
    for (_, like, x), [got] in zip(calls, together(backend, calls), strict=True):
        expected = opforge.call("_to_copy", x, dtype=like.dtype, backend="portable")
        assert_close(got, expected, True, f"{x.dtype} to {like.dtype}")


def test_tosa_rounds_to_bfloat16_on_and_beside_every_tie():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    with np.errstate(all="ignore"):
        expected = x.astype(ml_dtypes.bfloat16)
    got = opforge.call("_to_copy", x, dtype="bfloat16", backend=installed("tosa"))
    assert_close(got, expected, exact=True)
