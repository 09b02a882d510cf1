"""What `opforge check` prints of a model or a program."""

from collections import Counter

from opforge.api.model_check import Finding, ProgramCheck, Status
from opforge.core.spelling import counted

from .output import say


def print_program(check: ProgramCheck) -> None:
    pinned, whole = check.pinned, check.pinned.whole
    where = f" {check.program.name} on {pinned.target.name}: "
    matched = f"{pinned.count(Status.PASSED)} of {counted(len(pinned.steps), 'step')} match"
    judge = pinned.target.foreign_judge or "the reference"
    if pinned.wrong:
        _print_wrong_steps(check, where)
        say(f"  {matched} {judge}")
    elif whole and whole.failed:
        say(("FAIL", "bad"), f"{where}{matched} {judge}, but not the whole run: {whole.text}")
        _print_output(whole)
        if place := pinned.whole_wrong_from:
            say(f"  folded and fused, it is wrong from {place}: {place.text}")
    else:
        also = ""
        if whole and whole.status is Status.PASSED:
            also = f"; so does the whole run, largest error {pinned.whole_error:.3g}"
            also += f" ({whole.text})" if whole.text else ""
        verdict = "ok" if check.compared else "inconclusive" if check.is_unsure else "ran"
        say((verdict, "good" if check.compared else "note"), f"{where}{matched} {judge}{also}")
        if whole and whole.status is not Status.PASSED:
            why = whole.text.partition("\n")[0].removesuffix(":")  # the steps have the rest
            say(f"  the whole run is {whole.status}: {why}")
    kinds: dict[tuple[Status, str], list[str]] = {}
    for place, finding in pinned.steps:
        if not finding.failed and finding.status is not Status.PASSED:
            kinds.setdefault((finding.status, place.op), []).append(finding.text)
    for (status, op), reasons in kinds.items():
        steps = f"{counted(len(reasons), 'step')} of {op.removeprefix('aten::')}"
        say(f"  {status}: {steps}: {reasons[0]}")


def _print_wrong_steps(check: ProgramCheck, where: str) -> None:
    pinned = check.pinned
    (place, finding), *later = pinned.wrong
    say(("FAIL", "bad"), where, (str(place), "bold"), f": {finding.text}")
    _print_output(finding)
    counts = Counter(each.op.removeprefix("aten::") for each, _ in later)
    lines = {
        "step": place.text,
        "call": pinned.call,
        "saved": pinned.saved,
        "not saved": pinned.not_saved,
        "rerun": check.rerun,
        "also wrong": ", ".join(f"{counted(n, 'step')} of {op}" for op, n in counts.items()),
    }
    for key, text in lines.items():
        if text:
            say(f"  {key}: {text}")


def _print_output(finding: Finding) -> None:
    for line in finding.output.splitlines():
        say(f"  | {line}")
