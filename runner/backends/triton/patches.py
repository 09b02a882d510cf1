"""Makes Triton's interpreter run any kernel, whether or not TRITON_INTERPRET was set before the
kernel was defined, and mends it where it differs from a GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array

Patch = tuple[Any, str, Any]  # an object, an attribute's name, and its value for the time being
_MISSING = object()


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    undo = []
    try:
        for owner, name, value in patches:
            undo.append((owner, name, vars(owner).get(name, _MISSING)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, usual in reversed(undo):
            if usual is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, usual)


@functools.cache
def interpreted(function: Callable[..., Any]) -> Any:
    return importlib.import_module("triton.runtime.interpreter").InterpretedFunction(function)


def call_patches(interpreter: Any) -> list[Patch]:
    """For a kernel's calls of other `triton.jit` functions."""
    compiled = importlib.import_module("triton.runtime.jit").JITFunction

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(kernel.fn).rewrite()(*args, **kwargs)

    def bound(kernel: Any, instance: Any, owner: Any = None) -> Any:
        return kernel if instance is None else types.MethodType(kernel, instance)  # as in x.sum()

    return [
        (compiled, "__call__", call),
        (compiled, "__get__", bound),
        (interpreter.InterpretedFunction, "__call__", call),
    ]


def bfloat16_patches(interpreter: Any) -> list[Patch]:
    """The interpreter takes bfloat16 for an integer."""
    tl, handle, builder = interpreter.tl, interpreter.TensorHandle, interpreter.InterpreterBuilder
    bfloat16, usual_cast = NUMPY_DTYPES["bfloat16"], builder.cast_impl

    def is_narrow(x: Any) -> bool:
        return isinstance(x, handle) and bool(x.dtype.scalar == tl.bfloat16)

    def widened(x: Any) -> Any:
        return handle(x.data.view(bfloat16).astype(np.float32), tl.float32) if is_narrow(x) else x

    def narrowed(x: Any) -> Any:
        return handle(x.data.astype(np.float32).astype(bfloat16).view(np.uint16), tl.bfloat16)

    def cast(self: Any, source: Any, target: Any) -> Any:
        source = widened(source)
        is_narrowing = target.scalar == tl.bfloat16
        return narrowed(source) if is_narrowing else usual_cast(self, source, target)

    def in_float32(usual: Callable[..., Any], typed_by: int) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            result = usual(self, *map(widened, args))
            is_rounded = is_narrow(args[typed_by]) and result.data.dtype != bool
            return narrowed(result) if is_rounded else result

        return method

    typed_by = {"binary_op": 0, "unary_op": 0, "create_fma": 2, "create_dot": 2}
    methods = {name: in_float32(getattr(builder, name), at) for name, at in typed_by.items()}
    return [(builder, name, method) for name, method in {**methods, "cast_impl": cast}.items()]


def libdevice_patches(
    interpreter: Any, functions: Mapping[str, Callable[..., Array]]
) -> list[Patch]:
    """These functions of arrays stand in for those of the GPU's maths library."""
    tl, semantic = interpreter.tl, interpreter.interpreter_semantic

    def on_blocks(function: Callable[..., Array]) -> Callable[..., Any]:
        def patch(*args: Any) -> Any:
            blocks = [semantic.to_tensor(x) for x in args]
            first, _ = semantic.broadcast_impl_value(blocks[0], blocks[-1])
            data = function(*(x.handle.data for x in blocks)).astype(first.handle.data.dtype)
            return tl.tensor(interpreter.TensorHandle(data, first.dtype), first.type)

        return patch

    modules = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")
    return [
        (module, name, on_blocks(function))
        for module in filter(None, map(sys.modules.get, modules))
        for name, function in functions.items()
    ]
