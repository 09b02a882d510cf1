"""A pair of files in KernelBench's layout: `Model`, `get_inputs` and `get_init_inputs` in one,
and `ModelNew` in the other."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from opforge.core.errors import BadInput
from opforge.core.system.user_code import describe_error

from . import trees
from .examples import Example
from .files import attribute, load_file
from .sides import Side, state_of
from .sizes import is_integer

MOST_ELEMENTS = 1 << 20  # of the inputs and the parameters together
_SMALLEST_SCALED = 32  # a smaller integer is more likely a dim or a stride than a size
_FACTORIES = (
    "rand",
    "randn",
    "randint",
    "randperm",
    "zeros",
    "ones",
    "empty",
    "full",
    "arange",
    "eye",
)
Scaling = dict[int, int]  # a size in the files, and the one that takes its place


def _scaled(value: Any, scaling: Scaling) -> Any:
    return trees.rebuilt(value, "", lambda _, x: scaling.get(x, x) if is_integer(x) else x)


@contextlib.contextmanager
def _scaling(torch: Any, scaling: Scaling) -> Iterator[None]:
    """The sizes may be globals or literals, so they are changed where tensors are made."""

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if getattr(func, "__name__", "") in _FACTORIES:
                args, kwargs = _scaled(args, scaling), _scaled(kwargs, scaling)
            return func(*args, **kwargs or {})

    with Mode():
        yield


def _built(
    path: Path, name: str, arguments: list[Any], seed: int, device: str, module: Any = None
) -> Any:
    torch = importlib.import_module("torch")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)  # so that both draw the same weights
        return attribute(module or load_file(path), name)(*arguments).to(device)


def _with_weights(build: Callable[[], Any], build_reference: Callable[[], Any]) -> Any:
    model = build()
    ours, theirs = state_of(model), state_of(build_reference())
    if {n: x.shape for n, x in ours.items()} == {n: x.shape for n, x in theirs.items()}:
        for name, tensor in ours.items():
            tensor.detach().copy_(theirs[name].detach())
    return model


class Problem:
    def __init__(self, kernel: ModuleType, reference: ModuleType) -> None:
        self._torch = importlib.import_module("torch")
        if hasattr(reference, "ModelNew") and not hasattr(kernel, "ModelNew"):
            kernel, reference = reference, kernel
        self._modules = {"ModelNew": kernel, "Model": reference}
        for name, module in (*self._modules.items(), ("get_inputs", reference)):
            if not hasattr(module, name):
                file = Path(str(module.__file__)).name
                cause = f"{file} has no {name}, as a file in KernelBench's layout would"
                raise BadInput(f"{cause}; name a function as {file}:FUNCTION")
        self._get_inputs = attribute(reference, "get_inputs")
        with self._blamed(reference):
            self._arguments = list(getattr(reference, "get_init_inputs", list)())

    @contextlib.contextmanager
    def _blamed(self, module: ModuleType) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            path = Path(str(module.__file__))
            raise BadInput(
                f"{path.name}: {describe_error(error, path, in_one_line=True)}"
            ) from error

    def _hollow(self, scaling: Scaling, runs: bool) -> list[Any] | None:
        """The inputs and the parameters, with no memory. None if they cannot be made, or run."""
        torch = self._torch
        try:
            with torch.device("meta"), torch.no_grad():
                with _scaling(torch, scaling):
                    inputs = self._get_inputs()
                model = self._modules["Model"].Model(*_scaled(self._arguments, scaling))
                if runs:
                    model(*inputs)
        except Exception:
            return None
        return [*filter(trees.is_tensor, trees.leaves(inputs, "").values()), *model.parameters()]

    def scaling(self) -> Scaling:
        """Halves the largest size, for as long as the model is huge and would still run. Sizes
        that the constructor is not given go first, as `ModelNew` may be written for the others."""
        tensors, scaling = self._hollow({}, runs=False), dict[int, int]()
        if tensors is None or sum(x.numel() for x in tensors) <= MOST_ELEMENTS:
            return scaling
        runs = self._hollow({}, runs=True) is not None
        built_in = set(filter(is_integer, trees.leaves(self._arguments, "").values()))
        free: set[int] = {n for x in tensors for n in x.shape if n >= _SMALLEST_SCALED}
        while free and sum(x.numel() for x in tensors) > MOST_ELEMENTS:
            size = max(free, key=lambda n: (scaling.get(n) or n) / (64 if n in built_in else 1))
            now = scaling.get(size, size)
            # Sizes that follow from one another can only shrink together.
            alone = scaling | {size: now // 2}
            together = {n: max(scaling.get(n, n) // 2, 1) for n in free}
            for trial in (alone, scaling | together) if now >= _SMALLEST_SCALED // 2 else ():
                smaller = self._hollow(trial, runs)
                if smaller and sum(x.numel() for x in smaller) < sum(x.numel() for x in tensors):
                    scaling, tensors = trial, smaller
                    break
            else:
                free.remove(size)
        return scaling

    def example(self, scaling: Scaling, seed: int) -> Example:
        torch = self._torch
        with (
            self._blamed(self._modules["Model"]),
            torch.random.fork_rng([]),
            _scaling(torch, scaling),
        ):
            torch.default_generator.manual_seed(seed)
            return Example(*self._get_inputs())

    def sides(self, scaling: Scaling, seed: int, device: str) -> tuple[Side, Side]:
        arguments = _scaled(self._arguments, scaling)
        loaders, built, sources = {}, {}, {}
        for (name, module), role in zip(
            self._modules.items(), ("kernel", "reference"), strict=True
        ):
            path = Path(str(module.__file__))
            loaders[role] = functools.partial(_built, path, name, arguments, seed, device)
            with self._blamed(module):
                built[role] = loaders[role](module)
            made = f"runpy.run_path({str(path)!r})[{name!r}]({', '.join(map(repr, arguments))})"
            made += f".to({device!r})" * (device != "cpu")
            sources[role] = f"torch.manual_seed({seed}); {role} = {made}"
        kernel = _with_weights(lambda: built["kernel"], lambda: built["reference"])
        if state_of(kernel) and state_of(kernel).keys() == state_of(built["reference"]).keys():
            sources["reference"] += "\nkernel.load_state_dict(reference.state_dict())"
        load = functools.partial(_with_weights, loaders["kernel"], loaders["reference"])
        return (
            Side(kernel, "kernel", sources["kernel"], load),
            Side(built["reference"], "reference", sources["reference"], loaders["reference"]),
        )
