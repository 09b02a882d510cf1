"""What the tests of the generated shaders share."""

import contextlib

import numpy as np
import pytest
import yaml
from conftest import missing

import opforge
from opforge.checker.cases.contents import random_array
from opforge.checker.verdict.verify import verify
from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.binding import bind
from opforge.runner.backends import get_backend
from opforge.runner.backends.vulkan import host as vulkan
from opforge.runner.catalog import load_catalog


@contextlib.contextmanager
def validated_device(validation="1"):
    """Meanwhile, any message from the validation layers makes a call raise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFORGE_VULKAN_VALIDATE", "0")
        status = vulkan.status()
        if status.missing or not status.validation_layers:
            missing("Vulkan with a shader compiler and the validation layers")
        patch.setenv("OPFORGE_VULKAN_VALIDATE", validation)
        patch.delenv("OPFORGE_VULKAN_INDEX", raising=False)
        yield vulkan.open_device()


@contextlib.contextmanager
def minimal_device():
    """With no 64-bit types and four storage buffers, as a phone may be."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFORGE_VULKAN_MINIMAL", "1")
        with validated_device() as device:
            assert not (device.features.int64 or device.features.float64)
            assert device.limits.storage_buffers == 4
            yield device


def load_ops(folder, entries):
    registry = folder / "ops.yaml"
    ops = {name: {"doc": "For a test.", **entry} for name, entry in entries.items()}
    registry.write_text(yaml.safe_dump({"ops": ops}, width=10_000, sort_keys=False))
    return opforge.load(registry)


def call(name, *args, **kwargs):
    return opforge.call(name, *args, backend="vulkan", **kwargs)


def check(name, *args, **kwargs):
    """Against the reference, with the tolerances of `opforge check`."""
    op = load_catalog().op(name)
    verdict = verify(op, bind(op.schema, args, kwargs), get_backend("vulkan"))
    assert verdict.comparison.ok, verdict.comparison.problem
    return verdict.result


def data(*shape, dtype="float32"):
    return random_array(np.random.default_rng(shape), shape, dtype)


def any_bits(*shape, dtype):
    dtype = NUMPY_DTYPES[dtype]
    noise = np.random.default_rng(0).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(noise, dtype).reshape(shape)


@contextlib.contextmanager
def counting(device):
    """Gives a dict that, afterwards, says what the device was asked to do."""
    counts, names = {}, ("uploads", "downloads", "dispatches")
    with device.batch() as batch:
        before = [getattr(batch, name) for name in names]
    yield counts
    counts.update({name: getattr(batch, name) - n for name, n in zip(names, before, strict=True)})
