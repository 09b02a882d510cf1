"""`opforge doctor`: what this machine offers, and the remedy for what it lacks."""

from __future__ import annotations

import typer

import opforge

from .options import Json, Registry
from .output import Style, print_json, say

_STYLES: dict[str, Style] = {"ok": "good", "note": "note"}


def doctor(registry: Registry = None, as_json: Json = False) -> None:
    """Check the compiler, instruction set, threads, cache, generated files and optional tools."""
    findings = opforge.doctor(registry)
    statuses = {finding.status for finding in findings.values()}
    status = 3 if statuses & {"missing", "too old"} else 2 if "wrong" in statuses else 0
    if as_json:
        report = {name.replace(" ", "_"): each._asdict() for name, each in findings.items()}
        print_json({"ok": status == 0, **report})
    else:
        for name, each in findings.items():
            detail = each.detail.replace("\n", "\n" + " " * 26)
            say((f"{each.status:<9}", _STYLES.get(each.status, "bad")), f"{name:<17}{detail}")
    raise typer.Exit(status)
