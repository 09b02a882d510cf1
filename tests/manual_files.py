"""The files that the manual's commands name, but that no page shows."""

import json

import numpy as np
from fuzz._archives import Sketch, zipped
from safetensors.numpy import save_file

_X = np.ones((3, 1, 8), np.float32)
_KERNELS = """\
import numpy as np

def softmax(x, dim, half_to_float):
    e = np.exp(x - x.max(dim, keepdims=True))
    return e / e.sum(dim, keepdims=True)

def gelu(x, approximate="none"):
    return opforge.call("gelu", x, approximate=approximate)
"""
_CALL = {"op": "aten::mul.Scalar", "args": [{"dtype": "float32", "shape": [12, 128]}, 0.5]}


def _text(text):
    return lambda path: path.write_text(text)


def _model(path):
    net = Sketch()
    w, x = net.weight("w", np.eye(8, dtype=np.float32)), net.input("x", [3, 8])
    y = net.node("gelu.default", [3, 8], self=net.node("mm.default", [3, 8], self=x, mat2=w))
    path.write_bytes(zipped(net.members(y, examples=[_X[:, 0]])))


MAKERS = {
    "model.pt2": _model,
    "x.npy": lambda path: np.save(path, _X),
    "inputs.npz": lambda path: np.savez(path, x=_X, y=_X),
    "w.safetensors": lambda path: save_file({"bias": _X}, path),
    "my_model.jsonl": _text(json.dumps(_CALL)),
    "kernels.py": _text("import opforge\n" + _KERNELS),
    "my_kernels.py": _text(_KERNELS),
}
