"""The source files of fused kernels, in the cache."""

from __future__ import annotations

import hashlib
from pathlib import Path

from opforge.core.expr import Formula
from opforge.core.paths import REGISTRY
from opforge.core.system import cache
from opforge.core.system.settings import cache_subfolder
from opforge.generator.fingerprint import fingerprint


def kernel_key(formula: Formula, compute: str) -> str:
    """The same for two formulas that one kernel serves."""
    reads = [operand.narrow or operand.is_truth for operand in formula.operands]
    return f"{compute} {reads} {[output.narrow for output in formula.outputs]} {formula.steps}"


class FusedSources:
    def __init__(self) -> None:
        self._stamp = ""  # of the generator and the templates
        self._found: dict[str, Path] = {}

    def path(self, template: str, formula: Formula, compute: str) -> Path:
        key = f"{template} {kernel_key(formula, compute)}"
        name = f"fused_{Path(template).stem}"

        def write(folder: Path) -> None:
            from opforge.generator.fused import render_fused  # Jinja is slow to import

            (folder / name).write_text(render_fused(template, formula, compute))

        if key not in self._found:
            self._stamp = self._stamp or fingerprint(REGISTRY)
            digest = hashlib.sha256(f"{self._stamp} {key}".encode()).hexdigest()[:32]
            self._found[key] = cache.folder(cache_subfolder("fused") / digest, write) / name
        return self._found[key]
