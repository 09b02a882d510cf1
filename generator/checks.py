"""What the generated Python checks call. templates/c/runtime/rules.c does the same, in the same
words, for the generated C; a change here needs its twin there."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from . import dtypes as dtypes
from .dtypes import can_cast as can_cast
from .refusals import ABSENT as ABSENT
from .refusals import OVERFLOW, TOO_MANY_DIMS, NoData
from .refusals import Refusal as Refusal
from .refusals import checked as checked
from .refusals import refusal as refusal
from .schema import MAX_RANK, MAX_TENSORS
from .tensor import Tensor as Tensor
from .views import at_most as at_most
from .views import box as box
from .views import constant as constant
from .views import expand as expand
from .views import flat as flat
from .views import flip as flip
from .views import noise as noise
from .views import parts as parts
from .views import permute as permute
from .views import positions as positions
from .views import require_broadcast as require_broadcast
from .views import require_permutation, require_shape
from .views import reshape as reshape
from .views import slice as slice
from .views import strided as strided

Item = TypeVar("Item")
MAX_WINDOW_AXES = 3
_FAR = 2**61  # kernels may add a few starts and steps with no overflow


# Numbers


def _divisor(value: int) -> int:
    if value == 0:
        raise Refusal("a rule divides by zero")
    return value


def floor_divide(a: int, b: int) -> int:
    return checked(a // _divisor(b))


def modulo(a: int, b: int) -> int:
    return a % _divisor(b)


def divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def truncate(value: float) -> int:
    if not math.isfinite(value):
        raise Refusal(OVERFLOW)
    return checked(int(value))


def ceil(value: float) -> int:
    return truncate(value) + (truncate(value) < value)


def floor(value: float) -> int:
    return truncate(value) - (truncate(value) > value)


def single(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def scalar(value: float) -> float:
    return value


def negate_scalar(value: float) -> float:
    """The lowest int64 is its own negative, as in PyTorch."""
    return -value if isinstance(value, float) or value != -(2**63) else value


# dtypes


def is_float(dtype: str) -> bool:
    return dtype in dtypes.FLOATS


def fits(value: float, dtype: str) -> bool:
    if dtype == "bool":
        return True
    if is_float(dtype):
        return not math.isfinite(value) or abs(float(value)) <= dtypes.LARGEST_FLOAT[dtype]
    low, high = dtypes.integer_range(dtype)
    if isinstance(value, float):
        return low <= value <= high
    # PyTorch lets a negative integer wrap into uint8.
    return (low or -high) <= value <= high


# A vote for the promoted dtype. The highest category wins; within it, tensors with dims, then 0-d
# tensors, then numbers; equal votes promote their dtypes.
def _vote(dtype: str, standing: int) -> int:
    return (dtypes.category(dtype) * 3 + standing) * 16 + dtypes.ALL.index(dtype)


def dtype_vote(dtype: str) -> int:
    return _vote(dtype, 2)


def tensor_vote(tensor: Tensor) -> int:
    return _vote(tensor.dtype, 0 if tensor.number is not None else 2 if tensor.rank else 1)


def scalar_vote(value: float) -> int:
    return tensor_vote(Tensor.of_number(value))


def elected(vote: int) -> str:
    return dtypes.ALL[vote % 16]


def join_votes(a: int, b: int) -> int:
    if a // 16 != b // 16:
        return max(a, b)
    return a // 16 * 16 + dtypes.ALL.index(dtypes.promote_pair(elected(a), elected(b)))


# Lists


def position(index: int, length: int) -> int:
    if not -length <= index < length:
        raise refusal("a rule reads entry %i of a list of %i", index, length)
    return index + length if index < 0 else index


def at(items: list[Item], index: int) -> Item:
    return items[position(index, len(items))]


def bound(index: int, length: int) -> int:
    return min(max(index + length if index < 0 else index, 0), length)


def push(dims: list[int], value: int) -> None:
    if len(dims) == MAX_RANK:
        raise Refusal(TOO_MANY_DIMS)
    dims.append(value)


def extend(dims: list[int], values: list[int]) -> None:
    for value in values:
        push(dims, value)


def axis(name: str, dim: int, rank: int) -> int:
    """A 0-d tensor counts as having one dim."""
    count = max(rank, 1)
    if not -count <= dim < count:
        raise refusal(
            "%s %i is out of range: it must be from %i to %i", name, dim, -count, count - 1
        )
    return dim % count


def axes(name: str, dims: list[int], rank: int) -> list[int]:
    result: list[int] = []
    for dim in dims:
        wrapped = axis(name, dim, rank)
        if wrapped in result:
            raise refusal("%s %l names dim %i twice", name, dims, wrapped)
        push(result, wrapped)
    return result


# Data


def _values(tensor: Tensor) -> Any:
    if tensor.dtype not in ("bool", *dtypes.INTEGERS):
        raise refusal("rules read only the data of integer arguments, not of %t", tensor)
    return _any_values(tensor)


def _any_values(tensor: Tensor) -> Any:
    if tensor.data is None:
        raise NoData(f"rules read only the data of integer arguments, not of {tensor}")
    return tensor.data


def count_nonzero(tensor: Tensor) -> int:
    if not tensor.numel:
        return 0
    distinct = _distinct(_any_values(tensor))
    return int((distinct != 0).sum()) * (tensor.numel // int(distinct.size))


def _distinct(values: Any) -> Any:
    """Without the repeats of a broadcast, which may be far too many to visit."""
    for dim, step in enumerate(values.strides):
        values = values if step else values.swapaxes(0, dim)[:1].swapaxes(0, dim)
    return values


def item(tensor: Tensor, index: int) -> int:
    values = _values(tensor)
    return int(values.item(position(index, values.size)))


def total(tensor: Tensor) -> int:
    if not tensor.numel:
        return 0
    values = _values(tensor)
    if max(-int(values.min()), int(values.max())) * tensor.numel < 2**63:
        return int(values.sum(dtype="int64"))
    return functools.reduce(lambda a, b: checked(a + b), values.reshape(-1).tolist(), 0)


def _first_outside(values: Any, low: int, high: int) -> int:
    if values.size == 0 or low <= int(values.min()) <= int(values.max()) <= high:
        return -1
    wide = values.astype("int64")
    return int(((wide < low) | (wide > high)).argmax())


def first_outside(tensor: Tensor, start: int, stop: int, low: int, high: int) -> int:
    """Counted from `start`; -1 when all of the elements are within [low, high]."""
    if start >= stop:
        return -1
    tensor.root.bounds.append((low, high))
    values = _values(tensor)
    if stop - start == values.size and _first_outside(_distinct(values), low, high) < 0:
        return -1
    return _first_outside(values.reshape(-1)[start:stop], low, high)


def first_taken_outside(
    table: Tensor, table_start: int, table_stop: int, indices: Tensor, *span_and_range: int
) -> int:
    start, stop, low, high = span_and_range
    if start >= stop:
        return -1
    length = table_stop - table_start
    if (stray := first_outside(indices, start, stop, -length, length - 1)) >= 0:
        position(item(indices, start + stray), length)
    picks = _values(indices).reshape(-1)[start:stop].astype("int64")
    return _first_outside(_values(table).reshape(-1)[table_start:table_stop][picks], low, high)


def first_shared(starts: Tensor, counts: Tensor) -> int:
    """The lowest position that lies in two of the spans; -1 if none does. A span with a negative
    start is left out."""
    pairs = zip(
        _values(starts).reshape(-1).tolist(), _values(counts).reshape(-1).tolist(), strict=False
    )
    reach = 0
    for start, count in sorted(pair for pair in pairs if pair[0] >= 0 and pair[1] > 0):
        if start < reach:
            return int(start)
        reach = start + count
    return -1


# What kernels need of their operands. These fail only when an op's own rules miss something.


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
    outputs: list[Tensor] = field(default_factory=list)
    compute: str | None = None  # the dtype that arithmetic is done in
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # source, target
    operands: dict[str, Any] = field(default_factory=dict)
    # The arguments that their types changed: dims counted from 0, and lists at their full length.
    normalised: dict[str, Any] = field(default_factory=dict)
    # Calls add_window and add_weight. That takes time, so it waits until a backend asks.
    list_windows: Callable[[], None] | None = None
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
        if dtype in ("float16", "bfloat16"):
            dtype = "float32"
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
