"""Carries calls to PyTorch and their answers back, for the checker and the benchmarks."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.torch_tensors import as_array, as_tensor

from .call import Call
from .quantized_calls import import_definition, is_written_in_python

if TYPE_CHECKING:
    from opforge.runner.frontends.pt2.model import Model

_LIBRARIES = {"fbgemm": "fbgemm_gpu", "llama": "executorch.extension.llm.custom_ops.custom_ops"}
_ONLY_OURS = ("seed", "pin_memory")  # we ignore the second, for which it would need an accelerator
# Ops with an `output_mask`, and an argument that has the dtype of their parameters' gradients.
_MASKED_GRADIENTS = {
    "aten::convolution_backward": 0,
    "aten::native_layer_norm_backward": 3,
    "aten::native_group_norm_backward": 2,
}


def start_torch(threads: int) -> Any:
    """For a process that only times PyTorch: it is left in inference mode."""
    torch = importlib.import_module("torch")
    torch.set_num_threads(threads)
    _inference_mode(torch)
    return torch


@functools.cache
def _inference_mode(torch: Any) -> Any:
    """Entered once, and held for the life of this process."""
    mode = torch.inference_mode()
    mode.__enter__()
    return mode


def exact_overload(torch: Any, op: str) -> Any:
    """The `torch.ops` function of a qualified name, or None."""
    import_definition(op)
    namespace, _, name = op.partition("::")
    stem, _, overload = name.partition(".")
    if (module := _LIBRARIES.get(namespace)) and importlib.util.find_spec(module.partition(".")[0]):
        importlib.import_module(module)
    packet = getattr(getattr(torch.ops, namespace), stem, None)
    return getattr(packet, overload or "default", None)


def torch_function(torch: Any, op: str) -> Any:
    """The function that computes what our op does, or None."""
    return _split_into if op == "aten::split_with_sizes_copy.out" else exact_overload(torch, op)


def eager_model(torch: Any, model: Model) -> Any:
    """The model as a GraphModule. Beyond ATen, it may call only the quantization ops."""
    allowed = set(filter(is_written_in_python, model.catalog.names))
    return model.in_torch(lambda op: exact_overload(torch, op) if op in allowed else None)


def imported_call(call: Call, convert: Callable[[Any], Any]) -> Call:
    """With each argument converted, and without those that mean something to us alone."""
    kwargs = {name: value for name, value in call.kwargs.items() if name not in _ONLY_OURS}
    if call.name.startswith("aten::_fft_"):  # its callers make the dims non-negative
        signal, dims, *rest = call.args
        dims = [dim + np.ndim(signal) * (dim < 0) for dim in dims]
        call = replace(call, args=(signal, dims, *rest))
    return replace(call, kwargs=kwargs).converted(convert)


def as_torch(torch: Any, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # Cloned into PyTorch's own memory, which is aligned as its kernels like it.
        bits = value.copy() if value.dtype.kind == "c" else value.copy().view(f"i{value.itemsize}")
        return torch.from_numpy(bits).clone().view(getattr(torch, value.dtype.name))
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if isinstance(value, str):
        constant = vars(torch).get(value)
        return constant if isinstance(constant, torch.layout | torch.memory_format) else value
    return value


def can_share(array: Array) -> bool:
    """PyTorch has no negative strides, and no elements that are out of line."""
    is_whole = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    return is_whole and array.ctypes.data % array.itemsize == 0


def sharing_torch(torch: Any, array: Array) -> Any:
    """A tensor on the array's own memory, with its strides."""
    if array.flags.writeable:
        return as_tensor(array)
    with warnings.catch_warnings(action="ignore"):  # that it has no read-only tensors
        return as_tensor(array)


@contextlib.contextmanager
def lent_to_torch(torch: Any, arguments: dict[str, Any], device: str) -> Iterator[dict[str, Any]]:
    """Arrays become tensors on the same memory. What is written to a copy is copied back."""
    copies: list[tuple[Array, Any]] = []

    def lent(value: Any) -> Any:
        if isinstance(value, list):
            return [lent(item) for item in value]
        if not isinstance(value, np.ndarray):
            return as_torch(torch, value)
        if device == "cpu" and can_share(value):
            return sharing_torch(torch, value)
        copies.append((value, sharing_torch(torch, value.copy(order="K")).to(device)))
        return copies[-1][1]

    try:
        yield {name: lent(value) for name, value in arguments.items()}
    finally:
        for array, tensor in copies:
            if array.flags.writeable and tensor.shape == array.shape:
                array[...] = as_array(tensor.cpu())


def _split_into(tensor: Any, sizes: list[int], dim: int = 0, *, out: list[Any]) -> list[Any]:
    """PyTorch's own `.out` form resizes the buffers, where ours broadcasts into them."""
    chunks = tensor.split_with_sizes(sizes, dim)
    return [buffer.copy_(chunk) for buffer, chunk in zip(out, chunks, strict=True)]


def as_our_results(call: Call, answer: Any) -> Any:
    """A result that is not wanted is None or anything at all, where ours is empty. Nor do ours
    include an argument."""
    if call.name == "fbgemm::dense_to_jagged":
        return answer[0]
    if call.name == "llama::update_cache":  # an unwritten float32
        return call.args[0].new_zeros(1)
    if call.name.startswith("fbgemm::permute_") and answer[2] is None:
        return *answer[:2], answer[1].new_empty(0)
    if call.name not in _MASKED_GRADIENTS:
        return answer
    saved = call.args[_MASKED_GRADIENTS[call.name]]
    wanted = zip(answer, call.args[-1], (call.args[0], saved, saved), strict=True)
    return [each if is_wanted else like.new_empty(0) for each, is_wanted, like in wanted]
