"""From a loaded registry to frozen ops."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Sequence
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
from .registry.source import read_text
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
    """A user's registry may call the built-in defs, but not reuse a built-in op's name."""
    registry = load(path)
    built_in, definitions = (None, {}) if path == REGISTRY else _built_in(read_text(REGISTRY))
    if registry.defs:
        definitions = read_defs(registry.defs, definitions)
    sources = [each.defs for each in (built_in, registry) if each and each.defs]
    # Some file systems ignore case.
    taken = {identifier_of(e.name).lower(): e for e in built_in.entries} if built_in else {}
    for entry in registry.entries:
        other = taken.setdefault(identifier_of(entry.name).lower(), entry)
        if other is not entry:
            cause = f"{entry.name} clashes with {other.name} at {other.location}"
            raise SourceError(entry.location, f"{cause}; choose another name or namespace")
    analyser = _Analyser(definitions, built_in.entries if built_in else (), registry.entries, path)
    try:
        ops = [analyser.op(entry.name) for entry in registry.entries[share]]
    except _Named as error:
        raise SourceError(error.location, error.cause) from None
    return Analysis(tuple(ops), "\n".join(snippet.text for snippet in sources))


class _Named(SourceError):
    """One that names the entry that it is in."""


class _Analyser:
    """Analyses each op once, and when a step first calls it if that is sooner."""

    def __init__(
        self, definitions: Definitions, built_in: Sequence[Entry], own: Sequence[Entry], path: Path
    ) -> None:
        self._definitions, self._folder = definitions, path.parent
        self._built_in, self._all = Signatures(built_in), Signatures([*built_in, *own])
        self._lowered: Lowered = {}
        self._ops: dict[str, AnalysedOp] = {}
        self._callers: list[str] = []

    def op(self, name: str) -> AnalysedOp:
        if name in self._callers:
            circle = " calls ".join([*self._callers[self._callers.index(name) :], name])
            raise Mistake(f"{circle}, and steps have no recursion")
        if len(self._callers) > MAX_CALLS:
            raise Mistake(f"composed ops may be nested at most {MAX_CALLS} deep (a limit)")
        if name not in self._ops:
            self._callers.append(name)
            self._ops[name] = self._analysed(self._all.entries[name])
            self._callers.pop()
        return self._ops[name]

    def _analysed(self, entry: Entry) -> AnalysedOp:
        signatures = self._built_in if entry.name in self._built_in.entries else self._all
        callees = Callees(entry.name, signatures, self.op)
        try:
            op = _analyze_entry(entry, DefCalls(self._definitions, self._lowered), callees)
            if "template" in entry.fields:
                op = replace(op, templates=tuple(template_sources(entry, self._folder).items()))
            return op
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
    rules.lower_all(entry.fields["rules"], _words_of_body(entry))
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


def _words_of_body(entry: Entry) -> set[str]:
    others = (entry.fields[key] for key in ("compute", "compose") if key in entry.fields)
    snippets = (*entry.family_fields.values(), *others)
    return {word for snippet in snippets for word in re.findall(r"\w+", snippet.text)}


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
