"""PyTorch, through whichever public spelling of the same op is fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opforge.core.torch_tensors import as_array

from ..adapters.call import Call
from ..adapters.sparse_calls import as_fbgemm_takes, with_flat_rows
from ..adapters.torch_calls import (
    as_our_results,
    as_torch,
    imported_call,
    start_torch,
    torch_function,
)
from .library import Library, Setup

_SAME_WORK = {"aten::broadcast_to": "aten::expand_copy"}  # PyTorch's own returns a view


class Torch(Library):
    def __init__(self, setup: Setup) -> None:
        self._torch = start_torch(setup.threads)
        self.version = str(self._torch.__version__)

    def imported(self, call: Call) -> Call:
        return imported_call(as_fbgemm_takes(call), functools.partial(as_torch, self._torch))

    def completed(self, call: Call, answer: Any) -> Any:
        return as_our_results(call, answer)

    def exported(self, tensor: Any) -> Any:
        return as_array(tensor)

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        torch = self._torch
        if call.channels_last:
            plain = replace(call, channels_last=False)
            return self.spellings(plain) + self.spellings(plain.converted(self._channels_last))
        exact = self.overload(call.name)
        if exact is None:
            return []
        exact = with_flat_rows(exact, call)
        stem = exact.overloadpacket.__name__ if hasattr(exact, "overloadpacket") else ""
        owners = (torch, torch.Tensor, torch.nn.functional)
        functions = [exact, *(getattr(owner, stem) for owner in owners if hasattr(owner, stem))]
        first, *others = (functools.partial(f, *call.args, **call.kwargs) for f in functions)
        expected = _outline(first())
        return [first, *(other for other in others if _gives(other, expected))]

    def overload(self, op: str) -> Any:
        """The function that does the same work as the op, or None."""
        return torch_function(self._torch, _SAME_WORK.get(op, op))

    def _channels_last(self, value: Any) -> Any:
        is_image = isinstance(value, self._torch.Tensor) and value.ndim == 4
        return value.contiguous(memory_format=self._torch.channels_last) if is_image else value


def _outline(result: Any) -> list[tuple[Any, Any]]:
    if isinstance(result, list | tuple):
        return [form for each in result for form in _outline(each)]
    return [] if result is None else [(result.shape, result.dtype)]


def _gives(spelling: Callable[[], Any], expected: list[tuple[Any, Any]]) -> bool:
    """A function of the same name may take other arguments."""
    try:
        return _outline(spelling()) == expected
    except Exception:
        return False
