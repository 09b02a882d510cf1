"""Small PyTorch models, exported once for each run of the tests.

`small_model(torch, tmp_path_factory, "convolutional")` gives one. pytest's workers share the files.
"""

import fcntl
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class SmallModel:
    path: Path  # in Core ATen, so that it loads without PyTorch's help
    plain_path: Path  # as `torch.export.export` gave it
    input: np.ndarray  # also the archives' example
    expected: np.ndarray  # from eager PyTorch


def module_of(torch, function, **parts):
    module = type("Net", (torch.nn.Module,), {"forward": function})()
    for name, part in parts.items():
        is_tensor = isinstance(part, torch.Tensor)
        module.register_buffer(name, part) if is_tensor else module.add_module(name, part)
    return module


def convolutional(torch):
    nn = torch.nn
    layers = [
        nn.Conv2d(3, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 8, 3, stride=2, bias=False),
        nn.BatchNorm2d(8),
        nn.GELU(),
        nn.AvgPool2d(2, 1),
        nn.Flatten(),
        nn.Linear(32, 10),
    ]
    layers[5].running_mean.normal_()
    layers[5].running_var.uniform_(0.5, 2)
    return nn.Sequential(*layers), torch.randn(2, 3, 16, 16)


def transformer(torch):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    return layer, torch.randn(2, 12, 32)


BUILDERS = {build.__name__: build for build in (convolutional, transformer)}


def small_model(torch, tmp_path_factory, name):
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    core, plain, arrays = (folder / f"{name}{end}" for end in (".pt2", "_plain.pt2", ".npz"))
    with (folder / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not arrays.exists():
            torch.manual_seed(0)
            module, example = BUILDERS[name](torch)
            with torch.no_grad():  # so that no bias is zero, and no norm's weight one
                for vector in (each for each in module.parameters() if each.ndim == 1):
                    vector.add_(0.1 * torch.randn_like(vector))
            with warnings.catch_warnings(action="ignore"):
                exported = torch.export.export(module.eval(), (example,))
                torch.export.save(exported, plain)
                torch.export.save(exported.run_decompositions(), core)
            np.savez(arrays, input=example.numpy(), expected=module(example).detach().numpy())
    with np.load(arrays) as saved:
        return SmallModel(core, plain, saved["input"], saved["expected"])


def relative_error(got, expected):
    """As a fraction of the largest element."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return np.abs(got.astype(np.float64) - expected).max() / np.abs(expected).max()


def assert_same(torch, got, expected):
    tree = torch.utils._pytree
    pairs = zip(tree.tree_leaves(got), tree.tree_leaves(expected), strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        if isinstance(theirs, torch.Tensor):
            assert (ours.shape, f"torch.{ours.dtype}") == (theirs.shape, str(theirs.dtype)), number
            ours, theirs = ours.astype(float), theirs.detach().double().numpy()
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, err_msg=f"result {number}")
