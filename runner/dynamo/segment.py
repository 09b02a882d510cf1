"""One program of a compiled graph, which is prepared for the shapes and weights that it meets."""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from opforge.core.errors import OpError, Unsupported
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.seeds import Draws
from opforge.core.system.forking import delaying_fork
from opforge.core.torch_tensors import as_result

from ..backends import Backend
from ..catalog import Catalog
from ..frontends.fx.nodes import FxNode, is_tensor
from ..frontends.fx.partition import module_of
from ..frontends.fx.pieces import Piece, Variant
from ..passes.fold import fold
from ..runnable import Runnable
from ..shapes import MOST_SHAPES, Shapes
from .weights import Contents, array_of, contents_of, order_of

log = logging.getLogger("opforge")
_lock = threading.RLock()  # graphs share the watches on their weights


class Segment:
    def __init__(
        self,
        piece: Piece,
        weights: Collection[FxNode],
        trains: bool,
        catalog: Catalog,
        backend: Backend,
    ) -> None:
        """`weights` are the inputs that are likely to be the same at each call."""
        self._piece, self._trains, self._catalog, self._backend = piece, trains, catalog, backend
        self._names = [node.name for node in piece.inputs]
        self._tensors = [node.name for node in piece.inputs if is_tensor(node)]
        self._weights = [n.name for n in piece.inputs if is_tensor(n) and n in weights]
        sized = {*self._tensors, *piece.sizes.forms}
        self._numbers = [name for name in self._names if name not in sized]
        # By the weights' contents, as modules of one class share a graph, and then by what else a
        # Variant fixes.
        self._plans: dict[object, dict[object, Shapes]] = {}
        self._departures: dict[object, list[weakref.ref[Contents]]] = {}
        self._has_warned = False

    def run(self, *inputs: Any) -> Sequence[Any]:
        given = dict(zip(self._names, inputs, strict=True))
        shapes = {n: getattr(given[n], "shape", (given[n],)) for n in self._piece.sizes.forms}
        with delaying_fork(), _lock:
            plans, taken = self._plans_for(given)
        try:
            specialised, runnable = plans.ready_for(shapes)
        except (OpError, Unsupported) as error:
            if not self._has_warned:
                log.warning("opforge leaves part of a graph to PyTorch for some shapes: %s", error)
            self._has_warned = True
            return self._in_torch(*inputs)
        try:
            arrays = runnable.run([array_of(given[name]) for name in taken])
        except OpError:  # PyTorch has its own exception for the call, or may even accept it
            return self._in_torch(*inputs)
        numbers = iter(specialised.returned)
        return [
            as_result(np.ascontiguousarray(array)).as_strided_(
                [*islice(numbers, array.ndim)], [*islice(numbers, array.ndim)]
            )
            for array in arrays
        ]

    @functools.cached_property
    def _in_torch(self) -> Callable[..., Sequence[Any]]:
        return module_of(self._piece)

    def _plans_for(self, given: Mapping[str, Any]) -> tuple[Shapes, list[str]]:
        """And the inputs that they take."""
        known = {n: found for n in self._weights if (found := contents_of(given[n], self._trains))}
        weights = tuple((n, each.serial, given[n].storage_offset()) for n, each in known.items())
        if (variants := self._plans.get(weights)) is None:
            variants = self._plans[weights] = {}
            forget = functools.partial(self._forget, weights)
            self._departures[weights] = [weakref.ref(each, forget) for each in known.values()]
        taken = [name for name in self._tensors if name not in known]
        # A float goes by its text, which tells -0.0 from 0.0 and matches NaN.
        key = (
            *(None if given[name].is_contiguous() else (*order_of(given[name]),) for name in taken),
            *(repr(given[name]) for name in self._numbers),
        )
        if key not in variants:
            if len(variants) == MOST_SHAPES:
                del variants[next(iter(variants))]
            variant = Variant(
                self._piece,
                {name: order_of(given[name]) for name in self._tensors},
                {name: given[name] for name in self._numbers},
                {name: contents.array(given[name]) for name, contents in known.items()},
            )
            variants[key] = Shapes(variant, self._prepared, self._backend.takes_symbols)
        return variants[key], taken

    def _forget(self, weights: object, _: object) -> None:
        self._plans.pop(weights, None)
        self._departures.pop(weights, None)

    def _prepared(self, program: Graph | Flow) -> Runnable:
        assert isinstance(program, Graph)
        return Runnable(fold(program, self._catalog)[0], self._backend, Draws(is_seeded=False))
