"""A Python callable that is under test, and sending it to a worker."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

TENSORS = ("numpy", "torch")


class NamedFunction(str):
    """A word such as `kernels.py:gelu` that also says which tensors the function takes."""

    tensors = "numpy"


def tensors_of(word: str | None) -> str:
    return word.tensors if isinstance(word, NamedFunction) else "numpy"


class NamedCallable(NamedFunction):
    """A name such as `kernels:gelu` that carries its callable, so that it can go wherever a word
    such as `kernels.py:gelu` names an implementation."""

    _function: Callable[..., Any] | None = None
    pickled: bytes | None = None  # None: it cannot be sent to a worker

    @classmethod
    def of(cls, function: Callable[..., Any]) -> NamedCallable:
        module = getattr(function, "__module__", None) or type(function).__module__
        named = cls(f"{module}:{getattr(function, '__name__', type(function).__name__)}")
        named._function, named.pickled = function, _pickled(function, module)
        return named

    def __getstate__(self) -> dict[str, Any]:
        return {"pickled": self.pickled, "tensors": self.tensors}

    def load(self) -> Callable[..., Any]:
        if self._function is None:
            assert self.pickled is not None
            self._function = pickle.loads(self.pickled)
        return self._function


def _pickled(function: Callable[..., Any], module_name: str) -> bytes | None:
    """The user's own module goes by value where it can: imported afresh, it would lack what was
    set since, and its file may have changed."""
    import cloudpickle  # type: ignore[import-untyped]

    module = sys.modules.get(module_name)
    file = getattr(module, "__file__", None)
    is_by_value = module_name in cloudpickle.list_registry_pickle_by_value()
    if file and not file.startswith((sys.prefix, sys.base_prefix)) and not is_by_value:
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return bytes(cloudpickle.dumps(function))
    with contextlib.suppress(Exception):  # an object's own `__reduce__` may raise anything
        return bytes(cloudpickle.dumps(function))
    return None
