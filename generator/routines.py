"""Makes the C of the routines that a registry brings in templates of its own."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opforge.core.errors import Location, SourceError, ToolCrash
from opforge.core.paths import GENERATOR, TEMPLATES

from .model import AnalysedOp
from .names import safe_name
from .registry.source import MAX_BYTES
from .rules.printing import c_string
from .rules.spellings import SPELLINGS

MAX_SECONDS = 0.15  # of CPU time, for each template
COMPILED_PER_SECOND = 20_000  # characters, which are allowed for on top of that
MAX_MEMORY = 256 << 20
_RAN_AWAY = (
    f"rendering may take about {MAX_SECONDS} s and {MAX_MEMORY >> 20} MB, and make at most 10 MB "
    "(a limit); look for a loop or a macro that runs away"
)
_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]*)"')
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)(?:\*/|\Z)")
_RESUME = '#line 1 ""'

Line = tuple[str, int, str]  # a template, the number of a line in it, and what that became


def routine_sources(ops: Sequence[AnalysedOp], folder: Path) -> dict[str, str]:
    """By each op's name. `folder` is the registry's."""
    ops = [op for op in ops if op.templates]
    if not ops:
        return {}
    limits = {"memory": MAX_MEMORY, "bytes": MAX_BYTES}
    request = json.dumps({"limits": limits, "jobs": list(map(_job, ops))})
    command = [sys.executable, "-P", str(GENERATOR / "sandbox.py")]
    child = subprocess.run(command, input=request.encode(), capture_output=True)
    if child.returncode > 0:
        raise ToolCrash(f"cannot render templates: {child.stderr.decode(errors='replace')}")
    answers = map(json.loads, child.stdout.split(b"\n")[:-1])
    sources = {}
    for op in ops:
        unanswered: dict[str, Any] = {"name": op.schema.template, "line": 1, "cause": ""}
        answer = next(answers, unanswered)
        if "cause" in answer:
            place = Location(str(folder / answer["name"]), answer["line"], 1)
            raise SourceError(place, f"{op.schema.name}: {answer['cause'] or _RAN_AWAY}")
        _check(op, answer["lines"], folder)
        sources[op.schema.name] = "\n".join(_with_origins(op, answer["lines"]))
    return sources


def with_own_line_numbers(text: str, file: str) -> str:
    """A whole C file, in which compilers count the lines after the routine as the file's own."""
    before, _, after = text.rpartition(f"\n{_RESUME}\n")
    number = before.count("\n") + 3
    return f"{before}\n#line {number} {c_string(file)}\n{after}"


def _job(op: AnalysedOp) -> dict[str, Any]:
    variables = {
        "name": op.schema.name,
        "routine": op.kernel.routine,
        "arguments": _argument_names(op),
        "parameters": _parameters(op),
    }
    return {
        "name": op.schema.template,
        "sources": dict(op.templates),
        "variables": variables,
        "seconds": MAX_SECONDS + sum(len(text) for _, text in op.templates) / COMPILED_PER_SECOND,
    }


def _argument_names(op: AnalysedOp) -> list[str]:
    return [
        safe_name(text) if text.isidentifier() and text != "context" else f"the_argument_{place}"
        for place, (text, _) in enumerate(op.kernel.values)
    ]


def _parameters(op: AnalysedOp) -> str:
    typed = zip(op.kernel.values, _argument_names(op), strict=True)
    return ", ".join(SPELLINGS[value.kind].c_type + name for (_, value), name in typed)


def _head(op: AnalysedOp) -> str:
    result = "int64_t" if op.schema.trimmed else "void"
    return f"static {result} {op.kernel.routine}_run(const of_context *context, {_parameters(op)})"


def _code(lines: Sequence[Line]) -> str:
    return _COMMENT.sub("", "\n".join(text for _, _, text in lines))


def _check(op: AnalysedOp, lines: Sequence[Line], folder: Path) -> None:
    def error(name: str, number: int, column: int, cause: str) -> SourceError:
        place = Location(str(folder / name), number, column + 1)
        return SourceError(place, f"{op.schema.name}: {cause}")

    headers = {path.name for path in (TEMPLATES / "c" / "runtime").glob("*.h")}
    for name, number, text in lines:
        if not text.replace("\t", "").isprintable():
            raise error(name, number, 0, "this line makes a control character; delete it")
        if (found := _INCLUDE.match(text)) and found[1] not in headers:
            advice = '; take yours in with {% include "x.j2" %}'
            raise error(name, number, found.start(1), f"opforge has no header {found[1]}{advice}")
    if not re.search(rf"\b{op.kernel.routine}_run\s*\(", _code(lines)):
        raise error(op.templates[0][0], 1, 0, f"the template must define `{_head(op)}`")


def _with_origins(op: AnalysedOp, lines: Sequence[Line]) -> Iterator[str]:
    """Declared first, and marked with #line, so that a compiler blames the template."""
    scratch = f"static int64_t {op.kernel.routine}_scratch(int threads, {_parameters(op)})"
    has_scratch = re.search(rf"\b{op.kernel.routine}_scratch\s*\(", _code(lines))
    yield f"{_head(op)};"
    yield f"{scratch};" if has_scratch else f"#define {op.kernel.routine}_scratch(...) 0"
    expected, continues = ("", 0), False
    for name, number, text in lines:
        if (name, number) != expected and not continues:
            yield f"#line {number} {c_string(name)}"
            expected = name, number
        yield text
        expected, continues = (expected[0], expected[1] + 1), text.endswith("\\")
    yield from ("", _RESUME)
