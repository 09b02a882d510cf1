"""Write a tensor op once; run it, checked, on any backend.

y = opforge.call("add.Tensor", a, b, alpha=2)
mine = opforge.load("my_ops.yaml")  # mine.call(...) knows these ops and the built-in ones
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

_HERE = os.path.dirname(os.path.abspath(__file__))
if not os.path.isdir(os.path.join(_HERE, "_data")):
    # In a checkout, the subpackages are this folder's siblings.
    __path__.append(os.path.dirname(_HERE))

from .generator.errors import BadInput, OpError, ToolCrash, Unsupported  # noqa: E402
from .runner.forking import delaying_fork  # noqa: E402

if TYPE_CHECKING:
    from .runner.catalog import Catalog
    from .runner.models.running import RunnableModel
    from .runner.programs.running import Runnable

    call = Catalog([]).call

__all__ = ["BadInput", "OpError", "ToolCrash", "Unsupported", "call", "load", "program"]


@delaying_fork()
def load(registry: str | os.PathLike[str]) -> Catalog:
    """The ops of a registry file, together with the built-in ones."""
    from .runner.catalog import load_catalog

    return load_catalog(registry)


@delaying_fork()
def program(
    path: str | os.PathLike[str],
    *,
    backend: str = "cpu",
    fold: bool = True,
    seed: int | None = None,
) -> Runnable | RunnableModel:
    """Reads a `.ops` file or a `.pt2` model. The result is called with its inputs."""
    from .runner.catalog import load_catalog

    return load_catalog().program(path, backend=backend, fold=fold, seed=seed)


def __getattr__(name: str) -> Any:
    # `call` is made on first use, so that commands which run no op need not import NumPy.
    if name != "call":
        raise AttributeError(f"module 'opforge' has no attribute '{name}'")
    with delaying_fork():
        from .runner.catalog import load_catalog

        return globals().setdefault("call", load_catalog().call)
