import json
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import missing
from registries import write

from opforge.checker.runs.sanitizers import sanitizer_finding
from opforge.cli.main import main
from opforge.runner.backends.cpu.build import C_FOLDER
from opforge.runner.backends.cpu.toolchain import find_compiler

# An `own` routine trusts its rules, and these make its result one element too short.
OPS = """
ops:
  acme::overruns:
    args: "x: f32[N, M]"
    rules: |
      assert N < 100 and M < 100, "x is too large"
      out = new([max(N * (N - 1) // 2 - 1, 0)], x.dtype)
    compute: x.dtype
    own: pdist(out, x, 2.0)
"""


@pytest.mark.slow
def test_a_sanitizers_finding_is_a_failure_with_its_report(tmp_path, capsys):
    words = ["overruns", "--sanitize", "-b", "portable", "--valid-only", "--count", "2", "--json"]
    words += ["--registry", str(write(tmp_path, OPS)), "--no-shrink", "--dtype", "f32"]
    status = main(["check", *words])
    out, err = capsys.readouterr()
    if "--sanitize needs" in err:
        missing("AddressSanitizer")
    failure = json.loads(out)["checks"][0]["valid"]["failures"][0]
    assert status == 1 and failure["kind"] == "sanitizer" and "--sanitize" in failure["rerun"]
    assert "heap-buffer-overflow" in failure["problem"] and "pdist" in failure["output"]


def test_undefined_behaviour_is_told_from_other_output():
    report = "a.c:3:9: runtime error: shift exponent 64 is too large\n    #0 0x1 in f a.c:3\n"
    summary, shown = sanitizer_finding(report + "    #40 0x2 in Py_RunMain\n")
    assert summary == "UndefinedBehaviorSanitizer: shift exponent 64 is too large at a.c:3:9"
    assert shown == report.rstrip()
    assert sanitizer_finding("Segmentation fault\n") is None


def test_the_thread_pool_is_free_of_races(tmp_path):
    compiler, program = find_compiler(), tmp_path / "driver"
    sources = [Path(__file__).with_name("pool_driver.c"), C_FOLDER / "host" / "pool.c"]
    flags = ["-std=gnu11", "-O1", "-g", "-pthread", "-fsanitize=thread"]
    flags += [f"-I{C_FOLDER / folder}" for folder in ("host", "runtime")]
    built = compiler.run(*flags, *map(str, sources), "-o", str(program))
    if built.returncode and "tsan" in built.stderr:
        missing("ThreadSanitizer")
    assert built.returncode == 0, built.stderr
    ran = subprocess.run([program], capture_output=True, text=True)
    if not ran.stdout and shutil.which("setarch"):
        # Older runtimes cannot start among the random addresses of a newer kernel.
        command = ["setarch", platform.machine(), "-R", program]
        ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "0 mistakes; workers helped\n", "")
