"""What can become of a mutant, and the report of a run."""

from __future__ import annotations

from collections import Counter
from typing import Any

from mutants import GROUPS

CAUGHT = "caught"
# Shown to be wrong, and missed.
BOUND = "bound"  # on one of the check's own calls
INPUTS = "inputs"  # only on other calls
CONTRACT = "contract"  # a user's op takes other calls or gives another dtype; only its entry says
# Not shown to be wrong.
UNREACHED = "unreached"  # no call runs the line
ROUNDING = "rounding"  # some results differ, by no more than rounding and with no bias
REWORDED = "reworded"  # the same calls are refused, some in other words
SAME = "same bits"
# Not counted.
UNBUILT = "not built"  # refused, not compiled for this machine, or of a dtype that the op lacks
BROKEN = "not judged"  # the sound build fails the call too

MISSED = (BOUND, INPUTS, CONTRACT)
SURVIVORS = (*MISSED, UNREACHED, ROUNDING, REWORDED, SAME)
COUNTED = (CAUGHT, *SURVIVORS)
Result = dict[str, Any]


def report(results: list[Result]) -> None:
    for outcome in (*SURVIVORS, BROKEN):
        for result in results:
            if result["outcome"] == outcome:
                print(_diff(result))
    print(f"{'':22}" + "".join(f"{outcome:>10}" for outcome in COUNTED))
    rows = {f"{r['group']} {r['kind']}" for r in results}
    for row in [*sorted(rows), *GROUPS, ""]:
        counts = Counter(
            r["outcome"] for r in results if f"{r['group']} {r['kind']}".startswith(row)
        )
        print(f"{row or 'all':22}" + "".join(f"{counts[outcome]:10}" for outcome in COUNTED))
    for words, misses in {
        "that were shown to be wrong": MISSED,
        "with the unreached ones": (*MISSED, UNREACHED),
        "without the changes of contract": (BOUND, INPUTS),
    }.items():
        if total := counts[CAUGHT] + sum(counts[outcome] for outcome in misses):
            print(f"caught {counts[CAUGHT] / total:.1%} of the {total} {words}")
    if sizes := [r["elements"] for r in results if r.get("elements") is not None]:
        print("elements once shrunk:", *sorted(sizes))


def _diff(result: Result) -> str:
    only = f" in {' and '.join(result['dtypes'])}" if result["dtypes"] else ""
    above, below = result["context"]
    lines = [
        f"--- {result['name']} {result['outcome']}: {result['group']} {result['edit']}{only}",
        f"@@ {' '.join(result['place'])}:{result['line'] + 1} @@ {result['said']}".rstrip(),
        *(f" {line}" for line in above),
        f"-{result['before']}",
        f"+{result['after']}",
        *(f" {line}" for line in below),
    ]
    return "\n".join(lines) + "\n"
