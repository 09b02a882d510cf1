"""Models: the `.pt2` archives of `torch.export.save`, read as programs. No code in one is run."""

from __future__ import annotations

import os

# The others are opened so as to say what they are. PyTorch lets an archive have any name.
_SUFFIXES = (".pt2", ".pt", ".pth", ".bin", ".zip", ".pte", ".onnx", ".tflite", ".safetensors")


def is_model(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(_SUFFIXES)
