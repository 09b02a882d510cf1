"""`opforge bench --backend vulkan`. No test here asserts how long anything takes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import missing

from opforge.checker.bench import device as benching
from opforge.checker.bench.workloads import shader_suite, single_call
from opforge.runner.backends.vulkan import host as vulkan
from opforge.runner.backends.vulkan.textures.execution import TextureExecution
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()


@pytest.fixture
def device(monkeypatch):
    status = vulkan.status()
    if status.missing or not status.validation_layers:
        missing("Vulkan with a shader compiler and the validation layers")
    monkeypatch.setenv("OPFORGE_VULKAN_VALIDATE", "1")
    device = vulkan.open_device()
    if not (device.features.timestamps and device.features.int16):
        pytest.skip(f"{device.name} lacks timestamps or 16-bit integers")
    return device


def bench(*words):
    command = [sys.executable, "-m", "opforge", "bench", "--backend", "vulkan", *words]
    environment = os.environ | {"OPFORGE_VULKAN_INDEX": "32"}  # both widths are timed regardless
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def measure(device, name, *args):
    return benching.measure_on_device(device, single_call(*CATALOG.resolve(name, args, {})))


def test_times_both_widths_on_both_storages(device):
    done = bench("add.Tensor", "4x30x20", "20", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["device"]["name"] == device.name
    assert any("nothing about GPUs" in each for each in report["warnings"]) == device.is_software
    (row,) = report["measurements"][0]["rows"]
    timed = [(t["storage"], t["index_bits"]) for t in row["timings"] if t["seconds"] is not None]
    assert timed == [("buffers", 16), ("buffers", 32), ("textures", 16), ("textures", 32)]


def test_says_what_it_could_not_compare(device):
    done = bench("mm", "1x2", "2x70000")
    assert done.returncode == 0, done.stderr
    assert device.name in done.stdout
    assert "did not qualify for 16 bits: a coordinate reaches 69,999" in done.stdout
    assert "no texture form" in done.stdout


def test_a_device_without_16_bit_integers(device):
    with device.restricted(int16=False):
        narrow, wide, *_ = measure(device, "clone", np.ones(9, np.float32)).rows[0].timings
    assert narrow.seconds is None and "shaderInt16" in narrow.note
    assert wide.seconds is not None


def test_a_large_map_is_set_against_a_copy_of_as_many_bytes(device, monkeypatch):
    monkeypatch.setattr(benching, "LARGE_BYTES", 1000)
    monkeypatch.setattr(benching, "_copy_seconds", lambda device, size: size / 1e9)
    x = np.ones((50, 40), np.float32)
    (row,) = measure(device, "add.Tensor", x, x[0]).rows
    assert row.bytes_moved == 2 * x.nbytes + x[0].nbytes
    assert row.copy_bandwidth == pytest.approx(2e9)
    for timing in row.timings:
        assert timing.copy_share == pytest.approx(row.bytes_moved / timing.seconds / 2e9)


def test_nothing_is_timed_after_a_wrong_result(device, monkeypatch):
    run = TextureExecution.run
    monkeypatch.setattr(TextureExecution, "run", lambda *args: [out + 1 for out in run(*args)])
    measurement = measure(device, "tanh", np.ones(9, np.float32))
    assert ["on textures" in failure for failure in measurement.failures] == [True, True]
    assert all(timing.seconds is None for timing in measurement.rows[0].timings)


def test_the_suite_has_large_maps_and_copies_and_convolutions():
    items = shader_suite(CATALOG).items
    large = {i.op.schema.family for i in items if benching._bytes_moved(i) >= benching.LARGE_BYTES}
    assert large == {"map", "copy"}
    assert any(item.op.schema.short_name == "convolution" for item in items)
