"""Write a tensor op once; run it, checked, on any backend.

report = opforge.check(my_kernel, against=my_reference, examples=[(x, weight, 1e-6)])
y = opforge.call("add.Tensor", a, b, alpha=2)
report = opforge.check("_softmax", impl=my_softmax, valid_only=True)
mine = opforge.load("my_ops.yaml")  # mine.call and mine.check know these ops too
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

_HERE = os.path.dirname(os.path.abspath(__file__))
if not os.path.isdir(os.path.join(_HERE, "_data")):
    # In a checkout, the subpackages are this folder's siblings.
    __path__.append(os.path.dirname(_HERE))

from .core.errors import BadInput, OpError, ToolCrash, Unsupported  # noqa: E402
from .core.system.forking import delaying_fork  # noqa: E402

if TYPE_CHECKING:
    from . import testing as testing
    from .api.caching import cache
    from .api.generating import gen, new
    from .api.health import doctor
    from .api.junit import write_junit
    from .api.observer import Observer
    from .api.ops import Ops
    from .api.pairs import Example
    from .runner.runnable import Runnable
    from .runner.runnable_model import RunnableModel

    _built_in: Ops
    call, run, check = _built_in.call, _built_in.run, _built_in.check  # noqa: F821
    bench, lower, export = _built_in.bench, _built_in.lower, _built_in.export  # noqa: F821
    list_ops, show, survey = _built_in.list_ops, _built_in.show, _built_in.survey  # noqa: F821
    coverage = _built_in.coverage  # noqa: F821

__all__ = ["BadInput", "Observer", "OpError", "ToolCrash", "Unsupported", "load", "program"]
__all__ += ["bench", "call", "check", "export", "list_ops", "lower", "run", "show", "survey"]
__all__ += ["Example", "cache", "coverage", "doctor", "gen", "new", "write_junit"]

# The module in api/ of each name that is no method of Ops.
_MODULES = {"cache": "caching", "doctor": "health", "gen": "generating", "new": "generating"}
_MODULES |= {"Observer": "observer", "write_junit": "junit", "Example": "pairs"}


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
    # Each is made on first use, so that what runs no op need not import NumPy.
    if name == "testing":
        return importlib.import_module(".testing", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'opforge' has no attribute '{name}'")
    module = _MODULES.get(name)
    owner = importlib.import_module(f".api.{module}", __name__) if module else load()
    return globals().setdefault(name, getattr(owner, name))


def __dir__() -> list[str]:
    return [*__all__, "testing"]
