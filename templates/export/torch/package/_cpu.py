"""Registers the kernels with PyTorch's dispatcher."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _binding
from ._autograd import autograd_kernel, define_refusal, new_seed
from ._fakes import check_call, fake_for
from ._gpu_ops import LACKING
from ._op import Op, library, name_is_taken
from ._overlap import separate
from ._rules import checks, dtypes
from ._rules.schema import Kind

# From a value for each parameter to the new tensors.
Run = Callable[[list[Any]], Sequence[torch.Tensor]]
# What csrc/binding.c calls each kind of parameter.
_LETTERS = {
    Kind.BOOL: b"b",
    Kind.INT: b"i",
    Kind.FLOAT: b"f",
    Kind.SCALAR: b"n",
    Kind.STR: b"s",
    Kind.DTYPE: b"d",
    Kind.TENSOR: b"t",
    Kind.INTS: b"I",
    Kind.FLOATS: b"F",
    Kind.TENSORS: b"T",
}


class _Refusal(Exception):
    """The position of the argument at fault, or -1, and the cause."""


def register(ops: Sequence[Op]) -> None:
    dtype_objects = tuple(getattr(torch, name) for name in dtypes.ITEM_SIZE)
    _binding.start(dtype_objects, _allocator(), _Refusal, _parallel_for())
    define_refusal()
    for number, op in enumerate(ops):
        op.define(fake_for(op))
        namespace, _, name = op.name.partition("::")
        # A call with no tensor has no device to be dispatched by.
        has_tensor = any(p.kind is Kind.TENSOR and not p.optional for p in op.schema.params)
        key = "CPU" if has_tensor else "CompositeExplicitAutograd"
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name, key):
            raise name_is_taken(op.name)
        kernel = _kernel(op, _in_c(number, op))
        library(namespace).impl(name, kernel, key)
        library(namespace).impl(name, _kernel(op, _in_triton(op)), "CUDA")  # AMD's GPUs too
        library(namespace).impl(name, autograd_kernel(op, kernel), "Autograd", with_keyset=True)


def _allocator() -> Callable[..., torch.Tensor]:
    """The one that compiled graphs use skips the dispatcher."""

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    return getattr(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)


def _parallel_for() -> int:
    """PyTorch's own threads, through its stable C interface. A second pool would fight them."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    return ctypes.cast(function, ctypes.c_void_p).value


def _in_c(number: int, op: Op) -> Run:
    params = op.schema.params
    kinds = b"".join(_LETTERS[param.kind] for param in params)

    def run(values: list[Any]) -> Sequence[torch.Tensor]:
        try:
            return _binding.run(number, kinds, values, torch.get_num_threads())
        except _Refusal as refusal:
            position, cause = refusal.args
            raise op.error(f"{params[position].name} {cause}" if position >= 0 else cause) from None

    return run


def _in_triton(op: Op) -> Run:
    def run(values: list[Any]) -> Sequence[torch.Tensor]:
        try:
            check_call(op, values)
        except checks.Refusal as refusal:
            raise op.error(refusal) from None
        if why := LACKING.get(op.schema.name):
            raise NotImplementedError(f"{op.name} takes CPU tensors only: {why}")
        try:
            from . import _gpu
        except ModuleNotFoundError as error:
            cause = f"{op.name} needs {error.name} for GPU tensors"
            raise ImportError(f"{cause}; install {__package__} with its extra [triton]") from None
        return _gpu.run(op, values)

    return run


def _kernel(op: Op, run: Run) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        values = op.values(args, kwargs)
        if op.is_random and values[op.positions["seed"]] is None:
            values[op.positions["seed"]] = new_seed()
        if op.writes:
            values = separate(op, values)
        results = run(values)
        if op.writes:
            written = [tensor for param, tensor in op.tensors(values) if param.mutable]
            torch.autograd.graph.increment_version(written)
        return op.returned(results)

    return kernel
