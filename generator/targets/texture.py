"""The shaders that work on 3D images. They share the buffer shaders' helpers and interface."""

from __future__ import annotations

from ..model import AnalysedOp
from .base import Target

_CONVOLUTIONS = ("depthwise", "depthwise_tiled", "pointwise", "general")


def _files(op: AnalysedOp) -> dict[str, str]:
    if op.schema.family == "map":
        return {f"texture/{op.identifier}.texture.comp": "glsl/texture/map.comp.j2"}
    forms = _CONVOLUTIONS if op.kernel.routine == "convolution" and not op.templates else ()
    return {
        f"texture/{op.identifier}.texture_{form}.comp": f"glsl/texture/{form}.comp.j2"
        for form in forms
    }


TEXTURE = Target(files=_files)
