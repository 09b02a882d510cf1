import os
import resource
import shutil

import pytest
from registries import write

from opforge.core.errors import BadInput, SourceError
from opforge.core.paths import GENERATED, REGISTRY
from opforge.generator.generate import generate, stale_files


def entry(name, formula):
    return (
        f"  acme::{name}:\n    args: 'self: Float'\n"
        f"    rules: out = new(self.shape, self.dtype)\n    map: out = {formula}\n"
    )


def contents(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def project(tmp_path):
    registry = write(tmp_path, "ops:\n" + entry("twice", "2 * self") + entry("half", "self / 2"))
    generate(registry, tmp_path / "generated")
    return registry, tmp_path / "generated"


def test_committed_files_are_current():
    changes = stale_files(REGISTRY, GENERATED)
    assert changes.written + changes.removed == (), "run `opforge gen`"


def test_second_run_touches_nothing(project):
    before = contents(project[1])
    assert generate(*project).written == ()
    assert contents(project[1]) == before


def test_only_what_changed_is_rewritten(project):
    registry, _ = project
    registry.write_text(registry.read_text().replace("2 * self", "self + self"))
    stale = stale_files(*project).written
    assert {"c/acme_twice.c", "python/acme_twice.py", "index.json"} <= set(stale)
    assert not [name for name in stale if "half" in name or name.startswith("tests/")]
    assert generate(*project).written == stale
    assert stale_files(*project).written == ()


def test_orphans_go_and_other_files_stay(project):
    registry, target = project
    (target / "c" / "notes.txt").write_bytes((target / "c" / "acme_half.c").read_bytes())
    registry.write_text("ops:\n" + entry("twice", "2 * self"))
    assert "c/acme_half.c" in generate(*project).removed
    assert not list(target.rglob("*half*"))
    assert sorted(path.name for path in (target / "c").iterdir()) == ["acme_twice.c", "notes.txt"]


def test_a_file_of_the_users_is_not_replaced(project):
    (project[1] / "c" / "acme_half.c").write_text("int mine;")
    with pytest.raises(BadInput, match="not written by opforge"):
        generate(*project)
    assert (project[1] / "c" / "acme_half.c").read_text() == "int mine;"


def test_a_wrong_entry_changes_nothing(project):
    registry, target = project
    before = contents(target)
    registry.write_text("ops:\n" + entry("twice", "3 * self") + entry("half", "slef"))
    with pytest.raises(SourceError):
        generate(*project)
    assert contents(target) == before


@pytest.mark.parametrize("failing_rename", range(6))
def test_a_failed_write_changes_nothing(project, monkeypatch, failing_rename):
    registry, target = project
    before = contents(target)
    registry.write_text("ops:\n" + entry("twice", "3 * self") + entry("third", "self / 3"))
    renames, replace = iter(range(100)), os.replace

    def flaky(source, destination):
        if next(renames) == 2 * failing_rename:
            raise OSError(28, "No space left on device")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(BadInput, match="No space left"):
        generate(*project)
    assert contents(target) == before


@pytest.mark.parametrize("fatal_rename", [0, 1, 20])
def test_the_run_after_a_kill_puts_all_right(project, monkeypatch, tmp_path, fatal_rename):
    registry, target = project
    (target / "notes.txt").write_text("mine")
    registry.write_text("ops:\n" + entry("twice", "3 * self") + entry("third", "self / 3"))
    renames, replace = iter(range(100)), os.replace

    def killed_here(source, destination):
        if next(renames) == fatal_rename:
            shutil.copytree(target, tmp_path / "killed")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", killed_here)
    generate(registry, target)
    monkeypatch.undo()
    assert "index.json" in stale_files(registry, tmp_path / "killed").written
    generate(registry, tmp_path / "killed")
    right, mended = (
        {path.relative_to(folder): data for path, (data, _) in contents(folder).items()}
        for folder in (target, tmp_path / "killed")
    )
    assert mended == right


def test_a_full_disk_changes_nothing(project):
    registry, target = project
    before = contents(target)
    registry.write_text("ops:\n" + entry("twice", "3 * self"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(BadInput, match="cannot write to"):
            generate(*project)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(target) == before
