"""Keeps a registry's names clear of those that the generated code needs for itself."""

from __future__ import annotations

import keyword
from collections.abc import Set

# Names that the printed Python or C needs for itself.
_RESERVED = frozenset(
    """
    auto bool break case char const continue default do double else enum extern false float for
    goto if inline int long register restrict return short signed sizeof static struct switch true
    typedef typeof union unsigned void volatile while asm alignas alignof constexpr nullptr
    static_assert thread_local linux unix i386 errno strcmp memcpy size_t ptrdiff_t int64_t
    uint64_t int32_t uint8_t INFINITY NAN NULL I math_errhandling args call rt len min max range
    list str math kernel uniforms made_ made_by list_windows reduce_along reduce_across gemm_fma
    """.split()  # noqa: SIM905
)
_RESERVED_PREFIXES = ("of_", "the_", "OF_", "v_", "rule_", "M_", "FP_", "INT", "UINT", "HUGE", "_")
# The variables of the kernel templates.
_TAKEN = frozenset(
    """
    u i j n row rows count start end last streams closure formula results uniforms problem offsets
    fresh whole step tile kernel lanes
    """.split()  # noqa: SIM905
)
_TAKEN_ENDINGS = ("_row", "_line", "_dense", "_buffer", "_total", "_partial", "_kept", "_at")


def safe_name(name: str) -> str:
    """`name`, or something close to it when Python or C has other uses for it."""
    if name.startswith(_RESERVED_PREFIXES):
        return f"my_{name}"
    if name.endswith(("_run", "_scratch")):  # as a routine's functions do
        return f"{name}_"
    looks_like_a_macro = name.isupper() and "_" in name
    return (
        f"{name}_" if looks_like_a_macro or name in _RESERVED or keyword.iskeyword(name) else name
    )


def formula_name(hint: str, used: Set[str]) -> str:
    name = safe_name(hint)
    if name in used or name in _TAKEN or name.endswith(_TAKEN_ENDINGS):
        name += "_"
    while name in used:
        name += str(len(used))
    return name
