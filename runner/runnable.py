"""A program that is ready to call."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array, describe, total_bytes
from opforge.core.binding import as_array, memory_behind
from opforge.core.errors import OpError, Unsupported, did_you_mean
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.overlap import are_plainly_apart, require_apart, require_distinct
from opforge.core.seeds import Draws
from opforge.core.sizes import Values, example_of, is_at_least
from opforge.core.tensor import Tensor
from opforge.core.torch_tensors import as_result, mark_written

from .backends import Backend
from .backends.base import Redrawable, redrawable
from .backends.flow_runner import FlowRunner, Way
from .foresight import LEAST_BYTES, Foresight
from .passes.fold import fold
from .passes.inline import catalog_of


def runner_of(program: Graph | Flow, backend: Backend, plain: bool = False) -> Redrawable:
    """Raises Unsupported with every op that the backend lacks, if there are several."""
    if isinstance(program, Flow):
        return flow_runner_of(program, backend, plain, backend.takes_symbols and not plain)
    _require_ops(program.name, [program], backend)
    return redrawable(backend.run_program, program) if plain else backend.prepare(program)


def flow_runner_of(
    flow: Flow, backend: Backend, plain: bool, is_symbolic: bool = False
) -> FlowRunner:
    """Unless it is `plain`, each part is folded. `is_symbolic` lets one plan serve many of the
    sizes that come from data."""

    def prepare(graph: Graph) -> Redrawable:
        return runner_of(graph if plain else fold(graph, catalog_of(graph))[0], backend, plain)

    _require_ops(flow.name, flow.body.graphs(), backend)
    return FlowRunner(flow, Way(backend, plain, is_symbolic, prepare))


def _require_ops(title: str, graphs: Sequence[Graph], backend: Backend) -> None:
    ops = dict.fromkeys(step.op for graph in graphs for step in graph.steps)
    lacking = [f"\n  {op.schema.name}: {why}" for op in ops if (why := backend.lacks(op))]
    if len(lacking) > 1:
        raise Unsupported(f"{title} needs ops that {backend.name} lacks:{''.join(lacking)}")


def must_be_named(title: str, names: Sequence[str]) -> OpError:
    return OpError(
        f"{title}: give {', '.join(names)} by name, as in {names[0]}=...; they were exported as "
        "keyword arguments, and the file does not keep their order in forward"
    )


def inputs_by_name(
    title: str, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that a call gives, whether by position or by name."""
    if len(args) > len(names):
        takes = f"{len(names)} inputs ({', '.join(names)})"
        raise OpError(f"{title}: takes {takes}, but got {len(args)}")
    given = dict(zip(names, args, strict=False))
    for name, value in kwargs.items():
        if name not in names:
            raise OpError(f"{title}: there is no input '{name}'{did_you_mean(name, names)}")
        if name in given:
            raise OpError(f"{title}: {name} was given twice, by position and by name")
        given[name] = value
    return given


class Runnable:
    """Call it with its inputs, by position or by name. Several results come as a tuple."""

    def __init__(
        self,
        program: Graph | Flow,
        backend: Backend,
        draws: Draws,
        plain: bool = False,
        gives_torch: bool = False,
    ) -> None:
        """A `plain` one runs each step as it stands."""
        self.program = program
        self.backend = backend
        self.gives_torch = gives_torch
        self._run = runner_of(program, backend, plain)
        is_steady = isinstance(program, Graph) and not any(step.is_random for step in program.steps)
        self._draws = None if is_steady else draws
        self._written = dict.fromkeys(program.written_inputs())
        # Only a replay from C cannot stop midway for another cause, such as a lack of memory.
        is_large = is_at_least(total_bytes(self._written), LEAST_BYTES)
        is_replayed = backend.name == "cpu" and not plain
        self._foresight: Foresight | None = None
        if is_large and is_replayed and isinstance(program, Graph):
            self._foresight = Foresight(program, backend)
        self._only_read = [t for t in program.read_inputs() if t not in self._written]
        self.is_symbolic = False
        self._values: Callable[[Any], Any] = example_of
        self._forms = self._forms_at(example_of)

    def at(self, values: Values) -> Runnable:
        """For those values of its program's symbolic sizes."""
        fitted = copy.copy(self)
        fitted._run, fitted._forms = cast(Any, self._run).at(values), self._forms_at(values)
        fitted._values, fitted.is_symbolic = values, True
        return fitted

    def _forms_at(self, value_of: Callable[[Any], Any]) -> dict[Tensor, tuple[Any, ...]]:
        inputs = self.program.inputs
        return {x: (NUMPY_DTYPES[x.dtype], tuple(map(value_of, x.shape))) for x in inputs}

    def __repr__(self) -> str:
        inputs = ", ".join(f"{tensor.name}: {tensor}" for tensor in self.program.inputs)
        return f"<program {self.program.name}({inputs}) on {self.backend.name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = self.run(self._in_order(args, kwargs))
        results = list(map(as_result, results)) if self.gives_torch else results
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, values: Sequence[Any]) -> list[Array]:
        """Inputs that the program writes change only once every step has succeeded."""
        title, given = self.program.name, dict(zip(self.program.inputs, values, strict=True))
        arrays = {tensor: self._array(tensor, value) for tensor, value in given.items()}
        if not self._written:
            return self._run_anew(arrays)
        written = [(tensor.name, arrays[tensor]) for tensor in self._written]
        read = [(tensor.name, memory_behind(given[tensor])) for tensor in self._only_read]
        if not are_plainly_apart(written, read):
            require_distinct(title, written)
            require_apart(title, written, read)
        is_safe = self._foresight is not None and self._foresight.is_safe(arrays, self._values)
        copies = {
            tensor: np.array(arrays[tensor], arrays[tensor].dtype.newbyteorder("="), order="C")
            for tensor in (() if is_safe else self._written)
        }
        results = self._run_anew(arrays | copies)
        for tensor, changed in copies.items():
            arrays[tensor][...] = changed
        mark_written(given[x] for x in self._written if given[x] is not arrays[x])
        return results

    def _run_anew(self, inputs: Mapping[Tensor, Array]) -> list[Array]:
        return self._run(list(inputs.values()), draw=next(self._draws) if self._draws else 0)

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        title, names = self.program.name, [tensor.name for tensor in self.program.inputs]
        given = inputs_by_name(title, names, args, kwargs)
        for tensor in self.program.inputs:
            if tensor.name not in given:
                raise OpError(f"{title}: the input '{tensor.name}: {tensor}' is missing")
        return [given[name] for name in names]

    def _array(self, tensor: Tensor, value: Any) -> Array:
        title, form = self.program.name, self._forms[tensor]
        if (
            type(value) is np.ndarray
            and (value.dtype, value.shape) == form
            and value.flags.writeable
        ):
            return value
        array = as_array(title, tensor.name, value, tensor in self._written)
        if (array.dtype.name, array.shape) != (tensor.dtype, form[1]):
            wanted = Tensor.dense(form[1], tensor.dtype)
            raise OpError(f"{title}: {tensor.name} is {describe(array)}, but must be {wanted}")
        return array
