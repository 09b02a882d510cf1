"""The `vulkan-texture` backend: maps and convolutions on 3D images."""

from __future__ import annotations

from opforge.core.op import OpDef

from .backend import VulkanBackend
from .textures.execution import TextureExecution


class VulkanTextureBackend(VulkanBackend):
    fuses = packs_weights = False
    execution = TextureExecution

    def lacks_kernel(self, op: OpDef) -> str | None:
        if "texture" in op.sources():
            return None
        return "only the map family and convolution have texture shaders"
