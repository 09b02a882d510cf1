"""The arguments of templates/c/host/engine/attention.c."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.layout import Layout
from opforge.core.schedule import Attention
from opforge.core.schema import Kind

from .build import C_FOLDER, Library

TEMPLATE = "c/host/engine/attention_formula.c.j2"


def routine(node: Attention, flags: tuple[str, ...]) -> Library:
    """Products of words are compiled only for those who can use them."""
    has_bfloat16 = "bfloat16" in (node.keys.dtype, node.values.dtype)
    define = f"-DATTENTION_BFLOAT16={int(has_bfloat16)}"
    return Library(C_FOLDER / "host" / "engine" / "attention.c", flags, (define,))


def arguments(node: Attention, formula: int) -> list[tuple[Kind, Any]]:
    """`formula` is the address of its `attention_formula`."""
    heads = range(len(node.out.shape) - 2)
    shared = [d for d in heads if not (node.keys.strides[d] or node.values.strides[d])]
    order = [*(d for d in heads if d not in shared), *shared, len(heads), len(heads) + 1]
    uniforms = np.array([*dict(node.scores.uniforms).values(), 0], np.float32)
    tensors = node.out, node.queries, node.keys, node.values
    return [
        *((Kind.TENSOR, layout.permuted(order)) for layout in tensors),
        (Kind.TENSORS, [layout.permuted(order) for layout in node.operands()]),
        (Kind.INT, formula),
        (Kind.TENSOR, Layout.of(uniforms)),
        *((Kind.FLOAT, factor) for factor in node.factors),
        (Kind.INT, dtypes.CODES[node.rounded_to]),
        (Kind.BOOL, node.is_guarded),
        (Kind.INT, math.prod(node.out.shape[d] for d in shared)),
        (Kind.BOOL, node.reads_cache),
    ]
