"""What an op's generated lowering is given."""

from __future__ import annotations

from typing import Any

from opforge.core.checks import ABSENT, Plan
from opforge.core.plan import COMBINES
from opforge.core.tensor import Tensor

from ..advanced_indexing import LONG_SUM
from .ir.builder import Builder, aligned
from .ir.value import Value as Value
from .ops import sums
from .ops.extremes import position_of
from .ops.gather import gather
from .ops.pooling import Pooling
from .ops.scatter import scatter
from .ops.views import Views


class StepLowering:
    def __init__(self, builder: Builder, plan: Plan, views: Views, clamps_indices: bool) -> None:
        self.builder = builder
        self.plan = plan
        self.read = views.read
        self.read_compact = views.read_compact
        self.write = views.write
        self._clamps_indices = clamps_indices

    def __getitem__(self, name: str) -> Any:
        """What the rules computed under that name."""
        return self.plan.operands[name]

    def read_as(self, tensor: Tensor, dtype: str) -> Value:
        return self.builder.convert(self.read(tensor), dtype)

    def computable(self, tensor: Tensor) -> Value:
        """In the dtype that arithmetic is done in."""
        assert self.plan.compute is not None
        return self.read_as(tensor, self.plan.compute)

    def _index(self, index: Tensor, size: int) -> Value:
        """Harmless even where its range is checked only after the run."""
        picks = self.read_compact(index)
        if self._clamps_indices and index.numel:
            picks = self.builder.clamp_index(picks, 0, size - 1)
        return picks

    def gather(self, source: Tensor, dim: int, index: Tensor, shape: list[int]) -> Value:
        picks = self.read(index) if 0 in shape else self._index(index, source.shape[dim])
        return gather(self.read(source), dim, picks, tuple(shape))

    def scatter(self) -> None:
        builder, target, index, dim = self.builder, self["to"], self["index"], self["dim"]
        onto, updates = (
            builder.broadcast(builder.convert(self.read_compact(self[name]), target.dtype), shape)
            for name, shape in (("onto", target.shape), ("from", index.shape))
        )
        if index.numel:
            picks, may_drift = self._index(index, target.shape[dim]), index.shape[dim] > LONG_SUM
            combine = COMBINES[self["combine"]]
            onto = scatter(onto, dim, picks, updates, combine=combine, may_drift=may_drift)
        self.write(target, onto)

    def pool(self, reducer: str, *, is_weighted: bool = False) -> None:
        source, target = self["from"], self["to"]
        if target.numel == 0:
            return
        value = self.computable(source) if reducer == "sum" else self.read(source)
        pooling = Pooling(value, self.plan.windows(), is_weighted)
        if reducer == "pick":
            self.write(target, pooling.picked())
        elif reducer == "sum":
            self.write(target, pooling.summed())
        else:
            values, positions = pooling.extreme(reducer)
            self.write(target, values)
            if self["positions"] is not ABSENT:
                self.write(self["positions"], positions)

    def elementwise(self, *, rounds_numbers: bool = False) -> Formula:
        return Formula(self, rounds_numbers)

    def reduction(self, domain: str, *, rounds_numbers: bool = False) -> Reduction:
        return Reduction(self, self[domain], rounds_numbers)


class Formula:
    """Operands enter and results leave with the roundings of the C kernels."""

    def __init__(self, step: StepLowering, rounds_numbers: bool) -> None:
        assert step.plan.compute is not None
        self._step = step
        self._builder = step.builder
        self._compute = step.plan.compute
        self._promoted: str = step[":dtype"]
        self._rounds_numbers = rounds_numbers
        self.apply = step.builder.apply
        self._integers = "int64"

    def keep_integers(self, dtype: str) -> None:
        self._integers = dtype

    def integer(self, number: int) -> Value:
        return self._builder.constant(number, self._integers)

    def integer_uniform(self, name: str) -> Value:
        return self.integer(self._step[name])

    def load_integer(self, name: str) -> Value:
        return self._builder.convert(self._step.read_compact(self._step[name]), self._integers)

    def load(self, name: str, *, spared: bool = False) -> Value:
        """What is `spared` never passes through a 16-bit float."""
        tensor = self._step[name]
        root = tensor.root
        if root.number == 0 and not root.name:  # stands for an absent tensor
            return self.number(0)
        is_rounded = self._is_rounded(tensor) and not spared
        return self._entered(self._step.read_compact(tensor), is_rounded)

    def _is_rounded(self, tensor: Tensor) -> bool:
        # As in PyTorch, arithmetic does not round a 0-d operand to a 16-bit float.
        return self._rounds_numbers or tensor.rank > 0

    def _entered(self, value: Value, is_rounded: bool) -> Value:
        if is_rounded:
            value = self._builder.convert(value, self._promoted)
        return self._builder.convert(value, self._compute)

    def load_truth(self, name: str) -> Value:
        return self._builder.convert(self._step.read_compact(self._step[name]), "bool")

    def uniform(self, name: str, *, spared: bool = False) -> Value:
        dtype = self._promoted if self._rounds_numbers and not spared else self._compute
        return self._entered(self._builder.constant(self._step[name], dtype), is_rounded=False)

    def flag(self, name: str) -> bool:
        return bool(self._step[name])

    def number(self, number: float) -> Value:
        if number == 0 and not str(number).startswith("-"):
            return self._builder.either_zero(self._compute)
        return self._builder.constant(number, self._compute)

    def as_number(self, truth_or_integer: Value) -> Value:
        return self._builder.convert(truth_or_integer, self._compute)

    def round_to(self, dtype: str, number: Value) -> Value:
        return self._builder.convert(self._builder.convert(number, dtype), self._compute)

    def product(self) -> Value:
        step = self._step
        return sums.matmul(step.computable(step[":left"]), step.computable(step[":right"]))

    def product_truth(self) -> Value:
        return self._builder.convert(self.product(), "bool")

    def store(self, name: str, value: Value) -> None:
        self._step.write(self._step[name], value)


class Reduction(Formula):
    """A value for each row has size 1 in the reduced dims, so that it broadcasts along them."""

    def __init__(self, step: StepLowering, domain: Tensor, rounds_numbers: bool) -> None:
        super().__init__(step, rounds_numbers)
        self._domain = domain.shape
        self._over: list[int] = step[":over"]

    def _is_rounded(self, tensor: Tensor) -> bool:
        return True

    def reduce(self, reducer: str, value: Value) -> Value:
        shape = list(aligned(value.shape, len(self._domain)))
        for dim, size in enumerate(self._domain):
            if dim in self._over:
                shape[dim] = size
        value = self._builder.broadcast(value, shape)
        if reducer == "first":
            return sums.first(value, self._over)
        if reducer in ("argmax", "argmin"):
            return position_of(reducer.removeprefix("arg"), value, self._over)
        return sums.reduce(reducer, value, self._over)

    def store_rows(self, name: str, value: Value) -> None:
        builder, tensor = self._builder, self._step[name]
        rows = [1 if dim in self._over else size for dim, size in enumerate(self._domain)]
        value = builder.broadcast(builder.convert(value, tensor.dtype), rows)
        self._step.write(tensor, builder.reshape(value, tensor.shape))
