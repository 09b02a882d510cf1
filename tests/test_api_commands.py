"""`opforge.check`, `run`, `bench`, `lower` and `export`, as users call them."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from manual_files import MAKERS

import opforge
from opforge.cli.main import main
from opforge.core.paths import DATA

QUICK = {"dtypes": ["float32"], "valid_only": True, "count": 10, "jobs": 1}
BLOCK = """\
def main(x: f32[3, 1, 8], y: f32[3, 1, 8]):
    unused = empty.memory_format([0, 4])
    b = broadcast_to(y, [-1, -1, -1])
    return sub.Tensor(x, b)
"""
X = np.arange(24, dtype=np.float32).reshape(3, 1, 8)
SIGN = 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("block.ops").write_text(BLOCK)
    MAKERS["model.pt2"](Path("model.pt2"))


class Notes(opforge.Observer):
    def __init__(self):
        self.said = []

    def note(self, text):
        self.said.append(text)


def forgets_the_tail(x):
    out = -x.copy(order="C").reshape(-1)
    out[4:] = 0
    return out.reshape(x.shape)


def times_sign(x):
    return x * np.float32(SIGN)


def test_a_right_lambda_passes_in_silence(capfd):
    report = opforge.check("neg", impl=lambda x: print("called") or -x, **QUICK)
    assert report.ok and report and report.compared == 10 and report.failures == []
    assert repr(report).startswith("passed: 10 results")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("in_process", [False, True])
def test_a_failure_holds_the_shrunk_call_and_a_line_that_reruns_it(in_process):
    report = opforge.check("neg", impl=forgets_the_tail, in_process=in_process, **QUICK)
    assert not report.ok and not report and report.as_dict()["failed"] > len(report.failures)
    failure = report.failures[0]
    (x,) = failure.args
    assert 5 <= x.size <= 8 and failure.kwargs == {} and failure.kind == "wrong result"
    assert not np.array_equal(forgets_the_tail(x), -x, equal_nan=True)
    assert "wrong" in failure.message and failure.message in repr(report)
    again = eval(failure.rerun)
    assert again.compared == 1 and again.failures[0].message == failure.message


def test_a_failure_that_is_not_shrunk_holds_its_call_too():
    def wrong(x, *, approximate):
        return x + np.float32(1)

    failure = opforge.check("gelu", impl=wrong, shrink=False, **QUICK).failures[0]
    assert wrong(*failure.args, **failure.kwargs).dtype == np.float32
    assert failure.saved is None and eval(failure.rerun).failures[0].shrunk_from == failure.call


def test_a_closure_that_crashes_costs_one_call():
    most = 4

    def crashes(x):
        return -x if x.size <= most else os.kill(os.getpid(), signal.SIGKILL)

    report = opforge.check("neg", impl=crashes, shrink=False, **QUICK)
    assert report.compared == 10 and report.failures[0].kind == "crash"
    assert report.failures[0].args[0].size > most


def test_a_worker_sees_the_module_as_it_is_now(monkeypatch):
    monkeypatch.setitem(globals(), "SIGN", -1)
    notes = Notes()
    assert opforge.check("neg", impl=times_sign, observer=notes, **QUICK).ok and not notes.said


@pytest.mark.parametrize("obstacle", ["lock", "module"])
def test_what_cannot_be_sent_runs_on_the_callers_thread(obstacle, monkeypatch):
    held = threading.Lock() if obstacle == "lock" else types.ModuleType("only_here")
    monkeypatch.setitem(sys.modules, "only_here", held)
    threads, notes = set(), Notes()

    def negate(x):
        threads.add(held and threading.get_ident())
        return -x

    assert opforge.check("neg", impl=negate, observer=notes, **QUICK | {"jobs": 2}).ok
    assert threads == {threading.get_ident()} and "runs in this process" in notes.said[0]


def test_a_function_of_a_script_with_no_file_is_sent():
    check = "opforge.check('neg', impl=f, count=2, dtypes='f32', jobs=1)"
    script = f"import opforge\ndef f(x): print('here'); return -x\nprint({check}.compared)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.stdout, done.stderr) == (b"2\n", b"")


def test_nothing_compared_is_no_pass():
    def unsupported(x):
        raise NotImplementedError("not yet")

    report = opforge.check("neg", impl=unsupported, in_process=True, **QUICK)
    assert (report.ok, report.compared, report.failures) == (False, 0, [])
    assert "not yet" in report.why_nothing_was_compared()


def test_a_report_is_what_the_command_prints(capsys):
    report = opforge.check(["neg", "ab?"], dtypes=np.float32, count=2, in_process=True)
    assert main(["check", "neg", "ab?", "--dtype", "f32", "--count", "2", "--json"]) == 0
    ours, printed = report.as_dict(), json.loads(capsys.readouterr().out)
    for check in (*ours["checks"], *printed["checks"]):
        del check["seconds"]
    assert ours == printed and report.compared == 4
    opforge.write_junit(report, "report.xml")
    assert Path("report.xml").read_text().count("<testcase") == 2


def test_a_programs_wrong_step_comes_with_its_inputs():
    assert opforge.check(Path("block.ops"), [X, X]).ok
    impl = lambda a, b, *, alpha: a + b  # noqa: E731
    report = opforge.check("block.ops", {"x": X, "y": X * 2}, ops="sub.Tensor", impl=impl)
    (failure,) = report.failures
    assert not report.ok and report.compared == 1 and failure.op == "sub.Tensor"
    assert np.array_equal(failure.args, [X, X * 2]) and failure.kwargs == {"alpha": 1}
    assert not eval(failure.rerun).ok


def test_own_ops_are_checked_wherever_the_caller_has_gone(monkeypatch):
    opforge.new("acme::softcap", registry="mine.yaml")
    mine = opforge.load("mine.yaml")
    monkeypatch.chdir("/")
    impl = lambda x, *_: x * 0 + 77  # noqa: E731
    failure = mine.check("softcap", impl=impl, **QUICK).failures[0]
    assert failure.op == "acme::softcap" and not eval(failure.rerun).ok
    with pytest.raises(opforge.OpError, match="softcap"):
        opforge.check("softcap")


def test_run_takes_values_or_text():
    for args in ([X, X * 2], {"self": X, "other": X * 2}):
        assert np.array_equal(opforge.run("sub.Tensor", args).results["out"], -X)
    assert np.array_equal(opforge.run("block.ops", [X, X * 2]).results["out"], -X)
    ran = opforge.run("neg", "f32:2x3", impl=np.abs)
    assert (ran.status, ran.ok, ran.seconds) == ("failed", False, None) and "wrong" in ran.message
    assert opforge.run("neg", "f32:2x3", seed=2).command == "opforge run neg f32:2x3 --seed 2"
    assert opforge.run("neg", [X], check=False).message == "check=False was given"
    first, second = (opforge.run("rand", [[5]], seed=3).results["out"] for _ in range(2))
    assert np.array_equal(first, second)


def test_bench_times_a_closure_and_saves_nothing_of_a_wrong_one():
    options = {"against": "none", "threads": 1, "turns": 1, "save": "times.json"}
    wrong = opforge.bench("neg", [X], impl=lambda x: x.copy(), **options)
    assert not wrong.ok and "wrong result" in wrong.failures[0]
    assert not Path("times.json").exists()
    report = opforge.bench("neg", [X], impl=lambda x: -x, **options)
    assert report.ok and len(report.measurements[0].rows[0].seconds) == 2
    assert json.loads(Path("times.json").read_text()) == json.loads(json.dumps(report.as_dict()))


def test_lower_and_export_do_what_their_commands_do(capsys):
    module = opforge.lower("block.ops", to="tosa", output="block.mlir")
    done = opforge.export(needed_by="model.pt2", to="c", output="out")
    assert capsys.readouterr() == ("", "")
    assert main(["lower", "block.ops", "--to", "tosa"]) == 0
    assert capsys.readouterr().out == str(module) == Path("block.mlir").read_text()
    assert main(["export", "--for", "model.pt2", "--to", "c", "-o", "out", "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["unchanged"] == list(done.written) and again["ops"] == done.ops


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("check('neg', impl=abs, backend='cpu')", "give impl or backend, not both"),
        ("check('neg', impl=3)", "impl is 3, but must be a callable"),
        ("check('neg', impl='torh')", "impl does not know 'torh'; did you mean 'torch'?"),
        ("check('neg', impl='no.py:f')", "impl no.py:f: there is no file"),
        ("check('mm', impl=lambda x: x)", "cannot be called as mm(self, mat2)"),
        ("check(impl=abs)", "name the op that builtins:abs implements"),
        ("check(abs)", "give the function as impl"),
        ("check([])", "subject is empty"),
        ("check([3])", "subject is [3], but must be a name"),
        ("check('neg', against=abs)", "must be 'reference' or 'torch'"),
        ("check('neg', dtypes=['flaot32'])", "dtypes: unknown dtype 'flaot32'"),
        ("check('gelu', dtypes='bool')", "dtypes matches nothing"),
        ("check('neg', count=0)", "count is 0, but must be an integer of at least 1"),
        ("check('neg', seed='1')", "seed is '1', but must be an integer"),
        ("check('neg', jobs=True)", "jobs is True"),
        ("check('neg', shard='1/4')", "shard is '1/4', but must be (I, N)"),
        ("check('neg', timeout=-1)", "timeout is -1, but must be above 0"),
        ("check('neg', '2x3')", "args is for a model or a program"),
        ("check('neg', sanitize=True, in_process=True)", "neither goes with in_process"),
        ("check('block.ops', count=3)", "count is for checking ops, not the steps of block.ops"),
        ("check('block.ops', [X, X, X])", "one input too many"),
        ("check('block.ops', [X[0]])", "x is float32[1,8], but must be float32[3,1,8]"),
        ("run('neg', X)", "args must be a list or a dict of values, or text"),
        ("run('neg', '\"2')", "cannot read args"),
        ("run('neg', rtol=1, check=False)", "rtol sets what a check allows, and check=False"),
        ("run('neg', rtol='1')", "rtol is '1', but must be finite"),
        ("run(None)", "subject is None"),
        ("bench('neg', threads=[0])", "threads is 0, but must be an integer from 1"),
        ("bench('neg', ops='neg')", "ops picks among a workload's calls"),
        ("bench('neg', impl=lambda x, lock=LOCK: x)", "cannot be pickled"),
        ("lower('block.ops', to='toza')", "to is 'toza', but must be tosa or stablehlo; did you"),
        ("lower('neg', to='tosa', output=1)", "output is 1"),
        ("export('neg', to='c', output='o', calls='neg 3')", 'calls is for to="vulkan"'),
        ("export('neg', to='c', output='o', namespace='of')", "namespace 'of' cannot be used"),
    ],
)
def test_an_error_names_the_parameter_and_no_flag(call, message):
    with pytest.raises(opforge.BadInput, match=re.escape(message)) as caught:
        eval(f"opforge.{call}")
    assert "--" not in str(caught.value)


def test_flags_are_named_only_while_a_command_runs(capsys):
    assert main(["check", "gelu", "--dtype", "bool"]) == 2
    assert "--dtype matches nothing" in capsys.readouterr().err
    with pytest.raises(opforge.BadInput, match=r"^dtypes matches nothing"):
        opforge.check("gelu", dtypes="bool")


def test_every_public_name_is_documented_and_none_is_imported_early():
    page = (DATA / "docs" / "api.md").read_text()
    for name in opforge.__all__:
        assert getattr(opforge, name).__doc__ and re.search(rf"\b{name}\b", page), name
    script = "import sys, opforge; print([*{'numpy', 'opforge.api'} & sys.modules.keys()])"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[]\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_examples_of_the_reference_page_work():
    page = (DATA / "docs" / "api.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert len(examples) > 10
    exec("\n".join(examples), {"__name__": "__main__"})
