"""Reads a model's graph from its JSON."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opforge.core.dtypes import DTYPES
from opforge.core.errors import BadInput

from ..ops_file import MAX_STEPS
from .archive import Damage
from .arithmetic import Size, parse
from .graph import CONTROL, FUNCTIONALISED, ExportedGraph, Form, Node, Ref, Word, typed

_DTYPES = {
    9: "complex32",  # ours come last; the rest are named only so that a refusal can name them
    28: "uint16",
    **dict(enumerate(["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"], 31)),
    **dict(enumerate(["uint32", "uint64"], 34)),
    **{dtype.pt2_code: name for name, dtype in DTYPES.items()},
}
_MEMORY_FORMATS = {
    1: "contiguous_format",
    2: "channels_last",
    3: "channels_last_3d",
    4: "preserve_format",
}
_STRIDED = 7
_PLAIN: dict[str, type] = {"as_int": int, "as_bool": bool, "as_string": str}
_LISTS = {
    **{f"as_{k}s": f"as_{k}" for k in ("tensor", "int", "float", "bool", "string")},
    **{f"as_{k}s": f"as_{k}" for k in ("sym_int", "sym_bool", "sym_float", "optional_tensor")},
    "as_nested_tensors": "as_tensors",
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
}
_NAME = re.compile(r"\w{1,1000}")
_TARGET = re.compile(r"[\w.]{1,200}")
# How many arguments come before the graph that each wraps.
_WRAPPERS = {"higher_order::wrap_with_set_grad_enabled": 1, "higher_order::wrap_with_autocast": 4}


def variant(union: Any) -> tuple[str, Any]:
    if len(typed(dict, union)) != 1:
        raise Damage(f"it has {len(union)} fields where one belongs")
    return next(iter(union.items()))  # type: ignore[no-any-return]


def read_size(entry: Any) -> tuple[Size, int | None]:
    """And its value in the example."""
    kind, value = variant(entry)
    if kind == "as_int":
        return typed(int, value), value
    hint = value.get("hint")
    return parse(typed(str, value["expr_str"])), typed(int, hint["as_int"]) if hint else None


def read_form(fields: Any) -> Form:
    sizes = [read_size(size) for size in typed(list, fields["sizes"])]
    return Form(
        _dtype(fields["dtype"]),
        tuple(size for size, _ in sizes),
        tuple(read_size(stride)[0] for stride in fields["strides"]),
        read_size(fields["storage_offset"])[0],
        tuple(traced for _, traced in sizes),
        fields["layout"] != _STRIDED,
        typed(str, fields["device"]["type"]) if "device" in fields else "cpu",
    )


def read_graph(fields: Any, title: str, renamed: Mapping[str, str]) -> ExportedGraph:
    """`renamed` gives some inputs other names."""
    reader = _Reader(title, renamed)
    scope: dict[str, Any] = {}
    inputs = [reader.define(each, fields, scope) for each in fields["inputs"]]
    outputs = reader.body(fields, scope, None)
    return ExportedGraph(tuple(inputs), tuple(reader.nodes), tuple(outputs), reader.forms)


def _dtype(number: Any) -> str:
    return _DTYPES.get(number, f"dtype number {typed(int, number)}")


def _op_name(target: Any) -> str:
    if not _TARGET.fullmatch(typed(str, target)):
        raise Damage(f"{target[:60]!r} is not the name of an op")
    if not target.startswith("torch.ops."):
        return str(target)
    namespace, _, name = target.removeprefix("torch.ops.").partition(".")
    return f"{namespace}::{name.removesuffix('.default')}"


def _module_path(node: Any) -> str:
    """The stack has `key,path,class` for each module, outermost first."""
    innermost = typed(str, node["metadata"].get("nn_module_stack", "")).rpartition(";")[2]
    path = innermost.split(",")[-2] if innermost.count(",") >= 2 else ""
    return "".join(c if c.isprintable() else "?" for c in path[:200])


def _origin(node: Any) -> str:
    """From text such as `pinv_1;builtin_function_or_method.pinv`."""
    called = typed(str, node["metadata"].get("torch_fn", "")).rpartition(";")[2].split(".")
    return called[1] if len(called) > 1 and _NAME.fullmatch(called[1]) else ""


def _argument(entry: Any, named: Callable[[str, bool], Any]) -> Any:
    """`named` is given each value's name, and whether it is a tensor's."""
    kind, value = variant(entry)
    if kind in _PLAIN:
        return typed(_PLAIN[kind], value)
    if kind in _LISTS:
        return [_argument({_LISTS[kind]: item}, named) for item in typed(list, value)]
    match kind:
        case "as_tensor":
            return named(typed(str, value["name"]), True)
        case "as_name":
            return named(typed(str, value), False)
        case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
            return _argument(value, named)
        case "as_float":  # an infinity or NaN is a string
            return float(str(value))
        case "as_complex":
            return complex(float(str(value["real"])), float(str(value["imag"])))
        case "as_scalar_type":
            return Word(_dtype(value))
        case "as_memory_format":
            return Word(_MEMORY_FORMATS[value])
        case "as_layout":
            return Word("strided" if value == _STRIDED else "sparse_coo")
        case "as_device":
            return Word("cpu")
        case "as_operator":
            return _op_name(value)
        case "as_none" | "as_graph" | "as_custom_obj" | "as_string_to_argument":
            return None  # a graph is read apart, and no registry can have an op with the last two
    raise Damage(f"an argument is of the unknown kind {kind[:40]!r}")


class _Reader:
    """A scope maps the names of one graph, or of one that is wrapped in it, to their values."""

    def __init__(self, title: str, renamed: Mapping[str, str]) -> None:
        self.title, self._renamed = title, renamed
        self.nodes: list[Node] = []
        self.forms: dict[str, Form] = {}
        self._taken: set[str] = set()
        self._count = 0

    def define(self, entry: Any, graph: Any, scope: dict[str, Any]) -> Any:
        def new(name: str, is_tensor: bool) -> Ref:
            if not _NAME.fullmatch(name):
                raise Damage(f"{name[:60]!r} is not the name of a value")
            unique = self._renamed.get(name, name)
            while unique in self._taken:
                unique = f"{unique}_{len(self._taken)}"
            self._taken.add(unique)
            if is_tensor:
                self.forms[unique] = read_form(graph["tensor_values"][name])
            scope[name] = Ref(unique)
            return Ref(unique)

        return _argument(entry, new)

    def body(self, graph: Any, scope: dict[str, Any], autocast: bool | None) -> list[Any]:
        def used(name: str, _: bool) -> Any:
            if name not in scope:
                raise Damage(f"the value {name[:60]!r} is used before it is made")
            return scope[name]

        self._count += len(graph["nodes"])
        if self._count > MAX_STEPS:
            raise BadInput(
                f"{self.title}: a program may have at most {MAX_STEPS:,} steps (a limit)"
            )
        for node in graph["nodes"]:
            op, listed = _op_name(node["target"]), typed(list, node["inputs"])
            values = [_argument(each["arg"], used) for each in listed]
            if op in _WRAPPERS:
                self._unwrap(node, values, _WRAPPERS[op], scope, autocast)
                continue
            names = [typed(str, each["name"]) or str(i) for i, each in enumerate(listed)]
            made = [self.define(each, graph, scope) for each in node["outputs"]]
            arguments, module = dict(zip(names, values, strict=True)), _module_path(node)
            plain = Node(
                op, arguments, _flat_names(made), module, autocast=autocast, origin=_origin(node)
            )
            if op in CONTROL:
                inner = (each["arg"]["as_graph"] for each in listed if "as_graph" in each["arg"])
                plain = replace(
                    plain, bodies=tuple(self._inner(g["graph"], autocast) for g in inner)
                )
            self.nodes.append(_defunctionalised(plain) if op == FUNCTIONALISED else plain)
        return [_argument(each, used) for each in graph["outputs"]]

    def _inner(self, graph: Any, autocast: bool | None) -> ExportedGraph:
        outer, self.nodes, scope = self.nodes, [], dict[str, Any]()
        inputs = [self.define(each, graph, scope) for each in graph["inputs"]]
        outputs = self.body(graph, scope, autocast)
        nodes, self.nodes = self.nodes, outer
        return ExportedGraph(tuple(inputs), tuple(nodes), tuple(outputs), self.forms)

    def _unwrap(
        self, node: Any, values: list[Any], at: int, scope: dict[str, Any], autocast: bool | None
    ) -> None:
        inner = node["inputs"][at]["arg"]["as_graph"]["graph"]
        if at > 1:  # device, dtype, enabled
            autocast = bool(values[2])
        operands = zip(names_in(inner["inputs"]), values[at + 1 :], strict=True)
        results = self.body(inner, dict(operands), autocast)
        scope.update(zip(names_in(node["outputs"]), results, strict=False))


def _flat_names(values: Sequence[Any]) -> tuple[str | None, ...]:
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return tuple(item.name if isinstance(item, Ref) else None for item in flat)


def names_in(fields: Any) -> list[str]:
    named = [_argument(each, lambda name, _: Ref(name)) for each in fields]
    return [name or "" for name in _flat_names(named)]


def _defunctionalised(node: Node) -> Node:
    """The call inside PyTorch's wrapper for a custom op that writes in place, if what it writes
    is whole tensors. It returns the op's results, or one None, and then the new values."""
    arguments = dict(node.arguments)
    op, bases = typed(str, arguments.pop("0")), arguments.pop("_all_bases", None)
    marks = {key: arguments.pop(key) for key in list(arguments) if key.startswith("_")}
    indices = {
        key[1:].removesuffix("_base_index"): index
        for key, index in marks.items()
        if key.endswith("_base_index")
    }
    if not bases or not len(marks) == len(indices) == len(bases):
        return node
    if set(indices.values()) != set(range(len(bases))):
        return node
    arguments |= {name: bases[index] for name, index in indices.items()}
    copied = tuple(sorted(indices, key=indices.__getitem__))
    return replace(node, op=op, arguments=arguments, copied=copied)
