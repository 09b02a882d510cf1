"""A fixture that runs a module's tests on each backend that has every family of formulas."""

import contextlib

import pytest
from lowerings import installed
from vulkan_setup import validated_device


def each_backend(*more):
    @pytest.fixture(
        scope="module", params=["cpu", "portable", "vulkan", "stablehlo", "tosa", *more]
    )
    def backend(request):
        name = request.param
        if name in ("stablehlo", "tosa"):
            installed(name)
        with validated_device() if name.startswith("vulkan") else contextlib.nullcontext():
            yield name

    return backend
