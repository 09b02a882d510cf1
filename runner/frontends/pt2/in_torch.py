"""A graph that we have read, rebuilt for PyTorch: to be decomposed, or to be run eagerly.

PyTorch never opens the archive. It is given calls of its own tensor ops, with plain arguments
under the names that their schemas have; no text from the archive becomes code.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opforge.core.arrays import Array, is_from_ml_dtypes
from opforge.core.errors import Unsupported

from .arithmetic import Expression, Unknown, size_of
from .decomposing import OPAQUE, Request, written_by
from .graph import COND, WHILE_LOOP, ExportedGraph, Form, Node, Ref, refs_in
from .sizes import INTEGER
from .torch_autocast import has_halves, with_casts, wrong_dtypes
from .torch_calls import (
    Caller,
    Finder,
    Results,
    called,
    converted,
    example,
    function_of,
    looked_up,
    overload,
    torch,
)
from .translation import IGNORED

# PyTorch knows how to write these in Core ATen, but does not do so unasked.
_ALSO_DECOMPOSED = (
    "aten::tril_indices",
    "aten::triu_indices",
    "aten::ldexp.Tensor",
)


def replay(
    graph: ExportedGraph,
    inputs: Sequence[Any],
    mutations: Mapping[str, Ref],
    call: Caller,
    other: Callable[[int, Callable[[Any], Any]], Results],
    around: Callable[[Node], Any] = lambda node: contextlib.nullcontext(),
    verify: Callable[[Node, Mapping[str, Any]], None] = lambda node, results: None,
) -> list[Any]:
    """`call(function, args, kwargs)` makes each call, and `other` gives the results of a node
    that PyTorch is not to run, from its number and a function that looks up its operands."""
    names = [ref.name for ref in refs_in(list(graph.inputs))]
    given = dict(zip(names, inputs, strict=True))
    # The graph may return an input's old value, or make it another's new one.
    values = given | {n: call(torch.ops.aten.clone.default, (given[n],), {}) for n in mutations}
    numbers = {id(node): number for number, node in enumerate(graph.all_nodes)}

    def inner(body: ExportedGraph, is_test: bool, *operands: Any) -> Any:
        pairs = zip(body.inputs, operands, strict=True)
        own = {ref.name: each for named, each in pairs for ref in refs_in(named)}
        run(body, own)
        outputs = tuple(looked_up(output, own) for output in body.outputs)
        return outputs[0] if is_test else outputs

    def control(node: Node, values: Mapping[str, Any]) -> Results:
        tests = (node.op == WHILE_LOOP, False)
        bodies = (functools.partial(inner, *pair) for pair in zip(node.bodies, tests, strict=False))
        plain = (looked_up(each, values) for each in node.arguments.values())
        lists = tuple if node.op in (COND, WHILE_LOOP) else list
        args = [next(bodies) if a is None else lists(a) if type(a) is list else a for a in plain]
        function = getattr(torch.ops.higher_order, node.op.partition("::")[2])
        made: Results = function(*args)
        return made

    def run(graph: ExportedGraph, values: dict[str, Any]) -> None:
        for node in graph.nodes:
            if node.op in IGNORED:
                continue
            with around(node):
                if node.bodies:
                    made = control(node, values)
                elif (function := function_of(node)) is None:
                    made = other(numbers[id(node)], lambda value: looked_up(value, values))
                else:
                    made = called(node, function, values, graph.forms, call)
                results = {n: each for n, each in zip(node.results, made, strict=False) if n}
                verify(node, results)
                if node.operands_as and len(results) > 1:
                    for name in [name for name in results if name in graph.forms]:
                        results[name] = converted(results[name], graph.forms[name].dtype, call)
            values.update(results)

    run(graph, values)
    for name, last in mutations.items():
        call(torch.ops.aten.copy_.default, (given[name], values[last.name]), {})
    return [looked_up(output, values) for output in graph.outputs]


def tensor_of(array: Array) -> Any:
    """A copy, with its dims in the same order in memory."""
    if is_from_ml_dtypes(array.dtype):
        return tensor_of(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array.copy("K")).clone()  # which PyTorch aligns as it likes


def eager_module(request: Request, weights: Mapping[str, Any], find: Finder) -> Any:
    """A GraphModule that runs op for op as the model was exported. It takes the tensors that are
    not among `weights`, and returns a tuple. `find` gives the ops that are not ATen's."""
    built, holder, inputs = torch.fx.Graph(), torch.nn.Module(), []
    graph = with_casts(request)
    if any(node.bodies for node in graph.nodes):
        raise Unsupported("a model with control flow cannot be rebuilt for eager PyTorch")
    for number, ref in enumerate(refs_in(list(graph.inputs))):
        if ref.name in weights:
            holder.register_buffer(f"weight_{number}", weights[ref.name])
            inputs.append(built.get_attr(f"weight_{number}"))
        elif ref.name in graph.forms:
            inputs.append(built.placeholder(f"input_{number}"))
        else:  # a dynamic integer
            inputs.append(request.shapes[ref.name][0])

    def other(number: int, look_up: Callable[[Any], Any]) -> Results:
        node = graph.nodes[number]
        if (function := function_of(node, find)) is None:
            raise Unsupported(f"PyTorch has no {node.op} to run")
        values = {name: look_up(Ref(name)) for name in node.reads()}
        return called(node, function, values, graph.forms, built.call_function)

    built.output(tuple(replay(graph, inputs, request.mutations, built.call_function, other)))
    return torch.fx.GraphModule(holder, built)


# Decomposing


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
    examples = [example(forms[name], request.shapes.get(name), symbols) for name in names]
    dynamic = [_dynamic_dims(forms[name]) for name in names]
    traced = _traced(request, names)
    with torch.no_grad(), _default_dtype_of(request.graph):
        exported = torch.export.export(
            traced, (examples,), dynamic_shapes=(dynamic,) if any(dynamic) else None, strict=False
        )
        exported = exported.run_decompositions(decomposition_table(request.kept))
    for graph in (m.graph for m in exported.graph_module.modules() if hasattr(m, "graph")):
        for node in graph.find_nodes(
            op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
        ):
            graph.erase_node(node)
        for node in graph.nodes:
            path = [*node.meta.get("nn_module_stack", {}).values()][-1:]
            module, origin = traced.paths.get(path[0][0] if path else "", ("", ""))
            node.meta["nn_module_stack"] = {"": (module, "")}
            node.meta["torch_fn"] = ("", f".{origin}")
            for unread in ("stack_trace", "from_node"):
                node.meta.pop(unread, None)
    exported.example_inputs = None
    with target.open("wb") as stream:
        torch.export.save(exported, stream)


@contextlib.contextmanager
def _default_dtype_of(graph: ExportedGraph) -> Iterator[None]:
    shown = next(filter(None, map(graph.default_dtype_in, graph.all_nodes)), "float32")
    before = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, shown))
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _dynamic_dims(form: Form) -> Any:
    auto = torch.export.Dim.AUTO
    dims = {dim: auto for dim, size in enumerate(form.shape) if isinstance(size, Expression)}
    return (auto if form.dtype == INTEGER else dims) if dims else None


def decomposition_table(kept: frozenset[str]) -> Any:
    """PyTorch's own, less what we run as it is."""
    table = torch.export.default_decompositions()
    for op in filter(None, map(overload, kept)):
        if op in table and not op.is_view and not op._schema.is_mutable:
            del table[op]
    for op in filter(None, map(overload, _ALSO_DECOMPOSED)):
        if op.name() not in kept and op in torch._decomp.decomposition_table:
            table[op] = torch._decomp.decomposition_table[op]
    return table


def _traced(request: Request, names: Sequence[str]) -> Any:
    """A module that replays the graph. Export records which submodule makes each call, so there
    is one for each module path and origin, and `paths` says what its name stands for."""
    graph = with_casts(request)
    used = graph.used() | {ref.name for ref in request.mutations.values()}

    is_mixed = has_halves(graph)

    def verify(node: Node, results: Mapping[str, Any]) -> None:
        tensors = {n: x for n, x in results.items() if n in used and n in graph.forms}
        for cause in wrong_dtypes(node, tensors, graph.forms):
            raise TypeError(cause)
        if is_mixed:  # an op's decomposition may promote otherwise than the op
            for tensor in tensors.values():
                torch.ops.aten._assert_tensor_metadata(tensor, dtype=tensor.dtype)

    class Scope(torch.nn.Module):  # type: ignore[misc]
        def forward(self, function: Any, args: Any, kwargs: Any) -> Any:
            return function(*args, **kwargs)

    class Model(torch.nn.Module):  # type: ignore[misc]
        def forward(self, inputs: list[Any]) -> Any:
            scopes = []
            given = zip(names, inputs, strict=True)
            shapes = {n: getattr(x, "shape", [x]) for n, x in given if n in request.sizes.forms}

            def around(node: Node) -> Any:
                scopes.append(getattr(self, submodules[node.module, node.origin]))
                return contextlib.nullcontext()

            def call(function: Any, args: Any, kwargs: Any) -> Any:
                if function is torch.ops.aten.view.default:  # decomposing may change the strides
                    function = torch.ops.aten.reshape.default
                return scopes[-1](function, args, kwargs) if scopes else function(*args, **kwargs)

            def opaque(number: int, look_up: Callable[[Any], Any]) -> Results:
                return _opaque(request, number, look_up, request.sizes.symbols(shapes))

            return tuple(replay(graph, inputs, request.mutations, call, opaque, around, verify))

    paths = dict.fromkeys((node.module, node.origin) for node in graph.all_nodes)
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
    node, forms = request.graph.all_nodes[number], request.graph.forms
    symbols = dict(symbols)
    for name in filter(forms.__contains__, node.reads()):  # some sizes may be from data
        for size, actual in zip(forms[name].shape, look_up(Ref(name)).shape, strict=True):
            if isinstance(size, Expression) and isinstance(size.term, str):
                symbols.setdefault(size.term, actual)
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
