"""Small PyTorch models on Vulkan, StableHLO and TOSA, against eager PyTorch."""

import json

import pytest
from lowerings import dialects, installed
from safetensors.numpy import load_file
from small_models import BUILDERS, relative_error, small_model
from vulkan_setup import counting, validated_device

import opforge
from opforge.cli.main import main
from opforge.runner.backends.mlir.tools import TOOLS

pytestmark = pytest.mark.slow


@pytest.fixture(params=BUILDERS)
def model(request, torch, tmp_path_factory):
    return small_model(torch, tmp_path_factory, request.param)


@dialects
def test_a_model_matches_pytorch_in_mlir(model, dialect):
    net = opforge.program(model.path, backend=installed(dialect))
    for _ in range(2):
        assert relative_error(net(model.input), model.expected) < 1e-4


def test_a_model_matches_pytorch_on_vulkan(model):
    with validated_device() as device:
        net = opforge.program(model.path, backend="vulkan")
        assert relative_error(net(model.input), model.expected) < 1e-4
        with counting(device) as counts:
            assert relative_error(net(model.input), model.expected) < 1e-4
    assert (counts["uploads"], counts["downloads"]) == (1, 1)


@dialects
@pytest.mark.parametrize("apart", [False, True])
def test_a_lowered_model_runs_from_its_files(model, dialect, apart, tmp_path, capsys):
    module, weights = tmp_path / "model.mlir", tmp_path / "weights.safetensors"
    words = ["lower", model.path, "--to", installed(dialect), "-o", module, "--json"]
    assert main([str(word) for word in words + ["--weights", weights] * apart]) == 0
    names = json.loads(capsys.readouterr().out)["weights"]
    assert bool(names) == apart
    arrays = [model.input, *(load_file(weights)[name] for name in names)]
    (result,) = TOOLS.run("tosa" if dialect == "tosa" else "xla", module.read_text(), arrays)
    assert relative_error(result.reshape(model.expected.shape), model.expected) < 1e-4
