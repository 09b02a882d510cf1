"""A scratch copy of the project, in which mutants are applied."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from mutants import Mutant, Registry

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
USERS_FOLDERS = (ROOT / "examples", HERE / "users")
# The last -O counts. Without optimisation, the larger kernels build in a quarter of the time.
_COMPILE = f'exec cc -include {shlex.quote(str(HERE / "rounding.h"))} "$@" -O0'
QUICK_COMPILER = shlex.join(["sh", "-c", _COMPILE, "cc"])
Answer = dict[str, Any]


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text or text.startswith("assert") else None
    ),
)


def _unwrapped(text: str) -> str:
    """With each assert on one line, which the "lost rule" edit can delete."""
    wrapped = re.compile(r"^( +)assert .*(\n\1 +.*)+", re.MULTILINE)
    return wrapped.sub(lambda rule: re.sub(r'" \\\n +"|(?: \\)?\n *(?= )', "", rule[0]), text)


def whole_registry() -> Registry:
    """The built-in ops and the users'. An entry's `reference` makes it a user's to the checker."""
    registry: Registry = yaml.safe_load(_unwrapped((ROOT / "ops.yaml").read_text()))
    for folder in USERS_FOLDERS:
        registry["ops"] |= yaml.safe_load((folder / "ops.yaml").read_text())["ops"]
    return registry


def _with_parts(entries: Registry, ops: Iterable[str]) -> Iterator[str]:
    for op in ops:
        called = set(re.findall(r"([\w.]+)\(", entries[op].get("compose", "")))
        parts = (name for name in entries if name != op and called & {name, name.split(".")[0]})
        yield from _with_parts(entries, parts)
        yield op


class Tree:
    """With the process that answers for it."""

    def __init__(self, folder: Path, registry: Registry) -> None:
        self.folder, self._registry = folder, registry
        for part in (
            "opforge",
            "cli",
            "core",
            "generator",
            "runner",
            "checker",
            "exporter",
            "templates",
        ):
            shutil.copytree(ROOT / part, folder / part)
        for users in USERS_FOLDERS:
            for references in users.glob("*references.py"):
                shutil.copy(references, folder)
        self.cpu_seconds = 0.0
        self._place: dict[str, Any] = {
            "cwd": folder,
            "env": {**os.environ, "PYTHONPATH": str(folder), "CC": QUICK_COMPILER},
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
            "text": True,
        }
        command = [sys.executable, str(HERE / "probe.py")]
        self._probe = subprocess.Popen(command, stdin=subprocess.PIPE, **self._place)

    def close(self) -> None:
        self._probe.communicate()

    def ask(self, request: str, **arguments: Any) -> Answer:
        assert self._probe.stdin and self._probe.stdout
        print(json.dumps([request, arguments]), file=self._probe.stdin, flush=True)
        answer: Answer = json.loads(self._probe.stdout.readline())
        self.cpu_seconds += answer["cpu"]
        return answer

    def generate(self, ops: tuple[str, ...], mutant: Mutant | None = None) -> Answer:
        """A registry of just these ops, and of those that they are composed of."""
        every = self._registry["ops"]
        entries = {op: copy.deepcopy(every[op]) for op in _with_parts(every, ops)}
        for entry in entries.values():
            entry.pop("fold", None)  # they name other ops
        registry = holder = {"defs": self._registry["defs"], "ops": entries}
        if mutant and mutant.is_in_registry and not mutant.patch:
            for key in mutant.place[:-1]:
                holder = holder[key]
            holder[mutant.place[-1]] = mutant.applied_to(holder[mutant.place[-1]])
        text = yaml.dump(registry, Dumper=Dumper, sort_keys=False, width=10_000)
        (self.folder / "ops.yaml").write_text(text)
        return self.ask("gen")

    @contextlib.contextmanager
    def applied(self, mutant: Mutant) -> Iterator[bool]:
        """Gives whether the mutant could be generated."""
        if mutant.is_in_registry:
            yield self.generate(mutant.ops, mutant)["status"] == "passed" and self._patch(mutant)
            return
        path = self.folder / "templates" / "c" / mutant.place[0]
        text = path.read_text()
        path.write_text(mutant.applied_to(text))
        try:
            yield self.generate(mutant.ops)["status"] == "passed"
        finally:
            path.write_text(text)

    def _patch(self, mutant: Mutant) -> bool:
        if not mutant.patch:
            return True
        (path,) = (self.folder / "generated" / "c").glob("*.c")
        text, count = re.subn(*mutant.patch, path.read_text())
        path.write_text(text)
        return count > 0

    def shrunk_size(self, op: str, index: int) -> int | None:
        """The elements left in a failing call, as the command itself reports them."""
        options = ["--only", str(index), "-j1", "--json", "--failures", "failures"]
        command = [sys.executable, "-m", "opforge", "check", op, *options]
        checks = json.loads(subprocess.run(command, **self._place).stdout or "{}").get("checks", [])
        failures = [f for c in checks for kind in ("valid", "invalid") for f in c[kind]["failures"]]
        return min((f["elements"] for f in failures if f["elements"] is not None), default=None)
