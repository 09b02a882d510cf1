"""A composed op is one op to the exports, and to the checker."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from registries import load, write
from test_export_c import compiled, export, run, self_test

import opforge
from opforge import testing
from opforge.checker.verdict.verify import verify
from opforge.core.arrays import NUMPY_DTYPES
from opforge.runner.backends import get_backend

REGISTRY = Path(__file__).with_name("composed_ops.yaml")
BF16 = NUMPY_DTYPES["bfloat16"]


@pytest.mark.parametrize(
    "choice",
    [
        ("--ops", "bag,nested,swap_", "--dtypes", "float32"),
        pytest.param(("--dtypes", "float32,bfloat16"), marks=pytest.mark.slow),
    ],
)
def test_the_c_export_passes_its_self_test_with_no_heap(tmp_path, choice):
    folder = export(tmp_path / "out", "--registry", REGISTRY, *choice)
    library = compiled(folder)
    answer = self_test(folder, library)
    assert answer.returncode == 0, answer.stdout
    assert not re.search("alloc|free", run("nm", "-u", library))
    header = (folder / "include" / "acme_ops.h").read_text()
    assert "acme_bag" in header and "embedding" not in header


def test_the_vulkan_export_has_one_call_with_the_ops_names(tmp_path):
    testing.working_backend("vulkan")
    opforge.load(REGISTRY).export(to="vulkan", output=tmp_path, calls=["bag 20x4 i32:@[[1,2]]"])
    ((name, call),) = json.loads((tmp_path / "manifest.json").read_text())["calls"].items()
    assert name == "acme_bag"
    assert [port["name"] for port in call["inputs"] + call["outputs"]] == ["table", "ids", "out"]
    assert {check["kind"] for check in call["host_checks"]} == {"range", "rules"}


def test_the_vulkan_export_does_not_fix_a_shape_that_follows_from_data(tmp_path):
    testing.working_backend("vulkan")
    with pytest.raises(opforge.Unsupported, match="follow from the values of each call"):
        opforge.load(REGISTRY).export(to="vulkan", output=tmp_path, calls=["head 4 i64:@[2]"])


def test_it_lowers_to_one_function():
    text = opforge.load(REGISTRY).lower("nested", "4x8", to="stablehlo").text
    assert text.count("func.func") == 1 and "stablehlo.reduce" in text


ROUNDING = """
ops:
  acme::layers:
    args: "x: Float[M, K], w: Float[K, K]"
    rules: out = new(x.shape, RESULT)
    compose: out = mul.Scalar(mm(tanh(mm(x, w)), w), FACTOR)
    reference: refs.py:layers
  acme::route:
    args: "x: Float[M, K], w: Float[K, K]"
    rules: out = new([M], i64)
    compose: out = PICK(mm(x, w), 1)
    reference: refs.py:route
"""
REFERENCES = """
import numpy as np

def layers(x, w):
    return np.tanh(x @ w) @ w

def route(x, w):
    return (x @ w).argmax(axis=1)
"""


def verdict(folder, name, **words):
    text = ROUNDING
    for old, new in ({"RESULT": "x.dtype", "FACTOR": "1", "PICK": "argmax"} | words).items():
        text = text.replace(old, new)
    write(folder, REFERENCES, "refs.py")
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((512, 32)), rng.standard_normal((32, 32)) / 8
    call = load(folder, text).resolve(name, [x.astype(BF16), w.astype(BF16)], {})
    return verify(*call, get_backend("cpu")).comparison


@pytest.mark.parametrize("result", ["x.dtype", "f32"])
def test_16_bit_steps_pass_and_a_small_error_in_them_does_not(tmp_path, result):
    assert verdict(tmp_path, "layers", RESULT=result).ok
    assert verdict(tmp_path, "layers", RESULT=result, FACTOR="0.97").failed


def test_a_choice_among_rounded_values_is_excused_only_where_it_is_close(tmp_path):
    close = verdict(tmp_path, "route")
    assert not close.failed and "are close calls for steps that round to bfloat16" in close.doubt
    assert verdict(tmp_path, "route", PICK="argmin").failed


def test_a_program_allows_for_them_too(tmp_path):
    write(tmp_path, REFERENCES, "refs.py")
    text = ROUNDING.replace("RESULT", "x.dtype").replace("FACTOR", "1").replace("PICK", "argmax")
    program = "def main(x: bf16[64, 4], w: bf16[4, 4]):\n    return layers(x, w)\n"
    assert load(tmp_path, text).check(write(tmp_path, program, "p.ops"), in_process=True).ok
