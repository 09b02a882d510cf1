"""Answers run.py's requests about one copy of the project, each in a fork that a fault may kill.

`check` makes the calls of the default `opforge check` through the same code, but stops at the first
failure, and saves a fault the start of three Python processes.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import differ
import jinja2
import numpy as np

from opforge.generator import render
from opforge.generator.errors import BadInput, Unsupported
from opforge.generator.generate import generate
from opforge.generator.paths import GENERATED, REGISTRY
from opforge.generator.targets import PYTHON, C
from opforge.runner import references
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog
from opforge.runner.checking.check import DEFAULT_COUNT
from opforge.runner.checking.findings import Status
from opforge.runner.checking.trial import Case, Drawn, Trial, case_of
from opforge.runner.peers import load_peer

# A call has hung after this much CPU time, which a busy machine does not stretch, or wall time.
CPU_SECONDS, WALL_SECONDS = 10, 300
Answer = dict[str, Any]  # a later one updates an earlier one, so that a crash has its call


def gen() -> Iterator[Answer]:
    generate(REGISTRY, GENERATED)
    yield {"status": "passed"}


def check(
    ops: list[str],
    kinds: list[bool],
    against: str | None = None,
    only: Any = None,
    count: int = DEFAULT_COUNT,
) -> Iterator[Answer]:
    catalog = load_catalog()
    trial = Trial(get_backend("cpu"), load_peer(against) if against else None)
    calls = [(op, i, valid) for valid in kinds for i in range(count) for op in ops]
    for name, index, valid in [only] if only else calls:
        op = catalog.op(name)
        yield {"call": [name, index, valid]}
        if only and not valid:
            trial.warm_up(op)
        case = case_of(op, Drawn(0, index, valid), trial.is_foreign(valid))
        finding = trial.attempt(op, case) if isinstance(case, Case) else case
        if finding.status is Status.UNSUPPORTED:
            raise Unsupported(finding.text)
        if finding.failed:
            yield {"status": "failed", "said": f"{name}: {finding.text}"}
            return
    yield {"status": "passed", "call": None}


def record(op: str, valid: bool, path: str) -> Iterator[Answer]:
    for _ in differ.record(load_catalog().op(op), valid, Path(path)):
        yield {}
    yield {"status": "passed"}


def replay(op: str, path: str) -> Iterator[Answer]:
    for found in differ.replay(load_catalog().op(op), Path(path)):
        yield {"status": "failed", "said": found} if found else {}
        if found:
            return
    yield {"status": "passed"}


REQUESTS: dict[str, Callable[..., Iterator[Answer]]] = {
    function.__name__: function for function in (gen, check, record, replay)
}


def _answers(request: str, arguments: list[Any]) -> Iterator[Answer]:
    try:
        yield from REQUESTS[request](*arguments)
    except Unsupported as error:
        yield {"status": "unsupported", "said": str(error)}
    except BadInput as error:
        yield {"status": "failed", "said": str(error)}
    except Exception as error:
        yield {"status": "failed", "said": f"raised {type(error).__name__}: {error}"}


def _in_fork(request: str, arguments: list[Any]) -> Answer:
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.dup2(2, 1)
            for step in _answers(request, arguments):
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                signal.alarm(WALL_SECONDS)
                os.write(writing, json.dumps(step).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writing)
    answer: Answer = {"call": None, "said": ""}
    with open(reading) as steps:
        for line in steps:
            answer |= json.loads(line)
    _, status, usage = os.wait4(pid, 0)
    if "status" not in answer:
        cause = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "exit"
        said = "hung" if cause in ("SIGPROF", "SIGALRM") else f"crashed with {cause}"
        answer |= {"status": "failed", "said": said}
    return answer | {"cpu": usage.ru_utime + usage.ru_stime}


def _work_less() -> None:
    """A fault is generated only for the cpu backend, from templates that are parsed once."""
    plain = render.new_environment()  # with every target's filters
    cache = jinja2.FileSystemBytecodeCache(".")
    render.TARGETS = (PYTHON, C)
    render.new_environment = lambda: plain.overlay(bytecode_cache=cache)
    references.find("")  # imports them all
    gc.freeze()


def main() -> None:
    _work_less()
    np.seterr(all="ignore")
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        if request == "check" and arguments[2:3] == ["torch"]:
            import torch  # noqa: F401  # once, and not in every fork
        print(json.dumps(_in_fork(request, arguments)), flush=True)


if __name__ == "__main__":
    main()
