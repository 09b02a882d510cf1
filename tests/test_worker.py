"""The worker process that checking, benchmarks, the MLIR tools and decomposing share."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from opforge.core.errors import BadInput, OpError
from opforge.core.system.worker import SoleWorker, WorkerError, WorkerHung, WorkerLost

SERVER = """
import os, subprocess, time
from opforge.core.errors import Location, OpError, SourceError
from opforge.core.system.worker_main import notify

def echo(value):
    print("heard", flush=True)
    return value

def fail(kind):
    raise {"op": OpError("no"), "source": SourceError(Location("f", 1, 2), "no")}[kind]

def leave(status):
    os._exit(status) if status >= 0 else os.kill(os.getpid(), -status)

def stall():
    notify((os.getpid(), subprocess.Popen(["sleep", "1000"]).pid))
    time.sleep(1000)
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    (tmp_path / "toy_server.py").write_text(SERVER)
    monkeypatch.syspath_prepend(tmp_path)
    with SoleWorker("toy_server") as worker:
        yield worker


def assert_all_end(pids):
    def is_running(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        return False

    deadline = time.monotonic() + 60
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_large_message_arrives_whole_and_printing_is_kept_apart(worker):
    data = os.urandom(3_000_000)
    assert worker.ask("echo", data, timeout=100) == data
    assert worker.ask("echo", 1) == 1 and worker.output() == "heard\n"


def test_an_error_keeps_its_kind_and_the_process(worker):
    pid = worker.pid
    with pytest.raises(OpError, match="no"):
        worker.ask("fail", "op")
    with pytest.raises(BadInput, match="f:1:2: no"):
        worker.ask("fail", "source")
    with pytest.raises(WorkerError, match="KeyError: 'other'"):
        worker.ask("fail", "other")
    assert worker.pid == pid and worker.is_alive()


def test_a_server_that_cannot_be_imported_says_so():
    with SoleWorker("no_such_server") as worker, pytest.raises(WorkerError, match="ModuleNotFound"):
        worker.ask("anything")


@pytest.mark.parametrize(("status", "words"), [(7, "exit status 7"), (-signal.SIGSEGV, "SIGSEGV")])
def test_a_crash_is_described_and_costs_one_request(worker, status, words):
    with pytest.raises(WorkerLost, match=words):
        worker.ask("leave", status)
    assert not worker.is_alive() and worker.ask("echo", 2) == 2


def test_a_request_that_cannot_be_pickled_spoils_no_later_one(worker):
    with pytest.raises(TypeError, match="pickle"):
        worker.ask("echo", [bytes(200_000), (x for x in "")])
    assert worker.ask("echo", 3) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc")
def test_a_hang_ends_with_all_that_it_started(worker):
    pids = []
    with pytest.raises(WorkerHung, match=r"no answer in 0\.05 s"):
        worker.ask("stall", on_event=lambda event: pids.extend(event) or 0.05)
    assert len(pids) == 2
    assert_all_end(pids)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's /proc")
def test_killing_the_caller_leaves_no_orphan(tmp_path):
    (tmp_path / "toy_server.py").write_text(SERVER)
    code = """
from opforge.core.system.worker import SoleWorker
SoleWorker("toy_server").ask("stall", on_event=lambda pids: print(*pids, flush=True))
"""
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as caller:
        pids = caller.stdout.readline().split()
        caller.kill()
    assert len(pids) == 2
    assert_all_end([int(pid) for pid in pids])
