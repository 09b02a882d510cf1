"""Triton's interpreter as a device. It needs no PyTorch, and reports any stray access."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton
import triton.language as tl
import triton.language.extra.libdevice
from triton.runtime import interpreter

from opforge.core.arrays import Array
from opforge.core.errors import ToolCrash
from opforge.core.layout import Layout

from .arguments import Pointer, flattened
from .device import Device, Memory, host_bytes, memory_of
from .patches import Patch, bfloat16_patches, call_patches, interpreted, libdevice_patches, patched

_ALONE = threading.Lock()  # the interpreter changes `triton.language` while it runs
_LIBDEVICE = "acos acosh asin asinh atan atan2 atanh cos cosh exp expm1 fmod log log10 log1p log2"
_LIBDEVICE += " pow rint sin sinh tan tanh trunc"


class Interpreter(Device):
    def __str__(self) -> str:
        return f"Triton {triton.__version__} in its interpreter"

    def launch(
        self, kernel: Any, grid: Sequence[int], arguments: Sequence[Any], **constants: Any
    ) -> None:
        with _ALONE, patched([*_patches(), *_guards(arguments)]), np.errstate(all="ignore"):
            try:
                interpreted(kernel.fn)[tuple(grid)](*flattened(arguments, _scalar), **constants)
            except interpreter.InterpreterError as error:
                if isinstance(error.__cause__, MemoryError):
                    raise error.__cause__ from None
                raise ToolCrash(f"{kernel.__name__} failed in the interpreter: {error}") from error

    def _allocate(self, count: int) -> tuple[int, Any]:
        holder = np.empty(count, np.uint8)
        return holder.ctypes.data, holder

    def _uploaded(self, data: Array, owner: Array) -> tuple[int, Any]:
        return data.ctypes.data, owner

    def _downloaded(self, memory: Memory) -> Array:
        return host_bytes(memory.address, memory.nbytes)


def _scalar(value: Any) -> Any:
    """In the dtype that a compiled kernel gets it in."""
    if isinstance(value, bool) or value is None:
        return value
    if isinstance(value, Pointer):
        data, dtype = np.array([value.address], np.uint64), tl.pointer_type(value.dtype)
    elif isinstance(value, float):
        data, dtype = np.array([value], np.float32), tl.float32
    elif -(2**31) <= value < 2**31:
        data, dtype = np.array([value], np.int32), tl.int32
    else:
        data, dtype = np.array([value], np.int64), tl.int64
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


@functools.cache
def _patches() -> list[Patch]:
    # The interpreter would search the language for what to replace at every launch.
    scope = interpreter._patch_lang(tl.standard.sum.fn)
    inner = interpreter._patch_lang(_scalar)
    changed = dict.fromkeys((owner, name) for owner, name, _ in scope._changes + inner._changes)
    language = [(owner, name, vars(owner)[name]) for owner, name in changed]
    inner.restore()
    scope.restore()
    builder = interpreter.interpreter_builder
    functions: dict[str, Callable[..., Array]] = {"erf": np.vectorize(math.erf)}
    functions |= {name: getattr(np, name) for name in _LIBDEVICE.split()}
    return [
        *language,
        (interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),
        (builder, "create_splat", _splat),
        (interpreter.ReduceOps, "generic_reduce", _reduce_in_pairs),
        *call_patches(interpreter),
        *bfloat16_patches(interpreter),
        *libdevice_patches(interpreter, functions),
    ]


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter's own turns a comparison's result into the dtype that was compared."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), block.scalar)


def _reduce_in_pairs(self: Any, blocks: Sequence[Any]) -> list[Any]:
    """As a GPU does. The interpreter's own way calls the function for each element."""
    (block,) = blocks
    while block.handle.data.shape[self.axis] > 1:
        halves = np.split(block.handle.data, 2, self.axis)
        block = self.combine_fn(*(self.to_tensor(half, block.dtype) for half in halves))
    data = block.handle.data
    return [self.to_tensor(data if self.keep_dims else data.squeeze(self.axis), block.dtype)]


def _memories(argument: Any) -> Iterator[Memory]:
    if isinstance(argument, Layout):
        yield memory_of(argument)
    elif isinstance(argument, tuple | list):
        for each in argument:
            yield from _memories(each)


def _guards(arguments: Sequence[Any]) -> list[Patch]:
    """Each load and store must stay within one of the kernel's tensors."""
    spans = [(each.address, each.address + each.nbytes) for each in _memories(arguments)]
    builder = interpreter.interpreter_builder

    def guarded(name: str, pointers_at: int, mask_at: int) -> Patch:
        usual = getattr(builder, name)

        def access(*args: Any) -> Any:
            reached = args[pointers_at].data[args[mask_at].data]
            if reached.size:
                first, last = int(reached.min()), int(reached.max())
                if not any(low <= first and last < high for low, high in spans):
                    raise IndexError("an access is outside the kernel's tensors")
            return usual(*args)

        return builder, name, access

    return [
        guarded("create_masked_load", 0, 1),
        guarded("create_masked_store", 0, 2),
        guarded("create_atomic_rmw", 1, 3),
    ]
