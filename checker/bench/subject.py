"""A program or model to be timed, as the workers are told of it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.core.arrays import Array
from opforge.runner.catalog import load_catalog

if TYPE_CHECKING:
    from opforge.runner.frontends.pt2.model import Model


@dataclass(frozen=True)
class Subject:
    path: Path
    seed: int
    inputs: dict[str, Array]  # in the program's order
    written: frozenset[str]

    def model(self, registry: str | None) -> Model:
        from opforge.runner.frontends.pt2.model import Model

        return Model(self.path, load_catalog(registry), self.seed)
