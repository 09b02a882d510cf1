"""Which shapes a model takes, and the values that they give its dynamic dims."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from opforge.core.errors import OpError

from .archive import Damage
from .arithmetic import Expression, Size, Unknown, size_of
from .graph import Form

INTEGER = "int"  # for a dtype: the input is a Python integer, and its one "dim" is its value

Shapes = Mapping[str, Sequence[int]]  # by the input's name


@dataclass(frozen=True)
class Condition:
    """On symbols, each a dynamic dim such as `s0` or an input's own such as `x.shape[1]`."""

    holds: Expression
    text: str
    is_guard: bool = False  # a range may be that of a size which depends on data


class Sizes:
    def __init__(self, forms: Mapping[str, Form], conditions: Sequence[Condition]) -> None:
        self.forms = forms
        self._conditions = conditions
        self.traced: dict[str, tuple[int, ...]] = {}
        for name, form in forms.items():
            self.traced[name] = tuple(n for n in form.traced if n is not None and n >= 0)
            if len(self.traced[name]) < len(form.shape) and form.dtype != INTEGER:
                raise Damage(f"the input {name} has a dim with no size")
            if form.dtype == INTEGER:
                self.traced[name] = (form.traced[0] or 0,)

    def pattern(self, name: str) -> str:
        """Such as float32[*,3], where * is dynamic."""
        form = self.forms[name]
        dims = ",".join("*" if isinstance(n, Expression) else str(n) for n in form.shape)
        return INTEGER if form.dtype == INTEGER else f"{form.dtype}[{dims}]"

    def symbols(self, shapes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """Those that the shapes decide, unchecked. A dim may be one of PyTorch's `SymInt`s."""
        known: dict[str, Any] = {}
        dims = [
            (size, actual)
            for name, shape in shapes.items()
            for size, actual in zip(self.forms[name].shape, shape, strict=False)
            if isinstance(size, Expression)
        ]
        for size, actual in sorted(dims, key=lambda dim: not isinstance(dim[0].term, str)):
            if len(unknown := size.symbols - known.keys()) == 1:
                (symbol,) = unknown
                with contextlib.suppress(Unknown):  # a derived dim is a * symbol + b
                    start, after = (size.value({**known, symbol: n}) for n in (0, 1))
                    if after != start:
                        known[symbol] = (actual - start) // (after - start)
        return known

    def limits(self, symbol: str) -> tuple[int, int | None]:
        """Its lowest and its highest value, if it has one. Guards may rule out more."""
        terms = [each.holds.term for each in self._conditions if not each.is_guard]
        ends = {kind: end for kind, size, end in terms if size == symbol}
        return ends.get("Ge", 1), ends.get("Le")

    def shapes_at(self, known: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        """The inputs' shapes for these symbols. A dim that they leave open is the example's."""

        def dim(size: Size, traced: int) -> int:
            with contextlib.suppress(Unknown):
                return cast(int, size_of(size, known))
            return traced

        return {n: tuple(map(dim, f.shape, self.traced[n])) for n, f in self.forms.items()}

    def completed(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """With the other inputs' shapes, which follow from these or else are the example's."""
        found = self.shapes_at(self.symbols(self.traced) | self.symbols(shapes))
        others = {name: tuple(max(n, 0) for n in shape) for name, shape in found.items()}
        return others | {name: tuple(shape) for name, shape in shapes.items()}

    def solve(self, shapes: Shapes) -> dict[str, int]:
        """The symbols' values. Raises OpError, naming the input, if the model takes no such."""
        known = self.symbols(shapes)
        places: dict[str, str] = {}  # where each symbol is first a whole dim
        for name, shape in shapes.items():
            form, got = self.forms[name], self._described(name, shape)
            fixed = (n == m for n, m in zip(form.shape, shape, strict=False) if type(n) is int)
            if len(shape) != len(form.shape) or not all(fixed):
                raise OpError(f"{name} is {got}, but must be {self.pattern(name)}")
            for dim, (size, actual) in enumerate(zip(form.shape, shape, strict=True)):
                known[f"{name}.shape[{dim}]"] = actual
                if isinstance(size, Expression) and isinstance(size.term, str):
                    places.setdefault(size.term, f"{name}.shape[{dim}]")
        for name, shape in shapes.items():
            for dim, (size, actual) in enumerate(zip(self.forms[name].shape, shape, strict=True)):
                if (
                    isinstance(size, Expression)
                    and (wanted := _value(size, known, actual)) != actual
                ):
                    others = sorted(places[symbol] for symbol in size.symbols if symbol in places)
                    why = f", to go with {' and '.join(others)}" if others else ""
                    wanted = wanted if others else f"a size such as {wanted}"
                    got = self._described(name, shape)
                    raise OpError(f"{name} is {got}, but its dim {dim} must be {wanted}{why}")
        traced = {name: self.traced[name] for name in shapes}
        for condition in self._conditions:
            holds = _value(condition.holds, known, None)
            if holds is None and condition.is_guard and _as_tuples(shapes) != traced:
                raise OpError(
                    f"it was exported for {condition.text[:200]!r}, which cannot be tested here, "
                    "so it takes only the sizes of its example"
                )
            if holds is not None and not holds:
                raise self._broken(condition, shapes, places)
        return known

    def _broken(self, condition: Condition, shapes: Shapes, places: Mapping[str, str]) -> OpError:
        text = re.sub(r"\b[su]\d+\b(?!\.)", lambda s: places.get(s[0], s[0]), condition.text)
        named = [
            name
            for name, form in self.forms.items()
            if re.search(rf"\b{name}\.shape", text)
            or any(
                isinstance(size, Expression) and size.symbols & condition.holds.symbols - {*places}
                for size in form.shape
            )
        ]
        for name in (name for name in named if self.forms[name].dtype == INTEGER):
            text = text.replace(f"{name}.shape[0]", name)
        got = " and ".join(f"{name} is {self._described(name, shapes[name])}" for name in named)
        return OpError(f"{got or 'its sizes do not fit'}, but the model was exported for {text}")

    def _described(self, name: str, shape: Sequence[int]) -> str:
        dtype, dims = self.forms[name].dtype, ",".join(map(str, shape))
        return dims if dtype == INTEGER else f"{dtype}[{dims}]"


def _as_tuples(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in shapes.items()}


def _value(expression: Expression, known: Mapping[str, int], otherwise: Any) -> Any:
    try:
        return expression.value(known)
    except Unknown:
        return otherwise
