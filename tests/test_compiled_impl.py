"""`--impl kernel.c` and `--impl lib.so`."""

import json
import subprocess

import numpy as np
import pytest

from opforge.checker.adapters import load_impl
from opforge.checker.verdict.verify import verify
from opforge.cli.main import main
from opforge.core.errors import BadInput, Unsupported
from opforge.runner.catalog import load_catalog

KERNEL = """
#include "mine_ops.h"
of_status mine_alias_copy_run(const of_value *args, of_call *call) {
    const of_tensor *x = args[0].as.tensor;
    if (x->dtype != OF_FLOAT32 || x->rank != 1) return OF_UNSUPPORTED;
    float *from = x->data, *to = call->outputs[0].data;
    const int64_t n = x->shape[0];
    for (int64_t i = 0; i < n; i++) to[i] = from[i * x->strides[0]];
    return OF_OK;
}
"""


def judged(tmp_path, source, x=None, name="alias_copy"):
    (tmp_path / "kernel.c").write_text(source)
    op, arguments = load_catalog().resolve(name, [np.arange(5, dtype="f") if x is None else x], {})
    return verify(op, arguments, load_impl(str(tmp_path / "kernel.c")), external=True).comparison


def test_a_right_kernel_passes_and_may_decline(tmp_path):
    assert judged(tmp_path, KERNEL, np.arange(9, dtype=">f4")[::-2]).ok
    with pytest.raises(Unsupported, match="OF_UNSUPPORTED"):
        judged(tmp_path, KERNEL, np.arange(3))


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("i < n", "i <= n", "memory after result 0 was written"),
        ("i = 0", "i = 1", "never written"),
        ("return OF_OK", "from[0] = 7; return OF_OK", "the input self was changed"),
    ],
)
def test_memory_faults_are_named(old, new, problem, tmp_path):
    assert problem in judged(tmp_path, KERNEL.replace(old, new)).problem


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("OF_OK", "OF_FINE", r"(?s)cannot compile .*kernel\.c:\d+:.*OF_FINE"),
        ("const of_value", "of_value", "conflicting types"),
        ("alias_copy_run", "alias_run", "does not export aten_alias_copy_run.*has mine_alias_run"),
        ("return OF_OK", "int helper(void); return helper()", "cannot .*helper"),
    ],
)
def test_what_cannot_be_called_is_bad_input(old, new, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        judged(tmp_path, KERNEL.replace(old, new))


def test_a_longer_ops_name_is_not_taken_for_a_namespace(tmp_path):
    (tmp_path / "kernel.c").write_text(KERNEL)
    with pytest.raises(BadInput, match="does not export aten_copy_run"):
        load_impl(str(tmp_path / "kernel.c")).require(load_catalog().op("aten::copy"))


@pytest.mark.slow
def test_check_outlives_a_crash(tmp_path, capsys):
    (tmp_path / "kernel.c").write_text(
        KERNEL.replace("const of_tensor *x", "__builtin_trap(); const of_tensor *x")
    )
    words = ["--impl", str(tmp_path / "kernel.c"), "--count", "1", "--no-shrink"]
    assert main(["check", *words]) == 1
    assert "crashed with SIG" in capsys.readouterr().out


@pytest.mark.slow
def test_a_library_from_an_export_passes_check_and_is_timed(tmp_path, capsys):
    ops = "cat,index_put_"
    choice = ["--ops", ops, "--dtypes", "float32", "--namespace", "other"]
    assert main(["export", "--to", "c", *choice, "-o", str(tmp_path)]) == 0
    library = str(tmp_path / "lib.so")
    sources = tmp_path.glob("src/**/*.c")
    subprocess.run(["cc", "-shared", "-fPIC", *sources, "-lm", "-o", library], check=True)
    capsys.readouterr()
    assert main(["check", "--impl", library, "--dtype", "f32", "--count", "10", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [each["op"] for each in report["checks"]] == ["cat", "index_put_"]
    assert (report["compared"], report["refusals"] > 10) == (20, True)
    assert main(["bench", "cat", "2x3,4x3", "--impl", library, "--against", "none"]) == 0
