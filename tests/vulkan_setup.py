"""What the tests of the generated shaders share."""

import contextlib

import pytest
import yaml
from conftest import missing

import opforge
from opforge.runner import vulkan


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


def load_ops(folder, entries):
    registry = folder / "ops.yaml"
    ops = {name: {"doc": "For a test.", **entry} for name, entry in entries.items()}
    registry.write_text(yaml.safe_dump({"ops": ops}, width=10_000, sort_keys=False))
    return opforge.load(registry)
