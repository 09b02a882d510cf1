"""A model that is ready to call."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opforge.core.arrays import Array, aligned_copy, describe
from opforge.core.binding import as_array
from opforge.core.errors import OpError
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.system.forking import delaying_fork
from opforge.core.tensor import Tensor
from opforge.core.torch_tensors import as_result

from .frontends.pt2.graph import Ref
from .frontends.pt2.model import Model, Specialised
from .frontends.pt2.nesting import ABSENT, Misfit
from .frontends.pt2.sizes import INTEGER
from .runnable import Runnable, inputs_by_name, must_be_named
from .shapes import Shapes


class RunnableModel:
    """Call it as the PyTorch module was called. The results nest as the module's did.

    `state` holds the buffers that the model changes, from one call to the next.
    """

    def __init__(
        self, model: Model, prepare: Callable[[Graph | Flow], Runnable], is_symbolic: bool = False
    ) -> None:
        """`is_symbolic` if `prepare` takes symbolic sizes."""
        self.model = model
        self._shapes = Shapes(model, prepare, is_symbolic)
        self._lock = threading.Lock()
        specialised, first = self._shapes.ready_for(model.sizes.traced)
        self.backend = first.backend
        self.state = {name: aligned_copy(array) for name, array in specialised.state.items()}

    @property
    def program(self) -> Graph | Flow:
        """For the example's shapes."""
        return self._shapes.traced_program

    def __repr__(self) -> str:
        sizes = self.model.sizes
        inputs = ", ".join(f"{name}: {sizes.pattern(name)}" for name in sizes.forms)
        return f"<program {self.model.name}({inputs}) on {self.backend.name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        exported = self.model.exported
        exported.archive.require_unchanged()
        tensors, shapes = self._bind(args, kwargs)
        specialised, runnable = self._shapes.ready_for(shapes)
        if self.model.merged:
            self.model.require_merged_alike(runnable.program, tensors)
        tensors |= self.state
        inputs = [tensors[tensor.name] for tensor in runnable.program.inputs]
        if self.state:  # each call starts from the buffers that the last one left
            with delaying_fork(), self._lock:
                outputs = runnable.run(inputs)
        else:
            outputs = runnable.run(inputs)
        return exported.gives.build(self._results(specialised, outputs, runnable.gives_torch))

    def _results(
        self, specialised: Specialised, outputs: Sequence[Array], gives_torch: bool
    ) -> Iterator[Any]:
        """A number that the model read from a tensor is 0-d in the program."""
        exported, remaining = self.model.exported, iter(outputs)
        for traced, made in zip(exported.returned, specialised.returned, strict=True):
            if not isinstance(made, Tensor):
                yield made
            elif traced.name in exported.graph.forms:
                array, turn = next(remaining), specialised.turns.get(made)
                array = array.transpose(turn) if turn else array
                yield as_result(array) if gives_torch else array
            else:
                yield next(remaining).item()

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, tuple[int, ...]]]:
        """The tensors as they were given, since one may be written, and the inputs' shapes."""
        title, sizes, exported = self.model.name, self.model.sizes, self.model.exported
        tensors: dict[str, Any] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        leaves = zip(
            exported.takes.paths(), exported.given, self._leaves(args, kwargs), strict=True
        )
        for path, given, value in leaves:
            if not isinstance(given, Ref):
                is_plain = isinstance(value, bool | int | float | str | np.generic | None)
                if value is not ABSENT and not (is_plain and value == given):
                    shown = repr(value) if is_plain else f"a {type(value).__name__}"
                    name = "_".join(map(str, path))
                    raise OpError(f"{title}: {name} is {shown}, but was exported as {given!r}")
                continue
            name, dtype = given.name, sizes.forms[given.name].dtype
            if value is ABSENT:
                raise OpError(f"{title}: the input '{name}: {sizes.pattern(name)}' is missing")
            if dtype == INTEGER:
                if not isinstance(value, int | np.integer):
                    raise OpError(
                        f"{title}: {name} is a {type(value).__name__}, but must be an int"
                    )
                shapes[name] = (operator.index(value),)
                continue
            array = as_array(title, name, value, mutable=False)
            if array.dtype.name != dtype:
                wanted = sizes.pattern(name)
                raise OpError(f"{title}: {name} is {describe(array)}, but must be {wanted}")
            tensors[name], shapes[name] = value, array.shape
        return tensors, shapes

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        title, takes = self.model.name, self.model.exported.takes
        keywords = self.model.exported.keywords
        if len(keywords) > 1 and len(takes.keys) - len(keywords) < len(args) <= len(takes.keys):
            raise must_be_named(title, keywords)
        given = inputs_by_name(title, takes.keys, args, kwargs)
        try:
            trees = zip(takes.keys, takes.children, strict=True)
            return [
                leaf for key, tree in trees for leaf in tree.flatten(given.get(key, ABSENT), key)
            ]
        except Misfit as misfit:
            raise OpError(f"{title}: {misfit}") from None
