"""Tells a `.pt2` archive that can be read from the files that are mistaken for one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput

from .archive import Archive, reading

ARCHIVE_VERSION = "0"
SCHEMA_MAJOR = 8  # a change of the minor version is a compatible one
_SAVE = "torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
_EXPORT = f"export the PyTorch model with {_SAVE}"
_SAVE_AGAIN = "export it again with PyTorch 2.9 or later"


def open_archive(path: Path) -> Archive:
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
        if not start.startswith(b"PK"):
            raise BadInput(f"{path} is {_other_file(start, path.suffix.lower())}")
        return Archive.open(path)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def _other_file(start: bytes, suffix: str) -> str:
    if not start:
        return "empty; copy or export it again"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model itself; fetch it with `git lfs pull`"
    if start[4:6] == b"ET":
        kind = "an ExecuTorch program (.pte)"
    elif start[4:8] == b"TFL3":
        kind = "a TensorFlow Lite model"
    elif start.startswith(b"GGUF"):
        kind = "a GGUF file"
    elif start.startswith(b"\x93NUMPY"):
        kind = "one NumPy array"
    elif start[8:10] == b'{"':
        kind = "a safetensors file, with weights but no graph"
    elif start.startswith(b"\x80") or suffix in (".pt", ".pth"):
        kind = "a pickle, as from torch.save"
    elif start.startswith(b"\x08") or suffix == ".onnx":
        kind = "an ONNX model"
    elif suffix == ".pte":
        kind = "an ExecuTorch program (.pte)"
    else:
        return f"not a .pt2 archive, which is a zip file; {_EXPORT}"
    return f"{kind}, not a .pt2 archive; {_EXPORT}"


def model_in(archive: Archive) -> tuple[str, Any]:
    """The name under which the archive keeps its model, and the model's JSON."""
    with reading(archive.name):
        if "archive_format" not in archive:
            raise BadInput(f"{archive.name} is {_other_archive(archive)}")
        for member, known in (("archive_format", "pt2"), ("archive_version", ARCHIVE_VERSION)):
            if (found := archive.read(member)[:40].decode(errors="replace").strip()) != known:
                what = member.replace("_", " ")
                raise _unknown_version(archive, f"{what} {found!r}", f"{known!r}")
        if "byteorder" in archive and archive.read("byteorder") != b"little":
            raise BadInput(f"{archive.name} is big-endian; export it on a little-endian machine")
        name = _model_name(archive)
        document = archive.json(f"models/{name}.json")
        major, minor = (document["schema_version"][part] for part in ("major", "minor"))
        if major != SCHEMA_MAJOR:
            raise _unknown_version(archive, f"schema version {major}.{minor}", f"{SCHEMA_MAJOR}.x")
        if f"data/weights/{name}.pt" in archive:
            raise BadInput(f"{archive.name} has the pickled weights of PyTorch 2.8; {_SAVE_AGAIN}")
        return name, document


def _unknown_version(archive: Archive, found: str, known: str) -> BadInput:
    return BadInput(
        f"{archive.name} has {found}, but this opforge reads {known}; "
        "update opforge, or export the model with PyTorch 2.13"
    )


def _other_archive(archive: Archive) -> str:
    if "serialized_exported_program.json" in archive:
        return f"in the format version of PyTorch 2.7 and earlier; {_SAVE_AGAIN}"
    if "constants.pkl" in archive:
        kind = "a TorchScript model, from torch.jit.save"
    elif "data.pkl" in archive:
        kind = "a checkpoint from torch.save, with no exported graph"
    elif any(member.endswith(".npy") for member in archive):
        kind = "an .npz file of arrays"
    else:
        kind = "a zip file of something else"
    return f"{kind}, not a .pt2 archive; {_EXPORT}"


def _model_name(archive: Archive) -> str:
    graphs = [m for m in archive if m.startswith("models/") and m.endswith(".json")]
    names = [member.removeprefix("models/").removesuffix(".json") for member in graphs]
    if "model" in names or len(names) == 1:
        return "model" if "model" in names else names[0]
    if names:
        held = f"{len(names)} models ({', '.join(names[:8])})"
    elif any(member.startswith("data/aotinductor/") for member in archive):
        held = "a model that AOTInductor has compiled, but not its graph"
    else:
        held = "no graph"
    raise BadInput(f"{archive.name} holds {held}; save one model with {_SAVE}")
