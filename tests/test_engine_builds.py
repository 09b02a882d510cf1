"""Random programs in low precision, and the engine's C with other compilers and instructions."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import narrow_programs
import pytest
from conftest import missing

from opforge.checker.runs.sanitizers import sanitized_environment
from opforge.core.errors import Unsupported
from opforge.runner.backends.cpu.backend import TUNED_FLAGS
from opforge.runner.backends.cpu.build import C_FOLDER, INCLUDE_FOLDERS
from opforge.runner.backends.cpu.toolchain import cpu_identity

pytestmark = pytest.mark.slow

ENGINE = C_FOLDER / "host" / "engine"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
INPUTS = {"products.c": ["FLOAT32", "BFLOAT16", "INT8", "UINT8"]}
INPUTS["depthwise.c"] = [*INPUTS["products.c"], "FLOAT16"]
INPUTS |= {"affine_products.c": ["FLOAT32"], "packed_winograd.c": ["FLOAT32"]}


@pytest.mark.parametrize(("kind", "count"), [("plain", 100), ("varied", 20), ("chain", 8)])
def test_random_programs_give_what_their_steps_give(kind, count):
    narrow_programs.compare(kind, range(count))


def assert_layers_agree(environment, feature, *flags):
    if feature not in cpu_identity().split() or platform.machine() != "x86_64":
        pytest.skip(f"this CPU lacks {feature}")
    command = [sys.executable, narrow_programs.__file__, "plain", "0", "60", *flags]
    ran = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    ("compiler", "march", "feature"),
    [("gcc", "haswell", "avx2"), ("clang", "skylake-avx512", "avx512bw")],
)
def test_layers_without_dot_instructions(require_tool, compiler, march, feature):
    flags = ["-O1", f"-march={march}"]  # -O2 takes much longer
    assert_layers_agree({"CC": require_tool(compiler)}, feature, *flags)


def test_layers_with_sse2_are_clean_under_the_sanitizers():
    try:
        environment = sanitized_environment()
    except Unsupported:
        missing("AddressSanitizer")
    assert_layers_agree(environment, "sse2", "-O0", "-march=x86-64")


@pytest.mark.parametrize("march", ["armv8-a", "armv8.2-a+dotprod", "armv8.6-a"])
def test_the_engine_on_arm(require_tool, tmp_path, march):
    """The last has i8mm and bf16."""
    command = [require_tool("aarch64-linux-gnu-gcc"), *TUNED_FLAGS, f"-march={march}", *WARNINGS]
    command += [f"-I{folder}" for folder in INCLUDE_FOLDERS]
    for dtype in INPUTS["depthwise.c"]:
        sources = [ENGINE / name for name, dtypes in INPUTS.items() if dtype in dtypes]
        subprocess.run(
            [*command, "-fsyntax-only", f"-DROWS_INPUT=OF_{dtype}", *sources], check=True
        )
    sources = [Path(__file__).with_name("engine_driver.c"), C_FOLDER / "runtime" / "convert.c"]
    sources.append(C_FOLDER / "runtime" / "noise.c")
    driver = tmp_path / "driver"
    subprocess.run([*command, "-O1", *sources, "-lm", "-static", "-o", driver], check=True)
    emulated = [require_tool("qemu-aarch64"), "-cpu", "max", driver]
    ran = subprocess.run(emulated, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "0 wrong\n")
