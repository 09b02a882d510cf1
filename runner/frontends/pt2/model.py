"""A `.pt2` file as a source of programs, one for each set of input shapes."""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core import checks
from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import OpError, Unsupported
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.system.collector import collector_paused
from opforge.core.system.kept import Kept
from opforge.core.tensor import Tensor

from .arithmetic import Unknown, size_of
from .control import FlowTranslation
from .decomposing import NoTorch, Request, decompose
from .examples import merged_inputs, saved_examples
from .exported import Exported
from .formats import open_archive
from .gaps import Gap, require_none
from .graph import ExportedGraph, Ref, refs_in
from .plain import plain_graph
from .results import last_outputs, later, result_names, write_back
from .sizes import INTEGER, Shapes
from .translation import LEFT_TO_PYTORCH, Translation, functional_ops, written_arguments
from .weights import Weights

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog

MOST_STAGE_BYTES = 256 << 20  # of what stays prepared for sizes that came from data


@dataclass(frozen=True)
class Specialised:
    """The program's inputs are the model's tensors, and then the buffers that it changes."""

    body: Graph | Flow
    listed: Graph  # every step of it, to be looked at; of a flow, they cannot be run like this
    state: dict[str, Array]  # those buffers, as they were saved
    returned: tuple[Any, ...]  # the program's outputs, with any results that are no tensors
    result_names: tuple[str, ...]  # of its outputs
    gaps: tuple[Gap, ...]  # if there are any, the program cannot be run
    turns: dict[Tensor, list[int]]  # for an output whose dims are in memory order, the way back

    @property
    def program(self) -> Graph:
        """Raises Unsupported unless it is straight-line, with fixed shapes."""
        if isinstance(self.body, Flow):
            raise self.body.refusal()
        return self.body


class Model:
    def __init__(
        self, path: Path, catalog: Catalog, seed: int | None = None, keeps_formats: bool = False
    ) -> None:
        """`seed` fixes the first streams of the random steps. With `keeps_formats`, results lie in
        memory as they did in PyTorch."""
        with collector_paused():
            self.exported = Exported(open_archive(path))
        self.path, self.catalog = path, catalog
        self.seed = secrets.randbits(63) if seed is None else seed  # the same for every shape
        self.name = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
        self.sizes = self.exported.sizes
        self.merged = merged_inputs(self.exported)
        self._known = functional_ops(catalog) - LEFT_TO_PYTORCH
        self._graph, self._mutations = self.exported.graph, self.exported.mutations  # as saved
        plain = None
        if not (self._is_core() or self._mutations):
            plain = plain_graph(self._graph, functional_ops(catalog))
        self._is_plain = plain is not None and not self._has_writing_ops(plain[0])
        if plain and self._is_plain:
            self.exported.graph, self.exported.mutations = plain
        self._decompositions: list[Exported] = []
        self._stages = Kept(MOST_STAGE_BYTES)
        self._lacks_torch, self._keeps_formats = False, keeps_formats

    def examples(self) -> dict[str, Array]:
        """The tensors that it was exported with, if it kept them. Raises NotAllowed if reading
        them would take code."""
        return {name: np.array(x, order="C") for name, x in saved_examples(self.exported).items()}

    def require_merged_alike(self, program: Graph | Flow, given: Mapping[str, Any]) -> None:
        """Refuses inputs that differ where the graph takes them to be one tensor."""
        written = {tensor.name for tensor in program.written_inputs()}
        for merged in self.merged:
            merged.require_alike(self.name, given, merged.used in written)

    def program(self, shapes: Shapes | None = None) -> Specialised:
        """For these shapes of some inputs, and the example's of the rest. Raises Unsupported with
        every op that is missing."""
        specialised = self.survey(shapes, verified=True)
        self.require_no_gaps(specialised.gaps)
        return specialised

    @collector_paused()
    def survey(self, shapes: Shapes | None = None, verified: bool = False) -> Specialised:
        """As `program`, but it may have gaps. Unless `verified`, no weight is read through."""
        shapes = self.sizes.completed(shapes or {})
        try:
            symbols = self.sizes.solve(shapes)
            if self._is_plain:
                found = self._translated(self.exported, symbols, shapes, verified)
                if not found.gaps:
                    return found
                self._is_plain = False
            source, symbols = self._decomposed(shapes) or (self.exported, symbols)
            return self._translated(source, symbols, shapes, verified)
        except OpError as error:
            raise OpError(f"{self.path}: {error}") from None

    def require_no_gaps(self, gaps: Sequence[Gap]) -> None:
        require_none(str(self.path), gaps, self._lacks_torch)

    def in_torch(self, find: Callable[[str], Any] = lambda op: None) -> Any:
        """As eager PyTorch runs it: a GraphModule from the tensors that it takes, in order, to a
        tuple of its results. `find` gives PyTorch's function for an op outside ATen, or None.
        This imports PyTorch, and copies the weights."""
        from .in_torch import eager_module, tensor_of

        request, exported = self._request(self.sizes.traced), self.exported
        places = {(w.place, w.form): name for name, w in exported.weights.items()}
        tensors = {}
        for place, name in places.items():
            tensors[place] = tensor_of(exported.array(name))
            exported.archive.release()
        weights = {name: tensors[w.place, w.form] for name, w in exported.weights.items()}
        return eager_module(request, weights, find)

    def _request(self, shapes: Shapes) -> Request:
        """The graph as PyTorch is to be given it."""
        exported = self.exported
        ops = {node.op for node in self._graph.all_nodes}
        return Request(
            replace(self._graph, outputs=tuple(refs_in(exported.returned))),
            self._mutations,
            self.sizes,
            {name: tuple(map(int, shape)) for name, shape in shapes.items()},
            frozenset(op for op in self._known if op.startswith("aten::")),
            {op: names for op in ops if (names := written_arguments(op, self.catalog))},
        )

    def _is_core(self) -> bool:
        ops = {node.op for node in self._graph.all_nodes if not node.copied}
        has_others = any(op.startswith(("aten::", "prims::")) for op in ops - self._known)
        return not (has_others or self._has_writing_ops(self._graph))

    def _has_writing_ops(self, graph: ExportedGraph) -> bool:
        ops = {node.op for node in graph.all_nodes if not node.copied}
        return any(written_arguments(op, self.catalog) for op in ops)

    def _decomposed(self, shapes: Shapes) -> tuple[Exported, dict[str, int]] | None:
        """One trace serves every shape, unless PyTorch had to assume more than the model did."""
        if self._lacks_torch or self._is_core():
            return None
        try:
            if not self._decompositions:
                traced = self._request(self.sizes.traced)
                self._decompositions.append(decompose(self.exported, traced))
            for inner in self._decompositions:
                with contextlib.suppress(OpError):
                    return inner, self._solved(inner, shapes)
            self._decompositions.append(inner := decompose(self.exported, self._request(shapes)))
        except NoTorch:
            self._lacks_torch = True
            return None
        return inner, self._solved(inner, shapes)

    def _inputs_of(self, inner: Exported) -> list[tuple[str, Any]]:
        """The name of each of our inputs, with what stands for it in a decomposed graph."""
        ours = (ref.name for ref in refs_in(list(self.exported.graph.inputs)))
        return list(zip(ours, inner.given, strict=True))

    def _solved(self, inner: Exported, shapes: Shapes) -> dict[str, int]:
        given = [(shapes[name], each) for name, each in self._inputs_of(inner) if name in shapes]
        if any(not isinstance(each, Ref) and (each,) != shape for shape, each in given):
            raise OpError("PyTorch traced it for another value of an integer")
        return inner.sizes.solve({each.name: s for s, each in given if isinstance(each, Ref)})

    def _translated(
        self, source: Exported, symbols: dict[str, int], shapes: Shapes, verified: bool
    ) -> Specialised:
        """`source` is the model's own graph, or a decomposition of it."""
        given = {name: self._input(name, shapes[name]) for name in self.sizes.forms}
        values, weights = self._first_values(source, given)
        arrays = weights.constants | weights.state
        if verified:
            arrays = {tensor: weights.loaded(tensor) for tensor in arrays}
        state = {tensor.name: arrays.pop(tensor) for tensor in weights.state}
        inputs = (*(each for each in given.values() if isinstance(each, Tensor)), *weights.state)
        begin = functools.partial(
            FlowTranslation,
            source.graph,
            self.catalog,
            weights=arrays,
            symbols=symbols,
            seed=self.seed,
            changing=source.mutations,
            name=self.name,
            kept=self._stages,
        )
        translation = whole = begin(values=dict(values))
        if (stop := translation.advance()) or translation.is_staged:
            (whole := begin(values=values, guesses=True)).advance()
        gaps = whole.gaps if any(gap.why for gap in whole.gaps) else translation.gaps
        if gaps and shapes != self.sizes.traced and not self.survey().gaps:
            raise OpError(f"inputs of these sizes fail in {gaps[0].module or 'it'}: {gaps[0].why}")

        # PyTorch is not given the results that are constants, and may make constants of others.
        results = iter(refs_in(source.returned) if source is self.exported else source.returned)
        traced = [next(results) if type(r) is Ref else r for r in self.exported.returned]
        end, turns = functools.partial(last_outputs, [*refs_in(traced)], source.mutations), {}
        if stop:
            with contextlib.suppress(KeyError, OpError):  # only to list its steps, with guesses
                end(whole)
            forms = source.graph.forms
            returned = [later(forms.get(r.name), symbols) if type(r) is Ref else r for r in traced]
        else:
            returned = [translation.values.get(r.name) if type(r) is Ref else r for r in traced]
        if not (gaps or stop):
            write_back(translation, source.mutations, returned)
            turns = self._turn(translation, returned, shapes) if self._keeps_formats else {}
        outputs = tuple(each for each in returned if isinstance(each, Tensor))
        steps = (*whole.steps, *whole.elsewhere)
        read = {*outputs, *(tensor for step in steps for tensor in step.reads())}
        constants = {tensor: array for tensor, array in arrays.items() if tensor in read}
        body: Graph | Flow
        body = listed = Graph(self.name, inputs, steps, outputs, constants)
        if (stop or translation.cuts) and not gaps:
            pieces = translation.ended(stop, end, [*outputs])[0] if stop else translation.pieces()
            body = translation.flow_of(inputs, translation.region_of(pieces, outputs))
        leaves = zip(self.exported.gives.paths(), returned, strict=True)
        names = result_names([path for path, each in leaves if isinstance(each, Tensor)])
        return Specialised(body, listed, state, tuple(returned), names, tuple(gaps), turns)

    def _turn(
        self, translation: Translation, returned: list[Any], shapes: Shapes
    ) -> dict[Tensor, list[int]]:
        """Puts the dims of each result in the order that its recorded strides have."""
        symbols, turns = self.sizes.solve(shapes), {}
        for place, traced in enumerate(self.exported.returned):
            form = self.exported.graph.forms.get(traced.name) if type(traced) is Ref else None
            if form is None or not isinstance(value := returned[place], Tensor):
                continue
            with contextlib.suppress(Unknown):
                strides = [size_of(step, symbols) for step in form.strides]
                order = sorted(range(value.rank), key=lambda d: (-strides[d], value.shape[d] == 1))
                if order != sorted(order) and 0 not in strides:
                    returned[place] = translation.call("permute_copy", value, order)
                    turns[returned[place]] = [order.index(dim) for dim in range(value.rank)]
        return turns

    def _first_values(
        self, source: Exported, given: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Weights]:
        """Of the graph's inputs. A decomposition may have constants of its own besides ours."""
        graph, values, weights = source.graph, {}, Weights()
        homes = {ref.name: (source, ref.name) for ref in refs_in(list(graph.inputs))}
        if source is not self.exported:
            pairs = self._inputs_of(source)
            homes |= {r.name: (self.exported, name) for name, r in pairs if type(r) is Ref}
        used = {*source.mutations, *graph.used()}
        for name, (owner, there) in homes.items():
            if there not in owner.weights:
                values[name] = given[there]
            elif name in used:
                values[name] = weights.add(owner, there, changes=name in source.mutations)
        return values, weights

    def _input(self, name: str, shape: Sequence[int]) -> Tensor | int:
        form = self.sizes.forms[name]
        if form.dtype == INTEGER:
            return shape[0]
        if form.dtype not in NUMPY_DTYPES or form.is_sparse:
            kind = "sparse" if form.is_sparse else form.dtype
            raise Unsupported(f"{self.path}: the input {name} is {kind}, which no op here takes")
        tensor = checks.Plan().new(list(shape), form.dtype, [])
        tensor.name = name
        return tensor
