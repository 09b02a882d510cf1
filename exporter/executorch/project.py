"""`--to executorch`: out-variant kernels as a CMake project, and the Python that export needs."""

from __future__ import annotations

from collections.abc import Iterator

from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY

from .. import Note, Project
from ..c.sources import c_sources
from ..rendering import FOLDER, render
from ..selection import Selection
from ..torch.fakes import definitions, python_files
from ..torch.schemas import (
    problems,
    public_schema,
    require_distinct,
    require_expressible,
    torch_schema,
)
from .kernels import kernel_problems, out_variant

_RENDERED = (
    "CMakeLists.txt",
    "README.md",
    "custom_ops.yaml",
    "src/kernels.cpp",
    "src/kernels.h",
    "src/register.cpp",
)
_COPIED = ("src/kernel_call.h", "src/unboxing.h")


def export(selection: Selection, note: Note) -> Project:
    require_expressible("ExecuTorch", _problems(selection))
    require_distinct(selection)
    c = c_sources(selection, note)
    package = f"{selection.name}_executorch"
    context = {
        "selection": selection,
        "package": package,
        "c": c,
        "kernels": [out_variant(selection, op) for op in c.ops],
        "stand_ins": [op for op in c.ops if _is_atens(op)],
        "schemas": {op: public_schema(selection, op) for op in c.ops},
    }
    modules = definitions(selection, c.ops) | python_files("executorch/package")
    modules["__init__.py"] = render("executorch/package/__init__.py.j2", **context)
    files = {
        **{f"{package}/{path}": text for path, text in modules.items()},
        **{f"csrc/{path}": text for path, text in c.files.items()},
        **{path: (FOLDER / "executorch" / path).read_bytes() for path in _COPIED},
        **{path: render(f"executorch/{path}.j2", **context) for path in _RENDERED},
    }
    return Project(files)


def _is_atens(op: OpDef) -> bool:
    return op.registry == REGISTRY and op.schema.name.startswith("aten::")


def _problems(selection: Selection) -> Iterator[tuple[OpDef, str]]:
    schemas = {
        schema.name: schema for schema in (torch_schema(selection, op) for op in selection.ops)
    }
    for op in selection.ops:
        reasons = [*problems(selection, op), *kernel_problems(op)]
        yield from ((op, reason) for reason in reasons)
        kernel = None if reasons else out_variant(selection, op)
        for needed in filter(None, (kernel.pure, kernel.schema) if kernel else ()):
            if schemas.setdefault(needed.name, needed) != needed:
                yield op, f"its kernel needs the name {needed.name}, which another op has"
