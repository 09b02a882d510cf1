"""How to generate valid calls of the built-in ops whose types do not say enough.

A hint is what a user writes under `sample` (docs/cases.md), and may call the registry's `defs`.
Each table's key lists the ops that share a hint. The line and column of a `pick` seed its choices,
so wrapping a line changes the calls that a seed gives.
"""

from __future__ import annotations

import textwrap

from . import (
    attention,
    elementwise,
    fourier,
    indexing,
    matmuls,
    movement,
    quantized,
    reductions,
    sparse,
    statistics,
    windows,
)

_TOPICS = (
    attention,
    elementwise,
    fourier,
    indexing,
    matmuls,
    movement,
    quantized,
    reductions,
    sparse,
    statistics,
    windows,
)

HINTS = {
    name if "::" in name else f"aten::{name}": textwrap.dedent(hint).strip()
    for topic in _TOPICS
    for names, hint in topic.HINTS.items()
    for name in names.split()
}
