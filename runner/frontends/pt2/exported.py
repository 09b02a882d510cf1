"""What an archive says of its model besides the graph: weights, arguments, results and sizes."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import BadInput, Unsupported

from .archive import Archive, Damage, reading
from .conditions import read_guards, read_ranges
from .formats import model_in
from .graph import ExportedGraph, Form, Ref, typed
from .graph_json import names_in, read_form, read_graph, read_size, variant
from .nesting import Tree, read_tree
from .pickles import Subclass
from .sizes import INTEGER, Sizes
from .subclasses import ADVICE, Subclasses, Weight, unwrapped

_STORED = ("parameter", "buffer", "tensor_constant")


class Exported:
    """Inputs and values go by their names in the graph."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self._loaded: dict[str, Array] = {}
        self._subclasses = Subclasses(archive)
        self.name, document = model_in(archive)
        with reading(archive.name):
            module = document["graph_module"]
            # `keywords` are the last keys of `takes`, in the order of export's kwargs.
            self.takes, self.keywords, self.gives = _trees(module)
            self._renamed = _argument_names(module, self.takes)
            self.graph: ExportedGraph = read_graph(module["graph"], archive.name, self._renamed)
            self.weights: dict[str, Weight] = {}
            self.given: list[Any] = []  # for each leaf of `takes`: a Ref, or the traced constant
            self.returned: list[Any] = []  # likewise for `gives`
            self.mutations: dict[str, Ref] = {}  # the last value of each input that changes
            self._read_inputs(module["signature"]["input_specs"])
            self._read_outputs(module["signature"]["output_specs"])
            self.graph, self.weights = unwrapped(self.graph, self.weights)
            counts = [sum(1 for _ in tree.paths()) for tree in (self.takes, self.gives)]
            if counts != [len(self.given), len(self.returned)]:
                raise Damage("its signature does not fit its graph")
            forms = {r.name: self._form(r, module["graph"]) for r in self.given if type(r) is Ref}
            code = document.get("guards_code", [])
            guards = read_guards(code, self.takes, self.given, self._renamed)
            self.sizes = Sizes(forms, [*read_ranges(document["range_constraints"]), *guards])

    def named_only(self) -> list[str]:
        """The inputs under keywords, if there are several such keywords: the file does not keep
        their order in `forward`."""
        leaves = zip(self.takes.paths(), self.given, strict=True)
        keys = {r.name: at[0] for at, r in leaves if type(r) is Ref and at[0] in self.keywords}
        return list(keys) if len(set(keys.values())) > 1 else []

    def array(self, name: str) -> Array:
        """A weight, in place and with its checksum not yet compared."""
        weight, path = self.weights[name], self.archive.name
        form, traced = weight.form, self.graph.forms[name]
        if form and (form.is_sparse or form.dtype not in NUMPY_DTYPES):
            kind = "sparse" if form.is_sparse else traced.dtype
            raise Unsupported(
                f"{path}: {weight.title} is {kind}, which no op here takes; "
                "export the model with plain tensors"
            )
        if form is None or weight.attributes:
            return self._inner_tensor(weight, traced)
        with reading(path):
            if (form.dtype, form.shape) != (traced.dtype, traced.shape):
                raise Damage(f"{weight.title} is not of the shape and dtype that its graph takes")
            if self.archive.is_empty(weight.member) and 0 not in form.shape:
                raise BadInput(
                    f"{path} holds no values for {weight.title}; "
                    "export a model whose weights are neither fake nor on the meta device"
                )
            layout: Any = form.shape, form.strides, form.offset
            return self.archive.array(weight.member, form.dtype, *layout)

    def _inner_tensor(self, weight: Weight, traced: Form) -> Array:
        with reading(self.archive.name):
            found = self._subclasses.find(weight)
            if isinstance(found, np.ndarray) and weight.attributes:
                if (found.dtype.name, found.shape) == (traced.dtype, traced.shape):
                    return found
                raise Damage(f"{weight.title} is not of the shape and dtype that its graph takes")
        named = f" ({found.name})" if isinstance(found, Subclass) else ""
        cause = f"{weight.title} is a tensor subclass{named}, which no op here takes"
        raise Unsupported(f"{self.archive.name}: {cause}; {ADVICE}")

    def loaded(self, name: str) -> Array:
        """A weight, verified and row-major. The programs for every shape share the one array."""
        if name not in self._loaded:
            array = self.array(name)
            with reading(self.archive.name):
                self.archive.verify(self.weights[name].member)
            if (dense := np.require(array, requirements=["C", "A"])) is not array:
                dense.flags.writeable = False
                self.archive.release()
            self._loaded[name] = dense
        return self._loaded[name]

    def _read_inputs(self, specs: Any) -> None:
        table = {**self._table("constants"), **self._table("weights")}
        for spec, value in zip(specs, self.graph.inputs, strict=True):
            kind, fields = variant(spec)
            if kind in _STORED:
                if value.name not in self.graph.forms:
                    raise Damage(f"the weight {value.name} is no tensor")
                self.weights[value.name] = table[fields[f"{kind}_name"]]
            elif kind in ("user_input", "constant_input") and not isinstance(value, list):
                self.given.append(value)
            else:
                what = "a TorchScript object" if kind == "custom_obj" else "an op with side effects"
                raise Unsupported(f"{self.archive.name} uses {what}, which a program cannot hold")

    def _table(self, folder: str) -> dict[str, Weight]:
        config = self.archive.json(f"data/{folder}/{self.name}_{folder}_config.json")["config"]
        return {
            title: Weight(
                title,
                f"data/{folder}/{typed(str, fields['path_name'])}",
                None if fields["use_pickle"] else read_form(fields["tensor_meta"]),
            )
            for title, fields in config.items()
        }

    def _read_outputs(self, specs: Any) -> None:
        by_title = {weight.title: name for name, weight in self.weights.items()}
        for spec, value in zip(specs, self.graph.outputs, strict=True):
            kind, fields = variant(spec)
            if kind in ("user_output", "loss_output") and not isinstance(value, list):
                self.returned.append(value)
            elif kind.endswith("_mutation"):
                title = fields[kind.replace("_mutation", "_name")]
                is_given = kind == "user_input_mutation"
                name = self._renamed.get(title, title) if is_given else by_title[title]
                if Ref(name) not in self.graph.inputs or {name, value.name} - {*self.graph.forms}:
                    raise Damage(f"it changes {name}, which is not one of its tensors")
                self.mutations[name] = value
            else:
                what = f"an output of the kind {kind[:40]}"
                raise Unsupported(f"{self.archive.name} has {what}; export it for inference")

    def _form(self, given: Ref, graph: Any) -> Form:
        if given.name in self.graph.forms:
            return self.graph.forms[given.name]
        name = next((old for old, new in self._renamed.items() if new == given.name), given.name)
        if name not in graph["sym_int_values"]:
            what = f"the input {given.name} is a dynamic float or bool"
            raise Unsupported(f"{self.archive.name}: {what}; make it a tensor")
        size, traced = read_size(graph["sym_int_values"][name])
        return Form(INTEGER, (size,), (), 0, (traced,))


def _trees(module: Any) -> tuple[Tree, tuple[str, ...], Tree]:
    """The arguments as a dict, the names of those that were given by name, and the results."""
    signature = module["module_call_graph"][0]["signature"]
    named_tuples = module.get("treespec_namedtuple_fields", {})
    args, kwargs = read_tree(signature["in_spec"], named_tuples).children
    names = [typed(str, name) for name in signature.get("forward_arg_names") or []]
    names += [f"arg_{number}" for number in range(len(names), len(args.keys))]
    keys = (*names[: len(args.keys)], *map(str, kwargs.keys))
    if len(set(keys)) < len(keys):
        raise Damage("two of its arguments have one name")
    takes = Tree("dict", keys, args.children + kwargs.children)
    return takes, keys[len(args.keys) :], read_tree(signature["out_spec"], named_tuples)


def _argument_names(module: Any, takes: Tree) -> dict[str, str]:
    """The graph's names for inputs, where they differ from those in `forward`, as by case."""
    graph, specs = module["graph"], module["signature"]["input_specs"]
    pairs = zip(specs, graph["inputs"], strict=True)
    given = [names_in([each]) for spec, each in pairs if variant(spec)[0] not in _STORED]
    taken, renamed = {*graph["tensor_values"], *graph["sym_int_values"]}, {}
    for path, old in zip(takes.paths(), given, strict=False):
        if re.fullmatch(r"[^\W\d]\w*", new := "_".join(map(str, path))) and new not in taken:
            renamed[old[0]] = new
            taken.add(new)
    return renamed
