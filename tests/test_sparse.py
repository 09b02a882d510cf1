"""FBGEMM's sparse ops and the embedding bag, on values that FBGEMM 1.8 and PyTorch 2.13 gave."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import missing

import opforge
from opforge.core.errors import OpError

LOOKUP = "int_nbit_split_embedding_codegen_lookup_function"
PEERED = ["fbgemm::[A-Za-qs-z]*", "_embedding_bag*"]  # the wheel lacks the remap and our own step


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)


def u8(*values):
    return np.array(values, np.uint8)


def count(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def tables(indices=(1, 0, -1, 1), mode=0, factors=None):
    """A float32 table and an int4 one with a scale of 1 and a bias of 2, each with 2 rows of 2."""
    memory = np.concatenate([count(4).view(np.uint8), u8(0, 60, 0, 64, 0x21, 0, 60, 0, 64, 0x43)])
    layout = i32(3, 3), i64(0, 16), u8(0, 3), i32(0, 2, 4), 4, 0, 2, 0, 0, 2
    return memory, u8(), *layout, i32(*indices), i32(0, 2, 4), mode, factors, 0


BAGS = count(5, 2), i64(1, 2, 4, 1, 0), i64(0, 2, 2), False
KNOWN = [
    ("asynchronous_inclusive_cumsum", [i32(3, 1, 2)], [[3, 4, 6]]),
    ("asynchronous_exclusive_cumsum", [i64([0, 3], [1, 4])], [[[0, 0], [3, 4]]]),
    ("asynchronous_complete_cumsum", [i32([1, 2], [3, 4])], [[[0, 1, 3], [0, 3, 7]]]),
    ("offsets_range", [i64(0, 2, 2), 5], [[0, 1, 0, 1, 2]]),
    ("lengths_range", [i32(2, 0, 3)], [[0, 1, 0, 1, 2]]),
    ("segment_sum_csr", [2, i32(0, 1, 3), count(6)], [[1, 14]]),
    ("invert_permute", [i64(2, 0, 1)], [[1, 2, 0]]),
    (
        "permute_1D_sparse_data",
        [i32(2, 0, 0), i64(1, 2, 3), np.arange(6) + 2**60],
        [[3, 1, 1], [2**60 + n for n in (3, 4, 5, 0, 0)], []],
    ),
    (
        "permute_2D_sparse_data",
        [i32(1, 0), i64([1, 2], [0, 3]), np.arange(6), count(6) / 2],
        [[[0, 3], [1, 2]], [3, 4, 5, 0, 1, 2], [1.5, 2, 2.5, 0, 0.5, 1]],
    ),
    (
        "jagged_to_padded_dense",
        [count(6), [i64(0, 1, 6)], [3], -1.5],
        [[[0, -1.5, -1.5], [1, 2, 3]]],
    ),
    ("dense_to_jagged", [count(2, 2, 1) + 1, [i64(0, 1, 4)]], [[[1], [3], [4], [0]]]),
    (
        "FloatToFused8BitRowwiseQuantized",
        [count(1, 3) + 3],
        [[[0, 128, 255, 129, 128, 0, 60, 0, 0, 64, 64]]],
    ),
    ("Fused8BitRowwiseQuantizedToFloat", [u8([7, 0, 0, 128, 63, 0, 0, 0, 64])], [[[9]]]),
    ("FloatToFusedNBitRowwiseQuantizedSBHalf", [count(1, 8), 2], [[[80, 250, 171, 64, 0, 0]]]),
    (
        "FusedNBitRowwiseQuantizedSBHalfToFloat",
        [u8([0x21, 0x43, 0, 60, 0, 64]), 4],
        [[[3, 4, 5, 6]]],
    ),
    ("_embedding_bag", [*BAGS, 0], [[[6, 8], [0, 0], [10, 13]], [], [0, 0, 0], [0, 0, 0]]),
    (
        "_embedding_bag",
        [*BAGS, 1, False, None, False, 1],
        [[[4, 5], [0, 0], [4, 5]], [0, 0, 2, 2, 2], [1, 0, 2], [1, 0, 2]],
    ),
    (
        "_embedding_bag",
        [*BAGS, 2],
        [[[4, 5], [0, 0], [8, 9]], [0, 0, 2, 2, 2], [2, 0, 3], [[2, 2], [0, 0], [4, 4]]],
    ),
    ("_embedding_bag", [*BAGS[:2], i64(), False, 1], [[], [-1] * 5, [], []]),
    ("_embedding_bag", [*BAGS[:2], i64(0), False, 1, False, None, True], [[], [-1] * 5, [], []]),
    (LOOKUP, tables(), [[[2, 4, 5, 6]]]),
    (LOOKUP, tables(mode=1, factors=count(4)), [[[0, 0.5, 7.5, 9]]]),
]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("name", "args", "expected"), KNOWN, ids=[each[0] for each in KNOWN])
def test_known_values(backend, name, args, expected):
    answer = opforge.call(name, *args, backend=backend)
    results = answer if isinstance(answer, tuple) else [answer]
    assert [result.tolist() for result in results] == expected


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [
        ("offsets_range", [i32(*range(99), 3, *range(100, 200)), 200], "must never fall"),
        ("lengths_range", [i32(2, -1)], "holds -1, which is no length"),
        ("lengths_range", [i32(2, 3), [2, 3]], "adds up to 5"),
        ("segment_sum_csr", [2, i32(0, 4), count(7)], "holds 4, which is not from 0 to 3"),
        ("invert_permute", [i32(0, 2)], r"permute\[i\] is 2, but dim 0 of out has size 2"),
        ("permute_1D_sparse_data", [i32(0), i32(2, 3), count(4)], "adds up to 5, which is more"),
        ("permute_1D_sparse_data", [i32(1), i32(2, 3), count(5), None, 2], "add up to 3, not to"),
        ("jagged_to_padded_dense", [count(1), [i32(0, 1)] * 2, [1, 1]], "2 jagged dims"),
        ("FloatToFusedNBitRowwiseQuantizedSBHalf", [count(1, 6), 4], "multiple of 4"),
        (LOOKUP, tables(indices=(2, 0, 0, 0)), "holds 2 for table 0, which has 2 rows"),
    ],
)
def test_what_fbgemm_would_misread_is_refused(name, args, cause):
    with pytest.raises(OpError, match=cause):
        opforge.call(name, *args)


@pytest.fixture(scope="module")
def fbgemm(torch):
    if not importlib.util.find_spec("fbgemm_gpu"):
        missing("fbgemm-gpu-cpu")


@pytest.mark.slow
def test_the_wheel_gives_the_same_answers(fbgemm):
    command = [sys.executable, "-m", "opforge", "check", *PEERED, "--against", "torch"]
    done = subprocess.run(
        [*command, "--count", "16", "--jobs", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if line.endswith(" ok")]
    assert len(rows) == 18 and all(int(row[2]) >= 5 for row in rows), done.stdout


@pytest.mark.slow
def test_two_differences_in_one_call_are_both_named(torch):
    words = ["f64:2x1@nan,0", "i64@1,0,0,0", "i64@0,2,3", "mode=2", "include_last_offset=true"]
    command = [sys.executable, "-m", "opforge", "run", "_embedding_bag", *words, "--impl", "torch"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "past the last offset" in done.stdout and "only a leading NaN" in done.stdout


@pytest.mark.slow
def test_the_torch_export_has_fbgemms_schemas(fbgemm, tmp_path):
    ops = ["permute_1D_sparse_data", "dense_to_jagged", "remap_indices_update_utils"]
    opforge.export(to="torch", ops=ops, namespace="trial", output=tmp_path / "export")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    script = Path(__file__).with_name("exported_sparse_uses.py").read_text()
    for command in ([*pip, "--target", ".", "./export"], [sys.executable, "-c", script]):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_torch_returns_names_only_what_there_is(tmp_path):
    path = tmp_path / "ops.yaml"
    path.write_text(
        "ops:\n  my::twice:\n    args: 'x: Float'\n    rules: out = new(x.shape, x.dtype)\n"
        "    map: out = 2 * x\n    torch_returns: out, y\n"
    )
    with pytest.raises(opforge.BadInput, match=r"6:25.*must be one of out, x"):
        opforge.load(path).call("twice", count(1))
