"""Runs Triton kernels on CPU tensors, whether or not TRITON_INTERPRET was set before they were
defined. Triton's interpreter takes bfloat16 for an integer, so that is mended here too."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.errors import Unsupported

_MISSING = object()
# What the interpreter says of libdevice and of inline assembly.
_GPU_ONLY = ("not supported in interpreter mode", "cannot convert None")


def uses_triton(function: Any) -> bool:
    """Whether the file that defines it has a Triton kernel, or imports one."""
    if "triton" not in sys.modules:
        return False
    function = inspect.unwrap(getattr(function, "func", function))
    function = getattr(function, "forward", function)
    kernel = importlib.import_module("triton.runtime.jit").KernelInterface
    return any(isinstance(value, kernel) for value in getattr(function, "__globals__", {}).values())


@contextlib.contextmanager
def interpreting(as_on_gpu: bool = False) -> Iterator[None]:
    """With `as_on_gpu`, a tensor's `is_cuda` is true, since a launcher may assert it, or else may
    fall back on PyTorch and so leave its kernel unchecked."""
    patches = _patches() if "triton" in sys.modules and "torch" in sys.modules else []
    if patches and as_on_gpu:
        tensor = sys.modules["torch"].Tensor
        patches = [*patches, (tensor, "is_cuda", True), (tensor, "cuda", lambda x, *_, **__: x)]
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            usual = vars(owner).get(name, _MISSING)
            setattr(owner, name, value)
            if usual is _MISSING:
                stack.callback(delattr, owner, name)
            else:
                stack.callback(setattr, owner, name, usual)
        yield


@functools.cache
def _patches() -> list[tuple[Any, str, Any]]:
    interpreter = importlib.import_module("triton.runtime.interpreter")
    compiled = importlib.import_module("triton.runtime.jit").JITFunction
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    modes = importlib.import_module("torch.utils._python_dispatch")
    interpreted = functools.cache(interpreter.InterpretedFunction)
    usual_run = interpreter.InterpretedFunction.run

    standard = importlib.import_module("triton.language.standard")

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # The interpreter would do this again at each call such as `tl.sum`, and not undo it.
        scope = interpreter._patch_lang(standard.sum.fn)
        try:
            with modes._disable_current_modes():
                return usual_run(interpreted(kernel.fn), *args, **kwargs)
        except interpreter.InterpreterError as error:
            if any(words in str(error) for words in _GPU_ONLY):
                raise Unsupported(f"Triton's interpreter cannot run it: {error}") from error
            raise
        finally:
            scope.restore()

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(kernel.fn).rewrite()(*args, **kwargs)

    def bound(kernel: Any, instance: Any, owner: Any = None) -> Any:
        return kernel if instance is None else types.MethodType(kernel, instance)  # as in x.sum()

    return [
        (compiled, "run", run),
        (compiled, "__call__", call),
        (compiled, "__get__", bound),
        (interpreter.InterpretedFunction, "run", run),
        (interpreter.InterpretedFunction, "__call__", call),
        (tuner, "_bench", lambda *_, **__: [0.0] * 3),  # the first configuration wins
        *_bfloat16_patches(interpreter),
        *_libdevice_patches(interpreter),
    ]


def _bfloat16_patches(interpreter: Any) -> list[tuple[Any, str, Any]]:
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


def _libdevice_patches(interpreter: Any) -> list[tuple[Any, str, Any]]:
    """The maths functions that kernels take from the GPU's library."""
    tl, semantic = interpreter.tl, interpreter.interpreter_semantic
    torch = sys.modules["torch"]

    def by_torch(name: str) -> Callable[..., Any]:
        def function(first: Any, *others: Any) -> Any:
            arrays = (semantic.to_tensor(x).handle.data for x in (first, *others))
            result = getattr(torch, name)(*map(torch.tensor, arrays)).numpy()
            data = result.astype(first.handle.data.dtype)
            return tl.tensor(interpreter.TensorHandle(data, first.dtype), first.type)

        return function

    same = "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp exp2 expm1 floor fmod"
    same += " hypot lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
    names = {name: name for name in same.split()} | {"rint": "round", "nearbyint": "round"}
    modules = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")
    return [
        (module, name, by_torch(theirs))
        for module in filter(None, map(sys.modules.get, modules))
        for name, theirs in names.items()
    ]
