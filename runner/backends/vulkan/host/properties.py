"""What a physical device can do, and which device to use."""

from __future__ import annotations

import re
from collections.abc import Sequence
from ctypes import addressof, byref, c_void_p
from dataclasses import dataclass

from opforge.core.errors import BadInput, Unsupported

from . import structs
from .instance import Instance
from .loader import INSTALL_DRIVER, listed

_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}  # best first
_LAVAPIPE_LOOP_CAP = 65_535
_STORAGE_8BIT, _FLOAT16_INT8 = "VK_KHR_8bit_storage", "VK_KHR_shader_float16_int8"
_FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
_WANTED = (_STORAGE_8BIT, _FLOAT16_INT8, _FLOAT_CONTROLS, "VK_KHR_portability_subset")
UNIFIED = structs.DEVICE_LOCAL | structs.HOST_VISIBLE | structs.HOST_CACHED
# Vulkan's names for fields of Limits and of Features.
LIMIT_NAMES = {
    "workgroup_invocations": "maxComputeWorkGroupInvocations",
    "shared_memory": "maxComputeSharedMemorySize",
    "push_constants": "maxPushConstantsSize",
    "binding_range": "maxStorageBufferRange",
    "binding_alignment": "minStorageBufferOffsetAlignment",
    "uniform_range": "maxUniformBufferRange",
    "uniform_alignment": "minUniformBufferOffsetAlignment",
    "storage_buffers": "maxPerStageDescriptorStorageBuffers",
    "uniform_buffers": "maxPerStageDescriptorUniformBuffers",
    "storage_images": "maxPerStageDescriptorStorageImages",
    "sampled_images": "maxPerStageDescriptorSampledImages",
    "image_extent": "maxImageDimension3D",
    "allocation_count": "maxMemoryAllocationCount",
}
FEATURE_NAMES = {  # each with what it is in plain words
    "int8": ("shaderInt8", "8-bit integers"),
    "int16": ("shaderInt16", "16-bit integers"),
    "int64": ("shaderInt64", "64-bit integers"),
    "float16": ("shaderFloat16", "16-bit floats"),
    "float64": ("shaderFloat64", "64-bit floats"),
    "storage8": ("storageBuffer8BitAccess", "8-bit storage"),
    "storage16": ("storageBuffer16BitAccess", "16-bit storage"),
}


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes."""

    workgroup_count: tuple[int, int, int]
    workgroup_size: tuple[int, int, int]
    workgroup_invocations: int
    shared_memory: int
    push_constants: int
    binding_range: int  # of a storage buffer
    binding_alignment: int  # of the offset at which one is bound
    uniform_range: int
    uniform_alignment: int
    storage_buffers: int  # this and the next three: bindings of one shader
    uniform_buffers: int
    storage_images: int
    sampled_images: int
    image_extent: int  # texels along each axis of a 3D image
    allocation_size: int
    allocation_count: int
    subgroup_size: int
    loop_iterations: int | None  # of all loops of one invocation together; None without a cap


@dataclass(frozen=True)
class Features:
    int8: bool
    int16: bool
    int64: bool
    float16: bool
    float64: bool
    storage8: bool  # 8-bit values in storage buffers
    storage16: bool
    float32_specials: bool  # a shader may ask that NaN, infinities and signed zeros be kept
    float64_specials: bool
    float32_to_even: bool  # a shader may ask that arithmetic round to nearest even
    float64_to_even: bool
    timestamps: bool
    unified_memory: bool  # the host reads and writes buffers in place, without staging
    coherent_memory: bool  # when False, mapped memory is flushed even if the driver needs no flush


class PhysicalDevice:
    def __init__(self, instance: Instance, handle: int, number: int) -> None:
        self._vk = vk = instance.vk
        self.handle = handle
        self.number = number
        self._core = structs.PhysicalDeviceProperties()
        vk.vkGetPhysicalDeviceProperties(handle, byref(self._core))
        self.name: str = self._core.deviceName.decode(errors="replace")
        self.kind = _KINDS.get(self._core.deviceType, "other")
        version = self._core.apiVersion
        self.api_version = f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
        families = listed(
            vk.vkGetPhysicalDeviceQueueFamilyProperties, structs.QueueFamilyProperties, handle
        )
        computing = [i for i, one in enumerate(families) if one.queueFlags & structs.QUEUE_COMPUTE]
        self.usable = version >= structs.API_1_1 and bool(computing)
        if self.usable:
            self.queue_family = computing[0]
            self.timestamp_bits: int = families[computing[0]].timestampValidBits
            self.tick_seconds: float = self._core.limits.timestampPeriod * 1e-9
            offered = listed(
                vk.vkEnumerateDeviceExtensionProperties, structs.ExtensionProperties, handle, None
            )
            names = {each.extensionName.decode() for each in offered}
            self.extensions = [name for name in _WANTED if name in names]
            self._read_memory()
            self._read_limits("VK_KHR_driver_properties" in names)
            self._read_features()

    def __str__(self) -> str:
        return f"{self.number}: {self.name} ({self.kind})"

    def _read_memory(self) -> None:
        memory = structs.PhysicalDeviceMemoryProperties()
        self._vk.vkGetPhysicalDeviceMemoryProperties(self.handle, byref(memory))
        types = memory.memoryTypes[: memory.memoryTypeCount]
        self.memory_flags: list[int] = [each.propertyFlags for each in types]
        self.memory_size: int = max(
            memory.memoryHeaps[each.heapIndex].size
            for each in types
            if each.propertyFlags & structs.DEVICE_LOCAL
        )

    def _read_limits(self, names_its_driver: bool) -> None:
        driver = structs.PhysicalDeviceDriverProperties()
        subgroup = structs.PhysicalDeviceSubgroupProperties(
            pNext=driver if names_its_driver else None
        )
        sizes = structs.PhysicalDeviceMaintenance3Properties(pNext=subgroup)
        chain = structs.PhysicalDeviceProperties2(pNext=sizes)
        self._vk.vkGetPhysicalDeviceProperties2(self.handle, byref(chain))
        said = b" ".join([driver.driverName, driver.driverInfo]).decode(errors="replace").strip()
        self.driver = said or f"version {self._core.driverVersion:#x}"
        limits = self._core.limits
        named = {field: getattr(limits, name) for field, name in LIMIT_NAMES.items()}
        named["sampled_images"] = min(named["sampled_images"], limits.maxPerStageDescriptorSamplers)
        self.limits = Limits(
            **named,
            workgroup_count=tuple(limits.maxComputeWorkGroupCount),
            workgroup_size=tuple(limits.maxComputeWorkGroupSize),
            allocation_size=sizes.maxMemoryAllocationSize,
            subgroup_size=subgroup.subgroupSize,
            loop_iterations=_LAVAPIPE_LOOP_CAP if self.name.startswith("llvmpipe") else None,
        )

    def _read_features(self) -> None:
        storage16 = structs.PhysicalDevice16BitStorageFeatures()
        storage8 = structs.PhysicalDevice8BitStorageFeatures()
        narrow = structs.PhysicalDeviceShaderFloat16Int8Features()
        self._links = [storage16]
        self._links += [storage8] if _STORAGE_8BIT in self.extensions else []
        self._links += [narrow] if _FLOAT16_INT8 in self.extensions else []
        self.enabled = last = structs.PhysicalDeviceFeatures2()
        for link in self._links:
            last.pNext, last = addressof(link), link
        self._vk.vkGetPhysicalDeviceFeatures2(self.handle, byref(self.enabled))
        core = self.enabled.features
        # The rest stays off: robustBufferAccess costs time, and hides bugs from validation.
        self.enabled.features = structs.PhysicalDeviceFeatures(
            shaderFloat64=core.shaderFloat64,
            shaderInt64=core.shaderInt64,
            shaderInt16=core.shaderInt16,
        )
        controls = structs.PhysicalDeviceFloatControlsProperties()
        if _FLOAT_CONTROLS in self.extensions:
            chain = structs.PhysicalDeviceProperties2(pNext=controls)
            self._vk.vkGetPhysicalDeviceProperties2(self.handle, byref(chain))
        shares_memory = any(flags & UNIFIED == UNIFIED for flags in self.memory_flags)
        self.features = Features(
            int8=bool(narrow.shaderInt8),
            int16=bool(core.shaderInt16),
            int64=bool(core.shaderInt64),
            float16=bool(narrow.shaderFloat16),
            float64=bool(core.shaderFloat64),
            storage8=bool(storage8.storageBuffer8BitAccess),
            storage16=bool(storage16.storageBuffer16BitAccess),
            float32_specials=bool(controls.shaderSignedZeroInfNanPreserveFloat32),
            float64_specials=bool(controls.shaderSignedZeroInfNanPreserveFloat64),
            float32_to_even=bool(controls.shaderRoundingModeRTEFloat32),
            float64_to_even=bool(controls.shaderRoundingModeRTEFloat64),
            timestamps=self.timestamp_bits > 0,
            unified_memory=shares_memory and self.kind != "discrete",
            coherent_memory=True,
        )


def physical_devices(instance: Instance) -> list[PhysicalDevice]:
    try:
        handles = listed(instance.vk.vkEnumeratePhysicalDevices, c_void_p, instance.handle)
    except Unsupported:  # how some loaders say that no driver found its hardware
        handles = []
    return [PhysicalDevice(instance, handle, number) for number, handle in enumerate(handles)]


def choose(devices: Sequence[PhysicalDevice], wanted: str) -> PhysicalDevice:
    """The best device of those that `wanted` matches: by number, kind, or part of the name."""
    if not devices:
        raise Unsupported(f"there is no Vulkan device; {INSTALL_DRIVER}")
    if re.fullmatch(r"[0-9]{1,2}", wanted):
        matching = [each for each in devices if each.number == int(wanted)]
    else:
        word = wanted.lower()
        matching = [each for each in devices if word in each.name.lower() or word == each.kind]
    if not matching:
        known = "; ".join(map(str, devices))
        raise BadInput(f"OPFORGE_VULKAN_DEVICE is {wanted!r}, but the devices are {known}")
    usable = [each for each in matching if each.usable]
    if not usable:
        raise Unsupported(
            f"{matching[0].name} has Vulkan {matching[0].api_version}, but 1.1 and a compute queue "
            f"are needed; {INSTALL_DRIVER}"
        )
    order = list(_KINDS.values())
    return min(usable, key=lambda each: order.index(each.kind))
