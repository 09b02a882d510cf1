"""How a node's dtypes are brought to those that the file records.

`torch.autocast` converts an op's operands, and a graph shows only the results' dtypes: with no
mark at all if it was exported inside `autocast`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from opforge.core import dtypes

from .graph import Form, Node

CAST_BY_AUTOCAST = ("float16", "bfloat16", "float32")


def autocast_dtype(node: Node, forms: Mapping[str, Form], used: Collection[object]) -> str | None:
    """The dtype that autocast would have given the operands to get the results that are `used`.
    None if they have it already, or autocast cannot have been at work."""
    if not node.op.startswith("aten::") or node.arguments.get("dtype") is not None:
        return None
    results = _floats(forms, (name for name in node.results if name in used))
    widest = max(results, key=dtypes.ITEM_SIZE.__getitem__, default=None)
    return widest if set(_floats(forms, node.reads())) - {widest} else None


def only_rounds(ours: str, recorded: str) -> bool:
    """Whether a result has all the digits of the recorded one, and more."""
    are_floats = ours in dtypes.FLOATS and recorded in dtypes.FLOATS
    return are_floats and dtypes.ITEM_SIZE[ours] > dtypes.ITEM_SIZE[recorded]


def _floats(forms: Mapping[str, Form], names: Iterable[str | None]) -> list[str]:
    found = (forms[name].dtype for name in names if name and name in forms)
    return [dtype for dtype in found if dtype in CAST_BY_AUTOCAST]
