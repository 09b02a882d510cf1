"""The ranges that a model's assertions give its integer inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opforge.core import dtypes
from opforge.core.graph import Graph, Step
from opforge.core.tensor import Tensor

from ..ir.value import Bounds

_RESHAPES = ("view_copy", "squeeze_copy", "unsqueeze_copy", "alias_copy", "clone")
_OPPOSITES = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}


def asserted_ranges(program: Graph) -> dict[Tensor, Bounds]:
    """Of the inputs whose every element must lie between two constants."""
    written, found = program.written(), dict[Tensor, tuple[int | None, int | None]]()
    steady = (step for step in program.steps if written.isdisjoint(step.plan.outputs))
    makers = {tensor: step for step in steady for tensor in step.plan.outputs}
    first_write = next((n for n, step in enumerate(program.steps) if step.writes()), None)
    for step in program.steps[:first_write]:
        for condition in step.reads() if step.assertion is not None else ():
            for tensor, test, limit in _limits(condition, True, makers):
                low, high = found.get(tensor, (None, None))
                if test in ("ge", "gt"):
                    low = max(n for n in (low, limit + (test == "gt")) if n is not None)
                else:
                    high = min(n for n in (high, limit - (test == "lt")) if n is not None)
                found[tensor] = low, high
    return {
        tensor: (low, high)
        for tensor, (low, high) in found.items()
        if tensor in program.inputs and low is not None and high is not None and low <= high
    }


def _limits(
    condition: Tensor, truth: bool, makers: dict[Tensor, Step]
) -> Iterator[tuple[Tensor, str, int]]:
    """What follows if every element of the condition has that truth."""
    if condition.dtype != "bool" or not (step := makers.get(_source(condition, makers))):
        return
    name = _name(step)
    if name in ("logical_not", "bitwise_not"):
        yield from _limits(step.arguments["self"], not truth, makers)
    elif name in (("logical_and", "bitwise_and") if truth else ("logical_or", "bitwise_or", "any")):
        for operand in step.reads() if condition.numel else ():
            yield from _limits(operand, truth, makers)
    elif name in _OPPOSITES and isinstance(subject := step.arguments["self"], Tensor):
        limit, subject = _number(step.arguments["other"], makers), _source(subject, makers)
        if type(limit) is int and subject.dtype in dtypes.INTEGERS:
            yield subject, name if truth else _OPPOSITES[name], limit


def _source(tensor: Tensor, makers: dict[Tensor, Step]) -> Tensor:
    """The earliest value with the same elements."""
    while step := makers.get(tensor):
        is_widened = _name(step) == "_to_copy" and tensor.dtype == "int64"
        if _name(step) not in _RESHAPES and not is_widened:
            break
        tensor = step.arguments["self"]
    return tensor


def _number(operand: Any, makers: dict[Tensor, Step]) -> Any:
    step = makers.get(operand) if isinstance(operand, Tensor) else None
    return step.arguments["s"] if step and _name(step) == "scalar_tensor" else operand


def _name(step: Step) -> str:
    return step.op.schema.name.removeprefix("aten::").partition(".")[0]
