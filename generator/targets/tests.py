"""The pytest file."""

from __future__ import annotations

from ..model import AnalysedOp
from ..rules import ir
from .base import Target


def _can_refuse(op: AnalysedOp) -> bool:
    """Whether the entry has a rule of its own, or a type that not every value meets."""
    blocks = [op.rules, op.data_rules, *(function.body for function in op.functions)]
    return any(isinstance(each, ir.Refuse) for block in blocks for each in ir.statements_in(block))


TESTS = Target(
    files=lambda op: {f"tests/test_{op.identifier}.py": "tests/test_op.py.j2"},
    functions={"can_refuse": _can_refuse},
)
