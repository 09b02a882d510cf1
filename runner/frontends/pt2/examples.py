"""The inputs that a model was exported with, and those that PyTorch took to be one tensor."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import as_array, memory_behind
from opforge.core.errors import OpError

from .archive import Archive, reading
from .exported import Exported
from .graph import Ref
from .nesting import Misfit
from .pickles import NotAllowed, unpickle


def saved_examples(exported: Exported) -> dict[str, Array]:
    """In place, and one object for one tensor. Raises NotAllowed if that would take code."""
    archive, takes, sizes = exported.archive, exported.takes, exported.sizes
    member = f"data/sample_inputs/{exported.name}.pt"
    with reading(archive.name):
        if member not in archive or archive.is_empty(member):
            return {}
        args, kwargs = unpickle(Archive(f"{archive.name}: {member}", archive.read(member)))
        try:
            leaves = takes.flatten(dict(zip(takes.keys, args, strict=False)) | kwargs, "")
        except Misfit:
            raise NotAllowed("a class of the model's own") from None
    found = {}
    for given, leaf in zip(exported.given, leaves, strict=True):
        if isinstance(given, Ref) and isinstance(leaf, np.ndarray):
            wanted = sizes.forms[given.name].dtype, sizes.traced[given.name]
            if (leaf.dtype.name, leaf.shape) == wanted:
                found[given.name] = leaf
    return found


@dataclass(frozen=True)
class Merged:
    """Inputs that had one tensor as their example. The graph uses one of them for all."""

    used: str
    dropped: tuple[str, ...]

    def require_alike(self, title: str, given: Mapping[str, Any], is_written: bool) -> None:
        """A write through one would show in the others, so then equal values are not enough."""
        kept = given[self.used]
        for name in self.dropped:
            if _place(given[name]) == _place(kept):
                continue
            ours, theirs = (_bits(as_array(title, n, given[n], False)) for n in (self.used, name))
            if is_written or ours != theirs:
                how = "are separate tensors" if ours == theirs else "differ"
                raise OpError(f"{title}: {name} and {self.used} {how}, but {self}")

    def __str__(self) -> str:
        return (
            f"the model was exported with one tensor as the example for "
            f"{', '.join(self.dropped)} and {self.used}, so its graph uses only {self.used}; "
            "export it with a separate tensor for each input, such as (x, x.clone())"
        )


def merged_inputs(exported: Exported) -> list[Merged]:
    """Only the examples tell a dropped input from one that the module never used."""
    graph = exported.graph
    used = {*exported.mutations, *graph.used()}
    names = [name for name in exported.sizes.forms if name in graph.forms]
    if used.issuperset(names) or used.isdisjoint(names):
        return []
    try:
        examples = saved_examples(exported)
    except NotAllowed:
        return []
    by_tensor = collections.defaultdict(list)
    for name, example in examples.items():
        by_tensor[id(example)].append(name)
    return [merged for group in by_tensor.values() if (merged := _merged(group, used))]


def _merged(group: Sequence[str], used: set[str]) -> Merged | None:
    kept, dropped = [n for n in group if n in used], tuple(n for n in group if n not in used)
    return Merged(kept[-1], dropped) if kept and dropped else None


def _place(value: Any) -> tuple[object, ...]:
    array = memory_behind(value)
    bits = (getattr(value, bit, bool)() for bit in ("is_neg", "is_conj"))
    return array.ctypes.data, array.dtype, array.shape, array.strides, *bits


def _bits(array: Array) -> tuple[object, ...]:
    return array.shape, array.tobytes()
