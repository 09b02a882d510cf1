"""Reading, folding and running `.ops` programs."""

import json
import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from registries import load

import opforge
from opforge.checker.verdict.model.results import compare_results, effects, random_input
from opforge.cli.main import main
from opforge.core.errors import SourceError
from opforge.core.paths import REGISTRY
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program
from opforge.runner.passes.fold import fold
from opforge.testing import working_backend

EXAMPLE = """\
def main(x: f32[3, 1, 8], y: f32[3, 1, 8]):
    unused = empty.memory_format([0, 4])
    b = broadcast_to(y, [-1, -1, -1])
    return sub.Tensor(x, b)
"""
CATALOG = load_catalog()


def parse(body, inputs="x: f32[2, 1, 3]", catalog=CATALOG):
    lines = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return parse_program(f"def main({inputs}):\n{lines}\n", "test.ops", catalog)


def saved(tmp_path, text):
    (tmp_path / "block.ops").write_text(textwrap.dedent(text))
    return str(tmp_path / "block.ops")


@pytest.mark.parametrize(
    ("expression", "remaining"),
    [
        ("broadcast_to(x, [2, 1, 3])", []),
        ("expand_copy(x, [-1, 1, -1])", []),
        ("broadcast_to(x, [1, 2, 1, 3])", ["broadcast_to(x, [1, 2, 1, 3])"]),
        ("expand_copy(x, [2, 0, 3])", ["expand_copy(x, [2, 0, 3])"]),
        (
            "expand_copy(broadcast_to(x, [2, 4, 3]), [5, -1, -1, 3])",
            ["broadcast_to(x, [5, 2, 4, 3])"],
        ),
        ("broadcast_to(full([1], 2.5, dtype=i8), [4])", ["full([4], 2.5, dtype=int8)"]),
        ("broadcast_to(full_like(x, 7), [2, 2, 3])", ["full([2, 2, 3], 7, dtype=float32)"]),
        ("expand_copy(expand_copy(scalar_tensor(1), [1]), [2])", ["full([2], 1, dtype=float32)"]),
        ("permute_copy(x, [0, -2, 2])", []),
        ("permute_copy(x, [2, 1, 0])", ["permute_copy(x, [2, 1, 0])"]),
        ("view_copy(x, [2, -1, 3])", []),
        ("view_copy(x, [3, 1, 2])", ["view_copy(x, [3, 1, 2])"]),
        ("slice_copy(x, 2, -9, 9)", []),
        ("slice_copy(x, 2, step=2)", ["slice_copy.Tensor(x, dim=2, step=2)"]),
        ("_to_copy(x, dtype=f32)", []),
        ("_to_copy(x, dtype=torch.float16)", ["_to_copy(x, dtype=float16)"]),
        ("cat([view_copy(clone(x), x.shape)], -1)", []),
        ("cat([x, x])", ["cat([x, x])"]),
        ("broadcast_to(2.0, [])", ["broadcast_to(2.0, [])"]),
    ],
)
def test_folds(expression, remaining):
    program = parse(f"return {expression}")
    folded, _ = fold(program, CATALOG)
    assert [step.call_text() for step in folded.steps] == remaining
    inputs = random_input(program, np.random.default_rng(0))
    (result,) = effects(folded, get_backend("cpu"), inputs)
    assert compare_results(program, inputs, [result]).ok
    assert not np.shares_memory(result, inputs[0])


def test_a_square_transpose_and_a_memory_format_are_changes():
    body = "return permute_copy(x, [0, 1, 3, 2]), clone(x, memory_format='channels_last')"
    assert len(fold(parse(body, "x: f32[1, 2, 3, 3]"), CATALOG)[0].steps) == 2


@pytest.mark.parametrize("folding", [True, False])
def test_writes_in_place_are_kept_and_not_folded_across(tmp_path, folding):
    text = """
        def main(x: f32[2], y: f32[2]):
            before = broadcast_to(x, [2])
            ones = full([2], 1.0)
            wide = broadcast_to(x, [1, 2])
            split_with_sizes_copy.out(y, [2], out=[x])
            split_with_sizes_copy.out(y, [2], out=[ones])
            return before, broadcast_to(ones, [1, 2]), broadcast_to(wide, [1, 1, 2]), x, x
    """
    x, y = np.float32([1, 2]), np.float32([8, 9])
    results = opforge.program(saved(tmp_path, text), fold=folding)(x, y=y)
    assert [r.tolist() for r in results] == [[1, 2], [[8, 9]], [[[1, 2]]], [8, 9], [8, 9]]
    assert x.tolist() == [8, 9]
    assert not np.shares_memory(results[3], x)
    assert not np.shares_memory(results[3], results[4])


def test_a_late_refusal_leaves_the_inputs_alone(tmp_path):
    text = """
        def main(x: f32[2, 1], at: i64[]):
            split_with_sizes_copy.out(full([1], 0.0), [1], out=[x])
            return embedding(x, at)
    """
    x = np.ones((2, 1), np.float32)
    with pytest.raises(opforge.OpError, match=r"block.ops:4:12: embedding: indices holds 2"):
        opforge.program(saved(tmp_path, text))(x, np.array(2))
    assert x.all()


def test_the_forms_of_a_program():
    program = parse(
        """
        "A docstring, with a ( in it."
        sizes = [1, 2]
        a, b = aten.split_with_sizes_copy.default(x, sizes, dim=-1)
        parts = split_with_sizes_copy(x, sizes, 2)
        out, _, rstd = torch.ops.aten.native_layer_norm(b, [x.shape[0]], None, None, 1e-5)
        return mul(cat([*parts, a], 2), -inf), parts[-1], rstd, parts
        """
    )
    shapes = [tensor.shape[-1] for tensor in program.outputs]
    assert shapes == [4, 2, 1, 1, 2]


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ("", "1:1", "empty"),
        ("import os", "1:1", "one function"),
        ("def main(x: f32[2]):\n    return x +", "2:15", "invalid syntax"),
        ("def main(x):\n    return x", "1:10", "needs a type"),
        ("def main(x: f23[2]):\n    return x", "1:13", "unknown dtype 'f23'"),
        ("def main(x: f32[-2]):\n    return x", "1:17", "a size is a whole number"),
        ("def main(x: f32[" + "1," * 17 + "]):\n    return x", "1:13", "16 dims"),
        ("def main(x: f32[2]):\n    y = tanh(x)", "2:5", "ends by returning"),
        ("def main(x: f32[2]):\n    return 1", "2:12", "one or more tensors"),
        ("def main(xs: f32[2]):\n    return tanh(x)", "2:17", "did you mean 'xs'?"),
        ("def main(x: f32[2]):\n    return tnah(x)", "2:12", "did you mean 'tanh'?"),
        ("def main(x: f32[2]):\n    return x + x", "2:12", "call an op"),
        ("def main(x: f32[2]):\n    return tanh(mm(x, x))", "2:17", "mm: self is float32[2]"),
        (
            "def main(x: f32[2]):\n    a, b = tanh(x)\n    return a",
            "2:5",
            "cannot unpack one value",
        ),
        ("def main(x: f32[2]):\n    for i in x: pass\n    return x", "2:5", "no loops"),
        ("def main(x: f32[2]):\n    return open('f', 'w')", "2:12", "there is no op 'open'"),
        ("def main(x: f32[2]):\n    return " + "tanh(" * 101 + "x" + ")" * 101, "2:", "100 deep"),
        ("def main(x: f32[2]):\n" + "    x = tanh(x)\n" * 100_001, "1:1", "100,000 steps"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_wrong_program_is_located(tmp_path, capsys, text, place, cause):
    assert main(["run", saved(tmp_path, text)]) == 2
    message = capsys.readouterr().err
    assert f"block.ops:{place}" in message
    assert cause in message


@pytest.mark.parametrize(
    ("to", "cause"),
    [("'view_copy(self, [-1])'", "turns .* into float32.6."), ("test.same(self)", "never ends")],
)
def test_a_wrong_fold_is_blamed(tmp_path, to, cause):
    catalog = load(
        tmp_path,
        f"""
        ops:
          test::same:
            args: "self: Any"
            rules: out = new(self.shape, self.dtype)
            copy: {{from: self, to: out}}
            fold:
              to: {to}
        """,
    )
    with pytest.raises(SourceError, match=f"my_ops.yaml:7:1: .*{cause}"):
        fold(parse("return same(x)", catalog=catalog), catalog)


def test_wrong_inputs_are_named(tmp_path):
    net = opforge.program(saved(tmp_path, EXAMPLE))
    x = np.zeros((3, 1, 8), np.float32)
    with pytest.raises(opforge.OpError, match=r"y is float64\[3,1,8\], but must be float32"):
        net(x, x.astype(float))
    with pytest.raises(opforge.OpError, match=r"'y: float32\[3,1,8\]' is missing"):
        net(x)


def test_run_explains_each_fold(tmp_path, capsys):
    assert main(["run", saved(tmp_path, EXAMPLE), "--explain"]) == 0
    folded, unused, summary, *report = capsys.readouterr().out.splitlines()
    assert "block.ops:3:9: b = broadcast_to(y, [-1, -1, -1]) folds to y (ops.yaml:" in folded
    line = int(folded.rpartition(":")[2].rstrip(")"))
    assert "{to: self, when: out.shape == self.shape}" in REGISTRY.read_text().split("\n")[line - 1]
    assert "unused = empty.memory_format([0, 4]) is unused" in unused
    assert summary == "1 of 3 steps remain"
    assert report[-1].startswith("ok main on cpu: matches the reference")
    assert main(["run", saved(tmp_path, EXAMPLE), "--no-fold", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 3


def test_run_takes_inputs_saves_and_expects(tmp_path):
    path = saved(tmp_path, "def main(x: i32[2], y: i32[2]):\n    return sub(x, y)")
    result, both = str(tmp_path / "y.npy"), str(tmp_path / "in.npz")
    assert main(["run", path, "y=@1,2", "@5,7", "--save", result]) == 0
    assert np.load(result).tolist() == [4, 5]
    np.savez(both, x=np.int32([4, 5]), y=np.int32([0, 0]))
    assert main(["run", path, both, "--expect", result]) == 0
    assert main(["run", path, "@0,0", "@0,0", "--expect", result]) == 1
    assert main(["run", path, "@1,2,3"]) == 2


def test_random_indices_are_in_range_and_undefined_results_are_said_to_be(tmp_path, capsys):
    text = """
        def main(table: f32[3, 4], ids: i64[50]):
            return embedding(table, unsqueeze_copy(ids, 0)), tanh(empty([40]))
    """
    assert main(["run", saved(tmp_path, text)]) == 0
    assert "the contents of out_1 are undefined" in capsys.readouterr().out


def test_the_judge_allows_rounding_but_not_a_small_fault():
    program = parse(
        """
        h = gelu(mm(x, w))
        n, _, _ = native_layer_norm(sub(h, mm(h, w)), [64], None, None, 1e-5)
        return _softmax(n, -1, False), ge(n, 0)
        """,
        "x: f32[16, 64], w: f32[64, 64]",
    )
    inputs = random_input(program, np.random.default_rng(1))
    weights, signs = effects(program, get_backend("cpu"), inputs)
    assert compare_results(program, inputs, [weights, signs]).ok
    assert not compare_results(program, inputs, [weights * np.float32(1.0005), signs]).ok
    signs[3, 5] ^= True
    assert not compare_results(program, inputs, [weights, signs]).ok


@pytest.mark.parametrize(("dialect", "op"), [("tosa", "sub"), ("stablehlo", "subtract")])
def test_the_example_lowers_to_one_op(tmp_path, capsys, dialect, op):
    assert main(["lower", saved(tmp_path, EXAMPLE), "--to", dialect, "--explain"]) == 0
    module, explanation = capsys.readouterr()
    assert re.findall(rf"{dialect}\.(\w+)", module) == [op]
    assert explanation.endswith("1 of 3 steps remain\n")


@pytest.mark.parametrize("backend", ["cpu", "tosa", "stablehlo", "vulkan"])
def test_the_example_runs(tmp_path, backend):
    working_backend(backend)
    x = np.arange(24, dtype=np.float32).reshape(3, 1, 8)
    net = opforge.program(saved(tmp_path, EXAMPLE), backend=backend)
    np.testing.assert_array_equal(net(3 * x, x), 2 * x, strict=True)


def test_lower_takes_one_call(tmp_path, capsys):
    target = tmp_path / "gelu.mlir"
    assert main(["lower", "tanh", "2x3", "--to", "tosa", "-o", str(target)]) == 0
    assert "tosa.tanh" in target.read_text()
    assert main(["lower", "tanh", "f64:2", "--to", "tosa"]) == 3
    assert "float64" in capsys.readouterr().err
    assert main(["lower", "mm", "2x3", "2x3", "--to", "tosa"]) == 2
    assert main(["lower", "tanh", "2", "--to", "tossa"]) == 2
    assert "did you mean 'tosa'?" in capsys.readouterr().err


POSITIONS = """
    def main(table: f32[4, 2], ids: i64[30]):
        return embedding(table, ids), ne(ids, 0), embedding(cat([table, table]), add(ids, 1))
"""


@pytest.mark.parametrize("backend", ["cpu", "tosa", "vulkan"])
def test_indices_may_also_be_computed_with(tmp_path, backend):
    working_backend(backend)
    assert main(["run", saved(tmp_path, POSITIONS), "--backend", backend]) == 0


def test_a_constant_index_is_never_narrowed(tmp_path, capsys):
    text = "def main(w: f32[4]):\n    return index_select(w, 0, full([2], 4294967296))"
    assert main(["lower", saved(tmp_path, text), "--to", "tosa"]) == 3
    assert "no int64" in capsys.readouterr().err


def spawn(*words, **environment):
    command = [sys.executable, "-m", "opforge", *words]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_missing_tools_are_exit_3_unless_the_input_is_invalid(tmp_path):
    assert spawn("check", "neg", "-b", "vulkan", "--count", "30", PATH="").returncode == 3
    ids = "ids=@" + ",".join(["9"] * 30)
    refused = spawn("run", saved(tmp_path, POSITIONS), ids, "-b", "vulkan", PATH="")
    assert (refused.returncode, "indices holds 9" in refused.stderr) == (2, True)

    (tmp_path / "jaxlib").mkdir()
    (tmp_path / "jaxlib/__init__.py").write_text("raise ImportError('damaged')")
    folders = os.pathsep.join([str(tmp_path), *sys.path])
    broken = spawn("run", "neg", "3", "-b", "stablehlo", PYTHONPATH=folders)
    assert (broken.returncode, "pip install" in broken.stderr) == (3, True)
