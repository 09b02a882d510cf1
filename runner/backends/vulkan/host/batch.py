"""Uploads, dispatches, copies and downloads, which take effect in the order they are given."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import structs
from .commands import Commands
from .errors import past_limit
from .handles import Handles
from .memory import Block, Buffer, BufferRange, Image, Pool, padded
from .pipelines import DESCRIPTOR, Pipeline, Pipelines

# Bytes are a parameter block: the shader declares it as a uniform or a readonly buffer.
Binding = Buffer | BufferRange | Image | bytes

_PARAMETER_BYTES = 1 << 18  # of all dispatches in one submission
_STAGED_BYTES = 1 << 28
_STAGED_BUFFERS = 128
_CLAMP_TO_EDGE = 2
_IMAGE_TYPES = (structs.COMBINED_IMAGE_SAMPLER, structs.STORAGE_IMAGE)


def _mapped_like(array: NDArray[Any], block: Block) -> NDArray[Any]:
    return np.ndarray(array.shape, array.dtype, block.mapped)


def _whole_image(image: Image) -> object:
    layer = (structs.ASPECT_COLOR, 0, 0, 1)
    return byref(structs.BufferImageCopy(imageSubresource=layer, imageExtent=image.extent))


class Batch:
    """Given by `Device.batch`. A long batch is submitted in parts, so its memory is bounded."""

    def __init__(self, handles: Handles) -> None:
        self._handles = handles
        self._vk = handles.vk
        self._commands = Commands(handles)
        self.pool = Pool(handles, self.submit)
        self.pipelines = Pipelines(handles, self.submit)
        self._sampler = handles.create(
            "Sampler",
            structs.SamplerCreateInfo(
                addressModeU=_CLAMP_TO_EDGE,
                addressModeV=_CLAMP_TO_EDGE,
                addressModeW=_CLAMP_TO_EDGE,
            ),
        )
        self._staged: list[Buffer] = []
        self._staged_bytes = 0
        self._downloads: list[tuple[Block, NDArray[Any]]] = []
        self._awaited: set[Block] = set()  # which the downloads will read in place
        self._parameters_end = 0
        self._parameters = self.pool.buffer(_PARAMETER_BYTES, "upload")
        self.is_open = False
        self.timed = False
        self.seconds = 0.0  # on the device, in the dispatches, copies and fills of a timed batch
        self.dispatches = self.uploads = self.downloads = 0  # since the device was opened

    def upload(self, target: Buffer | Image, array: NDArray[Any]) -> None:
        """Puts the elements at the start of `target`, in C order. They are read at once.

        An image takes all its texels, as (depth, height, width, 4)."""
        block = self._block_for(target, array)
        if not array.nbytes:
            return
        self.uploads += 1
        if block.mapped is not None and block not in self._commands.used:
            if block in self._awaited:
                self.submit()
            self.pool.invalidate(block)  # or the flush could put stale neighbours back
            np.copyto(_mapped_like(array, block), array)
            self.pool.flush(block)
            return
        staging = self._staging(array.nbytes, upload=True)
        np.copyto(_mapped_like(array, staging.block), array)
        self.pool.flush(staging.block)
        self._copy(staging, target, array.nbytes, timed=False)
        self._keep(staging)

    def download(self, source: Buffer | Image, into: NDArray[Any]) -> None:
        """The reverse of `upload`. `into` may be strided, and is filled by the next submission."""
        block = self._block_for(source, into)
        if not into.nbytes:
            return
        self.downloads += 1
        if block.mapped is not None:
            self._awaited.add(block)
            self._downloads.append((block, into))
            return
        staging = self._staging(into.nbytes, upload=False)
        self._copy(source, staging, into.nbytes, timed=False)
        self._keep(staging)
        self._downloads.append((staging.block, into))

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copies all of `source` to the start of `target`."""
        self._check_open()
        if source.size > target.size:
            raise ValueError(f"cannot copy {source.size} bytes into {target.size}")
        if source.size:
            self._copy(source, target, source.size, self.timed)

    def fill(self, target: Buffer) -> None:
        """With zeros."""
        self._check_open()
        block, size = target.block, padded(target.size)
        self._make_room((block,))
        self._commands.prepare((), (block,), {}, self.timed)
        self._vk.vkCmdFillBuffer(self._commands.buffer, block.handle, 0, size, 0)

    def dispatch(
        self, pipeline: Pipeline, bindings: Sequence[Binding], groups: tuple[int, int, int]
    ) -> None:
        """`bindings[i]` goes to binding i of set 0. Those that the shader lacks are ignored."""
        self._check_open()
        limits, slots = self._handles.limits, pipeline.needs.slots
        (x, y, z), (most_x, most_y, most_z) = groups, limits.workgroup_count
        if min(groups) < 0:
            raise ValueError(f"{pipeline.name} cannot have {groups} workgroups")
        if not (x and y and z):
            return
        if x > most_x or y > most_y or z > most_z:
            limit = "workgroup count limit (maxComputeWorkGroupCount)"
            need = f"the shader {pipeline.name} needs {groups} workgroups"
            raise past_limit(need, limit, limits.workgroup_count)
        self.pipelines.ready(pipeline)

        read: list[Block] = []
        written: list[Block] = []
        bound: list[Binding] = []
        layouts: dict[Block, int] = {}
        parameter_bytes = 0
        for binding, kind, writes in slots:
            each = bindings[binding] if binding < len(bindings) else None
            if each is None or isinstance(each, Image) != (kind in _IMAGE_TYPES):
                wanted = "an image" if kind in _IMAGE_TYPES else "a buffer"
                raise ValueError(f"binding {binding} of {pipeline.name} must be {wanted}")
            if isinstance(each, bytes):
                parameter_bytes += padded(len(each)) + self._parameter_alignment()
            else:
                (written if writes else read).append(each.block)
            if isinstance(each, Image):
                if kind == structs.STORAGE_IMAGE:
                    layouts[each.block] = structs.LAYOUT_GENERAL
                layouts.setdefault(each.block, structs.LAYOUT_SAMPLED)
            bound.append(each)
        if parameter_bytes > _PARAMETER_BYTES:
            raise ValueError(f"the parameters of {pipeline.name} need a buffer of their own")
        self._make_room(written, len(slots), parameter_bytes)
        descriptors = b"".join(
            [
                DESCRIPTOR.pack(self._sampler, each.block.view, layouts[each.block])
                if isinstance(each, Image)
                else self._buffer_descriptor(pipeline, slot.descriptor_type, each)
                for slot, each in zip(slots, bound, strict=True)
            ]
        )

        vk, commands = self._vk, self._commands
        commands.prepare(read, written, layouts, self.timed)
        vk.vkCmdBindPipeline(commands.buffer, structs.BIND_POINT_COMPUTE, pipeline.handle)
        commands.bind(pipeline.layout, descriptors, len(slots))
        vk.vkCmdDispatch(commands.buffer, x, y, z)
        self.dispatches += 1

    def submit(self) -> None:
        """Runs what was given so far, waits, and fills the downloads. The batch stays open."""
        try:
            if self._commands.recording:
                if self._parameters_end:
                    self.pool.flush(self._parameters.block)
                self.seconds += self._commands.run()
            for block, into in self._downloads:
                self.pool.invalidate(block)
                np.copyto(into, _mapped_like(into, block))
        finally:
            self.discard()

    def discard(self) -> None:
        """Forgets what has not been submitted."""
        self._downloads.clear()
        self._awaited.clear()
        self._staged.clear()
        self._staged_bytes = self._parameters_end = 0
        self._commands.reset()

    def _check_open(self) -> None:
        if not self.is_open:
            raise ValueError("the batch has ended; use `with device.batch() as batch`")

    def _block_for(self, place: Buffer | Image, array: NDArray[Any]) -> Block:
        self._check_open()
        if array.nbytes > place.size or (isinstance(place, Image) and array.nbytes != place.size):
            raise ValueError(f"an array of {array.nbytes} bytes does not match {place.size} bytes")
        return place.block

    def _make_room(
        self, written: Sequence[Block], descriptors: int = 0, parameter_bytes: int = 0
    ) -> None:
        if not (
            self._commands.has_room(descriptors)
            and self._parameters_end + parameter_bytes <= _PARAMETER_BYTES
            and self._awaited.isdisjoint(written)
        ):
            self.submit()

    def _staging(self, size: int, upload: bool) -> Buffer:
        if self._staged and (
            self._staged_bytes + size > _STAGED_BYTES or len(self._staged) >= _STAGED_BUFFERS
        ):
            self.submit()
        return self.pool.buffer(size, "upload" if upload else "readback")

    def _keep(self, staging: Buffer) -> None:
        self._staged.append(staging)
        self._staged_bytes += staging.size

    def _copy(self, source: Buffer | Image, target: Buffer | Image, size: int, timed: bool) -> None:
        read, written = source.block, target.block
        self._make_room((written,))
        ends = ((read, structs.LAYOUT_SOURCE), (written, structs.LAYOUT_TARGET))
        layouts = {block: layout for block, layout in ends if block.view}
        self._commands.prepare((read,), (written,), layouts, timed)
        vk, commands = self._vk, self._commands.buffer
        if isinstance(target, Image):
            region = _whole_image(target)
            vk.vkCmdCopyBufferToImage(
                commands, read.handle, written.handle, written.layout, 1, region
            )
        elif isinstance(source, Image):
            region = _whole_image(source)
            vk.vkCmdCopyImageToBuffer(commands, read.handle, read.layout, written.handle, 1, region)
        else:
            region = byref(structs.BufferCopy(size=size))
            vk.vkCmdCopyBuffer(commands, read.handle, written.handle, 1, region)

    def _parameter_alignment(self) -> int:
        return max(self._handles.limits.binding_alignment, self._handles.limits.uniform_alignment)

    def _place_parameters(self, parameters: bytes) -> BufferRange:
        alignment = self._parameter_alignment()
        start = -(-self._parameters_end // alignment) * alignment
        self._parameters_end = start + padded(len(parameters))
        mapped = self._parameters.block.mapped
        assert mapped is not None
        mapped.data[start : start + len(parameters)] = parameters
        return BufferRange(self._parameters, start, len(parameters))

    def _buffer_descriptor(
        self, pipeline: Pipeline, kind: int, bound: Buffer | BufferRange | bytes
    ) -> bytes:
        if isinstance(bound, bytes):
            bound = self._place_parameters(bound)
        elif isinstance(bound, Buffer):
            bound = bound.range(0)
        _, offset, size = bound
        limits = self._handles.limits
        if kind == structs.STORAGE_BUFFER:
            sort, most, alignment = "Storage", limits.binding_range, limits.binding_alignment
        else:
            sort, most, alignment = "Uniform", limits.uniform_range, limits.uniform_alignment
        if size > most:
            need = f"the shader {pipeline.name} needs a binding of {size} bytes"
            raise past_limit(need, f"binding size limit (max{sort}BufferRange)", most)
        if offset % alignment:
            need = f"the shader {pipeline.name} needs a binding that starts at byte {offset}"
            raise past_limit(need, f"alignment (min{sort}BufferOffsetAlignment)", alignment)
        offset, size = bound.as_bound()
        return DESCRIPTOR.pack(bound.block.handle, offset, min(size, most))
