"""`list_ops`, `coverage` and `show`. They run no registry's code, and need no compiler."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from opforge.core.op import OpDef
from opforge.runner.catalog import Catalog, Gradient

from .parameters import Names, names_of


class OpSummary(NamedTuple):
    name: str
    schema: str
    family: str
    backends: list[str]
    unsupported: dict[str, str]  # why, for each of the other backends
    expected_failures: dict[str, list[str]]  # the reasons, by backend
    doc: str


class Coverage(NamedTuple):
    torch_release: str  # whose Core ATen this is
    ops: list[str]
    lacking: dict[str, list[str]]  # by backend


class OpDetails:
    def __init__(self, op: OpDef, overloads: list[str], catalog: Catalog) -> None:
        self._op, self._catalog = op, catalog
        self.registry: Path = op.registry
        self.sources: dict[str, Path] = op.sources()  # the generated files, by target
        if lowering := self.sources.pop("mlir", None):
            self.sources["tosa"] = self.sources["stablehlo"] = lowering
        self.overloads = overloads  # the others

    @property
    def entry(self) -> str:
        from opforge.checker.cases.hints import entry_with_hint

        return entry_with_hint(self._op)

    @property
    def gradient(self) -> str | None:
        """The entries of its gradient and of the derived ops that that calls, if it has one."""
        if isinstance(found := self._gradient, str):
            return None
        return "\n".join(f"{op.schema.entry.rstrip()}\n" for op in (found.op, *found.helpers))

    @property
    def why_no_gradient(self) -> str | None:
        return self._gradient if isinstance(self._gradient, str) else None

    @functools.cached_property
    def _gradient(self) -> Gradient | str:
        return self._catalog.gradients([self._op])[self._op]

    @property
    def summary(self) -> OpSummary:
        return _summary(self._op)


def list_ops(catalog: Catalog, /, ops: Names | None = None) -> list[OpSummary]:
    """The ops of those names or globs, or all, with the backends that have each."""
    return [_summary(op) for op in catalog.select(names_of("ops", ops))]


def coverage(catalog: Catalog, /) -> Coverage:
    """The ops of Core ATen, and those of them that each backend lacks. PyTorch is not needed."""
    from opforge.runner.backends import BACKENDS, get_backend
    from opforge.runner.frontends.pt2.core_aten import CORE_ATEN, TORCH_RELEASE, ops_for

    def lacks(backend: str, op: str) -> bool:
        return op not in catalog.names or bool(get_backend(backend).lacks(catalog.op(op)))

    lacking = {
        backend: [name for name in CORE_ATEN if any(lacks(backend, op) for op in ops_for(name))]
        for backend in BACKENDS
    }
    return Coverage(TORCH_RELEASE, list(CORE_ATEN), lacking)


def show(catalog: Catalog, /, op: str) -> OpDetails:
    """An op's summary, its entry in the registry, its gradient and its generated files."""
    found = catalog.op(op)
    name = found.schema.name
    overloads = catalog.overloads(name.partition(".")[0])
    return OpDetails(
        found, [other.schema.name for other in overloads if other.schema.name != name], catalog
    )


def _summary(op: OpDef) -> OpSummary:
    from opforge.checker.runs.expected_failures import expected_failures
    from opforge.runner.backends import BACKENDS, get_backend

    schema = op.schema
    unsupported = {name: why for name in BACKENDS if (why := get_backend(name).lacks(op))}
    listed = {
        name: [e.reason for e in expected_failures(op.registry, name) if e.names(schema.name)]
        for name in BACKENDS
    }
    backends = [name for name in BACKENDS if name not in unsupported]
    failing = {name: reasons for name, reasons in listed.items() if reasons}
    return OpSummary(
        schema.name, str(schema), schema.family, backends, unsupported, failing, schema.doc
    )
