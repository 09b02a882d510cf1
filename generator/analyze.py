"""From a loaded registry to frozen ops."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opforge.core.errors import Mistake, SourceError
from opforge.core.paths import REGISTRY
from opforge.core.schema import NO_BODY, Kind, Schema, names_function

from .compose.body import read_composition
from .compose.callees import Callees
from .families import analyze_family
from .folds import Signatures, read_folds
from .model import AnalysedOp, identifier_of
from .registry import keys
from .registry.load import Entry, Registry, load, read_registry
from .registry.signature import read_signature
from .registry.source import Snippet, read_text
from .registry.template_files import template_sources
from .registry.yaml_file import YamlFile
from .rules import ir
from .rules.budget import MAX_CALLS
from .rules.defs import DefCalls, Definitions, Lowered, read_defs
from .rules.op_rules import OpRules
from .rules.tidy import without_checks, without_unused
from .torch_returns import torch_returns


@dataclass(frozen=True)
class Analysis:
    ops: tuple[AnalysedOp, ...]
    defs: str  # the source of every def that its ops may call


def analyze(path: Path, share: slice = slice(None)) -> Analysis:
    analyser = Analyser(path)
    try:
        ops = [analyser.op(entry.name) for entry in analyser.own[share]]
        for entry in (entry for entry in analyser.own[share] if "backward" in entry.fields):
            analyser.check_backward(entry)
    except _Named as error:
        raise SourceError(error.location, error.cause) from None
    return Analysis(tuple(ops), "\n".join(snippet.text for snippet in analyser.def_sources))


class _Named(SourceError):
    """One that names the entry that it is in."""


class Analyser:
    """Analyses each op once, and when a step first calls it if that is sooner.

    A user's registry may call the built-in defs, but not reuse a built-in op's name."""

    def __init__(self, path: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self.def_sources: list[Snippet] = []
        self._homes: dict[str, tuple[Signatures, Path]] = {}  # what each entry may call, and where
        self._lowered: Lowered = {}
        self._ops: dict[str, AnalysedOp] = {}
        self._callers: list[str] = []
        built_in, self._definitions = _built_in(read_text(REGISTRY))
        self.def_sources += filter(None, [built_in.defs])
        self.add(replace(built_in, defs=None))
        registry = built_in if path == REGISTRY else load(path)
        if registry.extends:
            base = path.parent / registry.extends.text
            if (below := load(base)).extends:
                raise SourceError(registry.extends.start, f"{base} itself extends another")
            self.add(below, base.parent)
        if registry is not built_in:
            self.add(registry, path.parent)
        self.own = registry.entries

    def add(self, registry: Registry, folder: Path = REGISTRY.parent) -> None:
        """Its entries may call each other, and those added before."""
        if registry.defs:
            self._definitions = read_defs(registry.defs, self._definitions)
            self.def_sources.append(registry.defs)
        # Some file systems ignore case.
        taken = {identifier_of(name).lower(): entry for name, entry in self.entries.items()}
        for entry in registry.entries:
            other = taken.setdefault(identifier_of(entry.name).lower(), entry)
            if other is not entry:
                cause = f"{entry.name} clashes with {other.name} at {other.location}"
                raise SourceError(entry.location, f"{cause}; choose another name or namespace")
        self.entries |= {entry.name: entry for entry in registry.entries}
        home = Signatures(self.entries.values()), folder
        self._homes |= {entry.name: home for entry in registry.entries}

    def defs(self) -> DefCalls:
        """For one op."""
        return DefCalls(self._definitions, self._lowered)

    def callees(self, entry: Entry) -> Callees:
        return Callees(entry.name, self._homes[entry.name][0], self.op)

    def op(self, name: str) -> AnalysedOp:
        if name in self._callers:
            circle = " calls ".join([*self._callers[self._callers.index(name) :], name])
            raise Mistake(f"{circle}, and steps have no recursion")
        if len(self._callers) > MAX_CALLS:
            raise Mistake(f"composed ops may be nested at most {MAX_CALLS} deep (a limit)")
        if name not in self._ops:
            self._callers.append(name)
            try:
                self._ops[name] = self._analysed(self.entries[name])
            finally:
                self._callers.pop()
        return self._ops[name]

    def check_backward(self, entry: Entry) -> None:
        """Its steps may call the op itself, so this comes once that has been analysed."""
        from .gradients.overrides import Override

        with _naming(entry):
            gradient = Override(entry, self.defs()).as_entry()
            _analyze_entry(
                gradient, self.defs(), replace(self.callees(entry), caller=gradient.name)
            )

    def _analysed(self, entry: Entry) -> AnalysedOp:
        with _naming(entry):
            op = _analyze_entry(entry, self.defs(), self.callees(entry))
            if "template" in entry.fields:
                sources = template_sources(entry, self._homes[entry.name][1])
                op = replace(op, templates=tuple(sources.items()))
            return op


@contextlib.contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except _Named:
        raise
    except SourceError as error:
        name = entry.name.removeprefix("aten::")
        raise _Named(error.location, f"{name}: {error.cause}") from None
    except Mistake as mistake:
        raise _Named(entry.location, f"{entry.name}: {mistake}") from None
    except RecursionError:
        raise _Named(entry.location, f"{entry.name}: nested too deep (a limit)") from None


@functools.lru_cache(maxsize=1)
def _built_in(text: str) -> tuple[Registry, Definitions]:
    registry = read_registry(YamlFile(REGISTRY.name, text))
    return registry, read_defs(registry.defs, {}) if registry.defs else {}


def _analyze_entry(entry: Entry, defs: DefCalls, callees: Callees) -> AnalysedOp:
    params = read_signature(entry.fields["args"])
    rules = OpRules(defs, entry.fields["args"], params)
    rules.lower_all(entry.fields["rules"], entry.body_words)
    folds = read_folds(entry, rules, callees.signatures)
    fold_reads = tuple(statement for fold in folds for statement in fold.reads)
    fold_rules = without_checks(tuple(rules.builder.statements), fold_reads)
    steps = entry.fields.get("compose")
    composition = read_composition(steps, rules, callees) if steps else None
    kernel = analyze_family(entry, rules)
    blocks = [tuple(rules.builder.statements), rules.data_rules, kernel.copies + kernel.tables]
    checks, data_rules, _ = without_unused(blocks, (value for _, value in kernel.operands))
    operands = tuple(ir.Do(value) for _, value in kernel.operands)
    plans_from_data = rules.reads_data(checks + kernel.tables + operands)
    after_planning = data_rules + kernel.copies + kernel.tables
    _check_scratch(entry, defs, after_planning + (checks if plans_from_data else ()))
    if rules.returned_argument:
        results: tuple[str, ...] = (rules.returned_argument,)
        result_kind = rules.params[rules.returned_argument].kind
    else:
        results = tuple(result.name for result in rules.results)
        result_kind = rules.results[0].value.kind
    schema = Schema(
        name=entry.name,
        params=tuple(params),
        results=results,
        family=entry.family,
        doc=" ".join(entry.fields["doc"].text.split()) if "doc" in entry.fields else "",
        returns_list=result_kind is Kind.TENSORS,
        writes_values=bool(entry.family_fields) or entry.family == NO_BODY,
        shapes_read_data=plans_from_data,
        reference=_reference(entry),
        sample=_sample(entry),
        template=entry.fields["template"].text if "template" in entry.fields else None,
        trimmed=kernel.trimmed,
        work=ast.unparse(entry.fields["work"].expression()) if "work" in entry.fields else None,
        rules=entry.fields["rules"].text.strip(),
        entry=entry.text,
        torch_returns=torch_returns(entry.fields.get("torch_returns"), rules),
    )
    functions = defs.used_by(checks + data_rules + kernel.reads)
    for_folds = defs.used_by(fold_rules + fold_reads)
    fold_functions = tuple(function for function in for_folds if function not in functions)
    return AnalysedOp(
        schema,
        entry.location,
        functions,
        checks,
        data_rules,
        kernel,
        fold_functions,
        fold_rules,
        folds,
        composition=composition,
    )


def _check_scratch(entry: Entry, defs: DefCalls, block: ir.Block) -> None:
    """Scratch is sized by planning, and filled only afterwards."""
    if defs.primitives_in(block) & {"flat", "number"}:
        raise SourceError(
            entry.fields["rules"].locate(),
            "flat() and constant() take scratch: name their results in the rules, outside any "
            "comprehension and before any rule that reads data, and size no result by data",
        )


def _reference(entry: Entry) -> str | None:
    snippet = entry.fields.get("reference")
    if snippet and not (re.fullmatch(keys.REFERENCE, snippet.text) and snippet.text.isprintable()):
        raise SourceError(snippet.locate(), "a reference is written 'file.py:function'")
    return snippet.text if snippet else None


def _sample(entry: Entry) -> str | None:
    snippet = entry.fields.get("sample")
    if snippet and snippet.text != "python" and not names_function(snippet.text):
        for node in snippet.parse().body:
            if not isinstance(node, ast.Assign):
                cause = "a sample is a series of 'name = expression', or 'file.py:function'"
                raise snippet.error(node, cause)
    return snippet.text if snippet else None
