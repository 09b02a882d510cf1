"""Compiles kernels for GPUs that need not be there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from opforge.core.errors import BadInput, ToolCrash
from opforge.core.layout import Layout

from .arguments import flattened, options_for
from .interpreter import Interpreter


def target_named(name: str) -> Any:
    if name.startswith("sm_") and name[3:].isdigit():
        return GPUTarget("cuda", int(name[3:]), 32)
    if name.startswith("gfx"):
        return GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
    raise BadInput(f"'{name}' is no GPU architecture; they are named like sm_90 and gfx942")


class Compiler(Interpreter):
    """Interprets each launch, and compiles it as Triton would on each of the GPUs."""

    def __init__(self, targets: Sequence[str], variants: int = 1) -> None:
        """A kernel is compiled for up to that many combinations of dtypes."""
        super().__init__()
        if not isinstance(triton.language.sum, JITFunction):
            raise BadInput("Triton compiles nothing with TRITON_INTERPRET set; unset it")
        self._targets = {name: target_named(name) for name in targets}
        self._variants = variants
        # For each kernel and variant, the binary for each target.
        self.compiled: dict[Any, dict[str, dict[str, Any]]] = {}

    def launch(
        self, kernel: Any, grid: Sequence[int], arguments: Sequence[Any], **constants: Any
    ) -> None:
        done = self.compiled.setdefault(kernel.fn, {})
        kinds = [each.dtype for each in arguments if isinstance(each, Layout)]
        kinds += (str(value) for value in constants.values() if type(value) is not int)
        variant = " ".join([*kinds, *["in parts"] * (constants.get("PARTS", 1) > 1)])
        if variant not in done and len(done) < self._variants:
            done[variant] = {}
            for name, target in self._targets.items():
                try:
                    done[variant][name] = _compiled(kernel, target, flattened(arguments), constants)
                except (triton.TritonError, RuntimeError) as error:
                    cause = f"{kernel.__name__} does not compile for {name}: {_first_cause(error)}"
                    raise ToolCrash(cause) from error
        super().launch(kernel, grid, arguments, **constants)


def _first_cause(error: BaseException) -> BaseException:
    """Each function that called the faulty one wraps its error."""
    cause = error.__cause__
    return _first_cause(cause) if isinstance(cause, triton.TritonError) else error


def _compiled(kernel: Any, target: Any, arguments: Sequence[Any], given: dict[str, Any]) -> Any:
    """Specialised on the arguments by the code that a launch uses."""
    backend, given = make_backend(target), given | options_for(target.backend)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *described = kernel._pack_args(backend, given, *bind(*arguments, **given))
    return triton.compile(ASTSource(kernel, *described), target=target, options=vars(options))
