"""What PyTorch assumed of a model's sizes when it traced it: their ranges, and its guards."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .archive import Damage
from .arithmetic import Expression, parse
from .graph import Ref, typed
from .nesting import Tree
from .sizes import Condition

_KEY = re.compile(r"""\['([^']*)'\]|\["([^"]*)"\]|\[(-?\d+)\]|\.(\w+)(?![\w(])""")
_INPUT = re.compile(rf"\bL(?P<keys>(?:{_KEY.pattern})+)(?:\.size\(\)\[(?P<dim>\d+)\])?")
_ON_STORAGE = re.compile(r"\.(stride|storage_offset)\(\)")


def read_ranges(constraints: Mapping[str, Any]) -> Iterator[Condition]:
    for text, limits in constraints.items():
        size = parse(text)
        low, high = limits["min_val"], limits["max_val"]
        # PyTorch traces as if no size were 0 or 1, records that, and still accepts them.
        if low is not None and typed(int, low) > 2:
            yield Condition(Expression(("Ge", size.term, low), size.symbols), f"{text} >= {low}")
        if high is not None:
            term = ("Le", size.term, typed(int, high))
            yield Condition(Expression(term, size.symbols), f"{text} <= {high}")


def read_guards(
    guards: Any, takes: Tree, given: Sequence[Any], renamed: Mapping[str, str]
) -> Iterator[Condition]:
    """From Python text, such as `L['x'].size()[0] % 4 == 0`. Those on strides do not apply."""
    leaves = dict(zip((tuple(map(str, path)) for path in takes.paths()), given, strict=True))
    for number, leaf in enumerate(given):  # as a strict export names them
        leaves.setdefault(("flat_args", str(number)), leaf)

    def leaf_at(keys: tuple[str, ...]) -> Any:
        for path in (keys, ("_".join(keys[:2]), *keys[2:])):  # one of *args is called args_0
            if path in leaves:
                return leaves[path]
        # The keys of a class of the model's own are not saved, but the graph's names show them.
        name = re.sub(r"\W", "_", "_".join(keys).lower(), flags=re.ASCII)
        if (ref := Ref(renamed.get(name, name))) in given:
            return ref
        return leaves.get(keys[1:])  # one of **kwargs goes by its key alone

    def operand(found: re.Match[str]) -> str:
        leaf = leaf_at(tuple("".join(forms) for forms in _KEY.findall(found["keys"])))
        if isinstance(leaf, Ref):
            return f"Symbol('{leaf.name}.shape[{found['dim'] or 0}]')"
        return f"({leaf})" if isinstance(leaf, int | float) else found[0]

    for guard in guards:
        if _ON_STORAGE.search(typed(str, guard)):
            continue
        text = _INPUT.sub(operand, guard)
        try:
            holds = parse(text)
        except Damage:
            holds = Expression("unreadable", frozenset())  # a symbol that never has a value
        yield Condition(holds, re.sub(r"Symbol\('(.*?)'\)", r"\1", text), is_guard=True)
