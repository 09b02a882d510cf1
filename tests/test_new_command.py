"""`opforge new`, and the examples."""

import json
import shlex
from pathlib import Path

import pytest

from opforge.checker.runs.in_process import check_valid
from opforge.cli.main import main
from opforge.core.paths import DATA
from opforge.generator.registry.keys import FAMILIES
from opforge.generator.registry.load import load
from opforge.runner.catalog import load_catalog
from opforge.testing import working_backend

MINE = """\
# My ops
ops:
    acme::twice:   # keep this
        args: "x: Float"
        rules: |
            out = new(x.shape, x.dtype)
# map: out = x
        map: out = x + x

# Helpers
defs: |
    def one(): return 1"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_first_printed_command_passes(capsys):
    assert main(["new", "soft", "--registry", "my ops/a.yaml", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sorted(map(Path, report["created"])) == sorted(files())
    schema = Path("my ops/a.yaml").read_text().splitlines()[0].partition("$schema=")[2]
    assert "ops" in json.loads(Path("my ops", schema).read_text())["properties"]
    assert main(shlex.split(report["next"][0])[1:]) == 0
    assert "matches the reference" in capsys.readouterr().out


@pytest.mark.slow
def test_every_familys_starter_passes(capsys):
    runs = []
    for family in FAMILIES:
        assert main(["new", f"my_{family}", "--family", family, "--json"]) == 0
        runs.append(json.loads(capsys.readouterr().out)["next"][0])
    for run in runs:
        assert main(shlex.split(run)[1:]) == 0
        assert "matches the reference" in capsys.readouterr().out


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_registry_only_gains_lines(encoding, end):
    registry = Path("my_ops.yaml")
    registry.symlink_to("real.yaml")
    registry.write_bytes(MINE.replace("\n", end).encode(encoding))
    registry.chmod(0o640)
    assert main(["new", "lambda"]) == 0
    before, after = MINE.replace("\n", end).split(f"{end}# Helpers")
    text = registry.read_bytes().decode(encoding)
    assert text.startswith(f"{before}{end}    acme::lambda:{end}")
    assert text.endswith(f"{end}# Helpers{after}")
    assert registry.is_symlink()
    assert registry.stat().st_mode & 0o777 == 0o640
    assert [entry.name for entry in load(registry).entries] == ["acme::twice", "acme::lambda"]
    compile(Path("lambda_reference.py").read_text(), "reference", "exec")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("twice", "clashes with acme::twice at my_ops.yaml:3:5"),
        ("acme::Twice", "clashes with acme::twice"),
        ("add", "or give it a namespace: acme::add"),
        ("../x", "is not an op name"),
        ("taken", "acme_taken_reference.py already exists"),
        ("x --family redcue", "did you mean 'reduce'?"),
        ("x --registry flow.yaml", "cannot be added inside { }"),
        ("x --registry taken_reference.py", "must be a mapping"),
    ],
)
def test_a_refusal_changes_nothing(capsys, words, cause):
    Path("my_ops.yaml").write_text(MINE)
    Path("flow.yaml").write_text("ops: {}")
    for name in ("taken", "acme_taken"):
        Path(f"{name}_reference.py").write_text("mine = 1")
    before = files()
    assert main(["new", *words.split()]) == 2
    assert cause in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def soft", "def sotf", "11:34: custom::soft: "),
        ("alpha):", "):", "it is called with (x, alpha)"),
        ("np.tanh", "np.tnah", "(soft_reference.py:7)"),
        ("return ", "", "returned None"),
    ],
)
def test_a_wrong_reference_is_located(capsys, old, new, cause):
    main(["new", "soft"])
    reference = Path("soft_reference.py")
    reference.write_text(reference.read_text().replace(old, new))
    assert main(["run", "soft", "3", "--backend", "reference", "--registry", "my_ops.yaml"]) == 2
    error = capsys.readouterr().err
    assert "my_ops.yaml:11:" in error
    assert cause in error


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "portable", "vulkan", "tosa", "stablehlo"])
def test_the_examples_pass(backend):
    for op in load_catalog(DATA / "examples" / "ops.yaml").select(["acme::*"]):
        assert len(op.schema.entry.splitlines()) <= 12
        report = check_valid(op, working_backend(backend), seed=0, count=3)
        assert not report.failures, "\n".join(map(str, report.failures))
        assert report.compared > 0
