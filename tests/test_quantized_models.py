"""Models as PT2E and torchao's recipes export them."""

import warnings

import numpy as np
import pytest
from lowerings import by_vela, installed
from small_models import module_of, relative_error

import opforge
from opforge.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("decomposed_here", "torchao")]


def network(torch):
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


def by_pt2e(torch, x, is_dynamic, module=None):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnn
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnn.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    module = torch.export.export(network(torch) if module is None else module, (x,)).module()
    observed = prepare_pt2e(module, xnn.XNNPACKQuantizer().set_global(config))
    observed(x)
    return convert_pt2e(observed)


def quantized(torch, recipe, x):
    from torchao import quantization as ao
    from torchao.utils import unwrap_tensor_subclass

    if recipe in ("static", "dynamic"):
        return by_pt2e(torch, x, recipe == "dynamic")
    name, _, form = recipe.partition(" ")
    int4, groups = {"weight_dtype": torch.int4}, ao.PerGroup(32)
    configs = {
        "8da4w": ao.Int8DynamicActivationIntxWeightConfig(**int4, weight_granularity=groups),
        "int4": ao.IntxWeightOnlyConfig(**int4, granularity=groups),
        "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    }
    ao.quantize_(module := network(torch), configs[name])
    return unwrap_tensor_subclass(module) if form == "unwrapped" else module


def saved(torch, module, x, path):
    torch.export.save(torch.export.export(module, (x,)), path)
    return path


@pytest.mark.parametrize(
    "recipe", ["static", "dynamic", "8da4w", "8da4w unwrapped", "int4", "int8"]
)
def test_a_recipe_runs_as_exported(recipe, torch, tmp_path):
    x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(1))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        module = quantized(torch, recipe, x)
        path, expected = str(saved(torch, module, x, tmp_path / "m.pt2")), module(x).numpy()
    assert relative_error(np.asarray(opforge.program(path)(x)), expected) < 1e-5
    assert main(["list", "--for", path]) == 0
    assert main(["check", path, "--jobs", "1"]) == 0
    assert main(["lower", path, "--to", "stablehlo", "-o", str(tmp_path / "m.mlir")]) == 0
    assert main(["lower", path, "--to", "tosa", "-o", str(tmp_path / "t.mlir")]) == 0
    if recipe in ("static", "dynamic"):
        assert opforge.run(path, backend=installed("tosa")).status == "ok"
    for target in ("c", "vulkan"):
        assert main(["export", "--for", path, "--to", target, "-o", str(tmp_path / target)]) == 0


def test_a_mobile_net_goes_to_an_npu(torch, tmp_path, capsys):
    torch.manual_seed(0)
    nn = torch.nn

    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    stem = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.Hardswish()
    deep = nn.ZeroPad2d(1), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU6()
    block = Block(nn.Conv2d(8, 16, 1), nn.ReLU6(), *deep, nn.Conv2d(16, 8, 1))
    head = nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    x = torch.randn(1, 3, 32, 32)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        module = by_pt2e(torch, x, False, nn.Sequential(*stem, block, *head).eval())
        path = str(saved(torch, module, x, tmp_path / "m.pt2"))
    assert main(["run", path, "--backend", installed("tosa")]) == 0
    assert "matches the reference (level by level" in capsys.readouterr().out
    file = tmp_path / "m.tosa"
    assert main(["lower", path, "--to", "tosa", "--integer-io", "-o", str(file)]) == 0
    on_cpu, on_npu = by_vela(file)
    assert on_cpu == 0 and on_npu >= 6


def test_a_subclass_that_the_graph_uses_whole_is_named(torch, tmp_path, capsys):
    from torch.testing._internal.two_tensor import TwoTensor

    module = torch.nn.Linear(4, 3)
    module.weight = torch.nn.Parameter(TwoTensor(torch.ones(3, 4), torch.ones(3, 4)))
    with warnings.catch_warnings(action="ignore"):
        path = saved(torch, module, torch.ones(2, 4), tmp_path / "m.pt2")
    assert main(["run", str(path)]) == 3
    said = " ".join(capsys.readouterr().err.split())
    assert "two_tensor.TwoTensor" in said and "unwrap_tensor_subclass" in said


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_fake_quantization_runs(is_decomposed, torch, tmp_path):
    def forward(self, x):
        x = torch.fake_quantize_per_tensor_affine(x, 0.03, 5, -128, 127)
        return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero, 1, -8, 7)

    scale, zero = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([-1, 0, 2], dtype=torch.int32)
    module, x = module_of(torch, forward, scale=scale, zero=zero), torch.randn(50, 3)
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(module, (x,))
        exported = exported.run_decompositions() if is_decomposed else exported
        torch.export.save(exported, path := tmp_path / "m.pt2")
    assert np.array_equal(opforge.program(path)(x), module(x))
