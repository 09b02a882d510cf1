"""Fits a dispatch to a device that binds fewer storage buffers than the shader has tensors.

A tensor that the shader will not touch uses another's binding, as does one that is given twice.
If that is not enough, the smallest are copied into one buffer, and back if they are written."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..host import BufferRange
from ..host.memory import PADDING, padded
from ..host.reflection import reflect
from ..host.shaders import Defines, compile_shader
from .indexing import ceil_div
from .tensors import DeviceTensor

if TYPE_CHECKING:
    from .kernels import Kernels


class Sharing:
    """Tensors are counted from 0, and bindings from 1."""

    def __init__(self, kernels: Kernels, bindings: list[BufferRange | bytes]) -> None:
        self._kernels = kernels
        self.bindings = bindings
        self.bases = [0] * len(bindings)  # of each tensor in its binding, in uvec4s
        self._copies_back: list[tuple[DeviceTensor, DeviceTensor]] = []

    def share(self, source: Path, defines: Defines, tensors: Sequence[DeviceTensor]) -> Defines:
        """Returns what templates/glsl/tensors.glsl must be told."""
        written = _written(source, tuple(defines.items()))
        most = self._kernels.device.limits.storage_buffers
        live = [k for k in written if self._is_touched(k, tensors[k])]
        if len(written) <= most or not live:
            return {}
        homes = [max(live, key=lambda k: written[k])] * len(tensors)
        for k in live:
            twins = (j for j in live if self.bindings[j] == self.bindings[k] and not written[j])
            homes[k] = k if written[k] else next(twins)

        apart = sorted(set(homes))
        packed = self._cheapest(apart, written, len(apart) - most + 1) if len(apart) > most else []
        if packed:
            self._pack(packed, written)
            self.bases = [self.bases[home] for home in homes]
            homes = [packed[0] if home in packed else home for home in homes]
        rows = {"OF_TENSOR_ROWS": len(tensors)} if packed else {}
        return {"OF_HOMES": ",".join(str(home + 1) for home in homes), **rows}

    def copy_back(self) -> None:
        for source, target in self._copies_back:
            self._kernels.copy(source, target)

    def _is_touched(self, k: int, tensor: DeviceTensor) -> bool:
        return tensor.made_from is not None if tensor.buffer is None else self._size(k) > 0

    def _size(self, k: int) -> int:
        each = self.bindings[k]
        return len(each) if isinstance(each, bytes) else each.size

    def _cheapest(self, apart: list[int], written: dict[int, bool], count: int) -> list[int]:
        """None if no binding would hold them: the pipeline then says what the device lacks."""

        def may_move(k: int) -> bool:
            own = self.bindings[k]
            others = (self.bindings[j] for j in apart if j != k and (written[j] or written[k]))
            return isinstance(own, bytes) or not any(
                isinstance(other, BufferRange) and other.buffer is own.buffer for other in others
            )

        chosen = sorted(filter(may_move, apart), key=lambda k: self._size(k) * (1 + written[k]))
        size = sum(padded(self._size(k)) for k in chosen[:count])
        fits = len(chosen) >= count and size <= self._kernels.device.limits.binding_range
        return sorted(chosen[:count]) if fits else []

    def _pack(self, packed: list[int], written: dict[int, bool]) -> None:
        kernels, end = self._kernels, 0
        whole = kernels.empty([sum(padded(self._size(k)) for k in packed) // 4], "int32")
        for k in packed:
            words = self._words(self.bindings[k])
            place = whole.sliced(0, end // 4, words.numel)
            kernels.copy(words, place)
            if written[k]:
                self._copies_back.append((place, words))
            self.bases[k] = end // PADDING
            end += padded(self._size(k))
        assert whole.buffer is not None
        self.bindings[packed[0]] = whole.buffer.range(0)

    def _words(self, binding: BufferRange | bytes) -> DeviceTensor:
        if isinstance(binding, bytes):
            return self._kernels.upload(np.frombuffer(binding, np.int32))
        buffer, offset, size = binding
        return DeviceTensor(buffer, "int32", [ceil_div(size, 4)], [1], offset // 4)


@functools.cache
def _written(source: Path, defines: tuple[tuple[str, int | str], ...]) -> dict[int, bool]:
    """For each tensor that the shader declares."""
    slots = reflect(compile_shader(source, dict(defines)), ()).slots
    return {slot.binding - 1: slot.written for slot in slots if slot.binding}
