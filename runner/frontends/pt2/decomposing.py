"""Has PyTorch rewrite a graph in the ops that we have, in a process of its own and once.

The new graph takes the old one's inputs, weights included, so what is cached holds no weights.
"""

from __future__ import annotations

import hashlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput, Unsupported
from opforge.core.system import cache
from opforge.core.system.progress import tracked
from opforge.core.system.requirements import require_recent
from opforge.core.system.settings import cache_subfolder

from .archive import Archive
from .exported import Exported
from .graph import ExportedGraph, Node, Ref, substituted
from .sizes import Sizes

# Stands for a node that PyTorch does not know, or is not to run: (tensors, numbers, likes, node).
OPAQUE = "opforge_model::opaque"
# These decide what is cached.
REBUILDING_SOURCES = [
    Path(__file__).with_name(f"{name}.py")
    for name in (
        "graph",
        "graph_json",
        "in_torch",
        "precision",
        "subclasses",
        "torch_autocast",
        "torch_calls",
    )
]


@dataclass(frozen=True)
class Request:
    graph: ExportedGraph  # whose outputs are those that the caller gets
    mutations: Mapping[str, Ref]
    sizes: Sizes
    shapes: Mapping[str, tuple[int, ...]]  # to trace with
    kept: frozenset[str]  # the ops that need no decomposing
    writes: Mapping[str, tuple[str, ...]]  # for each custom op, the arguments that it writes


def torch_version() -> bytes | None:
    """The file that names its release and commit, which is read without the seconds that an import
    takes. None if PyTorch is not installed."""
    try:
        spec = importlib.util.find_spec("torch")
        return (
            Path(spec.origin).with_name("version.py").read_bytes() if spec and spec.origin else None
        )
    except (ImportError, OSError, ValueError):
        return None


def decompose(exported: Exported, request: Request) -> Exported:
    """Its `given` are the Refs among the old graph's inputs, in order."""
    digest = hashlib.sha256(exported.archive.read(f"models/{exported.name}.json"))
    options = sorted(request.shapes.items()), sorted(request.kept), sorted(request.writes.items())
    digest.update(repr(options).encode())
    for source in REBUILDING_SOURCES:
        digest.update(source.read_bytes())
    title = exported.archive.name
    contents = _cached(digest.hexdigest(), lambda target: _run_helper(request, target, title))
    inner = Exported(Archive(f"{title}, once decomposed,", contents))
    inner.graph = inner.graph.changed(lambda n: _restored(n, request) if n.op == OPAQUE else n)
    return inner


class NoTorch(Exception):
    pass


def _cached(digest: str, make: Callable[[Path], None]) -> bytes:
    """Each version of PyTorch has its own entry. With no PyTorch, the one used last serves, so that
    a cache can be filled where it is installed and used where it is not."""
    folder, stem = cache_subfolder("models"), f"decomposed-{digest[:24]}"
    if (version := torch_version()) is not None:
        path = folder / f"{stem}{hashlib.sha256(version).hexdigest()[:8]}.pt2"
        return cache.contents(path, make)
    for path in sorted(folder.glob(f"{stem}*.pt2"), key=_last_use, reverse=True):
        if (contents := cache.read(path)) is not None:
            return contents
    raise NoTorch


def _last_use(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:  # it has just been evicted
        return 0


def _run_helper(request: Request, target: Path, title: str) -> None:
    from opforge.core.system.worker import SoleWorker, WorkerError, WorkerLost

    try:
        with SoleWorker(f"{__package__}.in_torch") as worker:
            for job in tracked(["save_decomposed"], "decomposing the model with PyTorch"):
                worker.ask(job, request, target)
    except (WorkerError, WorkerLost, BadInput, Unsupported) as error:
        require_recent("torch")  # the likeliest cause
        if str(error).startswith(("ImportError", "ModuleNotFoundError")):
            raise NoTorch from error
        cause = f"PyTorch could not decompose it into Core ATen: {str(error)[:400]}"
        raise Unsupported(f"{title}: {cause}") from error


def _restored(standin: Node, request: Request) -> Node:
    tensors, numbers, _, number = standin.arguments.values()
    node, tensors, numbers = request.graph.all_nodes[number], iter(tensors), iter(numbers)

    def operand(old: Any) -> Any:
        if not isinstance(old, Ref):
            return old
        return next(tensors if old.name in request.graph.forms else numbers)

    arguments = {name: substituted(value, operand) for name, value in node.arguments.items()}
    made = iter(standin.results)
    results = [next(made) if name in request.graph.forms else None for name in node.results]
    copied = node.copied or written_by(node, request)
    return Node(node.op, arguments, (*results, *made), node.module, copied, origin=node.origin)


def written_by(node: Node, request: Request) -> tuple[str, ...]:
    """The arguments that a custom op's node changes."""
    names = () if node.copied else request.writes.get(node.op, ())
    return tuple(name for name in names if node.arguments.get(name) is not None)
