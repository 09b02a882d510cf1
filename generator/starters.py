"""Adds a starter op to a registry, which it makes if need be. Nothing that is there changes."""

from __future__ import annotations

import keyword
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from yaml import MappingNode

from opforge.core.errors import BadInput, did_you_mean
from opforge.core.paths import REGISTRY
from opforge.core.spelling import option
from opforge.core.system.atomic import alone_in, apply_changes

from .generate import is_generated
from .model import identifier_of
from .registry import keys
from .registry.json_schema import SCHEMA_FILE, json_schema
from .registry.load import Entry, load, name_problem, read_registry
from .registry.source import plain_lines, text_as_saved
from .registry.yaml_file import YamlFile
from .render import new_environment

NAMESPACE = "custom"
_EMPTY = f"# yaml-language-server: $schema={SCHEMA_FILE}\nversion: {keys.VERSION}\nops:\n"
_REFERENCE = '''\
"""What {name} must compute. Floats arrive as float64, and are rounded afterwards."""

import numpy as np


'''


@dataclass(frozen=True)
class Started:
    name: str  # with its namespace
    words: tuple[str, ...]  # of a valid call
    created: tuple[Path, ...]
    changed: tuple[Path, ...]


def start_op(name: str, family: str, registry: Path) -> Started:
    if family not in keys.FAMILIES:
        advice = did_you_mean(family, keys.FAMILIES) or f"; there are {', '.join(keys.FAMILIES)}"
        raise BadInput(f"there is no family '{family}'{advice}")
    if problem := name_problem(name):
        raise BadInput(problem)
    if registry.resolve() == REGISTRY:
        raise BadInput(
            f"{registry} holds the built-in ops; name a file of your own with {option('registry')}"
        )
    with alone_in(registry.parent, registry):
        return _start(name.removesuffix(".default"), family, registry)


def _start(name: str, family: str, registry: Path) -> Started:
    text, encoding = text_as_saved(registry) if registry.exists() else ("", "utf-8")
    file = YamlFile(str(registry), plain_lines(text))
    files: dict[Path, bytes] = {}
    if file.root is None:
        text += "\n" * (text[-1:] not in ("", "\n")) + _EMPTY
        file = YamlFile(file.name, plain_lines(text))
        schema = registry.parent / SCHEMA_FILE
        if not os.path.lexists(schema) or is_generated(schema):
            files[schema] = json_schema().encode()
    entries = read_registry(file).entries
    name = _free_name(name, entries)

    function = name.partition("::")[2].replace(".", "_")
    stem = _free_stem([function, identifier_of(name)], registry.parent)
    function += "_" * (keyword.iskeyword(function) or function in ("np", "min", "range"))
    template = new_environment().get_template(f"starters/{family}.j2")
    starter = vars(template.make_module({"function": function, "stem": stem}))
    reference = _REFERENCE.format(name=name) + starter["reference"]
    files[registry.parent / f"{stem}_reference.py"] = reference.encode()
    if "kernel" in starter:
        files[registry.parent / f"{stem}.c.j2"] = starter["kernel"].encode()
    body = f"{starter['entry']}reference: {stem}_reference.py:{function}\n"
    text = _with_entry(text, file, f"{name}:\n{textwrap.indent(body, '  ')}")
    _check_addition(text, file.name, entries)
    files[registry] = text.encode(encoding)

    changed = [path for path in files if path.exists()]
    if protected := [path for path in changed if not os.access(path, os.W_OK)]:
        raise BadInput(f"cannot write {protected[0]}: it is read-only")
    # The registry is last, so it arrives only after the files that it names.
    apply_changes([(path.resolve(), content) for path, content in files.items()])
    created = tuple(path for path in reversed(files) if path not in changed)
    return Started(name, tuple(starter["words"].split()), created, tuple(changed))


def _free_name(name: str, entries: tuple[Entry, ...]) -> str:
    """With the registry's namespace, unless it has one. A bare name must not become ambiguous."""
    namespaces = [entry.name.partition("::")[0] for entry in entries]
    namespace = next((each for each in reversed(namespaces) if each != "aten"), NAMESPACE)
    full = name if "::" in name else f"{namespace}::{name}"
    for other in (*entries, *load(REGISTRY).entries):
        space, _, short = other.name.partition("::")
        is_ambiguous = space != namespace and name.partition(".")[0] == short.partition(".")[0]
        if is_ambiguous or identifier_of(other.name).lower() == identifier_of(full).lower():
            advice = f", or give it a namespace: {full}" if is_ambiguous else ""
            cause = f"{name} clashes with {other.name} at {other.location}"
            raise BadInput(f"{cause}; choose another name{advice}")
    if problem := name_problem(full):
        raise BadInput(problem)
    return full


def _free_stem(stems: list[str], folder: Path) -> str:
    for stem in stems:
        paths = [folder / f"{stem}{ending}" for ending in ("_reference.py", ".c.j2")]
        if not (taken := list(filter(os.path.lexists, paths))):
            return stem
    raise BadInput(f"{taken[0]} already exists; move it, or choose another name")


def _with_entry(text: str, file: YamlFile, entry: str) -> str:
    """After the last entry, at its indent, and with the file's line ends."""
    assert file.root is not None
    key, ops = file.mapping(file.root, "the registry")["ops"]
    has_entries = isinstance(ops, MappingNode)
    if isinstance(ops, MappingNode) and ops.flow_style:
        raise file.error(ops, "an entry cannot be added inside { }; indent them under 'ops:'")
    margin = key.start_mark.column
    indent = ops.value[-1][0].start_mark.column if has_entries else margin + 2
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
    end = key.start_mark.line + 1
    for number, line in enumerate(lines[end:], end + 1):
        if line.strip() and line.startswith(" " * (margin + 1)):
            end = number
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    line_end = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    gap = "\n" * ((not lines[end - 1].endswith(("\r", "\n"))) + has_entries)
    added = (gap + textwrap.indent(entry, " " * indent)).replace("\n", line_end)
    return "".join([*lines[:end], added, *lines[end:]])


def _check_addition(text: str, file: str, before: tuple[Entry, ...]) -> None:
    def meaning(entry: Entry) -> object:
        fields = (*entry.fields.items(), *entry.family_fields.items())
        return entry.name, [(key, snippet.text.strip()) for key, snippet in fields]

    try:
        *after, _ = read_registry(YamlFile(file, plain_lines(text))).entries
        if list(map(meaning, after)) == list(map(meaning, before)):
            return
    except ValueError:  # a SourceError, or no entry at all
        pass
    advice = f"name another with {option('registry')}"
    raise BadInput(f"cannot see where a new entry would go in {file}; {advice}")
