"""Runs Triton kernels on CPU tensors, whether or not TRITON_INTERPRET was set before they were
defined."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from opforge.core.errors import Unsupported
from opforge.runner.backends.triton.patches import (
    Patch,
    bfloat16_patches,
    call_patches,
    interpreted,
    libdevice_patches,
    patched,
)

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
    with patched(patches):
        yield


@functools.cache
def _patches() -> list[Patch]:
    interpreter = importlib.import_module("triton.runtime.interpreter")
    compiled = importlib.import_module("triton.runtime.jit").JITFunction
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    modes = importlib.import_module("torch.utils._python_dispatch")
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

    return [
        (compiled, "run", run),
        (interpreter.InterpretedFunction, "run", run),
        (tuner, "_bench", lambda *_, **__: [0.0] * 3),  # the first configuration wins
        *call_patches(interpreter),
        *bfloat16_patches(interpreter),
        *libdevice_patches(interpreter, _libdevice_functions()),
    ]


def _libdevice_functions() -> dict[str, Callable[..., Any]]:
    """The maths functions that kernels take from the GPU's library."""
    torch = sys.modules["torch"]

    def by_torch(name: str) -> Callable[..., Any]:
        return lambda *arrays: getattr(torch, name)(*map(torch.tensor, arrays)).numpy()

    same = "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp exp2 expm1 floor fmod"
    same += " hypot lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
    names = {name: name for name in same.split()} | {"rint": "round", "nearbyint": "round"}
    return {name: by_torch(theirs) for name, theirs in names.items()}
