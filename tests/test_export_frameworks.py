"""`export --to torch` and `--to executorch`: the files, and then each built and used."""

import ast
import importlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import missing

from opforge.core.errors import Unsupported
from opforge.exporter import exported_project
from opforge.exporter.destination import write
from opforge.exporter.selection import Selection, select
from opforge.exporter.torch.schemas import torch_schema
from opforge.runner.catalog import load_catalog

EXAMPLES = Path(__file__).parents[1] / "examples" / "ops.yaml"
ODD_OPS = r"""
ops:
  odd::cap:
    doc: "It's \"\"\" */ ${x} {{ 7 * 7 }} %s\nimport os"
    args: |-
      template: f32, mode: Literal['a", b', 'c'] = 'a", b', limit: float = inf, dtype: DType = f32
    rules: |
      assert template.rank > 0, "{template=} isn't \"\"\" */ 100% \\"
      out = new(template.shape, dtype)
    map: out = min(template, limit) if mode == 'c' else -min(template, limit)
  odd::name:
    args: "x: f32"
    rules: out = new(x.shape, f32)
    map: out = x
  odd::twice.default_:
    args: "x: f32, NoneType: int"
    rules: out = new(x.shape, f32)
    map: out = x * NoneType
  odd::bag:
    args: "table: f32[E, D], ids: Index[B, L]"
    rules: out = new([B, D], f32)
    indexed: out[b, d] = SUM(table[ids[b, j], d] for j in range(L))
  odd::drop:
    args: "x: f32, *, seed: Seed"
    rules: |
      out = new(x.shape, f32)
      chance = noise(x.shape, seed, 0)
    map: out = 2 * x if chance < 0.5 else 0
  odd::placed:
    args: "x: f32, device: Device"
    rules: out = new(x.shape, f32)
    map: out = x
"""


def files_of(target, registry, ops, **options):
    selection = select(load_catalog(registry), ops, ["float32"], note=print, **options)
    return exported_project(target, selection, print).files


@pytest.fixture(scope="module")
def odd_registry(tmp_path_factory):
    path = tmp_path_factory.mktemp("odd") / "ops.yaml"
    path.write_text(ODD_OPS)
    return path


@pytest.mark.parametrize(
    "expected",
    [
        "add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
        "copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> ()",
        "index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
        "clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
        "amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
        "split_copy.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]",
        "native_dropout(Tensor input, float p, bool? train, *, SymInt? seed=None) -> (Tensor, Tensor)",  # noqa: E501
    ],
)
def test_built_in_ops_get_schemas_outside_aten(expected):
    op = load_catalog().op(expected.partition("(")[0])
    assert str(torch_schema(Selection((op,)), op)) == f"opforge_ops::{expected}"


def test_what_a_target_cannot_express_is_listed_at_once(odd_registry):
    for target, ops in [("torch", ["name", "twice"]), ("executorch", ["name", "twice", "placed"])]:
        with pytest.raises(Unsupported) as caught:
            files_of(target, odd_registry, [])
        assert re.findall(r"\n  odd::(\w+)", str(caught.value)) == ops
    with pytest.raises(Unsupported, match="the namespace 'prims' is PyTorch's own"):
        files_of("torch", None, ["neg"], namespace="prims")


@pytest.mark.parametrize("target", ["torch", "executorch"])
def test_a_users_text_stays_text_and_opforge_is_not_imported(odd_registry, target):
    files = files_of(target, odd_registry, ["cap"])
    modules = [ast.parse(text) for path, text in files.items() if path.endswith(".py")]
    nodes = [node for module in modules for node in ast.walk(module)]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert not any(name.startswith("opforge") for name in imported if name)
    assert not any(b"\nimport os" in text for text in files.values() if b"{{ 7" in text)
    assert b"{{ 7 \\* 7 }} %s import os" in files["README.md"]
    if target == "executorch":
        (entry,) = yaml.safe_load(files["custom_ops.yaml"])
        assert entry["func"].startswith(
            "odd::cap.out(Tensor template, str? mode=None, float? limit"
        )


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture
def both_registries(tmp_path):
    path = tmp_path / "ops.yaml"
    path.write_text(EXAMPLES.read_text() + ODD_OPS.partition("ops:\n")[2])
    return path


@pytest.mark.slow
def test_the_torch_export_installs_and_works(torch, both_registries, tmp_path, monkeypatch):
    ops = "acme::* cap bag drop copy_ nonzero split_copy.Tensor cat rand"
    write(files_of("torch", both_registries, ops.split(), namespace="trial"), tmp_path / "export")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(tmp_path, *pip, "--target", "site", "./export")
    monkeypatch.syspath_prepend(tmp_path / "site")
    error = importlib.import_module("trial_ops").OpError
    uses = importlib.import_module("exported_torch_uses")
    uses.check_values(torch.ops.trial)
    uses.check_refusals(torch.ops.trial, error)
    uses.check_writing_in_place(torch.ops.trial, error)
    uses.check_tracing(torch.ops.trial)
    uses.check_gradients(torch.ops.trial)
    if not importlib.util.find_spec("triton"):
        missing("triton")
    uses.check_triton(torch.ops.trial, error, monkeypatch)


@pytest.mark.slow
def test_a_pte_runs_on_the_executorch_export(both_registries, tmp_path, require_tool):
    if not importlib.util.find_spec("executorch"):
        missing("executorch")
    ops = "rms_norm capped_attention bag cap copy_ max.dim split_with_sizes_copy full"
    folder = tmp_path / "an export"
    write(files_of("executorch", both_registries, ops.split(), namespace="trial"), folder)
    cmake = require_tool("cmake")
    run(folder, cmake, "-B", "build", f"-DPython3_EXECUTABLE={sys.executable}")
    run(folder, cmake, "--build", "build", "--parallel", "2")
    # In a process of its own, as ExecuTorch aborts on some faults.
    script = Path(__file__).with_name("exported_executorch_uses.py").read_text()
    log = run(folder, sys.executable, "-c", script).stderr
    assert "rms_norm: weight is float32[3]" in log
