"""A routine that decides a result's length: examples/detection.yaml."""

import importlib
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opforge

EXAMPLES = Path(__file__).parents[1] / "examples"
REGISTRY = EXAMPLES / "detection.yaml"
BOXES = np.float32([[0, 0, 2, 2], [0, 0, 2, 1.5], [5, 5, 6, 6], [0, 0, 2, 1]])
SCORES = np.float32([0.8, 0.7, 0.9, 0.6])
KEPT = [2, 0, 3]  # box 3 shares exactly half with box 0, and box 1 is gone by then


def edited(tmp_path, file, old, new):
    for name in ("detection.yaml", "detection.py", "nms.c.j2"):
        shutil.copy(EXAMPLES / name, tmp_path)
    text = (tmp_path / file).read_text()
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new))
    return tmp_path / "detection.yaml"


@pytest.mark.parametrize("backend", ["reference", "cpu", "portable"])
def test_the_result_has_the_length_that_the_kernel_gives(backend):
    ops = opforge.load(REGISTRY)
    assert ops.call("acme::nms", BOXES, SCORES, 0.5, backend=backend).tolist() == KEPT
    assert ops.call("acme::nms", BOXES, SCORES, 0.1, backend=backend).tolist() == KEPT[:2]
    for out in (np.full(4, 9), np.full(8, 9)[::2]):
        kept = ops.call("acme::nms", BOXES, SCORES, 0.5, backend=backend, out=out)
        assert kept.tolist() == out[:3].tolist() == KEPT


def test_many_crowded_boxes():
    rng = np.random.default_rng(0)
    corners, scores = rng.uniform(0, 200, (1500, 2)), rng.random(1500)
    boxes = np.hstack([corners, corners + rng.uniform(10, 30, (1500, 2))])
    wanted = runpy.run_path(str(EXAMPLES / "detection.py"))["nms"](boxes, scores, 0.3)
    assert 100 < len(wanted) < 1000
    assert opforge.load(REGISTRY).call("acme::nms", boxes, scores, 0.3).tolist() == wanted.tolist()


def test_floats_stay_floats_beside_a_result_of_indices(tmp_path):
    ops = opforge.load(edited(tmp_path, "detection.yaml", "    compute: f64\n", ""))
    assert ops.call("acme::nms", BOXES, SCORES, 0.5).tolist() == KEPT


def test_a_length_beyond_the_plan_is_an_error(tmp_path):
    ops = opforge.load(edited(tmp_path, "nms.c.j2", "return j.kept;", "return N + 1;"))
    with pytest.raises(opforge.OpError, match="returned the length 5, but had room for 4"):
        ops.call("acme::nms", BOXES, SCORES, 0.5)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("trim: keep", "trim: kep", "'kep' is not a result.*'keep'"),
        ("    template: nms.c.j2\n", "", "'trim' goes with 'own' and 'template'"),
    ],
)
def test_mistakes(tmp_path, old, new, cause):
    with pytest.raises(opforge.BadInput, match=cause):
        opforge.load(edited(tmp_path, "detection.yaml", old, new))


@pytest.mark.slow
def test_it_exports_to_pytorch(torch, tmp_path, monkeypatch):
    ops = opforge.load(REGISTRY)
    ops.export(to="torch", output=tmp_path / "export", dtypes=["float32"], namespace="detection")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", "./export"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    importlib.import_module("detection_ops")
    args = torch.from_numpy(BOXES), torch.from_numpy(SCORES), 0.5
    assert torch.ops.detection.nms(*args).tolist() == KEPT
    torch.library.opcheck(torch.ops.detection.nms, args)
