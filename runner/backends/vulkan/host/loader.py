"""Finds the Vulkan loader and gives its functions their signatures."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from opforge.core.errors import Unsupported

from .errors import failure
from .structs import TYPES

INSTALL_DRIVER = (
    "install your GPU's Vulkan driver, or the software one "
    "(Debian and Ubuntu: `apt install libvulkan1 mesa-vulkan-drivers`; macOS: MoltenVK)"
)
_LIBRARIES = {
    "darwin": ("libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib", "libMoltenVK.dylib"),
    "win32": ("vulkan-1.dll",),
}.get(sys.platform, ("libvulkan.so.1", "libvulkan.so"))

_OBJECTS = (
    "Buffer CommandPool DescriptorPool DescriptorSetLayout DescriptorUpdateTemplate Image "
    "ImageView PipelineLayout QueryPool Sampler ShaderModule"
)
_RETURNING_RESULT = {
    **{f"Create{kind}": "ptr ptr ptr ptr" for kind in _OBJECTS.split()},
    "AllocateCommandBuffers": "ptr ptr ptr",
    "AllocateDescriptorSets": "ptr ptr ptr",
    "AllocateMemory": "ptr ptr ptr ptr",
    "BeginCommandBuffer": "ptr ptr",
    "BindBufferMemory": "ptr u64 u64 u64",
    "BindImageMemory": "ptr u64 u64 u64",
    "CreateComputePipelines": "ptr u64 u32 ptr ptr ptr",
    "CreateDevice": "ptr ptr ptr ptr",
    "CreateInstance": "ptr ptr ptr",
    "EndCommandBuffer": "ptr",
    "EnumerateDeviceExtensionProperties": "ptr ptr ptr ptr",
    "EnumerateInstanceExtensionProperties": "ptr ptr ptr",
    "EnumerateInstanceLayerProperties": "ptr ptr",
    "EnumeratePhysicalDevices": "ptr ptr ptr",
    "FlushMappedMemoryRanges": "ptr u32 ptr",
    "GetQueryPoolResults": "ptr u64 u32 u32 size ptr u64 u32",
    "InvalidateMappedMemoryRanges": "ptr u32 ptr",
    "MapMemory": "ptr u64 u64 u64 u32 ptr",
    "QueueSubmit": "ptr u32 ptr u64",
    "QueueWaitIdle": "ptr",
    "ResetCommandPool": "ptr u64 u32",
    "ResetDescriptorPool": "ptr u64 u32",
}
_RETURNING_NOTHING = {
    **{f"Destroy{kind}": "ptr u64 ptr" for kind in [*_OBJECTS.split(), "Pipeline"]},
    "CmdBindDescriptorSets": "ptr u32 u64 u32 u32 ptr u32 ptr",
    "CmdBindPipeline": "ptr u32 u64",
    "CmdCopyBuffer": "ptr u64 u64 u32 ptr",
    "CmdCopyBufferToImage": "ptr u64 u64 u32 u32 ptr",
    "CmdCopyImageToBuffer": "ptr u64 u32 u64 u32 ptr",
    "CmdDispatch": "ptr u32 u32 u32",
    "CmdFillBuffer": "ptr u64 u64 u64 u32",
    "CmdPipelineBarrier": "ptr u32 u32 u32 u32 ptr u32 ptr u32 ptr",
    "CmdResetQueryPool": "ptr u64 u32 u32",
    "CmdWriteTimestamp": "ptr u32 u64 u32",
    "DestroyDevice": "ptr ptr",
    "DestroyInstance": "ptr ptr",
    "FreeMemory": "ptr u64 ptr",
    "GetBufferMemoryRequirements": "ptr u64 ptr",
    "GetDeviceQueue": "ptr u32 u32 ptr",
    "GetImageMemoryRequirements": "ptr u64 ptr",
    "GetPhysicalDeviceFeatures2": "ptr ptr",
    "GetPhysicalDeviceMemoryProperties": "ptr ptr",
    "GetPhysicalDeviceProperties": "ptr ptr",
    "GetPhysicalDeviceProperties2": "ptr ptr",
    "GetPhysicalDeviceQueueFamilyProperties": "ptr ptr ptr",
    "UpdateDescriptorSetWithTemplate": "ptr u64 u64 ptr",
}


def _raise_on_failure(result: int, function: Any, _arguments: object) -> int:
    if result < 0:
        raise failure(function.__name__, result)
    return result


def _open_library() -> ctypes.CDLL:
    for name in _LIBRARIES:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise Unsupported(f"the Vulkan loader ({_LIBRARIES[0]}) is missing; {INSTALL_DRIVER}")


@functools.cache
def load() -> Any:
    """The loader. Its functions raise when they fail."""
    library = _open_library()
    for name, parameters in (_RETURNING_RESULT | _RETURNING_NOTHING).items():
        function: Any = getattr(library, f"vk{name}", None)
        if function is None:
            raise Unsupported(f"the Vulkan loader is older than 1.1; {INSTALL_DRIVER}")
        function.argtypes = [TYPES[word] for word in parameters.split()]
        function.restype = None
        if name in _RETURNING_RESULT:
            function.restype, function.errcheck = ctypes.c_int32, _raise_on_failure
    library.vkGetInstanceProcAddr.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
    library.vkGetInstanceProcAddr.restype = ctypes.c_void_p
    return library


def listed(function: Any, element: Any, *arguments: object) -> list[Any]:
    """Calls a function that gives a count first and then that many elements."""
    count = ctypes.c_uint32()
    function(*arguments, ctypes.byref(count), None)
    elements = (element * count.value)()
    function(*arguments, ctypes.byref(count), elements)
    return list(elements[: count.value])
