"""Rewrites a quantized graph so that its ONNX is what the engines' own quantizers would write.

They use their integer kernels only for that form. Given PyTorch's steps as they stand, they would
dequantize the weights and compute in float.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from opforge.core.errors import Unsupported

from . import onnx_calls
from .fx_graphs import (
    call_before,
    calls,
    is_weight,
    op_of,
    operands,
    rebuilt,
    replace,
    replace_call,
    torch,
)
from .onnx_activations import CONVOLUTIONS, DEQUANTIZE, QUANTIZE, TOP, keep_in_integers

_RESHAPES = ("view", "reshape", "_unsafe_view")
_INT4_GROUPS = (16, 32, 64, 128, 256)  # the sizes that MatMulNBits takes
_numbers = itertools.count()  # for the names of new weights


class _Weight(NamedTuple):
    levels: Any
    scales: Any  # this and the next have an element for each output channel
    zeros: Any


def chooses_scales(module: Any) -> bool:
    return bool(calls(module, "choose_qparams.tensor", "choose_qparams_affine"))


def in_onnx_form(module: Any, leaves_activations: bool) -> Any:
    """`leaves_activations` is for an engine that quantizes a linear layer's input by itself."""
    _evaluate_on_weights(module, "quantize_")
    _restore_linears(module)
    keep_in_integers(module)
    for product in calls(module, "linear", *CONVOLUTIONS):
        if op_of(operands(product)[1]) == "dequantize_affine":
            _in_int4(module, product)
        else:
            _in_int8(module, product, leaves_activations)
    for dequantize in calls(module, f"{DEQUANTIZE}.tensor"):
        if (value := _dynamically_quantized(dequantize)) is not None:
            replace_call(dequantize, onnx_calls.dynamic_round_trip, value)
    module = rebuilt(module)
    if calls(module, "quantize_affine"):
        raise Unsupported("its quantization of activations has no ONNX form that is run in int8")
    _evaluate_on_weights(module, "dequantize_")  # or an embedding would be, on every run
    return rebuilt(module)


def activation_group(module: Any) -> int:
    """For a module in ONNX form. OpenVINO is faster with larger groups, but computes a layer in
    float if they do not divide its depth, or the groups of its weights."""
    depths = []
    for node in module.graph.nodes:
        if node.target is onnx_calls.compressed_linear:
            depths.append(len(_value(module, node.args[1])))
        elif node.target is onnx_calls.int4_linear:
            depths.append(2 * _value(module, node.args[1]).shape[-1])
    return math.gcd(128, *(depth for depth in depths if depth % 16 == 0))


def _weight_node(module: Any, before: Any, tensor: Any) -> Any:
    name = f"converted_{next(_numbers)}"
    module.register_buffer(name, tensor.contiguous())
    with module.graph.inserting_before(before):
        return module.graph.get_attr(name)


def _value(module: Any, operand: Any) -> Any:
    return getattr(module, operand.target) if is_weight(operand) else operand


def _evaluate_on_weights(module: Any, kind: str) -> None:
    for node in list(module.graph.nodes):
        if op_of(node).startswith(kind) and all(map(is_weight, node.all_input_nodes)):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: _value(module, n))
            replace(node, _weight_node(module, node, node.target(*args, **kwargs)))


def _restore_linears(module: Any) -> None:
    """Core ATen spells one as the product with a transposed weight."""
    for node in calls(module, "mm", "addmm"):
        given = operands(node)
        bias, x, right, *factors = given if op_of(node) == "addmm" else [None, *given]
        is_transposed = op_of(right) == "permute" and list(operands(right)[1]) == [1, 0]
        if is_transposed and set(factors) <= {1} and "dequantize" in op_of(operands(right)[0]):
            replace_call(node, torch.ops.aten.linear.default, x, operands(right)[0], bias)


def _behind(node: Any, ops: tuple[str, ...]) -> Any:
    while op_of(node) in ops:
        node = operands(node)[0]
    return node


def _bypassed(node: Any, source: Any, value: Any) -> Any:
    """`value`, reshaped as `source` is on its way to `node`."""
    if node is source:
        return value
    inner, shape = operands(node)
    return call_before(node, torch.reshape, _bypassed(inner, source, value), shape)


def _weight_of(module: Any, node: Any) -> _Weight | None:
    if (op := op_of(node)) not in (DEQUANTIZE, "dequantize_per_channel"):
        return None
    if not all(map(is_weight, node.all_input_nodes)):
        return None
    levels, scales, zeros, axis = (_value(module, each) for each in operands(node)[:4])
    if levels.dtype not in (torch.int8, torch.uint8) or (op != DEQUANTIZE and axis != 0):
        return None
    scales = torch.as_tensor(scales, dtype=torch.float32).reshape(-1)
    zeros = torch.as_tensor(0 if zeros is None else zeros).to(levels.dtype).reshape(-1)
    return _Weight(levels, scales.expand(len(levels)), zeros.expand(len(levels)))


def _in_int8(module: Any, product: Any, leaves_activations: bool) -> None:
    x, dequantized, bias, *geometry = operands(product)
    is_transposed = op_of(product) == "convolution" and geometry[3]
    if is_transposed or (weight := _weight_of(module, dequantized)) is None:
        return

    def stored(*tensors: Any) -> list[Any]:
        return [_weight_node(module, product, tensor) for tensor in tensors]

    function: Any
    is_linear = op_of(product) == "linear"
    source = _behind(x, _RESHAPES if is_linear else ("constant_pad_nd",))
    if is_linear and (value := _dynamically_quantized(source)) is not None:
        (levels, scales, zeros), function = weight, onnx_calls.integer_linear
        if leaves_activations:
            levels, zeros, function = (
                _unsigned(levels),
                _unsigned(zeros),
                onnx_calls.compressed_linear,
            )
        value = _bypassed(x, source, value)
        replace_call(product, function, value, *stored(levels.T, scales, zeros), bias)
    elif op_of(source) == DEQUANTIZE:
        if is_weight(bias):
            steps = weight.scales * operands(source)[1]
            sums = (_value(module, bias).double() / steps).round()
            if sums.abs().max() < 2**31:
                bias = call_before(product, onnx_calls.per_channel, *stored(sums.int(), steps))
        dequantized = call_before(product, onnx_calls.per_channel, *stored(*weight))
        function = onnx_calls.gemm if is_linear else product.target
        replace_call(product, function, x, dequantized, bias, *geometry)


def _unsigned(levels: Any) -> Any:
    return levels if levels.dtype == torch.uint8 else levels.view(torch.uint8) ^ 128


def _in_int4(module: Any, product: Any) -> None:
    x, dequantized, bias, *_ = operands(product)
    levels, block, scales, zeros, _, *ends = (_value(module, a) for a in operands(dequantized)[:7])
    is_stored = op_of(product) == "linear" and all(map(is_weight, dequantized.all_input_nodes))
    is_grouped = is_stored and block[0] == 1 and block[1] in _INT4_GROUPS
    if not is_grouped or ends != [-8, 7] or (zeros is not None and zeros.any()):
        raise Unsupported("of torchao's weights, only symmetric int4 groups have an ONNX form")
    source = _behind(x, _RESHAPES)
    quantize = operands(source)[0] if op_of(source) == "dequantize_affine" else None
    if in_int8 := op_of(quantize) == "quantize_affine":
        x = _bypassed(x, source, operands(quantize)[0])
    nibbles = (levels + 8).to(torch.uint8).reshape(len(levels), -1, block[1])
    tensors = nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales.reshape(-1)
    stored = [_weight_node(module, product, tensor) for tensor in tensors]
    replace_call(product, onnx_calls.int4_linear, x, *stored, bias, in_int8)


def _dynamically_quantized(dequantize: Any) -> Any:
    """The value whose round trip it is, if that is through 256 levels that span the value."""
    if op_of(dequantize) != f"{DEQUANTIZE}.tensor":
        return None
    if op_of(quantize := operands(dequantize)[0]) != f"{QUANTIZE}.tensor":
        return None
    value, scale, _, low, high, _ = operands(quantize)
    is_chosen = any(op_of(each) == "choose_qparams.tensor" for each in scale.all_input_nodes)
    return value if is_chosen and high - low == TOP else None
