"""Rewrites activations that have fixed scales, so that the ONNX engines keep them in integers:
they are uint8, and nothing stands between a product and the quantization of its result."""

from __future__ import annotations

import math
from typing import Any

from . import onnx_calls
from .fx_graphs import call_before, calls, op_of, operands, replace, replace_call, torch

QUANTIZE, DEQUANTIZE = "quantize_per_tensor", "dequantize_per_tensor"
CONVOLUTIONS = ("conv1d", "conv2d", "convolution")
TOP = 255  # the highest level of an activation


def keep_in_integers(module: Any) -> None:
    for rewrite in (_pad_afterwards, _absorb_clamps):
        for quantize in filter(_is_round_trip, calls(module, QUANTIZE)):
            rewrite(quantize)
    for pool in calls(module, "adaptive_avg_pool2d"):
        x, size = operands(pool)
        if op_of(x) == DEQUANTIZE and set(size) == {1}:
            replace_call(pool, onnx_calls.global_pool, x)


def _is_round_trip(quantize: Any) -> bool:
    """Whether its levels fit a byte, and are only turned back into floats."""
    given = operands(quantize)[1:]
    undone = (op_of(user) == DEQUANTIZE and operands(user)[1:6] == given for user in quantize.users)
    return given[-1] in (torch.int8, torch.uint8) and all(undone)


def _range_of(node: Any) -> tuple[float, float]:
    scale, zero, low, high = operands(node)[1:5]
    return (low - zero) * scale, (high - zero) * scale


def _pad_afterwards(quantize: Any) -> None:
    """Zeros quantize exactly, and the exporter merges a padding into the convolution after it."""
    pad = operands(quantize)[0]
    if op_of(pad) not in ("pad", "constant_pad_nd") or len(pad.users) > 1:
        return
    x, amounts, *how = operands(pad)
    readers = [reader for dequantize in quantize.users for reader in dequantize.users]
    is_zeros = how[:-1] in ([], ["constant"]) and not how[-1]
    if is_zeros and all(op_of(reader) in CONVOLUTIONS for reader in readers):
        replace(pad, x)
        for reader in readers if any(amounts) else ():
            image = operands(reader)[0]
            padded = call_before(reader, torch.ops.aten.constant_pad_nd.default, image, amounts)
            reader.replace_input_with(image, padded)


def _clamp_of(node: Any) -> tuple[Any, float, float] | None:
    """If the node does no more than round a value and keep it in a range around 0: those."""
    if (op := op_of(node)) in ("relu", "relu6"):
        return operands(node)[0], 0, 6 if op == "relu6" else math.inf
    if op in ("hardtanh", "clamp"):
        x, low, high = operands(node)
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        is_fixed = all(isinstance(end, int | float) for end in (low, high))
        return (x, low, high) if is_fixed and low <= 0 < high else None
    if op == DEQUANTIZE and op_of(quantize := operands(node)[0]) == QUANTIZE:
        return (operands(quantize)[0], *_range_of(node)) if len(quantize.users) == 1 else None
    return None


def _absorb_clamps(quantize: Any) -> None:
    """Makes it uint8, and lets its saturation stand for the clamps and round trips just before."""
    (x, scale, *_), (low, high) = operands(quantize), _range_of(quantize)
    while len(x.users) == 1 and (clamp := _clamp_of(x)):
        inner, least, most = clamp
        if x.target._schema.is_mutable and len(inner.users) > 1:
            break
        low, high, source = max(low, least), min(high, most), operands(x)[0]
        replace(x, inner)
        if source is not inner:
            source.graph.erase_node(source)
        x = inner
    if round((high - low) / scale) != TOP and high > low:
        scale = (high - low) / TOP
    levels = (scale, round(-low / scale), 0, TOP, torch.uint8)
    quantize.args, quantize.kwargs = (x, *levels), {}
    for dequantize in list(quantize.users):
        dequantize.args, dequantize.kwargs = (quantize, *levels), {}
    if op_of(x) == DEQUANTIZE and tuple(operands(x)[1:6]) == levels:
        replace(quantize, operands(x)[0])
