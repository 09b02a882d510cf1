"""Prints launches as the list of steps that templates/export/model/replay.h describes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from opforge.core import dtypes
from opforge.core.layout import Buffer, Layout
from opforge.core.schedule import Attention, Call
from opforge.core.schema import Kind
from opforge.core.sizes import is_symbolic
from opforge.generator.rules.printing import c_number, c_string
from opforge.runner.backends.cpu.launches import Launch
from opforge.runner.backends.cpu.workspace import usual_strides

from ..c.literals import argument
from .dims import Domain, in_c
from .flattening import Jump
from .interface import Port
from .kernels import Kernels
from .memory import Memory
from .plans import Plan, label_of, may_refuse, written_by
from .targets import Symbol
from .weights import Weights

_WIDTH = 90
_MOST_IN_32_BITS = 2**31 - 2**24  # the lowest words stand for sizes
_ROWS_KERNEL = "(const of_stream *streams, int64_t rows, int64_t count, const void *uniforms)"
_STEP_BYTES, _VALUE_BYTES, _TENSOR_BYTES = 32, 32, 304  # with pointers of 64 bits


class Step(NamedTuple):
    label: str
    text: str


class StepList(NamedTuple):
    first: int
    end: int  # the steps that undo others come after it
    sizes: dict[str, int]  # C expressions of the dims, and their places
    domain: Domain


class Table:
    def __init__(
        self, kernels: Kernels, weights: Weights, memory: Memory, ports: Sequence[Port]
    ) -> None:
        self._kernels, self._weights, self._memory, self._ports = kernels, weights, memory, ports
        self.steps: list[Step] = []
        self.lists: list[StepList] = []  # one for each plan
        self.constants: dict[str, int] = {}  # initializers of of_value, and their places
        self.formulas: dict[str, str] = {}  # initializers of of_formula, by the symbol
        self.declarations: dict[str, None] = {}
        self.headers: dict[str, None] = {}
        self.dtypes: set[str] = set()
        self.most = Counter(arguments=1, tensors=1, numbers=1)  # that one step has
        self.is_random = False
        self._words = self._largest = 0
        self._counts: Counter[str] = Counter()

    @property
    def size_count(self) -> int:
        return max(len(each.sizes) for each in self.lists)

    @property
    def word_bits(self) -> int:
        largest = max(self._largest, self._memory.size, self._weights.size)  # for the state
        return 32 if largest <= _MOST_IN_32_BITS else 64

    @property
    def argument_bytes(self) -> int:
        """That `of_replay` has on its stack."""
        most = self.most
        return (
            _VALUE_BYTES * most["arguments"] + _TENSOR_BYTES * most["tensors"] + 8 * most["numbers"]
        )

    @property
    def size(self) -> int:
        """In bytes."""
        tensors = sum(text.count("(const of_tensor)") for text in self.constants)
        others = _VALUE_BYTES * len(self.constants) + _TENSOR_BYTES * tensors
        return self._words * self.word_bits // 8 + _STEP_BYTES * len(self.steps) + others

    def add(self, plan: Plan) -> None:
        flat = plan.flat
        given = [*flat.inputs[: len(self._ports) - len(flat.outputs)]]
        given += (layout.buffer for layout in flat.outputs)
        self._bases = {x: port.base for x, port in zip(given, self._ports, strict=True)}
        self._plan, start = plan, len(self.steps)
        self.lists.append(StepList(start, start + flat.end, {}, plan.domain))
        undoing = {node: start + flat.end + n for n, node in enumerate(flat.undoing)}
        for step, scratch in zip(plan.steps, self._memory.scratch[plan], strict=True):
            label = label_of(step)
            if isinstance(step, Jump):
                place = self._place(step.unless) if step.unless else ()
                text = self._macro("JUMP_UNLESS" if place else "JUMP", *place, start + step.target)
            else:
                text = self._launch(step, label, [undoing.get(step.node, 0), *scratch])
                made = (_form(layout) for _, layout in written_by(step))
                label = " -> ".join(filter(None, [label, ", ".join(made)]))
            self.steps.append(Step(label, text))

    def _launch(self, launch: Launch, label: str, first_words: list[int]) -> str:
        node, self._counts = launch.node, Counter(arguments=len(launch.arguments))
        seed = -1
        if isinstance(node, Call) and node.steps[0].is_random:
            self.is_random = True
            seed = [param.is_seed for param in node.steps[0].op.schema.params].index(True)
        words = [
            self._macro("SEED", self._constant(kind, value))
            if position == seed
            else self._argument(kind, value, launch)
            for position, (kind, value) in enumerate(launch.arguments)
        ]
        words += [self._list("RESULTS", launch.results)] if launch.results else []
        self.most |= self._counts
        # An op's own kernel sees for itself that it has its scratch.
        plan = self._function(launch.plan, launch) if not isinstance(node, Call) else "NULL"
        name = f"NAME({c_string(label)})" if may_refuse(launch) else "NULL"
        first = ", ".join(
            [self._function(launch.run, launch), plan, name, *map(self._word, first_words)]
        )
        return f"STEP({first},\n{_wrapped(words or ['NONE'])})"

    def _function(self, symbol: int | None, launch: Launch) -> str:
        if not isinstance(symbol, Symbol):
            return "NULL"
        name = self._kernels.name_of(symbol, launch.node.title)
        if name != symbol.name:
            self.declarations[f"of_status {name}(const of_value *args, of_call *call)"] = None
        return name

    def _formula(self, symbol: Symbol, launch: Launch) -> str:
        name = self._kernels.name_of(symbol, launch.node.title)
        if isinstance(launch.node, Attention):
            self.headers[self._kernels.header("attention_formula.h")] = None
            self.declarations[f"extern const attention_formula {name}"] = None
            self.formulas[name] = f"{{.object = &{name}}}"
        else:
            self.headers["runtime/map.h"] = None
            self.declarations[f"void {name}{_ROWS_KERNEL}"] = None
            self.formulas[name] = f"{{(void (*)(void)){name}}}"
        return self._macro("FORMULA", name)

    def _argument(self, kind: Kind, value: Any, launch: Launch) -> str:
        if isinstance(value, Symbol):
            return self._formula(value, launch)
        if kind is Kind.TENSOR or value is None:
            return self._tensor(value)
        if kind is Kind.TENSORS:
            return self._list("TENSORS", value)
        if kind is Kind.SCALAR and is_symbolic(value):
            return self._macro("SCALAR", value)
        if kind is Kind.INT and _fits_a_word(value):
            return self._macro("INT", value)
        if kind is Kind.INTS and (is_symbolic(*value) or all(map(_fits_a_word, value))):
            self._counts["numbers"] += len(value)
            return self._macro("INTS", len(value), *value)
        return self._macro("VALUE", self._constant(kind, value))

    def _list(self, macro: str, tensors: Sequence[Any]) -> str:
        self._counts["tensors"] += sum(not isinstance(each, Layout) for each in tensors)
        return self._macro(macro, len(tensors), *map(self._tensor, tensors))

    def _tensor(self, value: Layout | float | None) -> str:
        if value is None:
            self._words += 1
            return "NONE"
        if is_symbolic(value):
            self._counts.update(tensors=1, numbers=1)
            return self._macro("NUMBER", cast(int, value))
        if not isinstance(value, Layout):
            return self._macro("VALUE", self._constant(Kind.TENSOR, value))
        self._counts["tensors"] += 1
        self.dtypes.add(value.dtype)
        sizes = len(value.shape), *value.shape, *usual_strides(value)
        return self._macro("TENSOR", *self._place(value), value.dtype.upper(), *sizes)

    def _place(self, layout: Layout) -> tuple[str, int]:
        buffer: Buffer = self._plan.flat.home(layout.buffer)
        offset = layout.offset * dtypes.ITEM_SIZE[layout.dtype]
        if buffer.constant is not None:
            return "WEIGHTS", self._weights.add(buffer.constant) + offset
        if buffer in self._bases:
            return self._bases[buffer], offset
        if buffer in self._memory.offsets:
            return "ARENA", self._memory.offsets[buffer] + offset
        # It has no elements, or it is a result that is not wanted.
        return "NOWHERE" if self._plan.most(layout.numel) else "ARENA", 0

    def _constant(self, kind: Kind, value: Any) -> str:
        place = self.constants.setdefault(argument(kind, value), len(self.constants))
        is_number = isinstance(value, int | float)
        return f"{place} /* {c_number(value)} */" if is_number else str(place)

    def _macro(self, name: str, *parts: str | int) -> str:
        words = (part if isinstance(part, str) else self._word(part) for part in parts)
        self._words += 1 + sum(isinstance(x, str) and "(" not in x and x != "NONE" for x in parts)
        return f"{name}({', '.join(words)})"

    def _word(self, number: int) -> str:
        self._words += 1
        if is_symbolic(number):
            sizes = self.lists[-1].sizes
            return f"SIZE({sizes.setdefault(in_c(number), len(sizes))})"
        self._largest = max(self._largest, abs(number))
        return c_number(int(number))


def _fits_a_word(number: int) -> bool:
    return is_symbolic(number) or abs(number) <= _MOST_IN_32_BITS


def _form(layout: Layout) -> str:
    return f"{layout.dtype}[{','.join(map(str, layout.shape))}]"


def _wrapped(arguments: Iterable[str]) -> str:
    """A list of tensors may take several lines, and any other argument only one."""
    lines = [""]
    for part in (part for each in arguments for part in re.split(r"(?<=\)), (?=TENSOR)", each)):
        if lines[-1] and len(lines[-1]) + len(part) > _WIDTH:
            lines.append("")
        lines[-1] += f"{part}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",")
