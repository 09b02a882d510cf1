"""Checks every call of a workload in each Vulkan variant, then times them by the device's clock."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from opforge.core.arrays import Array, total_bytes
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph
from opforge.core.spelling import option
from opforge.runner.backends import get_backend
from opforge.runner.backends.vulkan.backend import Resident, VulkanBackend
from opforge.runner.backends.vulkan.buffers.interface import interface_of
from opforge.runner.backends.vulkan.buffers.kernels import Kernels
from opforge.runner.backends.vulkan.host import Batch, Device

from ..guards import fresh_arguments
from ..verdict.verify import verify
from .workloads import Item, Workload

BACKENDS = {"buffers": "vulkan", "textures": "vulkan-texture"}
INDEX_BITS = (16, 32)
TARGET_SHARE = 0.8
LARGE_BYTES = 1 << 24  # moved by one call; below this, starting a dispatch is much of its time
_ROUNDS = 8
_FEWEST_ROUNDS = 3
_SECONDS_A_CALL = 1.0  # on the device, after which it has no more than the fewest rounds


@dataclass
class Timing:
    storage: str
    index_bits: int
    is_supported: bool = True
    seconds: float | None = None
    note: str | None = None  # why it was not timed, or what its figure leaves out
    copy_share: float | None = None  # of the bandwidth of a plain copy


@dataclass
class DeviceRow:
    call: str
    count: int
    timings: list[Timing] = field(default_factory=list)
    checked: bool = True
    bytes_moved: int | None = None  # read and written, by a large map or copy
    copy_bandwidth: float | None = None  # bytes a second, of vkCmdCopyBuffer moving as many


@dataclass
class DeviceMeasurement:
    workload: str
    rows: list[DeviceRow] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class _WatchedKernels(Kernels):
    """Notes each choice of an index width, with the highest coordinate that decided it."""

    def __init__(self, device: Device, batch: Batch, index_bits: int) -> None:
        super().__init__(device, batch, index_bits)
        self.choices: list[tuple[int, int]] = []

    def index_bits(self, highest: int, lowest: int = 0) -> int:
        self.choices.append((super().index_bits(highest, lowest), highest))
        return self.choices[-1][0]


class _Variant(VulkanBackend):
    """One storage and index width, whatever the environment prefers. It times each call."""

    def __init__(self, device: Device, storage: str, index_bits: int) -> None:
        super().__init__(BACKENDS[storage])
        backend = get_backend(self.name)
        assert isinstance(backend, VulkanBackend)
        self._backend = backend
        self.device = device
        self.timing = Timing(storage, index_bits)
        self.seconds = math.inf
        self.choices: list[tuple[int, int]] = []

    def execute(
        self, program: Graph, inputs: Sequence[Array], checks_data: bool, resident: Resident
    ) -> list[Array]:
        with self.device.batch(timed=True) as batch:
            kernels = _WatchedKernels(self.device, batch, self.timing.index_bits)
            results = self._backend.launch(kernels, program, inputs, checks_data, resident)
            self.seconds, self.choices = batch.seconds, kernels.choices
        return results


def measure_on_device(
    device: Device,
    workload: Workload,
    track: Callable[[range, str], Iterable[int]] = lambda steps, label: steps,
) -> DeviceMeasurement:
    """If any result is wrong, nothing is timed. `track` may show progress."""
    if not device.features.timestamps:
        remedy = option('against="none"', "--against none")
        raise Unsupported(f"{device.name} has no timestamps; `{remedy}` times whole calls")
    measurement = DeviceMeasurement(workload.name)
    ready = []
    for key in track(range(len(workload.items)), f"checking {workload.name}"):
        item = workload.items[key]
        measurement.rows.append(DeviceRow(item.label, item.count))
        ready.append(_checked_variants(device, item, measurement.rows[key], measurement.failures))
    if not measurement.failures:
        for key in track(range(len(ready)), f"timing {workload.name}"):
            _time(device, workload.items[key], ready[key], measurement.rows[key])
    return measurement


def _checked_variants(
    device: Device, item: Item, row: DeviceRow, failures: list[str]
) -> list[_Variant]:
    variants = [_Variant(device, storage, bits) for storage in BACKENDS for bits in INDEX_BITS]
    ready, refusals = [], []
    for variant in variants:
        timing = variant.timing
        row.timings.append(timing)
        try:
            if reason := get_backend(variant.name).lacks(item.op):
                raise Unsupported(reason)
            comparison = verify(item.op, item.arguments, variant).comparison
        except Unsupported as error:
            refusals.append(str(error))
            timing.is_supported = False
            timing.note = f"no {timing.storage[:-1]} form: {error}"
            continue
        row.checked = comparison is not None and comparison.ok
        if comparison is not None and comparison.failed:
            where = f"{timing.storage} with {timing.index_bits}-bit indices"
            failures.append(f"{item.label} on {where}: wrong result: {comparison.problem}")
        if timing.index_bits == 16:
            timing.note = _width_note(device, variant.choices)
        if timing.index_bits == 32 or any(bits == 16 for bits, _ in variant.choices):
            ready.append(variant)
    if not ready:
        raise Unsupported(f"{item.label} cannot run on {device.name}: {refusals[0]}")
    return ready


def _width_note(device: Device, choices: list[tuple[int, int]]) -> str | None:
    wide = [highest for bits, highest in choices if bits == 32]
    if not choices:
        return "did not qualify for 16 bits: it computes no positions"
    if not device.features.int16:
        return "did not qualify for 16 bits: the device lacks shaderInt16"
    if len(wide) == len(choices):
        return f"did not qualify for 16 bits: a coordinate reaches {max(wide):,}"
    return f"{len(wide)} of {len(choices)} dispatches did not qualify for 16 bits" if wide else None


def _time(device: Device, item: Item, variants: list[_Variant], row: DeviceRow) -> None:
    """In turns, so that a change of clock speed falls on all alike."""
    moved = _bytes_moved(item)
    is_large = moved >= LARGE_BYTES
    copies, spent = [], 0.0
    for done in range(_ROUNDS):
        if done >= _FEWEST_ROUNDS and spent > _SECONDS_A_CALL:
            break
        for variant in variants:
            variant.run(item.op, fresh_arguments(item.op, item.arguments))
            spent += variant.seconds
            best = variant.timing.seconds
            variant.timing.seconds = variant.seconds if best is None else min(best, variant.seconds)
        if is_large:
            copies.append(_copy_seconds(device, moved // 2))
    if is_large and min(copies) > 0:
        row.bytes_moved, row.copy_bandwidth = moved, moved / min(copies)
        for timing in row.timings:
            timing.copy_share = min(copies) / timing.seconds if timing.seconds else None


def _bytes_moved(item: Item) -> int:
    """The least that a map or a copy must read and write; 0 for the other families."""
    plan = item.op.plan(item.arguments)
    tensors = [tensor for pair in plan.copies for tensor in pair]
    if item.op.schema.family == "map" and plan.operands:
        names = interface_of(item.op)
        tensors = [plan.operands[name] for name in (*names.outputs, *names.operands)]
    return total_bytes(tensor for tensor in tensors if not tensor.is_positions)


def _copy_seconds(device: Device, size: int) -> float:
    with device.batch() as batch:
        source, target = device.buffer(size), device.buffer(size)
        # Memory that was never written may not be there yet, and a constant might be compressed.
        batch.upload(source, np.random.default_rng(0).integers(2**64, size=size // 8, dtype="u8"))
        batch.copy(source, target)
    with device.batch(timed=True) as batch:
        batch.copy(source, target)
        batch.submit()
        return batch.seconds


def warnings_about(device: Device) -> list[str]:
    warnings = []
    if device.is_software:
        warnings.append("this device is software on the CPU; its figures say nothing about GPUs")
    if device.validation != "off":
        warnings.append("validation is on, and may slow shaders; unset OPFORGE_VULKAN_VALIDATE")
    return warnings
