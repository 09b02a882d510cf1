"""The ways to call an op, and PyTorch's counterpart of each. All read the very same memory."""

from __future__ import annotations

import ctypes
import functools
import importlib
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import opforge
import opforge.torch
from opforge.checker.adapters.call import Call
from opforge.checker.adapters.sparse_calls import as_fbgemm_takes
from opforge.checker.adapters.torch_calls import as_torch, imported_call, sharing_torch
from opforge.checker.bench.library import Library, Setup
from opforge.checker.bench.torch_peer import Torch
from opforge.core.arrays import Array
from opforge.core.torch_tensors import as_array

INTERFACES = ("call", "torch", "out", "export")
NAMESPACE = "sweep"

Run = Callable[[], Any]


def keep_freed_memory() -> None:
    """opforge pools its results. glibc may return PyTorch's to the system, which then spends up to
    20 times the op's own time on page faults, depending on what was freed before."""
    trim_threshold, mmap_threshold = -1, -3
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(trim_threshold, 1 << 30)
        set_option(mmap_threshold, 32 << 20)


class Peer(Torch):
    """PyTorch's own op."""

    def allocate(self, array: Array) -> Array:
        return as_array(as_torch(self._torch, array))

    def shared(self, value: Any) -> Any:
        share = sharing_torch if isinstance(value, np.ndarray) else as_torch
        return share(self._torch, value)

    def imported(self, call: Call) -> Call:
        return imported_call(as_fbgemm_takes(call), self.shared)

    def buffers(self, results: Sequence[Array]) -> Any:
        """For `out=`, in the layout that PyTorch gives these results."""
        tensors = tuple(self._torch.empty_like(self.shared(result)) for result in results)
        return tensors[0] if len(tensors) == 1 else tensors


class PeerInto(Peer):
    def __init__(self, setup: Setup, out: Any) -> None:
        super().__init__(setup)
        self._out = out

    def spellings(self, call: Call) -> list[Run]:
        packet = getattr(self.overload(call.name), "overloadpacket", None)
        if packet is None:
            return []
        owners = (self._torch, self._torch._C._nn, self._torch._C._linalg)
        functions = [packet, *(getattr(owner, packet.__name__, None) for owner in owners)]
        kwargs = {**call.kwargs, "out": self._out}
        runs = (functools.partial(f, *call.args, **kwargs) for f in functions if f)
        return [run for run in runs if _works(run)]


def _works(run: Run) -> bool:
    try:
        run()
    except (TypeError, RuntimeError):
        return False
    return True


class OnArrays(Library):
    """`opforge.call`, on NumPy arrays."""

    def imported(self, call: Call) -> Call:
        return call

    def spellings(self, call: Call) -> list[Run]:
        return [functools.partial(opforge.call, call.name, *call.args, **call.kwargs)]


class OnTensors(Library):
    """`opforge.torch.call`, with `out=` if that is given."""

    def __init__(self, peer: Peer, out: Any = None) -> None:
        self._peer, self._options = peer, {} if out is None else {"out": out}

    def imported(self, call: Call) -> Call:
        return replace(call, kwargs=call.kwargs | self._options).converted(self._peer.shared)

    def exported(self, tensor: Any) -> Any:
        return as_array(tensor)

    def spellings(self, call: Call) -> list[Run]:
        return [functools.partial(opforge.torch.call, call.name, *call.args, **call.kwargs)]


class Exported(OnTensors):
    """The package of `opforge export --to torch`, built in `folder` unless it is there already."""

    def __init__(self, peer: Peer, ops: list[str], dtypes: list[str], folder: Path) -> None:
        super().__init__(peer)
        done = opforge.export(
            to="torch", output=folder, ops=ops, dtypes=dtypes, namespace=NAMESPACE
        )
        stamp = folder / "build" / "finished"
        if done.written or done.removed or not stamp.exists():
            stamp.unlink(missing_ok=True)
            command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
            subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
            stamp.touch()
        sys.path.insert(0, str(folder / "python"))
        importlib.import_module(f"{NAMESPACE}_ops")
        self.ops = frozenset(ops)

    def spellings(self, call: Call) -> list[Run]:
        function = self._peer.overload(f"{NAMESPACE}::{call.name.partition('::')[2]}")
        return [functools.partial(function, *call.args, **call.kwargs)]
