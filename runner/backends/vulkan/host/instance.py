"""A Vulkan instance, with the validation layers when they are asked for."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int32, c_uint32, c_uint64, c_void_p
from typing import Literal

from opforge.core.errors import Unsupported

from . import structs
from .errors import ValidationError
from .loader import INSTALL_DRIVER, listed, load

Validation = Literal["off", "core", "gpu"]

_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"
_GPU_ASSISTED, _RESERVE_BINDING_SLOT, _SYNCHRONIZATION = 0, 1, 4
_CHECKS = {"core": (_SYNCHRONIZATION,), "gpu": (_GPU_ASSISTED, _RESERVE_BINDING_SLOT)}
_WARNINGS_AND_ERRORS = 0x100 | 0x1000
_VALIDATION_AND_PERFORMANCE = 0x2 | 0x4  # not the loader's remarks on other vendors' drivers
_Callback = ctypes.CFUNCTYPE(
    c_uint32,
    c_uint32,
    c_uint32,
    ctypes.POINTER(structs.DebugUtilsMessengerCallbackDataEXT),
    c_void_p,
)


def has_validation_layers() -> bool:
    layers = listed(load().vkEnumerateInstanceLayerProperties, structs.LayerProperties)
    return any(layer.layerName.decode() == _LAYER for layer in layers)


class Instance:
    def __init__(self, validation: Validation) -> None:
        self.vk = vk = load()
        self.handle = c_void_p()
        self.validation = validation
        self._messages: list[str] = []
        self._messenger = c_uint64()
        offered = listed(
            vk.vkEnumerateInstanceExtensionProperties, structs.ExtensionProperties, None
        )
        portable = any(each.extensionName.decode() == _PORTABILITY for each in offered)
        extensions = [_PORTABILITY] if portable else []
        layers, chain = [], None
        if validation != "off":
            if not has_validation_layers():
                raise Unsupported(
                    "OPFORGE_VULKAN_VALIDATE needs the Vulkan validation layers; install them "
                    "(Debian and Ubuntu: `apt install vulkan-validationlayers`)"
                )
            layers = [_LAYER]
            extensions += ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
            self._callback = _Callback(self._collect)
            checks = _CHECKS[validation]
            chain = structs.ValidationFeaturesEXT(
                pNext=self._messenger_info(),
                enabledValidationFeatureCount=len(checks),
                pEnabledValidationFeatures=(c_uint32 * len(checks))(*checks),
            )
        info = structs.InstanceCreateInfo(
            pNext=chain,
            flags=int(portable),
            pApplicationInfo=structs.ApplicationInfo(
                pApplicationName=b"opforge", apiVersion=structs.API_1_1
            ),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=structs.array(layers),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=structs.array(extensions),
        )
        try:
            vk.vkCreateInstance(byref(info), None, byref(self.handle))
        except Unsupported as error:
            raise Unsupported(f"there is no Vulkan device: {error}; {INSTALL_DRIVER}") from None
        if layers:
            create = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_void_p)(
                vk.vkGetInstanceProcAddr(self.handle, b"vkCreateDebugUtilsMessengerEXT")
            )
            if create(self.handle, byref(self._messenger_info()), None, byref(self._messenger)):
                self.close()
                raise Unsupported("the Vulkan validation layers would not start")

    def _messenger_info(self) -> structs.Struct:
        return structs.DebugUtilsMessengerCreateInfoEXT(
            messageSeverity=_WARNINGS_AND_ERRORS,
            messageType=_VALIDATION_AND_PERFORMANCE,
            pfnUserCallback=ctypes.cast(self._callback, c_void_p),
        )

    def _collect(
        self, _severity: int, _type: int, data: ctypes._Pointer[structs.Struct], _user: int
    ) -> int:
        self._messages.append(ctypes.string_at(data.contents.pMessage).decode(errors="replace"))
        return 0

    def raise_messages(self) -> None:
        if self._messages:
            messages, self._messages = self._messages, []
            raise ValidationError("\n".join(dict.fromkeys(messages)))

    def close(self) -> None:
        if self._messenger:
            destroy = ctypes.CFUNCTYPE(None, c_void_p, c_uint64, c_void_p)(
                self.vk.vkGetInstanceProcAddr(self.handle, b"vkDestroyDebugUtilsMessengerEXT")
            )
            destroy(self.handle, self._messenger, None)
        self.vk.vkDestroyInstance(self.handle, None)
