"""Builds the C export with each compiler, for each processor, and runs its self-test.

    python benchmarks/export_matrix.py size
    python benchmarks/export_matrix.py x86-gcc neon-gcc --dtypes float32 --level 1
    python benchmarks/export_matrix.py            # everything, which takes an hour of CPU time

On Debian it needs cmake, ninja-build, clang, gcc-aarch64-linux-gnu, gcc-arm-none-eabi,
libnewlib-arm-none-eabi, qemu-user and qemu-system-arm. Warnings are errors.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SIZES = {"size", "sizes"}  # of float32 add: on Cortex-M4, or on several processors
SIZE_LIMIT = 8192
STRICT = "-Wall -Wextra -Werror"
SMALL = f"-std=c11 -Os {STRICT} -ffunction-sections -fdata-sections -Wl,--gc-sections"
CORTEX_M4 = "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
AARCH64 = "--target=aarch64-linux-gnu"
QEMU = "qemu-aarch64;-L;/usr/aarch64-linux-gnu"
BOARD = "qemu-system-arm;-M;mps2-an386;-display;none;-serial;none;-semihosting;-kernel"
ON_BOARD = (
    f"--specs=rdimon.specs {Path(__file__).resolve().with_name('cortex_m_start.c')} "
    "-Wl,--section-start=.vectors=0,-Tdata=0x21000000"
)


@dataclass(frozen=True)
class Configuration:
    compiler: str
    flags: str = ""
    tuned: bool = False
    emulator: str = ""
    linking: str = ""  # for bare metal


CONFIGURATIONS = {
    "x86-gcc": Configuration("gcc"),
    "x86-clang": Configuration("clang"),
    "sse2-gcc": Configuration("gcc", tuned=True),
    "native-gcc": Configuration("gcc", "-march=native", True),
    "native-clang": Configuration("clang", "-march=native", True),
    "aarch64-gcc": Configuration("aarch64-linux-gnu-gcc", emulator=QEMU),
    "aarch64-clang": Configuration("clang", AARCH64, emulator=QEMU),
    "neon-gcc": Configuration("aarch64-linux-gnu-gcc", "", True, QEMU),
    "neon-clang": Configuration("clang", AARCH64, True, QEMU),
    "cortex-m4": Configuration(
        "arm-none-eabi-gcc", f"{CORTEX_M4} -fstack-usage", emulator=BOARD, linking=ON_BOARD
    ),
}
CALLER = """
#include "opforge_ops.h"
of_call *call;
of_value *args;
void _start(void) { aten_add_Tensor_plan(args, call), aten_add_Tensor_run(args, call); }
"""


def run(*words):
    answer = subprocess.run(
        [*map(str, words)], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if answer.returncode:
        raise RuntimeError(f"{words[0]} failed:\n{(answer.stdout + answer.stderr)[-20_000:]}")
    return answer.stdout


def export(folder, ops, dtypes):
    chosen = [*(["--ops", ops] if ops else []), *(["--dtypes", dtypes] if dtypes else [])]
    return run(sys.executable, "-m", "opforge", "export", "--to", "c", *chosen, "-o", folder)


def self_test(source, build, configuration, level, jobs):
    settings = {
        "CMAKE_C_COMPILER": configuration.compiler,
        "CMAKE_C_FLAGS": f"-O{level} {STRICT} {configuration.flags}",
        "OPFORGE_OPS_TUNED": configuration.tuned,
        "OPFORGE_OPS_SELFTEST": True,
    }
    if configuration.emulator:
        settings["CMAKE_SYSTEM_NAME"] = "Generic" if configuration.linking else "Linux"
        settings["CMAKE_EXE_LINKER_FLAGS"] = configuration.linking
        settings["CMAKE_CROSSCOMPILING_EMULATOR"] = configuration.emulator
    run("cmake", "-GNinja", "-S", source, "-B", build, *(f"-D{k}={v}" for k, v in settings.items()))
    run("ninja", "-C", build, "--quiet", "-k", 20, "-j", jobs)
    if configuration.linking:  # the board passes no arguments, so one run tests every op
        return run(*configuration.emulator.split(";"), build / "opforge_ops_selftest").split("\n")[
            -2
        ]
    report = run("ctest", "--test-dir", build, "--output-on-failure", "-j", jobs)
    return next(line for line in report.splitlines() if "tests passed" in line)


def size_of_add(work, everywhere):
    """A whole program that plans and runs it, with all that it takes from the C libraries."""
    source, program = work / "add", work / "add.elf"
    export(source, "add.Tensor", "float32")
    (work / "caller.c").write_text(CALLER)
    files = [work / "caller.c", *sorted(source.glob("src/**/*.c")), f"-I{source / 'include'}"]
    compilers = {"Cortex-M4": f"arm-none-eabi-gcc {CORTEX_M4} --specs=nano.specs"}
    if everywhere:
        compilers["Cortex-M0+"] = "arm-none-eabi-gcc -mcpu=cortex-m0plus --specs=nano.specs"
        compilers["x86-64"] = "gcc -fno-asynchronous-unwind-tables -fno-pie -no-pie"
        for name, compiler in list(compilers.items()):
            compilers[f"{name} without messages"] = f"{compiler} -DOPFORGE_OPS_MESSAGES=0"
    sizes = {}
    for name, compiler in compilers.items():
        run(*f"{compiler} {SMALL} -nostartfiles".split(), *files, "-lm", "-o", program)
        sizes[name] = sum(map(int, run("size", program).splitlines()[1].split()[:2]))
    said = ", ".join(f"{name} {size}" for name, size in sizes.items())
    if sizes["Cortex-M4"] >= SIZE_LIMIT:
        raise RuntimeError(f"over {SIZE_LIMIT} bytes: {said}")
    return f"bytes of code and data: {said}"


def main(work, options):
    names = options.names or ["sizes", *CONFIGURATIONS]
    source, failed = work / "export", False
    if set(names) - SIZES:
        print(export(source, options.ops, options.dtypes).partition("\n")[0], flush=True)
    for name in names:
        try:
            if name in SIZES:
                said = size_of_add(work, everywhere=name == "sizes")
            else:
                chosen = CONFIGURATIONS[name]
                said = self_test(source, work / name, chosen, options.level, options.jobs)
        except RuntimeError as error:
            said, failed = f"FAIL {error}", True
        print(f"{name}: {said}", flush=True)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"among size, sizes, {', '.join(CONFIGURATIONS)}")
    parser.add_argument("--ops", help="as for `opforge export`")
    parser.add_argument("--dtypes", help="as for `opforge export`")
    parser.add_argument("--level", default="2", help="what follows -O")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="build in this folder, and leave it")
    options = parser.parse_args()
    if unknown := set(options.names) - {*SIZES, *CONFIGURATIONS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(options.keep or Path(folder), options))
