"""The GEMM's paths for bfloat16, float16 and bytes, built for each instruction set."""

import platform
import subprocess
from pathlib import Path

import pytest

from opforge.runner.backends.cpu.backend import PORTABLE_FLAGS, TUNED_FLAGS
from opforge.runner.backends.cpu.build import C_FOLDER
from opforge.runner.backends.cpu.toolchain import cpu_identity

pytestmark = pytest.mark.slow

RUNTIME = C_FOLDER / "runtime"
SHARED = [RUNTIME / f"{name}.c" for name in ("gemm_words", "gemm_widen", "convert", "noise")]
DRIVER = Path(__file__).with_name("gemm_driver.c")
WARNINGS = ["-Wall", "-Wextra", "-Werror", f"-I{RUNTIME}"]
ARM = "aarch64-linux-gnu-gcc"
PLAIN = [*PORTABLE_FLAGS, "-pedantic"]


def tuned(march, *more):
    return [*TUNED_FLAGS, f"-march={march}", *more]


# A compiler, its flags, what the CPU must have, and the terms in a word of bytes and of bfloat16.
SETS = {
    "avx512-bf16": ("gcc", tuned("cooperlake"), "avx512_bf16", 4, 2),
    "avx512-bf16-clang": ("clang", tuned("cooperlake"), "avx512_bf16", 4, 2),
    "avx512": ("gcc", tuned("skylake-avx512"), "avx512bw", 4, 1),
    "avx-vnni": ("gcc", tuned("haswell", "-mavxvnni"), "avx_vnni", 4, 1),
    "avx2": ("gcc", tuned("haswell"), "avx2", 4, 1),
    "sse2": ("gcc", tuned("x86-64"), "sse2", 4, 1),
    "neon": (ARM, tuned("armv8-a"), None, 1, 1),
    "sdot": (ARM, tuned("armv8.2-a+dotprod"), None, 4, 1),
    "smmla-bfdot": (ARM, tuned("armv8.6-a"), None, 4, 2),
    "plain-words": ("cc", [*PLAIN, "-DGEMM_ALWAYS_WORDS=1"], None, 4, 2),
}


@pytest.mark.parametrize("name", SETS)
def test_narrow_products_are_exact(name, require_tool, tmp_path):
    compiler, flags, feature, byte_terms, bfloat16_terms = SETS[name]
    if feature and platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 compiler")
    emulator = [require_tool("qemu-aarch64"), "-cpu", "max"] if compiler == ARM else []
    command = [require_tool(compiler), *flags, *WARNINGS]
    subprocess.run([*command, "-c", *SHARED], cwd=tmp_path, check=True)
    linked = [*tmp_path.glob("*.o"), "-lm", *(["-static"] if emulator else [])]
    for compute in ("INT32", "FLOAT32"):
        own = [f"-DOF_COMPUTE=OF_{compute}", DRIVER, "-o", tmp_path / compute]
        subprocess.run([*command, *own, *linked], check=True)
    if feature and feature not in cpu_identity().split():
        pytest.skip(f"compiled, but not run: this CPU lacks {feature}")
    floats = [max(byte_terms, bfloat16_terms)] * 4 + [bfloat16_terms] * 2 + [1, 1]
    for compute, terms in (("INT32", [byte_terms] * 4), ("FLOAT32", floats)):
        ran = subprocess.run([*emulator, tmp_path / compute], capture_output=True, text=True)
        assert (ran.returncode, ran.stdout) == (0, f"{' '.join(map(str, terms))} 0 wrong\n")
