"""PyTorch, through whichever public spelling of the same op is fastest."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import NUMPY_DTYPES
from .call import Call
from .library import Library, Setup

_SAME_WORK = {"aten::broadcast_to": "aten::expand_copy"}  # PyTorch's own returns a view


class Torch(Library):
    def __init__(self, setup: Setup) -> None:
        self._torch = torch = importlib.import_module("torch")
        self.version = str(torch.__version__)
        torch.set_num_threads(setup.threads)
        self._inference = torch.inference_mode()
        self._inference.__enter__()  # for the life of this process

    def imported(self, call: Call) -> Call:
        # We ignore pin_memory, and a seed means something to us alone.
        kwargs = {k: v for k, v in call.kwargs.items() if k not in ("pin_memory", "seed")}
        return replace(call, kwargs=kwargs).converted(functools.partial(as_torch, self._torch))

    def completed(self, call: Call, answer: Any) -> Any:
        """A gradient that is not wanted is None or anything at all, where ours is empty."""
        if call.name != "aten::convolution_backward":
            return answer
        wanted = zip(answer, call.args[-1], strict=True)
        return [each if is_wanted else call.args[0].new_empty(0) for each, is_wanted in wanted]

    def exported(self, tensor: Any) -> Any:
        if tensor.dtype == self._torch.bfloat16:
            return tensor.view(self._torch.int16).numpy().view(NUMPY_DTYPES["bfloat16"])
        return tensor.numpy()

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        torch = self._torch
        if call.channels_last:
            plain = replace(call, channels_last=False)
            return self.spellings(plain) + self.spellings(plain.converted(self._channels_last))
        if call.name == "aten::split_with_sizes_copy.out":
            return [functools.partial(_split_into, *call.args, **call.kwargs)]
        exact = self.overload(call.name)
        if exact is None:
            return []
        stem = exact.overloadpacket.__name__
        owners = (torch, torch.Tensor, torch.nn.functional)
        functions = [exact, *(getattr(owner, stem) for owner in owners if hasattr(owner, stem))]
        first, *others = (functools.partial(f, *call.args, **call.kwargs) for f in functions)
        expected = _outline(first())
        return [first, *(other for other in others if _gives(other, expected))]

    def overload(self, op: str) -> Any:
        """The function that does the same work as the op, or None."""
        return exact_overload(self._torch, _SAME_WORK.get(op, op))

    def _channels_last(self, value: Any) -> Any:
        is_image = isinstance(value, self._torch.Tensor) and value.ndim == 4
        return value.contiguous(memory_format=self._torch.channels_last) if is_image else value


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


def _split_into(tensor: Any, sizes: list[int], dim: int = 0, *, out: list[Any]) -> list[Any]:
    """PyTorch's own `.out` form resizes the buffers, where ours broadcasts into them."""
    chunks = tensor.split_with_sizes(sizes, dim)
    return [buffer.copy_(chunk) for buffer, chunk in zip(out, chunks, strict=True)]


def _outline(result: Any) -> list[tuple[Any, Any]]:
    tensors = result if isinstance(result, list | tuple) else [result]
    return [(tensor.shape, tensor.dtype) for tensor in tensors if tensor is not None]


def _gives(spelling: Callable[[], Any], expected: list[tuple[Any, Any]]) -> bool:
    """A function of the same name may take other arguments."""
    try:
        return _outline(spelling()) == expected
    except Exception:
        return False
