"""Lists the lines of C that the calls of the default `opforge check` do not reach. Needs GCC.

    python benchmarks/mutations/reach.py FOLDER [OP ...] [--seed N] [--show lines]

Builds are kept in the folder. The ops are those that stand for each file in edits.py. Naming some
measures only them again, and keeps what the others reached.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path

from edits import OPS_OF_FILE

from opforge.checker.guards import fresh_arguments
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.verdict.trial import Case, Generated, case_of
from opforge.core.errors import OpError
from opforge.core.op import OpDef
from opforge.runner.backends import get_backend
from opforge.runner.backends.cpu.build import C_FOLDER
from opforge.runner.catalog import load_catalog

# By file and line: whether it ran, and then whether each of its branches was taken.
Reached = dict[str, dict[str, list[bool]]]
Place = tuple[Path, int]

# The last -O counts. Nothing is inlined, so that a line has the same branches in every build, and
# a function that no op calls is counted too.
COUNTING = "-O0 -Dalways_inline=unused -fkeep-inline-functions --coverage -fprofile-update=atomic"


def either(a: list[bool], b: list[bool]) -> list[bool]:
    return [any(pair) for pair in itertools.zip_longest(a, b)]


def make_calls(op: OpDef, seed: int) -> None:
    for index, valid in itertools.product(range(DEFAULT_COUNT), (True, False)):
        if isinstance(case := case_of(op, Generated(seed, index, valid), False), Case):
            with contextlib.suppress(OpError):
                get_backend("cpu").run(op, fresh_arguments(op, case.arguments))
    ctypes.CDLL(None).exit(0)  # which writes the counts, as the end of a fork would not


def measure(op: OpDef, seed: int, counts: Path) -> Reached:
    for stale in counts.glob("*.gcda"):
        stale.unlink()
    process = multiprocessing.get_context("fork").Process(target=make_calls, args=(op, seed))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"the calls of {op.schema.name} ended with status {process.exitcode}")
    command = ["gcov", "-b", "--json-format", "--stdout", *map(str, counts.glob("*.gcda"))]
    reached: Reached = defaultdict(dict)
    for unit in subprocess.run(command, capture_output=True, check=True).stdout.splitlines():
        for file in json.loads(unit)["files"]:
            lines = reached[os.path.normpath(file["file"])]
            for line in file["lines"]:
                number = str(line["line_number"])
                taken = [each["count"] > 0 for each in (line, *line["branches"])]
                lines[number] = either(lines.get(number, []), taken)
    return reached


def merged(measured: list[Reached]) -> dict[Place, list[bool]]:
    """A line counts once, however many builds hold it. So does a template's, found by its text."""
    templates = {
        text.strip(): (path, number)
        for path in sorted(C_FOLDER.glob("*.j2"))
        for number, text in enumerate(path.read_text().split("\n"), 1)
    }
    places: dict[Place, list[bool]] = {}
    for name, lines in itertools.chain.from_iterable(each.items() for each in measured):
        file, texts = Path(name), Path(name).read_text(errors="replace").split("\n")
        for number, taken in lines.items():
            own = (file, int(number)) if file.is_relative_to(C_FOLDER) else None
            place = own or templates.get(texts[int(number) - 1].strip())
            if place and place[0].parent.name != "host":
                places[place] = either(places.get(place, []), taken)
    return places


def report(places: dict[Place, list[bool]], show: str | None) -> None:
    for (path, number), taken in sorted(places.items()):
        if (show and not taken[0]) or (show == "branches" and not all(taken)):
            marks = "".join(".x"[not each] for each in taken[1:]) if taken[0] else "never"
            text = path.read_text().split("\n")[number - 1].strip()
            print(f"{path.name}:{number} [{marks}] {text}")
    for are_rules, name in ((False, "kernels"), (True, "rules")):
        part = [x for (path, _), x in places.items() if path.name.startswith("rules") == are_rules]
        lines, branches = [x[0] for x in part], [each for x in part for each in x[1:]]
        counts = (f"{sum(reached)} of {len(reached)}" for reached in (lines, branches))
        print("{}: {} lines, {} branches".format(name, *counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("ops", nargs="*", default=sorted(set().union(*OPS_OF_FILE.values())))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", choices=["lines", "branches"], help="print what was missed")
    options = parser.parse_args()

    counts, results = options.folder / "counts", options.folder / f"seed-{options.seed}"
    for folder in (counts, results):
        folder.mkdir(parents=True, exist_ok=True)
    flags = f"{COUNTING} -dumpdir {shlex.quote(f'{counts}/')}"
    os.environ["CC"] = shlex.join(["sh", "-c", f'exec gcc "$@" {flags}', "gcc"])
    os.environ["OPFORGE_CACHE"] = str(options.folder / "cache")
    for op in map(load_catalog().op, options.ops):
        reached = measure(op, options.seed, counts)
        (results / f"{op.identifier}.json").write_text(json.dumps(reached))
    report(merged([json.loads(path.read_text()) for path in results.iterdir()]), options.show)


if __name__ == "__main__":
    main()
