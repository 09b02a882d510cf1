"""This machine's peak rates, as templates/bench/probe.c measures them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from ctypes import c_double, c_int, c_int64, c_void_p
from dataclasses import dataclass, field

import numpy as np

from opforge.core.paths import TEMPLATES
from opforge.runner.backends.cpu.build import Library, build
from opforge.runner.backends.cpu.toolchain import native_flags

from .library import Setup
from .narrowing import compiler_flags
from .work import Work

_KINDS = ("multiply-add", "read", "write", "copy")  # in the probe's order
_SMALLEST, _LARGEST = 1 << 14, 1 << 27
_BYTES_A_ROUND = 1 << 23  # for each thread
_ROUNDS = 6


@dataclass
class Limits:
    flops: float = 0  # float32 operations a second
    # Bytes a second, read and written together: by kind of traffic, then by the bytes in use.
    bandwidth: dict[str, dict[int, float]] = field(default_factory=dict)

    def bound(self, work: Work) -> tuple[float, bool] | None:
        """The least time for this work, and whether arithmetic sets it and not memory."""
        kind, size = _traffic(work)
        bandwidth = self.bandwidth.get(kind, {}).get(size)
        if not (self.flops and bandwidth):
            return None
        computing = work.flops * work.flop_bytes / 4 / self.flops
        moving = work.bytes_moved / bandwidth
        return max(computing, moving), computing > moving


class Probe:
    """Takes turns as a library does, so that it sees the same swings of the machine's speed."""

    def __init__(self, setup: Setup, works: Iterable[Work]) -> None:
        flags = ("-std=c11", "-O2", "-ffp-contract=fast", *native_flags(), *compiler_flags(setup))
        (path,) = build([Library(TEMPLATES / "bench" / "probe.c", flags)])
        self._probe = ctypes.CDLL(str(path)).of_probe
        self._probe.restype = c_double
        self._probe.argtypes = c_int, c_int, c_void_p, c_int64, c_int64, c_int
        self._threads = setup.threads
        self._wanted = sorted({_traffic(work) for work in works if work.bytes_moved})
        largest = max((size for _, size in self._wanted), default=0)
        self._memory = np.ones(largest + 256 * (setup.threads + 1), np.uint8)
        self.limits = Limits()

    def take_turn(self) -> None:
        # New threads share their parent's core for some milliseconds.
        repeats = 200 if self._threads == 1 else 4000
        self.limits.flops = max(self.limits.flops, self._rate("multiply-add", 0, repeats))
        for kind, size in self._wanted:
            share = max(size // self._threads // 256, 1) * 256
            rate = self._rate(kind, share, max(_BYTES_A_ROUND // share, 1))
            rates = self.limits.bandwidth.setdefault(kind, {})
            rates[size] = max(rates.get(size, 0), rate)

    def _rate(self, kind: str, share: int, repeats: int) -> float:
        address = self._memory.ctypes.data + -self._memory.ctypes.data % 256
        rate = self._probe(_KINDS.index(kind), self._threads, address, share, repeats, _ROUNDS)
        return float(rate)


def _traffic(work: Work) -> tuple[str, int]:
    """The nearest kind, and the power of two that the bytes round down to."""
    size = min(1 << max(work.bytes_moved, _SMALLEST).bit_length() - 1, _LARGEST)
    if work.bytes_read > 3 * work.bytes_written:
        return "read", size
    return "write" if work.bytes_written > 3 * work.bytes_read else "copy", size
