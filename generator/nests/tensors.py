"""The tensors that a body subscripts, and their sizes as the rules know them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Sequence

from opforge.core.errors import Mistake
from opforge.core.expr import Number, Range, Uniform
from opforge.core.nest import Array
from opforge.core.schema import Kind
from opforge.core.spelling import counted

from ..ownership import Roots
from ..registry.source import moved_to
from ..rules import ir
from ..rules.lists import Maybe, Value, is_a, unwrapped
from ..rules.op_rules import OpRules
from ..rules.possible_dtypes import FLOATS, PossibleDtypes
from ..rules.primitives import apply, both, minus
from ..rules.scope import Scope

Size = Number | Uniform
# Sizes, among which a list stands for any number of them.
Pattern = tuple[ir.Expr, ...]
_LATER = ir.Const(None, Kind.INTS)


class Tensors:
    def __init__(self, rules: OpRules, new_name: Callable[[str], str]) -> None:
        self._rules, self._builder, self._new_name = rules, rules.builder, new_name
        self._arrays: dict[tuple[str, int, int | None], Array] = {}
        self._integers: dict[ir.Expr, Uniform] = {}
        self.uniforms: dict[str, ir.Expr] = {}
        tensors = [value for value in rules.scope.values.values() if is_a(value, Kind.TENSOR)]
        self._sizes = {size for tensor in tensors for size in self._pattern(tensor)}
        self._by_key: dict[Hashable, ir.Expr] = {}

    def integer(self, rule: ir.Expr, hint: str) -> Size:
        """One name for each value, so that equal sizes are seen to be equal."""
        if isinstance(rule, ir.Const) and isinstance(rule.value, int):
            return Number(rule.value, True)
        if rule not in self._integers:
            name = self._new_name(rule.name if isinstance(rule, ir.Var) else hint)
            self.uniforms[name] = apply("int_to_scalar", self._builder.let(name, rule))
            self._integers[rule] = Uniform(name, True)
        return self._integers[rule]

    def count(self, rule: ir.Expr, hint: str) -> Size:
        """A length, which is never negative."""
        if isinstance(rule, ir.Const) and isinstance(rule.value, int):
            return Number(max(rule.value, 0), True)
        rule = rule if rule in self._sizes else apply("max", rule, ir.integer(0))
        self._sizes.add(rule)
        return self.integer(rule, hint)

    def shortened(self, size: Size, by: int) -> Size:
        if isinstance(size, Number):
            return Number(max(size.value - by, 0), True)
        return self.count(minus(self._rule_of(size), ir.integer(by)), f"{size.name}_less_{by}")

    def times(self, a: Size, b: Size) -> Size:
        return self.count(apply("multiply", self._rule_of(a), self._rule_of(b)), "capacity")

    def _rule_of(self, size: Size) -> ir.Expr:
        if isinstance(size, Number):
            return ir.integer(int(size.value))
        return next(rule for rule, uniform in self._integers.items() if uniform == size)

    def reach(self, loop: Range) -> Size | None:
        """A size that holds every value of the index, if the call fixes one."""
        if not (isinstance(loop.start, Number) and loop.start.value >= 0):
            return None
        return self.shortened(loop.stop, 0) if isinstance(loop.stop, Size) else None

    def shows_all(self, value: Value) -> bool:
        """Whether a view of a result has every element of it."""
        made = {s.target: s.value for s in self._builder.statements if isinstance(s, ir.Let)}
        while isinstance(value, ir.Var) and isinstance(view := made.get(value), ir.Apply):
            if view.name not in ("reshape", "permute", "flip", "parts"):
                return view.name == "new"
            value = view.args[0]
        return False

    def rule(self, text: str, place: ast.AST, scope: Scope, hint: str = "view") -> Value:
        """Lowers text of our own as if it stood at that place."""
        node = ast.parse(text, mode="eval").body
        moved_to(node, getattr(place, "lineno", 1), getattr(place, "col_offset", 0))
        return self._rules.named(node, scope, hint)

    def root_of(self, value: Value) -> str:
        """The argument or result that it looks into. For a view that cannot be written, no name."""
        tensor = unwrapped(value)
        assert isinstance(tensor, ir.Expr)
        return " and ".join(sorted(Roots(self._rules).of(tensor)))

    def is_writable(self, root: str) -> bool:
        param = self._rules.params.get(root)
        return param.mutable if param else any(r.name == root for r in self._rules.results)

    def array(self, name: str, rank: int, star: int | None, place: ast.AST, scope: Scope) -> Array:
        """With `star`, the subscript at that position runs over any number of dims."""
        if (name, rank, star) not in self._arrays:
            value = scope.values[name]
            root, pattern = self.root_of(value), self._pattern(value)
            if star is not None:
                value = self._merged(name, star, rank - 1 - star, place, scope)
            keys = [_key(pattern, rank, star, dim) for dim in range(rank)]
            self._arrays[name, rank, star] = self._array(name, keys, value, root)
        return self._arrays[name, rank, star]

    def regrouped(self, name: str, view: str, shape: str, place: ast.AST, scope: Scope) -> Value:
        """A view of the tensor `name`, given as text, with neighbouring dims merged."""
        whole = view if self.is_writable(self.root_of(scope.values[name])) else f"flat({view})"
        text = f"reshape({whole}, {shape})"
        if isinstance(scope.values[name], Maybe):
            text = f"None if {name} is None else {text}"
        return self.rule(text, place, scope, f"{name}_merged")

    def _merged(self, name: str, before: int, after: int, place: ast.AST, scope: Scope) -> Value:
        end = f"max({name}.rank - {after}, {before})"
        shape = f"{name}.shape"
        merged = f"[*{shape}[:{before}], prod({shape}[{before}:{end}]), *{shape}[{end}:]]"
        return self.regrouped(name, name, merged, place, scope)

    def _array(self, name: str, keys: Sequence[Hashable], value: Value, root: str) -> Array:
        tensor, rank = unwrapped(value), len(keys)
        assert isinstance(tensor, ir.Expr)
        present = value.present if isinstance(value, Maybe) else ir.TRUE
        known = self.known_shape(tensor)
        if known is not None and len(known) != rank:
            example = ", ".join("ijklmnopqrstuvwx"[: len(known)])
            cause = f"{name} has {counted(len(known), 'dim')}, but {counted(rank, 'subscript')}"
            raise Mistake(f"{cause} here; write {f'{name}[{example}]' if known else name}")
        if known is None:
            differs = both(present, apply("!=", apply("rank", tensor), ir.integer(rank)))
            words = f", but is given {counted(rank, 'subscript')}"
            self._builder.refuse_if(differs, f"{name} is ", tensor, words)
        shape = apply("shape", tensor)
        sizes: list[ir.Expr] = [apply("int_at", shape, ir.integer(dim)) for dim in range(rank)]
        for dim, key in enumerate(keys):
            if isinstance(value, Maybe):
                sizes[dim] = apply("choose", present, sizes[dim], ir.integer(0))
            else:
                sizes[dim] = (
                    key if isinstance(key, ir.Expr) else self._by_key.setdefault(key, sizes[dim])
                )
        self._sizes.update(sizes)
        possible = PossibleDtypes(self._rules)(tensor)
        is_integer = possible.isdisjoint(FLOATS)
        return Array(
            self._new_name(name),
            tuple(self.integer(size, f"{name}_size_{d}") for d, size in enumerate(sizes)),
            is_integer,
            tensor,
            root,
            tuple(sorted(possible)) if is_integer or len(possible) == 1 else (),
            isinstance(value, Maybe),
        )

    def known_shape(self, value: Value) -> list[ir.Expr] | None:
        """Its sizes, if the entry shows how many there are."""
        pattern = self._pattern(value)
        return list(pattern) if all(part.kind is Kind.INT for part in pattern) else None

    def _pattern(self, value: Value) -> Pattern:
        """Of a tensor's shape, or of a list."""
        tensor = unwrapped(value)
        assert isinstance(tensor, ir.Expr)
        made = {s.target: s.value for s in self._builder.statements if isinstance(s, ir.Let)}
        source = tensor
        while isinstance(source, ir.Var) and not _is_filled_later(made.get(source, _LATER)):
            if source in self._rules.dim_values.values():
                break
            source = made[source]
        match source:
            case ir.Argument(name=name, kind=Kind.TENSOR) if dims := self._rules.params[
                name
            ].pattern:
                star = next(
                    (d for d, dim in enumerate(dims) if str(dim).startswith("*")), len(dims)
                )
                places = [d if d <= star else d - len(dims) for d in range(len(dims))]
                return tuple(self._dim(tensor, *each) for each in zip(dims, places, strict=True))
            case ir.Argument(name=name, kind=Kind.TENSOR) if self._rules.params[name].pattern == ():
                return ()
            case ir.Apply("new" | "positions" | "noise" | "at_most" | "shape", (shape, *_)):
                return self._pattern(shape)
            case ir.Apply("reshape" | "expand", (_, shape)):
                return self._pattern(shape)
            case ir.Apply("list", sizes):
                return sizes
            case ir.Var(kind=Kind.INTS) if source not in self._rules.dim_values.values():
                return self._filled(source)
        return (source if source.kind is Kind.INTS else apply("shape", tensor),)

    def _dim(self, tensor: ir.Expr, dim: str | int, position: int) -> ir.Expr:
        if str(dim).isdigit():
            return ir.integer(int(dim))
        shape = apply("shape", tensor)
        unnamed = (
            shape if str(dim).startswith("*") else apply("int_at", shape, ir.integer(position))
        )
        return self._rules.dim_values.get(str(dim).lstrip("*"), unnamed)

    def _filled(self, target: ir.Var) -> Pattern:
        """Of a list that plain statements put together, as they do for [*B, T]."""
        block = tuple(self._builder.statements)
        parts: list[ir.Expr] = []
        for statement in ir.statements_in(block):
            match statement:
                case ir.Do(ir.Apply("push" | "extend", (owner, part))) if owner == target:
                    if not any(statement is each for each in block):
                        return (target,)
                    parts += self._pattern(part) if part.kind is Kind.INTS else (part,)
                case ir.Assign(owner) if owner == target:
                    return (target,)
        return tuple(parts)


def _key(pattern: Pattern, rank: int, star: int | None, dim: int) -> Hashable:
    """What names a size of a tensor with that pattern. For one that the rules know, that value."""
    before = dim + 1 if star is None else star
    after = rank - dim if star is None else rank - 1 - star
    has_head = len(pattern) >= before and all(p.kind is Kind.INT for p in pattern[:before])
    tail = pattern[len(pattern) - after :]
    has_tail = len(pattern) >= after and all(part.kind is Kind.INT for part in tail)
    if dim < before and has_head:
        return pattern[dim]
    if dim != star and dim >= rank - after and has_tail:
        return pattern[dim - rank]
    if dim == star and has_head and has_tail and len(pattern) >= before + after:
        middle = pattern[before : len(pattern) - after]
        return middle[0] if len(middle) == 1 and middle[0].kind is Kind.INT else middle
    return pattern, rank, star, dim


def _is_filled_later(value: ir.Expr) -> bool:
    return isinstance(value, ir.Const) and value.value is None
