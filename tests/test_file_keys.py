"""A key that nobody reads, in a case, workload or baseline file, is refused with its line."""

import json

import numpy as np
import pytest

from opforge import BadInput
from opforge.checker.bench.baseline import read_baseline
from opforge.checker.bench.figures import Measurement, Row
from opforge.checker.bench.limits import Limits
from opforge.checker.bench.report import as_fields
from opforge.checker.bench.workloads import FOLDER, load_workload, read_lines
from opforge.checker.cases.case_files import encode, read_cases
from opforge.cli.main import main
from opforge.core.paths import DATA
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()
X = encode(np.float32([1, 2]))
FORM = {"dtype": "float32", "shape": [2]}
CASE = {"op": "aten::add.Tensor", "args": [X, X], "kwargs": {"alpha": 1}, "expect": [FORM]}
REFUSAL = {"op": "aten::add.Tensor", "args": [X, X], "raises": "OpError"}
CALL = {"op": "aten::add.Tensor", "args": [FORM, FORM], "count": 3}


def second_line(tmp_path, first, second):
    path = tmp_path / "file.jsonl"
    path.write_text(f"{json.dumps(first)}\n{second if type(second) is str else json.dumps(second)}")
    return path


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CASE | {"kwarg": {}}, "unknown key 'kwarg' in a case; did you mean 'kwargs'"),
        ({"op": "neg", "args": [X], "expected": [X]}, "'expected' .* did you mean 'expect'"),
        (CASE | {"expect": [FORM | {"values": [7]}]}, "'values' in a tensor; it takes .*data"),
        (CASE | {"expect": [X | {"rtoll": 1}]}, "did you mean 'rtol'"),
        (CASE | {"args": [[X | {"stride": [2]}], X]}, "did you mean 'strides'"),
        (CASE | {"after": {"0": FORM | {"Data": ""}}}, "did you mean 'data'"),
        (CASE | {"kwargs": {"alpha": {"dtype": "int8", "shap": []}}}, "did you mean 'shape'"),
        (CASE | {"kwargs": {"alhpa": 2}}, "of add.Tensor; did you mean 'alpha'"),
        (REFUSAL | {"kwargs": {"alhpa": 2}}, "did you mean 'alpha'"),
        (json.dumps(CASE)[:-1] + ', "expect": [null]}', "'expect' is given twice"),
        (CASE | {"args": [X, {"dtype": "float32", "data": ""}]}, '"data" but no "shape"'),
        (CASE | {"args": [X, X | {"reversed": [-1]}]}, '"reversed" must list its dims'),
        (CASE | {"args": [X, X | {"strides": [1], "byte_strides": [8]}]}, "not both"),
        (CASE | {"args": [X, X | {"readonly": "false"}]}, "true or false"),
        (CASE | {"expect": [X | {"atol": np.inf}]}, "finite"),
        (REFUSAL | {"after": {"0": X}}, 'has no "after"'),
    ],
)
def test_cases(tmp_path, line, cause):
    with pytest.raises(BadInput, match=f"file.jsonl:2: .*{cause}"):
        read_cases(second_line(tmp_path, CASE, line), CATALOG)


def test_check_exits_2_for_a_misspelt_keyword(tmp_path, capsys):
    path = second_line(tmp_path, CASE, REFUSAL | {"kwargs": {"alhpa": 2}})
    assert main(["check", "--cases", str(path)]) == 2
    assert "file.jsonl:2: unknown key 'alhpa'" in capsys.readouterr().err


def test_labels_and_every_layout_are_known(tmp_path):
    odd = np.ndarray(2, np.float32, np.zeros(16, np.uint8), 6, [-5])
    odd.flags.writeable = False
    labels = {"id": "a", "source": "b", "fault": "c", "version": 1}
    case = CASE | labels | {"args": [encode(odd), encode(np.zeros(4, np.float32)[::2])]}
    assert read_cases(second_line(tmp_path, CASE, case), CATALOG)[1].fields == case


def test_the_projects_own_files_open():
    assert read_cases(DATA / "benchmarks/findings/pytorch.jsonl", CATALOG)
    assert read_cases(DATA / "benchmarks/findings/executorch.jsonl", CATALOG)
    assert min(len(read_lines(path)) for path in FOLDER.glob("*.jsonl")) > 10


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (CALL | {"counts": 6}, "unknown key 'counts' in a call; did you mean 'count'"),
        (CALL | {"args": [FORM, FORM | {"ranges": [0, 1]}]}, "did you mean 'range'"),
        (CALL | {"args": [[FORM | {"strides": [2]}]]}, "'strides' in a tensor; it takes"),
        (CALL | {"kwargs": {"alpha": {"dtype": "int8", "Shape": []}}}, "did you mean 'shape'"),
        (CALL | {"kwargs": {"alhpa": 2}}, "did you mean 'alpha'"),
        (CALL | {"args": [FORM, {"dtype": "int8", "range": [0, 1]}]}, 'no "shape"'),
        ({"includes": "remap"}, "did you mean 'include'"),
        ({"include": "remap", "count": 2}, 'the only line with "include"'),
        (json.dumps(CALL)[:-1] + ', "count": 4}', "'count' is given twice"),
    ],
)
def test_workloads(tmp_path, line, cause):
    with pytest.raises(BadInput, match=f"file.jsonl:2: .*{cause}"):
        load_workload(CATALOG, str(second_line(tmp_path, CALL, line)))


def test_a_workload_has_labels_and_comments_as_cases_do(tmp_path):
    path = second_line(tmp_path, CALL | {"id": "a", "source": "b"}, "# the end")
    assert [item.count for item in load_workload(CATALOG, str(path)).items] == [3]


def report():
    seconds = {"opforge": 1.0, "torch": 2.0, "mine.py:add": 3.0}
    measurement = Measurement(
        'a "name": with a colon',
        "cpu",
        1,
        versions=dict.fromkeys(seconds, "1"),
        limits=Limits(1e9, {"read": {1024: 1e9}}),
        rows=[Row("add 2 2", 1, 2, False, seconds=seconds)],
    )
    return json.dumps(as_fields([measurement], "a CPU", False), indent=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_opens(tmp_path, encoding):
    (tmp_path / "b.json").write_text(report(), encoding, newline="\r\n")
    assert [*read_baseline(tmp_path / "b.json").seconds.values()] == [{("add 2 2", 0): 1.0}]


@pytest.mark.parametrize(
    "key",
    [
        *("format", "version", "measurements", "threads", "bandwidth", "seconds", "bytes_read"),
        *("gb_per_second", "model_ratio"),
    ],
)
def test_baselines(tmp_path, key):
    before, _, after = report().partition(f'"{key}":')
    (tmp_path / "b.json").write_text(f'{before}"{key}x":{after}')
    line = before.count("\n") + 1
    with pytest.raises(BadInput, match=f"b.json:{line}: unknown key .* did you mean '{key}'"):
        read_baseline(tmp_path / "b.json")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ('"opforg": 1.0', "did you mean 'opforge'"),
        ('"opforge": 1.0, "opforge": 5.0', "given twice"),
    ],
)
def test_our_time_in_a_baseline_is_never_lost(tmp_path, typed, cause):
    (tmp_path / "b.json").write_text(report().replace('"opforge": 1.0', typed))
    with pytest.raises(BadInput, match=cause):
        read_baseline(tmp_path / "b.json")


def test_a_programs_report_is_named_as_one(tmp_path):
    saved = json.loads(report()) | {"measurements": [{"program": "block.ops"}]}
    (tmp_path / "b.json").write_text(json.dumps(saved))
    with pytest.raises(BadInput, match=r"times the program block\.ops"):
        read_baseline(tmp_path / "b.json")
