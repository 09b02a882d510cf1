"""Arguments and results that are nested in lists, tuples, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opforge.core.torch_tensors import is_torch_tensor


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_torch_tensor(value)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def children(value: Any) -> dict[str, Any] | None:
    """By what is written after the parent's name. None for a leaf."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{position}]": item for position, item in enumerate(value)}
    if _is_record(value):
        return {f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, name: str) -> dict[str, Any]:
    if (below := children(value)) is None:
        return {name: value}
    return {k: v for step, item in below.items() for k, v in leaves(item, name + step).items()}


def rebuilt(value: Any, name: str, leaf: Callable[[str, Any], Any]) -> Any:
    """In new containers, with what `leaf` gives for each leaf's name and value."""
    if (below := children(value)) is None:
        return leaf(name, value)
    items = [rebuilt(item, name + step, leaf) for step, item in below.items()]
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in zip(value, items, strict=True):
            mapping[key] = item
        return mapping
    if isinstance(value, list | tuple):
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    record = copy.copy(value)
    for step, item in zip(below, items, strict=True):
        object.__setattr__(record, step[1:], item)
    return record


def outline(value: Any) -> str:
    """Such as (tensor, tensor), for messages."""
    if (below := children(value)) is None:
        return "a tensor" if is_tensor(value) else "None" if value is None else type(value).__name__
    if isinstance(value, list | tuple):
        return f"({', '.join(map(outline, value))})"
    return "{" + ", ".join(f"{k.strip('[].')}: {outline(v)}" for k, v in below.items()) + "}"
