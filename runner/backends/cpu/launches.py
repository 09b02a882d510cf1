"""For each node, the compiled function that does its work, and that function's arguments."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core.layout import Layout
from opforge.core.paths import REGISTRY
from opforge.core.schedule import Call, Copy, Formula, Node, Product
from opforge.core.schema import Kind
from opforge.generator.fingerprint import fingerprint

from .build import C_FOLDER, Library
from .fused_source import fused_of, source_of
from .weights import pack_all

if TYPE_CHECKING:
    from .backend import NativeBackend

_FOLDER = C_FOLDER / "host" / "engine"
Argument = tuple[Kind, Any]  # a tensor is a layout, a Python number or None


@dataclass
class Launch:
    node: Node
    run: int  # the address of an `of_entry_point`
    arguments: list[Argument]
    plan: int | None = None  # likewise, if the function may need scratch
    results: list[Layout] = field(default_factory=list)  # that are not among the arguments


class Launcher:
    """Compiles all that the nodes need side by side."""

    def __init__(self, nodes: Sequence[Node], backend: NativeBackend, title: str) -> None:
        self._replay = Library(_FOLDER / "replay.c", backend.flags)
        self._products = Library(_FOLDER / "weighted.c", backend.flags)
        self._fused = {node: fused for node in nodes if (fused := fused_of(node))}
        stamp = fingerprint(REGISTRY) if self._fused else ""
        sources: dict[str, Library] = {}
        self._own: dict[Node, Library] = {}
        for node, fused in self._fused.items():
            if fused.text not in sources:
                sources[fused.text] = Library(source_of(fused, stamp), backend.flags)
            self._own[node] = sources[fused.text]
        for node in nodes:
            if isinstance(node, Call):
                step = node.steps[0]
                self._own[node] = backend.library(step.op, step.plan.compute)
        products = [node for node in nodes if isinstance(node, Product)]
        wanted = [*([self._products] if products else []), *self._own.values(), self._replay]
        self._loaded, self.pool = backend.loaded(list(dict.fromkeys(wanted)))
        self.replay = self._loaded[self._replay]
        self.packed = pack_all(products, self._loaded[self._products], title) if products else {}

    def launch(self, node: Node) -> Launch:
        if isinstance(node, Call):
            return self._call(node)
        if isinstance(node, Copy):
            run = self._address(self._replay, "of_copy_run")
            return Launch(node, run, [(Kind.TENSOR, node.target), (Kind.TENSOR, node.source)])
        if isinstance(node, Product):
            return self._product(node)
        assert isinstance(node, Formula)
        fused = self._fused[node]
        arguments: list[Argument] = [
            *((Kind.TENSOR, layout) for layout in [*node.results, *fused.operands]),
            *((Kind.SCALAR, value) for value in fused.uniforms),
            (Kind.INTS, node.over),
        ]
        return self._planned(node, "fused_kernel", arguments, [])

    def _address(self, library: Library, name: str) -> int:
        return ctypes.cast(self._loaded[library][name], ctypes.c_void_p).value or 0

    def _planned(
        self, node: Node, name: str, arguments: list[Argument], results: list[Layout]
    ) -> Launch:
        run, plan = (self._address(self._own[node], f"{name}_{stage}") for stage in ("run", "plan"))
        return Launch(node, run, arguments, plan, results)

    def _call(self, node: Call) -> Launch:
        step = node.steps[0]
        written = step.arguments_from(node.arguments)
        read = step.arguments_from({**node.arguments, **node.snapshots})
        arguments = [
            (p.kind, (written if p.mutable else read)[p.name]) for p in step.op.schema.params
        ]
        return self._planned(node, step.op.identifier, arguments, node.results)

    def _product(self, node: Product) -> Launch:
        fused = self._fused.get(node)
        uniforms = np.array([*(fused.uniforms if fused else ()), 0], np.float32)
        arguments: list[Argument] = [
            (Kind.TENSOR, node.out),
            (Kind.TENSOR, node.starts),
            (Kind.TENSOR, Layout.of(self.packed[node].values)),
            (Kind.INTS, node.runs),
            (Kind.INT, node.run_length),
            (Kind.INT, self._address(self._own[node], "fused_kernel_rows") if fused else None),
            (Kind.TENSOR, Layout.of(uniforms)),
            (Kind.TENSORS, fused.operands[1:] if fused else []),
        ]
        run = self._address(self._products, f"of_{node.routine}_run")
        plan = self._address(self._products, "of_winograd_plan")
        return Launch(node, run, arguments, plan if node.routine == "winograd" else None)
