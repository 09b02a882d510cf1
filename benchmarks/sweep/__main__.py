"""Times every op of the catalogue beside PyTorch. Run `python -m sweep` from benchmarks/.

It does not check values, which is left to `opforge check`.
"""

from __future__ import annotations

import argparse
import csv
import dataclasses
import fnmatch
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from opforge.checker.adapters.call import Call
from opforge.checker.bench.library import Library, Setup
from opforge.checker.bench.worker import Timer
from opforge.checker.bench.workloads import Item
from opforge.checker.tensors import tensors_in
from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.system.collector import collector_paused
from opforge.core.system.settings import cache_subfolder, thread_count
from opforge.runner.catalog import load_catalog

from .cases import DTYPES, LAYOUTS, SIZES, Line, catalogue, draw, label, laid_out, sized
from .interfaces import INTERFACES, Exported, OnArrays, OnTensors, Peer, PeerInto, keep_freed_memory
from .report import Timing, summary

SAMPLE = 0.2  # of the pairs of an op and a dtype
TURNS, TURN_SECONDS, TRIAL_SECONDS = 2, 0.001, 0.0001
LONG_SECONDS = 0.02  # a call that takes this long gets one turn
PAUSE_SECONDS = 0.01  # for the other library's threads to stop spinning


def among(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not one of {', '.join(choices)}")
        return text.split(",")

    return names


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    add = parser.add_argument
    add("--op", default="*", help="names or globs, separated by commas")
    for axis, choices in [
        *(("dtype", DTYPES), ("size", SIZES), ("layout", LAYOUTS), ("interface", INTERFACES))
    ]:
        add(f"--{axis}", type=among(choices), default=choices, help=", ".join(choices))
    add("--sample", type=float, nargs="?", const=SAMPLE, default=1, help=f"a share, or {SAMPLE}")
    add("--seed", type=int, default=0, help="of the sample and of the data")
    add("--worst", type=int, default=30, help="how many ops to list")
    add("--csv", type=Path, help="a file for every case's times")
    return parser.parse_args()


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.catalog = options, load_catalog(None)
        self.setup = Setup(thread_count())
        self.peer = Peer(self.setup)
        self.unlike: list[str] = []  # where the two do different work
        self.pairs = [
            (line, dtype)
            for line in catalogue()
            for dtype in options.dtype
            if self._is_wanted(line) and draw(options.seed, label(line), dtype) < options.sample
        ]
        # Each build of an op takes a second, so the export holds ATen's ops in float32 alone.
        lines = (line for line, dtype in self.pairs if dtype == "float32")
        ops = sorted({line["op"] for line in lines if self._is_exported(line)})
        folder = cache_subfolder("peers") / "sweep"
        is_exported = "export" in options.interface and ops
        self.export = Exported(self.peer, ops, ["float32"], folder) if is_exported else None

    def _is_wanted(self, line: Line) -> bool:
        name = label(line)
        names = name, name.partition(":")[0], name.partition(":")[0].partition(".")[0]
        return any(fnmatch.fnmatchcase(n, p) for p in self.options.op.split(",") for n in names)

    def _is_exported(self, line: Line) -> bool:
        item = sized(self.catalog, line, "float32", "small", 0)
        if item is None or not line["op"].startswith("aten::"):
            return False
        given = {x.dtype.name for x in tensors_in([*item.arguments.values()])}
        made = {x.dtype for x in item.op.plan(item.arguments).outputs}
        return "float32" in (given or made) and given | made <= {"float32", "int64", "bool"}

    def _is_pytorchs(self, line: Line) -> bool:
        """ExecuTorch's `llama` ops need its runtime's allocator, and only log an error without."""
        return not line["op"].startswith("llama::") and self.peer.overload(line["op"]) is not None

    def timings(self) -> Iterator[Timing]:
        options = self.options
        for line, dtype in self.pairs:
            for size in options.size if self._is_pytorchs(line) else ():
                item = sized(self.catalog, line, dtype, size, options.seed)
                for layout in options.layout if item else ():
                    if item and (case := laid_out(item, layout, self.peer.allocate)):
                        yield from self._timed(case, label(line), dtype, size, layout)

    def _timed(self, item: Item, name: str, dtype: str, size: str, layout: str) -> Iterator[Timing]:
        schema, call = item.op.schema, item.call
        try:
            plain = Timer(self.peer, call, TRIAL_SECONDS)
            expected = plain.results()
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, Unsupported):
            return  # PyTorch does not take this call
        races: dict[str, tuple[Timer, Timer]] = {}
        for interface in self.options.interface:
            try:
                theirs, library = self._sides(interface, call, dtype, plain)
            except Unsupported:
                continue
            ours = Timer(library, call)
            results = ours.results()
            if call.written or all(map(_same_form, results[:1], expected)):
                races[interface] = ours, theirs
            else:
                self.unlike.append(f"{name} {dtype}")
        best = self._race(*zip(*races.values(), strict=True))
        for interface, (ours, theirs) in races.items():
            case = name, schema.family, dtype, size, layout, interface
            yield Timing(*case, best[ours], best[theirs])

    def _sides(self, interface: str, call: Call, dtype: str, plain: Timer) -> tuple[Timer, Library]:
        if interface in ("call", "torch"):
            return plain, OnArrays() if interface == "call" else OnTensors(self.peer)
        if interface == "out" and not call.written:
            out = self.peer.buffers(plain.results())
            return Timer(PeerInto(self.setup, out), call, TRIAL_SECONDS), OnTensors(self.peer, out)
        export = self.export if interface == "export" and dtype == "float32" else None
        if export and call.name in export.ops:
            return plain, export
        raise Unsupported(f"no such call through {interface}")

    def _race(self, *sides: Sequence[Timer]) -> dict[Timer, float]:
        best: dict[Timer, float] = {}
        with collector_paused():
            for side in sides * TURNS:
                time.sleep(PAUSE_SECONDS * (self.setup.threads > 1))
                for timer in dict.fromkeys(side):
                    if timer not in best or best[timer] < LONG_SECONDS:
                        seconds = timer.fastest(TURN_SECONDS)
                        best[timer] = min(seconds, best.get(timer, seconds))
        return best


def _same_form(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


def main() -> int:
    options = read_options()
    warnings.simplefilter("ignore")  # PyTorch's, about spellings that are tried
    keep_freed_memory()
    sweep = Sweep(options)
    timings = list(sweep.timings())
    if options.csv:
        with options.csv.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(field.name for field in dataclasses.fields(Timing))
            writer.writerows(map(dataclasses.astuple, timings))
    print(*summary(timings, options.worst) if timings else ["no case matches"], sep="\n")
    if unlike := ", ".join(dict.fromkeys(sweep.unlike)):
        print(f"\nNot timed, as PyTorch's result has another shape or dtype: {unlike}")
    return 0 if timings else 2


if __name__ == "__main__":
    sys.exit(main())
