import json
import lzma

import numpy as np
import pytest

from opforge import BadInput
from opforge.checker.cases.case_files import Recorded, decode, encode, read_cases, record
from opforge.checker.cases.sequence import valid_call
from opforge.checker.findings import Status
from opforge.checker.verdict.recorded import answers
from opforge.checker.verdict.trial import Trial, case_of
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()
BASE = np.arange(24, dtype=np.float32).reshape(4, 6)
X = encode(np.float32([1, 2]))
CASE = {"op": "aten::neg", "args": [X], "kwargs": {}, "expect": [encode(np.float32([-1, -2]))]}


def status(fields):
    op = CATALOG.op(fields["op"])
    case = case_of(op, Recorded(fields), external=False)
    return Trial(get_backend("reference")).attempt(op, case).status


@pytest.mark.parametrize(
    "array",
    [
        BASE.T,
        BASE[::-1, ::-2],
        np.broadcast_to(BASE[1], (3, 6)),
        np.ndarray((2, 3), np.float32, BASE.view(np.uint8).copy(), 1, (24, 8)),
        np.ndarray(3, np.int16, BASE.view(np.uint8).copy(), 12, [-5]),
        np.complex64([1 + 2j, np.nan])[::-1],
        np.array(-0.0),
    ],
)
def test_values_and_layouts_survive(array):
    fields = json.loads(json.dumps(encode(array)))
    back = decode(fields)
    assert (back.tobytes(), back.dtype, back.strides) == (
        array.tobytes(),
        array.dtype,
        array.strides,
    )
    assert (back.flags.aligned, back.flags.writeable) == (
        array.flags.aligned,
        array.flags.writeable,
    )
    assert min(fields.get("strides", [0])) >= 0  # which is all that other readers know


def near(**limits):
    return {"expect": [{**encode(np.float32([-1, -2.01])), **limits}]}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, Status.PASSED),
        (near(), Status.WRONG),
        (near(rtol=0.01), Status.PASSED),
        (near(atol=0.005), Status.WRONG),
        ({"expect": [None]}, Status.PASSED),
        ({"expect": [{"dtype": "float32", "shape": [2]}]}, Status.PASSED),
        ({"expect": [{"dtype": "float64", "shape": [2]}]}, Status.WRONG),
        ({"after": {"0": encode(np.float32([1, 3]))}}, Status.WRONG),
        ({"raises": "RuntimeError"}, Status.ACCEPTED),
        ({"raises": "RuntimeError", "args": [encode(np.array([True]))]}, Status.PASSED),
        ({"args": [encode(np.array([True]))]}, Status.REFUSED),
    ],
)
def test_recorded_answers_are_the_judge(change, expected):
    assert status(CASE | change) is expected


@pytest.mark.parametrize("name", ["mm", "split_with_sizes_copy.out", "remap_indices_update_utils"])
def test_the_answers_that_are_saved_suit_another_reader(name):
    op = CATALOG.op(name)
    for index in range(4):
        arguments = valid_call(op, 0, index)
        fields = record(op, arguments, True).fields | answers(
            op, arguments, get_backend("reference")
        )
        assert all("data" in answer for answer in fields["expect"])
        assert status(fields | {"source": "elsewhere"}) is Status.PASSED


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(CASE)[:-9], "not JSON"),
        ("[" * 100_000, "damaged"),
        ("[]", "not an object"),
        (CASE | {"raises": "x"}, 'either "expect" or "raises"'),
        (CASE | {"version": "1"}, "whole number"),
        (CASE | {"expect": [3]}, "must hold tensors"),
        (CASE | {"after": {"4": X}}, "no argument 4"),
        (CASE | {"args": [X | {"dtype": "object"}]}, "unknown dtype"),
        (CASE | {"args": [X | {"shape": [3]}]}, "holds 8 bytes"),
        (CASE | {"args": [X | {"shape": [-2]}]}, "negative size"),
        (CASE | {"args": [X | {"data": "?"}]}, "base64"),
        (CASE | {"args": [X | {"strides": [1, 1]}]}, "one for each dim"),
        (CASE | {"args": [X | {"strides": [2**55]}]}, "memory"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_damaged_line_is_named(tmp_path, line, cause):
    path = tmp_path / "cases.jsonl"
    path.write_text(f"{json.dumps(CASE)}\n{line if isinstance(line, str) else json.dumps(line)}\n")
    with pytest.raises(BadInput, match=f"cases.jsonl:2: .*{cause}"):
        read_cases(path)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_any_encoding_and_line_end_reads_the_same(tmp_path, encoding, end):
    case = CASE | {"id": "é\u2028"}
    line = json.dumps(case, ensure_ascii=False)
    (tmp_path / "c.jsonl").write_bytes(
        f"{line} {end}{end}# a{end}  // b{end}{line}".encode(encoding)
    )
    assert read_cases(tmp_path / "c.jsonl") == [Recorded(case, 1), Recorded(case, 5)]


def test_a_newer_version_is_refused_by_name(tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text(f'{json.dumps(CASE | {"version": 1})}\n{{"version": 2, "call": 0}}')
    with pytest.raises(BadInput) as refusal:
        read_cases(path)
    assert str(refusal.value).startswith(f"{path}:2: the case has format version 2, newer than")


def test_a_tensor_past_the_memory_is_not_called_damage(tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text(json.dumps(CASE | {"args": [{"dtype": "float32", "shape": [2**50]}]}))
    with pytest.raises(BadInput) as refusal:
        read_cases(path)
    assert str(refusal.value).startswith(f"{path}:1: a tensor needs")


def test_bytes_that_are_not_text_are_named(tmp_path):
    (tmp_path / "c.jsonl").write_bytes(b'{"op": "\xe9"}')
    with pytest.raises(BadInput, match="not text in UTF-8"):
        read_cases(tmp_path / "c.jsonl")


def test_compressed_files(tmp_path):
    path, packed = tmp_path / "cases.jsonl.xz", lzma.compress(json.dumps(CASE).encode())
    path.write_bytes(packed)
    assert read_cases(path) == [Recorded(CASE, 1)]
    path.write_bytes(packed[:-20])
    with pytest.raises(BadInput, match="damaged"):
        read_cases(path)
