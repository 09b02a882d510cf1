"""Calls that a backend is known to get wrong: tests/xfail/<backend>.yaml, beside the registry."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opforge.core import dtypes
from opforge.core.binding import Arguments
from opforge.core.errors import Location, OpError, SourceError
from opforge.core.op import OpDef

from ..tensors import tensors_in


@dataclass(frozen=True)
class ExpectedFailure:
    location: Location
    op: str  # a name or a glob
    reason: str
    dtype: str | None = None  # only calls with an argument or a result of this dtype
    problem: str = ""  # only failures whose description holds this text

    def names(self, op: str) -> bool:
        return any(fnmatch.fnmatchcase(name, self.op) for name in (op, op.partition("::")[2]))

    def covers(self, op: OpDef, arguments: Arguments) -> bool:
        if self.dtype is None:
            return True
        given = [tensor.dtype.name for tensor in tensors_in(list(arguments.values()))]
        with contextlib.suppress(OpError):  # a case file may hold a call that the rules refuse
            given += [tensor.dtype for tensor in op.plan(arguments).outputs]
        return self.dtype in given

    def advice(self, finding: str) -> str:
        return f"{finding}; delete line {self.location.line} of {self.location.file}"


def expected_failures(registry: Path, backend: str) -> list[ExpectedFailure]:
    path = registry.parent / "tests" / "xfail" / f"{backend}.yaml"
    if not path.is_file():
        return []
    from opforge.generator.registry.load import read_records

    entries = []
    for location, fields in read_records(path, ("op", "reason", "dtype", "problem")):
        for key in ("op", "reason"):
            if not fields.get(key, "").strip():
                raise SourceError(location, f"an expected failure needs its '{key}'")
        if "dtype" in fields:
            fields["dtype"] = dtypes.NAMES_IN_RULES.get(fields["dtype"], fields["dtype"])
            if fields["dtype"] not in dtypes.ITEM_SIZE:
                raise SourceError(location, f"unknown dtype '{fields['dtype']}'")
        entries.append(ExpectedFailure(location, **fields))
    return entries


def naming_no_op(entries: Iterable[ExpectedFailure], names: Iterable[str]) -> list[str]:
    """What to tell the user of each entry that matches none of the ops."""
    known = list(names)
    stray = [entry for entry in entries if not any(map(entry.names, known))]
    return [entry.advice(f"the expected failure '{entry.op}' matches no op") for entry in stray]
