"""The steps of a `compose` body as Python, from which a graph is made."""

from __future__ import annotations

from .base import Target

STEPS = Target(
    files=lambda op: {f"steps/{op.identifier}.py": "python/steps.py.j2"} if op.composition else {}
)
