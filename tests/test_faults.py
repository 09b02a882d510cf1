"""Real processes on a bad day: racing, killed, interrupted, forked, and out of disk or memory."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from opforge.cli.main import main
from opforge.core.errors import OpError
from opforge.core.paths import DATA
from opforge.core.system import cgroups, memory
from opforge.runner.backends.cpu.toolchain import find_compiler

OPFORGE = [sys.executable, "-m", "opforge"]
BUILD = """
import ctypes, pathlib
from opforge.runner.backends.cpu.build import Library, build
def answer():
    return ctypes.CDLL(str(build([Library(pathlib.Path("answer.c"), ())])[0])).answer()
"""
# It logs itself and its parent. While the file `stall` exists, it stops halfway through its output.
COMPILER = """#!/bin/sh
for output; do :; done
[ "$output" = --version ] || echo $$ $PPID >>"{folder}/compilers"
while [ -e "{folder}/stall" ] && [ "$output" != --version ]; do
    echo half >"$output"; touch "{folder}/stalled"; sleep 0.02
done
exec {real} "$@"
"""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc and /dev")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, and the compiler above."""
    Path("answer.c").write_text("int answer(void) { return 42; }\n")
    Path("cc").write_text(COMPILER.format(folder=tmp_path, real=" ".join(find_compiler().command)))
    Path("cc").chmod(0o700)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    (tmp_path / "stall").unlink(missing_ok=True)


def start(*command, limits=None, stdout=subprocess.PIPE):
    """As a shell would: in a process group of its own, to which Ctrl-C goes."""

    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for kind, limit in (limits or {}).items():
            resource.setrlimit(kind, (limit, limit))

    streams = {"stdout": stdout, "stderr": subprocess.STDOUT if stdout == -1 else subprocess.PIPE}
    return subprocess.Popen(command, text=True, process_group=0, preexec_fn=prepare, **streams)


def python(code, **options):
    return start(sys.executable, "-c", code, **options)


def finish(process):
    try:
        out, errors = process.communicate(timeout=200)
    finally:
        process.kill()
    return process.returncode, (out or errors or "").strip()


def wait_until(condition):
    for _ in range(10_000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def stalled(launch):
    Path("stall").touch()
    process = launch()
    wait_until(lambda: Path("stalled").exists() or process.poll() is not None)
    return process


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def unfinished(cache):
    return [*cache.glob("*/building-*"), *cache.glob("*/*.lock")]


def test_eight_processes_compile_once_between_them(cold):
    processes = [python(BUILD + "print(answer())") for _ in range(8)]
    assert [*map(finish, processes)] == [(0, "42")] * 8
    assert len(Path("compilers").read_text().splitlines()) == 2  # the object, and the library
    assert not unfinished(cold)


@pytest.mark.slow
def test_eight_commands_on_one_cold_cache(cold):
    words = "run", "swiglu", "4x33", "4x33", "--registry", DATA / "examples/ops.yaml"
    for status, said in map(finish, [start(*OPFORGE, *words) for _ in range(8)]):
        assert status == 0 and "matches the reference" in said, said
    assert not unfinished(cold)


def test_the_run_after_a_kill_during_compiling_works_and_tidies(cold):
    process = stalled(lambda: python(BUILD + "answer()"))
    os.killpg(process.pid, signal.SIGKILL)
    assert finish(process)[0] == -signal.SIGKILL and unfinished(cold)
    Path("stall").unlink()
    assert finish(python(BUILD + "print(answer())")) == (0, "42")
    assert not unfinished(cold)


@needs_linux
def test_a_kill_during_a_save_leaves_the_old_file_and_no_other():
    np.save("y.npy", np.arange(3))
    code = """
import os
from opforge.cli.main import main
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
main("run neg 100x100 --backend reference --save y.npy".split())
"""
    assert "Killed" in finish(python(code))[1]
    assert os.listdir() == ["y.npy"] and np.load("y.npy").tolist() == [0, 1, 2]


@needs_linux
@pytest.mark.parametrize(
    "line",
    [
        "run neg 4 --save y.npy",
        pytest.param("check neg abs --junit y.xml", marks=pytest.mark.slow),
        pytest.param("bench neg 4 --against none --save y.json", marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_leaves_no_process_and_no_partial_file(cold, line):
    process = stalled(lambda: start(*OPFORGE, *line.split()))
    os.killpg(process.pid, signal.SIGINT)
    status, said = finish(process)
    assert status == 130 and "Traceback" not in said, said
    wait_until(lambda: not any(map(is_running, Path("compilers").read_text().split())))
    assert not unfinished(cold)
    assert set(os.listdir()) == {"answer.c", "cache", "cc", "compilers", "stall", "stalled"}


@pytest.mark.parametrize(
    "words",
    [
        ["gen", "--registry", DATA / "examples/ops.yaml", "-o", "out"],
        ["export", "--to", "c", "--ops", "neg", "-o", "out"],
        ["lower", "neg", "4", "--to", "tosa", "-o", "out"],
    ],
    ids=lambda words: words[0],
)
def test_ctrl_c_as_the_output_takes_its_place_leaves_no_file(tmp_path, monkeypatch, words):
    def interrupt(*arguments):
        patch.undo()
        raise KeyboardInterrupt

    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", interrupt)
        patch.setattr(os, "replace", interrupt)
        assert main([*map(str, words)]) == 130
    assert not [path for path in tmp_path.rglob("*") if path.is_file() or path.name[0] == "."]


@needs_linux
@pytest.mark.slow
def test_ctrl_c_ends_a_kernel_that_does_not_notice_it():
    Path("deaf.py").write_text(
        "import os, pathlib, signal, time\n"
        "def neg(x):\n"
        "    signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "    pathlib.Path(f'{os.getpid()}.pid').touch()\n"
        "    time.sleep(1000)\n"
    )
    process = start(*OPFORGE, "run", "neg", "4", "--impl", "deaf.py:neg")
    wait_until(lambda: any(Path().glob("*.pid")))
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process) == (130, "")
    assert not any(is_running(path.stem) for path in Path().glob("*.pid"))


def test_a_fork_while_another_thread_compiles(cold):
    code = """
import os, threading, time
(other := threading.Thread(target=answer)).start()
while not os.path.exists("stalled"):
    time.sleep(0.01)
threading.Timer(0.1, os.remove, ["stall"]).start()
if not os.fork():
    os._exit(answer())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    Path("stall").touch()
    assert finish(start(sys.executable, "-Wignore", "-c", BUILD + code)) == (0, "42")


@pytest.mark.slow
def test_first_calls_from_many_threads_and_from_children_forked_meanwhile(cold):
    code = """
import os, signal, threading, time, numpy as np, opforge
def is_right(name="neg", dtype="float32", backend="cpu"):
    x = -np.arange(50_000).astype(dtype)
    return all((opforge.call(name, x, backend=backend) == -x).all() for _ in range(20))
jobs = [(), (), ("abs",), ("abs",), ("neg", "int64"), ("neg", "int64", "reference")]
right = []
threads = [threading.Thread(target=lambda j=j: right.append(is_right(*j))) for j in jobs]
for thread in threads:
    thread.start()
for _ in range(6):
    if not os.fork():
        signal.alarm(100)
        os._exit(0 if is_right() and is_right(backend="reference") else 1)
    time.sleep(0.005)
for thread in threads:
    thread.join()
print(sum(right), [os.wait()[1] for _ in range(6)])
"""
    assert finish(start(sys.executable, "-Wignore", "-c", code)) == (0, f"6 {[0] * 6}")


@pytest.mark.parametrize("name", ["y.npy", "y.npz", "y.safetensors"])
def test_a_save_to_a_full_disk_names_the_cause_and_keeps_the_old_file(capsys, name):
    Path(name).write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        status = main(["run", "clone", "600x600", "-b", "reference", "--save", name])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2 and f"cannot save to {name}: File too large" in capsys.readouterr().err
    assert os.listdir() == [name] and Path(name).read_text() == "old"


@pytest.mark.parametrize(
    "line",
    [
        "run neg 4 --save y.npy",
        "check neg --junit y.xml",
        "bench neg 4 --against none --csv y.csv",
    ],
)
def test_a_read_only_folder_is_named_before_any_work(cold, monkeypatch, capsys, line):
    access, here = os.access, Path.cwd()
    monkeypatch.setattr(os, "access", lambda path, mode: path != here and access(path, mode))
    assert main(line.split()) == 2
    assert f"cannot save to {line.split()[-1]}: {here} is not writable" in capsys.readouterr().err
    assert not Path("compilers").exists()


@pytest.mark.parametrize(
    "words",
    [
        ["gen", "--registry", DATA / "examples/ops.yaml"],
        ["export", "--to", "c", "--ops", "neg", "--dtypes", "f32"],
    ],
    ids=lambda words: words[0],
)
def test_output_to_a_read_only_disk_names_the_cause(monkeypatch, capsys, words):
    def refusing(path, *mode):
        if "disk" in Path(path).parts:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        mkdir(path, *mode)

    mkdir = os.mkdir
    mkdir("disk")
    monkeypatch.setattr(os, "mkdir", refusing)
    assert main([*map(str, words), "-o", "disk"]) == 2
    assert "cannot write to disk: Read-only file system" in capsys.readouterr().err
    assert not os.listdir("disk")


def test_a_compiler_that_fills_the_disk_leaves_nothing_behind(cold):
    status, said = finish(python(BUILD + "answer()", limits={resource.RLIMIT_FSIZE: 200}))
    assert status and "Unsupported" in said and "could not build answer" in said
    assert not list(cold.glob("kernels/*"))
    assert finish(python(BUILD + "print(answer())")) == (0, "42")


@needs_linux
def test_output_to_a_full_disk_is_an_error():
    with open("/dev/full", "w") as full:
        said = finish(start(*OPFORGE, "cache", "--json", stdout=full))
    assert said == (2, "error: No space left on device")


@needs_linux
@pytest.mark.parametrize(
    "line, what",
    [
        ("run full 20000,20000 1", "full: the call needs 3.0 GiB"),
        pytest.param("run neg 100000000", "checking the call needs 2.2", marks=pytest.mark.slow),
        pytest.param("bench mm 40000x1 1x40000", "the call needs 6.0", marks=pytest.mark.slow),
    ],
)
def test_an_oversized_call_is_refused_before_anything_is_compiled(cold, monkeypatch, line, what):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread takes address space
    status, said = finish(start(*OPFORGE, *line.split(), limits={resource.RLIMIT_AS: 2 * 10**9}))
    assert status == 2 and what in said and said.endswith("GiB under `ulimit -v`"), said
    assert not Path("compilers").exists()


@pytest.mark.parametrize(
    "line, top, name, unlimited, used",
    [
        ("0::/jobs/ours", "", "max", "max", "anon"),
        ("4:memory:/jobs/ours", "memory", "limit_in_bytes", 2**63 - 4096, "total_rss"),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_of_a_cgroup_above_ours_counts(monkeypatch, line, top, name, unlimited, used):
    for path, text in {
        "proc/self/cgroup": f"1:cpu:/\n{line}\n",
        f"groups/{top}/jobs/ours/memory.{name}": unlimited,
        f"groups/{top}/jobs/memory.{name}": 300 << 20,
        f"groups/{top}/jobs/memory.stat": f"file {1 << 28}\n{used} {100 << 20}\n",
    }.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROC", Path("proc"))
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", Path("proc/self/cgroup"))
    monkeypatch.setattr(cgroups, "_ROOT", Path("groups"))
    monkeypatch.setattr(memory, "_cgroup_limits", memory._cgroup_limits.__wrapped__)
    memory.check_fits(200 << 20, "it")
    with pytest.raises(OpError, match=r"needs 201 MiB, .* 200 MiB in this container or cgroup"):
        memory.check_fits(201 << 20, "it")


@pytest.mark.slow
def test_mixed_calls_leave_memory_flat():
    status, said = finish(start(sys.executable, DATA / "benchmarks/steady_memory.py", "40000"))
    assert status == 0, said
