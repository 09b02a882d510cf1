"""How a model's arguments and results nest in tuples, lists and dicts."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .archive import Damage
from .graph import typed

MOST_DEPTH = 100
ABSENT = object()


class Misfit(Exception):
    """A value does not nest as the model's did."""


@dataclass(frozen=True)
class Tree:
    kind: str  # leaf, tuple, list, dict or namedtuple; another class is read as a dict or a tuple
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    unset: tuple[str, ...] = ()  # a dataclass's fields that were None

    def paths(self) -> Iterator[tuple[Any, ...]]:
        """The keys that lead to each leaf."""
        if self.kind == "leaf":
            yield ()
        for key, child in zip(self.keys, self.children, strict=True):
            yield from ((key, *rest) for rest in child.paths())

    def flatten(self, value: Any, name: str) -> list[Any]:
        if self.kind == "leaf":
            return [value]
        if value is ABSENT:
            return [ABSENT for _ in self.paths()]
        if isinstance(value, Mapping) and set(value) == set(self.keys):
            items = [value[key] for key in self.keys]
        elif isinstance(value, list | tuple) and len(value) == len(self.keys):
            items = list(value)
        elif self.kind == "dict" and all(hasattr(value, str(key)) for key in self.keys):
            for key in self.unset:
                if getattr(value, key, None) is not None:
                    raise Misfit(f"{name}.{key} must be None, as it was at export")
            items = [getattr(value, str(key)) for key in self.keys]
        elif self.kind == "dict":
            raise Misfit(f"{name} must be a dict with the keys {', '.join(map(repr, self.keys))}")
        else:
            raise Misfit(f"{name} must be a list or tuple of length {len(self.keys)}")
        parts = zip(self.keys, self.children, items, strict=True)
        return [
            leaf for key, tree, item in parts for leaf in tree.flatten(item, f"{name}[{key!r}]")
        ]

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        items = [child.build(leaves) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        if self.kind == "namedtuple":
            return _named_tuple(self.keys)(*items)
        return items if self.kind == "list" else tuple(items)


@functools.lru_cache(maxsize=64)
def _named_tuple(fields: Sequence[str]) -> Any:
    return collections.namedtuple("Results", fields, rename=True)


def read_tree(text: Any, named_tuples: Any) -> Tree:
    def tree(fields: Any, depth: int) -> Tree:
        if depth > MOST_DEPTH:
            raise Damage(f"its arguments nest more than {MOST_DEPTH} deep (a limit)")
        if (kind := fields["type"]) is None:
            return Tree("leaf")
        children = tuple(tree(child, depth + 1) for child in fields["children_spec"])
        unset: Any = ()
        if kind == "collections.namedtuple":
            keys, kind = named_tuples.get(fields["context"], {}).get("field_names"), "namedtuple"
        elif kind != "builtins.list":
            (keys, unset), kind = _keys(fields["context"]), "dict"
        else:
            return Tree("list", tuple(range(len(children))), children)
        are_keys = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
        if are_keys and len(set(keys)) == len(keys) == len(children):
            return Tree(kind, tuple(keys), children, tuple(map(str, unset)))
        return Tree("tuple", tuple(range(len(children))), children)

    version, root = json.loads(typed(str, text))
    if version != 1:
        raise Damage(f"the nesting of its arguments has the unknown version {version}")
    return tree(root, 0)


def _keys(context: Any) -> tuple[Any, Any]:
    """A dataclass lists its fields that have values, and then those that are None."""
    try:
        keys = json.loads(context) if isinstance(context, str) else context["dict_context"]
    except (ValueError, KeyError, TypeError):
        return None, ()
    match keys:
        case [list(present), list(unset)]:
            return present, unset
        case [list(present), *_]:
            return present, ()
    return keys, ()
