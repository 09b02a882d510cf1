"""A program's values: uploaded when a shader first needs them, and fetched only when asked for."""

from __future__ import annotations

from collections.abc import Mapping

from opforge.core.arrays import Array, empty_array
from opforge.core.tensor import Tensor

from .dispatch import Dispatcher, Texture
from .elements import View, repacked
from .layout import Layout

Textures = dict[tuple[Tensor, tuple[int, ...]], Texture]  # of values, by the shape they were given


class Values:
    """Each is written once: no op that has a texture shader works in place."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        inputs: Mapping[Tensor, Array],
        constants: Mapping[Tensor, Array],
        resident: Textures,
    ) -> None:
        """`resident` has the constants that earlier runs left on the device, and gains the rest."""
        self.dispatcher = dispatcher
        self._on_host = {**constants, **inputs}
        self._constants = constants
        self._resident = resident
        self._sent = dict(resident)  # it joins `resident` once submitted
        self._on_device: dict[Tensor, Texture] = {}
        self._to_unpack: list[tuple[Layout, Array, Array]] = []

    def define(self, result: Tensor, texture: Texture) -> None:
        """The result is a value, or a reshaped one, and the texture has its shape."""
        value = result.root
        if value.shape != result.shape:
            texture = repacked(self.dispatcher, View.of(texture, value.shape))
        self._on_device[value] = texture

    def forget(self, value: Tensor) -> None:
        self._on_host.pop(value, None)
        self._on_device.pop(value, None)

    def view(self, tensor: Tensor) -> View:
        """Images have no strides, so a view is retraced from its value's row-major order."""
        if tensor.view is None:
            return View.of(self._texture(tensor), tensor.shape)
        base = self.view(tensor.view.base)
        return base.viewed_like(tensor) or self._reshaped(base, tensor.shape)

    def packed_as(self, tensor: Tensor, shape: list[int]) -> Texture:
        """A texture of just that tensor, reshaped: a weight wants other channels in its lanes."""
        if tensor.view is None and tensor.shape == shape:
            return self._texture(tensor)
        if tensor in self._on_host:
            return self._uploaded(tensor, shape)
        return repacked(self.dispatcher, self._reshaped(self.view(tensor), shape))

    def fetch(self, value: Tensor) -> Array:
        """A new array with the value's strides, which is complete after `finish`."""
        array = empty_array(value)
        if value in self._on_host:
            array[...] = self._on_host[value]
        elif value in self._on_device:
            texture = self._on_device[value]
            if (texels := texture.layout.as_texels(array)) is None:
                texels = texture.layout.new_texels()
                self._to_unpack.append((texture.layout, texels, array))
            self.dispatcher.batch.download(texture.image, texels)
        return array

    def finish(self) -> None:
        self.dispatcher.batch.submit()
        self._resident |= self._sent
        for layout, texels, array in self._to_unpack:
            layout.unpack(texels, array)
        self._to_unpack.clear()

    def read_back(self, value: Tensor) -> Array:
        if value not in self._on_host:
            self._on_host[value] = self.fetch(value)
            self.finish()
        return self._on_host[value]

    def _texture(self, value: Tensor) -> Texture:
        if value not in self._on_device:
            self._on_device[value] = (
                self._uploaded(value, value.shape)
                if value in self._on_host
                else self.dispatcher.empty(value.shape, value.dtype)
            )
        return self._on_device[value]

    def _uploaded(self, value: Tensor, shape: list[int]) -> Texture:
        texture = self._sent.get((value, tuple(shape)))
        texture = texture or self.dispatcher.upload(
            self._on_host[value].reshape(shape), value.dtype
        )
        if value in self._constants:
            self._sent[value, tuple(shape)] = texture
        return texture

    def _reshaped(self, view: View, shape: list[int]) -> View:
        if not view.is_row_major:
            view = View.of(repacked(self.dispatcher, view), view.shape)
        return view.as_row_major(shape)
