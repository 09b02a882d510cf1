"""Interprets `sample` hints: a subset of Python, walked as a tree and never given to `eval`."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES
from opforge.core.errors import did_you_mean
from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY
from opforge.core.schema import names_function
from opforge.runner.references.hints import HINTS

Names = Mapping[str, Any]

CHOOSERS = ("pick", "tuned")  # only the argument that they choose is worked out

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_TENSOR_FIELDS: dict[str, Callable[[Any], Any]] = {
    "shape": lambda array: list(array.shape),
    "rank": lambda array: array.ndim,
    "dtype": lambda array: DTYPE_NAMES[array.dtype],
    "numel": lambda array: array.size,
}
_BUILTINS: dict[str, Any] = {
    **dtypes.NAMES_IN_RULES,
    **{function.__name__: function for function in (len, min, max, sum, abs, all, any)},
    "sorted": sorted,
    "accumulate": lambda items: list(itertools.accumulate(items)),
    "inf": math.inf,
    "pi": math.pi,
    "prod": math.prod,
    "range": lambda *bounds: list(range(*bounds)),
    "zip": lambda *lists: list(zip(*lists, strict=False)),
    "enumerate": lambda items: list(enumerate(items)),
    "is_float": dtypes.is_float,
    "is_float8": dtypes.is_float8,
}


class HintError(Exception):
    """The hint itself is wrong, so trying again would not help."""


class Retry(Exception):
    """This attempt leads nowhere, but another may."""


class Scope(Protocol):
    """The call that is being built."""

    functions: Names

    def choose(self, function: str, place: str, count: int) -> int:
        """Which argument one of `CHOOSERS` gives, where it is called at that place."""

    def begin(self, name: str) -> None:
        """Says that the value which is worked out next is for `name`."""

    def assign(self, name: str, value: Any) -> None: ...

    def knows(self, name: str) -> bool: ...

    def read(self, name: str) -> Any: ...


def hint_of(op: OpDef) -> str:
    """Its entry's `sample`, or else the built-in hint; empty when it has neither."""
    return op.schema.sample or HINTS.get(op.schema.name, "")


def is_solved(op: OpDef) -> bool:
    """Whether solvers help to make its calls. ATen's ops have hints instead, unless they need none
    or are loop nests."""
    if op.registry == REGISTRY and op.schema.name.startswith("aten::") and not op.body.nest:
        return False
    return op.schema.name not in HINTS and hint_of(op) != "python"


def entry_with_hint(op: OpDef) -> str:
    """The op's entry, such that a copy under another name generates valid calls too."""
    if op.schema.sample or hint_of(op) in ("", "python"):
        return op.schema.entry
    return f"{op.schema.entry}\n  sample: |\n{textwrap.indent(hint_of(op), '    ')}"


@functools.cache
def _parse(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except SyntaxError as error:
        raise HintError(f"line {error.lineno}: {error.msg}") from error


@functools.cache
def _definitions(source: str) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in _parse(source) if isinstance(node, ast.FunctionDef)}


def tuned_choices(source: str) -> int:
    """The most that any `tuned` of the hint has, beside its first."""
    if names_function(source):
        return 0
    nodes = (node for statement in _parse(source) for node in ast.walk(statement))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return max((len(c.args) - 1 for c in calls if ast.unparse(c.func) == "tuned"), default=0)


class Interpreter:
    def __init__(self, scope: Scope, defs: str) -> None:
        self._scope = scope
        self._defs = _definitions(defs)
        self._visits: Counter[ast.Call] = Counter()

    def run(self, source: str) -> None:
        for statement in _parse(source):
            try:
                self._assign(statement)
            except (HintError, ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise HintError(f"`{ast.unparse(statement)}`: {error}") from error
            except RecursionError as error:
                raise HintError(f"`{ast.unparse(statement)}` nests too deeply") from error

    def evaluate(self, expression: str) -> Any:
        (statement,) = _parse(expression)
        assert isinstance(statement, ast.Expr)
        return self._value(statement.value, {})

    def _assign(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[target], value=value):
                self._scope.begin(target.id if isinstance(target, ast.Name) else "")
                for name, part in _unpack(target, self._value(value, {})).items():
                    self._scope.assign(name, part)
            case _:
                raise HintError("only assignments are allowed")

    def _call_def(self, function: ast.FunctionDef, *values: Any) -> Any:
        params = [arg.arg for arg in function.args.args]
        if len(values) != len(params):
            raise HintError(f"{function.name} takes {len(params)} arguments, not {len(values)}")
        return self._run_body(function.body, dict(zip(params, values, strict=True)))[0]

    def _run_body(self, body: list[ast.stmt], local: dict[str, Any]) -> list[Any]:
        """The returned value in a list, which is empty when the body ran to its end."""
        for statement in body:
            match statement:
                case ast.Return(value=ast.expr() as value):
                    return [self._value(value, local)]
                case ast.Assign(targets=[target], value=value):
                    local.update(_unpack(target, self._value(value, local)))
                case ast.Assert(test=test):
                    if not self._value(test, local):
                        raise Retry(f"`{ast.unparse(test)}` does not hold")
                case ast.If(test=test, body=then, orelse=otherwise):
                    branch = then if self._value(test, local) else otherwise
                    if returned := self._run_body(branch, local):
                        return returned
                case _:
                    raise HintError(f"a hint cannot run `{ast.unparse(statement)}`")
        return []

    def _value(self, node: ast.expr, local: Names) -> Any:
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name):
                if name in local:
                    return local[name]
                return self._scope.read(name) if self._scope.knows(name) else self._global(name)
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in CHOOSERS:
                return self._chosen(name, node, local)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
                # Only globals are called, so a parameter named `size` does not hide `size()`.
                named = {str(word.arg): self._value(word.value, local) for word in keywords}
                return self._global(name)(*self._values(args, local), **named)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return self._values(items, local)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(operand, local))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(left, local), self._value(right, local))
            case ast.BoolOp(op=op, values=operands):
                for operand in operands:
                    value = self._value(operand, local)
                    if bool(value) == isinstance(op, ast.Or):
                        break
                return value
            case ast.Compare():
                return self._compare(node, local)
            case ast.IfExp(test=test, body=then, orelse=otherwise):
                return self._value(then if self._value(test, local) else otherwise, local)
            case ast.Attribute(value=owner, attr=field) if field in _TENSOR_FIELDS:
                tensor = self._value(owner, local)
                if not isinstance(tensor, np.ndarray):
                    raise HintError(f"{ast.unparse(owner)} is {tensor!r}, which has no {field}")
                return _TENSOR_FIELDS[field](tensor)
            case ast.Subscript(value=items, slice=index):
                return self._value(items, local)[self._value(index, local)]
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self._value(part, local) for part in (lower, upper, step)))
            case ast.ListComp() | ast.GeneratorExp():
                return [self._value(node.elt, row) for row in self._loop(node.generators, local)]
        raise HintError(f"a hint cannot use `{ast.unparse(node)}`")

    def _chosen(self, function: str, call: ast.Call, local: Names) -> Any:
        self._visits[call] += 1
        place = f"{call.lineno} {call.col_offset} {self._visits[call]}"
        if ast.Starred in map(type, call.args):
            values = self._values(call.args, local)
            return values[self._scope.choose(function, place, len(values))]
        return self._value(call.args[self._scope.choose(function, place, len(call.args))], local)

    def _global(self, name: str) -> Any:
        if name in self._scope.functions:
            return self._scope.functions[name]
        if name in self._defs:
            return functools.partial(self._call_def, self._defs[name])
        if name not in _BUILTINS:
            known = [*CHOOSERS, *self._scope.functions, *self._defs, *_BUILTINS]
            raise HintError(f"unknown name '{name}'{did_you_mean(name, known)}")
        return _BUILTINS[name]

    def _values(self, nodes: list[ast.expr], local: Names) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values.extend(self._value(node.value, local))
            else:
                values.append(self._value(node, local))
        return values

    def _compare(self, node: ast.Compare, local: Names) -> bool:
        left = self._value(node.left, local)
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            right = self._value(comparator, local)
            if not _OPERATORS[type(op)](left, right):
                return False
            left = right
        return True

    def _loop(self, clauses: list[ast.comprehension], local: Names) -> Iterator[Names]:
        if not clauses:
            yield local
            return
        clause, *rest = clauses
        for item in self._value(clause.iter, local):
            row = {**local, **_unpack(clause.target, item)}
            if all(self._value(test, row) for test in clause.ifs):
                yield from self._loop(rest, row)


def _unpack(target: ast.expr, value: Any) -> dict[str, Any]:
    match target:
        case ast.Name(id=name):
            return {name: value}
        case ast.Tuple(elts=targets) | ast.List(elts=targets):
            if len(value) != len(targets):
                raise HintError(f"cannot unpack {len(value)} values into {len(targets)} names")
            parts = map(_unpack, targets, value)
            return {name: item for part in parts for name, item in part.items()}
    raise HintError(f"cannot assign to `{ast.unparse(target)}`")
