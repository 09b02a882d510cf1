"""Which calls each built-in op takes, said a second time and apart from the registry.

A reference keeps a wrong formula from agreeing with itself, and a domain does that for the rules
and the types. It is called with every argument by position, and says what it `need`s. It knows
nothing of opforge's limits, such as 16 dims and 64-bit sizes.
"""

from __future__ import annotations

from . import (
    attention,
    elementwise,
    fourier,
    indexing,
    layers,
    movement,
    quantized,
    reductions,
    sparse,
    statistics,
)
from .terms import DOMAINS, Outside

__all__ = [
    "DOMAINS",
    "Outside",
    "attention",
    "elementwise",
    "fourier",
    "indexing",
    "layers",
    "movement",
    "quantized",
    "reductions",
    "sparse",
    "statistics",
]
