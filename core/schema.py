"""What the runner knows of an op without reading the registry. Generated files hold these."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, StrEnum

from .dtypes import ALL, FLOAT8

MAX_RANK = 16
MAX_TENSORS = 10_000
MAX_LISTED = 64  # tensors in a list that the steps of a composed op make
NO_BODY = "none"  # the family of an entry that only says which calls are valid
RULES_ALONE = "rules"  # the family of a step that only checks the data of a composed op
HAS_NO_BODY = "its entry has no body, such as 'map'; `check --impl` tests a kernel of yours"
GRADIENT_SUFFIX = "_vjp"  # vector-Jacobian product; many ops are already called `*_backward`
NESTS = ("indexed", "scan")  # the families whose bodies are loop nests
# In the order of their numbers in PyTorch.
MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")


def names_function(sample: str) -> bool:
    """Whether a `sample` is "file.py:function", and not a series of assignments."""
    return re.fullmatch(r"[^=\n]+\.py:\w+", sample) is not None


class Kind(StrEnum):
    """How a value is represented."""

    BOOL = "bool"
    INT = "int"
    FLOAT = "float"
    SCALAR = "Scalar"  # a bool, an int or a float that remembers which
    STR = "str"
    DTYPE = "DType"
    INTS = "int[]"
    TENSOR = "Tensor"
    TENSORS = "Tensor[]"
    FLOATS = "float[]"


class Required(Enum):
    REQUIRED = "required"


REQUIRED = Required.REQUIRED
Default = Required | bool | int | float | str | tuple[int, ...] | None


@dataclass(frozen=True)
class Param:
    """One argument. The fields after `default` say what its type demands."""

    name: str
    kind: Kind
    annotation: str  # as written in the registry
    keyword_only: bool = False
    optional: bool = False  # may be None
    default: Default = REQUIRED  # a dtype's is its name
    mutable: bool = False  # written in place
    dtypes: tuple[str, ...] = ()  # of a tensor, or of each in a list
    pattern: tuple[str | int, ...] | None = None  # dims: 3, "M", "_", "*S" or "*_"
    choices: tuple[str, ...] = ()
    minimum: int | None = None  # of an int, or of each in a list
    axis_of: str | None = None  # the tensor whose dims this names
    length: str | None = None  # an expression; one number is repeated to this length
    per_dim: bool = False  # a list with at most MAX_RANK entries
    one_or_more: bool = False  # a list of any length, for which one number may stand
    truths: bool = False  # a list of bools, which rules see as 0 and 1
    holes: bool = False  # a list of tensors in which an entry may be None
    is_seed: bool = False  # drawn afresh when a call leaves it out
    may_name_float8: bool = False  # of a DType

    @property
    def allowed_dtypes(self) -> tuple[str, ...]:
        """Those that a tensor may have, or that a DType may name."""
        return ALL + FLOAT8 * self.may_name_float8 if self.kind is Kind.DTYPE else self.dtypes

    @property
    def takes_float8(self) -> bool:
        return any(name in self.allowed_dtypes for name in FLOAT8)

    @property
    def takes_one_number(self) -> bool:
        """Whether a number may stand for a one-element list."""
        listed = self.one_or_more or self.length is not None or self.axis_of is not None
        return self.kind is Kind.INTS and listed and not self.truths

    def __str__(self) -> str:
        if self.default is REQUIRED:
            return f"{self.name}: {self.annotation}"
        shown = list(self.default) if isinstance(self.default, tuple) else self.default
        return f"{self.name}: {self.annotation} = {shown!r}"


@dataclass(frozen=True)
class Schema:
    name: str  # with its namespace: "aten::add.Tensor"
    params: tuple[Param, ...]
    results: tuple[str, ...]  # new tensors, or the arguments that are returned
    family: str
    doc: str = ""
    returns_list: bool = False  # the one result is a Tensor[]
    writes_values: bool = True  # false when the results' contents are undefined
    shapes_read_data: bool = False  # the plan, such as a result's shape, may depend on values
    reference: str | None = None  # "file.py:function", relative to the registry
    sample: str | None = None  # hints for drawing calls, "file.py:function", or "python"
    template: str | None = None  # of the registry's own routine, relative to the registry
    # The results whose first dim the kernel shortens. A plan gives the most that it can be.
    trimmed: tuple[str, ...] = ()
    work: str | None = None  # an expression: about how many steps a call takes
    rules: str = ""  # as written
    entry: str = ""  # the registry's text, with what any alias stands for
    # What it returns in PyTorch, if not its results: each is a result or an argument, with the
    # name of the optional argument, if any, without which it is None.
    torch_returns: tuple[tuple[str, str | None], ...] = ()

    @property
    def short_name(self) -> str:
        return self.name.partition("::")[2]

    @property
    def returned_argument(self) -> str | None:
        """The argument that the op writes and returns, if it makes no new result."""
        param = self.param(self.results[0])
        return param.name if param and param.mutable else None

    def param(self, name: str) -> Param | None:
        return next((param for param in self.params if param.name == name), None)

    def __str__(self) -> str:
        words = [str(param) for param in self.params]
        positional = sum(not param.keyword_only for param in self.params)
        if positional < len(words):
            words.insert(positional, "*")
        results = ", ".join(self.results) + ("[]" if self.returns_list else "")
        return f"{self.name}({', '.join(words)}) -> {results}"
