"""The public C header: how an op and its parameters are named and typed there.

An export ships it, and a user's C kernel under test may include it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.errors import BadInput
from opforge.core.schema import Kind, Param, Schema

from .names import safe_name
from .render import new_environment
from .rules.printing import c_string
from .rules.spellings import SPELLINGS

DEFAULT_NAME = "opforge_ops"
_NAMESPACE = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_LONGEST_NAMESPACE = 64
_RESERVED = ("of", "opforge")  # the prefix and the header of the calling convention
# Beyond what `safe_name` knows: C++'s keywords, the C library's lower-case macros, and our locals.
_TAKEN = frozenset(
    """
    alignas alignof and_eq bitand bitor catch char8_t char16_t char32_t co_await co_return co_yield
    compl complex concept const_cast consteval constexpr constinit decltype delete dynamic_cast
    explicit export friend i386 imaginary mutable namespace new noexcept noreturn not_eq nullptr
    operator or_eq private protected public reinterpret_cast requires static_assert static_cast
    stderr stdin stdout template this thread_local throw typeid typename using virtual wchar_t xor
    xor_eq results capacity
    """.split()  # noqa: SIM905
)
_SUFFIXES = ("", "_plan", "_run", "_args", "_pack")  # of the names that the header gives an op


def namespace_problem(namespace: str) -> str | None:
    if not _NAMESPACE.fullmatch(namespace):
        return "it must start with a letter, and hold only ASCII letters, digits and single _"
    if len(namespace) > _LONGEST_NAMESPACE:
        return f"it is longer than {_LONGEST_NAMESPACE} characters (a limit)"
    return "opforge's own names start with that" if namespace.lower() in _RESERVED else None


@dataclass(frozen=True)
class CParam:
    param: Param
    index: int
    name: str
    exported: tuple[str, ...]  # dtypes, for a tensor or a dtype
    plan_reads_data: bool

    @property
    def member(self) -> str:
        return SPELLINGS[self.param.kind].c_member

    @property
    def is_boxed(self) -> bool:
        """Whether it is passed by address only so that NULL can stand for None."""
        return self.param.optional and not SPELLINGS[self.param.kind].c_type.endswith("*")

    @property
    def declaration(self) -> str:
        plain = SPELLINGS[self.param.kind].c_type
        return f"const {plain}*{self.name}" if self.is_boxed else plain + self.name

    @property
    def remarks(self) -> str:
        param = self.param
        remarks = {
            ", ".join(self.exported): bool(self.exported),
            " or ".join(map(repr, param.choices)): bool(param.choices),
            "written in place": param.mutable,
            "each 0 or 1": param.truths,
            "an entry may be of_none()": param.holes,
            "any value; the same seed gives the same numbers": param.is_seed,
            "may be None": param.optional,
        }
        return "; ".join(remark for remark, applies in remarks.items() if applies)

    @property
    def check(self) -> str | None:
        """The statement that refuses a malformed value."""
        kind, value = self.param.kind, f"args[{self.index}].as.{self.member}"
        if kind in (Kind.TENSOR, Kind.TENSORS, Kind.DTYPE):
            routine, given = self.member, f"{value}, {self._options()}"
        elif kind is Kind.SCALAR:
            routine, given = "scalar", f"&{value}"
        elif kind is Kind.STR or self.param.truths:
            routine, given = "truths" if self.param.truths else "text", value
        elif kind in (Kind.INTS, Kind.FLOATS):
            routine, given = "list", f"{value}.items, {value}.count"
        else:
            return None
        return f"of_check_{routine}(call, {c_string(self.param.name)}, {given});"

    def _options(self) -> str:
        param = self.param
        # A dtype that the op never takes is left to its rules, which say what it does take.
        left_out = [name for name in param.allowed_dtypes if name not in self.exported]
        flags = {
            "OF_MAY_BE_COMPLEX": dtypes.COMPLEX[0] in param.dtypes,
            "OF_MAY_BE_FLOAT8": param.takes_float8,
            "OF_IS_WRITTEN": param.mutable,
            "OF_MAY_BE_ABSENT": param.holes,
            "OF_PLAN_READS_DATA": self.plan_reads_data and bool(param.dtypes),
        }
        words = [f"OF_BIT({dtypes.macro(name)})" for name in left_out]
        return " | ".join([*words, *(flag for flag, is_set in flags.items() if is_set)]) or "0"


@dataclass(frozen=True)
class CInterface:
    schema: Schema
    symbol: str
    params: tuple[CParam, ...]

    @property
    def result_count(self) -> int | None:
        """How many tensors it makes. None for a list, whose length the arguments decide."""
        if self.schema.returned_argument:
            return 0
        return None if self.schema.returns_list else len(self.schema.results)


def parameter_name(wanted: str, index: int) -> str:
    """One that C and C++ can take."""
    name = safe_name(wanted) if wanted.isascii() and wanted.isidentifier() else f"argument_{index}"
    looks_taken = name in _TAKEN or re.fullmatch(r"[A-Z0-9]{3,}|.*_t", name)
    return f"{name}_" if looks_taken else name


def interface_of(
    schema: Schema, symbol: str, dtypes_for: Callable[[Param], tuple[str, ...]]
) -> CInterface:
    """`dtypes_for` gives those that a tensor or dtype parameter takes."""
    params: list[CParam] = []
    for index, param in enumerate(schema.params):
        name = parameter_name(param.name, index)
        while name.startswith(symbol) or any(name == p.name for p in params):
            name = f"my_{name}"
        has_dtypes = param.dtypes or param.kind is Kind.DTYPE
        exported = dtypes_for(param) if has_dtypes else ()
        params.append(CParam(param, index, name, exported, schema.shapes_read_data))
    return CInterface(schema, symbol, tuple(params))


def public_header(library: str, interfaces: Sequence[CInterface]) -> bytes:
    owners: dict[str, CInterface] = {}
    for each in interfaces:
        for name in (each.symbol + suffix for suffix in _SUFFIXES):
            if (other := owners.setdefault(name, each)) is not each:
                raise BadInput(
                    f"{other.schema.name} and {each.schema.name} both need the C name {name}"
                )
    template = new_environment().get_template("export/c/header.h.j2")
    return template.render(library=library, interfaces=interfaces).encode()
