"""PyTorch's tensors as arrays, and what PyTorch must be told of a write. It is never imported."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .arrays import NUMPY_DTYPES, Array, is_from_ml_dtypes
from .dtypes import DTYPES, NOT_IN_NUMPY


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def holds_torch_tensor(value: Any) -> bool:
    is_list = isinstance(value, list | tuple)
    return any(map(holds_torch_tensor, value)) if is_list else is_torch_tensor(value)


def exchange_parts(torch: Any) -> tuple[Any, ...] | None:
    """What `meet_torch` in templates/c/host/torch_tensors.h takes, if PyTorch has it all."""
    api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    bump = getattr(torch._C, "_increment_version", None)
    if api is None or bump is None:
        return None
    samples = tuple(torch.empty(1, dtype=getattr(torch, name), device="cpu") for name in DTYPES)
    return api, torch.Tensor, torch.nn.Parameter, torch.dtype, bump, samples


def values_of(tensor: Any) -> Array:
    """Its own memory, unless it is a view that negates or conjugates on reading."""
    return as_array(tensor.detach().resolve_conj().resolve_neg())


def memory_of(tensor: Any) -> Array:
    """Never a copy, so the elements may lack a pending negation or conjugation."""
    tensor = tensor.detach()
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return as_array(sys.modules["torch"]._neg_view(tensor) if tensor.is_neg() else tensor)


def why_unwritable(tensor: Any) -> str | None:
    if tensor.is_neg() or tensor.is_conj():
        bit, cure = (
            ("negative", "resolve_neg") if tensor.is_neg() else ("conjugate", "resolve_conj")
        )
        return f"is a view with the {bit} bit set, which cannot be written in place; use {cure}()"
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        return (
            "requires grad, but autograd cannot record this write; "
            "use detach(), or call under torch.no_grad()"
        )
    return None


def mark_written(values: Iterable[Any]) -> None:
    """Bumps the version of each torch tensor among these values or lists of them, so that autograd
    refuses to use one that it saved earlier."""
    for value in values:
        if isinstance(value, list | tuple):
            mark_written(value)
        elif is_torch_tensor(value) and not value.is_inference():  # which has no version
            sys.modules["torch"].autograd.graph.increment_version(value)


def as_array(tensor: Any) -> Array:
    """Not by DLPack: NumPy's has no bfloat16, and in NumPy 2.1 gives read-only arrays."""
    torch = sys.modules["torch"]
    for name in NOT_IN_NUMPY:
        if tensor.dtype is getattr(torch, name):
            bits = tensor.view(getattr(torch, f"int{DTYPES[name].bits}"))
            return np.asarray(bits.numpy()).view(NUMPY_DTYPES[name])
    return np.asarray(tensor.numpy())


def as_tensor(array: Array) -> Any:
    """On the array's own memory, with its strides."""
    torch = sys.modules["torch"]
    if not is_from_ml_dtypes(array.dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def as_result(array: Array) -> Any:
    """PyTorch has no read-only tensors and no negative strides, so those are copied."""
    is_usable = array.flags.writeable and min(array.strides, default=0) >= 0
    return as_tensor(array if is_usable else array.copy())
