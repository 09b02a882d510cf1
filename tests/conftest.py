import importlib.util
import os
import shutil

import pytest


def missing(what):
    """An optional tool may be absent on a user's machine, but never in CI."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed")


def pytest_collection_modifyitems(items):
    """These take 0.2 s or more for each op. `make test` keeps the backends' hand-written tests."""
    for item in items:
        is_generated = "generated" in item.path.parts
        if is_generated and item.name.endswith(("[triton]", "[stablehlo]", "[vulkan-texture]")):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def torch():
    try:
        return importlib.import_module("torch")
    except ImportError:
        missing("torch")


@pytest.fixture(scope="session")
def torchao(torch):
    """With ExecuTorch, which brings it."""
    if not all(map(importlib.util.find_spec, ("torchao", "executorch"))):
        missing("executorch")


@pytest.fixture(scope="session")
def engines(torchao):
    """They are not imported here, as two of them would send telemetry."""
    for name in ("onnx", "onnxscript", "onnxruntime", "openvino"):
        if not importlib.util.find_spec(name):
            missing(name)


@pytest.fixture
def decomposed_here(torch, monkeypatch):
    """PyTorch decomposes models in this process, which has already imported it."""
    from opforge.runner.frontends.pt2 import decomposing, in_torch

    def here(request, target, title):
        in_torch.save_decomposed(request, target)

    monkeypatch.setattr(decomposing, "_run_helper", here)


@pytest.fixture(scope="session")
def require_tool():
    """`require_tool("clang")` gives the program's path."""
    return lambda name: shutil.which(name) or missing(name)
