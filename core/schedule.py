"""A graph as kernel launches on buffers, in plain data. A view has no launch of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .arrays import Array
from .expr import Formula
from .graph import Step
from .layout import Box, Buffer, Layout, followed
from .tensor import Tensor

Routine = Literal["product", "depthwise", "maximum", "winograd"]


@dataclass(eq=False)
class Node:
    steps: list[Step]  # that it does the work of

    def reads(self) -> list[Layout]:
        raise NotImplementedError

    def writes(self) -> list[Layout]:
        raise NotImplementedError

    @property
    def title(self) -> str:
        names = (step.op.schema.short_name.partition(".")[0] for step in self.steps)
        return "+".join(dict.fromkeys(names))


@dataclass(eq=False)
class Call(Node):
    """A step, by its op's own kernel."""

    arguments: Mapping[Tensor, Layout]
    results: list[Layout]
    # In place of `arguments`, for parameters that only read a value which the step also writes.
    snapshots: Mapping[Tensor, Layout] = field(default_factory=dict)
    only_checks: bool = False  # its rules on data; another node makes the results

    def reads(self) -> list[Layout]:
        return [*self.arguments.values(), *self.snapshots.values()]

    def writes(self) -> list[Layout]:
        return [] if self.only_checks else self.results


@dataclass(eq=False)
class Copy(Node):
    source: Layout
    target: Layout

    @staticmethod
    def planned_by(step: Step, layouts: Mapping[Tensor, Layout]) -> list[Copy]:
        """From the layouts of its arguments and its results. Empty unless strides describe all."""
        copies = []
        for source, target in step.plan.copies:
            read, written = followed(source, layouts), followed(target, layouts)
            if read is None or written is None:
                return []
            copies.append(Copy([step], read, written))
        return copies

    def reads(self) -> list[Layout]:
        return [self.source]

    def writes(self) -> list[Layout]:
        return [self.target]

    @property
    def title(self) -> str:
        return f"copy for {super().title}" if self.steps else "copy of a result"


@dataclass(eq=False)
class Fused(Node):
    """A map or, with `over`, a reduction. Its formula is bound to layouts and numbers, and every
    layout has `shape`, so a result with one value for each row is broadcast along `over`."""

    shape: tuple[int, ...]
    over: tuple[int, ...]
    compute: str | None  # None for logic on bools, which gives the same in any dtype
    formula: Formula
    plain: Call | Copy | None = None  # does the same with a kernel that other programs share

    def reads(self) -> list[Layout]:
        return [operand.tensor for operand in self.formula.operands]

    def writes(self) -> list[Layout]:
        return [output.tensor for output in self.formula.outputs]


@dataclass(frozen=True, eq=False)
class Scaling:
    """What quantized weights stand for: `(level - zero) * scale`. Both are [groups, columns], where
    the groups cut the depth evenly."""

    zeros: Array
    scales: Array | None  # None where the sums are to stay int32
    rounded_to: str = "float32"  # each product. Only a float input can meet 16-bit ones.


@dataclass(frozen=True, eq=False)
class Affine:
    """An epilogue that needs no kernel of its own; see templates/c/host/engine/affine.h."""

    table: Array
    residual: Layout | None


@dataclass(eq=False)
class Product(Node):
    """Rows of an input times constant weights; see templates/c/host/engine/rows.h."""

    routine: Routine
    out: Layout  # [rows, columns]. With an epilogue, the rows may have the dims of `starts`.
    starts: Layout
    runs: list[int]
    run_length: int
    weights: Array  # its last dim is the columns, and the others are the depth
    epilogue: Formula | None = None  # its first operand is the sums, which are never stored whole
    bias: Layout | None = None  # a convolution's, which the epilogue or a later node adds
    scaling: Scaling | None = None
    zeros: Layout | None = None  # each row's zero point, in a product of levels
    affine: Affine | None = None  # in place of `epilogue`

    def operands(self) -> list[Layout]:
        """The epilogue's, apart from the sum."""
        if self.affine and self.affine.residual:
            return [self.affine.residual]
        return [operand.tensor for operand in self.epilogue.operands[1:]] if self.epilogue else []

    def reads(self) -> list[Layout]:
        return [self.starts, *self.operands(), *([self.zeros] if self.zeros else [])]

    def writes(self) -> list[Layout]:
        return [self.out]


@dataclass(eq=False)
class Attention(Node):
    """`softmax(scores(queries @ keys.T)) @ values`. Every layout is [*heads, rows, columns]."""

    out: Layout
    queries: Layout
    keys: Layout
    values: Layout
    factors: tuple[float, float]  # on the queries and the keys
    scores: Formula  # its first operand is the dot products, which are never stored whole
    rounded_to: str  # the dtype that the softmax passes through
    is_guarded: bool  # a row of -inf gets weights of 0, not NaN
    reads_cache: bool = False  # then hidden keys and values are not read, even to find a NaN

    def operands(self) -> list[Layout]:
        """The formula's, apart from the dot products."""
        return [operand.tensor for operand in self.scores.operands[1:]]

    def reads(self) -> list[Layout]:
        return [self.queries, self.keys, self.values, *self.operands()]

    def writes(self) -> list[Layout]:
        return [self.out]


@dataclass
class Schedule:
    inputs: list[Buffer]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Layout] = field(default_factory=list)  # each is a buffer of its own, whole
    views: list[Step] = field(default_factory=list)
    layouts: dict[Tensor, Layout] = field(default_factory=dict)  # of the graph's values
    # For a node that changes an input early, the one that takes that back if a later one refuses.
    undoing: dict[Node, Node] = field(default_factory=dict)

    def explanation(self) -> list[str]:
        lines = [f"{step} is a view, and moves nothing" for step in self.views]
        for node in self.nodes:
            if len(steps := {id(step): str(step) for step in node.steps}) > 1:
                lines.append(f"one kernel does {'; '.join(steps.values())}")
        return lines

    def copied(self, layout: Layout, step: Step) -> Layout:
        target = Layout.new(layout.shape, layout.dtype)
        self.nodes.append(Copy([step], layout, target))
        return target

    def fill_around(self, step: Step, value: Layout, whole: Layout, box: Box) -> None:
        for dim, part in sorted(box.items()):
            for side in (slice(0, part.start), slice(part.stop, whole.shape[dim])):
                if side.start < side.stop:
                    self.nodes.append(Copy([step], value, whole.boxed({dim: side})))
            whole = whole.boxed({dim: part})
