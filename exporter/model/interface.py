"""The parameters of a model's `run` function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.generator.c_interface import parameter_name

from .dims import Dim

_OURS = ("arena", "weights", "bytes")


@dataclass(frozen=True)
class Port:
    """An input or a result."""

    name: str
    role: str  # input, written in place or result
    dtype: str
    shape: Sequence[str]
    most: int  # elements
    example: int  # likewise

    @property
    def base(self) -> str:
        return f"{'OUT' if self.role == 'result' else 'IN'}_{self.name}"

    @property
    def form(self) -> str:
        return f"{self.dtype}[{', '.join(self.shape)}]"

    @property
    def c_type(self) -> str:
        return dtypes.DTYPES[self.dtype].c_type

    @property
    def c_items(self) -> int:
        """In the example. A complex number takes two."""
        return self.example * (2 if self.dtype in dtypes.COMPLEX else 1)

    @property
    def pointer(self) -> str:
        return f"{'const ' if self.role == 'input' else ''}{self.c_type} *"


@dataclass(frozen=True)
class Interface:
    dims: list[Dim]
    ports: list[Port]  # the inputs, then the results

    @property
    def declarations(self) -> list[str]:
        dims = (f"int64_t {dim.name}" for dim in self.dims)
        return ["void *arena", *dims, *(port.pointer + port.name for port in self.ports)]


class Names:
    """Gives each parameter a name that C can take, and that differs from the others in more than
    its case, as it is part of macros too."""

    def __init__(self, library: str) -> None:
        self._library, self._taken = library, set(_OURS)

    def new(self, wanted: str) -> str:
        name = parameter_name(wanted, len(self._taken) - len(_OURS))
        if name.lower().startswith(f"{self._library.lower()}_"):
            name = f"my_{name}"
        while name.lower() in self._taken:
            name += "_"
        self._taken.add(name.lower())
        return name
