"""Prints tests, and choices that read only the arm that is taken."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from opforge.core.expr import (
    Apply,
    Expr,
    Reduce,
    parts_of,
)
from opforge.core.nest import (
    ONE,
    step_of,
)

from .bounds import is_small
from .lanes import COSTLY
from .values import PREFIXES, Values

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_ZEROS = {
    "real": "v_splat(0)",
    "small": "v_small_splat(0)",
    "wide": "v_int_splat(0)",
    "mask": "v_mask_from(false)",
}

# An arm of a choice: an expression, or a truth that is settled.
Arm = Expr | bool


class Choices(Values):
    def test(self, node: Apply, form: str) -> str:
        name, args = node.name, node.args
        if name == "not":
            return f"!{self.value(args[0], form)}" if form == "truth" else self.applied(node, form)
        if name in ("and", "or") and not self._is_plain(args[1]):
            return self.choice(
                args[0], (args[1], False) if name == "and" else (True, args[1]), form
            )
        if name in ("and", "or"):
            sign = {"and": " && ", "or": " || "}[name]
            sides = (self.value(arg, form) for arg in args)
            return f"({sign.join(sides)})" if form == "truth" else self.applied(node, form)
        if not node.is_integer:
            mask = self.applied(node, "real")
            return f"v_holds({mask})" if form == "truth" else mask
        if not self.varies(node):
            left, right, *_ = *(self.value(arg, "integer") for arg in args), "0"
            truth = f"({left} {_SIGNS.get(name, '!=')} {right})"
            return truth if form == "truth" else f"v_mask_from{truth}"
        first, last = args[0], args[-1]
        for sign, a, b in ((name, first, last), (_MIRRORED.get(name, name), last, first)):
            if step_of(a, self.scope.lanes or "") == ONE and not self.varies(b):
                return f"v_ramp_{sign}({self.lead(a)}, {self.value(b, 'integer')})"
        return self.applied(
            node, "small" if all(is_small(a, self.arrays) for a in args) else "wide"
        )

    def _is_plain(self, arm: Arm) -> bool:
        """Whether it may as well be evaluated where it is not chosen."""
        return isinstance(arm, bool) or (
            self.is_harmless(arm) and not _has(arm, lambda p: isinstance(p, Reduce))
        )

    def choice(self, test: Expr, arms: Sequence[Arm], form: str) -> str:
        def text_of(arm: Arm) -> str:
            if isinstance(arm, bool):
                return str(arm).lower() if form == "truth" else f"v_mask_from({str(arm).lower()})"
            return self.value(arm, form)

        is_on_reals = (
            isinstance(test, Apply)
            and not test.is_integer
            and test.name not in ("not", "and", "or")
        )
        are_plain = all(map(self._is_plain, arms))
        if self.varies(test) or (is_on_reals and are_plain and form == "real"):
            return self._by_lanes(test, arms, form, text_of)
        condition = self.value(test, "truth")
        if are_plain and not any(
            not isinstance(arm, bool) and _has(arm, _is_costly) for arm in arms
        ):
            return f"({condition} ? {text_of(arms[0])} : {text_of(arms[1])})"
        varies = any(not isinstance(arm, bool) and self.varies(arm) for arm in arms)
        result = self.variable("chosen", form, _ZEROS.get(form, "0"), varies)
        with self.when(condition):
            self.assign(result, text_of(arms[0]))
        with self.otherwise():
            self.assign(result, text_of(arms[1]))
        return result

    def _by_lanes(
        self, test: Expr, arms: Sequence[Arm], form: str, text_of: Callable[[Arm], str]
    ) -> str:
        mask, texts = self.value(test, "mask"), []
        if not all(map(self._is_plain, arms)):
            mask = self.let("taken", "mask", mask, True)
        for arm, taken in zip(arms, (mask, f"v_not({mask})"), strict=True):
            if self._is_plain(arm):
                texts.append(text_of(arm))
                continue
            texts.append(self.variable("arm", form, _ZEROS[form], True))
            with self.masked(taken):
                self.assign(texts[-1], text_of(arm))
        function = "v_blend" if form == "mask" else f"{PREFIXES[form]}select"
        return f"{function}({mask}, {texts[0]}, {texts[1]})"

    def masked(self, mask: str) -> AbstractContextManager[None]:
        """A block for those lanes alone, which is skipped if there are none."""
        scope = self.child(is_guard=True)
        scope.active = self.let("on", "of_active", f"{self.scope.active} & v_active({mask})", True)
        return self.block(
            f"if (of_any_lane({scope.active.removesuffix('[u]')}, vectors)) {{", scope
        )


def _has(node: Expr, is_wanted: Callable[[Expr], bool]) -> bool:
    return any(map(is_wanted, parts_of(node)))


def _is_costly(node: Expr) -> bool:
    return isinstance(node, Apply) and node.name in COSTLY and not node.is_integer
