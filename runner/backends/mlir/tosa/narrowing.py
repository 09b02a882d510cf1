"""Asks a module's caller for small integers, where nothing else keeps its arithmetic in int32.

Offsets and lengths are far smaller than their dtypes allow, but `offsets[b] + t` can be proved to
fit only if the module says how much smaller."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from opforge.core.integer_bounds import INT32, within
from opforge.core.tensor import Tensor

from ..ir.printing import needed
from ..ir.value import Bounds, Made, Value
from .emulation import NO_INT64

_WIDTHS = (30, 28, 24, 20, 15, 10)  # in bits, besides the sign

# Lowers a program, given bounds on some inputs. It gives the inputs that still leave a value too
# wide, or None if no value is.
Trial = Callable[[dict[Tensor, Bounds]], set[Tensor] | None]


def widest_bounds(
    trial: Trial, unbounded: set[Tensor], seen: Mapping[Tensor, Bounds]
) -> dict[Tensor, Bounds]:
    """Under which the trial succeeds, or none if it cannot. What is only moved or compared keeps
    all of int32. They take in the values that have been `seen`, and may end up as just those."""
    fitting = {tensor: INT32 for tensor in unbounded if tensor.dtype == "int64"}
    summed = trial(fitting) if fitting else unbounded
    if summed is None:
        return fitting

    own = {tensor: seen[tensor] for tensor in summed if tensor in seen}
    ways = [dict.fromkeys(summed, (-(2**width), 2**width - 1)) for width in _WIDTHS]
    ways = [way for way in ways if all(within(own[tensor], way[tensor]) for tensor in own)]
    if own and all(within(bounds, INT32) for bounds in own.values()):
        ways += [{tensor: _rounded_out(*bounds) for tensor, bounds in own.items()}, own]
    return next((fitting | way for way in ways if way and trial(fitting | way) is None), {})


def _rounded_out(low: int, high: int) -> Bounds:
    """To powers of two, so that a number which keeps growing seldom needs a new module."""
    return -(2 ** (~low).bit_length()) if low < 0 else 0, 2 ** max(high, 0).bit_length() - 1


def sources_of_overflow(values: Sequence[Value], results: Iterable[Value]) -> set[Value] | None:
    """The parameters that the integers which may not fit are made from. None if all fit."""
    results = list(results)
    wanted = {value for value in results if value.builder.result_obstacle(value)}
    live = needed(values, results)
    wanted |= {v for v in live if v.made is Made.IMPOSSIBLE and v.text == NO_INT64}
    if not wanted:
        return None
    for value in reversed(live):
        if value in wanted:
            wanted.update(each for each in value.operands if each.dtype in ("int32", "int64"))
    return {value for value in wanted if value.made is Made.INPUT}
