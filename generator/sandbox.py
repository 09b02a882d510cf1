"""Renders a registry's own templates. It is run as a script, with JSON in and a line of JSON out
for each job, since Jinja's sandbox keeps a template from the machine but not from running away."""

from __future__ import annotations

import contextlib
import difflib
import json
import re
import resource
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import TOKEN_DATA, Token, TokenStream
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

_MAX_POWER_BITS = 1 << 16
_ORIGIN = re.compile(r"\0(\d+) ([^\0\n]*)\0")


class _OutOfTime(BaseException):
    """Jinja would swallow an Exception while it folds constants."""


class _Origins(Extension):
    """Ends each line of text with a note of where it was written."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == TOKEN_DATA:
                *lines, rest = token.value.split("\n")
                noted = (f"{s}\0{n} {stream.name}\0\n" for n, s in enumerate(lines, token.lineno))
                token = token._replace(value="".join(noted) + rest)
            yield token


class _Environment(SandboxedEnvironment):
    """A huge power is refused beforehand, since no timer can interrupt it at its line."""

    intercepted_binops = frozenset({"**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        are_whole = isinstance(left, int) and isinstance(right, int)
        if are_whole and (left.bit_length() - 1) * right > _MAX_POWER_BITS:
            raise OverflowError
        return super().call_binop(context, operator, left, right)


def _stop(*_: object) -> None:
    raise _OutOfTime


def _rendered(job: Mapping[str, Any], limits: Mapping[str, Any]) -> list[tuple[str, int, str]]:
    """Each line's template, its number there, and its text."""
    sources = job["sources"]
    environment = _Environment(
        loader=jinja2.FunctionLoader(lambda n: (sources[n], n, None) if n in sources else None),
        extensions=[_Origins],
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    text = environment.get_template(job["name"]).render(job["variables"])
    if len(text) > limits["bytes"]:
        raise MemoryError
    name, number, lines = job["name"], 0, []
    for line in text.removesuffix("\n").split("\n"):
        origins = [(at, int(n)) for n, at in _ORIGIN.findall(line) if at in sources]
        name, number = origins[-1] if origins else (name, number + 1)
        lines.append((name, number, _ORIGIN.sub("", line)))
    return lines


def _failure(error: BaseException, job: Mapping[str, Any]) -> dict[str, Any]:
    name, line = job["name"], 1
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename in job["sources"]:
            compiled = frame.f_globals.get("__jinja_template__")  # unless Jinja has mapped the line
            name = frame.f_code.co_filename
            line = compiled.get_corresponding_lineno(number) if compiled else number
    cause = f"{type(error).__name__}: {error}"[:300]
    match error:
        case _OutOfTime() | MemoryError() | RecursionError() | OverflowError():
            cause = ""
        case jinja2.TemplateNotFound():
            cause = f"there is no template {error.name!r}; name a .j2 file in the registry's folder"
        case jinja2.TemplateSyntaxError():
            cause = f"{error.message}; put C that has {{{{ or {{% inside {{% raw %}}"
        case jinja2.UndefinedError():
            known = list(job["variables"])
            close = difflib.get_close_matches(str(error).partition(" ")[0].strip("'"), known, 1)
            advice = f"did you mean '{close[0]}'?" if close else f"there are {', '.join(known)}"
            cause = f"{error}; {advice}"
    return {"name": name, "line": line, "cause": cause}


def main() -> None:
    request = json.load(sys.stdin)
    limits = request["limits"]
    with contextlib.suppress(ValueError, OSError):  # a lower one is in force, or macOS has none
        resource.setrlimit(resource.RLIMIT_AS, (limits["memory"], limits["memory"]))
    signal.signal(signal.SIGVTALRM, _stop)
    for job in request["jobs"]:
        # The first timer finds the line. The second kills what Python cannot interrupt.
        signal.setitimer(signal.ITIMER_VIRTUAL, job["seconds"])
        signal.setitimer(signal.ITIMER_PROF, 3 * job["seconds"])
        try:
            answer: dict[str, Any] = {"lines": _rendered(job, limits)}
        except (Exception, _OutOfTime) as error:
            answer = _failure(error, job)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)
        if "cause" in answer:
            return


if __name__ == "__main__":
    main()
