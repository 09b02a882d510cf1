"""Makes each call in a child process, and says whether it still goes wrong. No opforge is used."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

torch = importlib.import_module("torch")
torch.set_num_threads(1)  # a pool would not survive the fork
aten = torch.ops.aten

REFUSAL = "a refusal"
PATIENCE = 20  # seconds

# The call, and one that gives the right answer; None where it should be refused.
Calls = dict[str, tuple[Callable[[], Any], Callable[[], Any] | None]]


def outcome(call: Callable[[], Any]) -> Any:
    """Its tensors as (dtype, values) pairs, or else what happened, in words."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def child() -> None:
        signal.alarm(PATIENCE)
        try:
            writer.send(_plain(call()))
        except Exception as error:
            writer.send(f"{REFUSAL}: {str(error).strip().splitlines()[0][:100]}")

    process = context.Process(target=child)
    process.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        process.join()
        return f"killed by {signal.Signals(-(process.exitcode or 0)).name}"


def _plain(result: Any) -> list[tuple[str, Any]]:
    tensors = result if isinstance(result, list | tuple) else [result]
    return [(f"{t.dtype}{list(t.shape)}".removeprefix("torch."), t.tolist()) for t in tensors]


def _agree(got: Any, right: Any) -> bool:
    if isinstance(got, list | tuple) and isinstance(right, list | tuple):
        return len(got) == len(right) and all(map(_agree, got, right))
    if isinstance(got, float) and isinstance(right, float):
        return str(got) == str(right) or abs(got - right) <= 0.01 * min(abs(got), abs(right))
    return bool(got == right or (right == REFUSAL and str(got).startswith(REFUSAL)))


def confirm(findings: Mapping[str, Callable[[], tuple[Any, Any]]]) -> None:
    """Each finding gives what happens and what is right. Words on the command line choose some."""
    for name, finding in findings.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            got, right = finding()
            verdict = "NOT SEEN" if _agree(got, right) else "confirmed"
            print(f"{verdict}: {name}\n  got:   {got!s:.200}\n  right: {right!s:.200}", flush=True)


def confirm_calls(calls: Calls) -> None:
    def compared(call: Callable[[], Any], right: Callable[[], Any] | None) -> tuple[Any, Any]:
        return outcome(call), outcome(right) if right else REFUSAL

    confirm({name: functools.partial(compared, *pair) for name, pair in calls.items()})
