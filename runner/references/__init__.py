"""What each op means, in plain NumPy: the oracle of every other backend.

A reference never sees the registry, so that a wrong formula cannot agree with itself. To add one,
put `@reference("name")` on a function in the module for its topic. It is called as the schema
reads, only with valid arguments, and computes in float64 or exactly.
"""

from __future__ import annotations

from importlib import import_module

from .numbers import number_tensor
from .table import REFERENCES, Reference

__all__ = ["TOPICS", "Reference", "find", "number_tensor"]

TOPICS = (
    "elementwise",
    "maths",
    "special",
    "gammas",
    "activations",
    "logic",
    "movement",
    "creation",
    "reductions",
    "norms",
    "matmuls",
    "rearranging",
    "indexing",
    "scattered",
    "backward",
    "ranking",
    "pooling",
    "resampling",
    "distances",
    "noise",
    "scans",
    "bins",
    "fourier",
    "quantized",
    "remap",
    "jagged",
    "rowwise",
    "bags",
    "attention",
)


def find(name: str) -> Reference | None:
    """The reference of a qualified op name, such as "aten::add.Tensor"."""
    for topic in TOPICS:
        if name in REFERENCES:
            break
        import_module(f".{topic}", __name__)
    return REFERENCES.get(name)
