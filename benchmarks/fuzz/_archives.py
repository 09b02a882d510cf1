"""Writes `.pt2` archives without PyTorch, for the model reader's fuzzer and tests.

In a node's arguments, "%x" is the tensor x and "#n" the computed integer n. A dynamic dim is a pair
of its expression and its size in the example.
"""

from __future__ import annotations

import io
import json
import pickle
import zipfile

import numpy as np

DTYPES = {"int64": 5, "float32": 7, "float64": 8, "bool": 12, "bfloat16": 13, "float8": 31}
GRAPH = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"
EXAMPLES = "data/sample_inputs/model.pt"


def _size(size):
    if isinstance(size, int):
        return {"as_int": size}
    return {"as_expr": {"expr_str": size[0], "hint": {"as_int": size[1]}}}


def form(shape, dtype="float32", strides=None, offset=0):
    if strides is None:
        strides = np.empty([n if isinstance(n, int) else n[1] for n in shape], "u1").strides
    layout = {"strides": [*map(_size, strides)], "storage_offset": _size(offset), "layout": 7}
    return {"dtype": DTYPES[dtype], "sizes": [*map(_size, shape)], **layout}


def argument(value):
    match value:
        case str() if value.startswith("%"):
            return {"as_tensor": {"name": value[1:]}}
        case str() if value.startswith("#"):
            return {"as_sym_int": {"as_name": value[1:]}}
        case [str(first), *_] if first.startswith("%"):
            return {"as_tensors": [{"name": name[1:]} for name in value]}
        case list():
            items = [argument(item) for item in value]
            return {"as_sym_ints": [item.get("as_sym_int", item) for item in items]}
        case dict():
            return value
    kinds = {bool: "as_bool", int: "as_int", float: "as_float", str: "as_string"}
    return {"as_none": True} if value is None else {kinds[type(value)]: value}


def _leaves(nested):
    if isinstance(nested, tuple | list | dict):
        items = nested.values() if isinstance(nested, dict) else nested
        return [leaf for item in items for leaf in _leaves(item)]
    return [nested]


def _tree(nested):
    if not isinstance(nested, tuple | list | dict):
        return {"type": None, "context": None, "children_spec": []}
    is_dict = isinstance(nested, dict)
    return {
        "type": f"builtins.{type(nested).__name__}",
        "context": json.dumps([*nested] if is_dict else None),
        "children_spec": [_tree(item) for item in (nested.values() if is_dict else nested)],
    }


class Sketch:
    def __init__(self):
        self.forms, self.nodes, self.inputs, self.takes = {}, [], [], {}
        self.weights, self.files, self.ranges, self.guards = {}, {}, {}, []

    def input(self, name, shape, dtype="float32"):
        self.forms[name] = form(shape, dtype)
        self.inputs.append((f"%{name}", {"user_input": {"arg": argument(f"%{name}")}}))
        self.takes[name] = name
        return f"%{name}"

    def constant_input(self, name, value):
        self.inputs.append((value, {"constant_input": {"name": name, "value": argument(value)}}))
        self.takes[name] = name

    def weight(self, name, array, kind="parameter", file=None, layout=None):
        """With a `layout` from `form`, the array is the storage that it lies in."""
        self.forms[name] = layout or form(array.shape, array.dtype.name)
        self.files[f"data/weights/{file or name}"] = array.tobytes()
        stored = {"path_name": file or name, "use_pickle": False, "tensor_meta": self.forms[name]}
        self.weights[f"net.{name}"] = stored
        spec = {kind: {"arg": {"name": name}, f"{kind}_name": f"net.{name}"}}
        self.inputs.append((f"%{name}", spec))
        return f"%{name}"

    def node(self, target, result, /, module="", **arguments):
        """`result` is a shape or a form, "#" for a number, or None."""
        name = f"v{len(self.nodes)}"
        made = None if result is None else f"#{name}" if result == "#" else f"%{name}"
        if made and result != "#":
            self.forms[name] = result if isinstance(result, dict) else form(result)
        qualified = target.startswith(("torch.", "_operator."))
        self.nodes.append(
            {
                "target": target if qualified else f"torch.ops.aten.{target}",
                "inputs": [{"name": k, "arg": argument(v)} for k, v in arguments.items()],
                "outputs": [argument(made)] if made else [],
                "metadata": {"nn_module_stack": f"self,,Net;key,{module},Layer"},
            }
        )
        return made

    def members(self, results, changed=None, examples=()):
        """`changed` gives the last value of each buffer that changes."""
        outputs = [
            (value, {"buffer_mutation": {"buffer_name": f"net.{name}"}})
            for name, value in (changed or {}).items()
        ]
        outputs += [(leaf, {"user_output": {}}) for leaf in _leaves(results)]
        graph = {
            "inputs": [argument(value) for value, _ in self.inputs],
            "outputs": [argument(value) for value, _ in outputs],
            "nodes": self.nodes,
            "tensor_values": self.forms,
            "sym_int_values": {},
        }
        call = {
            "in_spec": json.dumps([1, _tree((tuple(self.takes.values()), {}))]),
            "out_spec": json.dumps([1, _tree(results)]),
            "forward_arg_names": [*self.takes],
        }
        specs = {
            "input_specs": [spec for _, spec in self.inputs],
            "output_specs": [spec for _, spec in outputs],
        }
        document = {
            "graph_module": {
                "graph": graph,
                "signature": specs,
                "module_call_graph": [{"fqn": "", "signature": call}],
            },
            "range_constraints": {
                text: {"min_val": low, "max_val": high} for text, (low, high) in self.ranges.items()
            },
            "guards_code": self.guards,
            "schema_version": {"major": 8, "minor": 20},
        }
        return {
            "archive_format": b"pt2",
            "archive_version": b"0",
            GRAPH: document,
            WEIGHTS: {"config": self.weights},
            "data/constants/model_constants_config.json": {"config": {}},
            EXAMPLES: zipped(saved_tensors(examples)) if examples else b"",
            **self.files,
        }


def saved_tensors(arrays):
    """The members that `torch.save((arrays, {}))` writes."""

    def plain(value):
        return pickle.dumps(value, 2)[2:-1]

    code, members = b"\x80\x02(", {}
    for key, array in enumerate(arrays):
        kind = {"float32": b"Float", "int64": b"Long"}[array.dtype.name]
        storage = b"(" + plain("storage") + b"ctorch\n%sStorage\n" % kind
        storage += plain(str(key)) + plain("cpu") + plain(array.size) + b"tQ"
        strides = tuple(step // array.itemsize for step in array.strides)
        rest = b"".join(map(plain, (0, array.shape, strides, False, {})))
        code += b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + rest + b"tR"
        members[f"data/{key}"] = array.tobytes()
    return {"data.pkl": code + b"t}\x86.", **members}


def zipped(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, contents in members.items():
            text = contents if isinstance(contents, bytes) else json.dumps(contents)
            archive.writestr(zipfile.ZipInfo(f"top/{name}"), text, compression)
    return stream.getvalue()
