"""The harness that tests the checker must itself tell a wrong mutant from an equivalent one."""

import contextlib
import importlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from opforge.core.arrays import NUMPY_DTYPES

ROOT = Path(__file__).parents[1]


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "mutations")
    return importlib.import_module


def every_mutant(harness):
    registry = harness("tree").whole_registry()
    return harness("run").every_mutant(ROOT, registry)


def test_a_sample_is_in_thirds_even_if_one_group_seldom_builds(harness, tmp_path):
    path, counts = tmp_path / "results.jsonl", Counter()
    groups = harness("mutants").sample(every_mutant(harness), seed=0)
    for number, mutant in enumerate(harness("run").fresh(groups, path, 60)):
        outcome = "not built" if mutant.group == "users" and number % 2 else "caught"
        counts[mutant.group] += outcome == "caught"
        with path.open("a") as file:
            print(
                json.dumps({"name": mutant.name, "group": mutant.group, "outcome": outcome}),
                file=file,
            )
    assert counts == {"catalogue": 20, "16-bit": 20, "users": 20}


@pytest.mark.parametrize(
    ("units", "exact", "outcome"),
    [(0, False, "same bits"), (1, False, "rounding"), (2, False, "inputs"), (1, True, "inputs")],
)
def test_one_unit_in_the_last_place_is_only_rounding(harness, units, exact, outcome):
    sound = np.linspace(1, 1.5, 9).astype(NUMPY_DTYPES["bfloat16"])
    got = (sound.view(np.uint16) + units).view(sound.dtype)
    assert harness("differ").difference([got], [sound], exact)[0] == outcome


@pytest.mark.slow
def test_mutants_are_told_apart(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    mutants = [m for m in every_mutant(harness) if len(m.ops) == 1]
    wanted = {
        ("user::huber", "if gap <= delta", ()): "same bits",
        ("user::huber", "if gap > delta", ()): "caught",
        ("user::huber", "assert delta >= 0", ()): "contract",
        ("_softmax", "SUM_in_16(e)", ("float16", "bfloat16")): "caught",
    }
    classifier = harness("classifier").Classifier(tmp_path, harness("tree").whole_registry())
    with contextlib.closing(classifier):
        for (op, text, dtypes), outcome in wanted.items():
            (mutant,) = [
                m for m in mutants if (m.ops[0], m.dtypes) == (op, dtypes) and text in m.after
            ]
            assert classifier.verdict(mutant)["outcome"] == outcome, text
