"""Turns a graph's nodes into steps, for inputs of known shapes."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.binding import bind
from opforge.core.checks import Plan
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Step
from opforge.core.seeds import takes_seed
from opforge.core.tensor import Tensor, dense_strides, is_row_major

from .arithmetic import NUMBER_OPS, Unknown, size_of
from .assertions import ASSERTIONS, conditions, on_items, refuse_zero, truisms
from .decompositions import AT_ITEM, DECOMPOSITIONS, LAYERS, RENAMED, VIEWS, WITHOUT_INDICES
from .decompositions.complexes import MAKERS, on_complex
from .decompositions.pairs import Pair, Stacked, is_complex, joined, require_form
from .decompositions.table import ASSERT
from .gaps import NO_SUCH_OP, OTHER_CONTROL_FLOW, Gap
from .graph import (
    FUNCTIONALISED,
    ExportedGraph,
    Form,
    Node,
    Ref,
    Word,
    refs_in,
    substituted,
)
from .items import NeedsData, Site, with_items
from .precision import CAST_BY_AUTOCAST, autocast_dtype, only_rounds
from .written_views import call_on_views, write_backs

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog

# Every value's shape and dtype are compared with the file's anyway.
IGNORED = frozenset({"aten::_assert_tensor_metadata", "aten::_print"})
# Where PyTorch decomposes a graph it does this too, since it also takes dropout and autocast.
LEFT_TO_PYTORCH = frozenset({"aten::scaled_dot_product_attention"})
_ON_NUMBERS = frozenset(
    f"aten::{name}"
    for name in (
        *("sym_size.int", "sym_numel", "sym_stride.int", "sym_storage_offset"),
        *("sym_is_contiguous", "_local_scalar_dense"),
    )
)
_FUNCTIONAL_BATCH_NORM = "aten::_native_batch_norm_legit_functional"
# Every value is row-major on the CPU, whatever PyTorch did.
_PLACEMENT = ("memory_format", "layout", "device", "pin_memory", "non_blocking")
# A number that was read from a tensor must not narrow the arithmetic that it joins.
_AS_NUMBER = {
    **dict.fromkeys(dtypes.NARROW_FLOATS + dtypes.FLOAT8, "float32"),
    **{name: "int32" for name in dtypes.INTEGERS if dtypes.ITEM_SIZE[name] < 4},
}


class _FalseAssertion(Exception):
    """One that needs no data to be judged."""


def functional_ops(catalog: Catalog) -> frozenset[str]:
    """What can be translated, but for the ops of the catalog that write in place."""
    special = {*IGNORED, *ASSERTIONS, *_ON_NUMBERS, *NUMBER_OPS, *MAKERS, _FUNCTIONAL_BATCH_NORM}
    return frozenset({*catalog.names, *RENAMED, *DECOMPOSITIONS, *special})


def written_arguments(op: str, catalog: Catalog) -> tuple[str, ...]:
    params = catalog.op(op).schema.params if op in catalog.names else ()
    return tuple(param.name for param in params if param.mutable)


class Translation:
    """`values` holds the inputs to begin with. A node that cannot be translated leaves a gap, and
    the rest goes on with the shapes that PyTorch recorded, so that every gap is found at once."""

    def __init__(
        self,
        graph: ExportedGraph,
        catalog: Catalog,
        values: dict[str, Any],
        weights: Mapping[Tensor, Array],
        symbols: Mapping[str, int],
        seed: int,
        changing: Collection[str] = (),
    ) -> None:
        """`changing` names the inputs that get new values in the end."""
        self.graph, self.catalog, self.values = graph, catalog, values
        self.steps: list[Step] = []
        self.gaps: list[Gap] = []
        self._weights, self._symbols = weights, symbols
        self._seed, self._seeds = seed, random.Random(seed)
        self._known = functional_ops(catalog).union(LAYERS)
        self._module = ""
        self._bases: dict[str, str] = {}  # of the values that PyTorch holds as views
        self._items: set[Tensor] = set()  # 0-d tensors that stand for numbers
        self._changing = {values[name] for name in changing}
        self._turn = 0
        self._study()

    def _study(self) -> None:
        graph = self.graph
        self._returned = {ref.name for ref in refs_in(list(graph.outputs))}
        self._write_backs, self._truisms = write_backs(graph), truisms(graph)
        reads = [node.reads() for node in graph.nodes]
        self._last_reads = {name: turn for turn, names in enumerate(reads) for name in names}
        self._needed: set[str | None] = set(self._returned)
        for node, names in zip(reversed(graph.nodes), reversed(reads), strict=True):
            if self._is_live(node):
                self._needed.update(names)

    def run(self, start: int = 0) -> None:
        """Raises OpError if the model asserts that its inputs' sizes are wrong."""
        for turn, node in enumerate(self.graph.nodes[start:], start):
            if node.op in IGNORED:
                continue
            self._turn = turn
            self._module, before = node.module, len(self.steps)
            why = self._translate(node)
            is_live = self._is_live(node)
            if why is not None or not is_live:
                del self.steps[before:]
            if why is not None:
                self._assume_results(node)
            if why is not None and is_live and (why or self._is_tensor_op(node)):
                forms = (
                    self.graph.forms.get(name or "") for name in [*node.reads(), *node.results]
                )
                dtype = next((form.dtype for form in forms if form), None)
                op = RENAMED.get(node.op, node.called)
                self.gaps.append(Gap(op, dtype, node.module, why or None, node.origin))
        self._module = ""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Adds a step. Several results come as a list."""
        if name == ASSERT:
            return self._assert(name, dict(zip(("self", "message"), args, strict=True)))
        op = self.catalog.op(name if "::" in name else f"aten::{name}")
        if is_random := takes_seed(op) and kwargs.get("seed") is None:
            kwargs["seed"] = self._seeds.getrandbits(63)
        arguments = bind(op.schema, args, kwargs)
        try:
            step = Step.of(op, arguments, module=self._module)
        except Unsupported:
            if not (op.schema.shapes_read_data or op.schema.trimmed):
                raise
            made = self._sized_by_data(Step(op, arguments, Plan(False), module=self._module))
        else:
            self.steps.append(replace(step, is_random=True) if is_random else step)
            made = step.plan.outputs
        if returned := op.schema.returned_argument:
            return arguments[returned]
        return list(made) if op.schema.returns_list or len(op.schema.results) > 1 else made[0]

    def _sized_by_data(self, call: Step) -> list[Tensor]:
        raise NeedsData(call)

    def _without_data(self, node: Node, need: NeedsData) -> str | None:
        return str(need)

    def _is_live(self, node: Node) -> bool:
        may_fail = node.op in ASSERTIONS and self._truisms.isdisjoint(node.reads())
        may_fail |= node.op == "aten::batch_norm" and bool(node.arguments.get("training"))
        is_always = node.called not in self._known or may_fail or bool(node.bodies)
        return is_always or not self._needed.isdisjoint(node.results)

    def _is_tensor_op(self, node: Node) -> bool:
        others = (NUMBER_OPS, _ON_NUMBERS, ASSERTIONS)
        return not node.bodies and not any(node.op in ops for ops in others)

    def _assert(self, op: str, arguments: Mapping[str, Any]) -> None:
        for condition, text in conditions(self.call, op, arguments):
            message = "".join(c if c.isprintable() else " " for c in text[:200])
            if isinstance(condition, Tensor):
                refuse_zero(self.call, condition)
                self.steps[-1] = replace(self.steps[-1], assertion=message)
            elif not condition:
                raise _FalseAssertion(message)

    def _translate(self, node: Node) -> str | None:
        """None, or why it cannot be done; that is empty if an earlier gap is to blame."""
        if node.called not in self._known:
            return OTHER_CONTROL_FLOW if node.called.startswith("higher_order::") else NO_SUCH_OP
        if written_arguments(node.op, self.catalog) and not node.copied:
            return "it writes in place"
        if not all(name in self.values for name in node.reads()):
            return ""
        try:
            arguments = {k: substituted(v, self._value) for k, v in node.arguments.items()}
            self._keep(node, self._in_recorded_precision(node, arguments))
        except _FalseAssertion as message:
            raise OpError(f"its inputs' sizes fail an assertion: {message}") from None
        except NeedsData as need:
            return self._without_data(node, need)
        except (OpError, Unsupported) as error:
            cause = str(error).removeprefix(f"{node.op.partition('::')[2]}: ")
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, Unknown) as e:
            cause = f"its arguments are not those of PyTorch's op ({e})"
        else:
            return None
        if self._items_of(node) and not node.bodies and node.op not in ASSERTIONS:
            return self._without_data(node, NeedsData())
        return cause

    def _items_of(self, node: Node) -> list[str]:
        """The numbers among its operands that are 0-d tensors here."""
        numbers = (name for name in node.reads() if name not in self.graph.forms)
        return [name for name in numbers if isinstance(self.values[name], Tensor)]

    def _value(self, named: Ref | Word) -> Any:
        if isinstance(named, Ref):
            return self.values[named.name]
        return NUMPY_DTYPES.get(named.name, named.name)

    def _in_recorded_precision(self, node: Node, arguments: dict[str, Any]) -> list[Any]:
        """The node's results. Its operands are converted as by autocast if, as they are, they are
        refused or give other dtypes than the file records."""
        forms, before = self.graph.forms, len(self.steps)
        if (dtype := autocast_dtype(node, forms, self._needed)) is None:
            return _listed(self._results(node, arguments))
        with contextlib.suppress(OpError):
            made = _listed(self._results(node, arguments))
            pairs = zip(node.results, made, strict=False)
            used = [(n, t) for n, t in pairs if n and n in self._needed and isinstance(t, Tensor)]
            if all(forms[name].dtype == tensor.dtype for name, tensor in used):
                return made
        del self.steps[before:]

        def cast(named: Ref | Word) -> Any:
            value = self._value(named)
            is_cast = isinstance(value, Tensor) and value.dtype in {*CAST_BY_AUTOCAST} - {dtype}
            if is_cast and value not in self._items:
                return self.call("_to_copy", value, dtype=dtype)
            return value

        arguments = {key: substituted(each, cast) for key, each in node.arguments.items()}
        if "half_to_float" in arguments:  # CUDA's softmax converts its own operand
            arguments["half_to_float"] = False
        return _listed(self._results(node, arguments))

    def _results(self, node: Node, arguments: dict[str, Any]) -> Any:
        op = node.op
        if node.results in self._write_backs:
            return arguments["src"]
        if op in ASSERTIONS:
            self._assert(op, arguments)
            return []
        if op in NUMBER_OPS:
            number = on_items(self.call, op, list(arguments.values()))
            if isinstance(number, Tensor):
                self._items.add(number)
            return number
        if op in _ON_NUMBERS:
            return self._number(node, arguments)
        if op in VIEWS:
            base = self._bases.get(viewed := node.arguments["self"].name, viewed)
            self._bases.update((name, base) for name in node.results if name)
        if op.startswith("aten::"):
            if arguments.get("layout") not in (None, "strided"):
                raise Unsupported("it makes a sparse tensor")
            arguments = _without(arguments, *_PLACEMENT)
        has_items = bool(self._items and self._items_of(node))
        if has_items and op not in AT_ITEM and not node.copied:
            return self._with_items(node, arguments)
        if op == FUNCTIONALISED:
            return self._on_views(node, arguments)
        if op in ("aten::as_strided", "aten::as_strided_copy"):
            return self._as_strided(node.arguments["self"].name, **_without(arguments, "self"))
        if op == "aten::as_strided_scatter":
            return self._strided_scatter(self.graph.forms[node.arguments["self"].name], arguments)
        if self.graph.default_dtype_in(node) == "float64":
            arguments = self._in_float64(op, arguments)
        if op in MAKERS or (op.startswith("aten::") and any(map(is_complex, arguments.values()))):
            return on_complex(self.call, RENAMED.get(op, op), arguments)
        if op not in self.catalog.names and (steps := DECOMPOSITIONS.get(op) or LAYERS.get(op)):
            return steps(self.call, **arguments)
        if op in WITHOUT_INDICES and self._needed.isdisjoint(filter(None, node.results[1:])):
            return WITHOUT_INDICES[op](self.call, **arguments)
        if op == _FUNCTIONAL_BATCH_NORM:
            statistics = ("running_mean", "running_var")
            node = replace(node, op=op.removesuffix("_functional"), copied=statistics)
        run = functools.partial(self.call, RENAMED.get(node.op, node.op))
        if op in AT_ITEM and has_items:
            run = functools.partial(AT_ITEM[op], self.call)
        if not node.copied:
            return run(**arguments)
        copies: list[Tensor] = []

        def copy(value: Any) -> Any:
            if isinstance(value, list):
                return [copy(item) for item in value]
            copies.append(value if self._is_spent(value, node) else self.call("clone", value))
            return copies[-1]

        copied = {key: copy(arguments[key]) for key in node.copied}
        made = run(**arguments | copied)
        return _listed(made)[: len(node.results) - len(copies)] + copies

    def _with_items(self, node: Node, arguments: dict[str, Any]) -> Any:
        items, first = {*map(Ref, self._items_of(node))}, next(iter(node.results), None)
        held = [key for key in arguments if not items.isdisjoint(refs_in(node.arguments[key]))]
        target = arguments.get("self")
        site = Site(
            self.call,
            self._recorded(first) if first and first in self.graph.forms else None,
            isinstance(target, Tensor) and self._is_spent(target, node),
        )
        return with_items(site, self.catalog, RENAMED.get(node.op, node.op), arguments, held)

    def _on_views(self, node: Node, arguments: dict[str, Any]) -> list[Any]:
        def strided(number: int, whole: Tensor, size: Any, stride: Any, offset: int) -> Any:
            form = self.graph.forms[node.arguments["_all_bases"][number].name]
            return self._strided(whole, form, size, stride, offset)

        written = written_arguments(node.called, self.catalog)
        made, bases = call_on_views(self.call, strided, written, arguments)
        return made[: len(node.results) - len(bases)] + bases

    def _is_spent(self, value: Tensor, node: Node) -> bool:
        """Whether it is a changing input, such as a cache, whose old contents die with the node."""
        if value not in self._changing:
            return False
        names = [name for name, each in self.values.items() if each is value]
        operands = [ref for ref in refs_in(list(node.arguments.values())) if ref.name in names]
        if len(operands) != 1 or not self._returned.isdisjoint(names):
            return False
        last = max(self._last_reads.get(name, 0) for name in names)
        return all(
            later.arguments["src"].name not in names
            if later.results in self._write_backs
            else not any(name in names for name in later.reads())
            for later in self.graph.nodes[self._turn + 1 : last + 1]
        )

    def _in_float64(self, op: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Our ops default to float32, and widening their results would bring back no digit."""
        if op in self.catalog.names and self.catalog.op(op).schema.param("dtype"):
            return arguments | {"dtype": "float64"}
        return {
            key: self.call("_to_copy", each, dtype="float64") if isinstance(each, Tensor) else each
            for key, each in arguments.items()
        }

    def _number(self, node: Node, arguments: dict[str, Any]) -> Any:
        tensor, form = arguments["self"], self.graph.forms[node.arguments["self"].name]
        match node.op.removeprefix("aten::"):
            case "sym_size.int":
                return tensor.shape[arguments["dim"]]
            case "sym_numel":
                return tensor.numel
            case "sym_stride.int":
                return size_of(form.strides[arguments["dim"]], self._symbols)
            case "sym_storage_offset":
                return size_of(form.offset, self._symbols)
            case "sym_is_contiguous":
                order = [*range(tensor.rank)]
                if str(arguments.get("memory_format")).startswith("channels_last"):
                    order = [*order[:1], *order[2:], *order[1:2]]
                strides = [size_of(form.strides[dim], self._symbols) for dim in order]
                return is_row_major([tensor.shape[dim] for dim in order], strides)
        if tensor in self._weights:
            return self._weights[tensor].item()
        item = self.call("view_copy", tensor, [])
        if tensor.dtype in _AS_NUMBER:
            item = self.call("_to_copy", item, dtype=_AS_NUMBER[tensor.dtype])
        self._items.add(item)
        return item

    def _as_strided(
        self, viewed: str, size: Any, stride: Any, storage_offset: int | None = None
    ) -> Any:
        """It addresses PyTorch's memory: that of the tensor behind any views, in its dim order."""
        name, forms = self._bases.get(viewed, viewed), self.graph.forms
        if storage_offset is None:
            storage_offset = size_of(forms[viewed].offset, self._symbols)
        return self._strided(self.values[name], forms[name], size, stride, storage_offset)

    def _strided(self, base: Tensor, form: Form, size: Any, stride: Any, start: Any) -> Any:
        memory = self.call("permute_copy", base, self._memory_order(base, form))
        offset = start - size_of(form.offset, self._symbols)
        return self.call("as_strided_copy", memory, size, stride, offset)

    def _strided_scatter(self, form: Form, arguments: dict[str, Any]) -> Any:
        """It too addresses PyTorch's memory."""
        order = self._memory_order(base := arguments["self"], form)
        start, own = arguments.get("storage_offset"), size_of(form.offset, self._symbols)
        moved = {
            "self": self.call("permute_copy", base, order),
            "storage_offset": 0 if start is None else start - own,
        }
        written = self.call("as_strided_scatter", **arguments | moved)
        return self.call("permute_copy", written, [order.index(dim) for dim in range(base.rank)])

    def _memory_order(self, base: Tensor, form: Form) -> list[int]:
        strides = [size_of(step, self._symbols) for step in form.strides]
        order = sorted(range(base.rank), key=lambda dim: -strides[dim])
        dims = zip(base.shape, strides, dense_strides(base.shape, order), strict=True)
        if any(count > 1 and step != dense for count, step, dense in dims):
            raise Unsupported("it addresses the memory of a tensor that is not dense")
        return order

    def _keep(self, node: Node, made: Sequence[Any]) -> None:
        if not self._needed.isdisjoint(filter(None, node.results[len(made) :])):
            raise Unsupported(f"the model uses more than the {len(made)} results that it has here")
        for name, value in zip(node.results, made, strict=False):
            if name is None:
                continue
            if isinstance(value, Pair | Stacked):
                require_form(value, self._recorded(name) if name in self._needed else None)
                if name in self._returned:
                    value = joined(self.call, value)
            elif name in self._needed and name in self.graph.forms:
                recorded = self._recorded(name)
                if not isinstance(value, Tensor) or (recorded and recorded.shape != value.shape):
                    raise Unsupported(f"it gives {value} here, but gave {recorded} in PyTorch")
                if (dtype := self.graph.forms[name].dtype) != value.dtype:
                    value = self._converted(node, value, dtype)
            self.values[name] = value
            if isinstance(value, Tensor) and not value.name:
                value.name = name

    def _converted(self, node: Node, result: Tensor, dtype: str) -> Any:
        """A result may only be rounded, unless a tensor that stands for a number set its dtype."""
        is_rounded = node.op.startswith("aten::") and only_rounds(result.dtype, dtype)
        if not is_rounded and not self._items_of(node):
            raise Unsupported(f"it gives {result.dtype} here, but gave {dtype} in PyTorch")
        return self.call("_to_copy", result, dtype=dtype)

    def _recorded(self, name: str) -> Tensor | None:
        form = self.graph.forms[name]
        with contextlib.suppress(Unknown):
            shape = [size_of(size, self._symbols) for size in form.shape]
            if all(isinstance(size, int) and size >= 0 for size in shape):
                return Tensor.dense(shape, form.dtype)
        return None

    def _assume_results(self, node: Node) -> None:
        for name in filter(None, node.results):
            recorded = self._recorded(name) if name in self.graph.forms else None
            if recorded and recorded.dtype in NUMPY_DTYPES:
                self.values[name] = recorded
            else:
                self.values.pop(name, None)


def _listed(made: Any) -> list[Any]:
    return made if isinstance(made, list) else [made]


def _without(arguments: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}
