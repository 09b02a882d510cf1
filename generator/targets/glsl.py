"""The compute shaders. An op has them when its family or routine has a template."""

from __future__ import annotations

from dataclasses import fields

from opforge.core.expr import Apply, parts_of
from opforge.core.paths import TEMPLATES
from opforge.core.shader_interface import ShaderInterface

from ..model import AnalysedOp
from . import glsl_formula
from .base import Target

# The loops of of_fmod, of_far_angle and the integer of_pow in 64 bits, if a driver unrolls none.
_LOOP_STEPS = {
    **dict.fromkeys(("fmod", "mod", "floor_div"), 193),
    **dict.fromkeys(("sin", "cos", "tan"), 16),
    "pow": 65,
}


def _loop_steps(node: Apply) -> int:
    return 0 if node.is_integer and node.name != "pow" else _LOOP_STEPS.get(node.name, 0)


def _files(op: AnalysedOp) -> dict[str, str]:
    """NAME.comp.j2 makes the op's shader, and each NAME.VARIANT.comp.j2 one more."""
    if op.templates:
        return {}
    folder = "glsl/own" if op.kernel.routine else "glsl"
    name = op.kernel.routine or op.schema.family
    templates = sorted(path.name for path in (TEMPLATES / folder).glob(f"{name}.*comp.j2"))
    templates.sort(key=lambda template: template != f"{name}.comp.j2")
    shaders = {
        f"glsl/{op.identifier}{template[len(name) : -len('.j2')]}": f"{folder}/{template}"
        for template in templates
    }
    return shaders and {**shaders, f"glsl/{op.identifier}.py": "glsl/interface.py.j2"}


def _interface(op: AnalysedOp) -> ShaderInterface:
    kernel, formula = op.kernel, op.kernel.formula
    launcher, reads_data = kernel.routine or op.schema.family, bool(op.data_rules)
    if formula is None:
        return ShaderInterface(launcher, reads_data, tuple(name for name, _ in kernel.values))
    nodes = [node for step in formula.steps for node in parts_of(step.value)]
    return ShaderInterface(
        launcher,
        reads_data,
        outputs=tuple(output.step.name for output in formula.outputs),
        operands=tuple(operand.name for operand in formula.operands),
        uniforms=tuple(name for name, _ in formula.uniforms),
        flags=tuple(name for name, _ in formula.flags),
        truths=tuple(operand.name for operand in formula.operands if operand.is_truth),
        rounds_numbers=formula.rounds_numbers,
        unrounded=formula.unrounded,
        integers=(
            *(o.name for o in formula.operands if o.is_integer),
            *sorted(formula.integer_uniforms),
        ),
        reduces_integers=any(step.is_integer and step.reducer for step in formula.steps),
        row_outputs=tuple(output.step.name for output in formula.outputs if output.step.per_row),
        reducers=sum(step.reducer is not None for step in formula.steps),
        searches=sum(step.is_position for step in formula.steps),
        reducing_passes=max(step.stage for step in formula.steps),
        loop_steps=sum(_loop_steps(node) for node in nodes if isinstance(node, Apply)),
    )


def _set_fields(op: AnalysedOp) -> list[tuple[str, object]]:
    interface = _interface(op)
    pairs = ((field.name, getattr(interface, field.name)) for field in fields(interface))
    return [(name, value) for name, value in pairs if value]


GLSL = Target(
    files=_files,
    filters={
        "glsl_code": glsl_formula.code,
        "glsl_name": glsl_formula.name,
        "glsl_value": glsl_formula.value,
    },
    functions={"shader_interface": _set_fields},
)
