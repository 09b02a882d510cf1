"""`opforge bench` on whole programs. No test here asserts how long anything takes."""

import json

import numpy as np
import pytest
from small_models import small_model
from test_bench import bench

from opforge.checker.bench.program import _difference

PROGRAM = """
def main(x: f32[6, 5], y: f32[5, 4], total: f32[6, 4]):
    z = tanh(mm(x, y))
    split_with_sizes_copy.out(z, [6], 0, out=[total])
    return z
"""
FUNCTIONS = """
import numpy as np
def right(x, y, total):
    return np.tanh(x @ y)
def wrong(x, y, total):
    return np.tanh(x @ y) + np.float32(1e-3)
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "block.ops").write_text(PROGRAM)
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "block.ops"


def measured(*words):
    done = bench(*words, "--turns", 1, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["measurements"]


def test_a_wrong_function_stops_the_timing(program):
    saved = program.with_name("report.json")
    wrong = f"{program.with_name('mine.py')}:wrong"
    done = bench(program, "--against", "none", "--impl", wrong, "--save", saved)
    assert done.returncode == 1 and not saved.exists()
    assert "mine.py:wrong: wrong result" in done.stdout and "nothing was timed" in done.stdout


@pytest.mark.parametrize(
    ("option", "message"),
    [(("--against", "numpy"), "numpy cannot run a whole"), (("--op", "mm"), "--op is for calls")],
)
def test_options_that_do_not_fit_a_program_are_refused(program, option, message):
    done = bench(program, *option)
    assert done.returncode == 2 and message in done.stderr


def test_the_difference_is_a_share_of_the_largest_and_hides_no_nan():
    ours = np.array([8, 1, np.nan, -np.inf], np.float32)
    assert _difference([ours], [ours + np.float32([0, 0.5, 0, 0])]) == 1 / 16
    assert _difference([ours], [np.nan_to_num(ours, neginf=-np.inf)]) == np.inf
    assert _difference([np.array([10**6])], [np.array([10**6 + 1])]) == np.inf
    assert _difference([ours], [ours[:3]]) is None


@pytest.mark.slow
def test_a_program_is_timed_beside_its_peers_with_a_profile(program, torch):
    right = f"{program.with_name('mine.py')}:right"
    (report,) = measured(program, "--impl", right, "--threads", 2)
    assert list(report["libraries"]) == ["opforge", "torch", right]
    for timing in report["libraries"].values():
        assert timing["checked"] == "agrees with the reference"
        assert timing["ratio"] == timing["seconds"] / report["libraries"]["opforge"]["seconds"]
    assert report["flops"] == 2 * 6 * 5 * 4
    assert {row["ops"] for row in report["profile"]} == {"mm", "tanh", "split_with_sizes_copy"}


@pytest.mark.slow
def test_a_model_is_checked_by_pytorch_and_each_has_its_own_memory(torch, tmp_path_factory):
    (report,) = measured(small_model(torch, tmp_path_factory, "transformer").path, "--threads", 1)
    ours, theirs = report["libraries"].values()
    assert ours["checked"] == "agrees with torch" and theirs["difference"] < 1e-5
    assert 0 < ours["peak_bytes"] < theirs["peak_bytes"]
