"""The `vulkan-texture` backend: maps and convolutions on 3D images."""

from __future__ import annotations

from collections.abc import Sequence

from opforge.core.arrays import Array
from opforge.core.graph import Graph
from opforge.core.op import OpDef

from .backend import Resident, VulkanBackend
from .buffers.kernels import Kernels
from .textures.execution import execute


class VulkanTextureBackend(VulkanBackend):
    fuses = False

    def lacks(self, op: OpDef) -> str | None:
        if "texture" in op.sources():
            return None
        return "only the map family and convolution have texture shaders"

    def launch(
        self,
        kernels: Kernels,
        program: Graph,
        inputs: Sequence[Array],
        checks_data: bool,
        resident: Resident,
    ) -> list[Array]:
        return execute(kernels, program, inputs, checks_data, resident.on(kernels.device))
