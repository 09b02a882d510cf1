"""The report of `opforge check` as JUnit XML."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from opforge.core.errors import BadInput
from opforge.core.quoting import printable
from opforge.core.system.atomic import replacing

from .check_report import Check, CheckReport, Failure, OpsReport, distinct
from .gradient_check import GradientReport
from .pair_report import PairReport
from .parameters import PathLike, path_of


def write_junit(report: CheckReport, path: PathLike) -> None:
    """Writes the report of a check of ops: a suite for each backend, and a test for each op."""
    if not isinstance(report, OpsReport | PairReport | GradientReport):
        raise BadInput("report must be what `check` returns for ops or a pair, not for a program")
    root = Element("testsuites", name="opforge check")
    suites: dict[str, Element] = {}

    def new_test(suite: str, name: str, seconds: float = 0) -> Element:
        suite = _text(suite)
        if suite not in suites:
            suites[suite] = SubElement(root, "testsuite", name=suite)
        return SubElement(
            suites[suite], "testcase", classname=suite, name=name, time=f"{seconds:.3f}"
        )

    if isinstance(report, PairReport):
        test = new_test(report.reference, _text(report.kernel))
        _fill_failures(test, report.failures)
        SubElement(test, "system-out").text = report.summary()
    elif isinstance(report, GradientReport):
        for each in report.checks:
            _fill_failures(test := new_test(each.backend, each.op), each.failures[:1])
            if not (each.compared or each.failures):
                SubElement(test, "skipped", message=_text(each.status))
    else:
        for check in report.checks:
            test = new_test(check.target.name, check.label, check.seconds)
            _fill(test, check, report.status(check))
        for advice in report.stray:
            SubElement(new_test("opforge", "expected failures"), "failure", message=_text(advice))
    if not report.ok and not report.failed:  # or a run of skips alone would show green
        reason = _text(report.why_nothing_was_compared())
        SubElement(new_test("opforge", "a result was compared"), "error", message=reason)

    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for group in (root, *suites.values()):
        for attribute, tag in counted.items():
            group.set(attribute, str(len(list(group.iter(tag)))))
        seconds = sum(float(test.attrib["time"]) for test in group.iter("testcase"))
        group.set("time", f"{seconds:.3f}")
    indent(root)
    with replacing(path_of("path", path)) as stream:
        ElementTree(root).write(stream, encoding="utf-8", xml_declaration=True)


def _fill_failures(test: Element, shown: list[Failure]) -> None:
    if shown:
        failure = SubElement(test, "failure", message=_text(shown[0].message), type=shown[0].kind)
        failure.text = _text("\n".join(map(str, shown)))


def _fill(test: Element, check: Check, status: str) -> None:
    valid, invalid = check.tally.valid, check.tally.invalid
    if shown := distinct(check.tally.failures):
        _fill_failures(test, shown)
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
