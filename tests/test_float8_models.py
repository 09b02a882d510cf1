"""Models with float8 weights, and the exports of the ops that they use."""

import importlib
import sys
import warnings

import numpy as np
import pytest
from lowerings import installed
from small_models import module_of, relative_error
from test_export_c import compiled, export, run, self_test
from vulkan_setup import validated_device

import opforge
from opforge.cli.main import main
from opforge.core.torch_tensors import as_array

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("decomposed_here")]


def model(torch, kind):
    e4m3, one = torch.float8_e4m3fn, torch.tensor(1.0)

    def cast(self, x):
        return torch.nn.functional.linear(x.float(), self.weight.float() * self.scale.T, self.bias)

    def scaled(self, x):
        rows = x.abs().amax(1, keepdim=True) / 448
        x = (x.tanh() / rows).to(e4m3)
        return torch._scaled_mm(
            x, self.weight.T, rows, self.scale, self.bias, out_dtype=torch.float32
        )

    def chained(self, x):
        x = torch._scaled_mm(x.to(e4m3), self.weight.T, self.scale[0, 0], one)
        return x.T, torch._scaled_mm(x, self.weight, one, one, out_dtype=torch.bfloat16)

    torch.manual_seed(0)
    weight, x = torch.randn(16, 32).to(e4m3), torch.randn(24, 32)
    tensors = {"weight": weight, "scale": torch.rand(1, 16) + 0.1, "bias": torch.randn(16)}
    forward = {"cast": cast, "scaled": scaled, "chained": chained}[kind]
    return module_of(torch, forward, **tensors), x.to(torch.float8_e5m2) if kind == "cast" else x


@pytest.mark.parametrize("kind", ["cast", "scaled", "chained"])
def test_a_model_runs_as_exported(kind, torch, tmp_path):
    module, x = model(torch, kind)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(module, (x,)), path := str(tmp_path / "m.pt2"))
        expected, got = module(x), opforge.program(path)(x)
    pairs = zip(got, expected, strict=True) if kind == "chained" else [(got, expected)]
    for ours, theirs in pairs:
        assert ours.dtype == as_array(theirs).dtype
        assert relative_error(ours.astype(np.float32), theirs.float().numpy()) < 1e-5
    assert main(["list", "--for", path]) == 0
    assert main(["check", path, "--jobs", "1"]) == 0
    assert main(["run", path]) == 0
    for dialect in ("stablehlo", "tosa"):
        installed(dialect)
        assert main(["run", path, "--backend", dialect]) == 0
    with validated_device():
        assert main(["run", path, "--backend", "vulkan"]) == 0


def test_the_c_export_passes_its_self_test(tmp_path):
    choice = ("--ops", "_to_copy,_scaled_mm", "--dtypes", "f32,f8e4m3,f8e5m2")
    folder = export(tmp_path / "ops", *choice)
    assert "OF_FLOAT8_E5M2" in (folder / "test/cases.h").read_text()
    answer = self_test(folder, compiled(folder))
    assert "2 of 2 ops passed" in answer.stdout, answer.stdout


def test_the_torch_export_gives_pytorchs_answers(torch, tmp_path, monkeypatch):
    choice = ["--ops", "_to_copy,_scaled_mm,neg", "--dtypes", "f32,f8e4m3", "--namespace", "tiny"]
    assert main(["export", "--to", "torch", "-o", str(tmp_path / "export"), *choice]) == 0
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*pip, "--target", tmp_path / "site", tmp_path / "export")
    monkeypatch.syspath_prepend(tmp_path / "site")
    error, ops = importlib.import_module("tiny_ops").OpError, torch.ops.tiny
    x, scale = torch.arange(-12.0, 12).reshape(4, 6) * 1.1, torch.tensor(0.5)
    narrow = ops._to_copy(x, dtype=torch.float8_e4m3fn)
    assert torch.equal(narrow.view(torch.uint8), x.to(narrow.dtype).view(torch.uint8))
    call = (narrow, narrow.T, scale, scale, None, None, torch.float32)
    assert torch.equal(ops._scaled_mm(*call), torch._scaled_mm(*call))
    meta = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in call[:4]]
    assert ops._scaled_mm(*meta).dtype == narrow.dtype
    for tensor in (narrow, meta[0]):
        with pytest.raises(error, match=r"self is float8_e4m3fn, .* cast with _to_copy"):
            ops.neg(tensor)
