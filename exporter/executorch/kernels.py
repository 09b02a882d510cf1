"""An op as an ExecuTorch kernel: an out variant, which is given the tensors for its results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from opforge.core.op import OpDef
from opforge.core.schema import REQUIRED, Kind, Param
from opforge.generator.rules.printing import c_number, c_string

from ..selection import Selection
from ..torch.schemas import (
    Argument,
    TorchSchema,
    alias,
    argument_for,
    base_type,
    torch_name,
    torch_schema,
)

# Together, these describe the result, so ExecuTorch gives an out variant none of them.
_TENSOR_OPTIONS = [
    ("dtype", "ScalarType"),
    ("layout", "Layout"),
    ("device", "Device"),
    ("pin_memory", "bool"),
]
# As ExecuTorch's code generator declares them.
_CPP_TYPES = {
    "bool": "bool",
    "int": "int64_t",
    "SymInt": "int64_t",
    "float": "double",
    "str": "std::string_view",
    "Tensor?": "std::optional<Tensor>",
    **{name: name for name in ("Tensor", "Scalar", "ScalarType", "Layout", "MemoryFormat")},
}


@dataclass(frozen=True)
class OutVariant:
    op: OpDef
    symbol: str
    schema: TorchSchema
    # For an op that writes in place: one that returns written copies after its other results.
    pure: TorchSchema | None
    parameters: tuple[str, ...]  # C++, like the rest
    values: tuple[str, ...]  # what the kernel gets for each of the op's parameters
    results: tuple[str, ...]
    outs: tuple[str, ...]

    @property
    def return_type(self) -> str:
        listed = ", ".join("Tensor &" for _ in self.schema.returns)
        return f"std::tuple<{listed}> " if len(self.schema.returns) > 1 else listed or "void "


def out_variant(selection: Selection, op: OpDef) -> OutVariant:
    schema, plain = op.schema, torch_schema(selection, op)
    options = _tensor_options(op)
    results = [] if schema.returned_argument else [_unused(name, op) for name in schema.results]
    copies = {p.name: _unused(f"new_{p.name}", op) for p in schema.params if p.mutable}
    is_list = schema.returns_list or any(
        p.mutable and p.kind is Kind.TENSORS for p in schema.params
    )
    outs = [*results, *copies.values()]
    suffix = "[]" if is_list else ""
    name = f"{torch_name(selection, op).replace('.', '_')}_pure" if copies else plain.name
    arguments = tuple(argument_for(param) for param in schema.params)
    given = [param for param in schema.params if param not in options]
    written = [Argument(out, f"Tensor{alias(i)}{suffix}", None, True) for i, out in enumerate(outs)]

    def value(param: Param) -> str:
        if param in options:
            return f"{outs[0]}_{'[0]' * is_list}.scalar_type()" if param.name == "dtype" else "none"
        if param.mutable:
            return f"call.copied({param.name}_, {copies[param.name]}_)"
        return _cpp_value(param)

    return OutVariant(
        op,
        selection.symbol_of(op),
        TorchSchema(
            f"{name}_out" if "." in name else f"{name}.out",
            (*map(argument_for, given), *written),
            () if is_list else tuple(out.type for out in written),
        ),
        TorchSchema(name, arguments, (f"Tensor{suffix}",) * len(outs)) if copies else None,
        (
            *(f"{_cpp_type(param)}{param.name}_" for param in given),
            *(f"{'ArrayRef<Tensor> ' if is_list else 'Tensor &'}{out}_" for out in outs),
        ),
        tuple(map(value, schema.params)),
        tuple(f"{result}_" for result in results),
        tuple(f"{out}_" for out in outs),
    )


def kernel_problems(op: OpDef) -> Iterator[str]:
    """Why ExecuTorch cannot hold an op that PyTorch can."""
    schema, options = op.schema, _tensor_options(op)
    written = [param for param in schema.params if param.mutable]
    new_results = 0 if schema.returned_argument else len(schema.results)
    has_list = schema.returns_list or any(param.kind is Kind.TENSORS for param in written)
    if schema.trimmed:
        yield "its kernel decides a result's length, which this export cannot pass on"
    if has_list and new_results + len(written) > 1:
        yield "a kernel can write one list of tensors, or several tensors, but not both"
    if not written and schema.short_name.partition(".")[0].endswith("_"):
        yield "ExecuTorch takes an op whose name ends in _ to write its first argument"
    for param in schema.params:
        if param.mutable and param.optional:
            yield f"{param.name} is written but may be None, which no result of a kernel can be"
        if base_type(param) == "Device" and param not in options:
            yield f"{param.name} is a device, which a program cannot hold"


def _tensor_options(op: OpDef) -> tuple[Param, ...]:
    params = tuple(param for param in op.schema.params if param.keyword_only)
    groups = (params[start : start + len(_TENSOR_OPTIONS)] for start in range(len(params)))
    return next((g for g in groups if [(p.name, base_type(p)) for p in g] == _TENSOR_OPTIONS), ())


def _unused(name: str, op: OpDef) -> str:
    return _unused(f"{name}_out", op) if op.schema.param(name) else name


def _cpp_type(param: Param) -> str:
    element, bracket, _ = base_type(param).partition("[")
    spelled = f"ArrayRef<{_CPP_TYPES[element]}>" if bracket else _CPP_TYPES[element]
    if argument_for(param).type.endswith("?"):
        spelled = f"std::optional<{spelled}>"
    return f"const {spelled} &" if param.kind in (Kind.TENSOR, Kind.SCALAR) else f"{spelled} "


def _cpp_value(param: Param) -> str:
    name, default = f"{param.name}_", param.default
    if param.is_seed:
        return f"{name} ? *{name} : fresh_seed()"
    if param.optional or default is REQUIRED or not argument_for(param).type.endswith("?"):
        return name
    # No schema can spell this default, so None stands for it.
    if isinstance(default, float):
        return f"{name}.value_or((double){c_number(default)})"
    return f"{name}.value_or({c_string(str(default))})"
