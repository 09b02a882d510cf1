"""Every one-line mutant that the edits can make, and a fair sample of them."""

from __future__ import annotations

import hashlib
import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edits import C_CODE, OPS_OF_FILE, REGISTRY_CODE, RULES, TYPES, edited

GROUPS = CATALOGUE, HALVES, USERS = ("catalogue", "16-bit", "users")
FAMILIES = ("map", "reduce", "matmul", "copy", "gather", "window", "scatter", "own", "compose")
Registry = dict[str, Any]


@dataclass(frozen=True)
class Mutant:
    group: str
    kind: str
    edit: str
    place: tuple[str, ...]  # a file under templates/c, or the keys to a text in the registry
    line: int  # counted from 0
    before: str
    after: str
    ops: tuple[str, ...]
    # It stands for a kernel with a path of its own for these: other calls take the sound one.
    dtypes: tuple[str, ...] = ()
    # A pattern and its replacement in the op's generated C, for what a formula cannot say.
    patch: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        """The same for as long as the line is, so that a run can be resumed."""
        identity = (self.place, self.before, self.after, self.dtypes)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:10]

    @property
    def is_in_registry(self) -> bool:
        return self.place[0] in ("ops", "defs")

    @property
    def validities(self) -> list[bool]:
        """Of the calls that are worth making: an invalid one never reaches a kernel."""
        may_refuse = not self.dtypes and (self.is_in_registry or "rules" in self.place[0])
        return [True, False] if may_refuse else [True]

    def applied_to(self, text: str) -> str:
        lines = text.split("\n")
        lines[self.line] = self.after
        return "\n".join(lines)


def sample(mutants: Iterable[Mutant], seed: int) -> dict[str, Iterator[Mutant]]:
    """All of each group, taking each kind in turn, and within it each edit and each place."""
    distinct = list({mutant.name: mutant for mutant in mutants}.values())
    random.Random(seed).shuffle(distinct)
    return {
        group: _in_turn([m for m in distinct if m.group == group], ["kind", "edit", "place"])
        for group in GROUPS
    }


def _in_turn(mutants: list[Mutant], fields: list[str]) -> Iterator[Mutant]:
    if not fields:
        return iter(mutants)
    groups = defaultdict(list)
    for mutant in mutants:
        groups[getattr(mutant, fields[0])].append(mutant)
    rounds = itertools.zip_longest(*(_in_turn(group, fields[1:]) for group in groups.values()))
    return filter(None, itertools.chain.from_iterable(rounds))


def texts_of(keys: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from texts_of((*keys, key), item)


def in_registry(registry: Registry) -> Iterator[Mutant]:
    for op, entry in registry["ops"].items():
        group = USERS if "reference" in entry else CATALOGUE
        for keys, text in texts_of(("ops", op), entry):
            kind = "formula" if keys[2] in FAMILIES else "rule"
            edits = {"rules": RULES, "args": TYPES}.get(keys[2], {})
            for edit, change in edited(text, REGISTRY_CODE if kind == "formula" else edits):
                yield Mutant(group, kind, edit, keys, *change, (op,))
    lines = registry["defs"].split("\n")
    for edit, change in edited(registry["defs"], RULES):
        header = next(line for line in lines[change[0] :: -1] if line.startswith("def "))
        call = re.compile(rf"\b{header[4:].partition('(')[0]}\(")
        users = [op for op, entry in registry["ops"].items() if call.search(entry.get("rules", ""))]
        if users:
            yield Mutant(CATALOGUE, "rule", edit, ("defs",), *change, tuple(users[:2]))


def c_files(root: Path) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """The name and the text of each, with the ops that run it."""
    folder = root / "templates" / "c"
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = path.relative_to(folder).as_posix()
        if name.endswith("_compact.h"):  # which the cpu backend does not build
            continue
        if prefixes := [prefix for prefix in OPS_OF_FILE if name.startswith(prefix)]:
            yield name, path.read_text(), tuple(OPS_OF_FILE[max(prefixes, key=len)])


def in_c(root: Path) -> Iterator[Mutant]:
    for name, text, ops in c_files(root):
        kind = "support" if name.startswith("runtime/") else "template"
        for edit, change in edited(text, C_CODE):
            yield Mutant(CATALOGUE, kind, edit, (name,), *change, ops)
