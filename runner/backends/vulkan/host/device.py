"""An open device, which every thread and both Vulkan backends share."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput, Unsupported

from .batch import Batch
from .errors import DeviceLost
from .handles import Handles
from .instance import Instance, Validation
from .memory import Buffer, Extent, Image
from .pipelines import Pipeline
from .properties import Features, Limits, choose, physical_devices
from .shaders import Defines

_VALIDATIONS: dict[str, Validation] = {"": "off", "0": "off", "1": "core", "gpu": "gpu"}
_FORKED = (
    "Vulkan was started before this process was forked, and its driver cannot be used here; "
    "start workers with multiprocessing's 'spawn' method"
)


@dataclass(frozen=True)
class Usage:
    handles: int  # Vulkan objects
    allocations: int
    bytes: int
    idle_bytes: int  # the part of `bytes` that waits in the pool


class Device:
    """Use `open_device`, unless you need a device of your own."""

    def __init__(
        self,
        wanted: str = "",
        validation: Validation = "off",
        staging: bool = False,
        minimal: bool = False,
    ) -> None:
        if _process.forked:
            raise Unsupported(_FORKED)
        _process.started = True
        instance = Instance(validation)
        try:
            found = physical_devices(instance)
            physical = choose(found, wanted)
            self._handles = Handles(instance, physical, staging, minimal)
        except BaseException:
            instance.close()
            raise
        self.name = physical.name
        self.kind = physical.kind  # discrete, integrated, virtual, other or software
        self.is_software = physical.kind == "software"
        self.driver = physical.driver
        self.api_version = physical.api_version
        self.all_devices = tuple(map(str, found))
        self.validation = validation
        self.ended: str | None = None  # why it can no longer be used
        self._lock = threading.RLock()
        try:
            self._batch = Batch(self._handles)
        except BaseException:
            self._handles.close()
            raise
        self._closed = False
        atexit.register(self._close_at_exit)

    @property
    def limits(self) -> Limits:
        return self._handles.limits

    @property
    def features(self) -> Features:
        return self._handles.features

    def buffer(self, size: int, is_lasting: bool = False) -> Buffer:
        """`size` may be 0. A binding of it is padded to a multiple of 16 bytes. A lasting buffer is
        not rounded up to a size that others could reuse."""
        with self._usable_lock():
            return self._batch.pool.buffer(size, is_lasting=is_lasting)

    def image(self, extent: Extent, format: str) -> Image:
        """`format` is a key of FORMATS. A shader binds it as an image3D or as a sampler3D."""
        with self._usable_lock():
            return self._batch.pool.image(extent, format)

    def pipeline(
        self, source: Path, defines: Defines | None = None, constants: Sequence[int] = ()
    ) -> Pipeline:
        """`constants[i]` is the 32-bit specialisation constant with `constant_id = i`.

        Each set of defines is compiled once and cached on disk. Constants need no compiler."""
        with self._usable_lock():
            return self._batch.pipelines.get(source, defines or {}, constants)

    @contextlib.contextmanager
    def batch(self, timed: bool = False) -> Iterator[Batch]:
        """Submits and waits at the end of the block; an exception discards what is unsubmitted.

        Other threads wait their turn. A batch inside a batch is part of the outer one, and is
        submitted at its own end as well. `timed` makes `Batch.seconds` count."""
        with self._usable_lock():
            batch = self._batch
            nested, was_timed = batch.is_open, batch.timed
            if timed and not self.features.timestamps:
                raise Unsupported(f"{self.name} has no timestamps on its compute queue")
            if not nested:
                batch.seconds = 0.0
            batch.is_open, batch.timed = True, timed or was_timed
            try:
                yield batch
                batch.submit()
            finally:
                batch.is_open, batch.timed = nested, was_timed
                if not (nested or _process.forked):
                    batch.discard()
                    batch.pool.trim()

    @contextlib.contextmanager
    def restricted(self, **lowered: Any) -> Iterator[None]:
        """Acts as a lesser device: `restricted(image_extent=8, int16=False)`.

        Takes fields of Limits and of Features."""
        handles = self._handles
        before = limits, features = handles.limits, handles.features
        of_features = {name: lowered.pop(name) for name in list(lowered) if name in vars(features)}
        handles.limits = replace(limits, **lowered)
        handles.features = replace(features, **of_features)
        try:
            yield
        finally:
            handles.limits, handles.features = before

    def usage(self) -> Usage:
        with self._usable_lock():
            pool = self._batch.pool
            if not self._batch.is_open:
                pool.trim()
            return Usage(len(self._handles.live), pool.blocks, pool.bytes, pool.idle_bytes)

    def close(self) -> None:
        """Destroys everything made on the device. Also happens when Python exits."""
        if _process.forked:
            return
        with self._lock:
            if self._closed:
                return
            if self._batch.is_open:
                raise ValueError("a device cannot be closed inside a batch")
            self._closed, self.ended = True, self.ended or "the Vulkan device has been closed"
            atexit.unregister(self._close_at_exit)
            self._handles.close()
            self._handles.instance.raise_messages()

    def _close_at_exit(self) -> None:
        # A daemon thread may be in a batch that never ends. The system then cleans up.
        if not _process.forked and self._lock.acquire(timeout=2):
            try:
                if not self._batch.is_open:
                    self.close()
            finally:
                self._lock.release()

    @contextlib.contextmanager
    def _usable_lock(self) -> Iterator[None]:
        if _process.forked:  # the lock may be held by a thread that does not exist here
            raise Unsupported(_FORKED)
        with self._lock:
            if self.ended:
                raise DeviceLost(self.ended)
            try:
                yield
            except DeviceLost as error:
                self.ended = str(error)
                raise


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.devices: dict[tuple[str, ...], Device] = {}
        self.started = self.forked = False

    def after_fork(self) -> None:
        self.lock = threading.Lock()
        self.forked = self.started


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


def open_device() -> Device:
    """The process's device, as the OPFORGE_VULKAN_ variables now ask for it."""
    if _process.forked:
        raise Unsupported(_FORKED)
    settings = wanted, validate, staging, minimal = (
        os.environ.get("OPFORGE_VULKAN_DEVICE", "").strip(),
        os.environ.get("OPFORGE_VULKAN_VALIDATE", "").strip(),
        os.environ.get("OPFORGE_VULKAN_STAGING", "").strip(),
        os.environ.get("OPFORGE_VULKAN_MINIMAL", "").strip(),
    )
    with _process.lock:
        device = _process.devices.get(settings)
        if device is None or device.ended:
            if validate not in _VALIDATIONS:
                raise BadInput(f"OPFORGE_VULKAN_VALIDATE is {validate!r}, but must be 0, 1 or gpu")
            for name, word in (("STAGING", staging), ("MINIMAL", minimal)):
                if word not in ("", "0", "1"):
                    raise BadInput(f"OPFORGE_VULKAN_{name} is {word!r}, but must be 0 or 1")
            if device:
                device.close()
            device = Device(wanted, _VALIDATIONS[validate], staging == "1", minimal == "1")
            _process.devices[settings] = device
        return device
