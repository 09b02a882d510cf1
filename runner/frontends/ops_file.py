"""Reads a `.ops` file. It is parsed, never executed; the ops' own checks infer every shape."""

from __future__ import annotations

import ast
import itertools
import math
import random
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opforge.core import checks, dtypes
from opforge.core.arrays import NUMPY_DTYPES, dtype_named, flatten
from opforge.core.errors import BadInput, Location, OpError, SourceError, Unsupported, did_you_mean
from opforge.core.graph import Graph, Step
from opforge.core.seeds import takes_seed
from opforge.core.system.collector import collector_paused
from opforge.core.tensor import Tensor
from opforge.generator.registry.source import MAX_BYTES, Snippet, op_name, read_text

if TYPE_CHECKING:
    from ..catalog import Catalog

MAX_STEPS = 100_000
_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
_COMMENT_OR_TEXT = re.compile(r'#.*|"""(?s:.*?)"""|"[^"\n]*"|\'[^\'\n]*\'')
_CALL = re.compile(r"\b(?<!def )(?!return\b)\w+ *\(")
_ASSIGNMENT = re.compile(r"[\n;][ \t]*\w+ *=(?![^\n]{0,200},$)", re.MULTILINE)  # not `dim=1,`
_LONG_LIST = re.compile(rf"[(\[][^()\[\]]{{{MAX_STEPS},}}")
_TOO_LONG = f"a list may have {MAX_STEPS:,} entries (a limit)"
# `f32[]` is how a 0-d tensor is written everywhere else, but it is not Python.
_NO_DIMS = re.compile(r"((?::|->) *\w+)(\[ *\])")


def read_program(path: Path, catalog: Catalog, seed: int | None = None) -> Graph:
    """`seed` fixes the first streams of the random steps that name no seed of their own."""
    if path.suffix.lower() != ".ops":
        raise BadInput(
            f"{path} is not a program: the name of one ends in .ops, or .pt2 for a model"
        )
    return parse_program(read_text(path), str(path), catalog, seed)


@collector_paused()
def parse_program(text: str, file: str, catalog: Catalog, seed: int | None = None) -> Graph:
    start = Location(file, 1, 1)
    _check_size(text, start)
    text = _NO_DIMS.sub(lambda found: found[1] + " " * len(found[2]), text)
    snippet = Snippet(text, text, start, MAX_BYTES)
    match _without_docstring(snippet.parse().body):
        case [ast.FunctionDef(decorator_list=[]) as function]:
            return _Reader(snippet, catalog, seed).program(function)
        case [ast.FunctionDef(decorator_list=[]), node, *_] | [node, *_]:
            raise snippet.error(
                node, "a program is one function, such as 'def main(x: f32[2, 3]):'"
            )
    raise SourceError(start, "the program is empty; it needs a 'def main(...):'")


def _check_size(text: str, start: Location) -> None:
    """Before parsing, which would take seconds, and gigabytes."""
    if max(map(text.count, "(,=")) <= MAX_STEPS:
        return
    code = _COMMENT_OR_TEXT.sub("", text) if any(sign in text for sign in "#'\"") else text
    for sign, pattern in ("=", _ASSIGNMENT), ("(", _CALL):
        past_the_limit = itertools.islice(pattern.finditer(code), MAX_STEPS, None)
        if code.count(sign) > MAX_STEPS and next(past_the_limit, None):
            raise SourceError(start, f"a program may have at most {MAX_STEPS:,} steps (a limit)")
    if any(found[0].count(",") > MAX_STEPS for found in _LONG_LIST.finditer(code)):
        raise SourceError(start, _TOO_LONG)


def _without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    match body:
        case [ast.Expr(ast.Constant(str())), *rest]:
            return rest
    return body


class _Reader:
    def __init__(self, snippet: Snippet, catalog: Catalog, seed: int | None) -> None:
        self.seeds = random.Random(seed)
        self.snippet = snippet
        self.catalog = catalog
        self.names: dict[str, Any] = {}
        self.steps: list[Step] = []
        self._namespaces = {name.partition("::")[0] for name in catalog.names}

    def program(self, function: ast.FunctionDef) -> Graph:
        listed = function.args
        unusual = [listed.vararg, listed.kwarg, *listed.defaults, *listed.kwonlyargs]
        for node in filter(None, [*unusual, *listed.posonlyargs]):
            raise self.snippet.error(node, "an input is a name and a type, with no default or *")
        inputs = tuple(self._input(arg) for arg in listed.args)
        *body, last = _without_docstring(function.body) or [function]
        for statement in body:
            self._statement(statement)
        if not isinstance(last, ast.Return) or last.value is None:
            raise self.snippet.error(last, "a program ends by returning its results")
        returned = last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]
        outputs: list[Any] = [output for node in returned for output in flatten(self._value(node))]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise self.snippet.error(last.value, "a program returns one or more tensors")
        if function.returns:
            raise self.snippet.error(
                function.returns, "the results' types are inferred; drop the ->"
            )
        return Graph(function.name, inputs, tuple(self.steps), tuple(outputs))

    def _input(self, arg: ast.arg) -> Tensor:
        if arg.arg in self.names:
            raise self.snippet.error(arg, f"there are two inputs named '{arg.arg}'")
        match arg.annotation:
            case ast.Name(word):
                sizes: list[ast.expr] = []
            case ast.Subscript(ast.Name(word), inside):
                sizes = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            case _:
                cause = f"'{arg.arg}' needs a type, such as '{arg.arg}: f32[2, 3]'"
                raise self.snippet.error(arg.annotation or arg, cause)
        if (dtype := dtype_named(word)) is None:
            hint = did_you_mean(word, [*dtypes.SHORT_NAMES, *dtypes.ALL])
            raise self.snippet.error(arg.annotation, f"unknown dtype '{word}'{hint}")
        shape = []
        for size in sizes:
            if (
                not isinstance(size, ast.Constant)
                or type(size.value) is not int
                or size.value >> 63
            ):
                raise self.snippet.error(
                    size, "a size is a whole number, from 0 to the int64 limit"
                )
            shape.append(size.value)
        try:
            tensor = checks.Plan().new(shape, dtype.name, [])
        except OpError as error:
            raise self.snippet.error(arg.annotation, str(error)) from None
        self._assign(ast.Name(arg.arg), tensor)
        return tensor

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.Expr(ast.Call() as call):
                self._value(call)
            case ast.Return():
                raise self.snippet.error(node, "the steps after this return would never run")
            case _:
                cause = "a step is 'name = op(...)' or a call; there are no loops or branches"
                raise self.snippet.error(node, cause)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names[name] = value
                several = isinstance(value, list)
                for number, item in enumerate(value if several else [value]):
                    if isinstance(item, Tensor) and not item.name and name != "_":
                        item.name = f"{name}_{number}" if several else name
            case ast.Tuple(targets) | ast.List(targets):
                if not isinstance(value, list) or len(value) != len(targets):
                    has = f"{len(value)} values" if isinstance(value, list) else "one value"
                    raise self.snippet.error(
                        target, f"cannot unpack {has} into {len(targets)} names"
                    )
                for inner, item in zip(targets, value, strict=True):
                    self._assign(inner, item)
            case _:
                raise self.snippet.error(target, "only names can be assigned")

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self._named(node, name)
            case ast.Constant(bool() | int() | float() | str() | None as constant):
                return constant
            case ast.Call():
                return self._call(node)
            case ast.List(items) | ast.Tuple(items):
                return self._items(items)
            case ast.UnaryOp(ast.USub(), inner):
                if isinstance(number := self._value(inner), int | float):
                    return -number
            case ast.Attribute(ast.Name("torch"), word) if "torch" not in self.names:
                return word if (dtype := dtype_named(word)) is None else dtype
            case ast.Attribute(owner, "shape" | "dtype" as attribute):
                if isinstance(tensor := self._value(owner), Tensor):
                    return (
                        list(tensor.shape) if attribute == "shape" else NUMPY_DTYPES[tensor.dtype]
                    )
            case ast.Subscript(owner, index) if not isinstance(index, ast.Slice):
                items, at = self._value(owner), self._value(index)
                if isinstance(items, list) and isinstance(at, int):
                    if -len(items) <= at < len(items):
                        return items[at]
                    raise self.snippet.error(index, f"the list has only {len(items)} entries")
        hint = (
            "; call an op, such as add(a, b)" if isinstance(node, ast.BinOp | ast.Compare) else ""
        )
        raise self.snippet.error(node, f"'{ast.unparse(node)[:80]}' is not part of a program{hint}")

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            is_spread = isinstance(node, ast.Starred)
            value = self._value(node.value if isinstance(node, ast.Starred) else node)
            if is_spread != isinstance(value, list):
                cause = "only a list can follow *" if is_spread else "lists do not nest; write *"
                raise self.snippet.error(node, cause)
            items += value if is_spread else [value]
            if len(items) > MAX_STEPS:
                raise self.snippet.error(node, _TOO_LONG)
        return items

    def _named(self, node: ast.expr, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if (dtype := dtype_named(name)) is not None:
            return dtype
        raise self.snippet.error(node, f"unknown name '{name}'{did_you_mean(name, self.names)}")

    def _call(self, node: ast.Call) -> Any:
        name = op_name(node.func, self._namespaces)
        if name is None or any(keyword.arg is None for keyword in node.keywords):
            raise self.snippet.error(node, "a call is an op's name and its arguments")
        args = [self._value(arg) for arg in node.args]
        kwargs = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
        if len(kwargs) < len(node.keywords):
            raise self.snippet.error(node, "an argument is given twice")
        place = Location(self.snippet.start.file, node.lineno, node.col_offset + 1)
        try:
            op, arguments = self.catalog.resolve(name, args, kwargs)
            is_random = takes_seed(op) and kwargs.get("seed") is None
            if is_random:
                arguments["seed"] = self.seeds.getrandbits(63)
            step = replace(Step.of(op, arguments, place), is_random=is_random)
        except OpError as error:
            raise ProgramError(place, str(error)) from None
        except Unsupported as error:
            raise Unsupported(f"{place}: {error}") from None
        written = step.writes()
        if len(set(written)) < len(written):
            raise ProgramError(place, f"{step.op.schema.short_name}: one tensor is written twice")
        self.steps.append(step)
        schema = step.op.schema
        if schema.returned_argument:
            return step.arguments[schema.returned_argument]
        several = schema.returns_list or len(schema.results) > 1
        return list(step.plan.outputs) if several else step.plan.outputs[0]


class ProgramError(SourceError, OpError):
    """A step of a program is an invalid call."""
