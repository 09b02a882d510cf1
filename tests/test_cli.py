"""The command as a whole, and `list`, `show`, `gen` and `doctor`."""

import copy
import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from opforge.cli.main import COMMANDS, main
from opforge.runner import catalog
from opforge.runner.backends import BACKENDS

ENTRY = """\
ops:
  acme::twice:
    doc: "Doubles [bold]x[/nothing]."
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x + x
    reference: refs.py:twice
"""
OPFORGE = [sys.executable, "-m", "opforge"]


@pytest.fixture
def opforge(capsys):
    def call(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def registry(tmp_path):
    """Its reference leaves a mark if it is ever imported."""
    (tmp_path / "refs.py").write_text("open(__file__ + '.ran', 'w').close()\ntwice = abs\n")
    (tmp_path / "mine.yaml").write_text(ENTRY)
    return tmp_path / "mine.yaml"


def spawn(*words, **environment):
    command = [*OPFORGE, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("words", [[], ["--help"], ["-h"]])
def test_help_lists_every_command(opforge, words):
    status, out, _ = opforge(*words)
    listed = [line.split()[0] for line in out.partition("Commands:\n")[2].splitlines()]
    assert (status, listed) == (0, list(COMMANDS))


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "cache"])
def test_every_command_takes_a_registry_and_prints_json(opforge, command):
    status, out, _ = opforge(command, "--help")
    assert status == 0 and "--registry FILE" in out and "--json" in out


def test_version(opforge):
    status, out, _ = opforge("--version")
    assert status == 0 and out.startswith("opforge ")


@pytest.mark.parametrize(
    "words, message",
    [
        (["rnu"], "Did you mean 'run'"),
        (["run", "gelo", "2"], "did you mean"),
        (["show", "gelo"], "gelu"),
        (["run", "gelu", "2", "--backend", "portabel"], "did you mean 'portable'"),
        (["run", "gelu", "2", "--bakend", "cpu"], "--backend"),
        (["run", "gelu", "2", "-x"], "No such option"),
        (["run", "gelu", "2", "--seed", "-1"], "--seed"),
        (["run"], "Missing argument"),
        (["list", "nothing*"], "nothing*"),
        (["list", "--registry", "absent.yaml"], "absent.yaml"),
        (["show", "mul"], "mul.Scalar"),
        (["show", "gelu", "--target", "pyhton"], "did you mean 'python'"),
        (["gen", "--check", "--watch"], "give one of them"),
        (["gen", "--watch", "--registry", "absent.yaml"], "no such file"),
    ],
)
def test_bad_input_is_exit_2_on_stderr(opforge, words, message):
    status, out, err = opforge(*words)
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err


@pytest.mark.parametrize("words", [["--debug", "show", "gelo"], ["show", "gelo", "--debug"]])
def test_debug_adds_the_traceback_and_keeps_the_status(opforge, words):
    status, _, err = opforge(*words)
    assert status == 2 and "Traceback" in err


@pytest.mark.parametrize(
    "error, expected, message",
    [
        (ZeroDivisionError("oops"), 1, "ZeroDivisionError: oops\nAdd --debug"),
        (EOFError("oops"), 1, "EOFError: oops\nAdd --debug"),
        (MemoryError(), 2, "available memory"),
        (PermissionError(13, "Permission denied", "a.yaml"), 2, "a.yaml: Permission denied"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_other_errors_leave_no_traceback(opforge, monkeypatch, error, expected, message):
    def fail(registry):
        raise error

    monkeypatch.setattr(catalog, "load_catalog", fail)
    status, _, err = opforge("list")
    assert status == expected and message in err and "Traceback" not in err


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*OPFORGE, "list"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_control_characters_do_not_reach_the_terminal(opforge):
    _, _, err = opforge("show", "\x1b[2Jgelu")
    assert "\\x1b[2Jgelu" in err and "\x1b" not in err


def test_a_warm_run_imports_neither_the_generator_nor_rich():
    assert spawn("run", "gelu", "4").returncode == 0
    imports = spawn("run", "gelu", "4", PYTHONPROFILEIMPORTTIME="1").stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "numpy" in modules
    assert modules.isdisjoint({"rich", "jinja2", "yaml", "torch", "safetensors"})


@pytest.mark.parametrize(
    "line, expected",
    [
        ("sh", ["show"]),
        ("run mul", ["mul.Scalar", "mul.Tensor", "multinomial"]),
        ("run gelu 2 --backend por", ["portable"]),
        ("export --to v", ["vulkan"]),
        ("run gelu 2 app", ["approximate="]),
    ],
)
def test_shell_completion(line, expected):
    done = spawn(
        _OPFORGE_COMPLETE="complete_bash",
        COMP_WORDS=f"opforge {line}",
        COMP_CWORD=str(len(line.split())),
    )
    assert done.stdout.split() == expected


def test_list(opforge):
    status, out, _ = opforge("list", "mul.*", "remap*")
    header, *rows = (line.split() for line in out.splitlines())
    assert status == 0
    assert header == ["op", "family", *BACKENDS, "doc"]
    table = {row[0]: dict(zip(header, row, strict=False)) for row in rows}
    assert list(table) == ["mul.Tensor", "mul.Scalar", "fbgemm::remap_indices_update_utils"]
    assert {table["mul.Scalar"][backend] for backend in BACKENDS} == {"yes"}
    assert table["fbgemm::remap_indices_update_utils"]["family"] == "own"
    listed = json.loads(opforge("list", "--json")[1])["ops"]
    assert {op["name"] for op in listed} == set(catalog.load_catalog().names)


def test_show(opforge):
    op = catalog.load_catalog().op("mm")
    status, out, _ = opforge("show", "mm")
    assert status == 0 and out.startswith(f"{op.schema}\nThe matrix product.")
    assert "out = new([M, N], self.dtype)" in out
    targets = {"python": "python", "c": "c", "glsl": "glsl", "triton": "triton"}
    targets |= {"tosa": "mlir", "stablehlo": "mlir", "tests": "tests"}
    for target, folder in targets.items():
        path = op.sources()[folder]
        assert path.read_text() in out
        assert opforge("show", "mm", "--target", target)[1] == path.read_text()
    report = json.loads(opforge("show", "mm", "--json")[1])
    assert list(report["sources"]) == list(targets)
    assert report["sources"]["c"]["text"] == op.sources()["c"].read_text()


def test_gen_list_and_show_run_no_reference_and_need_no_compiler(registry, tmp_path):
    bare = {"CC": "no-such-compiler", "PATH": "", "OPFORGE_CACHE": str(tmp_path / "cache")}
    assert spawn("gen", "--registry", registry, **bare).returncode == 0
    for words in (["list", "twice"], ["show", "twice"]):
        done = spawn(*words, "--registry", registry, **bare)
        assert done.returncode == 0, done.stderr
        assert "Doubles [bold]x[/nothing]." in done.stdout
    assert not (tmp_path / "refs.py.ran").exists()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_gen_writes_beside_the_registry_and_check_reports_stale_files(opforge, registry):
    target = registry.parent / "generated"
    assert opforge("gen", "--check", "--registry", registry)[0] == 1
    assert not target.exists()
    assert opforge("gen", "--registry", registry)[0] == 0
    assert opforge("gen", "--check", "--registry", registry)[0] == 0
    assert json.loads(opforge("gen", "--registry", registry, "--json")[1])["written"] == []

    before = contents(target)
    registry.write_text(ENTRY.replace("x + x", "2 * x"))
    status, out, _ = opforge("gen", "--check", "--registry", registry)
    assert status == 1 and str(next(target.rglob("*twice*.c"))) in out
    assert f"run `opforge gen --registry {registry}`" in out

    registry.write_text(ENTRY.replace("Float", "Flaot"))
    status, _, err = opforge("gen", "--registry", registry)
    assert status == 2 and "mine.yaml:4:" in err and "did you mean 'Float'" in err
    assert contents(target) == before


def test_gen_into_another_folder_keeps_what_is_there(opforge, registry, tmp_path):
    (tmp_path / "out" / "c").mkdir(parents=True)
    (tmp_path / "out" / "c" / "mine.c").write_text("int mine;")
    assert opforge("gen", "--registry", registry, "-o", tmp_path / "out")[0] == 0
    assert any((tmp_path / "out").rglob("*twice*.c"))
    assert (tmp_path / "out" / "c" / "mine.c").read_text() == "int mine;"
    assert not (tmp_path / "generated").exists()


def test_watch_survives_a_mistake_and_stops_on_ctrl_c(registry):
    command = [*OPFORGE, "gen", "--watch", "--registry", registry]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watcher:
        watchdog = threading.Timer(120, watcher.kill)
        watchdog.start()
        try:
            assert any("unchanged" in line for line in watcher.stdout)
            registry.write_text(ENTRY.replace("Float", "Flaot"))
            assert any("Flaot" in line for line in watcher.stdout)
            registry.write_text(ENTRY.replace("acme::twice", "acme::double"))
            assert any("unchanged" in line for line in watcher.stdout)
            watcher.send_signal(signal.SIGINT)
            assert (watcher.stdout.read(), watcher.wait()) == ("", 130)
        finally:
            watchdog.cancel()
            watcher.kill()
    kernels = [path.name for path in (registry.parent / "generated").rglob("*.c")]
    assert len(kernels) == 1 and "double" in kernels[0]


def test_stale_generated_files_get_one_line(opforge, monkeypatch):
    stale = copy.copy(catalog.load_catalog())
    stale.parts = [copy.copy(part) for part in stale.parts]
    stale.stale = stale.parts[0].stale = True
    monkeypatch.setattr(catalog, "load_catalog", lambda registry: stale)
    status, out, err = opforge("list", "--json")
    assert status == 0 and json.loads(out)["ops"]
    assert err.count("\n") == 1 and "out of date" in err and "`opforge gen`" in err
    assert "out of date" in opforge("doctor")[1]


def test_doctor(tmp_path):
    (tmp_path / "crashes").mkdir()
    (tmp_path / "crashes" / f"{0:016}.mlir").write_bytes(bytes(2_500_000))
    done = spawn("doctor", "--json", OPFORGE_THREADS="3", OPFORGE_CACHE=str(tmp_path))
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["ok"]
    assert report["threads"]["detail"] == "3"
    assert report["cache"]["detail"] == f"{tmp_path}, 2.5 MB of at most 5,000.0 MB"
    done = spawn("doctor", OPFORGE_THREADS="many")
    assert done.returncode == 2 and "OPFORGE_THREADS" in done.stdout


@pytest.mark.parametrize("words", [["doctor"], ["run", "gelu", "4"]])
def test_no_compiler_is_exit_3_with_the_remedy(tmp_path, words):
    done = spawn(*words, CC="no-such-compiler", OPFORGE_CACHE=str(tmp_path))
    said = done.stdout + done.stderr
    assert done.returncode == 3
    assert "no-such-compiler" in said and "install" in said.lower() and "Traceback" not in said
