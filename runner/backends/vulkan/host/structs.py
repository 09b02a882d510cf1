"""The Vulkan structures and constants that the host uses, under Vulkan's names less the prefix."""

from __future__ import annotations

import ctypes
from typing import Any

# Members are written `name:type`, or `name:type*length`. The type is uint32 when left out.
TYPES: dict[str, Any] = {
    "": ctypes.c_uint32,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,  # also sizes, and the handles that are not pointers
    "f32": ctypes.c_float,
    "size": ctypes.c_size_t,
    "char": ctypes.c_char,
    "ptr": ctypes.c_void_p,
}


class Struct(ctypes.Structure):
    """A pointer member may be given a structure, an array or bytes, and keeps it alive."""

    structure_type: int | None = None
    pointers: frozenset[str] = frozenset()

    def __init__(self, **members: Any) -> None:
        self.kept = []
        for name in self.pointers & members.keys():
            value = members[name]
            if isinstance(value, bytes):
                value = ctypes.create_string_buffer(value)
            if isinstance(value, ctypes.Structure | ctypes.Array):
                self.kept.append(value)
                members[name] = ctypes.addressof(value)
        if self.structure_type is not None:
            members["sType"] = self.structure_type
        super().__init__(**members)


def _struct(name: str, structure_type: int | None, members: str) -> type[Struct]:
    fields = []
    for member in (members if structure_type is None else f"sType pNext:ptr {members}").split():
        member, _, spelled = member.partition(":")
        element, _, length = spelled.partition("*")
        fields.append((member, TYPES[element] * int(length) if length else TYPES[element]))
    pointers = frozenset(member for member, kind in fields if kind is ctypes.c_void_p)
    body = {"_fields_": fields, "structure_type": structure_type, "pointers": pointers}
    TYPES[name] = made = type(name, (Struct,), body)
    return made


def array(items: list[Any]) -> Any:
    """A C array of structures, or of strings."""
    if not items:
        return None
    if isinstance(items[0], str):
        return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))
    return (type(items[0]) * len(items))(*items)


API_1_1 = 1 << 22 | 1 << 12
WHOLE_SIZE = 2**64 - 1
QUEUE_FAMILY_IGNORED = 2**32 - 1
QUEUE_COMPUTE = 2
STAGE_COMPUTE = 0x20
BIND_POINT_COMPUTE = 1
LAYOUT_UNDEFINED, LAYOUT_GENERAL, LAYOUT_SAMPLED, LAYOUT_SOURCE, LAYOUT_TARGET = 0, 1, 5, 6, 7
ASPECT_COLOR = 1
COMBINED_IMAGE_SAMPLER, STORAGE_IMAGE, UNIFORM_BUFFER, STORAGE_BUFFER = 1, 3, 6, 7
DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
AT_COMPUTE, AT_TRANSFER, AT_BOTTOM, AT_HOST = 0x800, 0x1000, 0x2000, 0x4000
SHADER_READ, SHADER_WRITE, TRANSFER_READ, TRANSFER_WRITE = 0x20, 0x40, 0x800, 0x1000
UNIFORM_READ, HOST_READ = 0x8, 0x2000

# Members that the host never touches are run together as `skipped`. The tests hold every size and
# offset against vulkan_core.h.
ApplicationInfo = _struct(
    "ApplicationInfo",
    0,
    "pApplicationName:ptr applicationVersion pEngineName:ptr engineVersion apiVersion",
)
InstanceCreateInfo = _struct(
    "InstanceCreateInfo",
    1,
    "flags pApplicationInfo:ptr enabledLayerCount ppEnabledLayerNames:ptr "
    "enabledExtensionCount ppEnabledExtensionNames:ptr",
)
ExtensionProperties = _struct("ExtensionProperties", None, "extensionName:char*256 specVersion")
LayerProperties = _struct(
    "LayerProperties",
    None,
    "layerName:char*256 specVersion implementationVersion description:char*256",
)
ValidationFeaturesEXT = _struct(
    "ValidationFeaturesEXT",
    1000247000,
    "enabledValidationFeatureCount pEnabledValidationFeatures:ptr "
    "disabledValidationFeatureCount pDisabledValidationFeatures:ptr",
)
DebugUtilsMessengerCreateInfoEXT = _struct(
    "DebugUtilsMessengerCreateInfoEXT",
    1000128004,
    "flags messageSeverity messageType pfnUserCallback:ptr pUserData:ptr",
)
DebugUtilsMessengerCallbackDataEXT = _struct(
    "DebugUtilsMessengerCallbackDataEXT",
    1000128003,
    "flags pMessageIdName:ptr messageIdNumber pMessage:ptr skipped:ptr*6",
)
PhysicalDeviceLimits = _struct(
    "PhysicalDeviceLimits",
    None,
    "skipped0:u32*2 maxImageDimension3D skipped1:u32*3 maxUniformBufferRange maxStorageBufferRange "
    "maxPushConstantsSize maxMemoryAllocationCount skipped2 skipped3:u64*2 skipped4 "
    "maxPerStageDescriptorSamplers maxPerStageDescriptorUniformBuffers "
    "maxPerStageDescriptorStorageBuffers maxPerStageDescriptorSampledImages "
    "maxPerStageDescriptorStorageImages skipped5:u32*32 maxComputeSharedMemorySize "
    "maxComputeWorkGroupCount:u32*3 maxComputeWorkGroupInvocations maxComputeWorkGroupSize:u32*3 "
    "skipped6:u32*13 skipped7:size skipped8:u64 minUniformBufferOffsetAlignment:u64 "
    "minStorageBufferOffsetAlignment:u64 skipped9:u32*22 timestampPeriod:f32 skipped10:u32*12 "
    "skipped11:u64*3",
)
PhysicalDeviceProperties = _struct(
    "PhysicalDeviceProperties",
    None,
    "apiVersion driverVersion vendorID deviceID deviceType deviceName:char*256 skipped0:char*16 "
    "limits:PhysicalDeviceLimits skipped1:u32*5",
)
PhysicalDeviceProperties2 = _struct(
    "PhysicalDeviceProperties2", 1000059001, "properties:PhysicalDeviceProperties"
)
PhysicalDeviceMaintenance3Properties = _struct(
    "PhysicalDeviceMaintenance3Properties",
    1000168000,
    "maxPerSetDescriptors maxMemoryAllocationSize:u64",
)
PhysicalDeviceSubgroupProperties = _struct(
    "PhysicalDeviceSubgroupProperties", 1000094000, "subgroupSize skipped:u32*3"
)
PhysicalDeviceDriverProperties = _struct(
    "PhysicalDeviceDriverProperties",
    1000196000,
    "driverID driverName:char*256 driverInfo:char*256 skipped:char*4",
)
PhysicalDeviceFloatControlsProperties = _struct(
    "PhysicalDeviceFloatControlsProperties",
    1000197000,
    "skipped0:u32*3 shaderSignedZeroInfNanPreserveFloat32 shaderSignedZeroInfNanPreserveFloat64 "
    "skipped1:u32*7 shaderRoundingModeRTEFloat32 shaderRoundingModeRTEFloat64 skipped2:u32*3",
)
PhysicalDeviceFeatures = _struct(
    "PhysicalDeviceFeatures",
    None,
    "skipped0:u32*39 shaderFloat64 shaderInt64 shaderInt16 skipped1:u32*13",
)
PhysicalDeviceFeatures2 = _struct(
    "PhysicalDeviceFeatures2", 1000059000, "features:PhysicalDeviceFeatures"
)
PhysicalDevice16BitStorageFeatures = _struct(
    "PhysicalDevice16BitStorageFeatures", 1000083000, "storageBuffer16BitAccess skipped:u32*3"
)
PhysicalDevice8BitStorageFeatures = _struct(
    "PhysicalDevice8BitStorageFeatures", 1000177000, "storageBuffer8BitAccess skipped:u32*2"
)
PhysicalDeviceShaderFloat16Int8Features = _struct(
    "PhysicalDeviceShaderFloat16Int8Features", 1000082000, "shaderFloat16 shaderInt8"
)
MemoryType = _struct("MemoryType", None, "propertyFlags heapIndex")
MemoryHeap = _struct("MemoryHeap", None, "size:u64 flags")
PhysicalDeviceMemoryProperties = _struct(
    "PhysicalDeviceMemoryProperties",
    None,
    "memoryTypeCount memoryTypes:MemoryType*32 memoryHeapCount memoryHeaps:MemoryHeap*16",
)
QueueFamilyProperties = _struct(
    "QueueFamilyProperties", None, "queueFlags queueCount timestampValidBits skipped:u32*3"
)
DeviceQueueCreateInfo = _struct(
    "DeviceQueueCreateInfo", 2, "flags queueFamilyIndex queueCount pQueuePriorities:ptr"
)
DeviceCreateInfo = _struct(
    "DeviceCreateInfo",
    3,
    "flags queueCreateInfoCount pQueueCreateInfos:ptr enabledLayerCount ppEnabledLayerNames:ptr "
    "enabledExtensionCount ppEnabledExtensionNames:ptr pEnabledFeatures:ptr",
)
SubmitInfo = _struct(
    "SubmitInfo",
    4,
    "waitSemaphoreCount pWaitSemaphores:ptr pWaitDstStageMask:ptr commandBufferCount "
    "pCommandBuffers:ptr signalSemaphoreCount pSignalSemaphores:ptr",
)
MemoryRequirements = _struct("MemoryRequirements", None, "size:u64 alignment:u64 memoryTypeBits")
MemoryAllocateInfo = _struct("MemoryAllocateInfo", 5, "allocationSize:u64 memoryTypeIndex")
MappedMemoryRange = _struct("MappedMemoryRange", 6, "memory:u64 offset:u64 size:u64")
QueryPoolCreateInfo = _struct(
    "QueryPoolCreateInfo", 11, "flags queryType queryCount pipelineStatistics"
)
BufferCreateInfo = _struct(
    "BufferCreateInfo",
    12,
    "flags size:u64 usage sharingMode queueFamilyIndexCount pQueueFamilyIndices:ptr",
)
ImageCreateInfo = _struct(
    "ImageCreateInfo",
    14,
    "flags imageType format extent:u32*3 mipLevels arrayLayers samples tiling usage sharingMode "
    "queueFamilyIndexCount pQueueFamilyIndices:ptr initialLayout",
)
ImageViewCreateInfo = _struct(
    "ImageViewCreateInfo",
    15,
    "flags image:u64 viewType format components:u32*4 subresourceRange:u32*5",
)
ShaderModuleCreateInfo = _struct("ShaderModuleCreateInfo", 16, "flags codeSize:size pCode:ptr")
SpecializationMapEntry = _struct("SpecializationMapEntry", None, "constantID offset size:size")
SpecializationInfo = _struct(
    "SpecializationInfo", None, "mapEntryCount pMapEntries:ptr dataSize:size pData:ptr"
)
PipelineShaderStageCreateInfo = _struct(
    "PipelineShaderStageCreateInfo", 18, "flags stage module:u64 pName:ptr pSpecializationInfo:ptr"
)
ComputePipelineCreateInfo = _struct(
    "ComputePipelineCreateInfo",
    29,
    "flags stage:PipelineShaderStageCreateInfo layout:u64 basePipelineHandle:u64 basePipelineIndex",
)
PipelineLayoutCreateInfo = _struct(
    "PipelineLayoutCreateInfo",
    30,
    "flags setLayoutCount pSetLayouts:ptr pushConstantRangeCount pPushConstantRanges:ptr",
)
SamplerCreateInfo = _struct(
    "SamplerCreateInfo",
    31,
    "flags magFilter minFilter mipmapMode addressModeU addressModeV addressModeW skipped:u32*9",
)
DescriptorSetLayoutBinding = _struct(
    "DescriptorSetLayoutBinding",
    None,
    "binding descriptorType descriptorCount stageFlags pImmutableSamplers:ptr",
)
DescriptorSetLayoutCreateInfo = _struct(
    "DescriptorSetLayoutCreateInfo", 32, "flags bindingCount pBindings:ptr"
)
DescriptorPoolSize = _struct("DescriptorPoolSize", None, "type descriptorCount")
DescriptorPoolCreateInfo = _struct(
    "DescriptorPoolCreateInfo", 33, "flags maxSets poolSizeCount pPoolSizes:ptr"
)
DescriptorSetAllocateInfo = _struct(
    "DescriptorSetAllocateInfo", 34, "descriptorPool:u64 descriptorSetCount pSetLayouts:ptr"
)
DescriptorUpdateTemplateEntry = _struct(
    "DescriptorUpdateTemplateEntry",
    None,
    "dstBinding dstArrayElement descriptorCount descriptorType offset:size stride:size",
)
DescriptorUpdateTemplateCreateInfo = _struct(
    "DescriptorUpdateTemplateCreateInfo",
    1000085000,
    "flags descriptorUpdateEntryCount pDescriptorUpdateEntries:ptr templateType "
    "descriptorSetLayout:u64 pipelineBindPoint pipelineLayout:u64 set",
)
CommandPoolCreateInfo = _struct("CommandPoolCreateInfo", 39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = _struct(
    "CommandBufferAllocateInfo", 40, "commandPool:u64 level commandBufferCount"
)
CommandBufferBeginInfo = _struct("CommandBufferBeginInfo", 42, "flags pInheritanceInfo:ptr")
ImageMemoryBarrier = _struct(
    "ImageMemoryBarrier",
    45,
    "srcAccessMask dstAccessMask oldLayout newLayout srcQueueFamilyIndex dstQueueFamilyIndex "
    "image:u64 subresourceRange:u32*5",
)
MemoryBarrier = _struct("MemoryBarrier", 46, "srcAccessMask dstAccessMask")
BufferCopy = _struct("BufferCopy", None, "srcOffset:u64 dstOffset:u64 size:u64")
BufferImageCopy = _struct(
    "BufferImageCopy",
    None,
    "bufferOffset:u64 bufferRowLength bufferImageHeight imageSubresource:u32*4 imageOffset:u32*3 "
    "imageExtent:u32*3",
)

WHOLE_IMAGE = (ASPECT_COLOR, 0, 1, 0, 1)  # a subresourceRange: the one mip level and layer
