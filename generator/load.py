"""Reads a registry's YAML into entries whose fields are still text."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from .errors import Location, SourceError, did_you_mean
from .paths import REGISTRY
from .source import Snippet, read_text

MAX_YAML_DEPTH = 20
_TOO_DEEP = f"YAML may be nested at most {MAX_YAML_DEPTH} deep (a limit)"
FAMILIES = ("map", "copy", "reduce", "gather", "scatter", "window", "matmul", "own")
_TEXT_KEYS = ("doc", "args", "rules", "compute", "sample", "reference")
_OP_NAME = re.compile(r"([A-Za-z_]\w*::)?[A-Za-z_]\w*(\.[A-Za-z_]\w*)?", re.ASCII)


@dataclass(frozen=True)
class Entry:
    name: str  # with its namespace
    location: Location
    text: str
    fields: Mapping[str, Snippet]
    family: str
    family_location: Location
    # A family given as plain text has it under "do"; `copy: []` has nothing.
    family_fields: Mapping[str, Snippet]
    folds: tuple[Mapping[str, Snippet], ...]


@dataclass(frozen=True)
class Registry:
    defs: Snippet | None
    entries: tuple[Entry, ...]


def load(path: Path) -> Registry:
    return _Reader(path).registry()


def read_records(path: Path, keys: Collection[str]) -> list[tuple[Location, dict[str, str]]]:
    """A YAML list of small mappings, each with its place. An empty file is an empty list."""
    reader = _Reader(path)
    root = reader.compose()
    if root is not None and not isinstance(root, yaml.SequenceNode):
        raise reader.error(root, "expected a list, whose items start with '- '")
    records = []
    for node in root.value if root else []:
        fields = reader.mapping(node, "an item", keys).items()
        texts = {key: reader.snippet(value, f"'{key}'").text for key, (_, value) in fields}
        records.append((reader.locate(node.start_mark), texts))
    return records


class _Reader:
    """Works on YAML's node tree: it keeps positions, and guesses no types."""

    def __init__(self, path: Path) -> None:
        self.file = path.name if path == REGISTRY else str(path)
        self.text = read_text(path)

    def registry(self) -> Registry:
        root = self.compose()
        if root is None:
            raise SourceError(Location(self.file, 1, 1), "the registry is empty; it needs 'ops'")
        top = self.mapping(root, "the registry", ("defs", "ops"))
        if "ops" not in top:
            raise self.error(root, "the registry needs 'ops'")
        entries: dict[str, Entry] = {}
        for key, body in self.mapping(top["ops"][1], "'ops'").values():
            entry = self.entry(key, body)
            if entries.setdefault(entry.name, entry) is not entry:
                raise self.error(key, f"{entry.name} is defined twice")
        defs = self.snippet(top["defs"][1], "'defs'") if "defs" in top else None
        return Registry(defs, tuple(entries.values()))

    def compose(self) -> yaml.Node | None:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        try:
            depth = 0
            for event in yaml.parse(self.text, loader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > MAX_YAML_DEPTH:
                    raise SourceError(self.locate(event.start_mark), _TOO_DEEP)
            node: yaml.Node | None = yaml.compose(self.text, loader)
        except yaml.MarkedYAMLError as error:
            place = self.locate(error.problem_mark)
            line = "".join(self.text.split("\n")[place.line - 1 : place.line])
            hint = ""
            if "\t" in line[: place.column]:
                hint = "; indent with spaces, not tabs"
            elif "nesting" in str(error.problem):
                hint = f"; {_TOO_DEEP}"
            elif "mapping values" in str(error.problem):
                hint = "; put text that holds ': ' in quotes"
            raise SourceError(place, f"{error.problem}{hint}") from None
        except yaml.YAMLError as error:
            raise SourceError(Location(self.file, 1, 1), str(error).split("\n")[0]) from None
        return node

    def entry(self, key: yaml.Node, body: yaml.Node) -> Entry:
        written = key.value
        if not _OP_NAME.fullmatch(written):
            raise self.error(key, f"{written!r} is not an op name such as 'acme::scale.Tensor'")
        if written.lower().startswith(("of::", "v::", "rule::")):
            raise self.error(key, f"the namespace of {written} is taken by the C runtime")
        items = self.mapping(body, written, (*_TEXT_KEYS, *FAMILIES, "fold"))
        for required in ("args", "rules"):
            if required not in items:
                raise self.error(key, f"{written}: needs '{required}'")
        families = [name for name in items if name in FAMILIES]
        if len(families) != 1:
            place = items[families[1]][0] if families else key
            raise self.error(place, f"{written}: needs exactly one of {', '.join(FAMILIES)}")
        family_key, family_body = items[families[0]]
        parts: dict[str, yaml.Node]
        if isinstance(family_body, yaml.ScalarNode):
            parts = {"do": family_body}
        elif isinstance(family_body, yaml.SequenceNode) and not family_body.value:
            parts = {}
        else:
            inner = self.mapping(family_body, f"{written}: '{families[0]}'")
            parts = {name: node for name, (_, node) in inner.items()}
        return Entry(
            name=written if "::" in written else f"aten::{written}",
            location=self.locate(key.start_mark),
            text=self.lines_of(key),
            fields={
                name: self.snippet(node, f"{written}: '{name}'")
                for name, (_, node) in items.items()
                if name in _TEXT_KEYS
            },
            family=families[0],
            family_location=self.locate(family_key.start_mark),
            family_fields={
                name: self.snippet(node, f"{written}: '{name}'") for name, node in parts.items()
            },
            folds=self.folds(items["fold"][1], f"{written}: a fold") if "fold" in items else (),
        )

    def folds(self, node: yaml.Node, what: str) -> tuple[dict[str, Snippet], ...]:
        folds = []
        for each in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            parts = self.mapping(each, what, ("after", "when", "to"))
            if "to" not in parts:
                raise self.error(each, f"{what} needs 'to'")
            folds.append({key: self.snippet(value, what) for key, (_, value) in parts.items()})
        return tuple(folds)

    def lines_of(self, key: yaml.Node) -> str:
        """The key's line and the deeper ones that follow it, without the key's indent."""
        indent = key.start_mark.column
        block = re.compile(rf".*(\n+ {{{indent + 1}}}.*)*").match(self.text, key.start_mark.index)
        return (block.group() if block else "").replace("\n" + " " * indent, "\n")

    def mapping(
        self, node: yaml.Node, what: str, known: Collection[str] | None = None
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} must be a mapping of 'key: value' lines")
        items: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, f"{what}: a key must be plain text")
            if key.value in items:
                first = items[key.value][0].start_mark.line + 1
                raise self.error(key, f"{what}: '{key.value}' was already given on line {first}")
            if known is not None and key.value not in known:
                hint = did_you_mean(key.value, known) or f"; the keys are {', '.join(known)}"
                raise self.error(key, f"{what}: unknown key '{key.value}'{hint}")
            items[key.value] = key, value
        return items

    def snippet(self, node: yaml.Node, what: str) -> Snippet:
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, f"{what} must be text; put it in quotes")
        raw = self.text[node.start_mark.index : node.end_mark.index]
        if node.style in ("|", ">"):
            return Snippet(
                node.value,
                raw.partition("\n")[2],
                Location(self.file, node.start_mark.line + 2, 1),
            )
        return Snippet(node.value, raw, self.locate(node.start_mark))

    def locate(self, mark: object) -> Location:
        return Location(self.file, getattr(mark, "line", 0) + 1, getattr(mark, "column", 0) + 1)

    def error(self, node: yaml.Node, cause: str) -> SourceError:
        return SourceError(self.locate(node.start_mark), cause)
