"""Compiling, caching and threads."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opforge
from opforge.runner.backends.cpu import build as building
from opforge.runner.backends.cpu.backend import TUNED_FLAGS, NativeBackend
from opforge.runner.backends.cpu.build import C_FOLDER, INCLUDE_FOLDERS, Library, build
from opforge.runner.catalog import load_catalog

DIGEST = """
import hashlib, numpy as np, opforge
x = np.random.default_rng(0).standard_normal((301, 1031), np.float32)
def digest():
    results = [opforge.call("gelu", x), opforge.call("_softmax", x, 0, False),
               opforge.call("sum", x, [0]), opforge.call("sum", x, [1]),
               opforge.call("permute_copy", x, [1, 0]), opforge.call("mm", x, x.T)]
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
"""


def python(code, **environment):
    answer = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert answer.returncode == 0, answer.stderr
    return answer.stdout.strip()


def test_thread_count_never_changes_a_bit():
    digests = {python(DIGEST + "print(digest())", OPFORGE_THREADS=n) for n in ("1", "2", "5")}
    assert len(digests) == 1


def test_a_forked_child_gets_workers_of_its_own():
    code = """
import os
before = digest()
for _ in range(3):
    if (child := os.fork()) == 0:
        has_workers = lambda: not os.path.isdir("/proc") or len(os.listdir("/proc/self/task")) >= 3
        os._exit(0 if digest() == before and has_workers() else 1)
    print(os.waitpid(child, 0)[1], digest() == before)
"""
    assert python(DIGEST + code, OPFORGE_THREADS="3").split("\n") == ["0 True"] * 3


def test_calls_from_many_threads():
    def job(i):
        for size in range(20_000, 20_020):  # their plans push out those of running calls
            assert (
                opforge.call("add", np.zeros(size + 20 * i, np.float32), 1).sum() == size + 20 * i
            )
        return np.unique(opforge.call("add", np.full(200_000, i, np.float32), 1)).tolist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(job, range(120))) == [[i + 1] for i in range(120)]


def test_a_checked_call_reports_a_plan_that_should_not_have_been_remembered(tmp_path, monkeypatch):
    op, arguments = load_catalog().resolve("alias_copy", [np.ones(3)], {})
    shutil.copy(op.sources()["c"], tmp_path / "sound.h")
    (tmp_path / "nosy.c").write_text(
        f"""
        #define {op.identifier}_plan sound_plan
        #include "sound.h"
        #undef {op.identifier}_plan
        void {op.identifier}_plan(const of_value *args, of_call *call) {{
            sound_plan(args, call);
            call->scratch_bytes = 64 * *(double *)args[0].as.tensor->data;
        }}
        """
    )
    monkeypatch.setattr(op, "sources", lambda: {"c": tmp_path / "nosy.c"})
    backend = NativeBackend("portable")
    with backend.guarding() as damage:
        for _ in range(2):
            backend.run(op, arguments)
        assert damage == []
        backend.run(op, {"self": np.full(3, 2.0)})
    assert damage == ["the remembered plan was wrong"]


def test_a_run_never_passes_the_scratch_that_was_planned(tmp_path, monkeypatch):
    op, arguments = load_catalog().resolve("as_strided_copy", [np.ones((9, 2)).T, [1], [1]], {})
    shutil.copy(op.sources()["c"], tmp_path / "sound.h")
    (tmp_path / "stingy.c").write_text(
        f"""
        #define {op.identifier}_plan sound_plan
        #include "sound.h"
        #undef {op.identifier}_plan
        void {op.identifier}_plan(const of_value *args, of_call *call) {{
            sound_plan(args, call);
            call->scratch_bytes -= 64;
        }}
        """
    )
    monkeypatch.setattr(op, "sources", lambda: {"c": tmp_path / "stingy.c"})
    with pytest.raises(opforge.OpError, match="more scratch than was planned"):
        NativeBackend("portable").run(op, arguments)


def test_without_a_compiler(tmp_path):
    code = """
import numpy as np, opforge
x = np.ones(2)
print(opforge.call("add", x, x, backend="reference"))
for other in (np.ones(3), x):
    try:
        opforge.call("add", x, other)
    except Exception as error:
        print(type(error).__name__, error)
"""
    lines = python(code, CC="", PATH=str(tmp_path), OPFORGE_CACHE=str(tmp_path)).split("\n")
    assert lines[0] == "[2. 2.]"
    assert lines[1].startswith("OpError add.Tensor: self.shape [2] and other.shape [3]")
    assert lines[2].startswith("Unsupported no C compiler was found; install one")


def test_the_cache_key_covers_source_flags_compiler_and_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    source, header = tmp_path / "answer.c", tmp_path / "value.h"
    source.write_text('#include "value.h"\nint answer = VALUE;\n')
    header.write_text("#define VALUE 1\n")
    paths = build([Library(source, ())])
    made = paths[0].stat().st_mtime_ns
    assert build([Library(source, ())]) == paths
    assert paths[0].stat().st_mtime_ns == made
    paths += build([Library(source, ("-O1",))])
    header.write_text("#define VALUE 2\n")
    paths += build([Library(source, ())])
    monkeypatch.setenv("CC", os.environ.get("CC", "cc") + " -g")
    paths += build([Library(source, ())])
    monkeypatch.setattr(building, "cpu_identity", lambda: "another CPU")
    paths += build([Library(source, ())])
    assert len(set(paths)) == 5

    source.write_text("not C")
    with pytest.raises(opforge.Unsupported, match="could not build answer"):
        build([Library(source, ())])
    assert {path.suffix for path in paths[0].parent.iterdir()} == {".o", ".so"}


@pytest.mark.parametrize("width", [16, 64])
@pytest.mark.slow
def test_other_vector_widths(require_tool, width):
    """Vector extensions run at any width on any CPU, which tests the logic of NEON and AVX-512."""
    code = """
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog
from opforge.checker.cases.sequence import valid_call
from opforge.checker.verdict.verify import verify
for op in load_catalog().select(["where", "ge", "_softmax", "native_layer_norm"]):
    for index in range(0, 60, 2):
        arguments = valid_call(op, 0, index)
        if op.plan(arguments).compute == "float32":
            print(verify(op, arguments, get_backend("cpu")).comparison.problem)
"""
    compiler = require_tool("clang" if width == 64 else "gcc")
    problems = python(code, CC=f"{compiler} -DOF_VECTOR_BYTES={width}").split("\n")
    assert set(problems) == {"None"}
    assert len(problems) > 60


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", ("-std=c11", "-pedantic", "-DOF_PORTABLE")),
        ("clang", ("--target=x86_64-linux-gnu", "-march=skylake-avx512", *TUNED_FLAGS)),
        ("gcc", ("-march=skylake-avx512", *TUNED_FLAGS)),
        ("aarch64-linux-gnu-gcc", TUNED_FLAGS),
    ],
    ids=["portable", "clang-avx512", "gcc-avx512", "neon"],
)
@pytest.mark.slow
def test_all_c_compiles_without_warnings(require_tool, tmp_path, compiler, flags):
    if "-march=skylake-avx512" in flags and os.uname().machine != "x86_64":
        pytest.skip("needs an x86-64 compiler")
    # Optimising takes most of the time, so only one op of each family or routine goes that far.
    ops = load_catalog().select([])
    by_kind = {op.schema.name if op.schema.family == "own" else op.schema.family: op for op in ops}
    whole = {*(C_FOLDER / "runtime").glob("*.c"), *(op.sources()["c"] for op in by_kind.values())}
    batches = {}
    for source in sorted(whole | {op.sources()["c"] for op in ops}):
        dtype = "INT32" if re.search("remap|bitwise", source.name) else "FLOAT32"
        batches.setdefault((dtype, "-c" if source in whole else "-fsyntax-only"), []).append(source)
    command = [require_tool(compiler), *flags, "-Wall", "-Wextra", "-Werror"]
    command += [f"-I{folder}" for folder in INCLUDE_FOLDERS]
    for (dtype, depth), files in batches.items():
        words = [*command, depth, f"-DOF_COMPUTE=OF_{dtype}", *files]
        answer = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert answer.returncode == 0, answer.stderr
