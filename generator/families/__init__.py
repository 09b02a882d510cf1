"""Analyses what each family's key says. Besides a Kernel, each adds the checks that keep its
kernel inside its operands, whatever the op's own rules forget."""

from __future__ import annotations

from opforge.core import dtypes
from opforge.core.errors import Mistake, SourceError
from opforge.core.schema import NO_BODY

from ..model import Kernel
from ..ownership import check_ownership
from ..registry.load import Entry
from ..rules.op_rules import OpRules
from .base import Family
from .formulas import analyze_map, analyze_matmul, analyze_reduce
from .moves import analyze_copy, analyze_gather, analyze_scatter
from .nests import analyze_indexed, analyze_scan
from .own import analyze_own
from .window import analyze_window

_FAMILIES = {
    "map": analyze_map,
    "matmul": analyze_matmul,
    "reduce": analyze_reduce,
    "copy": analyze_copy,
    "gather": analyze_gather,
    "scatter": analyze_scatter,
    "window": analyze_window,
    "indexed": analyze_indexed,
    "scan": analyze_scan,
    "own": analyze_own,
}
_WITHOUT_FLOAT8 = ("scatter", "window", "indexed", "scan")


def analyze_family(entry: Entry, rules: OpRules) -> Kernel:
    if "compute" in entry.fields and entry.family == "compose":
        cause = "each step has its own dtype; drop 'compute', and call _to_copy(x, dtype=f32)"
        raise SourceError(entry.fields["compute"].locate(), cause)
    if entry.family in (NO_BODY, "compose"):
        return Kernel()
    if "compute" in entry.fields and entry.family in ("copy", "gather"):
        raise SourceError(
            entry.fields["compute"].locate(), f"{entry.family} computes nothing; drop 'compute'"
        )
    if entry.family in _WITHOUT_FLOAT8 and rules.names_any(dtypes.FLOAT8):
        cause = f"{entry.family} has no float8; cast with _to_copy, in a step of a composed op"
        raise SourceError(entry.family_location, cause)
    try:
        family = Family(entry, rules)
        kernel = _FAMILIES[entry.family](family)
        if kernel.formula is None:
            family.require_real(kernel.operands)
        check_ownership(rules, kernel)
        return kernel
    except Mistake as mistake:
        raise SourceError(entry.family_location, str(mistake)) from None
