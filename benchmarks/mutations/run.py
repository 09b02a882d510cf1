"""Plants faults in a scratch copy, one at a time, and counts those that `opforge check` catches.

    python benchmarks/mutations/run.py results.jsonl --count 200

Each result is appended to the file as it comes, and a later run goes on from there.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from faults import Fault, sample

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SHRINK_EVERY, MOST_SHRUNK = 5, 30  # of the faults that are caught
SHORT_COUNT = 26
# The last -O counts. Without optimisation, the larger kernels build in a quarter of the time.
QUICK_COMPILER = "sh -c 'exec cc \"$@\" -O0' cc"
Answer = dict[str, Any]
REWORDED_MARK = "other words"
CAUGHT, BY_TORCH, SURVIVED, REWORDED, HARMLESS, UNBUILT, UNJUDGED = OUTCOMES = (
    "caught",
    "by torch",
    "survived",
    "reworded",
    "harmless",
    "not built",
    "not judged",
)
MISSED = (BY_TORCH, SURVIVED, REWORDED)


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
    """A copy of the project, and the process that answers for it."""

    def __init__(self, folder: Path, source: Path) -> None:
        self.folder = folder
        for part in ("opforge", "cli", "generator", "runner", "templates", "generated"):
            shutil.copytree(source / part, folder / part)
        shutil.copy(source / "ops.yaml", folder)
        self.registry = yaml.safe_load((source / "ops.yaml").read_text())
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

    def ask(self, *request: Any) -> Answer:
        assert self._probe.stdin and self._probe.stdout
        print(json.dumps(request), file=self._probe.stdin, flush=True)
        answer: Answer = json.loads(self._probe.stdout.readline())
        self.cpu_seconds += answer["cpu"]
        return answer

    def prepare(self, ops: tuple[str, ...], fault: Fault | None = None) -> bool:
        """Generates a registry of just these ops."""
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
        return bool(self.ask("gen")["status"] == "passed")

    def shrunk_size(self, op: str, index: int) -> int | None:
        """The elements left in a failing call, as the command itself reports them."""
        options = ["--only", str(index), "-j1", "--json", "--failures", "failures"]
        command = [sys.executable, "-m", "opforge", "check", op, *options]
        checks = json.loads(subprocess.run(command, **self._place).stdout or "{}").get("checks", [])
        failures = [f for c in checks for kind in ("valid", "invalid") for f in c[kind]["failures"]]
        return min((f["elements"] for f in failures if f["elements"] is not None), default=None)


class Trial:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sound = Tree(folder / "sound", ROOT)
        self.faulty = Tree(folder / "faulty", self.sound.folder)

    def judge(self, fault: Fault, shrink: bool, missed_as: str | None) -> Answer:
        """A fault that was missed before need not be compared with the sound build again."""
        self.sound.cpu_seconds = self.faulty.cpu_seconds = 0
        with self._planted(fault):
            outcome, answer = self._outcome(fault, missed_as)
            result = {"outcome": outcome, "said": answer["said"][:300], "call": answer["call"]}
            if shrink and outcome == CAUGHT and answer["call"] and answer["said"] != "hung":
                result["elements"] = self.faulty.shrunk_size(*answer["call"][:2])
        return result | {"cpu": round(self.sound.cpu_seconds + self.faulty.cpu_seconds, 1)}

    @contextlib.contextmanager
    def _planted(self, fault: Fault) -> Iterator[None]:
        if fault.kind in ("formula", "rule"):
            yield
            return
        path = self.faulty.folder / "templates" / "c" / fault.place[0]
        text = path.read_text()
        path.write_text(fault.planted_in(text))
        try:
            yield
        finally:
            path.write_text(text)

    def _outcome(self, fault: Fault, missed_as: str | None) -> tuple[str, Answer]:
        if not self.faulty.prepare(fault.ops, fault):
            if not self.faulty.prepare(fault.ops) and fault.kind in ("formula", "rule"):
                raise SystemExit(f"even without a fault: {self.faulty.ask('gen')['said']}")
            return UNBUILT, {"said": "the generator refuses it", "call": None}
        # Many faults in the C are harmless, which a recording that they share tells cheaply.
        is_short = fault.kind in ("template", "support") and not missed_as
        whole = ("check", fault.ops, fault.validities)
        short = ("check", fault.ops, [True], None, None, SHORT_COUNT)
        answer = self.faulty.ask(*(short if is_short else whole))
        if answer["status"] != "passed":
            return self._of_failure(fault, answer), answer
        known = REWORDED if missed_as == REWORDED else SURVIVED
        outcome, difference = (known, answer) if missed_as else self._compare(fault)
        if outcome not in MISSED:
            return outcome, difference
        if is_short and (answer := self.faulty.ask(*whole))["status"] != "passed":
            return self._of_failure(fault, answer), answer
        if fault.kind == "rule" and outcome == SURVIVED:
            disputed = self.faulty.ask("check", fault.ops, [True], "torch")
            if disputed["status"] == "failed" and self._is_to_blame(fault, disputed, "torch"):
                return BY_TORCH, disputed
        return outcome, difference

    def _of_failure(self, fault: Fault, answer: Answer) -> str:
        if answer["status"] == "unsupported":
            return UNBUILT
        return CAUGHT if self._is_to_blame(fault, answer) else UNJUDGED

    def _compare(self, fault: Fault) -> tuple[str, Answer]:
        for valid, op in itertools.product(fault.validities, fault.ops):
            recording = self.folder / f"{op}.{valid}.calls"
            if not recording.exists():
                answer = self.sound.ask("record", op, valid, str(recording))
                if answer["status"] != "passed":
                    return UNJUDGED, answer
            answer = self.faulty.ask("replay", op, str(recording))
            if answer["status"] == "unsupported":
                return UNBUILT, answer
            if answer["status"] == "failed":
                return REWORDED if answer["said"].startswith(REWORDED_MARK) else SURVIVED, answer
        return HARMLESS, answer

    def _is_to_blame(self, fault: Fault, answer: Answer, judge: str | None = None) -> bool:
        """Without the fault, the call of that number must pass."""
        sound = self.sound.ask("check", fault.ops, [True], judge, answer["call"])
        return bool(sound["status"] == "passed")


def report(results: list[dict[str, Any]]) -> None:
    print(f"\n{'':10}" + "".join(f"{outcome:>12}" for outcome in OUTCOMES))
    for kind in [*sorted({result["kind"] for result in results}), "all"]:
        counts = Counter(r["outcome"] for r in results if kind in (r["kind"], "all"))
        print(f"{kind:10}" + "".join(f"{counts[outcome]:12}" for outcome in OUTCOMES))
    if changing := counts[CAUGHT] + counts[BY_TORCH] + counts[SURVIVED]:
        print(f"caught {counts[CAUGHT] / changing:.1%} of the {changing} that change behaviour")
    sizes = (result.get("elements") for result in results)
    print("elements once shrunk:", *sorted(size for size in sizes if size is not None))
    for result in results:
        if result["outcome"] in MISSED:
            print(f"\n{result['name']} {result['outcome']} in {' '.join(result['place'])}")
            print(f"- {result['before'].strip()}\n+ {result['after'].strip()}\n  {result['said']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("results", type=Path, help="a JSON Lines file, made if it is missing")
    parser.add_argument("--count", type=int, default=200, help="faults that build")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", choices=["formula", "rule", "template", "support"])
    parser.add_argument("--again", nargs="*", metavar="NAME", help="retry these, or all missed")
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
        missed = {name: r["outcome"] for name, r in earlier.items() if r["outcome"] in MISSED}
        retried = set() if options.again is None else set(options.again or missed)
        for fault in sorted(faults, key=lambda fault: fault.name not in retried):
            done = results()
            if fault.name not in retried:
                if (
                    sum(r["outcome"] not in (UNBUILT, UNJUDGED) for r in done.values())
                    >= options.count
                ):
                    break
                if fault.name in done:
                    continue
            caught = sum(r["outcome"] == CAUGHT for r in done.values())
            shrink = (
                not retried and caught % SHRINK_EVERY == 0 and caught < SHRINK_EVERY * MOST_SHRUNK
            )
            verdict = trial.judge(fault, shrink, missed.get(fault.name))
            result = {"name": fault.name, **dataclasses.asdict(fault), **verdict}
            with options.results.open("a") as file:
                file.write(json.dumps(result) + "\n")
            print(f"{result['outcome']:11}{fault.edit:15}{' '.join(fault.place)}", flush=True)
    report(list(results().values()))


if __name__ == "__main__":
    main()
