"""The files that the manual's commands name, but that no page shows."""

import json

import numpy as np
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


MAKERS = {
    "x.npy": lambda path: np.save(path, _X),
    "inputs.npz": lambda path: np.savez(path, x=_X, y=_X),
    "w.safetensors": lambda path: save_file({"bias": _X}, path),
    "my_model.jsonl": _text(json.dumps(_CALL)),
    "kernels.py": _text("import opforge\n" + _KERNELS),
    "my_kernels.py": _text(_KERNELS),
}
