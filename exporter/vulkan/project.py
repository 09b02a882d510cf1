"""`--to vulkan`: shaders, and a manifest of what the launchers do for calls of known shapes."""

from __future__ import annotations

from opforge.core.errors import BadInput, Unsupported
from opforge.core.graph import Graph
from opforge.runner.backends import get_backend
from opforge.runner.backends.vulkan.backend import VulkanBackend
from opforge.runner.backends.vulkan.host.shaders import find_compiler

from .. import Note, Project
from ..rendering import FOLDER, render
from ..selection import Example, Selection
from .manifest import VERSION, Manifest
from .recording import Dispatch, Recording, record, refuse_unrecordable
from .samples import samples
from .shaders import compiled

_EXAMPLE_HOST = ("host.c", "run.py")


def export(selection: Selection, note: Note) -> Project:
    find_compiler()
    recordings = [(_name(selection, each), _record(selection, each)) for each in selection.examples]
    left_out = _add_samples(selection, recordings)
    for name, reason in left_out.items():
        note(f"left out {name}: {reason}")
    commands = (command for _, recording in recordings for command in recording.commands)
    modules = compiled(each.pipeline.variant for each in commands if isinstance(each, Dispatch))
    manifest = Manifest(selection, modules)
    for name, recording in recordings:
        manifest.add(name, recording)
    if checked := sum(bool(call["host_checks"]) for call in manifest.calls.values()):
        note(f"{checked} of {len(recordings)} calls rely on the host to check data; see README.md")
    readme = render("vulkan/README.md.j2", name=selection.name, manifest=manifest, version=VERSION)
    host = {f"example/{name}": (FOLDER / "vulkan" / name).read_bytes() for name in _EXAMPLE_HOST}
    return Project({"README.md": readme, **host, **manifest.files(left_out)}, tuple(left_out))


def _record(selection: Selection, example: Example) -> Recording:
    program = example.program
    if _is_call(program) and len(names := program.steps[0].op.schema.results) == len(
        program.outputs
    ):
        for tensor, name in zip(program.outputs, names, strict=True):
            tensor.name = tensor.name or name  # which the steps of a composed op would not know
    for step in program.steps:
        with step.blamed():
            refuse_unrecordable(step.op)
    program, _ = VulkanBackend("vulkan").folded(program, get_backend("reference"))
    return record(program, example.inputs, selection.tuned)


def _name(selection: Selection, example: Example) -> str:
    program = example.program
    return selection.symbol_of(program.steps[0].op) if _is_call(program) else program.name


def _is_call(program: Graph) -> bool:
    return [step.op.schema.short_name for step in program.steps] == [program.name]


def _add_samples(selection: Selection, recordings: list[tuple[str, Recording]]) -> dict[str, str]:
    """For the ops that no example calls. Returns why each of those that cannot run is left out."""
    called = {step.op.schema.name for each in selection.examples for step in each.program.steps}
    errors: dict[str, Exception] = {}
    for op in (op for op in selection.ops if op.schema.name not in called):
        symbol, names = selection.symbol_of(op), selection.dtypes_of(op)
        try:
            refuse_unrecordable(op)
            made = [(f"{symbol}.{n}", _record(selection, call)) for n, call in samples(op, names)]
            if not made:
                raise BadInput(f"{op.schema.short_name} has no valid call in {', '.join(names)}")
            recordings += made
        except (Unsupported, BadInput) as error:
            errors[selection.name_of(op)] = error
    if not recordings:
        raise next(iter(errors.values()))
    return {name: str(error) for name, error in errors.items()}
