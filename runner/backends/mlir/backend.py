"""The `tosa` and `stablehlo` backends: a program is lowered whole, and its module is run.

The module and a model's weights are kept while the program lives.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, Result, empty_array, total_bytes
from opforge.core.binding import Arguments
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph, program_of_call
from opforge.core.integer_bounds import Bounds, within
from opforge.core.op import OpDef
from opforge.core.overlap import separated
from opforge.core.system.memory import check_fits
from opforge.core.tensor import Tensor

from ..base import Backend, Redrawable, as_result, check_inputs
from . import Lowered
from .dialects import require_tool
from .ir.constants import has_denormals
from .lowered import Port
from .module import lacks, reads_data
from .programs import Ranges, lower_program
from .tools import TOOLS, crash

# In scalar operations. The interpreter takes about a microsecond for each; XLA needs tens of
# milliseconds to compile, and flushes denormals to zero.
_WORTH_COMPILING = 50_000
_TOO_SLOW_TO_INTERPRET = 30_000_000
_MOST_MODULES = 4  # of one program, for different ranges of its integers


class MlirBackend(Backend):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.has_fixed_point = name == "tosa"
        self._lowered: dict[int, list[Lowered]] = {}  # by the identity of a program that lives

    def lacks_kernel(self, op: OpDef) -> str | None:
        return lacks(op, self.name)

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        if self.runs_as_steps(op):
            return self.run_as_steps(op, arguments)
        apart = separated(op.schema, arguments)
        op.plan(apart)
        results = self._run(*program_of_call(op, apart), late=[])
        return as_result(op, arguments, results)

    def prepare(self, program: Graph) -> Redrawable:
        return super().prepare(self.inlined(program, folds=True))

    def slack(self, program: Graph) -> list[Array]:
        program = self.inlined(program, folds=True)
        ranges = Ranges(seen=dict.fromkeys(program.inputs, (0, 0)), may_ask=True)
        found = lower_program(program, self.name, weights_apart=True, ranges=ranges).slack
        return [found.get(tensor, np.zeros(())) for tensor in program.outputs]

    def run_program(self, program: Graph, inputs: Sequence[Array]) -> list[Array]:
        """Rules that read data are checked in order: before the run for as long as they read only
        inputs, and from then on after it, but before any input is written."""
        program = self.inlined(program)
        given = dict(zip(program.inputs, inputs, strict=True))
        given |= program.constants
        unchanged = set(given)
        late: list[int] = []
        for position, step in enumerate(program.steps):
            if read := reads_data(step):
                if late or not unchanged.issuperset(read):
                    late.append(position)
                else:
                    _check_steps(program, [position], given, {})
            unchanged.difference_update(step.writes())
        try:
            return self._run(program, inputs, late, may_ask=True)
        except Unsupported:
            check_inputs(program, inputs)
            raise

    def _run(
        self, program: Graph, inputs: Sequence[Array], late: list[int], may_ask: bool = False
    ) -> list[Array]:
        check_fits(total_bytes(program.outputs), f"{program.name}: the call")
        given = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
        lowered = self._lower(program, late, given, may_ask)
        require_tool(self.name)
        size = total_bytes(port.tensor for port in lowered.parameters)
        check_fits(size, f"{program.name}: the call")
        arrays = [_stored(port, given[port.tensor]) for port in lowered.parameters]
        answers = TOOLS.run(_engine(lowered, arrays), lowered.text, arrays, lowered)
        expected = [math.prod(p.shape) * dtypes.ITEM_SIZE[p.dtype] for p in lowered.results]
        if (sizes := [answer.nbytes for answer in answers]) != expected:
            raise crash(f"the tool gave results of {sizes} bytes, not {expected}", lowered.text)

        found: dict[int | None, dict[Tensor, Array]] = {None: {}}
        for port, answer in zip(lowered.results, answers, strict=True):
            stored = np.frombuffer(
                np.ascontiguousarray(answer).reshape(-1).view("u1"), NUMPY_DTYPES[port.dtype]
            )
            if port.tensor.dtype in dtypes.COMPLEX:
                stored = stored.view(NUMPY_DTYPES[port.tensor.dtype])
            found.setdefault(port.checked_by, {})[port.tensor] = stored.reshape(port.tensor.shape)
        _check_steps(program, late, given, found)
        outputs = [_restored(tensor, found[None].get(tensor)) for tensor in program.outputs]
        for tensor in program.written_inputs():
            given[tensor][...] = _restored(tensor, found[None].get(tensor))
        return outputs

    def _lower(
        self, program: Graph, late: list[int], given: Mapping[Tensor, Array], may_ask: bool
    ) -> Lowered:
        """A module that takes these inputs. TOSA's may depend on the ranges of their integers."""
        if (key := id(program)) not in self._lowered:
            self._lowered[key] = []
            weakref.finalize(program, self._lowered.pop, key, None)
        modules, seen = self._lowered[key], {}
        if may_ask and self.name == "tosa":
            integers = (t for t in program.inputs if t.dtype in ("int32", "int64") and t.numel)
            seen = {tensor: _range_of(given[tensor]) for tensor in integers}
        for module in modules:
            asking = (port for port in module.parameters if port.tensor in seen)
            if all(
                port.bounds is None or within(seen[port.tensor], port.bounds) for port in asking
            ):
                return module
        ranges = Ranges(seen=seen, may_ask=may_ask)
        try:
            module = lower_program(
                program, self.name, frozenset(late), ranges=ranges, weights_apart=True
            )
        except Unsupported:
            if not modules:
                raise
            return modules[0]  # which refuses the input that is too large, by name
        modules[:] = [module, *modules[: _MOST_MODULES - 1]]
        return module


def _range_of(array: Array) -> Bounds:
    return int(array.min()), int(array.max())


def _check_steps(
    program: Graph,
    positions: list[int],
    inputs: Mapping[Tensor, Array],
    computed: Mapping[int | None, Mapping[Tensor, Array]],
) -> None:
    for position in positions:
        step, watched = program.steps[position], computed.get(position, {})
        arrays = {tensor: inputs[tensor] for tensor in step.reads() if tensor in inputs}
        for tensor in step.reads():
            if tensor in watched or tensor.numel == 0:
                arrays[tensor] = _restored(tensor, watched.get(tensor))
        with step.blamed():
            step.op.plan(step.arguments_from(arrays))


def _engine(lowered: Lowered, arrays: list[Array]) -> str:
    if lowered.dialect == "tosa":
        return "tosa"
    if lowered.work < _WORTH_COMPILING:
        return "interpreter"
    if lowered.work > _TOO_SLOW_TO_INTERPRET:
        return "xla"
    return "interpreter" if any(map(has_denormals, (*lowered.constants, *arrays))) else "xla"


def _stored(port: Port, array: Array) -> Array:
    """An input in the form that the module takes."""
    if array.dtype == np.bool_:
        array = array.view(np.uint8) != 0
    if port.tensor.dtype in dtypes.COMPLEX:
        array = np.stack([array.real, array.imag], axis=-1)
    if port.bounds or (port.tensor.dtype, port.dtype) == ("int64", "int32"):
        low, high = port.bounds or dtypes.integer_range("int32")
        for value in _range_of(array):
            if not low <= value <= high:
                cause = f"{port.tensor.name} holds {value}, but TOSA 1.0 has no int64 to carry it"
                limits = f"; this module's arithmetic needs it from {low} to {high}"
                raise Unsupported(cause + limits * (high < 2**31 - 1))
    return np.array(array, NUMPY_DTYPES[port.dtype], order="C").reshape(port.shape)


def _restored(tensor: Tensor, stored: Array | None) -> Array:
    """In fresh memory, with the planned dtype and layout. An empty result may have no array."""
    result = empty_array(tensor)
    if stored is not None:
        with np.errstate(invalid="ignore"):
            result[...] = stored
    return result
