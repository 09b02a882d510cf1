"""The user's own function, called with nothing around it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.core.torch_tensors import is_torch_tensor, values_of
from opforge.runner.catalog import load_catalog

from ..adapters.call import Call
from ..adapters.function import Function
from ..implementation import without_numbers
from .library import Library, Setup


class UserFunction(Library):
    version = ""

    def __init__(self, word: str, setup: Setup) -> None:
        self._impl = Function(word)
        self._catalog = load_catalog(setup.registry_path)
        self._lent = contextlib.ExitStack()  # for the life of this process
        np.seterr(all="ignore")

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        op, arguments = self._catalog.resolve(call.name, call.args, call.kwargs)
        arguments = without_numbers(op, arguments)
        self._impl.require(op)
        self._impl.call(op, arguments)  # which says best why a call fails
        args, kwargs = self._lent.enter_context(self._impl.given(op, arguments))
        return [functools.partial(self._impl.function, *args, **kwargs)]

    def exported(self, tensor: Any) -> Any:
        return values_of(tensor.cpu()) if is_torch_tensor(tensor) else np.asarray(tensor)
