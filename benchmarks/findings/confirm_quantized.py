"""Confirms what docs/findings.md says of PyTorch's and torchao's quantized ops, without opforge.

python benchmarks/findings/confirm_quantized.py [WORD...]
"""

from __future__ import annotations

import importlib
from typing import Any

from confirming import Calls, confirm_calls, torch

importlib.import_module("torch.ao.quantization.fx._decomposed")
importlib.import_module("torchao.quantization.quant_primitives")
decomposed, torchao = torch.ops.quantized_decomposed, torch.ops.torchao
tensor, ones = torch.tensor, torch.ones
i8, i16, i32 = torch.int8, torch.int16, torch.int32

SQUARE = tensor([[1, 2], [3, 4]], dtype=i8)
EXPANDED = SQUARE[:1].expand(2, 2)
SCALES = tensor([1.0, 9, 2, 9])[::2]
INFINITY = tensor([torch.inf])


def scaled_sums(scales: Any) -> Any:
    return torch._weight_int8pack_mm(ones(1, 16), ones(2, 16, dtype=i8), scales)


def short_row_product(dtype: Any) -> Any:
    """The operands are the starts of longer tensors, so what lies past them is known."""
    row, weight = ones(8, 4, dtype=dtype)[:1], ones(8, 4, dtype=i8)[:1]
    return torch._weight_int8pack_mm(row, weight, ones(1, dtype=dtype)).float()


def dequantized(zero_dtype: Any) -> Any:
    levels, zeros = tensor([[127]], dtype=i8), tensor([-128], dtype=zero_dtype)
    return decomposed.dequantize_per_channel(levels, ones(1), zeros, 0, -128, 127, i8)


def affine(x: Any, zero_point: Any) -> Any:
    return torchao.quantize_affine(x, [1], torch.ones_like(x), zero_point, i16)


CALLS: Calls = {
    "_int_mm of an expanded operand": (
        lambda: torch._int_mm(EXPANDED, SQUARE),
        lambda: torch._int_mm(EXPANDED.contiguous(), SQUARE),
    ),
    "_weight_int8pack_mm of a short row": (
        lambda: short_row_product(torch.bfloat16),
        lambda: short_row_product(torch.float32),
    ),
    "_weight_int8pack_mm with strided scales": (
        lambda: scaled_sums(SCALES),
        lambda: scaled_sums(SCALES.contiguous()),
    ),
    "dequantizing with an int8 zero point": (lambda: dequantized(i8), lambda: dequantized(i32)),
    "saturating in int32": (
        lambda: decomposed.quantize_per_tensor(tensor([3e9]), 1.0, 0, -(2**31), 2**31 - 1, i32),
        lambda: tensor([2**31 - 1], dtype=i32),
    ),
    "saturating float16 in int16": (
        lambda: affine(tensor([4e4]).half(), tensor([0])),
        lambda: affine(tensor([4e4]), tensor([0])),
    ),
    "fake quantizing infinity": (
        lambda: torch.fake_quantize_per_channel_affine(
            INFINITY, ones(1), tensor([0], dtype=i32), 0, -128, 127
        ),
        lambda: torch.fake_quantize_per_tensor_affine(INFINITY, 1.0, 0, -128, 127),
    ),
    "quantize_affine with no zero point": (
        lambda: affine(tensor([3.0]), None),
        lambda: affine(tensor([3.0]), tensor([0])),
    ),
}

if __name__ == "__main__":
    confirm_calls(CALLS)
