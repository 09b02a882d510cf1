"""The plans of a model, for the shapes that it has been called with."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol

from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.sizes import Symbols
from opforge.core.system.forking import delaying_fork

from .frontends.pt2.model import Specialised
from .frontends.pt2.sizes import Sizes
from .runnable import Runnable

MOST_SHAPES = 32  # that stay prepared
MOST_GENERAL = 8  # plans with symbolic sizes

Ready = tuple[Specialised, Runnable]


class Source(Protocol):
    """A model, or a part of a graph of `torch.compile`."""

    @property
    def sizes(self) -> Sizes: ...

    def program(self, shapes: Mapping[str, Sequence[int]], /) -> Specialised: ...


class _General(NamedTuple):
    fixed: Mapping[str, int]  # the dims of 0 or 1, which rules treat apart
    symbols: Symbols
    ready: Ready | None  # None if shapes that meet the guards need plans of their own


class Shapes:
    """With `is_symbolic`, one plan serves all the shapes that meet its guards."""

    def __init__(
        self, model: Source, prepare: Callable[[Graph | Flow], Runnable], is_symbolic: bool
    ):
        self._model, self._prepare, self._is_symbolic = model, prepare, is_symbolic
        self._ready: OrderedDict[tuple[tuple[int, ...], ...], Ready] = OrderedDict()
        self._general: list[_General] = []
        self._lock = threading.Lock()

    def ready_for(self, shapes: Mapping[str, tuple[int, ...]]) -> Ready:
        key = tuple(shapes.values())
        if ready := self._ready.get(key):
            with contextlib.suppress(KeyError):  # another thread may have dropped it
                self._ready.move_to_end(key)
            return ready
        with delaying_fork(), self._lock:
            ready = self._ready.get(key) or self._fitted(shapes) or self._planned(shapes)
            self._ready[key] = ready
            if len(self._ready) > MOST_SHAPES:
                self._ready.popitem(last=False)
            return ready

    @cached_property
    def traced_program(self) -> Graph | Flow:
        """With plain sizes."""
        traced = self._model.sizes.traced
        runnable = self.ready_for(traced)[1]
        return (self._planned(traced)[1] if runnable.is_symbolic else runnable).program

    def _planned(self, shapes: Mapping[str, tuple[int, ...]]) -> Ready:
        specialised = self._model.program(shapes)
        return specialised, self._prepare(specialised.body)

    def _fitted(self, shapes: Mapping[str, tuple[int, ...]]) -> Ready | None:
        """From a plan with symbolic sizes, if one can serve."""
        sizes = self._model.sizes
        dims = sizes.symbols(shapes) if self._is_symbolic else {}
        fixed = {name: value for name, value in dims.items() if value < 2}
        if len(fixed) == len(dims) or sizes.shapes_at(dims) != shapes:
            return None
        for general in self._general:
            if general.fixed == fixed and (values := general.symbols.values(dims)):
                break
        else:
            general = self._generalised(dims, fixed)
            self._general = [general, *self._general[: MOST_GENERAL - 1]]
            values = general.symbols.example
        if general.ready is None:
            return None
        specialised, runnable = general.ready
        returned = tuple(map(values, specialised.returned))
        return replace(specialised, returned=returned), runnable.at(values)

    def _generalised(self, dims: Mapping[str, int], fixed: Mapping[str, int]) -> _General:
        symbols = Symbols({name: value for name, value in dims.items() if name not in fixed})
        shapes_at = self._model.sizes.shapes_at
        ready = symbols.planned(lambda: self._planned(shapes_at({**fixed, **symbols.dims})))
        return _General(fixed, symbols, ready)
