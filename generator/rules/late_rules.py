"""Rules from the first that reads data on. They wait until just before the kernel, so that a call
can be planned without data, unless the body uses a name that they define."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..registry.source import names_in
from . import ir
from .lists import Value
from .scope import Scope


@dataclass(frozen=True, eq=False)
class LateRule:
    block: ir.Block
    reads_data: bool
    used: set[str]
    defined: Mapping[str, Value]

    @staticmethod
    def of(
        node: ast.stmt, block: ir.Block, reads_data: bool, before: Scope, after: Scope
    ) -> LateRule:
        is_assert = isinstance(node, ast.Assert)  # which only shows that a name is not None
        changed = {k: v for k, v in after.values.items() if before.values.get(k) is not v}
        return LateRule(block, reads_data, names_in(node), {} if is_assert else changed)


def needed_for_planning(rules: Sequence[LateRule], wanted: Collection[str]) -> list[LateRule]:
    """A value that comes from data brings all the rules before it, since they may guard it. Any
    other brings only those that read none."""
    needed = [rule for rule in rules if not rule.defined.keys().isdisjoint(wanted)]
    if not needed:
        return []
    earlier = rules[: rules.index(needed[-1]) + 1]
    blind: list[LateRule] = []
    from_data: set[str] = set()
    for rule in earlier:
        if any(isinstance(each, ir.Return) for each in ir.statements_in(rule.block)):
            return list(earlier)
        if rule.reads_data or rule.used & from_data:
            from_data.update(rule.defined)
        else:
            blind.append(rule)
    return blind if from_data.isdisjoint(wanted) else list(earlier)
