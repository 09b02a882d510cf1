"""Fake functions: the results of a call, without their values."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _symbolic
from ._op import Op
from ._rules import checks, dtypes
from ._rules.refusals import FLOAT8_IS_STORED, NoData
from ._rules.schema import MAX_RANK, Kind, Param


class _NoExample(Exception):
    """A size depends on data, so only the kernel can check the call."""


def fake_for(op: Op) -> Callable[..., Any]:
    def fake(*args: Any, **kwargs: Any) -> Any:
        values = op.values(args, kwargs)
        try:
            check_call(op, values)
            return op.returned([] if op.returns_nothing else _results(op, values))
        except checks.Refusal as refusal:
            raise op.error(refusal) from None

    return fake


def check_call(op: Op, values: Sequence[Any]) -> None:
    """On the sizes of the example, which adds no guard. The kernel checks every call again."""
    tensors = [*op.tensors(values)]
    for param, tensor in tensors:
        if tensor.device != (device := tensors[0][1].device):
            places = f"{tensors[0][0].name} is on {device}, but {param.name} is on {tensor.device}"
            raise checks.Refusal(places)
    given = [(param, _name(tensor.dtype)) for param, tensor in tensors]
    pairs = zip(op.schema.params, values, strict=True)
    given += [(p, _name(value)) for p, value in pairs if p.kind is Kind.DTYPE and value is not None]
    for param, dtype in given:
        if dtype in dtypes.FLOAT8 and not param.takes_float8:
            raise checks.Refusal(f"{param.name} is {dtype}, {FLOAT8_IS_STORED}")
        if dtype not in (*dtypes.CONVERTIBLE, *param.dtypes):
            raise checks.Refusal(f"{param.name} is {dtype}, which no kernel takes")
    for param, tensor in tensors:
        if tensor.dim() > MAX_RANK:
            cause = f"has {tensor.dim()} dims, but the limit is rank {MAX_RANK}"
            raise checks.Refusal(f"{param.name} {cause}")
    with contextlib.suppress(_NoExample, NoData):
        op.checks.plan(checks.Plan(has_data=False), arguments_of(op, values, _example))
    for param, dtype in given:
        if dtype not in op.dtypes.get(param.name, [dtype]):
            raise checks.Refusal(f"{param.name} needs {dtype}, which was not exported")


def _results(op: Op, values: Sequence[Any]) -> list[torch.Tensor]:
    shapes = importlib.import_module(f"._shapes.{op.module}", __package__)
    plan = _symbolic.Plan()
    shapes.plan(plan, arguments_of(op, values))
    if op.schema.shapes_read_data:
        _symbolic.rename_unknown_sizes(plan.outputs, values)
    if op.schema.trimmed:
        named = dict(zip(op.schema.results, plan.outputs, strict=True))
        _symbolic.trim([named[name] for name in op.schema.trimmed])
    device = next((tensor.device for _, tensor in op.tensors(values)), "cpu")
    return [
        torch.empty_permuted(
            result.shape, result.dim_order, dtype=getattr(torch, result.dtype), device=device
        )
        for result in plan.outputs
    ]


def arguments_of(
    op: Op, values: Sequence[Any], number: Callable[[Any], Any] = lambda number: number
) -> dict[str, Any]:
    """As the rules take them. Each number, sizes too, passes through `number`."""

    def described(param: Param, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [checks.ABSENT if item is None else described(param, item) for item in value]
        if isinstance(value, torch.Tensor):
            shape, strides = [*map(number, value.shape)], [*map(number, value.stride())]
            return checks.Tensor(shape, _name(value.dtype), strides, param.name)
        if value is None:
            return 0 if param.is_seed else None
        if param.kind in (Kind.DTYPE, Kind.STR):
            return _name(value)
        return int(value) if param.truths else number(value)

    return {p.name: described(p, value) for p, value in zip(op.schema.params, values, strict=True)}


def _name(value: object) -> str:
    """Of a dtype, layout, device or memory format."""
    return value if isinstance(value, str) else str(value).removeprefix("torch.")


def _example(number: Any) -> Any:
    if not _symbolic.is_symbolic(number):
        return number
    if number.node.hint is None:
        raise _NoExample
    return number.node.pytype(number.node.hint)
