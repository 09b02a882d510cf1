"""The end of a translation: a model's results, and the new values of what it changes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from opforge.core import dtypes
from opforge.core.errors import Unsupported
from opforge.core.flow import FROM_DATA
from opforge.core.tensor import Tensor

from .arithmetic import Unknown, size_of
from .graph import Form, Ref
from .stages import Staged
from .translation import Translation


def result_names(paths: Sequence[tuple[Any, ...]]) -> tuple[str, ...]:
    """`out`, or `out_0` and so on, or their keys in a dict."""
    names = tuple("_".join(map(str, path)) for path in paths)
    if all(map(str.isidentifier, names)) and len(set(names)) == len(names):
        return names
    return ("out",) if len(names) == 1 else tuple(f"out_{number}" for number in range(len(names)))


def later(form: Form | None, symbols: Mapping[str, int]) -> Tensor:
    """What stands for a result that comes after a size from data. A number is 0-d."""

    def size(recorded: Any) -> int:
        with contextlib.suppress(Unknown):
            return int(size_of(recorded, symbols))
        return FROM_DATA

    return Tensor.dense([*map(size, form.shape)], form.dtype) if form else Tensor.dense([], "int64")


def last_outputs(refs: Sequence[Ref], mutations: dict[str, Ref], last: Staged) -> list[Tensor]:
    returned = [last.as_tensor(last.values[ref.name]) for ref in refs]
    write_back(last, mutations, returned)
    return returned


def write_back(translation: Translation, mutations: dict[str, Ref], returned: list[Any]) -> None:
    """Copies each new value into its input, once what is still needed of the old ones is safe."""
    values = translation.values
    targets = [values[name] for name in mutations]
    if written := [target.name for target in targets if target.dtype in dtypes.COMPLEX]:
        raise Unsupported(f"the model writes {written[0]}, but no op here writes a complex tensor")

    def safe(value: Any) -> Any:
        return translation.call("clone", value) if any(value is t for t in targets) else value

    returned[:] = map(safe, returned)
    pairs = zip(targets, (values[ref.name] for ref in mutations.values()), strict=True)
    for target, source in [(target, safe(new)) for target, new in pairs if new is not target]:
        translation.call("copy_", target, source)
