"""Makes textures, and dispatches the shaders that include texture/texels.glsl."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from opforge.core import dtypes
from opforge.core.arrays import Array

from ..buffers.indexing import GROUP_SIZE, Row, ceil_div
from ..buffers.kernels import Kernels, Shader
from ..buffers.tensors import as_words
from ..host import Image
from ..host.errors import past_limit
from .layout import Layout

_OTHER_ITERATIONS = 512  # room for the loops that index and convert


class Access(IntEnum):
    """How `of_read` finds four lanes."""

    ALIGNED = 0
    TEXEL = 1
    SPLAT = 2
    GATHERED = 3
    CONSTANT = 4
    POSITIONS = 5  # this and the rest are in the order of OF_ORIGIN
    THRESHOLD = 6
    NOISE = 7
    SECOND_NOISE = 8


@dataclass(frozen=True)
class Texture:
    """A whole tensor. Its padding lanes and spare texels may hold anything."""

    image: Image
    layout: Layout
    dtype: str


@dataclass(frozen=True)
class Bound:
    """One of a shader's OF_INPUTs or OF_OUTPUTs."""

    texture: Texture | None  # None for a constant and for made-up elements
    dtype: str
    through: str | None = None  # the dtype that it is rounded to on the way to of_real
    access: Access = Access.ALIGNED
    lane_stride: int = 0
    bits: int = 0  # of a constant or a key, or the first offset past a threshold

    def rows(self) -> list[Row]:
        if self.texture is None:
            return [(*as_words(self.bits), 0, self.lane_stride), ()]
        layout = self.texture.layout
        return [(*layout.extents, self.lane_stride), (*layout.unfolded, layout.channels)]

    def form(self, folds: bool) -> int:
        dtype, through = (dtypes.CODES[d] for d in (self.dtype, self.through or self.dtype))
        placement = self.texture.layout.placement if folds and self.texture else 0
        return dtype | through << 4 | self.access << 8 | placement << 12


class Dispatcher:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.device = kernels.device
        self.batch = kernels.batch

    def empty(self, shape: Sequence[int], dtype: str) -> Texture:
        layout = Layout.of(shape, dtypes.ITEM_SIZE[dtype], self.device.limits.image_extent)
        return Texture(self.device.image(layout.image_extent, layout.format), layout, dtype)

    def upload(self, array: Array, dtype: str) -> Texture:
        texture = self.empty(array.shape, dtype)
        self.batch.upload(texture.image, texture.layout.pack(array))
        return texture

    def require_loops(self, iterations: int, name: str) -> None:
        """Lavapipe ends an invocation's loops early, and says nothing."""
        cap = self.device.limits.loop_iterations
        if cap is not None and iterations + _OTHER_ITERATIONS > cap:
            need = f"{name} needs {iterations + _OTHER_ITERATIONS} loop iterations for one texel"
            raise past_limit(need, "loop cap", cap)

    def dispatch(
        self,
        shader: Shader,
        outputs: Sequence[Texture],
        inputs: Sequence[Bound],
        rows: Sequence[Row],
        invocations: int,
        highest_coordinate: int,
        options: Sequence[int] = (),
        folds: bool = False,
    ) -> None:
        """`rows` follow those of the tensors, and `options` are the specialisation constants from
        1 on. `highest_coordinate` need not cover the images. `folds`: the shader uses `of_fold`."""
        tensors = [*(Bound(texture, texture.dtype) for texture in outputs), *inputs]
        layouts = [bound.texture.layout for bound in tensors if bound.texture]
        longest = max(max(each.extents + (each.unfolded if folds else ())) for each in layouts)
        defines: dict[str, int | str] = {
            "OF_INDEX_BITS": self.kernels.index_bits(max(highest_coordinate, longest - 1)),
            **{f"OF_FORMAT_{i}": each.layout.format for i, each in enumerate(outputs, 1)},
        }
        if any(bound.access >= Access.NOISE for bound in inputs):
            defines["OF_HAS_NOISE"] = 1
        used = (dtype for bound in tensors for dtype in (bound.dtype, bound.through))
        forms = [bound.form(folds) for bound in tensors]
        defines = self.kernels.all_defines(shader, defines, used)
        pipeline = self.kernels.pipeline(shader, defines, options, forms)
        parameters = [*shader.uniforms, *(row for bound in tensors for row in bound.rows()), *rows]
        images = [bound.texture.image if bound.texture else self._unread for bound in tensors]
        self.kernels.run(pipeline, parameters, images, ceil_div(invocations, GROUP_SIZE))

    @cached_property
    def _unread(self) -> Image:
        """Every binding needs an image, even if the shader never fetches from it."""
        return self.device.image((1, 1, 1), "rgba8ui")
