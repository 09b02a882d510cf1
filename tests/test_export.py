"""What `opforge export` selects, and how it treats the folder that it writes."""

import json
import os
import signal

import pytest

from opforge.cli.main import main
from opforge.core.errors import BadInput
from opforge.exporter import destination
from opforge.exporter.destination import RECORD, write
from opforge.exporter.selection import select
from opforge.runner.catalog import load_catalog

OLD = {"a.c": b"old a", "deep/er/b.c": b"old b", "same.c": b"same"}
NEW = {"a.c": b"new a", "other/c.c": b"new c", "same.c": b"same"}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def chosen(patterns, dtypes=(), registry=None, **options):
    notes = []
    selection = select(load_catalog(registry), patterns, dtypes, note=notes.append, **options)
    return selection, [op.schema.short_name for op in selection.ops], notes


def test_a_glob_leaves_out_ops_of_other_dtypes_but_a_name_is_refused():
    _, names, notes = chosen(["bitwise_not*", "ne[g]"], ["float32"])
    assert names == ["neg"]
    assert "bitwise_not" in notes[0]
    with pytest.raises(BadInput, match="bitwise_not has no call in float32; add one of bool, "):
        chosen(["bitwise_not", "neg"], ["float32"])


def test_indices_are_not_narrowed():
    selection, _, _ = chosen(["gather"], ["float32"])
    (op,) = selection.ops
    assert selection.dtypes_for(op, op.schema.param("self")) == ("float32",)
    assert selection.dtypes_for(op, op.schema.param("index")) == ("int32", "int64")


def test_a_registry_exports_its_own_ops_and_a_namespace_may_make_them_clash(tmp_path):
    entry = "    args: 'x: Float'\n    rules: out = new(x.shape, x.dtype)\n    map: out = x\n"
    (tmp_path / "ops.yaml").write_text(f"ops:\n  acme::same:\n{entry}  zeta::same:\n{entry}")
    selection, names, _ = chosen([], registry=tmp_path / "ops.yaml")
    assert (selection.name, names) == ("opforge_ops", ["same", "same"])
    with pytest.raises(BadInput, match="would both be exported as one_same"):
        chosen([], registry=tmp_path / "ops.yaml", namespace="one")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--to", "cc"], "did you mean 'c'"),
        (["--ops", "nge"], "there is no op 'nge'"),
        (["--ops", ","], "--ops is empty"),
        (["--dtypes", "flot32"], "did you mean 'float32'"),
        (["--namespace", "../x"], "must start with a letter"),
        (["--namespace", "a${B}"], "must start with a letter"),
        (["--namespace", "of"], "opforge's own names"),
    ],
)
def test_bad_options_write_nothing(words, cause, tmp_path, capsys):
    assert main(["export", "--to", "c", "-o", str(tmp_path / "out"), *words]) == 2
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_exporting_again_removes_only_its_own_stale_files(tmp_path):
    write({**OLD, "edited.c": b"ours"}, tmp_path)
    (tmp_path / "mine.c").write_bytes(b"mine")
    (tmp_path / "edited.c").write_bytes(b"edited")
    stamp = (tmp_path / "same.c").stat().st_mtime_ns
    changes = write(NEW, tmp_path)
    assert contents(tmp_path) == {**NEW, "mine.c": b"mine", "edited.c": b"edited"}
    assert (changes.removed, changes.abandoned) == (("deep/er/b.c",), ("edited.c",))
    assert not (tmp_path / "deep").exists()
    assert (tmp_path / "same.c").stat().st_mtime_ns == stamp


@pytest.mark.parametrize(
    ("obstruct", "cause"),
    [
        (lambda out: (out / "a.c").write_bytes(b"edit"), "a.c has been edited"),
        (lambda out: (out / "other").write_bytes(b""), "other/c.c was not written by"),
        (lambda out: (out / "other").symlink_to(out.parent), "other/c.c was not written by"),
        (lambda out: (out / RECORD).unlink(), "a.c was not written by"),
        (lambda out: (out / RECORD).write_text("[]"), "is damaged"),
        (lambda out: (out / RECORD).write_text('{"version": 2}'), "has version 2"),
    ],
)
def test_nothing_is_written_if_a_users_file_would_be_lost(obstruct, cause, tmp_path):
    write(OLD, tmp_path / "out")
    obstruct(tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(BadInput, match=cause):
        write(NEW, tmp_path / "out")
    assert contents(tmp_path) == before


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    write(OLD, tmp_path / "out")
    (tmp_path / "precious").write_bytes(OLD["a.c"])
    record = json.loads((tmp_path / "out" / RECORD).read_text())
    for name in ("../precious", str(tmp_path / "precious")):
        record["files"][name] = record["files"]["a.c"]
    (tmp_path / "out" / RECORD).write_text(json.dumps(record))
    write(NEW, tmp_path / "out")
    assert (tmp_path / "precious").exists()


def at_rename(monkeypatch, number, fault):
    replace, count = os.replace, iter(range(99))

    def faulty(source, target):
        if next(count) == number:
            fault()
        replace(source, target)

    monkeypatch.setattr(destination.os, "replace", faulty)


@pytest.mark.parametrize("number", range(6))
def test_a_failure_at_any_step_leaves_the_old_export(number, tmp_path, monkeypatch):
    def disk_is_full():
        raise OSError(28, "No space left on device")

    write(OLD, tmp_path)
    record = (tmp_path / RECORD).read_bytes()
    at_rename(monkeypatch, number, disk_is_full)
    with pytest.raises(BadInput, match="No space left"):
        write(NEW, tmp_path)
    assert (contents(tmp_path), (tmp_path / RECORD).read_bytes()) == (OLD, record)


@pytest.mark.filterwarnings("ignore:.*fork:")
@pytest.mark.parametrize("number", range(6))
def test_a_kill_mixes_nothing_and_the_next_export_works(number, tmp_path, monkeypatch):
    write(OLD, tmp_path)
    if (child := os.fork()) == 0:
        try:
            at_rename(monkeypatch, number, lambda: os.kill(os.getpid(), signal.SIGKILL))
            write(NEW, tmp_path)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    left = {name: text for name, text in contents(tmp_path).items() if name[0] != "."}
    assert left.items() <= OLD.items() or left.items() <= NEW.items()
    write({"last.c": b""}, tmp_path)
    assert contents(tmp_path) == {"last.c": b""}
