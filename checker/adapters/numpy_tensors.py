"""Calls a user's function on NumPy arrays. `TorchTensors` does the same with PyTorch's."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opforge.core.arrays import Array, describe
from opforge.core.errors import BadInput

from ..guards import GuardedCopy, poison_for
from .steps import Steps
from .traced_arrays import Traced, is_inexact

GUARD_BYTES = 1 << 14  # a whole block of a kernel that forgot its mask
MOST_GUARDED = 64  # allocations of one call; later ones are only poisoned


class Placed:
    """A tensor between guards, with poison in the gaps of its strides."""

    def __init__(self, source: Array, offset: int) -> None:
        self._copy = GuardedCopy.around(source, GUARD_BYTES + offset * source.itemsize)
        self.tensor: Any = self._copy.array.view()

    def read(self) -> Array:
        return self._copy.array.copy()

    def write(self, values: Array) -> None:
        self._copy.array[...] = values

    def damage(self) -> str | None:
        return self._copy.damage()

    def is_reshaped(self) -> bool:
        return bool(self.tensor.shape != self._copy.array.shape)

    def holds(self, tensor: Any) -> bool:
        """Whether that tensor lies in this one's memory."""
        low, high = byte_bounds(self._copy.memory)
        return isinstance(tensor, np.ndarray) and low <= tensor.ctypes.data < high


Allocations = list[tuple[str, Callable[[], str | None]]]  # what each is, and its damage


class NumpyTensors:
    name, device = "numpy", "cpu"

    def placed(self, source: Array, offset: int = 0) -> Placed:
        return Placed(source, offset)

    def tensor(self, array: Array) -> Any:
        """A copy, in the same order of dims."""
        return array.copy(order="K")

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)

    @contextlib.contextmanager
    def keeping_seeds(self) -> Iterator[None]:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

    def wait(self) -> None:
        """Until the device is idle."""

    @contextlib.contextmanager
    def calling(self, gradients: bool = False) -> Iterator[None]:
        with np.errstate(all="ignore"):
            yield

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        """Around a run whose results will be compared."""
        yield

    def gradients(self, results: Sequence[Any], inputs: Sequence[Any], strided: bool) -> list[Any]:
        raise BadInput("gradients come from autograd, so they need torch tensors")

    @contextlib.contextmanager
    def guarding(self) -> Iterator[Allocations]:
        """What is allocated meanwhile lies between guards, and what is `empty` holds poison."""
        made: Allocations = []
        usual = {name: getattr(np, name) for name in ("empty", "empty_like", "zeros", "zeros_like")}

        def guarded(name: str, *args: Any, **kwargs: Any) -> Any:
            array = usual[name](*args, **kwargs)
            if type(array) is not np.ndarray or array.dtype.hasobject or array.dtype.kind in "SUmM":
                return array
            if name.startswith("empty"):
                array.ravel("K").view(np.uint8)[...] = poison_for(array.dtype)
            if len(made) >= MOST_GUARDED or array.dtype.names or not array.size:
                return array
            copy = GuardedCopy.around(array, GUARD_BYTES)
            made.append((describe(array), copy.damage))
            return copy.array

        vars(np).update({name: functools.partial(guarded, name) for name in usual})
        try:
            yield made
        finally:
            vars(np).update(usual)

    def followed(self, tensor: Any, steps: Steps) -> Any:
        """An argument for a run under `stepping`."""
        return Traced.of(tensor, steps) if is_inexact(tensor) else tensor

    @contextlib.contextmanager
    def stepping(self, steps: Steps, wide: bool) -> Iterator[None]:
        yield

    def is_followed(self, result: Any) -> bool:
        return isinstance(result, Traced) or not is_inexact(result)
