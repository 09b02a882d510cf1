"""Imports run one way, and references never see the registry."""

import ast
from importlib.util import resolve_name

import pytest

from opforge.generator.paths import DATA


def imports_of(path):
    package = ".".join(["opforge", *path.relative_to(DATA).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("generator", ("opforge.generator",)),
        ("generated/python", ("opforge.generator",)),
        ("runner", ("opforge.runner", "opforge.generator")),
        ("runner/references", ("opforge.runner.references", "opforge.runner.bfloat16")),
    ],
)
def test_imports_run_one_way(folder, allowed):
    found = {(p.name, name) for p in (DATA / folder).rglob("*.py") for name in imports_of(p)}
    ours = {(file, name) for file, name in found if name.startswith("opforge.")}
    assert ours
    assert {(file, name) for file, name in ours if not name.startswith(allowed)} == set()


@pytest.mark.parametrize(
    "folder", ["backends", "checking", "engine", "models", "peers", "programs"]
)
def test_running_and_checking_need_no_benchmark_code(folder):
    found = {name for path in (DATA / "runner" / folder).rglob("*.py") for name in imports_of(path)}
    assert found
    assert not [name for name in found if name.startswith("opforge.runner.bench")]


def test_no_backend_uses_pytorch():
    for folder in ("runner/backends", "runner/references"):
        for path in (DATA / folder).rglob("*.py"):
            assert not [name for name in imports_of(path) if name.split(".")[0] == "torch"]
