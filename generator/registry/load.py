"""Reads a registry's YAML into entries whose fields are still text."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from yaml import Node, ScalarNode, SequenceNode

from opforge.core.errors import BadInput, Location, SourceError
from opforge.core.paths import REGISTRY
from opforge.core.schema import NO_BODY

from . import keys
from .advice import for_key
from .source import Snippet, read_text
from .yaml_file import Items, YamlFile, is_empty

# How the names of the C runtime begin, and Python's special files.
_TAKEN_NAMESPACE = re.compile(r"(of|v|rule|_)(_|::)", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    name: str  # with its namespace
    location: Location
    text: str
    fields: Mapping[str, Snippet]  # with "compose", which may stand beside `own`
    family: str
    family_location: Location
    # A family given as plain text has it under "do"; `copy: []` has nothing.
    family_fields: Mapping[str, Snippet]
    folds: tuple[Mapping[str, Snippet], ...]

    @property
    def body_words(self) -> set[str]:
        """Among them are the names that its body takes from its rules."""
        others = (self.fields[key] for key in ("compute", "compose") if key in self.fields)
        snippets = (*self.family_fields.values(), *others)
        return {word for snippet in snippets for word in re.findall(r"\w+", snippet.text)}


@dataclass(frozen=True)
class Registry:
    defs: Snippet | None
    entries: tuple[Entry, ...]
    extends: Snippet | None = None


def load(path: Path) -> Registry:
    return read_registry(YamlFile(path.name if path == REGISTRY else str(path), read_text(path)))


def field_location(path: Path, op: str, key: str, line: int = 1, column: int = 0) -> Location:
    """For a mistake that shows only when an op runs. Generated files keep no positions."""
    try:
        entry = next(entry for entry in load(path).entries if entry.name == op)
        if key == entry.family and key not in entry.fields:
            return entry.family_location
        return entry.fields[key].locate(line, column)
    except (BadInput, StopIteration, KeyError):  # it has been edited since
        return Location(str(path), 1, 1)


def read_records(path: Path, known: Collection[str]) -> list[tuple[Location, dict[str, str]]]:
    """A YAML list of small mappings, each with its place. An empty file is an empty list."""
    file = YamlFile(str(path), read_text(path))
    if file.root is not None and not isinstance(file.root, SequenceNode):
        raise file.error(file.root, "expected a list, whose items start with '- '")
    records = []
    for node in file.root.value if file.root else []:
        fields = _snippets(file, file.mapping(node, "an item", known), "an item")
        records.append((file.locate(node.start_mark), {k: v.text for k, v in fields.items()}))
    return records


def read_registry(file: YamlFile) -> Registry:
    if file.root is None:
        cause = "the registry is empty; it needs 'ops', which `opforge new NAME` writes"
        raise SourceError(Location(file.name, 1, 1), cause)
    top = file.mapping(file.root, "the registry")
    if "version" in top:  # first, since a newer format may have other keys
        _check_version(file.snippet(top["version"][1], "'version'"))
    for name, (key, value) in top.items():
        if name not in keys.TOP and not re.fullmatch(keys.FREE_KEY, name):
            is_entry = "args" in file.text[value.start_mark.index : value.end_mark.index]
            advice = for_key(name, keys.TOP)
            if is_entry and "did you mean" not in advice:
                advice = "; indent an op's entry under 'ops:'"
            raise file.error(key, f"the registry: unknown key '{name}'{advice}")
    if "ops" not in top:
        raise file.error(file.root, "the registry needs 'ops:', with the entries indented under it")
    entries: dict[str, Entry] = {}
    ops = top["ops"][1]
    for key, body in [] if is_empty(ops) else file.mapping(ops, "'ops'").values():
        entry = _entry(file, key, body)
        if (first := entries.setdefault(entry.name, entry)) is not entry:
            cause = f"{entry.name} was already given on line {first.location.line}; keep one"
            raise file.error(key, cause)
    defs, extends = (
        file.snippet(top[key][1], f"'{key}'") if key in top else None for key in ("defs", "extends")
    )
    return Registry(defs, tuple(entries.values()), extends)


def name_problem(name: str) -> str | None:
    """Why no op can have this name."""
    if len(name) > keys.MAX_NAME_LENGTH:
        return f"an op's name may have at most {keys.MAX_NAME_LENGTH} characters (a limit)"
    if not re.fullmatch(keys.OP_NAME, name):
        advice = "use letters, digits and _, as in 'scale' or 'acme::scale.Tensor'"
        return f"{name!r} is not an op name; {advice}"
    if "::" in name and _TAKEN_NAMESPACE.match(name):
        return f"the namespace of {name} is taken by opforge's own code; choose another"
    return None


def _check_version(given: Snippet) -> None:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", given.text):
        raise SourceError(given.start, f"'version' is the format's; write {keys.VERSION}")
    if float(given.text) > keys.VERSION:
        cause = f"this registry has format version {given.text}, which is newer than version"
        raise SourceError(given.start, f"{cause} {keys.VERSION}; upgrade opforge to read it")


def _entry(file: YamlFile, key: Node, body: Node) -> Entry:
    written = key.value
    if problem := name_problem(written):
        raise file.error(key, problem)
    if is_empty(body) or (written in keys.ENTRY and isinstance(body, ScalarNode)):
        raise file.error(key, f"{written}: an entry's keys are indented under the op's name")
    items = file.mapping(body, written, keys.ENTRY)
    for required, example in keys.REQUIRED.items():
        if required not in items:
            raise file.error(key, f"{written}: needs '{required}', as in `{example}`")
    families = [name for name in items if name in keys.FAMILIES]
    texts = _snippets(file, {k: v for k, v in items.items() if k in keys.TEXTS}, written)
    if "compose" in items:
        texts["compose"] = _family_fields(file, *items["compose"], written)["do"]
        if "own" in items:
            families.remove("compose")
    if len(families) > 1:
        cause = f"has both {families[0]} and {families[1]}; keep one"
        raise file.error(items[families[1]][0], f"{written}: {cause}")
    if "template" in items and families != ["own"]:
        cause = "a template holds a routine, so it goes with `own: routine(out, x)`"
        raise file.error(items["template"][0], f"{written}: {cause}")
    if "trim" in items and ("template" not in items or "compose" in items):
        cause = "a routine decides the length, so 'trim' goes with 'own' and 'template'"
        raise file.error(items["trim"][0], f"{written}: {cause}, and not with 'compose'")
    family_key, family_body = items[families[0]] if families else (key, None)
    return Entry(
        name=(written if "::" in written else f"aten::{written}").removesuffix(".default"),
        location=file.locate(key.start_mark),
        fields=texts,
        family=families[0] if families else NO_BODY,
        family_location=file.locate(family_key.start_mark),
        family_fields=_family_fields(file, family_key, family_body, written) if family_body else {},
        folds=_folds(file, items["fold"][1], f"{written}: a fold") if "fold" in items else (),
        text=file.text_of(key, body),
    )


def _family_fields(file: YamlFile, key: Node, body: Node, op: str) -> dict[str, Snippet]:
    name, family = key.value, keys.FAMILIES[key.value]
    items: Items = {"do": (key, body)}
    if isinstance(body, SequenceNode) and not body.value and name == "copy":
        return {}
    if not isinstance(body, ScalarNode | SequenceNode):
        items = file.mapping(body, f"{op}: {name}", family.every)
    for required in family.required:
        if required not in items or is_empty(items[required][1]):
            cause = f"{name} needs '{required}', as in `{name}: {family.example}`"
            raise file.error(key, f"{op}: {cause}")
    return _snippets(file, items, op)


def _folds(file: YamlFile, node: Node, what: str) -> tuple[dict[str, Snippet], ...]:
    folds = []
    for each in node.value if isinstance(node, SequenceNode) else [node]:
        items = file.mapping(each, what, keys.FOLD)
        if "to" not in items:
            raise file.error(each, f"{what} needs 'to', as in `{{to: x, when: by == 1}}`")
        folds.append(_snippets(file, items, what))
    return tuple(folds)


def _snippets(file: YamlFile, items: Items, what: str) -> dict[str, Snippet]:
    return {
        name: file.snippet(node, f"{what}: '{key.value}'") for name, (key, node) in items.items()
    }
