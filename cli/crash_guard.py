"""Lets `opforge run` outlive a kernel that crashes or hangs."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import typer

from opforge.core.errors import BadInput, Unsupported
from opforge.core.system.channel import Channel, describe_exit, describe_timeout

from .output import print_json, say

_PR_SET_PDEATHSIG = 1
_TIME_TO_TIDY = 1.0  # seconds


class CrashGuard:
    """The command goes on in a child, and tells its parent what to report should it be lost.

    A fork costs a millisecond, where a worker like those of `check` would double the start-up.
    """

    def __init__(self, timeout: float | None, as_json: bool) -> None:
        self._channel: Channel | None = None
        self._state: dict[str, Any] = {}
        if "numpy" in sys.modules:
            return  # called from a program, whose threads and devices might not survive a fork
        reader, writer = os.pipe()
        if child := os.fork():
            os.close(writer)
            raise typer.Exit(_watch(child, Channel(reader), timeout, as_json))
        os.close(reader)
        self._channel = Channel(writer)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt_once)
        if sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def loading(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._during({"loading": name})

    def running(
        self, title: str, identity: dict[str, Any], backend: str, command: str
    ) -> contextlib.AbstractContextManager[None]:
        return self._during({"title": title, **identity, "backend": backend, "command": command})

    def judging(self, started: bool) -> None:
        self._tell({**self._state, "judging": started})

    @contextlib.contextmanager
    def _during(self, state: dict[str, Any]) -> Iterator[None]:
        self._tell(state)
        try:
            yield
        finally:
            self._tell({})

    def _tell(self, state: dict[str, Any]) -> None:
        self._state = state
        if self._channel:
            self._channel.send(state)


def _interrupt_once(*_: object) -> None:
    """Ctrl-C comes from the terminal and again from the parent, while this process tidies up."""
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt


def _interrupt(child: int) -> None:
    os.kill(child, signal.SIGINT)
    deadline = time.monotonic() + _TIME_TO_TIDY
    while not os.waitpid(child, os.WNOHANG)[0]:
        if time.monotonic() > deadline:  # inside a kernel, it does not notice
            os.kill(child, signal.SIGKILL)
        time.sleep(0.01)


def _watch(child: int, channel: Channel, timeout: float | None, as_json: bool) -> int:
    state: dict[str, Any] = {}
    problem = None
    try:
        try:
            while True:
                state = channel.receive(timeout if "command" in state else None)
        except TimeoutError:
            problem = describe_timeout(timeout)
            os.kill(child, signal.SIGKILL)
        except EOFError:
            pass
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except KeyboardInterrupt:
        with contextlib.suppress(ProcessLookupError):
            _interrupt(child)
        raise
    if status >= 0 and not state:
        return status
    _report(state, problem or describe_exit(status), as_json)
    return 1


def _report(state: dict[str, Any], problem: str, as_json: bool) -> None:
    if "loading" in state:
        raise BadInput(f"loading {state['loading']} {problem}")
    if state.pop("judging", False):
        raise Unsupported(f"nothing was compared: the judge {problem}")
    title = state.pop("title", None)
    if as_json:
        print_json({**state, "status": "failed", "problem": problem})
    elif title:
        say(("FAIL", "bad"), f" {title} on {state['backend']}: {problem}")
        say(f"  rerun: {state['command']}")
    else:
        say(("FAIL", "bad"), f" opforge {problem}")
