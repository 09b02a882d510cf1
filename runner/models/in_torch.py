"""A graph that we have read, rebuilt for PyTorch: to be decomposed, or to be run as a peer.

PyTorch never opens the archive. It is given calls of its own tensor ops, with plain arguments
under the names that their schemas have; no text from the archive becomes code.
"""

from __future__ import annotations

import contextlib
import importlib
import operator
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...generator.errors import Unsupported
from ..arrays import Array
from .arithmetic import NUMBER_OPS, Expression, Unknown, calculate, size_of
from .decomposing import OPAQUE, REFUSED, Request, written_by
from .graph import Form, Graph, Node, Ref, Word, refs_in, substituted
from .sizes import INTEGER
from .translation import IGNORED

torch: Any = importlib.import_module("torch")

Results = Sequence[Any]
_SYMBOLIC = ("sym_max", "sym_min", "sym_not", "sym_float", "sym_int", "sym_ite", "_sym_sqrt")
# PyTorch knows how to write these in Core ATen, but does not do so unasked.
_ALSO_DECOMPOSED = (
    "aten::tril_indices",
    "aten::triu_indices",
    "aten::bucketize.Tensor",
    "aten::ldexp.Tensor",
)


def function_of(node: Node) -> Callable[..., Any] | None:
    """None unless it is arithmetic, or one of ATen's tensor ops that names no file."""
    if node.op in NUMBER_OPS:
        if (name := node.op.removeprefix("torch.")) in _SYMBOLIC:
            return getattr(torch, name)  # type: ignore[no-any-return]
        return lambda *values: calculate(node.op, *values)
    op = _overload(node.op)
    names = {argument.name for argument in op._schema.arguments} if op else set()
    return op if op and "filename" not in names and names.issuperset(node.arguments) else None


def _overload(name: str) -> Any:
    namespace, _, short = name.partition("::")
    stem, _, overload = short.partition(".")
    if namespace not in ("aten", "prims") or not torch._C._dispatch_has_kernel(name):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), stem), overload or "default")


def replay(
    graph: Graph,
    inputs: Sequence[Any],
    mutations: Mapping[str, Ref],
    call: Callable[..., Any],
    other: Callable[[int, Callable[[Any], Any]], Results],
    around: Callable[[Node], Any] = lambda node: contextlib.nullcontext(),
) -> list[Any]:
    """`call(function, args, kwargs)` makes each call, and `other` gives the results of a node
    that PyTorch is not to run, from its number and a function that looks up its operands."""
    names = [ref.name for ref in refs_in(list(graph.inputs))]
    given = dict(zip(names, inputs, strict=True))
    # The graph may return an input's old value, or make it another's new one.
    values = given | {n: call(torch.ops.aten.clone.default, (given[n],), {}) for n in mutations}

    def named(each: Ref | Word) -> Any:
        if isinstance(each, Ref):
            return values[each.name]
        return torch.device("cpu") if each.name == "cpu" else getattr(torch, each.name)

    for number, node in enumerate(graph.nodes):
        if node.op in IGNORED:
            continue
        with around(node):
            if (function := function_of(node)) is None:
                made = other(number, lambda value: substituted(value, named))
            else:
                arguments = {key: substituted(each, named) for key, each in node.arguments.items()}
                made = _called(node, function, arguments, call)
        values.update((name, each) for name, each in zip(node.results, made, strict=False) if name)
    for name, last in mutations.items():
        call(torch.ops.aten.copy_.default, (given[name], values[last.name]), {})
    return [substituted(output, named) for output in graph.outputs]


def _called(node: Node, function: Any, arguments: dict[str, Any], call: Any) -> Results:
    if node.op in NUMBER_OPS:
        return [call(function, tuple(arguments.values()), {})]
    args, returns = [], function._schema.returns
    for parameter in function._schema.arguments:
        if parameter.kwarg_only or parameter.name not in arguments:
            break
        args.append(arguments.pop(parameter.name))
    made = call(_autocast(function, node.autocast), tuple(args), arguments)
    if len(returns) == 1 and not isinstance(returns[0].type, torch.ListType):
        return [made]
    return [call(operator.getitem, (made, i), {}) for i in range(len(node.results))]


def _autocast(function: Any, dtype: str | None) -> Any:
    def cast(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", getattr(torch, str(dtype))):
            return function(*args, **kwargs)

    return cast if dtype else function


def tensor_of(array: Array) -> Any:
    """A copy, with its dims in the same order in memory."""
    if array.dtype.name == "bfloat16":
        return tensor_of(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array.copy("K")).clone()  # which PyTorch aligns as it likes


def peer_module(request: Request, weights: Mapping[str, Any]) -> Callable[..., Any]:
    """Eager PyTorch, op for op as the model was exported. It takes the inputs that are not among
    `weights`, and returns a tuple."""
    built, holder, inputs = torch.fx.Graph(), torch.nn.Module(), []
    for number, ref in enumerate(refs_in(list(request.graph.inputs))):
        if ref.name in weights:
            holder.register_buffer(f"weight_{number}", weights[ref.name])
            inputs.append(built.get_attr(f"weight_{number}"))
        else:
            inputs.append(built.placeholder(f"input_{number}"))

    def refuse(number: int, _: Any) -> Results:
        raise Unsupported(f"PyTorch has no {request.graph.nodes[number].op} to run")

    outputs = replay(request.graph, inputs, request.mutations, built.call_function, refuse)
    built.output(tuple(outputs))
    return torch.fx.GraphModule(holder, built)  # type: ignore[no-any-return]


# Decomposing


def main(target: str) -> int:
    request: Request = pickle.load(sys.stdin.buffer)  # from the parent, which made it
    try:
        save_decomposed(request, Path(target))
    except Exception as error:
        print(f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0])
        return REFUSED
    return 0


def save_decomposed(request: Request, target: Path) -> None:
    if not hasattr(torch.ops.opforge_model, "opaque"):
        torch.library.define(
            OPAQUE, "(Tensor[] tensors, SymInt[] numbers, Tensor[] likes, int node) -> Tensor[]"
        )
        torch.library.register_fake(OPAQUE, lambda *args: [t.new_empty(t.shape) for t in args[2]])
        torch.fx.node.has_side_effect(torch.ops.opforge_model.opaque.default)  # for all we know
    forms = {**request.graph.forms, **request.sizes.forms}
    symbols = request.sizes.symbols(request.shapes)
    names = [ref.name for ref in refs_in(list(request.graph.inputs))]
    examples = [_example(forms[name], request.shapes.get(name), symbols) for name in names]
    dynamic = [_dynamic_dims(forms[name]) for name in names]
    traced = _traced(request, names)
    with torch.no_grad(), _default_dtype_of(request.graph):
        exported = torch.export.export(
            traced, (examples,), dynamic_shapes=(dynamic,) if any(dynamic) else None, strict=False
        )
        exported = exported.run_decompositions(_table(request.kept))
    for node in exported.graph.nodes:
        path = [*node.meta.get("nn_module_stack", {}).values()][-1:]
        module = traced.paths.get(path[0][0], "") if path else ""
        node.meta["nn_module_stack"] = {"": (module, "")}
        for unread in ("stack_trace", "from_node"):
            node.meta.pop(unread, None)
    exported.example_inputs = None
    with target.open("wb") as stream:
        torch.export.save(exported, stream)


@contextlib.contextmanager
def _default_dtype_of(graph: Graph) -> Iterator[None]:
    shown = next(filter(None, map(graph.default_dtype_in, graph.nodes)), "float32")
    before = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, shown))
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _example(form: Form, shape: Sequence[int] | None, symbols: Mapping[str, int]) -> Any:
    """Its memory is never touched."""
    sizes = [size_of(size, symbols) for size in form.shape] if shape is None else list(shape)
    if form.dtype == INTEGER:
        return sizes[0]
    strides = [size_of(stride, symbols) for stride in form.strides]
    return torch.empty_strided(sizes, strides, dtype=getattr(torch, form.dtype))


def _dynamic_dims(form: Form) -> Any:
    auto = torch.export.Dim.AUTO
    dims = {dim: auto for dim, size in enumerate(form.shape) if isinstance(size, Expression)}
    return (auto if form.dtype == INTEGER else dims) if dims else None


def _table(kept: frozenset[str]) -> Any:
    """PyTorch's own, less what we run as it is."""
    table = torch.export.default_decompositions()
    for op in filter(None, map(_overload, kept)):
        if op in table and not op.is_view and not op._schema.is_mutable:
            del table[op]
    for op in filter(None, map(_overload, _ALSO_DECOMPOSED)):
        if op.name() not in kept and op in torch._decomp.decomposition_table:
            table[op] = torch._decomp.decomposition_table[op]
    return table


def _traced(request: Request, names: Sequence[str]) -> Any:
    """A module that replays the graph. Export records which submodule makes each call, so there
    is one for each module path, and `paths` says what its name stands for."""
    graph = request.graph

    class Scope(torch.nn.Module):  # type: ignore[misc]
        def forward(self, function: Any, args: Any, kwargs: Any) -> Any:
            return function(*args, **kwargs)

    class Model(torch.nn.Module):  # type: ignore[misc]
        def forward(self, inputs: list[Any]) -> Any:
            scopes = []
            given = zip(names, inputs, strict=True)
            shapes = {n: getattr(x, "shape", [x]) for n, x in given if n in request.sizes.forms}

            def around(node: Node) -> Any:
                scopes.append(getattr(self, submodules[node.module]))
                return contextlib.nullcontext()

            def call(function: Any, args: Any, kwargs: Any) -> Any:
                if function is torch.ops.aten.view.default:  # decomposing may change the strides
                    function = torch.ops.aten.reshape.default
                return scopes[-1](function, args, kwargs) if scopes else function(*args, **kwargs)

            def opaque(number: int, look_up: Callable[[Any], Any]) -> Results:
                return _opaque(request, number, look_up, request.sizes.symbols(shapes))

            return tuple(replay(graph, inputs, request.mutations, call, opaque, around))

    paths = dict.fromkeys(node.module for node in graph.nodes)
    submodules = {path: f"scope_{number}" for number, path in enumerate(paths)}
    model = Model()
    for name in submodules.values():
        model.add_module(name, Scope())
    model.paths = {name: path for path, name in submodules.items()}
    return model


def _opaque(
    request: Request, number: int, look_up: Callable[[Any], Any], symbols: Mapping[str, Any]
) -> Results:
    """Results of the recorded shapes, and new values for the arguments that the node writes."""
    node, forms = request.graph.nodes[number], request.graph.forms
    results = [forms[name] for name in node.results if name and name in forms]
    try:
        shapes = [[size_of(size, symbols) for size in form.shape] for form in results]
    except Unknown:
        raise RuntimeError(f"the shape that {node.op} gives depends on data") from None
    pairs = zip(shapes, results, strict=True)
    likes = [torch.empty(shape, dtype=getattr(torch, form.dtype)) for shape, form in pairs]
    written = look_up(list(refs_in([node.arguments[key] for key in written_by(node, request)])))
    reads = [Ref(name) for name in node.reads()]
    tensors = look_up([ref for ref in reads if ref.name in forms])
    numbers = look_up([ref for ref in reads if ref.name not in forms])
    made = torch.ops.opforge_model.opaque(tensors, numbers, likes + written, number)
    for tensor, value in zip(written, made[len(likes) :], strict=True):
        tensor.copy_(value)
    remaining = iter(made)
    return [next(remaining) if name in forms else None for name in node.results]
