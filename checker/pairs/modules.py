"""What is particular to a pair of `nn.Module`s."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opforge.core.arrays import Array

from ..adapters.torch_tensors import TorchTensors
from ..adapters.traced_arrays import is_inexact
from ..verdict.compare import same_bits
from . import trees
from .sides import array_of, copied, is_module, state_of

_MOST_PLAIN_ELEMENTS = 1 << 16


def _common(kernel: Any, reference: Any) -> dict[str, tuple[Any, Any]]:
    ours, theirs = state_of(kernel), state_of(reference)
    return {n: (ours[n], x) for n, x in theirs.items() if n in ours and ours[n].shape == x.shape}


def shared_parameters(kernel: Any, reference: Any) -> list[str]:
    pairs = _common(kernel, reference).items()
    return [name for name, both in pairs if all(x.requires_grad for x in both)]


def can_evaluate(kernel: Any, reference: Any) -> bool:
    return is_module(kernel) and is_module(reference) and bool(reference.training)


def _is_same(ours: Any, theirs: Any) -> bool:
    a, b = array_of(ours), array_of(theirs)
    return a is not None and b is not None and same_bits(a, b)


def difference(kernel: Any, reference: Any) -> str | None:
    if is_module(kernel) and is_module(reference) and kernel.training != reference.training:
        return "one module is in training mode, and the other is not"
    for name, both in _common(kernel, reference).items():
        if not _is_same(*both):
            cure = "kernel.load_state_dict(reference.state_dict()) makes them equal"
            return f"the two modules have different values in {name}; {cure}"
    return None


def plain_parameters(kernel: Any, reference: Any) -> dict[str, Array]:
    """Only if the kernel holds no tensor that may have been computed from them."""
    common = _common(kernel, reference)
    if not common or len(common) < len(state_of(kernel)) or _has_other_tensors(kernel):
        return {}
    found = {}
    for name, (ours, theirs) in common.items():
        values = array_of(theirs) if 0 < theirs.numel() <= _MOST_PLAIN_ELEMENTS else None
        if values is None or not is_inexact(values):
            continue
        if _is_same(ours, theirs) and ((values == 0).all() or (values == 1).all()):
            found[name] = values
    return found if copied(kernel) is not kernel else {}


def _has_other_tensors(module: Any) -> bool:
    return any(
        trees.is_tensor(leaf)
        for part in module.modules()
        for name, value in vars(part).items()
        if name not in ("_parameters", "_buffers")
        for leaf in trees.leaves(value, name).values()
    )


def with_values(module: Any, values: Mapping[str, Array]) -> Any:
    module = copied(module)
    for name, tensor in state_of(module).items():
        if name in values:
            tensor.detach().copy_(TorchTensors().tensor(values[name]))
    return module
