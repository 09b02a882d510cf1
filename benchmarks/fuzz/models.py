"""The reader of `.pt2` archives: the zip, the JSON, the size expressions and the pickle."""

from __future__ import annotations

import contextlib
import json
import random
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

import opforge
from opforge.runner.frontends.pt2 import decomposing
from opforge.runner.frontends.pt2.decompositions import DECOMPOSITIONS, RENAMED
from opforge.runner.frontends.pt2.model import Model
from opforge.runner.frontends.pt2.pickles import NotAllowed

from ._archives import EXAMPLES, GRAPH, WEIGHTS, Sketch, form, saved_tensors, zipped
from .driver import mutated

QUICK_RUNS = 150

_CATALOG = opforge.load()
_N = ("Symbol('s0', positive=True, integer=True)", 2)
_TARGETS = [
    f"torch.ops.{name.replace('::', '.')}" for name in (*_CATALOG.names, *RENAMED, *DECOMPOSITIONS)
]
_TARGETS += ["_operator.pow", "torch.ops.higher_order.auto_functionalized_v2", "os.system"]
_VALUES = (
    *(None, True, 0, 1, -1, 7, 2**31, 2**63, 10**40, 0.5, "", "x", "w", "v0", "v3", "../a", "NaN"),
    *([], {}, [[]], {"as_none": True}, {"as_int": -1}, {"as_int": 2**62}, {"as_ints": [0, 1]}),
    *({"as_tensor": {"name": "x"}}, {"as_sym_int": {"as_name": "v0"}}, {"as_scalar_type": 29}),
    *({"as_float": "Infinity"}, {"as_string": "%s\n"}, {"as_tensors": []}, {"as_layout": 1}),
)
_WORDS = (*"()[],.*%<'\\-", "**", "s0", "s1", "9", "9**9**9", "Pow", "Max", "Integer", "1e999", "0")


def _members():
    net = Sketch()
    storage = np.arange(13, dtype=np.float32)
    w = net.weight("w", storage, layout=form([3, 4], strides=[1, 3], offset=1))
    total = net.weight("total", np.zeros(4, np.float32), "buffer")
    x = net.input("x", [_N, 3])
    net.constant_input("mode", "fast")
    net.ranges["s0"], net.guards = (2, 64), ["L['x'].size()[0] % 2 == 0"]
    size = net.node("_operator.mul", "#", a=net.node("sym_size.int", "#", self=x, dim=0), b=4)
    y = net.node("mm.default", [_N, 4], module="layer", self=x, mat2=w)
    flat = net.node("view.default", [(f"Mul(Integer(4), {_N[0]})", 8)], self=y, size=[size])
    part = net.node("as_strided.default", [4], self=flat, size=[4], stride=[1])
    net.node("_assert_scalar.default", None, self=True, assert_msg="so")
    norm = net.node("linalg_vector_norm.default", [], self=y, ord=2)
    added = net.node("add.Tensor", [4], self=total, other=part)
    return net.members({"flat": flat, "rest": (norm, None)}, {"total": added})


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _edit(rng, document):
    places = [*_places(document)] or [([None], 0)]
    holder, key = rng.choice(places)
    how = rng.choice(["replace", "replace", "borrow", "drop", "target", "text"])
    if how == "drop":
        del holder[key]
    elif how in ("target", "text"):
        named = [
            (h, k)
            for h, k in places
            if isinstance(h[k], str) and (k == "target") == (how == "target")
        ]
        holder, key = rng.choice(named or [([""], 0)])
        holder[key] = rng.choice(_TARGETS) if how == "target" else mutated(rng, holder[key], _WORDS)
    else:
        other, other_key = rng.choice(places)
        value = other[other_key] if how == "borrow" else rng.choice(_VALUES)
        holder[key] = json.loads(json.dumps(value))


def _spoiled(rng, contents):
    spoiled = bytearray(contents)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(spoiled) + 1)
        spoiled[at : at + rng.choice([1, 1, 1, 0, 4, 999])] = rng.randbytes(1)
    return bytes(spoiled)


def probe(rng: random.Random, folder: Path) -> None:
    members, example = _members(), saved_tensors([np.ones((2, 3), np.float32)])
    example["data.pkl"] = example["data.pkl"].replace(b"t}\x86.", b"Nt}\x86.")  # for `mode`
    part = rng.choice([GRAPH, GRAPH, GRAPH, WEIGHTS, "pickle", "zip"])
    if part in members:
        for _ in range(rng.randint(1, 2)):
            _edit(rng, members[part])
    elif part == "pickle":
        example["data.pkl"] = _spoiled(rng, example["data.pkl"])
    members[EXAMPLES] = zipped(example)
    contents = zipped(members, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    path = folder / "fuzzed.pt2"
    path.write_bytes(_spoiled(rng, contents) if part == "zip" else contents)

    with mock.patch.object(decomposing, "torch_version", return_value=None):  # it takes seconds
        model = Model(path, _CATALOG)
        with contextlib.suppress(NotAllowed):
            model.examples()
        model.program()
        if "x" in model.sizes.forms:
            model.program({"x": (rng.choice([4, 4, 0, 3, 66]), 3)})
