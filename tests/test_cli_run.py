import json
import os
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from opforge.cli.main import main
from opforge.runner.backends import get_backend

REMAP = "remap_indices_update_utils 0 i32@0 i64@3 i64@0 i64@0,2,2 i64@2,0,1 @0,0,0 i64@0,3"
REGISTRY = """\
ops:
  acme::twice:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x + x
    reference: refs.py:twice
  acme::miswritten:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x * x
    reference: refs.py:twice
  acme::unjudged:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x + 1
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line):
        status = main(["run", *shlex.split(line)])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def report(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return lambda line: json.loads(run(f"{line} --json")[1], parse_constant=refuse)


@pytest.fixture
def registry(tmp_path):
    (tmp_path / "my ops.yaml").write_text(REGISTRY)
    (tmp_path / "refs.py").write_text("def twice(x):\n    return 2 * x\n")
    return "--registry 'my ops.yaml'"


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_checked_run(run, backend):
    status, out, err = run(f"add.Tensor @[[1,2],[3,4]] @10,20 alpha=-2 --backend {backend}")
    *body, verdict = out.splitlines()
    assert (status, err) == (0, "")
    assert body == [
        "add.Tensor(self=float32[2,2], other=float32[2], alpha=-2)",
        "  out: float32[2,2]",
        "    [[-19., -38.],",
        "     [-17., -36.]]",
    ]
    assert verdict.startswith(f"ok add.Tensor on {backend}: matches the reference, largest error 0")
    assert verdict.endswith("s per warm call")


@pytest.mark.parametrize(
    "line, shapes",
    [
        ("split_with_sizes_copy 128x2304 768,768,768 dim=1", [[128, 768]] * 3),
        ("broadcast_to f16:3x1x8 -1,5,-1", [[3, 5, 8]]),
        ("broadcast_to --seed 3 bf16:3x1 -1,0 -b portable", [[3, 0]]),
        ("broadcast_to -- 3x1 -1,2", [[3, 2]]),
        ("hardtanh f32[] -inf -.5", [[]]),
        ("convolution 1x2x8x8 4x2x3x3 none 2 1 1 false 0 1", [[1, 4, 4, 4]]),
        ("native_layer_norm 2x3 3 none none 1e-5", [[2, 3], [2, 1], [2, 1]]),
        ("embedding 10x4 2x3", [[2, 3, 4]]),
    ],
)
def test_results_have_their_shapes(run, line, shapes):
    status, out, _ = run(f"--json {line}")
    got = json.loads(out)
    assert (status, got["status"], got["checked"]) == (0, "ok", "values")
    assert [result["shape"] for result in got["results"]] == shapes
    assert run(line)[0] == 0


def test_chunks_are_broadcast_into_buffers(report):
    got = report("split_with_sizes_copy @[[0,1,2],[3,4,5]] 1,2 dim=1 out=2x4,2x2")
    assert [each["preview"] for each in got["results"]] == [[0, 0, 0, 0, 3, 3, 3, 3], [1, 2, 4, 5]]


@pytest.mark.parametrize("options", ["", "--no-check", "--backend reference"])
def test_arguments_written_in_place_show_one_call_though_timing_makes_many(run, report, options):
    written = {each["name"]: each["preview"] for each in report(f"{REMAP} {options}")["written"]}
    assert written == {"values": [2, 1, 1], "row_util": [1, 0, 2]}
    assert "row_util: float32[3]  written in place\n    [1., 0., 2.]" in run(REMAP)[1]


@pytest.mark.parametrize("name", ["remap_indices_update_utils", "mul", "split_with_sizes_copy.out"])
def test_no_arguments_print_the_command_that_ran(run, report, name):
    status, out, _ = run(f"{name} --seed 5")
    printed = out.splitlines()[0].removeprefix("opforge run ")
    generated, pasted = report(f"{name} --seed 5"), report(printed)
    assert status == 0 and pasted["status"] == "ok"
    assert (pasted["op"], pasted["results"]) == (generated["op"], generated["results"])


def test_json_is_strict(report):
    assert report("clone @nan,inf,-inf,1")["results"][0]["preview"] == ["nan", "inf", "-inf", 1]
    assert report("clone bf16@0.5,nan")["results"][0]["preview"] == [0.5, "nan"]
    assert report("hardtanh 2 -inf")["arguments"]["min_val"] == "-inf"


def test_large_results_are_abridged(run):
    assert len(run("clone " + "x".join("2" * 16))[1].splitlines()) < 10
    assert len(run("split_with_sizes_copy 500 " + ",".join("1" * 500))[1].splitlines()) < 25


@pytest.mark.parametrize(
    "line, why",
    [
        ("gelu 4 --no-check", "--no-check was given"),
        ("gelu 4 --backend reference", "the reference cannot judge itself"),
        ("unjudged 4 --registry 'my ops.yaml'", "this op has no reference"),
    ],
)
def test_no_check_is_claimed_where_none_was_made(run, report, registry, line, why):
    status, out, _ = run(line)
    assert status == 0 and f"not checked, as {why}" in out and "largest error" not in out
    got = report(line)
    assert (got["status"], got["checked"], got["largest_error"]) == ("not checked", None, None)


def test_undefined_contents_are_neither_shown_nor_said_to_be_checked(run, report):
    status, out, _ = run("empty.memory_format 2,3")
    assert status == 0 and "only shape and dtype were checked" in out
    got = report("empty.memory_format 2,3")
    assert (got["checked"], got["results"][0]["preview"]) == ("shape and dtype", None)


def test_a_wrong_kernel_fails_with_a_line_that_reruns_it(run, registry):
    assert run(f"twice '@[2, 0, 3, 2]' {registry}")[0] == 0
    status, out, _ = run(f"miswritten '@[2, 0, 3, 2]' -b portable {registry}")
    assert status == 1
    assert "FAIL miswritten on portable: 1 of 4 wrong; out[2] is 9.0, expected 6.0" in out
    assert run(out.rpartition("rerun: opforge run ")[2])[:2] == (1, out)


def test_an_invalid_call_names_its_rule_and_saves_nothing(run):
    status, out, err = run("split_with_sizes_copy 2x6 1,2 dim=1 --save y.npz")
    assert (status, out, os.listdir()) == (2, "", [])
    assert "add up to 3, but self is float32[2,6] and dim 1 has 6" in err


def test_a_result_too_large_for_memory_is_refused(run):
    status, _, err = run("broadcast_to 1 10000000,10000000")
    assert status == 2 and "memory" in err


def test_files_in_and_out(run):
    np.save("x.npy", np.array([[1, 2], [3, 4]], ">f4", order="F"))
    save_file({"bias": np.float32([10, 20]), "weight": np.float32([0])}, "w.safetensors")
    assert run("add.Tensor x.npy w.safetensors:bias alpha=2 --save y.npy")[0] == 0
    assert np.load("y.npy").tolist() == [[21, 42], [23, 44]]
    assert run(f"{REMAP} --save y.safetensors")[0] == 0
    saved = {name: array.tolist() for name, array in load_file("y.safetensors").items()}
    assert saved == {"values": [2, 1, 1], "row_util": [1, 0, 2]}


@pytest.mark.parametrize(
    "line, message",
    [
        ("gelu 4 --save y.txt", "must end in"),
        ("gelu 4 --save absent/y.npy", "there is no folder"),
        ("gelu bf16:4 --save y.npy", "use .safetensors"),
        ("split_with_sizes_copy 4 2,2 --save y.npy", "holds one tensor, not 2"),
        ("split_with_sizes_copy 4 2,2 out=2,2 --save y.npy", "holds one tensor, not 2"),
        ("gelu 4 --expect absent.npy", "no such file"),
        ("gelu 4 --expect y.txt", "--expect takes"),
        ("gelu 4 --expect y.npy --no-check", "give one of them"),
        ("gelu 4 --expect y.npy --rtol -1", "not negative"),
        ("gelu 4 --expect y.npy --atol nan", "must be finite"),
        ("gelu 4 --rtol 0.1 --no-check", "asks for none"),
    ],
)
def test_bad_options_are_refused_before_running(run, monkeypatch, line, message):
    monkeypatch.setattr(type(get_backend("cpu")), "run", lambda *_: pytest.fail("it ran"))
    status, _, err = run(line)
    assert status == 2 and message in err


@pytest.mark.parametrize(
    "line, file",
    [
        ("gelu 3x4", "y.npy"),
        ("gelu bf16:3x4", "y.safetensors"),
        ("native_layer_norm 2x3 3 none none 1e-5", "y.safetensors"),
        ("split_with_sizes_copy 12 " + ",".join("1" * 12), "y.npz"),
        ("mm 9x300 300x9", "y.npy"),
    ],
)
def test_expect_accepts_what_was_saved_and_nothing_else(run, line, file):
    assert run(f"{line} --backend reference --save {file}")[0] == 0
    status, out, _ = run(f"{line} --expect {file}")
    assert status == 0 and f"matches {file}" in out
    assert run(f"{line} --expect {file} --seed 1")[0] == 1


@pytest.mark.parametrize(
    "options, status",
    [("", 1), ("--atol 0.02", 0), ("--atol 0.005", 1), ("--rtol 0.01", 0), ("--rtol 0.001", 1)],
)
def test_expect_with_tolerances(run, options, status):
    np.save("y.npy", np.float32([2, 4.01]))
    assert run(f"mul @1,2 2 --expect y.npy {options}")[0] == status


def test_expect_pairs_tensors_by_name_or_by_position(run):
    line = "split_with_sizes_copy @" + ",".join(map(str, range(12))) + " " + ",".join("1" * 12)
    parts = [np.float32([i]) for i in range(12)]
    np.savez("listed.npz", *parts)
    save_file({f"y{i}": part for i, part in enumerate(parts)}, "numbered.safetensors")
    np.savez("short.npz", *parts[1:])
    assert run(f"{line} --expect listed.npz")[0] == 0
    assert run(f"{line} --expect numbered.safetensors")[0] == 0
    status, _, err = run(f"{line} --expect short.npz")
    assert status == 2 and "the call has 12 results" in err

    np.savez("remap.npz", row_util=np.float32([1, 0, 9]), values=np.int64([2, 1, 1]))
    status, out, _ = run(f"{REMAP} --expect remap.npz")
    assert status == 1 and "row_util[2] is 2.0, expected 9.0" in out
    assert run(f"{REMAP} --expect remap.npz:values")[0] == 0
