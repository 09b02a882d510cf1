"""Carries calls to PyTorch and their answers back, for the checker and the benchmarks."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from .call import Call

SPLIT_INTO = "aten::split_with_sizes_copy.out"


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


def split_into(tensor: Any, sizes: list[int], dim: int = 0, *, out: list[Any]) -> list[Any]:
    """PyTorch's own `.out` form resizes the buffers, where ours broadcasts into them."""
    chunks = tensor.split_with_sizes(sizes, dim)
    return [buffer.copy_(chunk) for buffer, chunk in zip(out, chunks, strict=True)]


def with_empty_gradients(call: Call, answer: Any) -> Any:
    """A gradient that is not wanted is None or anything at all, where ours is empty."""
    if call.name != "aten::convolution_backward":
        return answer
    wanted = zip(answer, call.args[-1], strict=True)
    return [each if is_wanted else call.args[0].new_empty(0) for each, is_wanted in wanted]
