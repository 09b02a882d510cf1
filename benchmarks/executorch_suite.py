"""Runs the operator tests in ExecuTorch's wheel through opforge, beside eager PyTorch.

    python benchmarks/executorch_suite.py [--backend cpu] [--every 12] [PATTERN ...]

Each test's model is exported, decomposed into Core ATen and saved, as it would be for ExecuTorch.
The exit status is 1 if any result differs, or any model is refused.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import fnmatch
import importlib
import itertools
import pkgutil
import sys
import tempfile
import types
import unittest
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import opforge

PACKAGE = "executorch.backends.test.suite.operators"
TOLERANCE = 1e-4  # of a result's largest element; the suite itself allows 4%


class Collector:
    """Stands in for the suite's `test_runner` fixture."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self) -> None:
        self.models: list[tuple[Any, tuple[Any, ...], Any]] = []

    def lower_and_run_model(
        self, model: Any, inputs: Any, dynamic_shapes: Any = None, **options: Any
    ) -> None:
        self.models.append((model.eval(), tuple(inputs), dynamic_shapes))


class Flattened(torch.nn.Module):
    """A file cannot hold the named tuples that ops such as `median` return."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return tree_leaves(self.model(*inputs))


def tests(patterns: list[str]) -> Iterator[tuple[str, Callable[..., None], dict[str, Any]]]:
    """Each one's name, function and parameters."""
    for found in pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__):
        module = importlib.import_module(f"{PACKAGE}.{found.name}")
        for name, function in sorted(vars(module).items()):
            if name.startswith("test_") and any(fnmatch.fnmatch(name, p) for p in patterns):
                marks = [m.args for m in getattr(function, "pytestmark", []) if len(m.args) == 2]
                for values in itertools.product(*(choices for _, choices in marks)):
                    yield name, function, dict(zip((key for key, _ in marks), values, strict=True))


def models(patterns: list[str]) -> Iterator[tuple[str, Any, tuple[Any, ...], Any]]:
    for name, function, parameters in tests(patterns):
        torch.manual_seed(zlib.crc32(name.encode()))
        collector = Collector()
        with contextlib.suppress(unittest.SkipTest):  # as the suite does for its own backends
            function(collector, **parameters)
        for number, model in enumerate(collector.models):
            yield f"{name}[{number}]", *model


def difference(got: Any, expected: Any) -> str | None:
    ours, theirs = np.asarray(got), expected.numpy()
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{ours.shape}, but PyTorch gives {theirs.dtype}{theirs.shape}"
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if theirs.dtype.kind == "f" else 0
    wrong = ~np.isclose(ours, theirs, rtol=0, atol=TOLERANCE * scale, equal_nan=True)
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size}; {ours[wrong][0]}, but PyTorch gives {theirs[wrong][0]}"


def outcome(
    model: Any, inputs: tuple[Any, ...], dynamic: Any, path: Path, backend: str
) -> tuple[str, str]:
    def fresh() -> list[Any]:
        return [each.clone() if isinstance(each, torch.Tensor) else each for each in inputs]

    try:
        exported = torch.export.export(
            model if dynamic else Flattened(model), tuple(fresh()), dynamic_shapes=dynamic
        )
        torch.export.save(exported.run_decompositions(), path)
        expected = tree_leaves(model(*fresh()))
    except Exception as error:
        return "not exported", f"{type(error).__name__}: {error}"
    try:
        got = tree_leaves(opforge.program(path, backend=backend)(*fresh()))
    except (opforge.Unsupported, opforge.BadInput) as error:
        return "refused", str(error)
    found = next(filter(None, itertools.starmap(difference, zip(got, expected, strict=True))), None)
    return ("differs", found) if found else ("same", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'test_conv2d*'")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--every", type=int, default=1, help="take only every so many models")
    options = parser.parse_args()
    counts = collections.Counter[str]()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name, *model in itertools.islice(models(options.patterns), 0, None, options.every):
            status, why = outcome(*model, Path(folder, "model.pt2"), options.backend)
            counts[status] += 1
            if why:
                print(f"{status}: {name}: {' '.join(why.split())[:300]}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int(bool(counts["differs"] or counts["refused"] or not counts["same"]))


if __name__ == "__main__":
    sys.exit(main())
