"""Buffers and images, and the pool that their memory comes from and returns to."""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from collections.abc import Callable
from ctypes import byref
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opforge.core.system.memory import available_bytes

from . import structs
from .errors import OutOfMemory, past_limit
from .handles import Handles
from .properties import UNIFIED
from .structs import DEVICE_LOCAL, HOST_CACHED, HOST_COHERENT, HOST_VISIBLE

Extent = tuple[int, int, int]
Use = Literal["unified", "local", "upload", "readback"]


class Format(NamedTuple):
    code: int
    texel_bytes: int


# By their names in GLSL. Every Vulkan device can sample, store and copy these.
FORMATS = {
    "rgba8ui": Format(41, 4),
    "rgba16ui": Format(95, 8),
    "rgba32ui": Format(107, 16),
}
PADDING = 16  # a binding is rounded up to this, so a shader may touch its last vec4 whole

# The memory properties that each use asks for, best first.
_PLACES: dict[Use, tuple[int, ...]] = {
    "unified": (UNIFIED | HOST_COHERENT, UNIFIED, DEVICE_LOCAL),
    "local": (DEVICE_LOCAL, 0),
    "upload": (HOST_VISIBLE | HOST_COHERENT,),
    "readback": (HOST_VISIBLE | HOST_CACHED, HOST_VISIBLE),
}
_BUFFER_USAGE = 0x1 | 0x2 | 0x10 | 0x20  # copied from and to, uniform, storage
_IMAGE_USAGE = 0x1 | 0x2 | 0x4 | 0x8  # copied from and to, sampled, storage
_3D = 2
_SMALLEST = 256
_LARGE = 1 << 26
_IDLE_BLOCKS = 256
_IDLE_BYTES = 1 << 30


class Block:
    """One allocation, and the Vulkan buffer or image that is bound to it."""

    def __init__(self, key: object) -> None:
        self.key = key
        self.size = 0
        self.handle = self.memory = self.view = 0
        self.objects: list[tuple[str, int]] = []
        self.mapped: NDArray[np.uint8] | None = None
        self.coherent = True
        self.layout = structs.LAYOUT_UNDEFINED  # of an image, after the recorded commands


class _Pooled:
    def __init__(self, block: Block, returned: deque[Block]) -> None:
        self.block = block
        self._returned = returned

    def __del__(self) -> None:
        # The collector may run this on any thread, inside any lock.
        self._returned.append(self.block)


class Buffer(_Pooled):
    """`size` bytes on the device, which hold anything until written."""

    def __init__(self, block: Block, returned: deque[Block], size: int) -> None:
        super().__init__(block, returned)
        self.size = size

    def range(self, offset: int, size: int | None = None) -> BufferRange:
        """`size` bytes from `offset`, or all that follow it."""
        size = self.size - offset if size is None else size
        if offset < 0 or size < 0 or offset + size > padded(self.size):
            raise ValueError(f"bytes {offset} to {offset + size} are not in {self.size} bytes")
        return BufferRange(self, offset, size)


class BufferRange(NamedTuple):
    buffer: Buffer
    offset: int
    size: int

    def as_bound(self) -> tuple[int, int]:
        """The offset and the size in a descriptor. Vulkan has no empty bindings."""
        offset = self.offset if self.size else 0
        return offset, min(padded(self.size), padded(self.buffer.size) - offset)

    @property
    def block(self) -> Block:
        return self.buffer.block


class Image(_Pooled):
    """A 3D image of (width, height, depth) texels, which hold anything until written."""

    def __init__(self, block: Block, returned: deque[Block], extent: Extent, format: str) -> None:
        super().__init__(block, returned)
        self.extent = extent
        self.format = format
        self.size = prod(extent) * FORMATS[format].texel_bytes


def padded(size: int) -> int:
    return max(-(-size // PADDING) * PADDING, PADDING)


def _size_class(size: int) -> int:
    """Four classes to each doubling: near sizes share blocks, and under a fifth is wasted."""
    step = max(1 << size.bit_length() >> 3, _SMALLEST)
    return -(-size // step) * step


class Pool:
    """Used under the device's lock. Commands run in order, so a block that recorded commands still
    name may be lent again at once; only destroying it has to wait for them."""

    def __init__(self, handles: Handles, finish_commands: Callable[[], None]) -> None:
        self._handles = handles
        self._finish_commands = finish_commands
        self._returned: deque[Block] = deque()
        self._idle: dict[object, list[Block]] = {}
        self._by_age: dict[Block, None] = {}
        self._idle_limit = min(_IDLE_BYTES, handles.physical.memory_size // 4)
        self.idle_bytes = self.bytes = self.blocks = 0

    def buffer(self, size: int, use: Use | None = None, is_lasting: bool = False) -> Buffer:
        if size < 0:
            raise ValueError(f"a buffer cannot have {size} bytes")
        largest = self._check_size(padded(size), "a buffer")
        capacity = min(_size_class(padded(size)), largest)
        # The layers judge an access by the buffer, not by its binding.
        if (is_lasting and size > _SMALLEST) or self._handles.instance.validation == "gpu":
            capacity = padded(size)
        place = use or ("unified" if self._handles.features.unified_memory else "local")
        block = self._take((place, capacity), lambda new: self._make_buffer(new, capacity, place))
        return Buffer(block, self._returned, size)

    def image(self, extent: Extent, format: str) -> Image:
        if len(extent) != 3 or min(extent) < 1:
            raise ValueError(f"an image cannot have the extent {extent}")
        if max(extent) > (allowed := self._handles.limits.image_extent):
            need = f"an image of {' x '.join(map(str, extent))} texels is needed"
            raise past_limit(need, "image extent limit (maxImageDimension3D)", allowed)
        self._check_size(prod(extent) * FORMATS[format].texel_bytes, "an image")
        block = self._take((format, extent), lambda new: self._make_image(new, extent, format))
        return Image(block, self._returned, extent, format)

    def trim(self, everything: bool = False) -> None:
        """Frees the blocks that have been idle longest. No command may be waiting to run."""
        self._collect()
        while self._by_age and (everything or self._too_much_is_idle()):
            block = next(iter(self._by_age))
            self._leave_idle(block)
            self._free(block)

    def flush(self, block: Block) -> None:
        """Lets the device see what the host wrote."""
        self._synchronise(block, self._handles.vk.vkFlushMappedMemoryRanges)

    def invalidate(self, block: Block) -> None:
        """Lets the host see what the device wrote."""
        self._synchronise(block, self._handles.vk.vkInvalidateMappedMemoryRanges)

    def _synchronise(self, block: Block, function: Callable[..., int]) -> None:
        if not (block.coherent and self._handles.features.coherent_memory):
            whole = structs.MappedMemoryRange(memory=block.memory, size=structs.WHOLE_SIZE)
            function(self._handles.device, 1, byref(whole))

    def _check_size(self, size: int, what: str) -> int:
        if size > (allowed := self._handles.limits.allocation_size):
            need = f"{what} of {size} bytes is needed"
            raise past_limit(need, "allocation size limit (maxMemoryAllocationSize)", allowed)
        return allowed

    def _too_much_is_idle(self) -> bool:
        return self.idle_bytes > self._idle_limit or len(self._by_age) > _IDLE_BLOCKS

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._idle.setdefault(block.key, []).append(block)
            self._by_age[block] = None
            self.idle_bytes += block.size

    def _leave_idle(self, block: Block) -> None:
        alike = self._idle[block.key]
        alike.remove(block)
        if not alike:
            del self._idle[block.key]
        del self._by_age[block]
        self.idle_bytes -= block.size

    def _take(self, key: object, make: Callable[[Block], None]) -> Block:
        self._collect()
        if alike := self._idle.get(key):
            block = alike[0]
            self._leave_idle(block)
            return block
        if self._too_much_is_idle():
            self._finish_commands()
            self.trim()
        try:
            return self._make(key, make)
        except OutOfMemory:
            self._finish_commands()
            self.trim(everything=True)
            return self._make(key, make)

    def _make(self, key: object, make: Callable[[Block], None]) -> Block:
        if self.blocks >= (allowed := self._handles.limits.allocation_count):
            limit = "allocation count limit (maxMemoryAllocationCount)"
            raise OutOfMemory(*past_limit("one more allocation is needed", limit, allowed).args)
        block = Block(key)
        self.blocks += 1
        try:
            make(block)
        except BaseException:
            self._free(block)
            raise
        return block

    def _free(self, block: Block) -> None:
        block.mapped = None
        for kind, handle in reversed(block.objects):
            self._handles.destroy(kind, handle)
        self.blocks -= 1
        self.bytes -= block.size

    def _create(self, block: Block, kind: str, info: structs.Struct) -> int:
        handle = self._handles.create(kind, info)
        block.objects.append((kind, handle))
        return handle

    def _make_buffer(self, block: Block, size: int, use: Use) -> None:
        info = structs.BufferCreateInfo(size=size, usage=_BUFFER_USAGE)
        block.handle = self._create(block, "Buffer", info)
        flags = self._bind_memory(block, "Buffer", use)
        if use != "local" and flags & HOST_VISIBLE:
            address = ctypes.c_void_p()
            self._handles.vk.vkMapMemory(
                self._handles.device, block.memory, 0, structs.WHOLE_SIZE, 0, byref(address)
            )
            # One array type for all sizes, because ctypes keeps each type that it makes.
            everything = (ctypes.c_uint8 * (sys.maxsize // 2)).from_address(address.value or 0)
            block.mapped = np.frombuffer(memoryview(everything), np.uint8, size)
            block.coherent = bool(flags & HOST_COHERENT)

    def _make_image(self, block: Block, extent: Extent, format: str) -> None:
        code = FORMATS[format].code
        info = structs.ImageCreateInfo(
            imageType=_3D,
            format=code,
            extent=extent,
            mipLevels=1,
            arrayLayers=1,
            samples=1,
            usage=_IMAGE_USAGE,
        )
        block.handle = self._create(block, "Image", info)
        self._bind_memory(block, "Image", "local")
        view = structs.ImageViewCreateInfo(
            image=block.handle, viewType=_3D, format=code, subresourceRange=structs.WHOLE_IMAGE
        )
        block.view = self._create(block, "ImageView", view)

    def _bind_memory(self, block: Block, kind: str, use: Use) -> int:
        """Returns the memory's property flags."""
        vk, device = self._handles.vk, self._handles.device
        needs = structs.MemoryRequirements()
        getattr(vk, f"vkGet{kind}MemoryRequirements")(device, block.handle, byref(needs))
        if kind == "Image":  # tiling may have grown it
            self._check_size(needs.size, "an image")
        # Drivers list the types in the order in which they should be tried.
        index, flags = next(
            (index, flags)
            for wanted in _PLACES[use]
            for index, flags in enumerate(self._handles.physical.memory_flags)
            if needs.memoryTypeBits >> index & 1 and flags & wanted == wanted
        )
        info = structs.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
        try:
            # Memory that is the machine's own is promised freely, and using it ends the process.
            is_hosts = self._handles.physical.kind == "software" or not flags & DEVICE_LOCAL
            if is_hosts and needs.size >= _LARGE and needs.size > available_bytes():
                raise OutOfMemory("the machine is out of memory")
            block.memory = self._create(block, "Memory", info)
        except OutOfMemory as error:
            raise OutOfMemory(
                f"{error}: {needs.size} bytes are needed, with {self.bytes} in use"
            ) from None
        block.size = needs.size
        self.bytes += needs.size
        getattr(vk, f"vkBind{kind}Memory")(device, block.handle, block.memory, 0)
        return flags
