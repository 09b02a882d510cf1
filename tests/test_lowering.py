"""The text of lowered modules. None of this needs a tool."""

import dataclasses
import re
import sys

import pytest
from lowerings import dialects, ops_of, program

from opforge import Unsupported
from opforge.core.errors import BadInput
from opforge.runner.backends import get_backend
from opforge.runner.backends.mlir import lower
from opforge.runner.catalog import load_catalog

XY = "x: f32[3, 1, 8], y: f32[3, 1, 8]"


def lowered(parameters, body, dialect):
    return lower(program(parameters, body), dialect).text


def code_of(text):
    return "\n".join(line for line in text.splitlines() if not line.startswith("//"))


def test_a_subtraction_is_one_op():
    body = """
        unused = empty.memory_format([0, 4])
        b = broadcast_to(y, [-1, -1, -1])
        difference = sub.Tensor(x, b)
        return difference
    """
    tosa = lowered(XY, body, "tosa")
    assert re.findall(r"tosa\.\w+", tosa) == ["tosa.sub"]
    assert '%difference = "tosa.sub"(%x, %y)' in tosa
    assert re.findall(r"stablehlo\.\w+", lowered(XY, body, "stablehlo")) == ["stablehlo.subtract"]


@pytest.mark.parametrize(
    ("parameters", "result", "expected"),
    [
        (XY, "add.Tensor(x, y, alpha=2)", ["constant", "multiply", "add"]),
        (XY, "add.Tensor(x, -0.0)", []),
        (XY, "add.Tensor(x, 0.0)", ["constant", "add"]),  # it turns -0.0 into 0.0
        (XY, "view_copy(view_copy(x, [24]), [3, 1, 8])", []),
        (XY, "permute_copy(x, [1, 0, 2])", ["reshape"]),
        (XY, "_to_copy(_to_copy(x, dtype=f64), dtype=f32)", []),
        (XY, "_to_copy(_to_copy(x, dtype=f16), dtype=f32)", ["convert", "convert"]),
        (XY, "cat([x, y, x], 2)", ["concatenate"]),
        (XY, "mul.Tensor(tanh(x), tanh(x))", ["tanh", "multiply"]),
        ("a: f32[2, 3], b: f32[3, 2], c: f32[2]", "addmm(c, a, b, beta=0)", ["dot_general"]),
        ("m: bool[2, 3]", "any.dim(m, 1)", ["constant", "reduce"]),
    ],
)
def test_nothing_idle_is_emitted(parameters, result, expected):
    assert ops_of(lowered(parameters, f"return {result}", "stablehlo")) == expected


@dialects
def test_a_flag_picks_one_arm(dialect):
    assert "tanh" not in ops_of(lowered(XY, "return gelu(x)", dialect))
    assert "tanh" in ops_of(lowered(XY, "return gelu(x, approximate='tanh')", dialect))


@dialects
def test_every_value_is_used_and_of_the_dialect(dialect):
    body = """
        dead = tanh(x)
        out, mean, rstd = native_layer_norm(gelu(y), [8], None, None, 1e-5)
        return _softmax(out, 0, False)
    """
    text = lowered(XY, body, dialect)
    names = re.findall(r"%\w+", text)
    assert all(names.count(name) > 1 for name in re.findall(r"(%\w+) =", text))
    assert set(re.findall(r'= "?([a-z_]+)\.', text)) == {dialect}


@dialects
def test_names_cannot_break_the_syntax(dialect):
    made = program(f"{XY}, z: f32[3, 1, 8]", "return add.Tensor(mul.Tensor(x, y), z)")
    for tensor, name in zip(made.inputs, ["0", "a.b\n}%s", "a_b___s"], strict=True):
        tensor.name = name
    text = lower(dataclasses.replace(made, name="one\ntwo\r"), dialect).text
    assert text.splitlines()[1] == "module {"
    assert re.findall(r"(%\S+): tensor", text) == ["%_0", "%a_b___s", "%a_b___s_1"]


@pytest.mark.parametrize(
    ("result", "comment"),
    [
        ("empty.memory_format([2, 0])", "results, as it is empty: output 0, float32[2,0]"),
        ("cat([e, x])", "parameters, as it is empty: input e, float32[0,3]"),
        ("cat([empty.memory_format([0, 3]), x])", "empty: an operand of cat, float32[0,3]"),
        ("split_with_sizes_copy(x, [0, 2])", "results, as it is empty: output 0, float32[0,3]"),
    ],
)
def test_tosa_says_which_empty_tensors_it_leaves_out(result, comment):
    text = lowered("x: f32[2, 3], e: f32[0, 3]", f"return {result}", "tosa")
    assert comment in text
    assert not re.search(r"[<x]0x", code_of(text))
    assert ops_of(text) == []


@pytest.mark.parametrize(
    ("parameters", "result", "reason"),
    [
        ("x: f64[2]", "tanh(x)", "tanh: TOSA 1.0 has no float64"),
        ("x: i32[2]", "_to_copy(x, dtype=f64)", "_to_copy: TOSA 1.0 has no float64"),
        (
            "x: f32[2]",
            "mul.Tensor(_to_copy(x, dtype=f64), 3.0)",
            r"[\w.]+: TOSA 1.0 has no float64",
        ),
        ("x: i64[2]", "clone(x)", "clone: TOSA 1.0 has no int64"),
        ("x: i64[2]", "eq.Scalar(x, 1)", "eq.Scalar: TOSA 1.0 has no int64"),
        ("x: i32[2]", "sum.dim_IntList(x, [0])", "sum.dim_IntList: TOSA 1.0 has no int64"),
        ("x: i16[70000]", "sum.dim_IntList(x, [0])", "sum.dim_IntList: TOSA 1.0 has no int64"),
        ("x: f32[2]", "full([2], 2147483648)", "full: TOSA 1.0 has no int64"),
        ("x: f32[1]", "broadcast_to(x, [536870912])", "broadcast_to: TOSA's level 8K"),
    ],
)
def test_tosa_names_the_step_that_it_cannot_express(parameters, result, reason):
    with pytest.raises(Unsupported, match=rf"^p\.ops:2:\d+: {reason}"):
        lowered(parameters, f"return {result}", "tosa")
    assert ops_of(lowered(parameters, f"return {result}", "stablehlo")) or "clone" in result


def test_tosa_is_not_stopped_by_what_no_result_needs():
    text = lowered("x: f64[2]", "dead = tanh(x)\nreturn full_like(x, 1, dtype=f32)", "tosa")
    assert "as it is unused: input x, float64[2]" in text
    assert ops_of(text) == ["const"]


@dialects
def test_a_routine_without_a_lowering_says_why(dialect):
    catalog, backend = load_catalog(), get_backend(dialect)
    assert "lengths are tensor data" in backend.lacks(catalog.op("remap_indices_update_utils"))
    assert backend.lacks(catalog.op("convolution")) is None


def test_an_unknown_dialect_is_bad_input():
    with pytest.raises(BadInput, match="did you mean 'tosa'"):
        lowered(XY, "return x", "tossa")


@dialects
def test_a_long_chain_needs_no_recursion(dialect):
    steps = sys.getrecursionlimit() + 100
    body = "x = sub.Tensor(x, y)\n" * steps + "return x"
    assert len(ops_of(lowered(XY, body, dialect))) == steps
