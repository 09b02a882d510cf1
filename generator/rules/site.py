"""What a builtin of the rule language is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from . import ir
from .builder import Builder
from .lists import Value
from .primitives import apply, builds
from .values import convert, wrap


@dataclass(frozen=True)
class Site:
    """One call of a builtin."""

    builder: Builder
    labels: list[str]  # each argument as the user wrote it
    hint: str

    def typed(self, value: Value, kind: Kind) -> ir.Expr:
        return convert(self.builder, value, kind)

    def result(self, expr: ir.Expr) -> Value:
        return wrap(self.builder.declare(self.hint, expr) if builds(expr) else expr)


Builtin = Callable[..., Value]


class Builtins(dict[str, Builtin]):
    def add(self, function: Builtin) -> Builtin:
        self[function.__name__.strip("_")] = function
        return function

    def add_primitive(self, name: str, primitive: str | None = None, /, **params: Kind) -> None:
        """A builtin that only converts its arguments, and applies the primitive of its name."""

        def lower(site: Site, *args: Value) -> Value:
            if len(args) != len(params):
                raise wrong_count(name, params)
            return site.result(apply(primitive or name, *map(site.typed, args, params.values())))

        self[name] = lower


def wrong_count(function: str, params: Iterable[str]) -> Mistake:
    return Mistake(f"wrong number of arguments for {function}({', '.join(params)})")
