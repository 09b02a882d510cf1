"""The Triton kernels of an export, with the modules of opforge that launch them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from importlib.util import resolve_name
from pathlib import Path

from opforge.core.composed import ComposedOp
from opforge.core.op import OpDef
from opforge.core.paths import CORE
from opforge.runner import backends

from .. import Files, Note
from ..rendering import render

# Where each of our packages goes in the exported one, and each target's generated modules.
_PACKAGES = {
    "opforge.core": ("_rules", CORE),
    "opforge.runner.backends": ("_backends", Path(backends.__file__).parent),
}
_TARGETS = {"python": "_checks", "body": "_bodies", "steps": "_steps", "triton": "_triton"}
_ENTRIES = [f"opforge.runner.backends.triton.{name}" for name in ("steps", "gpu", "interpreter")]
_IMPORT = re.compile(r"^( *)from (opforge[\w.]*|\.[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def triton_files(ops: Sequence[OpDef], note: Note) -> Files:
    """By their paths in the package. Nothing imports them until a GPU tensor comes."""
    backend = backends.get_backend("triton")
    lacking = {op.schema.name: why for op in ops if (why := backend.lacks(op))}
    for name, why in lacking.items():
        note(f"{name} is exported for CPU tensors only: {why}")
    needed = [op for op in ops if op.schema.name not in lacking]
    for op in needed:
        if isinstance(op, ComposedOp) and backend.runs_as_steps(op):
            needed += [callee for callee in op.callees if callee not in needed]
    sources: dict[str, str] = {}
    pending = list(_ENTRIES)
    for op in needed:
        for target, path in op.sources().items():
            if target in _TARGETS:
                text = sources[f"{_TARGETS[target]}/{path.name}"] = path.read_text("utf-8")
                pending += _imported(text, "")
    while pending:
        module = pending.pop()
        if (found := _located(module)) and found[0] not in sources:
            text = sources[found[0]] = found[1].read_text("utf-8")
            pending += _imported(text, module.rpartition(".")[0])
    files = {path: _moved(text, path.count("/")).encode() for path, text in sources.items()}
    folders = {folder.as_posix() for path in files for folder in Path(path).parents[:-1]}
    listed = [(op, {t: _TARGETS[t] for t in op.sources() if t in _TARGETS}) for op in needed]
    files["_gpu_ops.py"] = render("torch/gpu_ops.py.j2", ops=listed, lacking=lacking)
    return files | {f"{folder}/__init__.py": b"" for folder in sorted(folders)}


def _imported(text: str, package: str) -> Iterator[str]:
    """What may be modules."""
    for _, module, names in _IMPORT.findall(text):
        module = resolve_name(module, package)
        yield from (module, *(f"{module}.{name}" for name in re.findall(r"\w+", names)))


def _located(module: str) -> tuple[str, Path] | None:
    """Its path in the export, and here."""
    for package, (folder, root) in _PACKAGES.items():
        inner = f"{module.removeprefix(f'{package}.').replace('.', '/')}.py"
        if module.startswith(f"{package}.") and (root / inner).is_file():
            return f"{folder}/{inner}", root / inner
    return None


def _moved(text: str, depth: int) -> str:
    for package, (folder, _) in _PACKAGES.items():
        ours = rf"(?m)^( *)from {re.escape(package)}\b"
        text = re.sub(ours, rf"\1from {'.' * (depth + 1)}{folder}", text)
    return text
