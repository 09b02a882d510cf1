"""The readers of .npy, .npz and .safetensors files. Whatever they accept must be a plain array."""

from __future__ import annotations

import io
import json
import random
import zipfile
from pathlib import Path

from opforge.core.arrays import DTYPE_NAMES
from opforge.core.tensor_files import TensorFile, load_tensor, load_tensors

from .driver import mutated

QUICK_RUNS = 400

_DATA = bytes(range(48))
_WORDS = (
    *"{}[](),:'\"\\\n\0-.L",
    *("0", "1", "-1", "2.0", "True", "true", "None", "null", "1e999", "()", "[('a', '<f4')]"),
    *("f2", "b1", "c8", "O", "V2", "U1", "M8", "BF16", "BOOL", "U16", "F4", "__metadata__"),
    *(str(2**31), str(2**62), str(2**63), str(2**64), "9" * 5000),
)


def _npy(rng: random.Random) -> bytes:
    fields = {
        "descr": rng.choice(["<f4", ">f4", ">i8", "|b1", "<f2", ">c8"]),
        "fortran_order": rng.random() < 0.5,
        "shape": rng.choice([(2, 3), (6,), (), (0, 5)]),
    }
    header, version = mutated(rng, repr(fields), _WORDS, 2).encode(), rng.randint(1, 3)
    length = (len(header) % 2**16).to_bytes(2 if version == 1 else 4, "little")
    return b"\x93NUMPY" + bytes([version, 0]) + length + header + _DATA


def _npz(rng: random.Random) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in "xy"[: rng.randint(1, 2)]:
            method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(rng), method)
    return stream.getvalue()


def _safetensors(rng: random.Random) -> bytes:
    dtype, shape = rng.choice([("F32", [3, 4]), ("BF16", [24]), ("BOOL", [6, 8])])
    fields = {
        "x": {"dtype": dtype, "shape": shape, "data_offsets": [0, 48]},
        "y": {"dtype": "I64", "shape": [0, 2], "data_offsets": [48, 48]},
    }
    header = mutated(rng, json.dumps(fields), _WORDS, 2).encode()
    return len(header).to_bytes(8, "little") + header + _DATA


def probe(rng: random.Random, folder: Path) -> None:
    suffix, make = rng.choice([("npy", _npy), ("npz", _npz), ("safetensors", _safetensors)])
    contents = bytearray(make(rng))
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randrange(len(contents))
        contents[at : at + rng.choice([1, 1, 4, 1000])] = rng.randbytes(rng.choice([1, 4]))
    (path := folder / f"fuzzed.{suffix}").write_bytes(contents)
    arrays = [load_tensor(TensorFile(path))] if suffix == "npy" else load_tensors(path).values()
    for array in arrays:
        assert array.dtype in DTYPE_NAMES and array.flags.writeable and array.ndim <= 16
