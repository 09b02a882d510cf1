"""Plants faults in a scratch copy, one at a time, and counts those that `opforge check` catches.

    python benchmarks/mutations/run.py results.jsonl --count 200

Each result is appended to the file as it comes, and a later run goes on from there.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import IO, Any

import yaml
from faults import Fault, sample

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# A short run is the start of the default one, and spares most faults most of the builds.
COUNTS = (["--count", "10"], ["--count", "26"], [])
SECONDS = 900
CAUGHT, SURVIVED, HARMLESS, UNBUILT, UNJUDGED = OUTCOMES = (
    "caught",
    "survived",
    "harmless",
    "not built",
    "not judged",
)


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text or text.startswith("assert") else None
    ),
)


class Tree:
    """A copy of the project whose registry holds only the ops in question."""

    def __init__(self, folder: Path, source: Path) -> None:
        self.folder = folder
        for part in ("opforge", "cli", "generator", "runner", "templates"):
            shutil.copytree(source / part, folder / part)
        shutil.copy(source / "ops.yaml", folder)
        self.registry = yaml.safe_load((source / "ops.yaml").read_text())

    def prepare(self, ops: tuple[str, ...], fault: Fault | None = None) -> bool:
        entries = {op: copy.deepcopy(self.registry["ops"][op]) for op in ops}
        for entry in entries.values():
            entry.pop("fold", None)  # they name other ops
        registry = holder = {"defs": self.registry["defs"], "ops": entries}
        if fault and fault.kind in ("formula", "rule"):
            for key in fault.place[:-1]:
                holder = holder[key]
            holder[fault.place[-1]] = fault.planted_in(holder[fault.place[-1]])
        text = yaml.dump(registry, Dumper=Dumper, sort_keys=False, width=10_000)
        (self.folder / "ops.yaml").write_text(text)
        return self.run("-m", "opforge", "gen")[0] == 0

    def start(self, *words: str, **streams: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, *words],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": str(self.folder)},
            stdout=subprocess.PIPE,
            start_new_session=True,
            **streams,
        )

    def run(self, *words: str, stdin: IO[bytes] | None = None) -> tuple[int, str]:
        """The exit status and the output. A hang counts as a failure."""
        with self.start(*words, stdin=stdin, stderr=subprocess.STDOUT) as process:
            try:
                output = process.communicate(timeout=SECONDS)[0]
            except subprocess.TimeoutExpired:
                return 1, f"no answer in {SECONDS} s"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, output.decode(errors="replace").strip()

    def check(self, ops: tuple[str, ...], *options: str) -> tuple[int, str]:
        status, output = self.run("-m", "opforge", "check", *ops, "--no-shrink", "-j1", *options)
        lines = output.split("\n")
        return status, next((line for line in lines if line.startswith("FAIL")), lines[-1])[:300]


class Trial:
    def __init__(self, folder: Path) -> None:
        self.sound = Tree(folder / "sound", ROOT)
        self.faulty = Tree(folder / "faulty", self.sound.folder)
        self._passes = functools.cache(self._passes_unchanged)

    def judge(self, fault: Fault) -> tuple[str, str]:
        if fault.kind in ("formula", "rule"):
            return self._judge_planted(fault)
        path = self.faulty.folder / "templates" / "c" / fault.place[0]
        text = path.read_text()
        path.write_text(fault.planted_in(text))
        try:
            return self._judge_planted(fault)
        finally:
            path.write_text(text)

    def _passes_unchanged(self, ops: tuple[str, ...], options: tuple[str, ...]) -> bool:
        return self.sound.prepare(ops) and self.sound.check(ops, *options)[0] == 0

    def _judge_planted(self, fault: Fault) -> tuple[str, str]:
        if not self.faulty.prepare(fault.ops, fault):
            return UNBUILT, "the generator refuses it"
        for options in COUNTS:
            status, said = self.faulty.check(fault.ops, *options)
            if status == 3:
                return UNBUILT, said
            if status and not self._passes(fault.ops, tuple(options)):
                return UNJUDGED, "the check fails without the fault too"
            if status:
                return CAUGHT, said
        status, said = self._differ(fault.ops)
        if status and status != 3 and fault.kind == "rule":
            # The rules are the checker's own idea of what is valid, so only a peer can dispute it.
            found = self.faulty.check(fault.ops, "--against", "torch")[0] == 1
            if found and self._passes(fault.ops, ("--against", "torch")):
                said += " (--against torch catches it)"
        return {0: HARMLESS, 3: UNJUDGED}.get(status, SURVIVED), said[-300:]

    def _differ(self, ops: tuple[str, ...]) -> tuple[int, str]:
        self.sound.prepare(ops)
        script = str(HERE / "differ.py")
        with self.sound.start(script, "record", *ops, stderr=subprocess.DEVNULL) as recorder:
            try:
                return self.faulty.run(script, "replay", stdin=recorder.stdout)
            finally:
                recorder.kill()


def report(results: list[dict[str, Any]]) -> None:
    print(f"\n{'':10}" + "".join(f"{outcome:>12}" for outcome in OUTCOMES))
    for kind in [*sorted({result["kind"] for result in results}), "all"]:
        counts = Counter(r["outcome"] for r in results if kind in (r["kind"], "all"))
        print(f"{kind:10}" + "".join(f"{counts[outcome]:12}" for outcome in OUTCOMES))
    if changing := counts[CAUGHT] + counts[SURVIVED]:
        print(f"caught {counts[CAUGHT] / changing:.1%} of the {changing} that change behaviour")
    for result in results:
        if result["outcome"] == SURVIVED:
            print(f"\n{result['name']} survived in {' '.join(result['place'])}")
            print(f"- {result['before'].strip()}\n+ {result['after'].strip()}\n  {result['said']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("results", type=Path, help="a JSON Lines file, made if it is missing")
    parser.add_argument("--count", type=int, default=200, help="faults that change behaviour")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", choices=["formula", "rule", "template", "support"])
    parser.add_argument("--again", action="store_true", help="first retry those that survived")
    options = parser.parse_args()

    def results() -> dict[str, dict[str, Any]]:
        """Read anew each time, since several runs, each with its own seed, may share the file."""
        lines = options.results.read_text().splitlines() if options.results.exists() else []
        return {result["name"]: result for result in map(json.loads, lines)}

    scratch = tempfile.TemporaryDirectory(prefix="mutations-")
    with contextlib.suppress(KeyboardInterrupt), scratch as folder:
        trial = Trial(Path(folder))
        faults = [
            f for f in sample(trial.sound.folder, options.seed) if options.kind in (None, f.kind)
        ]
        earlier = results()
        retried = {n for n, r in earlier.items() if options.again and r["outcome"] == SURVIVED}
        for fault in sorted(faults, key=lambda fault: fault.name not in retried):
            done = results()
            if fault.name not in retried:
                if sum(r["outcome"] in (CAUGHT, SURVIVED) for r in done.values()) >= options.count:
                    break
                if fault.name in done:
                    continue
            start = time.monotonic()
            outcome, said = trial.judge(fault)
            seconds = round(time.monotonic() - start, 1)
            result = {"name": fault.name, **dataclasses.asdict(fault), "outcome": outcome}
            with options.results.open("a") as file:
                file.write(json.dumps({**result, "said": said, "seconds": seconds}) + "\n")
            print(f"{outcome:11}{fault.edit:15}{' '.join(fault.place)}", flush=True)
    report(list(results().values()))


if __name__ == "__main__":
    main()
