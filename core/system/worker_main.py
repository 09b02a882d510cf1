"""The far side of worker.py: the fork server, and the loop in which a worker answers requests."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ..errors import BadInput, OpError, Unsupported
from .channel import Channel

FORK = b"fork"
MESSAGE_BYTES = 32

_channel: Channel  # set in a worker


class WorkerError(RuntimeError):
    """A request raised something other than a validation error or Unsupported."""


class Reply(NamedTuple):
    value: Any = None
    error: Exception | None = None


def notify(event: object) -> None:
    """In a worker, tells the caller how far the current request has got."""
    _channel.send(event)


def _reply(compute: Callable[..., Any], *args: Any) -> Reply:
    """An error is made anew, since its own class may not survive pickling."""
    try:
        return Reply(compute(*args))
    except Exception as error:
        for kind in (OpError, BadInput, Unsupported):
            if isinstance(error, kind):
                return Reply(error=kind(str(error)))
        import traceback

        words = f"{type(error).__name__}: {str(error).strip()}"
        unexpected = WorkerError(words.partition("\n")[0])
        unexpected.add_note(traceback.format_exc())
        return Reply(error=unexpected)


def _load(server: str) -> object:
    module_name, _, class_name = server.partition(":")
    module = importlib.import_module(module_name)
    return getattr(module, class_name)() if class_name else module


def work(load: Callable[[], object], channel: int, log: int = 2) -> NoReturn:
    """Answers requests with the functions of what `load` gives."""
    global _channel
    try:
        os.setpgid(0, 0)  # so that its compilers and tools end with it
        for stream in (1, 2):
            os.dup2(log, stream)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # if memory runs out, this is the process to lose
        _channel, loaded = Channel(channel), _reply(load)
        while True:
            request, args = _channel.receive()
            reply = loaded if loaded.error else _reply(getattr(loaded.value, request), *args)
            sys.stdout.flush()
            _channel.send(reply)
    except (EOFError, ConnectionError):  # the caller has gone
        pass
    except Exception:  # such as a request that cannot be unpickled
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def end_worker(pid: int) -> int:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    """It runs no kernel itself, so it has no thread pool or device that a fork would break.

    Asked to fork, it answers with the worker's id; given an id, with that worker's exit status.
    """
    descriptor, server, *preloaded = sys.argv[1:]
    control = socket.socket(fileno=int(descriptor))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for module in preloaded:
        with contextlib.suppress(Exception):  # the worker will say why
            importlib.import_module(module)
    gc.freeze()
    workers: set[int] = set()
    try:
        while True:
            message, files, _, _ = socket.recv_fds(control, MESSAGE_BYTES, 2)
            if not message:
                break
            if message != FORK:
                workers.remove(int(message))
                answer = end_worker(int(message))
            elif answer := os.fork():
                workers.add(answer)
            else:
                control.close()
                work(lambda: _load(server), *files)
            for file in files:
                os.close(file)
            control.sendall(str(answer).encode())
    finally:
        for pid in workers:
            end_worker(pid)
        os._exit(0)
