"""Builds the C export with each compiler, for each processor, and runs its self-test.

    python benchmarks/export_matrix.py size
    python benchmarks/export_matrix.py x86-gcc neon-gcc --dtypes float32 --level 1
    python benchmarks/export_matrix.py            # everything, which takes an hour of CPU time

On Debian it needs cmake, ninja-build, clang, gcc-aarch64-linux-gnu, gcc-arm-none-eabi,
libnewlib-arm-none-eabi and qemu-user. Warnings are errors.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SIZE_LIMIT = 8192
STRICT = "-Wall -Wextra -Werror"
CORTEX_M4 = "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
AARCH64 = "--target=aarch64-linux-gnu"
QEMU = "qemu-aarch64;-L;/usr/aarch64-linux-gnu"


@dataclass(frozen=True)
class Configuration:
    compiler: str
    flags: str = ""
    tuned: bool = False
    emulator: str = ""
    system: str = "Linux"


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
    # The start-up code is newlib's, whose semihosting qemu serves. A Cortex-A runs Thumb-2 too.
    "cortex-m4": Configuration(
        "arm-none-eabi-gcc",
        f"{CORTEX_M4} --specs=rdimon.specs",
        emulator="qemu-arm;-cpu;cortex-a15",
        system="Generic",
    ),
}
CALLER = """
#include "opforge_ops.h"
of_call *call;
of_value *args;
void _start(void) { aten_add_Tensor_plan(args, call), aten_add_Tensor_run(args, call); }
"""


def run(*words):
    answer = subprocess.run([*map(str, words)], capture_output=True, text=True)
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
        settings["CMAKE_SYSTEM_NAME"] = configuration.system
        settings["CMAKE_CROSSCOMPILING_EMULATOR"] = configuration.emulator
    run("cmake", "-GNinja", "-S", source, "-B", build, *(f"-D{k}={v}" for k, v in settings.items()))
    run("ninja", "-C", build, "--quiet", "-k", 20, "-j", jobs)
    report = run("ctest", "--test-dir", build, "--output-on-failure", "-j", jobs)
    return next(line for line in report.splitlines() if "tests passed" in line)


def size_of_add(work):
    """A whole program that plans and runs it, with all that it takes from the C libraries."""
    source, program = work / "add", work / "add.elf"
    export(source, "add.Tensor", "float32")
    (work / "caller.c").write_text(CALLER)
    files = [work / "caller.c", *sorted(source.glob("src/**/*.c")), f"-I{source / 'include'}"]
    small = f"-std=c11 -Os {STRICT} -ffunction-sections -fdata-sections -Wl,--gc-sections"
    compilers = {
        "Cortex-M4": f"arm-none-eabi-gcc {CORTEX_M4} --specs=nano.specs",
        "Cortex-M0+": "arm-none-eabi-gcc -mcpu=cortex-m0plus --specs=nano.specs",
        "x86-64": "gcc -fno-asynchronous-unwind-tables -fno-pie -no-pie",
    }
    sizes = {}
    for name, compiler in compilers.items():
        for messages in (1, 0):
            flags = f"{compiler} {small} -nostartfiles -DOPFORGE_OPS_MESSAGES={messages}"
            run(*flags.split(), *files, "-lm", "-o", program)
            code, data = run("size", program).splitlines()[1].split()[:2]
            sizes[name, messages] = int(code) + int(data)
    said = "; ".join(f"{n} {sizes[n, 1]} ({sizes[n, 0]} without messages)" for n in compilers)
    if sizes["Cortex-M4", 1] >= SIZE_LIMIT:
        raise RuntimeError(f"over {SIZE_LIMIT} bytes: {said}")
    return f"bytes of code and data: {said}"


def main(work, options):
    names = options.names or ["size", *CONFIGURATIONS]
    source, failed = work / "export", False
    if set(names) - {"size"}:
        print(export(source, options.ops, options.dtypes).partition("\n")[0], flush=True)
    for name in names:
        try:
            if name == "size":
                said = size_of_add(work)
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
    parser.add_argument("names", nargs="*", help=f"among size, {', '.join(CONFIGURATIONS)}")
    parser.add_argument("--ops", help="as for `opforge export`")
    parser.add_argument("--dtypes", help="as for `opforge export`")
    parser.add_argument("--level", default="2", help="what follows -O")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="build in this folder, and leave it")
    options = parser.parse_args()
    if unknown := set(options.names) - {"size", *CONFIGURATIONS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(options.keep or Path(folder), options))
