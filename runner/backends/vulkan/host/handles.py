"""A logical device, and the count of the objects made on it."""

from __future__ import annotations

from ctypes import byref, c_float, c_uint64, c_void_p
from dataclasses import replace

from . import structs
from .instance import Instance
from .properties import FEATURE_NAMES, PhysicalDevice

_FEWEST_BUFFERS = 4
_OPTIONAL = (*FEATURE_NAMES, "float32_to_even", "float64_to_even")


class Handles:
    """Makes and destroys the objects of one device. What is left at the end goes with it."""

    def __init__(
        self, instance: Instance, physical: PhysicalDevice, staging: bool, minimal: bool
    ) -> None:
        self.instance = instance
        self.physical = physical
        self.limits = physical.limits
        self.features = physical.features
        if staging:
            self.features = replace(self.features, unified_memory=False, coherent_memory=False)
        if minimal:
            self.limits = replace(self.limits, storage_buffers=_FEWEST_BUFFERS)
            self.features = replace(self.features, **dict.fromkeys(_OPTIONAL, False))
            physical.enabled.features = structs.PhysicalDeviceFeatures()  # so validation objects
        self.vk = vk = instance.vk
        self.live: dict[tuple[str, int], None] = {}  # oldest first
        info = structs.DeviceCreateInfo(
            pNext=physical.enabled,
            queueCreateInfoCount=1,
            pQueueCreateInfos=structs.DeviceQueueCreateInfo(
                queueFamilyIndex=physical.queue_family,
                queueCount=1,
                pQueuePriorities=(c_float * 1)(1.0),
            ),
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=structs.array(physical.extensions),
        )
        self.device, self.queue = c_void_p(), c_void_p()
        vk.vkCreateDevice(physical.handle, byref(info), None, byref(self.device))
        vk.vkGetDeviceQueue(self.device, physical.queue_family, 0, byref(self.queue))

    def create(self, kind: str, info: structs.Struct) -> int:
        handle = c_uint64()
        if kind == "Memory":
            self.vk.vkAllocateMemory(self.device, byref(info), None, byref(handle))
        elif kind == "Pipeline":
            self.vk.vkCreateComputePipelines(self.device, 0, 1, byref(info), None, byref(handle))
        else:
            getattr(self.vk, f"vkCreate{kind}")(self.device, byref(info), None, byref(handle))
        self.live[kind, handle.value] = None
        return handle.value

    def destroy(self, kind: str, handle: int) -> None:
        self.live.pop((kind, handle), None)
        function = "vkFreeMemory" if kind == "Memory" else f"vkDestroy{kind}"
        getattr(self.vk, function)(self.device, handle, None)

    def close(self) -> None:
        for kind, handle in reversed(list(self.live)):
            self.destroy(kind, handle)
        self.vk.vkDestroyDevice(self.device, None)
        self.instance.close()
