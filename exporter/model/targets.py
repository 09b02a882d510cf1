"""The processors that a model is exported for, and the build that stands in for one here."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.backends.cpu.build import Library
from opforge.runner.backends.cpu.launches import Compiled
from opforge.runner.backends.cpu.toolchain import cpu_identity, native_flags


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...] = ()
    vector_bytes: int = 16
    registers: int = 16
    feature: str = ""  # with which this machine can run its code, as /proc/cpuinfo names it
    signed_left: bool = False  # its instruction for bytes takes them signed

    @property
    def is_portable(self) -> bool:
        return self is PORTABLE


PORTABLE, NATIVE = Target("portable"), Target("native", native_flags())
_ALL = (
    NATIVE,
    Target("x86-64", ("-march=x86-64",), feature="sse2"),
    Target("avx2", ("-march=haswell",), 32, 16, "avx2"),
    Target("avx512", ("-march=skylake-avx512",), 64, 32, "avx512bw"),
    Target("avx512-vnni", ("-march=cascadelake",), 64, 32, "avx512_vnni"),
    Target("neon", ("-march=armv8-a",), 16, 32),
    Target("neon-dotprod", ("-march=armv8.2-a+dotprod",), 16, 32, signed_left=True),
    Target("neon-i8mm", ("-march=armv8.2-a+dotprod+i8mm",), 16, 32, signed_left=True),
)
TUNED_TARGETS = {target.name: target for target in _ALL}


class Symbol(int):
    """The address of a function or of an object here, which remembers what it is."""

    library: Library
    name: str


class StandIn(Compiled):
    """Kernels that this machine can run, with the target's vectors and so with its packing and its
    scratch. For `native` they are the `cpu` backend's own."""

    shares_kernels = False  # an op's own kernel would bring its rules along

    def __init__(self, target: Target) -> None:
        backend = NativeBackend("portable" if target.is_portable else "cpu")
        if target not in (PORTABLE, NATIVE):
            common = [flag for flag in backend.flags if flag not in NATIVE.flags]
            vectors = f"-DOF_VECTOR_BYTES={target.vector_bytes}"
            alike = vectors, f"-DOF_VECTOR_REGISTERS={target.registers}"
            can_run = target.feature in cpu_identity().split()
            backend.flags = (*common, "-O1", *(target.flags if can_run else alike))
        super().__init__(backend)
        self.target = target

    def native_levels(self) -> str:
        if self.target is NATIVE:
            return super().native_levels()
        return "int8" if self.target.signed_left or self.target.is_portable else "uint8"

    def address(self, library: Library, name: str) -> Symbol:
        symbol = Symbol(super().address(library, name))
        symbol.library, symbol.name = library, name
        return symbol

    def traits_in_c(self, uses_bfloat16: bool) -> str:
        """A condition that holds when the target's compiler makes the same choices."""
        self.load([self.traits])
        traits = self.libraries[self.traits]
        traits.of_vector_bytes.restype = traits.of_panel_columns.restype = ctypes.c_int64
        wanted = {
            "OF_VECTOR_BYTES": traits.of_vector_bytes(),
            "GEMM_COLUMNS": traits.of_panel_columns(),
        }
        if uses_bfloat16:
            wanted["GEMM_HAS_BFLOAT16"] = int(self.has_bfloat16())
        return " && ".join(f"{name} == {value}" for name, value in wanted.items())
