"""An op in PyTorch's terms: its name and its schema. ExecuTorch uses the same ones."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opforge.core.dtypes import DTYPES
from opforge.core.errors import BadInput, Unsupported
from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY
from opforge.core.schema import MEMORY_FORMATS, REQUIRED, Kind, Param
from opforge.core.spelling import option

from ..selection import Selection

_TYPES = {
    Kind.BOOL: "bool",
    Kind.FLOAT: "float",
    Kind.SCALAR: "Scalar",
    Kind.DTYPE: "ScalarType",
    Kind.FLOATS: "float[]",
}
_PLAIN_TEXT = re.compile(r"[A-Za-z0-9_.+ -]*")
_PYTORCHS_NAMESPACES = ("aten", "prim", "prims", "higher_order", "inductor", "quantized", "c10d")
# Each is already an attribute where `torch.ops.namespace.op.overload` would look for it.
_TAKEN = {
    "namespace": ("import_module", "load_library", "loaded_libraries"),
    "name": ("name",),
    "overload": ("default", "op", "overloads"),
}
_SCHEMA_KEYWORDS = ("Ellipsis", "NoneType")


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    default: str | None = None
    keyword_only: bool = False

    def __str__(self) -> str:
        return f"{self.type} {self.name}" + ("" if self.default is None else f"={self.default}")


@dataclass(frozen=True)
class TorchSchema:
    name: str  # with its namespace and overload
    arguments: tuple[Argument, ...]
    returns: tuple[str, ...]

    def __str__(self) -> str:
        words = [str(argument) for argument in self.arguments]
        positional = sum(not argument.keyword_only for argument in self.arguments)
        if positional < len(words):
            words.insert(positional, "*")
        returns = self.returns[0] if len(self.returns) == 1 else f"({', '.join(self.returns)})"
        return f"{self.name}({', '.join(words)}) -> {returns}"


def torch_name(selection: Selection, op: OpDef) -> str:
    """Built-in ops move to the export's namespace, since their own belong to others."""
    pairs = ((each, selection.gradients.get(each.schema.name)) for each in selection.ops)
    forward = next((each for each, found in pairs if getattr(found, "op", None) is op), op)
    if forward.registry == REGISTRY or op.schema.name.startswith("aten::"):
        return f"{selection.name}::{op.schema.short_name}"
    return selection.name_of(op)


def torch_schema(selection: Selection, op: OpDef) -> TorchSchema:
    """An op that returns an argument returns nothing here: PyTorch traces no other kind."""
    schema, written = op.schema, [param for param in op.schema.params if param.mutable]
    arguments = tuple(
        argument_for(param, alias(written.index(param)) if param.mutable else "")
        for param in schema.params
    )
    returns = ("Tensor[]" if schema.returns_list else "Tensor",) * len(schema.results)
    name = torch_name(selection, op)
    if schema.torch_returns:
        stem, dot, overload = name.partition(".")
        name = f"{stem}_kernel{dot}{overload}"
    return TorchSchema(name, arguments, () if schema.returned_argument else returns)


def public_schema(selection: Selection, op: OpDef) -> TorchSchema:
    """With `torch_returns`, users call an op that PyTorch decomposes into the kernel's."""
    schema, kernel = op.schema, torch_schema(selection, op)
    types = dict.fromkeys(schema.results, "Tensor[]" if schema.returns_list else "Tensor")
    types |= {argument.name: argument.type for argument in kernel.arguments}
    returns = tuple(types[name] + "?" * bool(needed) for name, needed in schema.torch_returns)
    return TorchSchema(torch_name(selection, op), kernel.arguments, returns or kernel.returns)


def alias(number: int) -> str:
    """What marks a tensor as written, and as sharing memory with no other."""
    return f"({chr(ord('a') + number % 26) * (number // 26 + 1)}!)"


def argument_for(param: Param, mark: str = "") -> Argument:
    """A seed, and a default that no schema can spell, are left out by giving None."""
    may_omit = param.is_seed or not _can_spell_default(param)
    spelled = base_type(param).replace("Tensor", f"Tensor{mark}")
    optional = "?" if may_omit or param.optional else ""
    default = "None" if may_omit else _default(param)
    return Argument(param.name, spelled + optional, default, param.keyword_only)


def base_type(param: Param) -> str:
    match param.kind:
        case Kind.INT:
            return "int" if param.axis_of else "SymInt"
        case Kind.INTS if param.truths:
            return f"bool[{param.length if str(param.length).isdigit() else ''}]"
        case Kind.INTS:
            return "int[1]" if param.axis_of else "SymInt[]"  # one dim may stand for an `int[1]`
        case Kind.TENSOR:
            return "Tensor"
        case Kind.TENSORS:
            return "Tensor?[]" if param.holes else "Tensor[]"
        case Kind.STR if param.choices and set(param.choices) <= set(MEMORY_FORMATS):
            return "MemoryFormat"
        case Kind.STR:
            named = param.annotation.removesuffix(" | None")
            return named if named in ("Layout", "Device") else "str"
    return _TYPES[param.kind]


def _can_spell_default(param: Param) -> bool:
    if isinstance(param.default, str):
        return bool(_PLAIN_TEXT.fullmatch(param.default))
    return not isinstance(param.default, float) or math.isfinite(param.default)


def _default(param: Param) -> str | None:
    match param.default, base_type(param):
        case default, _ if default is REQUIRED:
            return None
        case str(name), "ScalarType":
            return str(DTYPES[name].scalar_type_code)
        case str(name), "MemoryFormat":
            return str(MEMORY_FORMATS.index(name))
        case str(), "Layout":
            return "0"
        case str(text), _:
            return f'"{text}"'
        case tuple(items), _:
            return f"[{','.join(str(bool(n) if param.truths else n) for n in items)}]"
    return str(param.default)


def problems(selection: Selection, op: OpDef) -> Iterator[str]:
    """Why PyTorch cannot hold the op."""
    namespace, _, short = torch_name(selection, op).partition("::")
    name, _, overload = short.partition(".")
    if namespace in _PYTORCHS_NAMESPACES:
        advice = f"choose another with {option('namespace')}"
        yield f"the namespace '{namespace}' is PyTorch's own; {advice}"
    for role, word in (("namespace", namespace), ("name", name), ("overload", overload)):
        if word in _TAKEN[role] or word.startswith("__") or _is_reserved(word):
            yield f"'{word}' cannot be an op's {role} in PyTorch"
    for param in op.schema.params:
        if _is_reserved(param.name) or not param.name.isascii():
            yield f"'{param.name}' cannot name a parameter in PyTorch"
        if param.optional and not _can_spell_default(param):
            yield f"a schema cannot spell the default of {param.name}, and None means another thing"


def _is_reserved(word: str) -> bool:
    return keyword.iskeyword(word) or word in _SCHEMA_KEYWORDS


def require_expressible(target: str, found: Iterable[tuple[OpDef, str]]) -> None:
    if lines := [f"\n  {op.schema.name}: {reason}" for op, reason in found]:
        advice = f"change these ops, or leave them out with {option('ops')}"
        raise Unsupported(f"cannot export to {target}; {advice}:{''.join(lines)}")


def require_distinct(selection: Selection) -> None:
    seen: dict[str, OpDef] = {}
    for op in selection.ops:
        for name in (torch_name(selection, op), torch_schema(selection, op).name):
            if (other := seen.setdefault(name, op)) is not op:
                both = f"{other.schema.name} and {op.schema.name}"
                raise BadInput(f"{both} would both be {name}; rename one")
