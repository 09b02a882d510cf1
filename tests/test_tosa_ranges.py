"""TOSA computes with int64 inputs in int32, under ranges that the module states."""

import numpy as np
import pytest
from lowerings import installed

import opforge
from opforge.cli.main import main

POSITIONS = """
def main(mask: i64[6], past: i64[]):
    return add.Tensor(cumsum(mask, 0), mul.Tensor(past, past))
"""
MASK = np.array([0, 1, 1, 0, 1, 1])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "positions.ops").write_text(POSITIONS)
    return str(tmp_path / "positions.ops")


def test_a_range_from_the_user_is_stated_in_the_module(path, capsys):
    assert main(["lower", path, "--to", "tosa"]) == 3
    assert "the range of mask, past is small enough" in capsys.readouterr().err
    assert main(["lower", path, "--to=tosa", "--range=mask=0:1", "--range=past=-5:4096"]) == 0
    said = capsys.readouterr()
    assert "// Must be from -5 to 4096: input past." in said.out
    assert "input mask must be from 0 to 1" in said.err
    with pytest.raises(opforge.Unsupported, match="no int64"):
        opforge.lower(path, to="tosa", ranges={"mask": (0, 1), "past": (0, 46341)})


@pytest.mark.parametrize(
    ("ranges", "cause"),
    [
        ({"masks": (0, 1)}, "did you mean 'mask'"),
        ({"mask": (1, 0)}, "two integers in order"),
        ({"mask": (0, 2**31)}, "to 2147483647"),
        ({"mask": 1}, "two integers"),
    ],
)
def test_a_bad_range_is_named(path, ranges, cause):
    with pytest.raises(opforge.BadInput, match=cause):
        opforge.lower(path, to="tosa", ranges=ranges)


def test_a_run_takes_its_inputs_own_range_and_never_wraps(path):
    installed("tosa")
    program = opforge.program(path, backend="tosa")
    for past in 3, 46340, 3:
        assert program(MASK, np.array(past)).tolist() == (MASK.cumsum() + past**2).tolist()
    for past in 46341, 2**40:
        with pytest.raises(opforge.Unsupported, match=f"past holds {past}"):
            program(MASK, np.array(past))
