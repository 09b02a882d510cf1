"""Prints a nest's expressions. Each is printed in one of six forms:

real                an of_vec, whose lanes are all alike unless it varies along them
integer, truth      an int64_t or a bool, for what does not vary along the lanes
small, wide, mask   a vector of the low 32 bits of integers, of whole integers, or of truths"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opforge.core.dtypes import macro
from opforge.core.expr import (
    Apply,
    Element,
    Expr,
    Flag,
    Index,
    Number,
    Range,
    Reduce,
    Uniform,
    parts_of,
)
from opforge.core.integer_bounds import within
from opforge.core.nest import (
    FROM_BITS,
    ONE,
    TO_BITS,
    Array,
    free_indices,
    is_inside,
    step_of,
    with_elements,
)

from ...rules.printing import c_number
from .bounds import bounds_of, is_small, power_of_two
from .scopes import Blocks, Names, Scope, bare

TYPES = {
    "real": "of_vec",
    "integer": "int64_t",
    "truth": "bool",
    "small": "of_smalls",
    "wide": "of_integers",
    "mask": "of_mask",
}
PREFIXES = {
    "real": "v_",
    "integer": "of_integer_",
    "small": "v_small_",
    "wide": "v_int_",
    "mask": "v_",
}
_MODULAR = ("add", "sub", "mul", "neg", "bit_and", "bit_or", "bit_xor", "bit_not")


class Values(Blocks):
    def __init__(self, names: Names, arrays: Mapping[str, Array]) -> None:
        super().__init__(names)
        self.arrays = arrays
        self.given: dict[str, Uniform | Flag] = {}  # that the function takes from its frame
        self.loops: tuple[Range, ...] = ()  # that are open, with their whole ranges
        self.target = ""  # its elements change as the loops turn, so they are never hoisted
        self.shared: set[Expr] = set()  # worth a variable, as it is used more than once

    def element(self, node: Element, form: str) -> str:
        raise NotImplementedError

    def reduction(self, node: Reduce, form: str) -> str:
        raise NotImplementedError

    def test(self, node: Apply, form: str) -> str:
        raise NotImplementedError

    def choice(self, test: Expr, arms: Sequence[Expr], form: str) -> str:
        raise NotImplementedError

    def varies(self, node: Expr) -> bool:
        return self.scope.lanes in free_indices(node)

    def value(self, node: Expr, form: str) -> str:
        if form in ("small", "wide") and not self.varies(node):
            return f"{PREFIXES[form]}splat({bare(self.value(node, 'integer'))})"
        if isinstance(node, Number | Uniform | Flag) or (
            isinstance(node, Index) and form == "integer"
        ):
            return self._leaf(node, form)
        for scope in self.scope.outward():
            if (node, form) in scope.known:
                return scope.known[node, form]
        home = self._home(node)
        is_named = home is not self.scope or node in self.shared or isinstance(node, Reduce)
        # Or it would be read again for each vector.
        is_named |= isinstance(node, Element) and bool(self.scope.lanes) and not self.varies(node)
        with self.at(home):
            text = self._computed(node, form)
            if is_named:
                text = home.known[node, form] = self.let(_hint(node), form, text, self.varies(node))
        return text

    def let(self, hint: str, form: str, text: str, varies: bool) -> str:
        if text.removesuffix("[u]").isidentifier() or text.isdigit():
            return text
        name = self.names.new(hint)
        if varies:
            self.emit(f"OF_LET({TYPES.get(form, form)}, {name}, {bare(text)});")
            return f"{name}[u]"
        self.emit(f"const {TYPES[form]} {name} = {bare(text)};")
        return name

    def variable(self, hint: str, form: str, text: str, varies: bool) -> str:
        """One that `assign` can change."""
        name = self.names.new(hint)
        self.emit(
            f"OF_LET({TYPES[form]}, {name}, {text});"
            if varies
            else f"{TYPES[form]} {name} = {text};"
        )
        return f"{name}[u]" if varies else name

    def assign(self, variable: str, text: str) -> None:
        assignment = f"{variable} = {bare(text)}"
        self.emit(f"OF_EACH({assignment});" if variable.endswith("[u]") else f"{assignment};")

    def is_harmless(self, node: Expr) -> bool:
        """Whether all that it reads is in range, whatever the guards round it say."""
        strays: list[Element] = []

        def note(element: Element, clauses: tuple[Expr | Range, ...]) -> Expr:
            array, under = self.arrays[element.name], self.loops + clauses
            inside = (is_inside(array, *pair, under) for pair in enumerate(element.subscripts))
            strays.extend([] if all(inside) and not array.is_optional else [element])
            return element

        with_elements(node, (), note)
        return not strays

    def _home(self, node: Expr) -> Scope:
        """The scope just outside the outermost loop that the node can be hoisted from."""
        home, free = self.scope, free_indices(node)
        if any(isinstance(part, Element) and part.name == self.target for part in parts_of(node)):
            return home
        for scope in self.scope.outward():
            if not scope.parent or (scope.loop and scope.loop.index in free):
                break
            if scope.is_guard and not self.is_harmless(node):
                break
            home = scope.parent if scope.loop else home
        return home

    def _leaf(self, node: Number | Uniform | Flag | Index, form: str) -> str:
        if isinstance(node, Number):
            text = c_number(node.value)
        elif isinstance(node, Index):
            text = self.names.of("index", node.name)
        else:
            self.given[text := self.names.of("value", node.name)] = node
        return {"real": f"v_splat({text})", "mask": f"v_mask_from({text})"}.get(form, text)

    def _computed(self, node: Expr, form: str) -> str:
        if form == "small":
            return self._small(node)
        if form == "wide" and is_small(node, self.arrays):
            return f"v_widened({self.value(node, 'small')})"
        if form == "wide" and (ramp := self._ramp(node)):
            return f"v_int_ramp({ramp})"
        if isinstance(node, Element):
            return self.element(node, form)
        if isinstance(node, Reduce):
            return self.reduction(node, form)
        assert isinstance(node, Apply)
        if form in ("truth", "mask"):
            return self.test(node, form)
        if node.name == "select":
            return self.choice(node.args[0], node.args[1:], form)
        return self._converted(node, form) or self.applied(node, form)

    def applied(self, node: Apply, form: str) -> str:
        args = ", ".join(bare(self.value(arg, form)) for arg in node.args)
        quick = {"floor_div": "of_quotient", "mod": "of_remainder"} if form == "integer" else {}
        return f"{quick.get(node.name, PREFIXES[form] + node.name)}({args})"

    def _converted(self, node: Apply, form: str) -> str | None:
        arg, dtype = node.args[0], node.name.rpartition("_")[2]
        if node.name == "number":
            return f"v_number({self.value(arg, 'mask')})"
        if node.name == "real" and not self.varies(arg):
            return f"v_splat((of_real){self.value(arg, 'integer')})"
        if node.name == "real":
            inner = "small" if is_small(arg, self.arrays) else "wide"
            return f"v_{'small_' * (inner == 'small')}real({self.value(arg, inner)})"
        if node.name == "int":
            real = bare(self.value(arg, "real"))
            if form == "small" and is_small(node, self.arrays):
                return f"v_small_fitting({real})"
            return (
                f"of_integer_from(v_first_lane({real}))"
                if form == "integer"
                else f"{PREFIXES[form]}int({real})"
            )
        if node.name.startswith(FROM_BITS):
            one, inner = ("", "small") if self.varies(arg) else ("one_", "integer")
            return f"v_from_{one}bits({self.value(arg, inner)}, {macro(dtype)})"
        if node.name.startswith(TO_BITS):
            function = "of_to_bits" if form == "integer" else "v_to_bits"
            bits = f"{function}({self.value(arg, 'real')}, {macro(dtype)})"
            return (
                f"v_int_bit_and(v_widened({bits}), v_int_splat(UINT32_MAX))"
                if form == "wide"
                else bits
            )
        return None

    def _small(self, node: Expr) -> str:
        if ramp := self._ramp(node):
            return f"v_small_ramp({ramp})"
        match node:
            case Element():
                return self.element(node, "small")
            case Apply("select", (test, *arms)):
                return self.choice(test, arms, "small")
            case Apply(name) if name == "int" or name.startswith(TO_BITS):
                return self._converted(node, "small") or ""
            case Apply("mod", (a, b)) if power_of_two(b) is not None and isinstance(b, Number):
                if step_of(a, self.scope.lanes or "") == ONE:
                    return f"v_small_remainders({self.lead(a)}, {b.value})"
                return self.applied(Apply("bit_and", (a, Number(b.value - 1, True)), True), "small")
            case Apply("floor_div", (a, b)) if (shift := power_of_two(b)) and is_small(
                a, self.arrays
            ):
                return self.applied(Apply("shift_right", (a, Number(shift, True)), True), "small")
            case Apply(name, args) if self._works_on_low_bits(name, args):
                return self.applied(node, "small")
            case Apply(name, args):  # `wide` would come back here for a small result
                wide = ", ".join(self.value(arg, "wide") for arg in args)
                return f"v_narrowed(v_int_{name}({wide}))"
        return f"v_narrowed({self.value(node, 'wide')})"

    def _works_on_low_bits(self, name: str, args: Sequence[Expr]) -> bool:
        are_small = all(is_small(arg, self.arrays) for arg in args)
        if name in ("shift_left", "shift_right"):
            has_small_count = within(bounds_of(args[1], self.arrays), (0, 31))
            return has_small_count and (are_small or name == "shift_left")
        return name in _MODULAR or (are_small and name in ("min", "max", "abs"))

    def _ramp(self, node: Expr) -> str | None:
        step = step_of(node, self.scope.lanes or "")
        return f"{self.lead(node)}, {self.value(step, 'integer')}" if step else None

    def lead(self, node: Expr) -> str:
        """In the first lane of vector `u`, of an integer that has a step along the lanes."""
        if not self.varies(node):
            return self.value(node, "integer")
        if isinstance(node, Index):
            return f"OF_LEAD({self.value(node, 'integer')})"
        assert isinstance(node, Apply)
        return f"of_integer_{node.name}({', '.join(map(self.lead, node.args))})"


def _hint(node: Expr) -> str:
    name = getattr(node, "name", "value")
    return (
        f"{name.rstrip('_')}_value"
        if isinstance(node, Element)
        else name.partition("_")[0] + "_value"
    )
