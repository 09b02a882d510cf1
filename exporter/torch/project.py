"""`--to torch`: a package of custom ops. It builds with a C compiler alone, and without PyTorch."""

from __future__ import annotations

from dataclasses import replace

from .. import Note, Project
from ..c.sources import c_sources
from ..rendering import FOLDER, render
from ..selection import Selection
from .fakes import definitions, python_files
from .gradients import with_gradients
from .schemas import problems, public_schema, require_distinct, require_expressible
from .triton import triton_files


def export(selection: Selection, note: Note) -> Project:
    found = ((op, reason) for op in selection.ops for reason in problems(selection, op))
    require_expressible("PyTorch", found)
    selection = with_gradients(selection, note)
    require_distinct(selection)
    c = c_sources(replace(selection, tuned=True), note)
    for schema in (op.schema for op in c.ops if not op.schema.returned_argument):
        if schema.returns_list and any(param.mutable for param in schema.params):
            note(f"torch.compile cannot trace {schema.name}: it writes in place and returns a list")
    package = c.library
    context = {
        "selection": selection,
        "package": package,
        "c": c,
        "schemas": [(op, public_schema(selection, op)) for op in c.ops],
    }
    modules = triton_files(c.ops, note) | definitions(selection, c.ops)
    modules |= python_files("torch/package")
    modules["__init__.py"] = render("torch/package/__init__.py.j2", **context)
    files = {
        **{f"python/{package}/{path}": text for path, text in modules.items()},
        **{f"csrc/{path}": text for path, text in c.files.items()},
        "csrc/binding.c": (FOLDER / "torch" / "binding.c").read_bytes(),
        "csrc/binding_ops.h": render("torch/binding_ops.h.j2", **context),
        "MANIFEST.in": b"graft csrc\n",
        **{
            name: render(f"torch/{name}.j2", **context)
            for name in ("README.md", "pyproject.toml", "setup.py")
        },
    }
    return Project(files)
