"""For each node, the compiled function that does its work, and that function's arguments."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.expr import Formula
from opforge.core.layout import Buffer, Layout
from opforge.core.schedule import Attention, Call, Copy, Fused, Node, Product
from opforge.core.schema import Kind

from ..fused_sources import FusedSources
from . import attention
from .build import C_FOLDER, Library
from .panels import word_of
from .weights import pack_all

if TYPE_CHECKING:
    from .backend import NativeBackend

_FOLDER = C_FOLDER / "host" / "engine"
_PORTABLE_PANELS = ("-DOF_VECTOR_REGISTERS=32",)  # which makes them four columns wide
Argument = tuple[Kind, Any]  # a tensor is a layout, a Python number or None


@dataclass
class Launch:
    node: Node
    run: int  # the address of an `of_entry_point`
    arguments: list[Argument]
    plan: int | None = None  # likewise, if the function may need scratch
    results: list[Layout] = field(default_factory=list)  # that are not among the arguments


class OwnKernel(NamedTuple):
    template: str
    formula: Formula
    compute: str


def own_kernel(node: Node) -> OwnKernel | None:
    """What must be compiled for this node alone."""
    if isinstance(node, Fused):
        template = "c/reduce.c.j2" if node.over else "c/map.c.j2"
        return OwnKernel(template, node.formula, node.compute or "float32")
    if isinstance(node, Product) and node.epilogue:
        return OwnKernel("c/host/engine/epilogue.c.j2", node.epilogue, "float32")
    if isinstance(node, Attention):
        return OwnKernel(attention.TEMPLATE, node.scores, "float32")
    return None


class Compiled:
    """The kernels that have been loaded. Finding one in the cache again would take milliseconds,
    so programs that differ only in their shapes can share this."""

    shares_kernels = True  # a step that joins no other keeps its op's kernel, which is cached

    def __init__(self, backend: NativeBackend) -> None:
        self.backend = backend
        self.is_portable = backend.name == "portable"  # only exports plan for that
        self.sources = FusedSources()
        self.libraries: dict[Library, ctypes.CDLL] = {}
        self.pool = 0  # the address of `of_pool_run`
        own_flags = _PORTABLE_PANELS if self.is_portable else ()
        self.traits = Library(_FOLDER / "traits.c", backend.flags, own_flags)

    def address(self, library: Library, name: str) -> int:
        return ctypes.cast(self.libraries[library][name], ctypes.c_void_p).value or 0

    def has_bfloat16(self) -> bool:
        """Whether there is an instruction for its products."""
        self.load([self.traits])
        return bool(self.libraries[self.traits].of_has_bfloat16())

    def block_depth(self, depth: int) -> int:
        self.load([self.traits])
        return int(self.libraries[self.traits].of_block_depth(ctypes.c_int64(depth)))

    def native_levels(self) -> str:
        """The dtype that its instruction for bytes takes on the left."""
        self.load([self.traits])
        return "int8" if self.libraries[self.traits].of_has_signed_left() else "uint8"

    def load(self, wanted: Iterable[Library]) -> None:
        """Compiles those that are missing side by side."""
        if missing := [each for each in dict.fromkeys(wanted) if each not in self.libraries]:
            loaded, self.pool = self.backend.loaded(missing)
            self.libraries |= loaded


class Launcher:
    def __init__(self, nodes: Sequence[Node], compiled: Compiled, title: str) -> None:
        backend, sources = compiled.backend, compiled.sources
        self._replay = Library(_FOLDER / "replay.c", backend.flags)
        self._own: dict[Node, Library] = {}
        for node in nodes:
            if kernel := own_kernel(node):
                self._own[node] = backend.library(sources.path(*kernel), kernel.compute)
            elif isinstance(node, Call):
                step = node.steps[0]
                self._own[node] = backend.library(step.op.sources()["c"], step.plan.compute)
        products = [node for node in nodes if isinstance(node, Product)]
        self._routines = {node: _routines(node, backend) for node in products}
        traits = [compiled.traits] if products else []
        self._attention = {
            node: attention.routine(node, backend.flags)
            for node in nodes
            if isinstance(node, Attention)
        }
        compiled.load(
            [
                *self._attention.values(),
                *self._routines.values(),
                *self._own.values(),
                self._replay,
                *traits,
            ]
        )
        self._loaded, self.pool = compiled.libraries, compiled.pool
        self._address, self._is_portable = compiled.address, compiled.is_portable
        self.replay = self._loaded[self._replay]
        floats = next(
            (self._loaded[self._routines[n]] for n in products if n.routine == "winograd"), None
        )
        self.packed = pack_all(products, self._loaded[traits[0]], floats, title) if traits else {}

    def launch(self, node: Node) -> Launch:
        if isinstance(node, Call):
            return self._call(node)
        if isinstance(node, Copy):
            run = self._address(self._replay, "of_copy_run")
            return Launch(node, run, [(Kind.TENSOR, node.target), (Kind.TENSOR, node.source)])
        if isinstance(node, Product):
            return self._product(node)
        if isinstance(node, Attention):
            formula = self._address(self._own[node], "fused_kernel_scores")
            library = self._attention[node]
            run, plan = (self._address(library, f"of_attention_{x}") for x in ("run", "plan"))
            return Launch(node, run, attention.arguments(node, formula), plan)
        assert isinstance(node, Fused)
        arguments: list[Argument] = [
            *((Kind.TENSOR, layout) for layout in [*node.writes(), *node.reads()]),
            *((Kind.SCALAR, value) for _, value in node.formula.uniforms),
            (Kind.INTS, node.over),
        ]
        return Launch(node, self._address(self._own[node], "fused_kernel_run"), arguments)

    def _call(self, node: Call) -> Launch:
        step = node.steps[0]
        written = step.arguments_from(node.arguments)
        read = step.arguments_from({**node.arguments, **node.snapshots})
        arguments = [
            (p.kind, (written if p.mutable else read)[p.name]) for p in step.op.schema.params
        ]
        library, name = self._own[node], step.op.identifier
        run, plan = (self._address(library, f"{name}_{stage}") for stage in ("run", "plan"))
        results = node.results
        if node.only_checks:  # results with no memory tell the kernel to stop after its rules
            results = [replace(x, buffer=Buffer(x.dtype, 0)) for x in results]
        return Launch(node, run, arguments, plan, results)

    def _product(self, node: Product) -> Launch:
        fused = node.epilogue
        uniforms = np.array([*(dict(fused.uniforms).values() if fused else ()), 0], np.float32)
        panels = self.packed[node].panels
        if self._is_portable and node.routine != "product" and (node.weights == 1).all():
            panels = replace(panels, values=panels.values[:0])  # a pool's would only fill flash
        word = word_of(node) if node.routine == "product" else 1
        rounded_to = node.scaling.rounded_to if node.scaling else "float32"
        arguments: list[Argument] = [
            (Kind.TENSOR, node.out),
            (Kind.TENSOR, node.starts),
            (Kind.TENSOR, Layout.of(panels.values)),
            (Kind.INTS, [run // word for run in node.runs]),
            (Kind.INT, node.run_length // word),
            (Kind.INT, self._address(self._own[node], "fused_kernel_rows") if fused else None),
            (Kind.TENSOR, Layout.of(node.affine.table if node.affine else uniforms)),
            (Kind.TENSORS, node.operands()),
            (Kind.INT, int(panels.format)),
            (Kind.INT, panels.block_depth),
            (Kind.INT, panels.group_depth),
            (Kind.TENSOR, _table(panels.scales)),
            (Kind.TENSOR, _table(panels.zeros)),
            (Kind.INT, panels.zero),
            (Kind.TENSOR, _table(panels.totals)),
            (Kind.INT, dtypes.CODES[rounded_to]),
            (Kind.TENSOR, node.zeros),
            (Kind.TENSOR, _span(node) if panels.least_input else None),
            (Kind.INT, panels.least_input),
        ]
        library = self._routines[node]
        run = self._address(library, f"of_{node.routine}_run")
        plan = None if self._is_portable else self._address(library, f"of_{node.routine}_plan")
        return Launch(node, run, arguments, plan)


def _routines(node: Product, backend: NativeBackend) -> Library:
    define = f"-DROWS_INPUT=OF_{node.starts.dtype.upper()}"
    if backend.name == "portable":
        return Library(_FOLDER / "portable.c", backend.flags, (define, *_PORTABLE_PANELS))
    if node.routine in ("depthwise", "maximum"):
        affine = f"-DDEPTHWISE_AFFINE={int(node.affine is not None)}"
        return Library(_FOLDER / "depthwise.c", backend.flags, (define, affine))
    source = "affine_products.c" if node.affine else "products.c"
    source = "packed_winograd.c" if node.routine == "winograd" else source
    return Library(_FOLDER / source, backend.flags, (define,))


def _table(array: Array | None) -> Layout | None:
    return None if array is None else Layout.of(array)


def _span(node: Product) -> Layout:
    """The elements from the first that its rows have to the last."""
    starts = node.starts
    reaches = [(n - 1) * step for n, step in zip(starts.shape, starts.strides, strict=True)]
    low = sum(min(reach, 0) for reach in reaches) + min(node.runs)
    high = sum(max(reach, 0) for reach in reaches) + max(node.runs) + node.run_length
    return starts.seen_as([high - low], [1], low)
