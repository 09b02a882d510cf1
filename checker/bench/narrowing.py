"""Keeps every library to AVX2 on a CPU that has more."""

from __future__ import annotations

import shlex
from typing import Any

import numpy as np

from opforge.core.errors import Unsupported
from opforge.core.spelling import option
from opforge.runner.backends.cpu.toolchain import find_compiler, instruction_set

from .library import Setup


def require_avx2() -> None:
    if instruction_set() not in ("AVX2", "AVX-512"):
        cause = f"needs a CPU that has AVX2, but this has {instruction_set()}"
        raise Unsupported(f"{option('avx2')} {cause}")


def compiler_flags(setup: Setup) -> tuple[str, ...]:
    """Wherever they stand, they win over -march=native."""
    return ("-mno-avx512f",) if setup.avx2 else ()


def narrowing_settings(setup: Setup) -> dict[str, str]:
    if not setup.avx2:
        return {}
    configuration: Any = np.show_config  # its stub in NumPy 2.1 lacks `mode`
    features = configuration(mode="dicts")["SIMD Extensions"].get("found", [])
    wider = [name for name in features if name.startswith(("AVX512", "X86_V4"))]
    return {
        "CC": shlex.join([*find_compiler().command, *compiler_flags(setup)]),
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "NPY_DISABLE_CPU_FEATURES": " ".join(wider),
        "OPENBLAS_CORETYPE": "Haswell",
    }
