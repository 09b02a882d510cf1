"""Beside whatever the user has: old and new packages, a container's quota, a noexec home."""

import json
import os
import re
import subprocess
import sys
import threading
import tomllib
from types import SimpleNamespace

import pytest
from lowerings import installed

from opforge import Unsupported
from opforge.cli.main import main
from opforge.core.paths import DATA
from opforge.core.system import cgroups, settings
from opforge.core.system.requirements import _release, lower_bounds
from opforge.runner.backends.cpu import build

PYPROJECT = tomllib.loads((DATA / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]


def spawn(*words, first=None, **environment):
    """`first` is a folder whose packages hide the installed ones."""
    if first:
        environment["PYTHONPATH"] = os.pathsep.join([str(first), *sys.path])
    command = [sys.executable, "-m", "opforge", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def pretend_installed(folder, package, version):
    name = f"{package.replace('-', '_')}-{version}.dist-info/METADATA"
    write(folder, {name: f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}"})


@pytest.mark.parametrize("extra", [None, *PROJECT["optional-dependencies"]])
def test_every_package_has_a_lower_bound_no_cap_and_a_version_for_ci(extra):
    pins = dict(re.findall(r"(?m)^(\S+)==([\d.]+)", (DATA / "constraints.txt").read_text().lower()))
    for package, lowest in lower_bounds(extra).items():
        assert re.fullmatch(r"[\w-]+", package) and re.fullmatch(r"[\d.]+", lowest)
        assert _release(pins[package.lower()]) >= _release(lowest)


def test_the_wheel_lists_every_package():
    setuptools = PYPROJECT["tool"]["setuptools"]
    tops = {"core", "generator", "generated", "runner", "checker", "exporter", "cli", "opforge"}
    assert set(setuptools["package-dir"].values()) == {*tops, "."}
    folders = {path.parent.relative_to(DATA) for top in tops for path in (DATA / top).rglob("*.py")}
    found = {".".join(("opforge", *f.parts[f.parts[0] == "opforge" :])) for f in folders}
    # The generated tests ship as data.
    assert found - {"opforge.generated.tests"} == set(setuptools["packages"]) - {"opforge._data"}


def test_versions_compare_by_their_numbers():
    assert _release("2026.8.0") < _release("2026.11") == _release("2026.11.0")
    assert _release("2.13.0a0+git1234") == _release("2.13.0+cpu") == _release("2.13")


@pytest.mark.parametrize(
    ("package", "version", "words"),
    [
        ("tosa-tools", "2026.8.0", "run neg 3 -b tosa"),
        ("jaxlib", "0.4.38", "run neg 3 -b stablehlo"),
        ("torch", "1.13.1+cu117", "run neg 3 --against torch"),
        ("executorch", "0.7.0", "run neg 3 --impl executorch"),
    ],
)
def test_an_old_tool_is_named_as_too_old(tmp_path, package, version, words):
    pretend_installed(tmp_path, package, version)
    done = spawn(*words.split(), first=tmp_path)
    assert done.returncode == 3 and f"{package} {version} is too old" in done.stderr
    assert f"pip install '{package}>=" in done.stderr


def test_doctor_names_what_is_too_old(tmp_path):
    for package in ("tosa-tools", "jaxlib", "torch", "executorch", "safetensors"):
        pretend_installed(tmp_path, package, "0.1")
    done = spawn("doctor", "--json", first=tmp_path)
    report = json.loads(done.stdout)
    assert done.returncode == 3 and report["opforge"]["status"] == "too old"
    for name in ("opforge", "tosa", "stablehlo", "torch", "executorch"):
        assert "0.1 is too old" in report[name]["detail"]


def test_an_old_safetensors_is_blamed_and_not_the_file(tmp_path):
    assert spawn("run", "neg", "3", "--save", tmp_path / "x.safetensors").returncode == 0
    pretend_installed(tmp_path, "safetensors", "0.4.0")
    write(tmp_path, {"safetensors/__init__.py": "safe_open = None"})
    done = spawn("run", "neg", tmp_path / "x.safetensors", first=tmp_path)
    assert done.returncode == 3 and "safetensors 0.4.0 is too old" in done.stderr


@pytest.mark.parametrize(
    "modules",
    [{}, {"mlir/ir.py": "", "mlir/dialects/stablehlo.py": "", "xla_client.py": ""}],
    ids=["modules moved", "names changed"],
)
def test_a_jaxlib_whose_private_api_changed_is_named(tmp_path, modules):
    pretend_installed(tmp_path, "jaxlib", "9.0.0")
    write(tmp_path / "jaxlib", {"__init__.py": "", **modules})
    done = spawn("run", "neg", "3", "-b", "stablehlo", first=tmp_path)
    assert done.returncode == 3 and "jaxlib 9.0.0 does not work" in done.stderr
    assert "pip install 'jaxlib~=0.10.0'" in done.stderr
    report = json.loads(spawn("doctor", "--json", first=tmp_path).stdout)
    assert "jaxlib 9.0.0 does not work" in report["stablehlo"]["detail"]


def test_a_working_jaxlib_passes_its_trial():
    installed("stablehlo")
    assert json.loads(spawn("doctor", "--json").stdout)["stablehlo"]["status"] == "ok"


def imported_by(*words):
    assert spawn(*words).returncode == 0
    imports = spawn(*words, PYTHONPROFILEIMPORTTIME="1").stderr
    return {line.rpartition("|")[2].strip() for line in imports.splitlines()}


def test_options_are_read_without_pydantic(tmp_path):
    options = "--seed", 3, "--timeout", 600, "--save", tmp_path / "y.npy", "--json"
    modules = imported_by("run", "gelu", "4", *options)
    assert "typer" in modules and "pydantic" not in modules


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_ml_dtypes_is_loaded_only_for_bfloat16(backend):
    assert "ml_dtypes" not in imported_by("run", "gelu", "f16:4", "-b", backend)
    assert "ml_dtypes" in imported_by("run", "gelu", "bf16:4", "-b", backend)


def test_a_warm_kernel_can_be_the_first_to_meet_bfloat16(tmp_path):
    entry = """ops:
  acme::narrowed:
    args: "x: f32, narrow: bool"
    rules: out = new(x.shape, bf16 if narrow else f32)
    map: out = x"""
    write(tmp_path, {"ops.yaml": entry})
    script = """import sys, numpy, opforge
call, x = opforge.load(sys.argv[1]).call, numpy.float32([257])
print(call("narrowed", x, False), call("narrowed", x, False), "ml_dtypes" in sys.modules)
print((y := call("narrowed", x, True)).dtype.name, float(y[0]))"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "ops.yaml"], capture_output=True, text=True
    )
    assert done.stdout == "[257.] [257.] False\nbfloat16 256.0\n", done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run neg 3 --seed 1.5", "'--seed': '1.5' is not a valid integer"),
        ("run neg 3 --seed -1", "'--seed': it must be at least 0, but is -1"),
        ("run neg 3 --rtol small", "'--rtol': 'small' is not a valid number"),
        ("bench --turns 1001", "'--turns': it must be at most 1000"),
        ("run", "Missing argument"),
        ("cache empty", "'empty' is not one of"),
    ],
)
def test_a_wrong_option_value_is_exit_2(capsys, words, cause):
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.fixture
def container(tmp_path, monkeypatch):
    """On a host of 64 cores."""

    def enter(membership, files):
        write(tmp_path, {"cgroup": membership})
        write(tmp_path / "groups", files)

    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path / "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.delenv("OPFORGE_THREADS", raising=False)
    cgroups.cpu_quota.cache_clear()
    yield enter
    cgroups.cpu_quota.cache_clear()


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "125000 50000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        ("0::/", {}, 64),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "800000 100000"}, 4),
        ("0::/pod/job", {"pod/cpu.max": "max 100000", "pod/job/cpu.max": "800000 100000"}, 8),
        ("4:cpu,cpuacct:/job\n0::/", version_1("job", 300000), 3),
        ("4:cpuacct,cpu:/job", version_1("job", -1), 64),
        ("4:cpu:/docker/1234", version_1("", 500000), 5),  # its own group is mounted as the root
        ("5:cpuset:/job\n4:cpu:/", version_1("job", 300000), 64),
    ],
)
def test_threads_follow_the_cpu_quota(container, membership, files, cores):
    container(membership, files)
    assert settings.thread_count() == settings.usable_cores() == cores


def test_a_chosen_thread_count_beats_the_quota(container, monkeypatch):
    container("0::/", {"cpu.max": "200000 100000"})
    monkeypatch.setenv("OPFORGE_THREADS", "5")
    assert settings.thread_count() == 5


def test_compile_jobs_follow_the_cpu_quota(container, monkeypatch):
    container("0::/", {"cpu.max": "300000 100000"})
    helpers, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (helpers.append(self), start(self)))
    done = []
    build._side_by_side(done.append, range(1, 21), 20)
    assert (len(helpers) + 1, sorted(done)) == (3, [*range(1, 21)])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the flag")
def test_a_cache_that_cannot_hold_executables_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    assert main(["doctor", "--json"]) == 2
    assert "mounted noexec" in json.loads(capsys.readouterr().out)["cache"]["detail"]
    (tmp_path / "answer.c").write_text("int answer;")
    with pytest.raises(Unsupported, match="mounted noexec; set OPFORGE_CACHE"):
        build.build([build.Library(tmp_path / "answer.c", ())])
    assert settings.cache_subfolder("failures").is_dir()
