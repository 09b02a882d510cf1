"""Reads `args`: a Python parameter list whose annotations are the registry's types."""

from __future__ import annotations

import ast
import math
from dataclasses import replace
from typing import Any

from opforge.core import dtypes
from opforge.core.errors import SourceError
from opforge.core.schema import MEMORY_FORMATS, REQUIRED, Default, Kind, Param

from .advice import for_type
from .source import Snippet

MAX_PARAMS = 64
_TENSOR_TYPES = {
    "Any": dtypes.ALL,
    "Real": dtypes.INTEGERS + dtypes.FLOATS,
    "Float": dtypes.FLOATS,
    "Integer": dtypes.INTEGERS,
    "Index": ("int32", "int64"),
    "Bool": ("bool",),
    "Mask": ("bool", "uint8"),
    "Complex": dtypes.COMPLEX,
    "Float8": dtypes.FLOAT8,
    **{short: (name,) for short, name in dtypes.SHORT_NAMES.items() if short != "bool"},
}
_PLAIN_TYPES: dict[str, dict[str, Any]] = {
    "bool": {"kind": Kind.BOOL},
    "int": {"kind": Kind.INT},
    "Nat": {"kind": Kind.INT, "minimum": 0},
    "Pos": {"kind": Kind.INT, "minimum": 1},
    "float": {"kind": Kind.FLOAT},
    "Scalar": {"kind": Kind.SCALAR},
    "DType": {"kind": Kind.DTYPE},
    "Ints": {"kind": Kind.INTS, "per_dim": True},
    "OneOrMore": {"kind": Kind.INTS, "per_dim": True, "one_or_more": True},
    "Seed": {"kind": Kind.INT, "is_seed": True},
    "Shape": {"kind": Kind.INTS, "per_dim": True, "minimum": 0},
    "Layout": {"kind": Kind.STR, "choices": ("strided",)},
    "Device": {"kind": Kind.STR, "choices": ("cpu",)},
    "MemoryFormat": {"kind": Kind.STR, "choices": MEMORY_FORMATS},
}
_GENERIC_TYPES = {
    "Dim": "Dim[self]",
    "Dims": "Dims[self]",
    "Literal": "Literal['a', 'b']",
    "Mut": "Mut[Any]",
    "list": "list[Any]",
}
_PLURALS = {Kind.INT: Kind.INTS, Kind.FLOAT: Kind.FLOATS, Kind.TENSOR: Kind.TENSORS}
_WORDS = {
    "inf": math.inf,
    "-inf": -math.inf,
    "none": None,
    "null": None,
    **dict.fromkeys(("true", "yes", "on"), True),  # as they are elsewhere in YAML
    **dict.fromkeys(("false", "no", "off"), False),
}
_EXAMPLES = {
    Kind.BOOL: "False",
    Kind.INT: "1",
    Kind.INTS: "[0, 1]",
    Kind.STR: "'text'",
    Kind.DTYPE: "f32",
    **dict.fromkeys((Kind.TENSOR, Kind.TENSORS, Kind.FLOATS), "None, with '| None' in the type"),
}
_DEFAULT_TYPES: dict[Kind, tuple[type, ...]] = {
    Kind.BOOL: (bool,),
    Kind.INT: (int,),
    Kind.FLOAT: (int, float),
    Kind.SCALAR: (bool, int, float),
    Kind.STR: (str,),
}


def read_signature(snippet: Snippet) -> dict[Param, ast.arg]:
    """The parameters in order, each with its place in the text."""
    if snippet.text.startswith("["):
        raise SourceError(snippet.start, 'args are one text, such as "x: Float, by: float"')
    match snippet.parse("def op(", "\n): ...").body:
        case [ast.FunctionDef(args=listed, returns=None)]:
            pass
        case _:
            raise SourceError(snippet.locate(), "expected a parameter list such as 'self: Any'")
    for unusual in (listed.vararg, listed.kwarg, *listed.posonlyargs):
        if unusual:
            raise snippet.error(unusual, "there is no *args, **kwargs or /; a list is list[Float]")
    if len(listed.args) + len(listed.kwonlyargs) > MAX_PARAMS:
        raise SourceError(
            snippet.start, f"an op may have at most {MAX_PARAMS} parameters (a limit)"
        )
    missing = [None] * (len(listed.args) - len(listed.defaults))
    defaults = [*missing, *listed.defaults, *listed.kw_defaults]
    params: dict[Param, ast.arg] = {}
    for node, default in zip(listed.args + listed.kwonlyargs, defaults, strict=True):
        if node.annotation is None:
            raise snippet.error(node, f"'{node.arg}' needs a type, such as '{node.arg}: Float'")
        if any(param.name == node.arg for param in params):
            raise snippet.error(node, f"there are two parameters named '{node.arg}'; rename one")
        if node.arg in (*dtypes.NAMES_IN_RULES, "COUNT", "_"):
            raise snippet.error(node, f"rules have a use for '{node.arg}'; choose another name")
        param = read_type(snippet, node.arg, node.annotation)
        if param.is_seed:
            if ast.unparse(node) != "seed: Seed" or node not in listed.kwonlyargs or default:
                raise snippet.error(node, "a random op's parameters end with '*, seed: Seed'")
        elif node.arg in ("backend", "seed"):
            raise snippet.error(node, f"'{node.arg}' is taken by opforge.call; choose another name")
        value = REQUIRED if default is None else _read_default(snippet, param, default)
        params[replace(param, keyword_only=node in listed.kwonlyargs, default=value)] = node
    return params


def read_type(snippet: Snippet, name: str, node: ast.expr) -> Param:
    return Param(name=name, annotation=ast.unparse(node), **_demands(snippet, node))


def _demands(snippet: Snippet, node: ast.expr) -> dict[str, Any]:
    """The fields of Param that a type sets."""
    match node:
        case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)):
            return {**_demands(snippet, inner), "optional": True}
        case ast.BinOp(ast.Name("DType"), ast.BitOr(), ast.Name("Float8")):
            return {"kind": Kind.DTYPE, "may_name_float8": True}
        case ast.BinOp(left, ast.BitOr(), right):
            sides = [_demands(snippet, side) for side in (left, right)]
            if any(side.keys() != {"kind", "dtypes"} for side in sides):
                raise snippet.error(node, "| joins two plain tensor types, or a type and None")
            allowed = sides[0]["dtypes"] + sides[1]["dtypes"]
            return {**sides[0], "dtypes": tuple(n for n in dtypes.ITEM_SIZE if n in allowed)}
        case ast.Subscript(ast.Name("bool"), length):
            return {"kind": Kind.INTS, "truths": True, "length": ast.unparse(length)}
        case ast.Name(name) if name in _TENSOR_TYPES:
            return {"kind": Kind.TENSOR, "dtypes": _TENSOR_TYPES[name]}
        case ast.Name(name) if name in _PLAIN_TYPES:
            return _PLAIN_TYPES[name]
        case ast.Subscript(ast.Name(name) as base, inside) if name in _TENSOR_TYPES:
            return {**_demands(snippet, base), "pattern": _read_pattern(snippet, inside)}
        case ast.Subscript(ast.BinOp(op=ast.BitOr()) as either, inside):
            demands = _demands(snippet, either)
            if demands.keys() == {"kind", "dtypes"}:
                return {**demands, "pattern": _read_pattern(snippet, inside)}
        case ast.Subscript(ast.Name("int" | "Nat" | "Pos") as base, length):
            demands = _demands(snippet, base)
            return {**demands, "kind": Kind.INTS, "per_dim": True, "length": ast.unparse(length)}
        case ast.Subscript(ast.Name("Dim"), ast.Name(tensor)):
            return {"kind": Kind.INT, "axis_of": tensor}
        case ast.Subscript(ast.Name("Dims"), ast.Name(tensor)):
            return {"kind": Kind.INTS, "axis_of": tensor, "per_dim": True}
        case ast.Subscript(ast.Name("Literal"), inside):
            words = [getattr(item, "value", None) for item in _items(inside)]
            if words and all(isinstance(word, str) and word.isprintable() for word in words):
                return {"kind": Kind.STR, "choices": tuple(words)}
        case ast.Subscript(ast.Name("Mut"), inside):
            demands = _demands(snippet, inside)
            if demands["kind"] not in (Kind.TENSOR, Kind.TENSORS):
                raise snippet.error(inside, "only tensors can be written in place")
            if demands.get("holes"):
                raise snippet.error(inside, "a list that is written in place cannot hold None")
            return {**demands, "mutable": True}
        case ast.Subscript(ast.Name("list"), inside):
            demands = _demands(snippet, inside)
            plural = _PLURALS.get(demands["kind"])
            if plural is Kind.TENSORS and "mutable" not in demands and "optional" in demands:
                demands = {**demands, "optional": False, "holes": True}
            if plural is None or any(map(demands.get, ("optional", "axis_of", "is_seed"))):
                raise snippet.error(inside, "a list holds tensors, int, Nat, Pos or float")
            return {**demands, "kind": plural}
    name = ast.unparse(node.value if isinstance(node, ast.Subscript) else node)
    if name in _GENERIC_TYPES:
        raise snippet.error(node, f"write {name} as in {_GENERIC_TYPES[name]}")
    if name in _PLAIN_TYPES:
        raise snippet.error(node, f"{name} takes nothing in brackets")
    name = name.rpartition(".")[2][:80]
    hint = for_type(name, [*_TENSOR_TYPES, *_PLAIN_TYPES, *_GENERIC_TYPES])
    if name == "Tensor":
        hint = "; a tensor's type names its dtypes, as Any, Real and Float do"
    raise snippet.error(node, f"unknown type '{name}'{hint}")


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _read_pattern(snippet: Snippet, node: ast.expr) -> tuple[str | int, ...]:
    pattern: list[str | int] = []
    for item in _items(node):
        match item:
            case ast.Name(name) | ast.Starred(ast.Name(name)) if name in dtypes.NAMES_IN_RULES:
                raise snippet.error(item, f"brackets hold dims; a dtype comes first: {name}[M, N]")
            case ast.Name(name):
                pattern.append(name)
            case ast.Constant(int(size)) if size < 2**63:
                pattern.append(int(size))
            case ast.Starred(ast.Name(name)) if not any(str(dim)[0] == "*" for dim in pattern):
                pattern.append(f"*{name}")
            case _:
                advice = "one may have a *, as in [*_, D]; assert anything else in the rules"
                raise snippet.error(item, f"a dim is a name, a number or _, and {advice}")
    return tuple(pattern)


def _read_default(snippet: Snippet, param: Param, node: ast.expr) -> Default:
    text = ast.unparse(node)
    if param.kind is Kind.DTYPE and dtypes.SHORT_NAMES.get(text) in param.allowed_dtypes:
        return dtypes.SHORT_NAMES[text]
    example = "[True, False]" if param.truths else _EXAMPLES.get(param.kind, "1e-5")
    value: Any
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(node)
    except (ValueError, TypeError):
        cause = f"the default of '{param.name}' must be a constant, such as {example}"
        raise snippet.error(node, cause) from None
    if value is None and param.optional:
        return None
    value = list(value) if isinstance(value, tuple) else value
    if type(value) is int and param.takes_one_number:
        value = [value]
    items = value if isinstance(value, list) else [value]
    if all(type(item) is not int or -(2**63) <= item < 2**63 for item in items):
        entry = bool if param.truths else int
        if param.kind is Kind.INTS and items is value and all(type(n) is entry for n in value):
            return tuple(value)
        allowed = not param.choices or value in param.choices
        if allowed and type(value) in _DEFAULT_TYPES.get(param.kind, ()):
            constant: Default = float(value) if param.kind is Kind.FLOAT else value
            return constant
    hint = f"; it needs one such as {example}"
    if value is None:
        hint = "; add '| None' to the type"
    elif param.choices:
        hint = f"; choose one of {', '.join(map(repr, param.choices))}"
    raise snippet.error(node, f"{text} cannot be the default of {param.annotation}{hint}")
