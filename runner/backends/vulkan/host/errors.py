"""How a call into Vulkan can fail."""

from __future__ import annotations

from opforge.core.errors import Unsupported


class OutOfMemory(Unsupported):
    """The device or its driver has no room left. Smaller work may still run."""


class DeviceLost(Unsupported):
    """The driver gave the device up. `open_device` then opens it afresh."""


class ValidationError(RuntimeError):
    """The validation layers objected: a bug in the host, a launcher or a shader."""


_RESULTS = {
    -1: "VK_ERROR_OUT_OF_HOST_MEMORY",
    -2: "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    -3: "VK_ERROR_INITIALIZATION_FAILED",
    -4: "VK_ERROR_DEVICE_LOST",
    -5: "VK_ERROR_MEMORY_MAP_FAILED",
    -6: "VK_ERROR_LAYER_NOT_PRESENT",
    -7: "VK_ERROR_EXTENSION_NOT_PRESENT",
    -8: "VK_ERROR_FEATURE_NOT_PRESENT",
    -9: "VK_ERROR_INCOMPATIBLE_DRIVER",
    -10: "VK_ERROR_TOO_MANY_OBJECTS",
    -11: "VK_ERROR_FORMAT_NOT_SUPPORTED",
    -13: "VK_ERROR_UNKNOWN",
}


def failure(function: str, result: int) -> Unsupported:
    said = f"{function} returned {_RESULTS.get(result, result)}"
    if result in (-1, -2, -5, -10):
        return OutOfMemory(f"the Vulkan device is out of memory ({said})")
    if result == -4:
        return DeviceLost(f"the Vulkan device was lost, perhaps to the driver's watchdog ({said})")
    return Unsupported(f"the Vulkan driver failed ({said})")


def past_limit(need: str, limit: str, allowed: object) -> Unsupported:
    return Unsupported(f"{need}, but this Vulkan device's {limit} is {allowed}")
