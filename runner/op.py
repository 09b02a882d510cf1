"""One op of a catalog: its schema, its generated Python checks, and its generated files."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..generator.checks import Plan, Refusal
from ..generator.errors import OpError
from ..generator.schema import Kind, Schema
from ..generator.tensor import Tensor
from .binding import Arguments


class Op:
    def __init__(self, folder: Path, identifier: str, registry: Path, defs: str) -> None:
        self.folder = folder
        self.identifier = identifier
        self.registry = registry
        self.defs = defs
        path = self.sources()["python"]
        # Compiled from the source: a .pyc is judged by a timestamp, which a quick edit can fool.
        module = types.ModuleType(identifier)
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
        self.schema: Schema = module.SCHEMA
        self._plan: Callable[[Plan, Mapping[str, Any]], None] = module.plan

    def __repr__(self) -> str:
        return f"<op {self.schema.name}>"

    def sources(self) -> dict[str, Path]:
        return {
            "python": self.folder / "python" / f"{self.identifier}.py",
            "c": self.folder / "c" / f"{self.identifier}.c",
            "tests": self.folder / "tests" / f"test_{self.identifier}.py",
        }

    def plan(self, arguments: Arguments, *, has_data: bool = True) -> Plan:
        """Checks a call. A tensor may be given as a `Tensor`, with no data."""
        return self._planned(self._described(arguments), has_data)

    def index_bounds(self, arguments: Arguments) -> dict[str, tuple[int, int]]:
        """For each tensor, the [low, high) that the rules, as far as they got, want of its values."""
        described = self._described(arguments)
        with contextlib.suppress(OpError):
            self._planned(described, has_data=True)
        found = {}
        for name, value in described.items():
            tensors = value if isinstance(value, list) else [value]
            if ranges := [each for t in tensors if isinstance(t, Tensor) for each in t.bounds]:
                found[name] = max(low for low, _ in ranges), min(high for _, high in ranges) + 1
        return found

    def _planned(self, described: dict[str, Any], has_data: bool) -> Plan:
        plan = Plan(has_data)
        try:
            self._plan(plan, described)
        except Refusal as refusal:
            raise OpError(f"{self.schema.short_name}: {refusal}") from None
        return plan

    def _described(self, arguments: Arguments) -> dict[str, Any]:
        described = dict(arguments)
        for param in self.schema.params:
            value = arguments[param.name]
            if value is None:
                continue
            if param.kind is Kind.TENSOR:
                described[param.name] = _tensor(param.name, value)
            elif param.kind is Kind.TENSORS:
                described[param.name] = [_tensor(param.name, item) for item in value]
            elif param.kind is Kind.DTYPE:
                described[param.name] = value.name
        return described


def _tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):
        strides = [step // value.itemsize for step in value.strides]
        return Tensor(list(value.shape), value.dtype.name, strides, name, value)
    tensor = Tensor.of_number(value)
    tensor.name, tensor.data = name, np.array(value)
    return tensor
