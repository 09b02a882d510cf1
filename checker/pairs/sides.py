"""The two functions, and calling one of them."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.system.user_code import describe_error
from opforge.core.torch_tensors import is_torch_tensor, values_of

from ..adapters import NamedCallable
from ..adapters.numpy_tensors import NumpyTensors
from ..adapters.traced_arrays import is_inexact
from . import trees
from .calls import Call
from .examples import Form


class Side:
    """`load` gives the function in another process. `source` is Python that defines `name`."""

    def __init__(
        self, function: Any, name: str, source: str, load: Callable[[], Any] | None = None
    ) -> None:
        self.function, self.name, self.source, self._load = function, name, source, load

    @staticmethod
    def of(function: Any, role: str) -> Side:
        """A function that cannot be imported is called by its role in a reproducer."""
        name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
        if not name.isidentifier():
            return Side(function, role, f"# {role} is your {name or type(function).__name__}")
        if module and getattr(sys.modules.get(module), name, None) is function:
            is_script = module == "__main__" or not all(map(str.isidentifier, module.split(".")))
            return Side(function, name, "" if is_script else f"from {module} import {name}")
        return Side(function, role, f"# {role} is your {name}" * (name != role))

    @property
    def label(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def __getstate__(self) -> dict[str, Any]:
        load = self._load
        if load is None:
            if (named := NamedCallable.of(self.function)).pickled is None:
                raise TypeError(f"{self.label} cannot be pickled")
            load = functools.partial(NamedCallable.load, named)
        return {"name": self.name, "source": self.source, "_load": load}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=state["_load"]())

    def describe(self, error: BaseException) -> str:
        code = getattr(getattr(self.function, "forward", self.function), "__code__", None)
        return describe_error(error, Path(getattr(code, "co_filename", "")), in_one_line=True)


@dataclass(frozen=True)
class Pair:
    kernel: Side
    reference: Side
    kind: NumpyTensors
    forms: list[Form]
    rtol: float | None = None
    atol: float | None = None
    mutable: frozenset[str] = frozenset()  # tensors that the kernel may use as it likes


def is_module(function: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(function, torch.nn.Module)


def state_of(function: Any) -> dict[str, Any]:
    if not is_module(function):
        return {}
    return dict(function.named_parameters()) | dict(function.named_buffers())


def copied(function: Any) -> Any:
    """A module that can be changed without changing the user's."""
    with contextlib.suppress(Exception):  # it may hold what cannot be copied
        return copy.deepcopy(function) if is_module(function) else function
    return function


@contextlib.contextmanager
def keeping_buffers(function: Any, names: Any = None) -> Iterator[None]:
    """Every run must start from the same running statistics."""
    buffers = dict(function.named_buffers()) if is_module(function) else {}
    saved = {name: x.clone() for name, x in buffers.items() if names is None or name in names}
    try:
        yield
    finally:
        for name, values in saved.items():
            owner, _, own = name.rpartition(".")
            buffers[name].data = values
            setattr(function.get_submodule(owner), own, buffers[name])


@dataclass
class Answer:
    result: Any
    leaves: dict[str, Any] = field(default_factory=dict)  # with any gradients

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        """Copies of the tensors and the numbers."""
        found = {name: array_of(value) for name, value in self.leaves.items()}
        return {name: array for name, array in found.items() if array is not None}


def array_of(value: Any) -> Array | None:
    if is_torch_tensor(value):
        try:
            return values_of(value.detach().to_dense().cpu()).copy()
        except TypeError:
            raise Unsupported(f"results of {value.dtype} cannot be compared") from None
    if isinstance(value, np.ndarray | np.generic | bool | int | float | complex) or hasattr(
        value, "__array__"
    ):
        array = np.array(value)
        return array if array.dtype.kind in "biu" or is_inexact(array) else None
    return None


def run(
    function: Any,
    pair: Pair,
    call: Call,
    tensors: Mapping[str, Any],
    parameters: Mapping[str, Any],
) -> Answer:
    """With `call.gradients`, also those of the float tensors and of `parameters`."""
    inputs = {}
    if call.gradients:
        floats = (name for name, held in call.tensors.items() if is_inexact(held.values))
        inputs = {name: tensors[name].detach().requires_grad_() for name in floats}
    args, kwargs = pair.forms[call.example].filled({**tensors, **inputs}, call.numbers)
    with pair.kind.calling(call.gradients):
        result = function(*args, **kwargs)
        answer = Answer(result, trees.leaves(result, "out"))
        if call.gradients:
            inputs |= parameters
            strided = any(held.layout for held in call.tensors.values())
            found = pair.kind.gradients([*answer.leaves.values()], [*inputs.values()], strided)
            answer.leaves |= {f"{name}.grad": x for name, x in zip(inputs, found, strict=True)}
    return answer
