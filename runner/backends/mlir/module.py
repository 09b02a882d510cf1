"""Lowers each step of a program, and settles the module's signature."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, converted
from opforge.core.errors import Unsupported
from opforge.core.flow import Flow
from opforge.core.graph import Graph, Step
from opforge.core.nest import arrays_read
from opforge.core.op import OpDef
from opforge.core.schema import HAS_NO_BODY, NO_BODY, RULES_ALONE
from opforge.core.tensor import Tensor

from .ir import printing
from .ir.builder import Builder
from .ir.constants import MOST_LISTED
from .ir.value import Bounds, Made, Value
from .lowered import Lowered, Port
from .ops.views import Views, held_as, zeros
from .stablehlo.builder import StableHlo
from .steps import StepLowering
from .tosa.builder import Tosa
from .tosa.integer.boundary import input_grids
from .tosa.integer.lowering import IntegerLowering
from .tosa.narrowing import sources_of_overflow

_BUILDERS: dict[str, type[Builder]] = {"tosa": Tosa, "stablehlo": StableHlo}
_NONE: Mapping[Tensor, Bounds] = {}


def lacks(op: OpDef, dialect: str) -> str | None:
    if op.schema.family in (NO_BODY, RULES_ALONE):
        return HAS_NO_BODY if op.schema.family == NO_BODY else None
    reason: str | None = getattr(op.module("mlir"), "LACKS", None)
    return reason and reason.replace("{dialect}", _BUILDERS[dialect].NAME)


def reads_data(step: Step) -> list[Tensor]:
    """The values whose elements the step's rules may look at. Most rules read only integers,
    but a subscript may come from floats."""
    if not step.op.body.rules_read_data:
        return []
    if step.op.body.rules_count_floats:
        return list(step.reads())
    nest, operands = step.op.body.nest, step.plan.operands
    names = {name for each in nest.validation for name in arrays_read(each)} if nest else set()
    checked = {operands[name].root for name in names & operands.keys()}
    return [each for each in step.reads() if "float" not in each.dtype or each in checked]


class Module:
    def __init__(
        self,
        program: Graph | Flow,
        dialect: str,
        checked: Mapping[Tensor, Bounds] = _NONE,
        asked: Mapping[Tensor, Bounds] = _NONE,
        integer_io: bool = False,
    ) -> None:
        """The rules keep inputs within `checked`, and the caller must keep them within `asked`."""
        self.asked = asked
        self.program = program
        self.dialect = dialect
        self.builder = builder = _BUILDERS[dialect]()
        self.parameters: dict[Tensor, Value] = {}
        self.values: dict[Tensor, Value] = {}
        self.makers: dict[Tensor, Step] = {}
        self.watched: list[tuple[Tensor, Value, int | None]] = []
        self.notes: list[str] = []
        # Steps that integer ops may make needless, by their results, each with its position.
        self.deferred: dict[Tensor, tuple[int, Step]] = {}
        self._turns = itertools.count()
        self.integers: IntegerLowering | None = None
        self.integer_io, self.has_levels, self.grids = integer_io, False, {}
        if isinstance(builder, Tosa) and isinstance(program, Graph):
            self.integers = IntegerLowering(builder, program, self._value_of)
            self.grids = input_grids(program) if integer_io else {}
        for tensor in program.inputs:
            if self.integers and tensor in self.grids:
                pair = self.integers.parameter(tensor, self.grids[tensor])
                self.parameters[tensor], self.values[tensor] = pair
                continue
            shape, dtype = held_as(tensor)
            parameter = builder.add(
                Made.INPUT, builder.stored_shape(shape), dtype, name=tensor.name or "arg"
            )
            parameter.bounds = min(
                filter(None, (checked.get(tensor), asked.get(tensor))), key=_span, default=None
            )
            # A model's int64 inputs are ids and masks, so it can ask its caller for narrower ones.
            if program.constants and dtype == "int64" and not parameter.bounds:
                parameter.bounds = dtypes.integer_range(builder.stored_dtype(dtype))
            self.parameters[tensor] = parameter
            self.values[tensor] = (
                builder.reshape(parameter, shape) if tensor.numel else zeros(builder, tensor)
            )
        self.add_constants(program.constants)

    def add_constants(self, constants: Mapping[Tensor, Array]) -> None:
        for tensor, array in constants.items():
            if tensor not in self.values:
                self.values[tensor] = self._constant(tensor, array)

    def _constant(self, tensor: Tensor, array: Array) -> Value:
        if tensor.numel == 0:
            return zeros(self.builder, tensor)
        if tensor.dtype in dtypes.COMPLEX:
            array = np.stack([array.real, array.imag], axis=-1)
        return self.builder.known(array, held_as(tensor)[0], tensor.name)

    def lower(self, step: Step, checked_at: int | None) -> None:
        builder = self.builder
        builder.step = step
        if reason := lacks(step.op, self.dialect):
            _refuse(step, reason)
        if checked_at is not None:
            for tensor in reads_data(step):
                if tensor in self.makers or tensor in self.deferred:
                    self.watched.append((tensor, self._value_of(tensor), checked_at))
        if not builder.HAS_EMPTY_TENSORS:
            for tensor in step.reads():
                if tensor.numel == 0 and tensor in self.makers:
                    what = f"{tensor.name or 'an operand'} of {step.op.schema.short_name}"
                    self.notes.append(f"Left out, as it is empty: {what}, {tensor}.")
        levels = self.integers.follow(step) if self.integers else None
        if levels is None:
            for tensor in step.reads():
                self._value_of(tensor)
            self._emit(step, clamps_indices=checked_at is not None)
        elif levels:
            self.has_levels = True
            self._store(step, levels)
        else:
            self.deferred |= dict.fromkeys(step.plan.outputs, (next(self._turns), step))

    def _value_of(self, tensor: Tensor) -> Value:
        """Lowers first, in order, the deferred steps that it depends on."""
        wanted, steps, current = [tensor], [], self.builder.step
        while wanted:
            if entry := self.deferred.get(wanted.pop()):
                steps.append(entry)
                wanted += entry[1].reads()
                for made in entry[1].plan.outputs:
                    del self.deferred[made]
        for _, step in sorted(steps, key=lambda entry: entry[0]):
            self.builder.step = step
            self._emit(step, clamps_indices=False)
        self.builder.step = current
        return self.values[tensor]

    def _emit(self, step: Step, clamps_indices: bool) -> None:
        builder, plan = self.builder, step.plan
        views = Views(builder, self.values)
        if plan.operands or plan.copies:
            step.op.module("mlir").lower(StepLowering(builder, plan, views, clamps_indices))
        written = views.finish()
        for tensor in plan.outputs:
            if tensor not in written:
                written[tensor] = zeros(builder, tensor)
        self._store(step, written)

    def _store(self, step: Step, written: dict[Tensor, Value]) -> None:
        for tensor, value in written.items():
            self.values[tensor], self.makers[tensor] = value, step
            printing.suggest_name(value, tensor.name)

    def unbounded_inputs(self) -> set[Tensor] | None:
        """Those from which come integers too wide for the dialect. None if no integer is."""
        given = (*self.program.outputs, *self.program.written_inputs())
        results = [*map(self._value_of, given), *(value for _, value, _ in self.watched)]
        sources = sources_of_overflow(self.builder.values, results)
        if sources is None:
            return None
        return {tensor for tensor, value in self.parameters.items() if value in sources}

    def finish(self, weights_apart: bool) -> Lowered:
        builder = self.builder
        results = self._results()
        live = printing.needed(builder.values, [value for _, value in results])
        for value in live:
            # An input or a constant is blamed on the step that uses it.
            if value.made not in (Made.INPUT, Made.CONSTANT):
                for part in (*value.operands, value):
                    if part is value or part.made in (Made.INPUT, Made.CONSTANT):
                        self.require(builder.obstacle(part), value.step)
        for port, value in results:
            maker = self.makers.get(port.tensor)
            self.require(builder.obstacle(value), maker)
            if port.checked_by is None:
                self.require(builder.result_obstacle(value), maker)
        parameters = self._parameters(set(live))
        known = [value for value in live if value.known is not None]
        large = (value for value in known if value.known.size > MOST_LISTED)
        weights = [value for value in large if weights_apart and not value.stays_inline]
        if weights:
            self.notes.append(f"The last {len(weights)} parameters are the model's weights.")
        declared = [*(value for _, value in parameters), *weights]
        text = printing.module_text(
            builder,
            [f"{self.program.name}, lowered to {builder.TITLE} by opforge.", *self.notes],
            declared,
            live,
            [value for _, value in results],
        )
        names = printing.parameter_names(declared)[len(parameters) :]
        stored = (converted(value.known, builder.stored_dtype(value.dtype)) for value in weights)
        return Lowered(
            self.dialect,
            text,
            tuple(port for port, _ in parameters),
            tuple(port for port, _ in results),
            sum(value.work or value.numel for value in live),
            tuple(value.known for value in known),
            dict(zip(names, stored, strict=True)),
            self.integers.slack if self.integers else {},
            self.has_levels,
            _in_float(live),
        )

    def require(self, obstacle: str | None, step: Step | None) -> None:
        if obstacle and step:
            _refuse(step, obstacle)
        if obstacle:
            raise Unsupported(f"{self.program.name}: {obstacle}")

    def _results(self) -> list[tuple[Port, Value]]:
        builder, outputs = self.builder, self.program.outputs
        results: list[tuple[Port, Value]] = []
        wanted = [(t, self._result(t), None) for t in (*outputs, *self.program.written_inputs())]
        for i, (tensor, value, checked_by) in enumerate([*wanted, *self.watched]):
            builder.step = self.makers.get(tensor)
            if checked_by is not None:
                label = f"{tensor.name or 'a value'} for the rules of step {checked_by + 1}"
            elif i >= len(outputs):
                label = f"the new value of {tensor.name}"
            else:
                label = f"output {i}" + f" ({tensor.name})" * bool(tensor.name)
            if tensor.numel == 0 and not builder.HAS_EMPTY_TENSORS:
                self.notes.append(f"Left out of the results, as it is empty: {label}, {tensor}.")
                continue
            if i >= len(outputs):
                self.notes.append(f"Result {len(results)} is {label}.")
            value = builder.reshape(builder.as_result(value), builder.stored_shape(value.shape))
            printing.suggest_name(value, tensor.name or "out")
            results.append((self._port(tensor, value, label, checked_by), value))
        return results

    def _result(self, tensor: Tensor) -> Value:
        if self.integer_io and self.integers and (found := self.integers.levels_of(tensor)):
            self.grids[tensor] = found[1]
            return found[0]
        return self._value_of(tensor)

    def _parameters(self, live: set[Value]) -> list[tuple[Port, Value]]:
        builder, parameters = self.builder, []
        for tensor, value in self.parameters.items():
            label = f"input {tensor.name}"
            if tensor.numel == 0 and not builder.HAS_EMPTY_TENSORS:
                self.notes.append(f"Left out of the parameters, as it is empty: {label}, {tensor}.")
            elif value not in live and (builder.obstacle(value) or builder.result_obstacle(value)):
                self.notes.append(
                    f"Left out of the parameters, as it is unused: {label}, {tensor}."
                )
            else:
                port = replace(self._port(tensor, value, label), bounds=self.asked.get(tensor))
                if port.bounds and port.bounds != dtypes.integer_range(port.dtype):
                    self.notes.append("Must be from {} to {}: {}.".format(*port.bounds, label))
                parameters.append((port, value))
        return parameters

    def _port(
        self, tensor: Tensor, value: Value, label: str, checked_by: int | None = None
    ) -> Port:
        port = Port(tensor, value.shape, self.builder.stored_dtype(value.dtype), checked_by)
        if (grid := self.grids.get(tensor)) and port.dtype == "int8":
            port = replace(port, grid=(grid.scale, grid.zero))
            self.notes.append(f"Carried as levels, with {grid}: {label}, {tensor}.")
        elif (list(port.shape), port.dtype) != (tensor.shape, tensor.dtype):
            self.notes.append(f"Carried as {self.builder.type_of(value)}: {label}, {tensor}.")
        return port


def _span(bounds: Bounds) -> int:
    return bounds[1] - bounds[0]


def _in_float(values: list[Value]) -> tuple[Step, ...]:
    ops = (value for value in values if value.made is Made.OP)
    floats = (v for v in ops if any(each.dtype in dtypes.FLOATS for each in (v, *v.operands)))
    return tuple({id(value.step): value.step for value in floats if value.step}.values())


def _refuse(step: Step, reason: str) -> NoReturn:
    with step.blamed():
        raise Unsupported(f"{step.op.schema.short_name}: {reason}")
