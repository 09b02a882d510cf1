"""The process in which one library runs a whole program or model."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph
from opforge.core.system.collector import collector_paused
from opforge.core.system.requirements import require_recent
from opforge.runner.backends import get_backend
from opforge.runner.backends.cpu.prepared import PreparedProgram
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import read_program
from opforge.runner.frontends.pt2 import is_model
from opforge.runner.passes.fold import fold
from opforge.runner.runnable import runner_of

from ..adapters.torch_calls import as_torch, eager_model
from .engines import runtimes
from .engines.table import ENGINES
from .library import OURS, Library, Opforge, Setup
from .subject import Subject
from .torch_peer import Torch

_PROFILED_RUNS = 5
Run = Callable[[Sequence[Any]], Any]  # from a library's own tensors to one, or a sequence


@dataclass(frozen=True)
class ProfileRow:
    ops: str  # that one kernel does, joined by +
    launches: int
    seconds: float


class Server:
    """Its methods are the requests."""

    def start(self, library: str, setup: Setup) -> str:
        self._name, self._setup = library, setup
        if library == "torch":
            require_recent("torch")
        kind: Any = {OURS: Opforge, "torch": Torch}.get(library)
        if engine := ENGINES.get(library):
            engine.require_installed()
            kind = getattr(runtimes, engine.runtime)
        try:
            self._library: Library = kind(setup) if kind else Library()
        except ImportError as error:
            raise Unsupported(f"it cannot be imported: {error}") from error
        return self._library.version if kind else ""

    def load(self, subject: Subject) -> tuple[list[Array], list[Array], float]:
        """Runs it once. Gives the results, the written inputs, and the time to load."""
        start = time.perf_counter()
        self._subject = subject
        self._run = {OURS: self._ours, "torch": self._in_torch}.get(self._name, self._function)()
        seconds = time.perf_counter() - start
        self._inputs = list(map(self._imported, subject.inputs.values()))
        inputs = dict(zip(subject.inputs, self._fresh_inputs(), strict=True))
        results = self._run(list(inputs.values()))
        listed = results if isinstance(results, list | tuple) else [results]
        exported = self._library.exported
        written = [exported(tensor) for name, tensor in inputs.items() if name in subject.written]
        return [exported(each) for each in listed if hasattr(each, "shape")], written, seconds

    def precisions(self) -> Sequence[str]:
        assert isinstance(self._library, runtimes.Runtime)
        return self._library.precisions()

    def load_converted(
        self, subject: Subject, folder: Path, forms: runtimes.Forms, precision: str
    ) -> tuple[list[Array], list[Array], float]:
        """As `load`, in an engine. `forms` are those of our results."""
        assert isinstance(self._library, runtimes.Runtime)
        self._subject, self._inputs = subject, list(subject.inputs.values())
        start = time.perf_counter()
        bound = self._library.bind(folder, self._inputs, forms, precision)
        self._run = lambda inputs: bound()
        seconds, results = time.perf_counter() - start, [*map(np.array, bound())]
        for number, (_, dtype) in enumerate(forms[: len(results)]):
            if dtype in runtimes.HALVES:
                results[number] = results[number].astype(NUMPY_DTYPES[dtype])
        return results, [], seconds

    def time(self, seconds: float) -> float:
        """The fastest of the runs that fit, two at least."""
        times: list[float] = []
        with collector_paused():
            while len(times) < 2 or sum(times) < seconds:
                inputs, start = self._fresh_inputs(), time.perf_counter()
                self._run(inputs)
                times.append(time.perf_counter() - start)
        return min(times)

    def profile(self) -> list[ProfileRow]:
        """Each launch's least time. Empty for a backend that runs a program in one piece."""
        if not isinstance(self._run, PreparedProgram):
            return []
        runs = np.zeros((_PROFILED_RUNS, len(self._run.nodes)))
        for seconds in runs:
            self._run(self._fresh_inputs(), seconds)
        by_title = collections.defaultdict(list)
        for node, least in zip(self._run.nodes, runs.min(0).tolist(), strict=True):
            by_title[node.title].append(least)
        rows = (ProfileRow(title, len(times), sum(times)) for title, times in by_title.items())
        return sorted(rows, key=lambda row: -row.seconds)

    def peak_bytes(self) -> int:
        # On Linux, getrusage starts from the parent's peak.
        with contextlib.suppress(OSError):
            if found := re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text()):
                return int(found[1]) * 1024
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def _imported(self, value: Any) -> Any:
        return as_torch(sys.modules["torch"], value) if self._name == "torch" else value

    def _fresh_inputs(self) -> list[Any]:
        named = zip(self._subject.inputs.items(), self._inputs, strict=True)
        return [
            self._imported(array.copy()) if name in self._subject.written else own
            for (name, array), own in named
        ]

    def _program(self) -> Graph:
        subject, catalog = self._subject, load_catalog(self._setup.registry)
        if not is_model(subject.path):
            return fold(read_program(subject.path, catalog, subject.seed), catalog)[0]
        model = subject.model(self._setup.registry)
        shapes = {name: a.shape for name, a in subject.inputs.items() if name in model.sizes.forms}
        return fold(model.program(shapes).program, model.catalog)[0]

    def _ours(self) -> Run:
        return runner_of(self._program(), get_backend(self._setup.backend))

    def _function(self) -> Run:
        from ..adapters.function import Function

        function = Function(self._name).function
        return lambda inputs: function(*inputs)

    def _in_torch(self) -> Run:
        if not is_model(self._subject.path):
            return self._steps_in_torch(self._program())
        model = self._subject.model(self._setup.registry)
        module = eager_model(sys.modules["torch"], model)
        count = sum(name in model.sizes.forms for name in self._subject.inputs)
        return lambda inputs: module(*inputs[:count])  # it holds the buffers, which come last

    def _steps_in_torch(self, program: Graph) -> Run:
        assert isinstance(self._library, Torch)
        calls = []
        for step, finished in zip(program.steps, program.last_uses(), strict=True):
            if (function := self._library.overload(step.op.schema.name)) is None:
                raise Unsupported(f"it has no {step.op.schema.name}")
            plain = {k: self._imported(v) for k, v in step.arguments.items() if k != "seed"}
            calls.append((function, replace(step, arguments=plain), finished))
        return functools.partial(_run_steps, program, calls)


def _run_steps(program: Graph, calls: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    values = dict(zip(program.inputs, inputs, strict=True))
    for function, step, finished in calls:
        arguments = step.arguments_from(values)
        args = [arguments.pop(p.name) for p in step.op.schema.params if not p.keyword_only]
        made = function(*args, **arguments)
        listed = made if isinstance(made, list | tuple) else [made]
        values.update(zip(step.plan.outputs, listed, strict=False))
        for tensor in finished:
            del values[tensor]
    return [values[tensor] for tensor in program.outputs]
