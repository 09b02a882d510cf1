"""The Vulkan host, on its own small shaders and under the validation layers."""

import ctypes
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import missing

from opforge.core.errors import BadInput, Unsupported
from opforge.runner.backends.vulkan import host as vulkan
from opforge.runner.backends.vulkan.host import (
    commands,
    errors,
    loader,
    memory,
    pipelines,
    shaders,
    structs,
)
from opforge.runner.backends.vulkan.host.properties import choose

SCALE = """#version 450
#extension GL_GOOGLE_include_directive : require
#include "amount.glsl"
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const int factor = 1;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
layout(binding = 3) uniform Parameters { float shift; uint count; };
void main() {
    const uint i = gl_GlobalInvocationID.x;
    if (i < count) y[i] = x[i] * factor + shift + AMOUNT;
}
"""
TEXELS = """#version 450
layout(local_size_x = 1) in;
layout(binding = 0) uniform SAMPLER source;
layout(binding = 1, FORMAT) writeonly uniform IMAGE target;
void main() {
    const ivec3 at = ivec3(gl_GlobalInvocationID);
    imageStore(target, at, texelFetch(source, at, 0).wzyx);
}
"""
NEEDY = """#version 450
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
layout(local_size_x_id = 0, local_size_y = 2) in;
layout(binding = 0) buffer X { int64_t x[]; };
shared vec2 tile[gl_WorkGroupSize.x * 3 + 1];
void main() { tile[0] = vec2(1); x[0] = int64_t(tile[0].x); }
"""
VALUES = np.arange(1000, dtype=np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    status = vulkan.status()
    if status.missing or not status.validation_layers:
        missing("Vulkan with a shader compiler and the validation layers")
    folder = tmp_path_factory.mktemp("shaders")
    for name, text in {"scale.comp": SCALE, "texels.comp": TEXELS, "needy.comp": NEEDY}.items():
        (folder / name).write_text(text)
    (folder / "amount.glsl").write_text("#define AMOUNT 0.0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFORGE_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module", params=["direct", "direct and flushed", "staged"])
def either_device(request, folder):
    device = vulkan.Device(validation="core", staging=request.param == "staged")
    with device.restricted(coherent_memory=request.param == "direct"):
        yield device
    device.close()  # raises if the layers object to the teardown


@pytest.fixture(scope="module")
def device(folder):
    device = vulkan.Device(validation="core")
    yield device
    device.close()


def scale(device, folder, batch, x, y, count, shift=0.0):
    pipeline = device.pipeline(folder / "scale.comp", constants=(64, 2))
    bindings = [x, y, b"", struct.pack("fI", shift, count)]
    batch.dispatch(pipeline, bindings, (-(-count // 64), 1, 1))


def doubled(device, folder, values):
    result = np.empty_like(values)
    with device.batch() as batch:
        x, y = device.buffer(values.nbytes), device.buffer(values.nbytes)
        batch.upload(x, values)
        scale(device, folder, batch, x, y, values.size)
        batch.download(y, result)
    return result


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )


def test_structures_match_the_vulkan_header(tmp_path, require_tool):
    if not Path("/usr/include/vulkan/vulkan_core.h").exists():
        missing("libvulkan-dev")
    lines = ["#include <stddef.h>", "#include <vulkan/vulkan_core.h>"]
    for name, kind in structs.TYPES.items():
        if issubclass(kind, structs.Struct):
            lines.append(f'_Static_assert(sizeof(Vk{name}) == {ctypes.sizeof(kind)}, "{name}");')
            lines += [
                f'_Static_assert(offsetof(Vk{name}, {field}) == {getattr(kind, field).offset}, "");'
                for field, _ in kind._fields_
                if not field.startswith("skipped")
            ]
    assert len(lines) > 200
    (tmp_path / "layout.c").write_text("\n".join(lines))
    command = [require_tool("cc"), "-fsyntax-only", tmp_path / "layout.c"]
    answer = subprocess.run(command, capture_output=True, text=True)
    assert answer.returncode == 0, answer.stderr


# Commands


def test_strided_arrays_go_up_and_come_down(either_device, folder):
    values = VALUES.reshape(20, 50)[::-1, ::2].T
    result = np.zeros((25, 40), np.float32)
    with either_device.batch() as batch:
        x, y = either_device.buffer(values.nbytes), either_device.buffer(values.nbytes)
        batch.upload(x, values)
        scale(either_device, folder, batch, x, y, values.size, shift=1.0)
        batch.download(y, result[:, ::2])
    assert np.array_equal(result[:, ::2], 2 * values + 1)
    assert not result[:, 1::2].any()


def test_transfers_keep_their_place_among_dispatches(either_device, folder):
    results = np.zeros((3, 1000), np.float32)
    with either_device.batch() as batch:
        x, y = either_device.buffer(4000), either_device.buffer(4000)
        batch.upload(x, VALUES)
        batch.download(x, results[2])
        for i in range(2):
            batch.upload(x, VALUES + i + 1)
            scale(either_device, folder, batch, x, y, 1000)
            batch.download(y, results[i])
    assert np.array_equal(results, [2 * VALUES + 2, 2 * VALUES + 4, VALUES])


def test_a_long_chain_reuses_its_buffers_across_submissions(either_device, folder):
    result, steps = np.empty(1000, np.float32), 600
    with either_device.batch() as batch:
        x = either_device.buffer(4000)
        batch.upload(x, VALUES)
        before = either_device.usage().allocations
        pipeline = either_device.pipeline(folder / "scale.comp", constants=(64, 1))
        for step in range(steps):
            y = either_device.buffer(4000)
            shift = struct.pack("fI", step, 1000).ljust(2000, b"\0")
            batch.dispatch(pipeline, [x, y, b"", shift], (16, 1, 1))
            x = y
        assert either_device.usage().allocations <= before + 1
        batch.download(x, result)
    assert np.array_equal(result, VALUES + sum(range(steps)))


def test_ranges_copies_and_fills(either_device, folder):
    result = np.empty(194, np.float32)
    with either_device.batch() as batch:
        x, y = either_device.buffer(4000), either_device.buffer(768)
        batch.upload(x, VALUES)
        batch.upload(y, VALUES[:192])
        batch.fill(y)
        scale(either_device, folder, batch, x.range(512), y.range(256, 256), 64)
        batch.copy(y, x)
        batch.download(x, result)
    assert result.tolist() == [0] * 64 + list(range(256, 384, 2)) + [0] * 64 + [192, 193]


@pytest.mark.parametrize("format", vulkan.FORMATS)
def test_images_of_every_format(either_device, folder, format):
    defines = {"FORMAT": format, "SAMPLER": "usampler3D", "IMAGE": "uimage3D"}
    texels = np.arange(120).reshape(2, 3, 5, 4).astype(f"uint{format[4:-2]}")
    once, twice = np.empty_like(texels), np.empty_like(texels)
    pipeline = either_device.pipeline(folder / "texels.comp", defines)
    with either_device.batch() as batch:
        a, b = (either_device.image((5, 3, 2), format) for _ in range(2))
        batch.upload(a, texels)
        batch.dispatch(pipeline, [a, b], (5, 3, 2))
        batch.dispatch(pipeline, [b, a], (5, 3, 2))
        batch.download(b, once)
        batch.download(a, twice)
    assert np.array_equal(once, texels[..., ::-1])
    assert np.array_equal(twice, texels)


def test_empty_work_dispatches_nothing(device, folder):
    with device.batch() as batch:
        before = batch.dispatches
        assert doubled(device, folder, VALUES[:0]).size == 0
        assert batch.dispatches == before
        scale(device, folder, batch, device.buffer(0), device.buffer(0), 0)


def test_an_exception_discards_the_batch(either_device):
    texels, result = np.ones((1, 1, 7, 4), np.float32), np.zeros((1, 1, 7, 4), np.float32)
    image = either_device.image((7, 1, 1), "rgba32ui")
    with pytest.raises(KeyError), either_device.batch() as batch:
        batch.upload(image, texels)
        batch.download(image, result)
        raise KeyError
    assert not result.any()
    with pytest.raises(ValueError, match="the batch has ended"):
        batch.upload(image, texels)
    with either_device.batch() as batch:  # the image's change of layout never ran
        batch.upload(image, texels)
        batch.download(image, result)
    assert result.all()


def test_only_a_timed_batch_has_a_time(either_device, folder):
    for timed in (True, False):
        with either_device.batch(timed) as batch:
            for _ in range(40):
                x, y = either_device.buffer(4000), either_device.buffer(4000)
                batch.upload(x, VALUES)
                scale(either_device, folder, batch, x, y, 1000)
        assert (batch.seconds > 0) == timed


def test_threads_share_a_device(either_device, folder):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: doubled(either_device, folder, VALUES + i), range(200)))
    assert np.array_equal(results, 2 * (VALUES + np.arange(200)[:, None]))


# Validation


def test_validation_notices_a_missing_barrier(device, folder, monkeypatch):
    monkeypatch.setattr(commands.Commands, "_barrier", lambda *_: None)
    x, y = device.buffer(4000), device.buffer(4000)
    with pytest.raises(vulkan.ValidationError, match="SYNC-HAZARD"), device.batch() as batch:
        scale(device, folder, batch, x, y, 1000)
        scale(device, folder, batch, y, x, 1000)


def test_gpu_assisted_validation_notices_a_stray_write(folder):
    device = vulkan.Device(validation="gpu")
    assert np.array_equal(doubled(device, folder, VALUES), 2 * VALUES)
    with pytest.raises(vulkan.ValidationError, match="out of bounds"), device.batch() as batch:
        scale(device, folder, batch, device.buffer(4000), device.buffer(3900), 1000)
    device.close()


# Limits


@pytest.mark.parametrize(
    ("lowered", "named"),
    [
        ({"workgroup_count": (15, 1, 1)}, "maxComputeWorkGroupCount"),
        ({"workgroup_size": (32, 32, 32)}, "maxComputeWorkGroupSize"),
        ({"workgroup_invocations": 63}, "maxComputeWorkGroupInvocations"),
        ({"binding_range": 3996}, "maxStorageBufferRange"),
        ({"uniform_range": 0}, "maxUniformBufferRange"),
        ({"storage_buffers": 1}, "maxPerStageDescriptorStorageBuffers"),
        ({"allocation_size": 3999}, "maxMemoryAllocationSize"),
    ],
)
def test_work_past_a_limit_names_it(device, folder, lowered, named):
    doubled(device, folder, VALUES)
    with device.restricted(**lowered), pytest.raises(Unsupported, match=named):
        doubled(device, folder, VALUES)
    assert np.array_equal(doubled(device, folder, VALUES), 2 * VALUES)


def test_work_at_the_limits_runs(device, folder):
    with device.restricted(workgroup_count=(16, 1, 1), binding_range=4000, allocation_size=4000):
        assert np.array_equal(doubled(device, folder, VALUES), 2 * VALUES)


def test_offsets_and_extents_are_checked(device, folder):
    with pytest.raises(Unsupported, match="OffsetAlignment"), device.batch() as batch:
        scale(device, folder, batch, device.buffer(64).range(2), device.buffer(64), 1)
    with pytest.raises(Unsupported, match="maxImageDimension3D"):
        device.image((1, device.limits.image_extent + 1, 1), "rgba32ui")


def test_a_shaders_needs_are_read_from_it(device, folder):
    pipeline = device.pipeline(folder / "needy.comp", constants=(5,))
    assert (pipeline.needs.workgroup_size, pipeline.needs.shared_memory) == ((5, 2, 1), 128)
    for lowered, named in [({"shared_memory": 127}, "SharedMemory"), ({"int64": False}, "Int64")]:
        with device.restricted(**lowered), pytest.raises(Unsupported, match=named):
            device.pipeline(folder / "needy.comp", constants=(5,))


# Memory


def test_idle_memory_is_bounded(device):
    for width in range(1, 400):
        device.image((width, 1, 1), "rgba8ui")
    assert device.usage().allocations < 300


def test_idle_memory_is_freed_before_giving_up(folder):
    device = vulkan.Device(validation="core")
    with device.restricted(allocation_count=4):
        for size in range(1, 20):
            values = np.arange(size * 300, dtype=np.float32)
            with device.restricted(allocation_count=5):
                assert np.array_equal(doubled(device, folder, values), 2 * values)
        with pytest.raises(vulkan.OutOfMemory, match="maxMemoryAllocationCount"):
            [device.buffer(1) for _ in range(4)]
    device.close()


def test_a_failed_allocation_leaves_nothing_behind(folder, monkeypatch):
    device = vulkan.Device(validation="core", staging=True)
    before = device.usage()
    monkeypatch.setattr(memory, "available_bytes", lambda: 0)
    with pytest.raises(vulkan.OutOfMemory, match="67108864 bytes are needed"):
        device._batch.pool.buffer(1 << 26, "upload")
    assert device.usage() == before
    device.close()


def test_old_pipelines_give_way_and_come_back(folder, monkeypatch):
    monkeypatch.setattr(pipelines, "_KEPT_PIPELINES", 2)
    device = vulkan.Device(validation="core")
    with device.batch() as batch:
        scale(device, folder, batch, device.buffer(64), device.buffer(64), 16)
        before = device.usage().handles
        for size in range(1, 9):
            device.pipeline(folder / "scale.comp", constants=(size,))
        assert device.usage().handles == before + 1
    assert np.array_equal(doubled(device, folder, VALUES), 2 * VALUES)
    device.close()


# The shader cache


def test_spirv_is_cached_by_its_includes_and_mended(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    source = tmp_path / "scale.comp"
    source.write_text(SCALE)
    (tmp_path / "amount.glsl").write_text("#define AMOUNT 1.0\n")
    first = shaders.compile_shader(source, {})
    (entry,) = (tmp_path / "cache/spirv").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert shaders.compile_shader(source, {}) == first
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "run")
        assert shaders.compile_shader(source, {}) == first
    (tmp_path / "amount.glsl").write_text("#define AMOUNT GIVEN\n")
    assert len({first, *(shaders.compile_shader(source, {"GIVEN": n}) for n in (2, 3))}) == 3
    with pytest.raises(Unsupported, match=r"(?s)could not compile scale\.comp.*GIVEN"):
        shaders.compile_shader(source, {})
    assert len(list((tmp_path / "cache/spirv").iterdir())) == 3


# Finding a device, and losing it


def test_the_best_matching_device_is_chosen():
    listed = [("llvmpipe", "software"), ("Iris", "integrated"), ("Radeon", "discrete")]
    devices = [
        SimpleNamespace(number=i, name=name, kind=kind, usable=True, api_version="1.0.3")
        for i, (name, kind) in enumerate(listed)
    ]
    picks = [choose(devices, word).number for word in ("", "1", "LLVM", "integrated")]
    assert picks == [2, 1, 0, 1]
    devices[2].usable = False
    assert choose(devices, "").name == "Iris"
    with pytest.raises(Unsupported, match=r"Radeon has Vulkan 1\.0\.3"):
        choose(devices, "radeon")
    with pytest.raises(BadInput, match="OPFORGE_VULKAN_DEVICE is '7'"):
        choose(devices, "7")


@pytest.mark.parametrize("name", ["DEVICE", "VALIDATE", "STAGING"])
def test_a_wrong_setting_is_named(folder, monkeypatch, name):
    monkeypatch.setenv(f"OPFORGE_VULKAN_{name}", "nonsense")
    with pytest.raises(BadInput, match=f"OPFORGE_VULKAN_{name} is 'nonsense'"):
        vulkan.open_device()
    assert "nonsense" in vulkan.status().summary()


def test_no_loader_says_what_to_install(monkeypatch):
    monkeypatch.setattr(loader, "_LIBRARIES", ("libabsent.so",))
    with pytest.raises(Unsupported, match="apt install libvulkan1"):
        loader.load.__wrapped__()


def test_no_driver_or_compiler_says_what_to_install(folder, tmp_path):
    absent = str(tmp_path / "absent.json")
    code = "from opforge.runner.backends.vulkan.host import status; print(status().summary())"
    answer = python(code, VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent, PATH=str(tmp_path))
    assert "there is no Vulkan device" in answer.stdout, answer.stderr
    assert "mesa-vulkan-drivers" in answer.stdout
    assert "glslang-tools" in answer.stdout


def test_a_lost_device_is_opened_afresh(folder, monkeypatch):
    def lose(*_):
        raise errors.failure("vkQueueSubmit", -4)

    monkeypatch.setenv("OPFORGE_VULKAN_VALIDATE", "1")
    lost = vulkan.open_device()
    assert vulkan.open_device() is lost
    with monkeypatch.context() as patch, pytest.raises(vulkan.DeviceLost, match="was lost"):
        patch.setattr(loader.load(), "vkQueueSubmit", lose)
        doubled(lost, folder, VALUES)
    with pytest.raises(vulkan.DeviceLost):
        lost.buffer(4)
    assert np.array_equal(doubled(vulkan.open_device(), folder, VALUES), 2 * VALUES)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_and_both_exit_cleanly(folder):
    code = """
import os, sys, warnings
from opforge.runner.backends.vulkan.host import open_device, status
warnings.simplefilter("ignore", DeprecationWarning)
device = open_device()
kept = device.buffer(16), device.image((1, 1, 1), "rgba32ui")
if os.fork() == 0:
    print(status().summary())
    sys.exit()
assert os.wait()[1] == 0
with device.batch() as batch:
    batch.fill(kept[0])
"""
    answer = python(code, OPFORGE_VULKAN_VALIDATE="1")
    assert (answer.returncode, answer.stderr) == (0, "")
    assert "'spawn'" in answer.stdout
