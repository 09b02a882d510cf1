"""A small Vulkan compute host, on ctypes.

    device = open_device()
    pipeline = device.pipeline(Path("twice.comp"), {"T": "float"}, constants=(64,))
    with device.batch() as batch:
        x, y = device.buffer(values.nbytes), device.buffer(values.nbytes)
        batch.upload(x, values)
        batch.dispatch(pipeline, [struct.pack("I", values.size), x, y], groups=(4, 1, 1))
        batch.download(y, result)
    # `result` is filled here

Buffers and images return to their pool when dropped, even in the middle of a batch. Barriers follow
from what each shader declares `readonly`. Work past a limit of the device raises Unsupported.
"""

from .batch import Batch, Binding
from .device import Device, open_device
from .errors import DeviceLost, OutOfMemory, ValidationError
from .health import Status, status
from .memory import FORMATS, Buffer, BufferRange, Image
from .pipelines import Pipeline
from .properties import Features, Limits
from .shaders import GLSL

__all__ = [
    "FORMATS",
    "GLSL",
    "Batch",
    "Binding",
    "Buffer",
    "BufferRange",
    "Device",
    "DeviceLost",
    "Features",
    "Image",
    "Limits",
    "OutOfMemory",
    "Pipeline",
    "Status",
    "ValidationError",
    "open_device",
    "status",
]
