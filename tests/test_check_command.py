"""`opforge check` and `opforge run` on other people's kernels, with their options for CI."""

import json
import re
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from opforge.cli.main import main

KERNELS = """
import os, signal, time
import numpy as np

def right(x):
    assert type(x) is np.ndarray
    print("chatter")
    if x.dtype == bool:
        raise TypeError("any words will do")
    return -x

def tail(x):
    out = np.array(-x)
    if x.size > 16 and x.size % 16:
        out.flat[-1] = 7
    return out

def strided(x):
    return -np.abs(x) if min(x.strides, default=0) < 0 and x.size > 1 else -x

def crashes(x):
    if x.size > 2:
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGSEGV)
    return -x

def hangs(x):
    while x.shape == ():
        time.sleep(1)
    return -x

calls = []
def tires(x):
    calls.append(x)
    return -x if len(calls) < 3 else x

def lenient(x):
    return ~x if x.dtype == bool else -x

def forges(x):
    print("]]></failure><testcase/>\\n  rerun: false\\r\\x1b[2J[bold]\\0", flush=True)
    raise ValueError("<a b='\\x1b[31m'>&\\r  rerun: false\\ufffe")

def unfinished(x):
    raise NotImplementedError("later")

def add(a, b, *, alpha):
    assert type(a) is type(b) is np.ndarray
    return (a.astype("f8") + np.float32(alpha) * b.astype("f8")).astype("f4")

def pool(x, kernel_size, stride, padding, *_):
    assert (kernel_size, padding) == ([2, 2], [0, 0])
    return x.reshape(1, 2, 2, 2, 2).mean((2, 4))

def empty(size, *, dtype, layout, device, pin_memory, memory_format):
    assert dtype is None or isinstance(dtype, np.dtype)
    return np.empty(size, dtype or "f4")
"""


@pytest.fixture(autouse=True)
def kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("opforge.checker.runs.shrinking.SECONDS_FOR_ONE", 600)  # on any machine
    (tmp_path / "k.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("def f(:\n")


@pytest.fixture
def check(capsys):
    def call(line):
        status = main(["check", *shlex.split(line), "--json", "--failures", "found"])
        return status, json.loads(capsys.readouterr().out)

    return call


def failures(report):
    sides = [each[side] for each in report["checks"] for side in ("valid", "invalid")]
    return [failure for side in sides for failure in side["failures"]]


def shrunk(report):
    return next(failure for failure in failures(report) if failure["saved"])


def rerun(command):
    return subprocess.run(
        [sys.executable, "-m", *shlex.split(command)], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "line",
    [
        "neg --impl k.py:right",
        "add.Tensor --impl k.py:add --dtype f32 --valid-only",
        "empty.memory_format --impl k.py:empty --valid-only",
    ],
)
def test_a_right_function_passes(check, line):
    status, report = check(f"{line} --count 20")
    assert (status, report["compared"], failures(report)) == (0, 20, [])


def test_a_failure_is_shrunk_saved_and_rerun_by_its_line(check):
    status, report = check("neg --impl k.py:tail --valid-only --count 3")
    failure = shrunk(report)
    assert (status, failure["kind"], failure["elements"]) == (1, "wrong result", 17)
    assert failure["rerun"].startswith("opforge run neg f32@0,0,")
    again = rerun(failure["rerun"])
    assert again.returncode == 1 and failure["problem"] in again.stdout
    assert check(f"--cases {failure['saved']} --impl k.py:right")[0] == 0


def test_a_failure_that_words_cannot_say_is_rerun_from_its_file(check):
    failure = shrunk(check("neg --impl k.py:strided --valid-only --dtype f32")[1])
    assert failure["elements"] == 2 and re.search(r"strides \[.*-", failure["call"])
    status, again = check(failure["rerun"].removeprefix("opforge check"))
    assert "--cases" in failure["rerun"] and status == 1
    assert failures(again)[0]["problem"] == failure["problem"]


def test_a_crash_costs_one_case(check):
    status, report = check("neg --impl k.py:crashes --valid-only --count 12")
    failure = shrunk(report)
    assert status == 1 and report["compared"] == 12 > report["failed"] > 1
    assert "SIGSEGV" in failure["problem"] and failure["output"] == "last words"
    assert failure["elements"] <= 4
    again = rerun(failure["rerun"])
    assert (
        again.returncode == 1 and "FAIL neg on k.py:crashes: crashed with SIGSEGV" in again.stdout
    )


def test_a_failure_that_needs_earlier_calls_is_rerun_with_them(check):
    failure = failures(check("neg --impl k.py:tires --valid-only --count 3 --jobs 1")[1])[0]
    assert "did not fail again alone" in failure["note"] and failure["saved"] is None
    assert check(failure["rerun"].removeprefix("opforge check"))[0] == 1


def test_a_hang_costs_one_case(check):
    status, report = check("neg --impl k.py:hangs --valid-only --count 8 --timeout 1 --no-shrink")
    assert (status, report["compared"], list(report["failures_by_kind"])) == (1, 8, ["hang"])
    again = rerun("opforge run neg f32[] --impl k.py:hangs --timeout 0.2 --json")
    assert again.returncode == 1 and "no answer" in json.loads(again.stdout)["problem"]


def test_accepting_an_invalid_call_is_told_apart(check):
    status, report = check("neg --impl k.py:lenient --count 10 --junit out.xml")
    assert (status, list(report["failures_by_kind"])) == (1, ["accepted an invalid call"])
    assert check(shrunk(report)["rerun"].removeprefix("opforge check"))[0] == 1
    suites = ElementTree.parse("out.xml").getroot()
    assert (suites.get("tests"), suites.get("failures")) == ("1", "1")
    assert "rerun: opforge check neg" in suites.find("*/testcase[@name='neg']/failure").text


def test_users_text_changes_neither_the_xml_nor_the_terminal_nor_the_rerun(tmp_path, capsys):
    odd = "it's $(false) `x` \\ \x1b[31m\n  rerun: é"
    (tmp_path / f"{odd}.py").write_text(KERNELS)
    impl = ["--impl", f"{odd}.py:forges"]
    options = ["--count", "1", "--valid-only", "--failures", odd, "--junit", "out.xml"]
    assert main(["check", "neg", *impl, *options]) == 1
    printed = capsys.readouterr().out
    suites = ElementTree.parse("out.xml").getroot()
    tags = ["testsuites", "testsuite", "testcase", "failure", "system-out"]
    assert [element.tag for element in suites.iter()] == tags
    for text in (printed, suites.find("*/*/failure").text):
        assert text.replace("\n", "").isprintable() and "]]></failure><testcase/>" in text
        (line,) = re.findall("^  rerun: (.*)", text, re.MULTILINE)
        words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True)
        assert words.split("\0")[-3:-1] == impl


def test_a_run_that_compares_nothing_is_no_pass(check):
    status, report = check("neg --impl k.py:unfinished --count 3 --junit out.xml")
    assert (status, report["passed"], report["checks"][0]["status"]) == (3, False, "unsupported")
    assert ElementTree.parse("out.xml").getroot().get("errors") == "1"


def test_shards_and_jobs_share_out_the_same_calls(check):
    def failed(options):
        report = check(f"neg --impl k.py:tail --valid-only --count 45 --no-shrink {options}")[1]
        return [(failure["number"], failure["problem"]) for failure in failures(report)]

    first, second = failed("--shard 1/2 --jobs 1"), failed("--shard 2/2 --jobs 1")
    assert first and second and sorted(first + second) == failed("--jobs 3")


def test_a_budget_ends_a_run_that_has_no_count(check):
    status, report = check("neg --impl k.py:right --budget 0.2")
    assert status == 0 and report["compared"] > 0


def test_pytorch_is_killed_by_the_lowest_integer_over_minus_one(check, torch):
    status, report = check("div.Tensor_mode --impl torch --valid-only")
    crash = next(f for f in failures(report) if f["kind"] == "crash" and f["saved"])
    assert status == 1 and "SIGFPE" in crash["problem"] and crash["elements"] <= 2
    assert "@-1" in crash["rerun"]


def test_pytorch_can_judge(capsys, torch):
    assert main(shlex.split("run neg 17 --impl k.py:tail --against torch")) == 1
    assert "against torch" in capsys.readouterr().out
    assert main(shlex.split("run neg bf16:17 --against torch")) == 0
    assert "matches torch" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("neg --impl k.py:rihgt", "k.py has no function 'rihgt'; did you mean 'right'"),
        ("neg --impl k.py:add", "cannot be called as neg(self)"),
        ("neg --impl broken.py:f", "SyntaxError"),
        ("neg --impl absent.py:f", "there is no file absent.py"),
        ("neg --impl k.py", "a file and a function"),
        ("neg --impl troch", "did you mean 'torch'"),
        ("--impl k.py:right", "name the op"),
        ("neg --impl k.py:right --backend cpu", "not both"),
        ("neg --against numpy", "it takes reference or torch"),
        ("gelu --dtype i8", "no call of gelu is int8"),
        ("gelu --dtype f33", "unknown dtype"),
        ("gelu --shard 3/2", "from 1 to N"),
        ("gelu --budget nan", "must be above 0"),
        ("gelu --junit absent/out.xml", "there is no folder"),
        ("gelu --sanitize --backend tosa", "runs none"),
        ("--cases absent.jsonl", "No such file"),
        ("--cases k.py", "k.py:2: the case is damaged"),
    ],
)
def test_bad_input(capsys, line, cause):
    assert main(["check", *shlex.split(line)]) == 2
    assert cause in capsys.readouterr().err


def test_a_function_gets_its_lists_in_full(capsys):
    line = "run avg_pool2d 1x4x4 2 [] [] --impl k.py:pool"
    assert main(shlex.split(line)) == 0, capsys.readouterr().out
