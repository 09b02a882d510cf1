"""The main job, in a copy of the checkout: edit the registry, and run the op."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from opforge.core.paths import DATA

ENTRY = """
  leaky_softsign:
    args: "self: Float, slope: float = 0.25"
    rules: out = new(self.shape, self.dtype)
    map: out = self / (1 + abs(self)) + slope * self
"""
REFERENCE = """

@reference("leaky_softsign")
def leaky_softsign(self, slope):
    x = self.astype(np.float64)
    return (slope * x + x / (np.abs(x) + 1)).astype(self.dtype)
"""

FLOORS = ("core", "generator", "runner", "checker", "exporter", "opforge", "cli")


@pytest.fixture
def checkout(tmp_path):
    for name in (*FLOORS, "templates", "generated"):
        shutil.copytree(DATA / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("ops.yaml", "pyproject.toml"):
        shutil.copy(DATA / name, tmp_path)
    return tmp_path


def python(checkout, *words):
    # -S keeps an editable install of the real checkout out of the way.
    folders = [str(checkout), *(folder for folder in sys.path if "-packages" in folder)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, "-S", "-m", *words]
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_one_entry_and_one_reference_make_an_op(checkout):
    for name, text in (("ops.yaml", ENTRY), ("runner/references/elementwise.py", REFERENCE)):
        with (checkout / name).open("a") as file:
            file.write(text)
    assert python(checkout, "opforge", "gen", "--check").returncode == 1
    assert python(checkout, "opforge", "gen").returncode == 0
    assert python(checkout, "opforge", "gen", "--check").returncode == 0

    run = python(checkout, "opforge", "run", "leaky_softsign", "@-1.0,3", "--save", "y.npy")
    assert run.returncode == 0, run.stderr
    assert np.load(checkout / "y.npy").tolist() == [-0.75, 1.5]
    tests = python(checkout, "pytest", "-q", "generated/tests/test_aten_leaky_softsign.py")
    assert tests.returncode == 0, tests.stdout

    # With no `gen` in between, the edited formula runs, and the reference catches it.
    edit(checkout / "ops.yaml", "+ slope * self", "- slope * self")
    run = python(checkout, "opforge", "run", "leaky_softsign", "@-1.0,3")
    assert run.returncode == 1
    assert "FAIL" in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("templates/c/formula.c.j2", "= of_real_from(", "= 1 + of_real_from("),
        ("templates/c/runtime/lanes.h", "(of_real)value.integer;", "(of_real)value.integer + 1;"),
    ],
)
def test_an_edited_template_runs_at_once(checkout, file, old, new):
    words = ("opforge", "run", "mul.Scalar", "@1.0,2", "3", "--no-check", "--save", "y.npy")
    assert python(checkout, *words).returncode == 0
    assert np.load(checkout / "y.npy").tolist() == [3, 6]
    edit(checkout / file, old, new)
    assert python(checkout, *words).returncode == 0
    assert np.load(checkout / "y.npy").tolist() == [4, 8]


def test_a_wrong_template_is_located(checkout):
    edit(template := checkout / "templates/c/gather.c.j2", 'kernel.value("to")', "kernle")
    line = template.read_text().partition("kernle")[0].count("\n") + 1
    answer = python(checkout, "opforge", "gen")
    assert answer.returncode == 2
    assert f"templates/c/gather.c.j2:{line}:" in answer.stderr
    assert "Traceback" not in answer.stderr
