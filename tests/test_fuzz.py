"""The fuzzers' generators, with fixed seeds: no input may do worse than be refused."""

import importlib
import random

import pytest
from fuzz.driver import TARGETS, is_accepted


@pytest.mark.parametrize("name", TARGETS)
def test_input_is_taken_or_refused(tmp_path, name):
    target = importlib.import_module(f"fuzz.{name}")
    outcomes = set()
    for seed in range(target.QUICK_RUNS):
        try:
            outcomes.add(is_accepted(target.probe, random.Random(seed), tmp_path))
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    assert outcomes == {True, False}, "the generator must make good input and bad"
