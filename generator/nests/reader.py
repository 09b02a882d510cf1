"""Reads an expression with subscripts and reductions over ranges. The rest is any formula's."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Protocol

from opforge.core import dtypes
from opforge.core.errors import Mistake
from opforge.core.expr import (
    Apply,
    Clause,
    Expr,
    Index,
    Local,
    Number,
    Range,
    Reduce,
    Step,
    Uniform,
)
from opforge.core.nest import (
    FROM_BITS,
    ONE,
    TO_BITS,
    ZERO,
    free_indices,
    integer,
    is_integer,
    is_truth,
    substituted,
    unused_name,
)
from opforge.core.schema import Kind

from ..formulas.reader import FormulaReader
from ..registry.advice import for_name
from ..registry.source import Snippet
from ..rules import ir
from ..rules.expressions import located
from ..rules.functions import BUILTINS
from ..rules.lists import is_a, unwrapped
from ..rules.op_rules import OpRules
from ..rules.scope import CONSTANTS
from . import types
from .lines import Line, subscripts_of
from .tensors import Tensors

_REDUCERS = ("SUM", "PROD", "MAX", "MIN", "ANY", "ALL", "MEAN", "ARGMAX", "ARGMIN")
_FLOATS = {dtypes.SHORT_NAME_OF[name]: name for name in dtypes.FLOATS if name != "float64"}
REST = "rest"  # the index that `...` stands for


class Names(Protocol):
    """What the lines above have defined."""

    def __contains__(self, name: object) -> bool: ...

    def __iter__(self) -> Iterator[str]: ...

    def value_of(self, name: str, subscripts: Sequence[ast.expr] | None, place: ast.expr) -> Expr:
        """Of a tensor or of a name that a line has set."""

    def whole(self) -> set[str]: ...


class NestReader(FormulaReader):
    def __init__(self, rules: OpRules, snippet: Snippet, names: Names) -> None:
        super().__init__(rules, "indexed", snippet)
        self.tensors = Tensors(rules, self.new_name)
        self.indices: set[str] = set()  # every name that the body uses as one
        self.bound: dict[str, Expr] = {}  # what each open `for` makes of its index
        self._defined, self._assigned = names, set[str]()

    def new_name(self, hint: str) -> str:
        return self._name(f"{hint} {next(self._serial)}", hint)

    def find_indices(self, lines: Sequence[Line]) -> None:
        """A name in a subscript is an index, unless it means something else."""
        self._assigned = {line.name for line in lines}
        defined = self._assigned | set(CONSTANTS)
        nodes = [node for line in lines for node in line.nodes()]
        subscripted = {ast.unparse(n.value) for n in nodes if isinstance(n, ast.Subscript)}
        loops = {block.index for line in lines for block in line.blocks if block.index}
        self.indices |= loops - defined - self.scope.values.keys()
        for node in nodes:
            called = {id(n.func) for n in ast.walk(node) if isinstance(n, ast.Call)}
            for part in ast.walk(node.slice) if isinstance(node, ast.Subscript) else ():
                if isinstance(part, ast.Name) and id(part) not in called:
                    self.indices |= {part.id} - defined - self.scope.values.keys()
            if isinstance(node, ast.comprehension) and isinstance(node.target, ast.Name):
                self.indices |= {node.target.id} - defined - self.scope.values.keys()
            for part in subscripts_of(node) if isinstance(node, ast.Subscript) else ():
                # A tensor that has dims is no subscript, so `k[b, k]` is clear.
                if isinstance(part, ast.Name) and self.is_tensor(part.id):
                    shape = self.tensors.known_shape(self.scope.values[part.id])
                    has_dims = shape or part.id in subscripted
                    self.indices |= {part.id} if has_dims else set()

    def is_tensor(self, name: str) -> bool:
        return is_a(unwrapped(self.scope.values.get(name)), Kind.TENSOR)

    def value(self, node: ast.expr) -> Expr:
        with located(self.scope, node):
            return types.typed(self._node(node), self._leaf)

    def test(self, node: ast.expr) -> Expr:
        value = self.value(node)
        return value if is_truth(value) else types.applied("nonzero", [value])

    def whole_number(self, node: ast.expr, what: str) -> Expr:
        value = self.value(node)
        if not (is_truth(value) or types.is_whole(value, self._defined.whole())):
            cause = f"{what} must be an integer, and '{ast.unparse(node)[:80]}' may not be"
            advice = "divide with //, round with floor(...), or declare its tensor as Index"
            raise self.scope.snippet.error(node, f"{cause}; {advice}")
        return types.as_integer(value)

    def subscript(self, node: ast.expr, size: Expr | None = None) -> Expr:
        if name := starred_name(node):
            return self.index(name)
        if isinstance(node, ast.Slice):
            cause = "a subscript is one position, not a slice; name an index"
            raise self.scope.snippet.error(node, f"{cause}, as in SUM(x[i, j] for j in range(N))")
        value = self.whole_number(node, "a subscript")
        if size is not None and isinstance(value, Number) and value.value < 0:
            return integer("add", size, value)
        return value

    def index(self, name: str) -> Expr:
        return self.bound.get(name, Index(name))

    def open_loop(self, index: str, node: ast.expr) -> Range:
        """Binds the index. A loop with a step counts from 0, and the index follows from that."""
        match node:
            case ast.Call(ast.Name("range"), args, []) if 1 <= len(args) <= 3:
                pass
            case _:
                raise self.scope.snippet.error(node, f"write 'for {index} in range(...)'")
        used = (self.indices - {index}).union(*map(free_indices, self.bound.values()))
        name = unused_name(index, used)
        own: Expr = Index(name)
        if len(args) == 1 or (len(args) == 2 and ast.unparse(args[0]) == "0"):
            start, stop = self._length(args[-1])
        else:
            start, stop, *steps = (self.whole_number(arg, "a range's bound") for arg in args)
            for step in steps:
                own = integer("add", start, integer("mul", own, step))
                back = integer("floor_div", integer("sub", start, stop), step)
                start, stop = ZERO, integer("neg", back)
        self.bound = {**self.bound, index: own}
        return Range(name, start, stop)

    def is_fixed_length(self, node: ast.expr) -> bool:
        """Whether it is a `range(n)` that is the same for the whole call."""
        match node:
            case ast.Call(ast.Name("range"), [stop], []):
                names = {part.id for part in ast.walk(stop) if isinstance(part, ast.Name)}
                return not self._varies(stop) and names <= {*self.scope.values, *BUILTINS}
        return False

    def _length(self, node: ast.expr) -> tuple[Expr, Expr]:
        stop = self.whole_number(node, "a range's bound")
        if not self._varies(node) and not _needs_a_formula(node):
            rule = self.rules.lower(node, self.scope)
            if isinstance(rule, ir.Expr) and rule.kind is Kind.INT:
                return ZERO, self.tensors.count(rule, "count")
        return ZERO, stop

    # What differs from other formulas

    def _leaf(self, node: Expr) -> Expr:
        return self.steps[node.name].value if isinstance(node, Local) else node

    def _from_rules(self, node: ast.expr) -> Expr:
        value = super()._from_rules(node)
        match self.uniforms[value.name] if isinstance(value, Uniform) else None:
            case ir.Apply("int_to_scalar", (rule,)):  # the sizes of the arrays may have it too
                name = self._names.pop(ast.unparse(node))
                del self.uniforms[name]
                return self._known(self.tensors.integer(rule, name))
        return value

    def _known(self, value: Expr) -> Local:
        """Hides a value that has its types from the formula reader, which works without them."""
        name = f" {next(self._serial)}"
        self.steps[name] = Step(name, value, is_truth(value))
        return Local(name)

    def _assign(self, name: str, value: ast.expr, hint: str) -> None:
        self._locals[name] = self._known(self.value(value)).name

    def _is_bool(self, node: Expr) -> bool:
        return self._is_truth(node)

    def _varies(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name) if name in self.bound or name in self.indices:
                return True
            case ast.Name(name) if name in self._defined:
                return True
            case ast.Call(ast.Name(name), [ast.GeneratorExp()]) if name in _REDUCERS:
                return True
            case ast.Call(ast.Name(), args):  # a function may share its name with a value
                return any(map(self._varies, args))
            case ast.GeneratorExp(_, [ast.comprehension(iter=ast.Call(ast.Name("range"))), *_]):
                return True
        return super()._varies(node)

    def _lowered(self, node: ast.expr) -> Expr:
        match node:
            case ast.Name(name) if name in self._locals:
                return Local(self._locals[name])
            case ast.Name(name) if name in self.bound or name in self.indices:
                return self._known(self.index(name))
            case ast.Name(name) if name in self._defined or self.is_tensor(name):
                return self._known(self._defined.value_of(name, None, node))
            case ast.Subscript(ast.Name(name)) if name in self._defined or self.is_tensor(name):
                return self._known(self._defined.value_of(name, subscripts_of(node), node))
            case ast.Name(name) | ast.Subscript(ast.Name(name)) if not (
                name in self.scope.values or name in CONSTANTS
            ):
                if name in self._assigned:
                    cause = f"'{name}' is read before a line sets it"
                    raise Mistake(f"{cause}; a scan's states get their first values under 'start'")
                known = [*self._defined, *self.rules.scope.values]
                raise Mistake(f"unknown name '{name}'{for_name(name, known, CONSTANTS)}")
            case ast.Subscript(ast.Subscript()) if self._varies(node):
                raise Mistake("write the subscripts together, as in x[i, j]")
            case ast.Subscript(ast.Attribute(owner, "data")):
                raise Mistake(f"subscript the tensor itself, as in {ast.unparse(owner)}[i]")
            case ast.Subscript() if self._varies(node):
                raise Mistake("only a tensor can be subscripted by an index; pass this as one")
            case ast.BinOp(op=ast.MatMult()) | ast.Call(ast.Name("DOT")):
                raise Mistake("write a product as SUM(a[m, k] * b[k, n] for k in range(K))")
        return super()._lowered(node)

    def _call(self, node: ast.Call, name: str, args: list[ast.expr]) -> Expr:
        match name, args:
            case _, [ast.GeneratorExp() | ast.ListComp() as each] if name.upper() in _REDUCERS:
                if name.isupper() or self._varies(ast.GeneratorExp(each.elt, each.generators)):
                    return self._known(self._over_ranges(name.upper(), each.elt, each.generators))
            case "MAX" | "MIN", [_, _]:
                raise Mistake(f"{name} reduces a range; for two values, write {name.lower()}(a, b)")
            case _ if name in _REDUCERS:
                raise Mistake(f"{name} runs over a range, as in {name}(x[i, j] for j in range(N))")
            case "int" | "float", [arg]:
                return Apply(name, (self._number(self._node(arg)),))
            case "to_bits" | "from_bits" | "cast", _:
                return self._on_bits(name, args)
            case "default", [
                ast.Subscript(ast.Name() as owner) | (ast.Name() as owner) as arg,
                otherwise,
            ]:
                if self.is_tensor(owner.id):
                    absent = ast.Compare(owner, [ast.Is()], [ast.Constant(None)])
                    absent = ast.fix_missing_locations(ast.copy_location(absent, node))
                    return self._choice(absent, otherwise, arg)
        return super()._call(node, name, args)

    def _on_bits(self, name: str, args: list[ast.expr]) -> Expr:
        match args:
            case [arg, ast.Name(short)] if short in _FLOATS:
                value = self._number(self._node(arg))
                if name != "from_bits":
                    value = Apply(TO_BITS + _FLOATS[short], (value,))
                return value if name == "to_bits" else Apply(FROM_BITS + _FLOATS[short], (value,))
        raise Mistake(f"{name} takes a value and one of {', '.join(_FLOATS)}, as in {name}(x, f16)")

    def _over_ranges(self, reducer: str, term: ast.expr, loops: list[ast.comprehension]) -> Expr:
        outer, clauses = self.bound, list[Clause]()
        for loop in loops:
            if not isinstance(loop.target, ast.Name):
                raise self.scope.snippet.error(loop.target, "write one 'for' for each index")
            clauses.append(self.open_loop(loop.target.id, loop.iter))
            clauses += map(self.test, loop.ifs)
        value = self.test(term) if reducer in ("ANY", "ALL") else self.value(term)
        inner, self.bound = self.bound, outer
        if not reducer.startswith("ARG"):
            return _reduced(reducer, tuple(clauses), value)
        first = clauses[0]
        if len(loops) > 1 or not isinstance(first, Range):
            raise Mistake(f"{reducer} gives the value of one index, so it takes one 'for'")
        value = types.as_integer(value) if is_truth(value) else value
        position = Reduce(reducer.lower(), tuple(clauses), value, True)
        return substituted(inner[ast.unparse(loops[0].target)], {first.index: position})


def starred_name(node: ast.expr) -> str | None:
    """The index that runs over several dims."""
    match node:
        case ast.Starred(ast.Name(name)):
            return f"{REST}_{name}"
        case ast.Constant(value) if value is ...:
            return REST
    return None


def _needs_a_formula(node: ast.expr) -> bool:
    """Whether it has an operator that the rules lack."""
    parts = list(ast.walk(node))
    plain = ast.Add | ast.Sub | ast.Mult | ast.FloorDiv | ast.Mod | ast.Div
    return any(isinstance(part, ast.operator) and not isinstance(part, plain) for part in parts)


def _reduced(reducer: str, clauses: tuple[Clause, ...], value: Expr) -> Expr:
    if reducer in ("ANY", "ALL"):
        witness = value if reducer == "ANY" else Apply("not", (value,))
        found = Reduce("max", clauses, types.as_real(witness))
        return Apply("gt" if reducer == "ANY" else "le", (found, Number(0)))
    value = types.as_integer(value) if is_truth(value) else value
    if reducer == "MEAN":
        return types.applied("div", [_reduced("SUM", clauses, value), _count(clauses)])
    return Reduce(reducer.lower(), clauses, value, is_integer(value))


def _count(clauses: tuple[Clause, ...]) -> Expr:
    match clauses:
        case [Range(_, start, stop)]:
            return integer("max", integer("sub", stop, start), ZERO)
    return Reduce("sum", clauses, ONE, True)
