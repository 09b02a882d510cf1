"""Answers run.py's requests about one copy of the project, each in a fork that a mutant may kill.

`check` makes the calls of the default `opforge check` through the same code, but stops at the first
failure, and saves a mutant the start of three Python processes.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import differ
import jinja2
import numpy as np

from opforge.checker.cases.valid import accepted_dtypes
from opforge.checker.findings import Status
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.verdict.trial import Case, Generated, Trial, case_of
from opforge.core.errors import BadInput, Unsupported
from opforge.core.paths import GENERATED, REGISTRY
from opforge.generator import render
from opforge.generator.generate import generate
from opforge.generator.targets import GLSL, MLIR, TARGETS, TESTS, TEXTURE
from opforge.runner import references
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog

# A call has hung after this much CPU time, which a busy machine does not stretch, or wall time.
CPU_SECONDS, WALL_SECONDS = 10, 300
Answer = dict[str, Any]  # a later one updates an earlier one, so that a crash has its call


def gen() -> Iterator[Answer]:
    generate(REGISTRY, GENERATED)
    yield {"status": "passed"}


def check(
    ops: list[str], validities: list[bool], dtypes: Sequence[str] = (), only: Any = None
) -> Iterator[Answer]:
    """With `dtypes`, the calls of other dtypes are left out, as they would pass."""
    catalog, trial = load_catalog(), Trial(get_backend("cpu"))
    calls = [(op, i, valid) for valid in validities for i in range(DEFAULT_COUNT) for op in ops]
    made = 0
    for name, index, valid in [only] if only else calls:
        op = catalog.op(name)
        yield {"call": [name, index, valid]}
        if only and not valid:
            trial.warm_up(op)
        case = case_of(op, Generated(0, index, valid), external=False)
        if dtypes and isinstance(case, Case):
            dtype = os.environ[differ.DTYPE_VARIABLE] = differ.dtype_of(op, case.arguments)
            if dtype not in dtypes:
                continue
        made += 1
        finding = trial.attempt(op, case) if isinstance(case, Case) else case
        if finding.status is Status.UNSUPPORTED:
            raise Unsupported(finding.text)
        if finding.failed:
            yield {"status": "failed", "said": f"{name}: {finding.text}"}
            return
    if not made and not any(set(dtypes) & set(accepted_dtypes(catalog.op(name))) for name in ops):
        raise Unsupported(f"no call has {' or '.join(dtypes)}")
    yield {"status": "passed", "call": None}


def record(op: str, valid: bool, dtypes: list[str], path: str) -> Iterator[Answer]:
    for _ in differ.record(load_catalog().op(op), valid, dtypes, Path(path)):
        yield {}
    yield {"status": "passed"}


def replay(op: str, path: str) -> Iterator[Answer]:
    for outcome, said in differ.replay(load_catalog().op(op), Path(path)):
        yield {"outcome": outcome, "said": said}
    yield {"status": "passed"}


REQUESTS: dict[str, Callable[..., Iterator[Answer]]] = {
    function.__name__: function for function in (gen, check, record, replay)
}


def _answers(request: str, arguments: dict[str, Any]) -> Iterator[Answer]:
    try:
        yield from REQUESTS[request](**arguments)
    except Unsupported as error:
        yield {"status": "unsupported", "said": str(error)}
    except BadInput as error:
        yield {"status": "failed", "said": str(error)}
    except Exception as error:
        yield {"status": "failed", "said": f"raised {type(error).__name__}: {error}"}


def _in_fork(request: str, arguments: dict[str, Any]) -> Answer:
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
    """A mutant is generated only for the cpu backend, from templates that are parsed once."""
    plain = render.new_environment()  # with every target's filters
    cache = jinja2.FileSystemBytecodeCache(".")
    render.TARGETS = tuple(each for each in TARGETS if each not in (GLSL, TEXTURE, MLIR, TESTS))
    render.new_environment = lambda: plain.overlay(bytecode_cache=cache)
    references.find("")  # imports them all
    gc.freeze()


def main() -> None:
    _work_less()
    np.seterr(all="ignore")
    for line in sys.stdin:
        request, arguments = json.loads(line)
        print(json.dumps(_in_fork(request, arguments)), flush=True)


if __name__ == "__main__":
    main()
