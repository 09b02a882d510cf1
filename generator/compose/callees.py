"""The ops that a step may call, and which of them a call means."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from opforge.core.errors import Mistake, did_you_mean

from ..folds import Signatures
from ..model import AnalysedOp


@dataclass(frozen=True)
class Callees:
    caller: str
    signatures: Signatures
    analysed: Callable[[str], AnalysedOp]  # raises Mistake for an op that leads back to the caller

    def overloads(self, name: str) -> list[str]:
        """As in a program, but the caller comes last: `acme::gelu` may call the built-in `gelu`."""
        found = [known for known in self.signatures.entries if name in _spellings(known)]
        found = [known for known in found if known != self.caller] or found
        if len({known.partition("::")[0] for known in found}) > 1:
            choices = " or ".join(known.replace("::", ".") for known in found)
            raise Mistake(f"'{name}' could mean {choices}; name one of them")
        return found

    def has(self, name: str) -> bool:
        return any(name in _spellings(known) for known in self.signatures.entries)

    def unknown(self, name: str, functions: list[str]) -> Mistake:
        known = [spelling for each in self.signatures.entries for spelling in _spellings(each)]
        hint = did_you_mean(name, [*known, *functions]) or "; `opforge list` shows them all"
        return Mistake(f"there is no op '{name}'{hint}")


def is_whole_name(name: str, known: str) -> bool:
    return name in _spellings(known)[:2]


def _spellings(known: str) -> tuple[str, ...]:
    """With or without the namespace, and then the same without the overload."""
    short = known.partition("::")[2]
    return known, short, known.partition(".")[0], short.partition(".")[0]
