"""The report of `opforge check` as JUnit XML: a suite for each backend, a test for each op."""

from __future__ import annotations

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from opforge.checker.runs.campaign import Check
from opforge.checker.runs.shrinking import distinct
from opforge.checker.verdict.trial import op_label
from opforge.core.system.atomic import replacing

from .check_report import Summary
from .output import printable


def write_junit(path: Path, summary: Summary) -> None:
    root = Element("testsuites", name="opforge check")
    suites: dict[str, Element] = {}

    def new_test(suite: str, name: str, seconds: float = 0) -> Element:
        suite = _text(suite)
        if suite not in suites:
            suites[suite] = SubElement(root, "testsuite", name=suite)
        return SubElement(
            suites[suite], "testcase", classname=suite, name=name, time=f"{seconds:.3f}"
        )

    for check in summary.checks:
        test = new_test(check.target.name, op_label(check.op), check.seconds)
        _fill(test, check, summary.status(check))
    for advice in summary.stray:
        SubElement(new_test("opforge", "expected failures"), "failure", message=_text(advice))
    if not summary.passed and not summary.failed:  # or a run of skips alone would show green
        reason = _text(summary.why_nothing_was_compared())
        SubElement(new_test("opforge", "a result was compared"), "error", message=reason)

    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for group in (root, *suites.values()):
        for attribute, tag in counted.items():
            group.set(attribute, str(len(list(group.iter(tag)))))
        seconds = sum(float(test.attrib["time"]) for test in group.iter("testcase"))
        group.set("time", f"{seconds:.3f}")
    indent(root)
    with replacing(path) as stream:
        ElementTree(root).write(stream, encoding="utf-8", xml_declaration=True)


def _fill(test: Element, check: Check, status: str) -> None:
    valid, invalid = check.tally.valid, check.tally.invalid
    if shown := distinct(check.tally.failures):
        first = shown[0].finding
        failure = SubElement(test, "failure", message=_text(first.text), type=first.status.value)
        failure.text = _text("\n".join(map(str, shown)))
    elif status != "ok":
        reason = valid.inconclusive_reason or valid.unsupported_reason or valid.unchecked_reason
        SubElement(test, "skipped", message=_text(f"{status}: {reason}" if reason else status))
    SubElement(test, "system-out").text = (
        f"{valid.compared} results and {invalid.compared} refusals compared, "
        f"{len(check.tally.failures)} failed, {valid.unsupported + invalid.unsupported} unsupported"
        f", {valid.inconclusive} inconclusive"
    )


def _text(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return re.sub("[\ufffe\uffff]", "?", printable(text))
