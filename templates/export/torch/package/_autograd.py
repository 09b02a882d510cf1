"""The ops have no gradients, so a backward pass that reaches one raises an error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad

from ._op import Op, define, library, overload_named

_NAMESPACE = __name__.split(".")[-2]
_KEY = _C.DispatchKey
_PLAIN_CPU = (_C.DispatchKeySet(_KEY.CPU) | _C.DispatchKeySet(_KEY.AutogradCPU)).raw_repr()


def define_refusal() -> None:
    """The error comes from an op, because torch.compile traces the backward pass of any model
    that has parameters, even if that pass never runs."""

    def fake(gradients: Sequence[torch.Tensor], op: str, size: Any, dtype: Any) -> torch.Tensor:
        return gradients[0].new_empty(size, dtype=dtype)

    def refuse(gradients: Sequence[torch.Tensor], op: str, size: Any, dtype: Any) -> torch.Tensor:
        raise RuntimeError(
            f"{op} has no gradient; give it one with torch.library.register_autograd, "
            "or detach its arguments"
        )

    arguments = "Tensor[] gradients, str op, SymInt[] size, ScalarType dtype"
    define(f"{_NAMESPACE}::_no_gradient({arguments}) -> Tensor", fake)
    library(_NAMESPACE).impl("_no_gradient", refuse, "CompositeExplicitAutograd")


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, compute: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        ctx.op, ctx.inputs = op, [(tensor.shape, tensor.dtype) for tensor in inputs]
        results = compute()
        return tuple(results) if op.schema.returns_list else results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        refuse = overload_named(f"{_NAMESPACE}::_no_gradient")
        given = [gradient for gradient in gradients if gradient is not None]
        inputs = zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        refusals = [refuse(given, ctx.op.name, *form) if need else None for form, need in inputs]
        return None, None, *refusals

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        raise RuntimeError(f"{ctx.op.name} has no derivative; detach its arguments")


def autograd_kernel(op: Op, cpu_kernel: Callable[..., Any]) -> Callable[..., Any]:
    overload = overload_named(op.name)

    def below_autograd(keys: Any, args: Any, kwargs: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & _C._after_autograd_keyset, *args, **kwargs)

    def recorded(keys: Any, args: Any, kwargs: Any) -> Any:
        if _C._are_functorch_transforms_active():
            raise RuntimeError(f"{op.name} has no gradient for torch.func to use")
        tensors = [*op.tensors(op.values(args, kwargs))]
        # What is written would keep a history that no longer describes it.
        if op.writes and torch.is_grad_enabled() and any(t.requires_grad for _, t in tensors):
            advice = "call it under torch.no_grad(), or detach its arguments"
            raise RuntimeError(f"{op.name} writes in place and has no gradient; {advice}")
        if op.returns_nothing:
            return below_autograd(keys, args, kwargs)
        inputs = [tensor for _, tensor in tensors]
        results = NoGradient.apply(op, lambda: below_autograd(keys, args, kwargs), *inputs)
        return list(results) if op.schema.returns_list else results

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_gradients = torch.is_grad_enabled() and _C._any_requires_grad(*args, **kwargs)
        if has_gradients or forward_ad._current_level >= 0:
            return recorded(keys, args, kwargs)
        if keys.raw_repr() == _PLAIN_CPU:  # saves a second trip through the dispatcher
            return cpu_kernel(*args, **kwargs)
        return below_autograd(keys, args, kwargs)

    return kernel
