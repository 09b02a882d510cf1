"""The compute shaders. An op has them when its family or routine has a template."""

from __future__ import annotations

from opforge.core.paths import TEMPLATES

from ..model import AnalysedOp
from ..nests.stages import stages_of
from . import glsl_formula
from .base import Target
from .glsl_nest import PassCode


def _files(op: AnalysedOp) -> dict[str, str]:
    """NAME.comp.j2 makes the op's shader, and each NAME.VARIANT.comp.j2 one more."""
    if op.templates:
        return {}
    folder = "glsl/own" if op.kernel.routine else "glsl"
    name = op.kernel.routine or ("nest" if op.kernel.nest else op.kernel_family)
    templates = sorted(path.name for path in (TEMPLATES / folder).glob(f"{name}.*comp.j2"))
    templates.sort(key=lambda template: template != f"{name}.comp.j2")
    return {
        f"glsl/{op.identifier}{template[len(name) : -len('.j2')]}": f"{folder}/{template}"
        for template in templates
    }


GLSL = Target(
    files=_files,
    filters={
        "glsl_code": glsl_formula.code,
        "glsl_name": glsl_formula.name,
        "glsl_value": glsl_formula.value,
    },
    functions={"glsl_passes": lambda nest: stages_of(nest).passes, "glsl_pass_code": PassCode},
)
