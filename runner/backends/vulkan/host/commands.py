"""The device's one command buffer: its barriers, descriptor sets, timestamps and submission."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from ctypes import byref, c_uint64, c_void_p

from . import structs
from .handles import Handles
from .memory import Block
from .pipelines import Layout
from .structs import AT_COMPUTE, AT_HOST, AT_TRANSFER

_SETS = 256  # dispatches in one submission
_DESCRIPTORS = 2048  # of each type
_TIMESTAMPS = 64
_TRANSIENT = _ONE_TIME_SUBMIT = 1
_TIMESTAMP_QUERY = 2
_WAIT_FOR_64_BITS = 0x1 | 0x2
_WORK = AT_COMPUTE | AT_TRANSFER
_WRITES = structs.SHADER_WRITE | structs.TRANSFER_WRITE
_ACCESSES = _WRITES | structs.SHADER_READ | structs.UNIFORM_READ | structs.TRANSFER_READ
_DESCRIPTOR_TYPES = (
    structs.COMBINED_IMAGE_SAMPLER,
    structs.STORAGE_IMAGE,
    structs.UNIFORM_BUFFER,
    structs.STORAGE_BUFFER,
)


class Commands:
    def __init__(self, handles: Handles) -> None:
        self._handles = handles
        self._vk = handles.vk
        self._pool = handles.create(
            "CommandPool",
            structs.CommandPoolCreateInfo(
                flags=_TRANSIENT, queueFamilyIndex=handles.physical.queue_family
            ),
        )
        buffers = (c_void_p * 1)()
        info = structs.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._vk.vkAllocateCommandBuffers(handles.device, byref(info), buffers)
        self.buffer = c_void_p(buffers[0])
        sizes = [
            structs.DescriptorPoolSize(type=kind, descriptorCount=_DESCRIPTORS)
            for kind in _DESCRIPTOR_TYPES
        ]
        self._descriptor_pool = handles.create(
            "DescriptorPool",
            structs.DescriptorPoolCreateInfo(
                maxSets=_SETS, poolSizeCount=len(sizes), pPoolSizes=structs.array(sizes)
            ),
        )
        self._queries = handles.create(
            "QueryPool",
            structs.QueryPoolCreateInfo(queryType=_TIMESTAMP_QUERY, queryCount=_TIMESTAMPS),
        )
        # Filling a ctypes structure costs more than the call that takes it.
        self._begin = byref(structs.CommandBufferBeginInfo(flags=_ONE_TIME_SUBMIT))
        self._submit = byref(structs.SubmitInfo(commandBufferCount=1, pCommandBuffers=buffers))
        self._between = byref(structs.MemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_ACCESSES))
        self._last = byref(
            structs.MemoryBarrier(
                srcAccessMask=_WRITES, dstAccessMask=_ACCESSES | structs.HOST_READ
            )
        )
        self._set_requests: dict[int, object] = {}
        self._set = (c_uint64 * 1)()
        self.recording = False
        self.used: set[Block] = set()  # by any recorded command
        self._read: set[Block] = set()  # this and the next: since the last barrier
        self._written: set[Block] = set()
        self._first_layouts: dict[Block, int] = {}  # to go back to, if the commands never run
        self._sets = self._descriptors = self._timestamps = 0

    def has_room(self, descriptors: int) -> bool:
        return (
            self._sets < _SETS
            and self._descriptors + descriptors <= _DESCRIPTORS
            and self._timestamps + 2 <= _TIMESTAMPS
        )

    def prepare(
        self,
        read: Collection[Block],
        written: Collection[Block],
        layouts: Mapping[Block, int],
        timed: bool,
    ) -> None:
        """Comes before each command, and orders it after those that it depends on."""
        if not self.recording:
            self.recording = True
            self._vk.vkBeginCommandBuffer(self.buffer, self._begin)
        if not (
            self._written.isdisjoint(read)
            and self._written.isdisjoint(written)
            and self._read.isdisjoint(written)
        ):
            self._barrier(_WORK, self._between)
        for image, layout in layouts.items():
            if image.layout != layout:
                self._change_layout(image, layout)
        self.used.update(read, written)
        self._read.update(read)
        self._written.update(written)
        if timed != self._timestamps % 2:
            self._timestamp()

    def bind(self, layout: Layout, descriptors: bytes, count: int) -> None:
        vk, device = self._vk, self._handles.device
        request = self._set_requests.get(layout.pipeline_layout)
        if request is None:
            request = self._set_requests[layout.pipeline_layout] = byref(
                structs.DescriptorSetAllocateInfo(
                    descriptorPool=self._descriptor_pool,
                    descriptorSetCount=1,
                    pSetLayouts=layout.set_layouts,
                )
            )
        self._sets += 1
        self._descriptors += count
        vk.vkAllocateDescriptorSets(device, request, self._set)
        vk.vkUpdateDescriptorSetWithTemplate(
            device, self._set[0], layout.update_template, descriptors
        )
        vk.vkCmdBindDescriptorSets(
            self.buffer,
            structs.BIND_POINT_COMPUTE,
            layout.pipeline_layout,
            0,
            1,
            self._set,
            0,
            None,
        )

    def run(self) -> float:
        """Submits and waits. Returns the seconds that the timed commands took."""
        vk, handles = self._vk, self._handles
        if self._timestamps % 2:
            self._timestamp()
        self._barrier(_WORK | AT_HOST, self._last)
        vk.vkEndCommandBuffer(self.buffer)
        handles.instance.raise_messages()  # before invalid commands can run
        try:
            vk.vkQueueSubmit(handles.queue, 1, self._submit, 0)
            self._first_layouts.clear()
        finally:
            vk.vkQueueWaitIdle(handles.queue)
        handles.instance.raise_messages()
        return self._seconds() if self._timestamps else 0.0

    def reset(self) -> None:
        """Forgets what was recorded, whether it ran or not."""
        for image, layout in self._first_layouts.items():
            image.layout = layout
        for each in (self._first_layouts, self.used, self._read, self._written):
            each.clear()
        if self.recording:
            self.recording = False
            self._sets = self._descriptors = self._timestamps = 0
            self._vk.vkResetCommandPool(self._handles.device, self._pool, 0)
            self._vk.vkResetDescriptorPool(self._handles.device, self._descriptor_pool, 0)

    def _barrier(self, until: int, barrier: object) -> None:
        self._vk.vkCmdPipelineBarrier(self.buffer, _WORK, until, 0, 1, barrier, 0, None, 0, None)
        self._read.clear()
        self._written.clear()

    def _change_layout(self, image: Block, layout: int) -> None:
        barrier = structs.ImageMemoryBarrier(
            srcAccessMask=_WRITES,
            dstAccessMask=_ACCESSES,
            oldLayout=image.layout,
            newLayout=layout,
            srcQueueFamilyIndex=structs.QUEUE_FAMILY_IGNORED,
            dstQueueFamilyIndex=structs.QUEUE_FAMILY_IGNORED,
            image=image.handle,
            subresourceRange=structs.WHOLE_IMAGE,
        )
        self._vk.vkCmdPipelineBarrier(
            self.buffer, _WORK, _WORK, 0, 0, None, 0, None, 1, byref(barrier)
        )
        self._first_layouts.setdefault(image, image.layout)
        image.layout = layout

    def _timestamp(self) -> None:
        if not self._timestamps:
            self._vk.vkCmdResetQueryPool(self.buffer, self._queries, 0, _TIMESTAMPS)
        self._vk.vkCmdWriteTimestamp(
            self.buffer, structs.AT_BOTTOM, self._queries, self._timestamps
        )
        self._timestamps += 1

    def _seconds(self) -> float:
        count, physical = self._timestamps, self._handles.physical
        ticks = (c_uint64 * count)()
        self._vk.vkGetQueryPoolResults(
            self._handles.device, self._queries, 0, count, 8 * count, ticks, 8, _WAIT_FOR_64_BITS
        )
        wrap = 1 << physical.timestamp_bits
        spans: int = sum((ticks[i + 1] - ticks[i]) % wrap for i in range(0, count, 2))
        return spans * physical.tick_seconds
