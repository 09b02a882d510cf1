"""A few lines can stand for more code than any machine could generate. These limits stop that."""

from __future__ import annotations

from opforge.core.errors import Mistake

MAX_PARTS = 20_000
MAX_DEPTH = 180  # of a printed expression; Python and clang give up near 200
MAX_BLOCKS = 50  # inside each other
MAX_LOOPS = 6
MAX_CALLS = 16  # of defs, inside each other


class Budget:
    """Counts the work of lowering one op, with its defs."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, parts: int = 1) -> None:
        self.spent += parts
        check_size(self.spent)


def check_size(parts: int, depth: int = 0) -> None:
    if parts > MAX_PARTS:
        raise Mistake(f"an entry and its defs may expand to at most {MAX_PARTS:,} parts (a limit)")
    if depth > MAX_DEPTH:
        raise Mistake(f"this expands to more than {MAX_DEPTH} levels (a limit); name its parts")
