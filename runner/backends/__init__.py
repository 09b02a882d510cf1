"""The backends, by name. Each is imported when it is first asked for."""

from __future__ import annotations

from importlib import import_module

from opforge.core.errors import BadInput, did_you_mean
from opforge.core.system.forking import delaying_fork

from .base import Backend as Backend
from .base import Shortcut as Shortcut

# Each backend's module and class. The class is given the name.
_CLASSES = {
    "cpu": ("cpu.backend", "NativeBackend"),
    "portable": ("cpu.backend", "NativeBackend"),
    "vulkan": ("vulkan.backend", "VulkanBackend"),
    "vulkan-texture": ("vulkan.texture_backend", "VulkanTextureBackend"),
    "triton": ("triton.backend", "TritonBackend"),
    "tosa": ("mlir.backend", "MlirBackend"),
    "stablehlo": ("mlir.backend", "MlirBackend"),
    "reference": ("reference", "ReferenceBackend"),
}
BACKENDS = tuple(_CLASSES)
_started: dict[str, Backend] = {}


def get_backend(name: str) -> Backend:
    if name not in BACKENDS:
        hint = did_you_mean(str(name), BACKENDS) or f"; the backends are {', '.join(BACKENDS)}"
        raise BadInput(f"there is no backend '{name}'{hint}")
    if name not in _started:
        module, backend_class = _CLASSES[name]
        with delaying_fork():
            make = getattr(import_module(f".{module}", __name__), backend_class)
            _started.setdefault(name, make(name))
    return _started[name]
