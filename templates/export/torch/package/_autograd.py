"""Gives autograd each op's gradient. A backward pass that needs a missing one raises an error."""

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


def new_seed() -> int:
    return torch.randint(2**63 - 1, (), device="cpu").item()


def define_refusal() -> None:
    """The error comes from an op, because torch.compile traces the backward pass of any model
    that has parameters, even if that pass never runs."""

    def fake(gradients: Sequence[torch.Tensor], cause: str, size: Any, dtype: Any) -> Any:
        return gradients[0].new_empty(size, dtype=dtype)

    def refuse(gradients: Sequence[torch.Tensor], cause: str, size: Any, dtype: Any) -> Any:
        advice = "give it one with torch.library.register_autograd, or detach its arguments"
        raise RuntimeError(f"{cause}; {advice}")

    arguments = "Tensor[] gradients, str cause, SymInt[] size, ScalarType dtype"
    define(f"{_NAMESPACE}::_no_gradient({arguments}) -> Tensor", fake)
    library(_NAMESPACE).impl("_no_gradient", refuse, "CompositeExplicitAutograd")


class Recorded(torch.autograd.Function):
    """Only the arguments are saved. The gradient works out again whatever else it needs."""

    @staticmethod
    def forward(ctx: Any, op: Op, compute: Callable[[], Any], call: Any, *inputs: Any) -> Any:
        """`call` is the arguments that were given by position, those given by name, and the
        parameter that each of `inputs` belongs to."""
        args, kwargs, ctx.owners = call
        ctx.op, ctx.forms = op, [(tensor.shape, tensor.dtype) for tensor in inputs]
        if not isinstance(op.gradient, str):
            # Saved so, a tensor that is then written is noticed, and hooks may move it.
            ctx.save_for_backward(*inputs)
            given = dict(zip(op.positions, args, strict=False)) | kwargs
            ctx.others = {k: v for k, v in given.items() if not isinstance(v, torch.Tensor)}
        results = compute()
        return tuple(results) if op.schema.returns_list else results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        op, found = ctx.op, {}
        if not isinstance(op.gradient, str):
            name, results, params = op.gradient
            arguments = dict(zip(ctx.owners, ctx.saved_tensors, strict=True)) | ctx.others
            incoming = (gradients[op.schema.results.index(result)] for result in results)
            made = overload_named(name)(*incoming, **arguments)
            found = dict(zip(params, made if len(params) > 1 else [made], strict=True))

        def gradient_of(owner: str, form: Any) -> torch.Tensor:
            if owner in found:
                return found[owner]
            why = f" for {owner}: its 'backward' gives none" if found else f": {op.gradient}"
            given = [gradient for gradient in gradients if gradient is not None]
            refuse = overload_named(f"{_NAMESPACE}::_no_gradient")
            return refuse(given, f"{op.name} has no gradient{why}", *form)

        inputs = zip(ctx.owners, ctx.forms, ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(gradient_of(*each) if need else None for *each, need in inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        raise RuntimeError(f"{ctx.op.name} has no forward-mode derivative; detach its arguments")


def autograd_kernel(op: Op, cpu_kernel: Callable[..., Any]) -> Callable[..., Any]:
    overload = overload_named(op.name)

    def below_autograd(keys: Any, args: Any, kwargs: Any) -> Any:
        if keys.raw_repr() == _PLAIN_CPU:  # saves a second trip through the dispatcher
            return cpu_kernel(*args, **kwargs)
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
        if op.is_random and kwargs.get("seed") is None and not isinstance(op.gradient, str):
            kwargs = {**kwargs, "seed": new_seed()}  # the gradient must draw the same numbers
        call = args, kwargs, [param.name for param, _ in tensors]
        inputs = [tensor for _, tensor in tensors]
        results = Recorded.apply(op, lambda: below_autograd(keys, args, kwargs), call, *inputs)
        return list(results) if op.schema.returns_list else results

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_gradients = torch.is_grad_enabled() and _C._any_requires_grad(*args, **kwargs)
        if has_gradients or forward_ad._current_level >= 0:
            return recorded(keys, args, kwargs)
        return below_autograd(keys, args, kwargs)

    return kernel
