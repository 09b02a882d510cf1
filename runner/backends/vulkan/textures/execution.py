"""Runs a program on images."""

from __future__ import annotations

from collections.abc import Sequence

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph, Step
from opforge.core.tensor import Tensor
from opforge.runner.backends.execution import Agenda, Execution

from ..buffers.interface import interface_of
from ..buffers.kernels import Kernels
from . import convolution, map
from .dispatch import Dispatcher, Texture
from .elements import View, repacked
from .layout import Layout

_LAUNCHERS = {"map": map.launch, "convolution": convolution.launch}


class TextureExecution(Execution[Texture]):
    """Each value is written once: no op that has a texture shader works in place."""

    def __init__(
        self,
        kernels: Kernels,
        program: Graph,
        inputs: Sequence[Array],
        resident: dict[tuple[Tensor, tuple[int, ...]], Texture],
        agenda: Agenda,
    ) -> None:
        """`resident` has the constants that earlier runs left, by the shape they were given."""
        super().__init__(program, inputs, agenda)
        self.dispatcher = Dispatcher(kernels)
        self._resident = resident
        self._sent = dict(resident)  # it joins `resident` once submitted
        self._to_unpack: list[tuple[Layout, Array, Array]] = []

    def define(self, result: Tensor, texture: Texture) -> None:
        """The result is a value, or a reshaped one, and the texture has its shape."""
        value = result.root
        if value.shape != result.shape:
            texture = repacked(self.dispatcher, View.of(texture, value.shape))
        self._on_device[value] = texture

    def view(self, tensor: Tensor) -> View:
        """Images have no strides, so a view is retraced from its value's row-major order."""
        if tensor.view is None:
            return View.of(self.value(tensor), tensor.shape)
        base = self.view(tensor.view.base)
        return base.viewed_like(tensor) or self._reshaped(base, tensor.shape)

    def packed_as(self, tensor: Tensor, shape: list[int]) -> Texture:
        """A texture of just that tensor, reshaped: a weight wants other channels in its lanes."""
        if tensor.view is None and tensor.shape == shape:
            return self.value(tensor)
        if tensor in self._on_host:
            return self._uploaded(tensor, shape)
        return repacked(self.dispatcher, self._reshaped(self.view(tensor), shape))

    def _launch(self, step: Step) -> None:
        if any(t.dtype in dtypes.COMPLEX for t in (*step.reads(), *step.plan.outputs)):
            raise Unsupported("images hold no complex numbers; the vulkan backend takes them")
        if step.plan.operands:  # or else the rules returned early
            _LAUNCHERS[interface_of(step.op).launcher](self, step.op, step.plan)

    def _stored(self, tensor: Tensor) -> Texture:
        if tensor in self._on_host:
            return self._uploaded(tensor, tensor.shape)
        return self.dispatcher.empty(tensor.shape, tensor.dtype)

    def _download(self, value: Texture, into: Array) -> None:
        if (texels := value.layout.as_texels(into)) is None:
            texels = value.layout.new_texels()
            self._to_unpack.append((value.layout, texels, into))
        self.dispatcher.batch.download(value.image, texels)

    def _submit(self) -> None:
        self.dispatcher.batch.submit()
        self._resident |= self._sent
        for layout, texels, array in self._to_unpack:
            layout.unpack(texels, array)
        self._to_unpack.clear()

    def _uploaded(self, value: Tensor, shape: list[int]) -> Texture:
        texture = self._sent.get((value, tuple(shape)))
        texture = texture or self.dispatcher.upload(
            self._on_host[value].reshape(shape), value.dtype
        )
        if value in self._program.constants:
            self._sent[value, tuple(shape)] = texture
        return texture

    def _reshaped(self, view: View, shape: list[int]) -> View:
        if not view.is_row_major:
            view = View.of(repacked(self.dispatcher, view), view.shape)
        return view.as_row_major(shape)
