"""Carries calls to PyTorch and their answers back, for the checker and the benchmarks."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .call import Call

_ONLY_OURS = ("seed", "pin_memory")  # we ignore the second, for which it would need an accelerator


def start_torch(threads: int) -> Any:
    torch = importlib.import_module("torch")
    torch.set_num_threads(threads)
    _inference_mode(torch)
    return torch


@functools.cache
def _inference_mode(torch: Any) -> Any:
    """Entered once, and held for the life of this process."""
    mode = torch.inference_mode()
    mode.__enter__()
    return mode


def exact_overload(torch: Any, op: str) -> Any:
    """The `torch.ops` function of a qualified name, or None."""
    namespace, _, name = op.partition("::")
    stem, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), stem, None)
    return getattr(packet, overload or "default", None)


def torch_function(torch: Any, op: str) -> Any:
    """The function that computes what our op does, or None."""
    return _split_into if op == "aten::split_with_sizes_copy.out" else exact_overload(torch, op)


def imported_call(call: Call, convert: Callable[[Any], Any]) -> Call:
    """With each argument converted, and without those that mean something to us alone."""
    kwargs = {name: value for name, value in call.kwargs.items() if name not in _ONLY_OURS}
    return replace(call, kwargs=kwargs).converted(convert)


def as_torch(torch: Any, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # Cloned into PyTorch's own memory, which is aligned as its kernels like it.
        bits = value.copy() if value.dtype.kind == "c" else value.copy().view(f"i{value.itemsize}")
        return torch.from_numpy(bits).clone().view(getattr(torch, value.dtype.name))
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if isinstance(value, str):
        constant = vars(torch).get(value)
        return constant if isinstance(constant, torch.layout | torch.memory_format) else value
    return value


def _split_into(tensor: Any, sizes: list[int], dim: int = 0, *, out: list[Any]) -> list[Any]:
    """PyTorch's own `.out` form resizes the buffers, where ours broadcasts into them."""
    chunks = tensor.split_with_sizes(sizes, dim)
    return [buffer.copy_(chunk) for buffer, chunk in zip(out, chunks, strict=True)]


def with_empty_gradients(call: Call, answer: Any) -> Any:
    """A gradient that is not wanted is None or anything at all, where ours is empty."""
    if call.name != "aten::convolution_backward":
        return answer
    wanted = zip(answer, call.args[-1], strict=True)
    return [each if is_wanted else call.args[0].new_empty(0) for each, is_wanted in wanted]
