"""A program. Its values are the `Tensor` objects of the steps' plans, told apart by identity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from .arrays import Array
from .binding import Arguments, Place, plain_default, tensors_of, with_tensors
from .checks import Plan
from .errors import Location, OpError, Unsupported
from .op import OpDef
from .schema import REQUIRED, Param
from .tensor import Tensor

Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class Step:
    op: OpDef
    arguments: Arguments  # a tensor is a value of the program, or a Python number
    # Made without data. Its outputs are the step's new values; the `root` of each of its operands
    # is a value, a number or `positions`.
    plan: Plan
    location: Location | None = None
    module: str = ""  # in a model, the path of the module that made the call
    is_random: bool = False  # its seed changes from call to call; see seeds.py
    assertion: str | None = None  # a model's message, if the step is there only to refuse
    within: str = ""  # the composed ops that it is a step of, as their refusals start: "a: b: "

    @staticmethod
    def of(
        op: OpDef, arguments: Arguments, location: Location | None = None, module: str = ""
    ) -> Step:
        if op.schema.trimmed:
            cause = "its kernel decides a result's length, and a program's shapes are fixed"
            raise Unsupported(f"{op.schema.short_name}: {cause}")
        return Step(op, arguments, op.plan(arguments, has_data=False), location, module)

    def with_arguments(self, arguments: Arguments) -> Step:
        """Its outputs are new values."""
        return replace(self, arguments=arguments, plan=self.op.plan(arguments, has_data=False))

    def reads(self) -> list[Tensor]:
        tensors = tensors_of(self.op.schema, self.arguments)
        return [tensor for _, _, tensor in tensors if isinstance(tensor, Tensor)]

    def writes(self) -> list[Tensor]:
        """The values that it changes in place."""
        tensors = tensors_of(self.op.schema, self.arguments)
        return [tensor for param, _, tensor in tensors if param.mutable]

    def arguments_from(self, replacements: Mapping[Tensor, Any]) -> Arguments:
        def replaced(param: Param, place: Place, value: Any) -> Any:
            return replacements.get(value, value) if isinstance(value, Tensor) else value

        return with_tensors(self.op.schema, self.arguments, replaced)

    def call_text(self) -> str:
        """Roughly as a program spells it, leaving out the defaults."""
        words = []
        for param in self.op.schema.params:
            value = self.arguments[param.name]
            if param.default is REQUIRED and not param.keyword_only:
                words.append(_spelled(value))
            elif _spelled(value) != _spelled(plain_default(param)):
                words.append(f"{param.name}={_spelled(value)}")
        return f"{self.op.schema.short_name}({', '.join(words)})"

    def __str__(self) -> str:
        if self.assertion is not None:
            return f"assert {self.assertion!r}"
        names = [tensor.name or "_" for tensor in self.plan.outputs]
        return (
            f"{', '.join(names)} = {self.call_text()}" if set(names) - {"_"} else self.call_text()
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the step's place in its file or model to a refusal."""
        try:
            yield
        except (OpError, Unsupported) as error:
            place = self.location or self.module
            if self.assertion is not None and isinstance(error, OpError):
                where = f" in {place}" if place else ""
                raise OpError(f"the model's assertion{where} fails: {self.assertion}") from None
            if not (place or self.within):
                raise
            raise type(error)(f"{place}{': ' if place else ''}{self.within}{error}") from None


@dataclass(frozen=True)
class Graph:
    name: str
    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]  # as they are after the last step; may repeat, or be inputs
    # Values known before any step, such as weights. They are read-only, may be strided or
    # memory-mapped, and are not among `inputs`. No step writes one; one may be an output.
    constants: Mapping[Tensor, Array] = field(default_factory=dict)

    def written(self) -> set[Tensor]:
        """The values that some step changes in place."""
        return {tensor for step in self.steps for tensor in step.writes()}

    def readers(self) -> defaultdict[Tensor, list[Step]]:
        """For each value, the steps that take it, in order."""
        found = defaultdict(list)
        for step in self.steps:
            for tensor in step.reads():
                found[tensor].append(step)
        return found

    def written_inputs(self) -> list[Tensor]:
        written = self.written()
        return [tensor for tensor in self.inputs if tensor in written]

    def read_inputs(self) -> list[Tensor]:
        """Those that a step takes, or that are outputs."""
        read = {*self.outputs, *(tensor for step in self.steps for tensor in step.reads())}
        return [tensor for tensor in self.inputs if tensor in read]

    def asserted_inputs(self) -> list[Tensor]:
        """Those that an assertion depends on."""
        asserted: set[Tensor] = set()
        for step in reversed(self.steps):
            changed = [*step.plan.outputs, *step.writes()]
            if step.assertion is not None or not asserted.isdisjoint(changed):
                asserted.update(step.reads())
        return [tensor for tensor in self.inputs if tensor in asserted]

    def last_uses(self) -> list[list[Tensor]]:
        """For each step, the intermediate values that nothing needs after it."""
        uses = [[*step.reads(), *step.plan.outputs] for step in self.steps]
        return last_uses(uses, kept=[*self.inputs, *self.constants, *self.outputs])


def last_uses(uses: Sequence[Sequence[Value]], kept: Iterable[Value] = ()) -> list[list[Value]]:
    """For each turn, the values that it is the last to use, unless they are kept."""
    needed, finished = set(kept), []
    for values in reversed(uses):
        finished.append([value for value in dict.fromkeys(values) if value not in needed])
        needed.update(values)
    return finished[::-1]


def program_of_call(
    op: OpDef, arguments: Arguments, keeps_strides: bool = False
) -> tuple[Graph, list[Array]]:
    """One call as a program, and the arrays that are its inputs. It outputs the new results.
    Its inputs are row-major, unless it `keeps_strides`."""
    inputs: dict[Tensor, Array] = {}

    def as_input(param: Param, place: Place, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        tensor = Tensor.dense(list(value.shape), value.dtype.name)
        if keeps_strides:
            tensor.strides = [step // value.itemsize for step in value.strides]
        tensor.name = param.name if place[1] is None else f"{param.name}_{place[1]}"
        tensor.data = value if op.schema.shapes_read_data else None
        inputs[tensor] = value
        return tensor

    step = Step.of(op, with_tensors(op.schema, arguments, as_input))
    for tensor in inputs:
        tensor.data = None
    program = Graph(op.schema.short_name, tuple(inputs), (step,), tuple(step.plan.outputs))
    return program, list(inputs.values())


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, Tensor):
        return value.name or str(value)
    return value.name if isinstance(value, np.dtype) else repr(value)
