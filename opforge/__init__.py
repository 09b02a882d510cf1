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

from .core.errors import BadInput, OpError, ToolCrash, Unsupported  # noqa: E402
from .core.system.forking import delaying_fork  # noqa: E402

if TYPE_CHECKING:
    from .api.ops import Ops
    from .runner.runnable import Runnable
    from .runner.runnable_model import RunnableModel

    _built_in: Ops
    call = _built_in.call  # noqa: F821

__all__ = ["BadInput", "OpError", "ToolCrash", "Unsupported", "call", "load", "program"]


@delaying_fork()
def load(registry: str | os.PathLike[str] | None = None) -> Ops:
    """The ops of a registry file, together with the built-in ones."""
    from .api.ops import Ops
    from .runner.catalog import load_catalog

    return Ops(load_catalog(registry))


@delaying_fork()
def program(
    path: str | os.PathLike[str],
    *,
    backend: str = "cpu",
    fold: bool = True,
    seed: int | None = None,
) -> Runnable | RunnableModel:
    """Reads a `.ops` file or a `.pt2` model. The result is called with its inputs."""
    return load().program(path, backend=backend, fold=fold, seed=seed)


def __getattr__(name: str) -> Any:
    # `call` is made on first use, so that commands which run no op need not import NumPy.
    if name != "call":
        raise AttributeError(f"module 'opforge' has no attribute '{name}'")
    return globals().setdefault("call", load().call)
