"""Dispatch modes, which see every op that a user's PyTorch code runs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opforge.core.torch_tensors import values_of

from .numpy_tensors import GUARD_BYTES, MOST_GUARDED, Allocations
from .steps import CENTRING, RANKING, Steps
from .torch_calls import sharing_torch

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty")
_FILLED = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "clone")
_LEAVING = ("lift_fresh", "_local_scalar_dense")  # from NumPy, and to a Python number


@functools.cache
def _mode_class(has_dynamo: bool) -> Any:
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Mode(base):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __init__(self, handle: Handler, compiles: bool) -> None:
            super().__init__()
            self._handle, self._compiles = handle, compiles

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return has_dynamo  # to hide from it, PyTorch would import it, which takes seconds

        def ignore_compile_internals(self) -> bool:
            return self._compiles  # or else what torch.compile was given runs eagerly

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not hasattr(func, "overloadpacket"):  # it takes functions, as `cond` does
                return func(*args, **kwargs or {})
            return self._handle(func, args, kwargs or {})

    return Mode


def _mode(handle: Handler, compiles: bool) -> Any:
    return _mode_class("torch._dynamo" in sys.modules)(handle, compiles)


def view_of(
    torch: Any, memory: Any, dtype: Any, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Any:
    """A tensor whose storage starts after the first guard of `memory`."""
    storage = memory.untyped_storage()[GUARD_BYTES:]
    return torch.empty(0, dtype=dtype, device=memory.device).set_(storage, offset, shape, strides)


def guarding(torch: Any, made: Allocations) -> Any:
    """What is allocated under it lies between guards, and what is `empty` holds poison."""

    def handle(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.namespace != "aten":
            with _filling_empty(torch):  # what a custom op allocates is not shown to a mode
                return func(*args, **kwargs)
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if name not in _EMPTY + _FILLED or "out" in kwargs or not _is_plain(torch, result):
            return result
        is_inexact = result.is_floating_point() or result.is_complex()
        poison, size = 0xFF if is_inexact else 0xA5, result.untyped_storage().nbytes()
        if len(made) >= MOST_GUARDED:
            if name in _EMPTY:
                result.untyped_storage().fill_(poison)
            return result
        memory = result.new_full([size + 2 * GUARD_BYTES], poison, dtype=torch.uint8)
        guarded = view_of(torch, memory, result.dtype, result.shape, result.stride(), 0)
        dtype = str(result.dtype).removeprefix("torch.")
        what = f"{dtype}[{','.join(map(str, result.shape))}]"
        made.append((what, functools.partial(_damage, memory, poison)))
        return guarded if name in _EMPTY else guarded.copy_(result)

    return _mode(handle, compiles=True)


@contextlib.contextmanager
def _filling_empty(torch: Any) -> Iterator[None]:
    """By the switch behind `use_deterministic_algorithms`, which would import Inductor."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=warned or not was_on)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned)


def _is_plain(torch: Any, tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return bool(tensor.numel()) and not (tensor.is_meta or tensor.is_quantized)


def _damage(memory: Any, poison: int) -> str | None:
    guards = {"before": memory[:GUARD_BYTES], "after": memory[-GUARD_BYTES:]}
    hit = (side for side, guard in guards.items() if (guard.cpu().numpy() != poison).any())
    return next(hit, None)


def stepping(torch: Any, steps: Steps, wide: bool) -> Any:
    """Shows each op to `steps`. If `wide`, every float is float64, whatever the code asks for."""
    wider = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
    wider[torch.complex64] = torch.complex128

    def widened(value: Any) -> Any:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in wider:
            return value
        if dtype is value:
            steps.dtypes.add(str(dtype).removeprefix("torch."))
        return value if not wide else wider[dtype] if dtype is value else value.to(wider[dtype])

    def is_inexact(value: Any) -> bool:
        return _is_plain(torch, value) and (value.dtype in wider or value.dtype in wider.values())

    def handle(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        steps.is_opaque |= name in _LEAVING
        if name != "lift_fresh" and (func.is_view or torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)
        if name == "index_put" and (args[3:4] == (True,) or kwargs.get("accumulate")):
            name = "index_add"
        args, kwargs = _mapped(args, widened), {k: _mapped(v, widened) for k, v in kwargs.items()}
        first = next(filter(is_inexact, args), None)
        is_stable = name in RANKING and kwargs.get("stable")
        if not steps.rounds(name, args) or first is None or is_stable:
            return _mapped(func(*args, **kwargs), widened)

        def operand(x: Any) -> Any:
            return like(steps.operand(name, array(x)), x) if is_inexact(x) else x

        def rounded(x: Any) -> Any:
            return x.copy_(like(steps.result(name, array(x), before), x)) if is_inexact(x) else x

        before = array(first)
        kept = int(func._schema.is_mutable and "out" not in kwargs)  # it is written in place
        operands = (*args[:kept], *_mapped(args[kept:], operand))
        result = _mapped(func(*operands, **kwargs), widened)
        if name in CENTRING and result[1].shape == result[2].shape:
            result[0].copy_(like(steps.off_centre(*map(array, result)), result[0]))
        return _mapped(result, rounded)

    def array(x: Any) -> Any:
        return values_of(x.cpu())

    def like(values: Any, x: Any) -> Any:
        return torch.empty_like(x).copy_(sharing_torch(torch, values))

    return _mode(handle, compiles=False)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    return change(value)
