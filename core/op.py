"""One op of a catalog: its schema, rules and body, each loaded from its generated files."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .arrays import DTYPE_NAMES, NUMPY_DTYPES, total_bytes
from .binding import Arguments, Place, with_tensors
from .checks import Plan
from .errors import BadInput, Location, OpError, SourceError, Unsupported
from .paths import REGISTRY
from .refusals import ABSENT, NoData, Refusal, UnknownData
from .schema import NESTS, Kind, Param, Schema
from .sizes import is_symbolic
from .system.memory import check_fits
from .tensor import Tensor

if TYPE_CHECKING:
    from .body import Body

# The place in a registry of an op's key, or of a line and column of that key's text.
Locate = Callable[[Path, str, str, int, int], Location]


class Ops(Protocol):
    def op(self, name: str) -> OpDef: ...


class OpDef:
    def __init__(
        self,
        files: Sequence[Path],
        registry: Path,
        line: int,
        defs: str,
        locate: Locate,
        catalog: Ops,
    ) -> None:
        self.catalog = catalog  # the ops that its entry may name, by their full names
        self._locate = locate
        self.files = files  # those in one folder belong to the target that it is named after
        self.registry = registry
        self.location = Location(registry.name if registry == REGISTRY else str(registry), line, 1)
        self.defs = defs
        self._modules: dict[str, types.ModuleType] = {}
        self.identifier = self.sources()["python"].stem
        self.schema: Schema = self.module("python").SCHEMA
        self._plan: Callable[[Plan, Mapping[str, Any]], None] = self.module("python").plan

    def __repr__(self) -> str:
        return f"<op {self.schema.name}>"

    def mistake(self, key: str, cause: str, line: int = 1, column: int = 0) -> SourceError:
        """An error at that key of the op's entry, or at a place in its text."""
        place = self._locate(self.registry, self.schema.name, key, line, column)
        return SourceError(place, f"{self.schema.name.removeprefix('aten::')}: {cause}")

    def sources(self) -> dict[str, Path]:
        """Each target's first file."""
        found: dict[str, Path] = {}
        for path in self.files:
            found.setdefault(path.parent.name, path)
        return found

    def module(self, target: str) -> types.ModuleType:
        """The target's generated Python."""
        if target not in self._modules:
            path = next(p for p in self.files if p.parent.name == target and p.suffix == ".py")
            try:
                source = path.read_bytes()
            except OSError:
                raise BadInput(f"cannot read {path}; `opforge gen` restores it") from None
            # Not imported: a .pyc is judged by a timestamp, which a quick edit can fool.
            module = types.ModuleType(path.stem)
            exec(compile(source, path, "exec"), module.__dict__)
            self._modules[target] = module
        return self._modules[target]

    @cached_property
    def body(self) -> Body:
        body: Body = self.module("body").BODY
        return body

    def plan(self, arguments: Arguments, *, has_data: bool = True) -> Plan:
        """Checks a call. A tensor may be given as a `Tensor`, with no data."""
        return self.run_rules(Plan(has_data), self.described(arguments))

    def index_bounds(
        self, arguments: Arguments, unknown: Collection[str] = ()
    ) -> dict[Place, tuple[int, int]]:
        """The [low, high) that the rules, as far as they got, want of each tensor's values.

        They are shown zeros for a tensor with no data, and for the indices of the `unknown`
        parameters, so that they get past one to the next.
        """
        shown: dict[Place, Tensor] = {}

        def fresh(param: Param, place: Place, tensor: Tensor) -> Tensor:
            if tensor is ABSENT:
                return tensor
            data = tensor.data
            if data is None or (param.name in unknown and data.dtype.kind == "i"):
                data = np.broadcast_to(np.zeros((), NUMPY_DTYPES[tensor.dtype]), tensor.shape)
            # A program's value may have bounds from other steps.
            shown[place] = replace(tensor, bounds=[], data=data)
            return shown[place]

        described = with_tensors(self.schema, self.described(arguments), fresh)
        with contextlib.suppress(OpError):
            self.run_rules(Plan(), described)
        return {
            place: (max(low for low, _ in t.bounds), min(high for _, high in t.bounds) + 1)
            for place, t in shown.items()
            if t.bounds
        }

    def run_rules(self, plan: Plan, described: dict[str, Any]) -> Plan:
        """Fills a new plan, and gives it back."""
        try:
            self._plan(plan, described)
            if plan.checks_subscripts and self.schema.family in NESTS and plan.operands:
                self._check_subscripts(plan)
        except (Refusal, MemoryError) as error:
            raise self._refusal(error, plan) from None
        return plan

    def _refusal(self, error: Refusal | MemoryError, plan: Plan) -> Exception:
        name = self.schema.short_name
        if isinstance(error, MemoryError):
            return OpError(f"{name}: the call needs more memory than is available (a limit)")
        if isinstance(error, NoData) and not plan.has_data:
            cause = "its result's shape depends on data, and a program's shapes are fixed"
            return Unsupported(f"{name}: {cause}")
        return (UnknownData if isinstance(error, NoData) else OpError)(f"{name}: {error}")

    def _check_subscripts(self, plan: Plan) -> None:
        if self.body.nest and self.body.nest.checks:
            from .nest_checks import check_subscripts

            if plan.has_data:  # or the checks would walk a result that can never be made
                check_fits(total_bytes(plan.outputs), f"{self.schema.short_name}: the call")
            check_subscripts(self.body.nest, plan)

    def described(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments as generated Python takes them."""
        described = dict(arguments)
        for param in self.schema.params:
            value = arguments[param.name]
            if value is None:
                continue
            if param.kind is Kind.TENSOR:
                described[param.name] = tensor_of(param.name, value)
            elif param.kind is Kind.TENSORS:
                described[param.name] = [tensor_of(param.name, item) for item in value]
            elif param.kind is Kind.DTYPE:
                described[param.name] = value.name
            elif param.truths:
                described[param.name] = [int(truth) for truth in value]
        return described


def tensor_of(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value is None:  # a hole in a list
        return ABSENT
    if isinstance(value, np.ndarray):
        strides = [step // value.itemsize for step in value.strides]
        dtype = DTYPE_NAMES.get(value.dtype) or value.dtype.name  # which is slow
        return Tensor(list(value.shape), dtype, strides, name, value)
    tensor = Tensor.of_number(value)
    tensor.name, tensor.data = name, None if is_symbolic(value) else np.array(value)
    return tensor
