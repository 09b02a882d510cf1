"""Every thread computes in the caller's floating-point mode, whoever owns the pool."""

import subprocess
from pathlib import Path

import pytest

from opforge.runner.backends.cpu.build import C_FOLDER


@pytest.mark.parametrize(
    ("compiler", "emulator"),
    [("cc", None), pytest.param("aarch64-linux-gnu-gcc", "qemu-aarch64", marks=pytest.mark.slow)],
)
def test_tasks_run_in_the_callers_mode(tmp_path, require_tool, compiler, emulator):
    program = tmp_path / "driver"
    sources = [Path(__file__).with_name("float_mode_driver.c"), C_FOLDER / "host" / "pool.c"]
    flags = ["-std=gnu11", "-O2", "-frounding-math", "-pthread", *(["-static"] if emulator else [])]
    flags += [f"-I{C_FOLDER / folder}" for folder in ("host", "runtime")]
    subprocess.run([require_tool(compiler), *flags, *sources, "-lm", "-o", program], check=True)
    command = [require_tool(emulator), program] if emulator else [program]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ran.stdout == "0 wrong, 0 disturbed\n"
