"""What the user says of the arguments: the registry's types, and what must not vary."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from opforge.core.arrays import describe
from opforge.core.errors import BadInput, Location, did_you_mean
from opforge.core.schema import Kind, Param
from opforge.core.spelling import option

from .calls import Call

Place = tuple[str, int]  # a tensor's name, and a dim of it


@dataclass
class Declared:
    names: dict[Place, str] = field(default_factory=dict)  # dims of one name move together
    pinned: set[Place] = field(default_factory=set)
    constant: set[str] = field(default_factory=set)  # numbers, and tensors that keep their values
    starred: dict[str, range] = field(default_factory=dict)  # dims that may be any in number
    params: dict[str, Param] = field(default_factory=dict)  # by the name of a tensor or a number


def read_params(text: str | None) -> list[Param]:
    if text is None:
        return []
    if not isinstance(text, str):
        wanted = "types, such as 'x: Float[*_, D], w: Float[D]'; values go in examples"
        raise BadInput(f"with a reference function, {option('args')} gives {wanted}")
    from opforge.generator.registry.signature import read_signature
    from opforge.generator.registry.source import Snippet

    return list(read_signature(Snippet(text, text, Location(option("args"), 1, 1))))


def declare(example: Call, params: Sequence[Param], fixed: Sequence[str]) -> Declared:
    declared, known = Declared(), [*example.tensors, *example.numbers]
    for param in params:
        names = _within(param.name, known)
        if not names and not param.optional and not isinstance(param.default, int | float | str):
            cause = f"names '{param.name}', but the example has {', '.join(known) or 'nothing'}"
            raise BadInput(f"{option('args')} {cause}")
        for name in names:
            declared.params[name] = param
            if (name in example.tensors) != (param.kind in (Kind.TENSOR, Kind.TENSORS)):
                found = example.tensors.get(name, example.numbers.get(name))
                raise BadInput(f"{option('args')} says {param}, but the example's is {found}")
            if name in example.tensors:
                _declare_tensor(declared, example, name, param)
    for word in fixed:
        _fix(declared, example, word)
    return declared


def _within(argument: str, names: Sequence[str]) -> list[str]:
    return [n for n in names if n == argument or n.startswith((f"{argument}[", f"{argument}."))]


def _declare_tensor(declared: Declared, example: Call, name: str, param: Param) -> None:
    values = example.tensors[name].values
    mismatch = f"{option('args')} says {param}, but the example's is {describe(values)}"
    if values.dtype.name not in param.dtypes:
        raise BadInput(mismatch)
    if param.pattern is None:
        return
    extra = values.ndim - len(param.pattern) + 1
    dims: list[str | int] = []
    for item in param.pattern:
        if str(item).startswith("*"):
            declared.starred[name] = range(len(dims), len(dims) + extra)
            dims += ["_" if item == "*_" else f"{item}{n}" for n in range(extra)]
        else:
            dims.append(item)
    if len(dims) != values.ndim:
        raise BadInput(mismatch)
    for dim, (item, size) in enumerate(zip(dims, values.shape, strict=True)):
        others = (place for place, other in declared.names.items() if other == item)
        wanted = next((example.tensors[n].shape[d] for n, d in others), item)
        if isinstance(wanted, int) and wanted != size:
            raise BadInput(mismatch + f", while {item} is {wanted}" * isinstance(item, str))
        if isinstance(item, int):
            declared.pinned.add((name, dim))
        elif item != "_":
            declared.names[name, dim] = item


def _fix(declared: Declared, example: Call, word: str) -> None:
    """A dim's name from the types, `x.shape`, `x.shape[-1]`, or an argument."""
    known = [*example.tensors, *example.numbers]
    shape = re.fullmatch(r"(.+)\.shape(?:\[(-?\d+)\])?", word)
    if word in declared.names.values():
        declared.pinned |= {place for place, name in declared.names.items() if name == word}
    elif names := _within(shape[1] if shape else word, known):
        declared.constant |= set() if shape else set(names)
        for name in filter(example.tensors.__contains__, names):
            rank = example.tensors[name].values.ndim
            if shape and shape[2] and not -rank <= int(shape[2]) < rank:
                raise BadInput(f"{option('fixed')} names {word}, but {name} has {rank} dims")
            dims = [int(shape[2]) % rank] if shape and shape[2] else range(rank)
            declared.pinned |= {(name, dim) for dim in dims}
    else:
        choices = [*known, *declared.names.values()]
        hint = did_you_mean(word, choices) or f"; it takes {', '.join(choices)} or NAME.shape[DIM]"
        raise BadInput(f"{option('fixed')} does not know '{word}'{hint}")
