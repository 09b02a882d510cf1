"""The cache: damage, privacy, its bound, and `opforge cache`."""

import ctypes
import errno
import fcntl
import json
import os
import resource
import stat
import time
from pathlib import Path

import numpy as np
import pytest

import opforge
from opforge.cli.main import main
from opforge.core.system import cache, cache_upkeep
from opforge.core.system.locks import locked
from opforge.core.system.settings import cache_subfolder
from opforge.runner.backends.cpu import toolchain
from opforge.runner.backends.cpu.build import Library, build

TWICE = """\
ops:
  acme::twice:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x + x
    reference: refs.py:twice
"""
DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setattr(cache, "_held", {})
    yield tmp_path / "a cache"
    let_go()


@pytest.fixture
def library(tmp_path):
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }\n")
    return Library(tmp_path / "answer.c", ())


def let_go():
    """As when the process that used the folders ends."""
    while cache._held:
        os.close(cache._held.popitem()[1])


def aged(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)
    return path


def add(number, hours, size=400_000):
    path = cache_subfolder("kernels") / f"op-{number:024}.so"
    return aged(cache.file(path, lambda partial: partial.write_bytes(bytes(size))), hours)


def add_folder(number):
    path = cache_subfolder("generated") / f"{number:032}"
    return cache.folder(path, lambda partial: (partial / "index.json").write_text("{}"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_objects_and_libraries_are_built_again(root, library, damage):
    (path,) = build([library])
    entries = {entry: entry.read_bytes() for entry in (root / "kernels").iterdir()}
    assert {entry.suffix for entry in entries} == {".o", ".so"}
    for entry, whole in entries.items():
        entry.write_bytes(DAMAGE[damage](whole))
    assert build([library]) == [path]
    assert all(cache.read(entry) for entry in entries)
    assert ctypes.CDLL(str(path)).answer() == 42


def test_a_damaged_generated_folder_is_made_again(root, tmp_path):
    (tmp_path / "mine.yaml").write_text(TWICE)
    (tmp_path / "refs.py").write_text("def twice(x):\n    return 2 * x\n")
    opforge.load(tmp_path / "mine.yaml")
    (path,) = root.glob("generated/*/python/acme_twice.py")
    folder = path.parents[1]
    whole = {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}
    for spoil in (
        lambda: path.write_bytes(whole[path][:300]),
        (folder / "c/acme_twice.c").unlink,
        lambda: (folder / "index.json").write_text("{"),
        lambda: (folder / ".contents").write_bytes(b"\0\n\xff"),
    ):
        spoil()
        mine = opforge.load(tmp_path / "mine.yaml")
        assert {each: each.read_bytes() for each in whole} == whole
        assert mine.call("twice", np.ones(2), backend="reference").tolist() == [2, 2]
    assert list(folder.parent.iterdir()) == [folder]


def test_a_full_disk_while_generating_is_named_and_the_next_load_works(root, tmp_path):
    (tmp_path / "mine.yaml").write_text(TWICE)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        with pytest.raises((opforge.BadInput, opforge.Unsupported), match="File too large"):
            opforge.load(tmp_path / "mine.yaml")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list((root / "generated").iterdir())
    assert "acme::twice" in opforge.load(tmp_path / "mine.yaml").names


def test_an_empty_entry_is_told_from_a_damaged_one():
    path, made = cache_subfolder("executorch") / f"op-{0:024}.pte", []
    for _ in range(2):
        assert cache.contents(path, lambda partial: made.append(partial.touch())) == b""
    path.write_bytes(b"")
    assert cache.contents(path, lambda partial: partial.write_text("again")) == b"again"
    assert len(made) == 1


def test_machines_with_different_cpus_keep_their_own_entries(library, monkeypatch):
    paths = []
    for flags in ("sse2 avx2", "sse2 avx2 avx512f", "sse2 avx2"):
        facts = {"model name": "a virtual CPU", "flags": flags}
        monkeypatch.setattr(toolchain, "_cpu_facts", facts.copy)
        paths += build([library])
    assert paths[0] == paths[2] != paths[1]


def test_a_full_disk_is_named_and_leaves_nothing(root):
    def fill(partial):
        partial.write_text("half")
        Path("/dev/full").write_text("the rest")

    with pytest.raises(opforge.Unsupported, match="No space left on device; set OPFORGE_CACHE"):
        cache.file(cache_subfolder("kernels") / "op.o", fill)
    assert not list((root / "kernels").iterdir())


def test_a_read_only_cache_serves_what_it_has(library, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    path = aged(build([library])[0], 5)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(os, "mkdir", refuse)
    assert build([library]) == [path]
    with pytest.raises(opforge.Unsupported, match="Read-only file system; set OPFORGE_CACHE"):
        build([Library(library.source, ("-O1",))])


def test_a_file_system_with_no_locks_will_do(library, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert ctypes.CDLL(str(build([library])[0])).answer() == 42


def test_only_its_owner_can_enter_the_cache(root):
    mask = os.umask(0)
    try:
        paths = [add(0, 0), add_folder(0), root, root / "kernels"]
    finally:
        os.umask(mask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o700, 0o700, 0o700]


@pytest.mark.parametrize("name", ["", "kernels"])
def test_a_cache_that_others_could_change_is_refused(root, library, monkeypatch, name):
    cache_subfolder("kernels")
    (root / name).chmod(0o777)
    with pytest.raises(opforge.Unsupported, match=f"{root / name} can be written by other users"):
        build([library])
    (root / name).chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: root.stat().st_uid + 1)
    with pytest.raises(opforge.Unsupported, match="belongs to another user"):
        build([library])


def test_a_build_evicts_what_was_used_longest_ago(root, monkeypatch):
    used, oldest, older, old = (add(number, 9 - number) for number in range(4))
    assert cache.read(used)
    monkeypatch.setenv("OPFORGE_CACHE_MB", "1")
    aged(root / ".opforge-trimmed", 1)
    add(4, 0, size=1)
    assert [path.exists() for path in (used, oldest, older, old)] == [True, False, False, True]


def test_what_a_process_may_still_load_is_never_evicted():
    just_used, held = add(0, 0), aged(add_folder(0), 100)
    for number in range(40):  # of another kind, so they do not take its place
        cache.folder(cache_subfolder("fused") / f"{number:032}", Path.exists)
    assert len(cache._held) < 40
    cache_upkeep.trim(0)
    assert just_used.exists() and held.exists()
    let_go()
    cache_upkeep.trim(0)
    assert not held.exists()


def test_what_killed_builds_left_is_swept():
    kept = add(0, 9)
    here, there = cache_upkeep.machine(), "0" * 8
    makers = [(here, 10**9 - 1), (here, os.getpid()), (there, 1), (there, 2), (there, 3)]
    folders = [kept.with_name(f"building-{machine}-{pid}-{0:08}") for machine, pid in makers]
    _, starting, elsewhere, slow, forgotten = folders
    for folder in folders:
        folder.mkdir()
        (folder / "half.o").touch()
        aged(folder, folder in (slow, forgotten))
    kept.with_suffix(".so.lock").touch()
    with locked(slow, fcntl.LOCK_SH):
        cache_upkeep.trim(10**9)
    assert set(kept.parent.iterdir()) == {kept, starting, elsewhere, slow}


def test_a_warm_build_writes_nothing(root, library):
    build([library])
    before = {path: path.stat().st_ctime_ns for path in root.rglob("*")}
    build([library])
    assert {path: path.stat().st_ctime_ns for path in root.rglob("*")} == before


def test_the_command_shows_and_clears_only_what_opforge_wrote(root, library, capsys):
    build([library])
    add_folder(0)
    theirs = [
        root / name
        for name in (
            "notes.txt",
            "kernels/mine.so",
            "kernels/building-projects/plan.o",
            "generated/c/aten_add.c",
            "failures/monday.jsonl",
        )
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (root / "generated" / f"{1:032}").symlink_to(root / "generated/c")

    def counts(*words):
        assert main(["cache", *words, "--json"]) == 0
        kinds = json.loads(capsys.readouterr().out)["kinds"]
        return {kind: each["entries"] for kind, each in kinds.items() if each["entries"]}

    assert counts() == {"kernels": 2, "generated": 1}
    assert main(["cache", "clear"]) == 0
    assert "kept 1 item in use" in capsys.readouterr().out
    let_go()
    assert counts("clear") == {}
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    assert main(["cache"]) == 0
    assert capsys.readouterr().out == f"{root}: 0.0 MB of at most 5,000.0 MB\n"


def test_a_wrong_bound_is_named(monkeypatch, capsys):
    monkeypatch.setenv("OPFORGE_CACHE_MB", "5G")
    assert main(["cache"]) == 2
    assert "OPFORGE_CACHE_MB is '5G', but must be a whole number" in capsys.readouterr().err
