"""One program of a compiled graph, which is prepared for the shapes and weights that it meets."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from opforge.core.errors import OpError, Unsupported
from opforge.core.system.forking import delaying_fork
from opforge.core.torch_tensors import as_result

from ..backends import Backend
from ..backends.base import Prepared
from ..catalog import Catalog
from ..frontends.fx.nodes import FxNode, is_tensor
from ..frontends.fx.partition import module_of
from ..frontends.fx.pieces import Piece, Specialised, Strided
from ..passes.fold import fold
from ..runnable import runner_of
from ..runnable_model import MOST_SHAPES
from .weights import Contents, array_of, contents_of

log = logging.getLogger("opforge")
_lock = threading.RLock()  # graphs share the watches on their weights
_Ready = tuple[Specialised, Prepared] | None  # None: left to PyTorch


class Segment:
    def __init__(
        self, piece: Piece, weights: Collection[FxNode], catalog: Catalog, backend: Backend
    ) -> None:
        """`weights` are the inputs that are likely to be the same at each call."""
        self._piece, self._catalog, self._backend = piece, catalog, backend
        tensors = [place for place, node in enumerate(piece.inputs) if is_tensor(node)]
        self._weights = [place for place in tensors if piece.inputs[place] in weights]
        self._tensors = set(tensors)
        # By the weights' contents, and then by the layouts. Modules of one class share a graph.
        self._ready: dict[object, dict[object, _Ready]] = {}
        self._departures: dict[object, list[weakref.ref[Contents]]] = {}

    def run(self, *inputs: Any) -> Sequence[Any]:
        with delaying_fork(), _lock:
            ready = self._ready_for(inputs)
        if ready is not None:
            specialised, prepared = ready
            # PyTorch has its own exception for a call that we refuse, or may even accept it.
            with contextlib.suppress(OpError):
                arrays = prepared([array_of(inputs[place]) for place in specialised.taken])
                return [
                    as_result(np.ascontiguousarray(array)).as_strided_(*layout)
                    for array, layout in zip(arrays, specialised.results, strict=True)
                ]
        return self._in_torch(*inputs)

    @functools.cached_property
    def _in_torch(self) -> Callable[..., Sequence[Any]]:
        return module_of(self._piece)

    def _ready_for(self, inputs: Sequence[Any]) -> _Ready:
        known = {at: found for at in self._weights if (found := contents_of(inputs[at]))}
        weights = tuple((at, c.serial, inputs[at].storage_offset()) for at, c in known.items())
        # A float goes by its text, which tells -0.0 from 0.0 and matches NaN.
        layouts = tuple(
            (each.shape, each.stride()) if at in self._tensors else repr(each)
            for at, each in enumerate(inputs)
        )
        if (by_layouts := self._ready.get(weights)) is None:
            by_layouts = self._ready[weights] = {}
            forget = functools.partial(self._forget, weights)
            self._departures[weights] = [weakref.ref(each, forget) for each in known.values()]
        if layouts not in by_layouts:
            ready = self._prepared(inputs, known)
            if len(by_layouts) == MOST_SHAPES:
                del by_layouts[next(iter(by_layouts))]
            by_layouts[layouts] = ready
        return by_layouts[layouts]

    def _forget(self, weights: object, _: object) -> None:
        self._ready.pop(weights, None)
        self._departures.pop(weights, None)

    def _prepared(self, inputs: Sequence[Any], known: dict[int, Contents]) -> _Ready:
        given = [
            Strided(each.shape, each.stride()) if at in self._tensors else each
            for at, each in enumerate(inputs)
        ]
        constants = {at: contents.array(inputs[at]) for at, contents in known.items()}
        try:
            specialised = self._piece.specialised(given, constants)
            program = fold(specialised.program, self._catalog)[0]
            return specialised, runner_of(program, self._backend)
        except (OpError, Unsupported) as error:
            log.warning("opforge leaves part of a graph to PyTorch for these shapes: %s", error)
            return None
