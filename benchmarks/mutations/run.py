"""Applies mutants to a scratch copy, one at a time, and counts those that `opforge check` catches.

    python benchmarks/mutations/run.py results.jsonl --count 200

Each result is appended to the file as it comes, and a later run goes on from there.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from classifier import Classifier
from halves import in_halves
from mutants import CATALOGUE, GROUPS, Mutant, Registry, in_c, in_registry, sample
from outcomes import BROKEN, CAUGHT, COUNTED, MISSED, UNREACHED, Result, report
from tree import whole_registry

SHRINK_EVERY = 5  # of the catalogue's mutants that are caught


def every_mutant(root: Path, registry: Registry) -> list[Mutant]:
    return [*in_registry(registry), *in_c(root), *in_halves(root, registry)]


def read(path: Path) -> dict[str, Result]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["name"]: result for result in map(json.loads, lines)}


def fresh(groups: dict[str, Iterator[Mutant]], path: Path, count: int) -> Iterator[Mutant]:
    """From whichever group has the fewest, so that mutants which do not build tilt nothing.

    The file is read anew each time, since runs with a `--group` each may share it.
    """
    while groups:
        done = read(path)
        counts = Counter(r["group"] for r in done.values() if r["outcome"] in COUNTED)
        if sum(counts[group] for group in groups) >= count:
            return
        group = min(groups, key=counts.__getitem__)
        if mutant := next((m for m in groups[group] if m.name not in done), None):
            yield mutant
        else:
            del groups[group]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("results", type=Path, help="a JSON Lines file, made if it is missing")
    parser.add_argument("--count", type=int, default=200, help="mutants that build")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--group", choices=GROUPS)
    parser.add_argument("--again", nargs="*", metavar="NAME", help="retry these, or all missed")
    options = parser.parse_args()

    registry, path = whole_registry(), options.results
    scratch = tempfile.TemporaryDirectory(prefix="mutations-")
    with (
        contextlib.suppress(KeyboardInterrupt),
        scratch as folder,
        contextlib.closing(Classifier(Path(folder), registry)) as classifier,
    ):
        every = every_mutant(classifier.sound.folder, registry)
        if options.again is None:
            groups = sample(every, options.seed)
            wanted = {name: groups[name] for name in GROUPS if options.group in (None, name)}
            mutants = fresh(wanted, path, options.count)
        else:
            retried = (*MISSED, UNREACHED, BROKEN)
            names = options.again or [n for n, r in read(path).items() if r["outcome"] in retried]
            mutants = iter({m.name: m for m in every if m.name in names}.values())
        caught = 0
        for mutant in mutants:
            is_shrunk = mutant.group == CATALOGUE
            verdict = classifier.verdict(mutant, is_shrunk and caught % SHRINK_EVERY == 0)
            caught += is_shrunk and verdict["outcome"] == CAUGHT
            with path.open("a") as file:
                print(
                    json.dumps({"name": mutant.name, **dataclasses.asdict(mutant), **verdict}),
                    file=file,
                )
            print(f"{verdict['outcome']:11}{mutant.edit:17}{' '.join(mutant.place)}", flush=True)
    report(list(read(path).values()))


if __name__ == "__main__":
    main()
