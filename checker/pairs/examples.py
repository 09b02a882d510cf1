"""The user's example calls, taken apart into the tensors and the numbers that may vary."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.core.arrays import Array, is_from_ml_dtypes
from opforge.core.errors import BadInput
from opforge.core.torch_tensors import is_torch_tensor, values_of

from ..adapters.numpy_tensors import NumpyTensors
from ..adapters.torch_tensors import TorchTensors
from . import trees
from .calls import Call, Held


class Example:
    """A call with keyword arguments: `Example(x, dim=-1)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


class Slot:
    """Stands for a tensor. One that was passed twice keeps the name of its first place."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True)
class Form:
    """What all the calls made from one example share."""

    positional: dict[str, Any]  # by the parameter's name
    keywords: dict[str, Any]

    def filled(
        self, tensors: Mapping[str, Any], numbers: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def leaf(name: str, value: Any) -> Any:
            return tensors[value.name] if isinstance(value, Slot) else numbers.get(name, value)

        def each(arguments: dict[str, Any]) -> dict[str, Any]:
            return {name: trees.rebuilt(value, name, leaf) for name, value in arguments.items()}

        return tuple(each(self.positional).values()), each(self.keywords)


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(getattr(function, "forward", function)).parameters)
    except (TypeError, ValueError):  # compiled functions may have no signature
        return {}


def read_examples(given: Any, functions: Sequence[Any]) -> list[Example]:
    """Each is a tuple of arguments, a dict of keywords, an `Example` or a single argument."""
    if trees.is_tensor(given) or isinstance(given, Example | Mapping):
        given = [given]
    if not isinstance(given, Iterable) or not (listed := list(given)):
        raise BadInput("examples must list at least one call, as in examples=[(x, weight, 1e-6)]")
    parameters = next(filter(None, map(parameters_of, functions)), {})
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    needed = sum(p.kind in kinds and p.default is p.empty for p in parameters.values())
    if needed > 1 and trees.is_tensor(listed[0]):  # which cannot be a whole call
        listed = [tuple(listed)]
    return [_as_example(each, parameters) for each in listed]


def _as_example(given: Any, parameters: dict[str, inspect.Parameter]) -> Example:
    def are_keywords(value: Any, after: int) -> bool:
        """A dict may also be one argument."""
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            return False
        rest = list(parameters.values())[after:]
        takes_one = bool(rest) and rest[0].kind is rest[0].POSITIONAL_OR_KEYWORD
        is_needed = takes_one and rest[0].default is rest[0].empty and rest[0].name not in value
        takes_any = not parameters or any(p.kind is p.VAR_KEYWORD for p in rest)
        return not is_needed and (takes_any or set(value) <= {p.name for p in rest})

    if isinstance(given, Example):
        return given
    if are_keywords(given, 0):
        return Example(**given)
    if not isinstance(given, list | tuple) or hasattr(given, "_fields"):
        return Example(given)
    if len(given) == 2 and type(given[0]) is tuple and are_keywords(given[1], len(given[0])):
        return Example(*given[0], **given[1])
    if given and are_keywords(given[-1], len(given) - 1):
        return Example(*given[:-1], **given[-1])
    return Example(*given)


def kind_of(examples: Sequence[Example], device: str | None) -> NumpyTensors:
    values = [v for e in examples for v in trees.leaves([e.args, e.kwargs], "").values()]
    tensors = [value for value in values if trees.is_tensor(value)]
    if not (theirs := [tensor for tensor in tensors if is_torch_tensor(tensor)]):
        if device not in (None, "cpu"):
            raise BadInput(f"NumPy arrays cannot go to the device {device}")
        return NumpyTensors()
    if any(tensor.is_meta for tensor in theirs):
        raise BadInput("an example is on the meta device, and so has no values")
    devices = (str(tensor.device) for tensor in theirs if tensor.device.type != "cpu")
    return TorchTensors(device or next(devices, "cpu"))


def taken_apart(
    example: Example, number: int, names: Sequence[str], kind: NumpyTensors
) -> tuple[Form, Call]:
    """`names` are those of the positional parameters, as far as they are known."""
    tensors: dict[str, Held] = {}
    numbers: dict[str, Any] = {}
    slots: dict[int, Slot] = {}

    def leaf(name: str, value: Any) -> Any:
        if isinstance(value, bool | int | float | str | np.floating | np.integer):
            numbers[name] = value
        elif id(value) not in slots and (array := _array_of(value, kind)) is not None:
            slots[id(value)], tensors[name] = Slot(name), Held.of(array)
        return slots.get(id(value), value)

    spare = (f"arg{position}" for position in range(len(names), len(example.args)))
    positional = dict(zip([*names, *spare], example.args, strict=False))
    form = Form(
        {name: trees.rebuilt(value, name, leaf) for name, value in positional.items()},
        {name: trees.rebuilt(value, name, leaf) for name, value in example.kwargs.items()},
    )
    return form, Call(number, tensors, numbers)


def positional_names(functions: Sequence[Any], example: Example) -> list[str]:
    for parameters in filter(None, map(parameters_of, functions)):
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [name for name, each in parameters.items() if each.kind in kinds]
        if names and not set(names[: len(example.args)]) & set(example.kwargs):
            return names
    return []


def declared_names(names: list[str], declared: list[str], example: Example) -> list[str]:
    """Types may call the arguments otherwise than the functions do, if they list every tensor.
    In a shorter list, an unknown name is a slip, and would narrow the wrong argument."""
    rest = trees.leaves(example.args[len(declared) :], "").values()
    if set(declared) <= {*names, *example.kwargs} or (names and any(map(trees.is_tensor, rest))):
        return names
    return declared + [name for name in names[len(declared) :] if name not in declared]


def _array_of(value: Any, kind: NumpyTensors) -> Array | None:
    """None for what is passed on as it is, such as a sparse tensor or one of another library."""
    if kind.name == "numpy":
        is_plain = isinstance(value, np.ndarray) and not hasattr(value, "mask")
        is_numeric = is_plain and (value.dtype.kind in "biufc" or is_from_ml_dtypes(value.dtype))
        return np.asarray(value) if is_numeric else None
    if not is_torch_tensor(value):
        return None
    if value.device.type == "cpu" != kind.device and not value.ndim:
        return None  # a number that goes with tensors on any device
    try:
        return values_of(value if value.device.type == "cpu" else _on_host(value.detach()))
    except (TypeError, RuntimeError, NotImplementedError):
        return None


def _on_host(tensor: Any) -> Any:
    """With the same strides, of which some may be 0."""
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride(), device="cpu")
    distinct = tuple(slice(None if step else 1) for step in tensor.stride())
    copy[distinct].copy_(tensor[distinct])
    return copy
