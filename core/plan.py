"""What a call makes, and what each family's kernel needs of its operands. Those checks fail only
when an op's own rules miss something. templates/c/runtime/rules_tensors.c is their twin."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import dtypes
from .dtypes import is_float
from .refusals import Refusal, checked, refusal
from .schema import MAX_TENSORS
from .tensor import Tensor
from .views import require_broadcast, require_permutation, require_shape

MAX_WINDOW_AXES = 3
_FAR = 2**61  # kernels may add a few starts and steps with no overflow


def require_gather(source: Tensor, dim: int, index: Tensor, target: Tensor) -> None:
    if target.numel == 0:
        return
    require_broadcast("the index", index, target.shape)
    lead = target.rank - source.rank
    fitting = lead >= 0 and 0 <= dim < source.rank and not is_float(index.dtype)
    if not fitting or any(
        d != dim and n < target.shape[lead + d] for d, n in enumerate(source.shape)
    ):
        raise refusal("cannot gather %t along dim %i of %t by %t", target, dim, source, index)


# How a scatter's update meets what is there. Its operand `combine` is a position in this.
COMBINES = ("set", "add", "mul", "max", "min")


def require_scatter(source: Tensor, dim: int, index: Tensor, target: Tensor) -> None:
    require_broadcast("the source", source, index.shape)
    fitting = index.rank == target.rank and 0 <= dim < target.rank
    if not (fitting and index.dtype in ("int32", "int64")) or (
        index.numel and any(d != dim and n > target.shape[d] for d, n in enumerate(index.shape))
    ):
        raise refusal("cannot scatter along dim %i of %t by %t", dim, target, index)


def reduced_count(tensor: Tensor, over: list[int]) -> int:
    return math.prod(n for d, n in enumerate(tensor.shape) if d in over)


def require_row_result(result: Tensor, tensor: Tensor, over: list[int]) -> None:
    rows = math.prod(n for d, n in enumerate(tensor.shape) if d not in over)
    if result.numel != rows or not result.is_row_major:
        raise refusal("reducing %t over %l does not give %t", tensor, over, result)


@dataclass(frozen=True)
class Window:
    """The taps of one output position along one axis: `start + k * step` for k below `count`."""

    start: int
    count: int
    step: int
    divisor: float
    weights: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Rewrite:
    """A fold that applies: a call to make instead or, with no op, the tensor to use."""

    line: int  # of the fold, counted from its entry's first
    op: str | None
    arguments: dict[str, Any]


# The arguments of the call that made a tensor, if that was a call to the named op.
MadeBy = Callable[[Tensor, str], dict[str, Any] | None]


@dataclass
class Plan:
    """What a call makes, and what its family's kernel is given."""

    has_data: bool = True  # when false, the rules that read tensor data are left out
    left_out_rules: bool = False
    checks_subscripts: bool = True  # of a loop nest; false for a kernel that will do so itself
    outputs: list[Tensor] = field(default_factory=list)
    compute: str | None = None  # the dtype that arithmetic is done in
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # source, target
    operands: dict[str, Any] = field(default_factory=dict)
    # The arguments that their types changed: dims counted from 0, and lists at their full length.
    normalised: dict[str, Any] = field(default_factory=dict)
    # Calls add_window and add_weight. That takes time, so it waits until a backend asks.
    list_windows: Callable[[], None] | None = None
    steps: Any = None  # of a composed op: its `Steps`
    _windows: list[list[Window]] = field(default_factory=list)

    def note(self, name: str, value: object) -> None:
        self.normalised[name] = value

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {k: v if v is None else self.normalised.get(k, v) for k, v in arguments.items()}

    def new(self, shape: list[int], dtype: str, dim_order: list[int]) -> Tensor:
        if len(self.outputs) == MAX_TENSORS:
            raise Refusal(f"there would be more than {MAX_TENSORS} results (a limit)")
        require_shape(shape, dtypes.ITEM_SIZE[dtype])
        if dim_order:
            require_permutation(dim_order, len(shape))
        self.outputs.append(Tensor.dense(shape, dtype, dim_order))
        return self.outputs[-1]

    def compute_in(self, dtype: str, needs_float: bool) -> None:
        dtype = dtypes.compute_dtype(dtype)
        self.compute = "float64" if needs_float and not is_float(dtype) else dtype

    def plan_copy(self, source: Tensor, target: Tensor) -> None:
        if target.numel:
            require_broadcast("the source", source, target.shape)
            self.copies.append((source, target))

    def require_product(self, result: Tensor, a: Tensor, b: Tensor) -> None:
        fitting = (
            a.rank in (2, 3)
            and b.shape[:-1] == [*a.shape[:-2], a.shape[-1]]
            and result.shape == [*a.shape[:-1], b.shape[-1]]
        )
        if not fitting or not result.is_row_major or self.compute == "bool":
            raise refusal("cannot multiply %t by %t into %t", a, b, result)

    def plan_windows(self, source: Tensor, target: Tensor, axes: int) -> None:
        lead = source.rank - axes
        fitting = 1 <= axes <= MAX_WINDOW_AXES and lead >= 0 and target.rank == source.rank
        if not fitting or (source.dtype, source.shape[:lead]) != (
            target.dtype,
            target.shape[:lead],
        ):
            raise refusal("windows over %i dims of %t do not give %t", axes, source, target)
        self._windows = [[] for _ in range(axes)]

    def plan_weights(self, windows: int, count: int) -> None:
        checked(windows * max(count, 0) * 8)

    def add_window(self, axis: int, start: int, count: int, step: int, divisor: float) -> None:
        if count < 0 or step < 1 or not -_FAR < start < _FAR or step >= _FAR:
            raise refusal("a window cannot have %i taps from %i on, %i apart", count, start, step)
        self._windows[axis].append(Window(start, count, step, divisor))

    def add_weight(self, axis: int, weight: float) -> None:
        self._windows[axis][-1].weights.append(weight)

    def windows(self) -> list[list[Window]]:
        """For each axis, the window of each output position. There are none if it is empty."""
        if self.list_windows:
            self._windows = [[] for _ in self._windows]
            self.list_windows()
            self.list_windows = None
        return self._windows


class Replan(Plan):
    """Hands out an earlier plan's results, which later steps know by identity."""

    def __init__(self, earlier: Sequence[Tensor | None]) -> None:
        super().__init__(has_data=False)
        self._earlier = iter(earlier)

    def new(self, shape: list[int], dtype: str, dim_order: list[int]) -> Tensor:
        made, earlier = super().new(shape, dtype, dim_order), next(self._earlier, None)
        if earlier and (str(earlier), earlier.strides) == (str(made), made.strides):
            self.outputs[-1] = earlier
        return self.outputs[-1]
