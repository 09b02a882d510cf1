"""An op's rules, and which of them a run's refusals came from."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from opforge.core.composed import ComposedOp
from opforge.core.nest import OUTSIDE, arrays_read
from opforge.core.op import OpDef
from opforge.core.schema import NESTS

_VALUE = re.compile(r"(?<!%)%[a-z]")  # in a generated message
_FIELD = re.compile(r"\{[^{}]*\}")  # in a message as written

_rules: WeakKeyDictionary[OpDef, list[Rule]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Rule:
    text: str  # its message, as written in the registry or as its type words it
    pattern: re.Pattern[str]

    def gave(self, refusal: str) -> bool:
        return self.pattern.fullmatch(refusal.partition(": ")[2]) is not None


def unreached_rules(op: OpDef, refusals: Iterable[str]) -> list[str]:
    """The messages of the op's rules, those of its types included, that gave no refusal."""
    seen = set(refusals)
    return [rule.text for rule in rules_of(op) if not any(map(rule.gave, seen))]


def rules_of(op: OpDef) -> list[Rule]:
    """In the order of the generated checks. Limits, and what a family asks of its operands in case
    a rule is missing, are no rules of the op."""
    if op not in _rules:
        written = _messages_in(op.schema.rules) + _messages_in(op.defs)
        found: dict[str, Rule] = {}
        for template, values in _refusals_in(op):
            alike = [message for message in written if _reads_as(message, template)]
            text = max(alike, key=functools.partial(_words_shared, template), default=None)
            if text is None and _is_of_a_type(op, template):
                text = _filled(template, values)
            if text is not None and not text.endswith("(a limit)"):
                found.setdefault(template, Rule(text, re.compile(_pattern(template))))
        _rules[op] = list(found.values())
    return _rules[op]


@functools.lru_cache(maxsize=16)
def _messages_in(source: str) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a stray backslash in a user's message
        tree = ast.parse(source)
    asserts = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    messages = [node.msg for node in sorted(asserts, key=lambda node: node.lineno)]
    return [str(message.value) for message in messages if isinstance(message, ast.Constant)]


def is_by_rules(op: OpDef, refusal: str) -> bool:
    """Otherwise a view, the family or a step was given a misfit. Data that no subscript can take is
    left to a hint."""
    nest = op.body.nest
    strays = any(c.place in refusal and arrays_read(c) for c in (nest.checks if nest else ()))
    is_limit = refusal.endswith("(a limit)")
    return strays or is_limit or any(rule.gave(refusal) for rule in rules_of(op))


def is_worded_by(op: OpDef, refusal: str) -> bool:
    """Otherwise it comes from a limit, or from a view or a family that was given a misfit."""
    cause = refusal.partition(": ")[2]
    for callee in op.callees if isinstance(op, ComposedOp) else ():
        if cause.startswith(f"{callee.schema.short_name}: "):
            return is_worded_by(callee, cause)
    return _any_message(op).fullmatch(cause) is not None


@functools.lru_cache(maxsize=16)
def _any_message(op: OpDef) -> re.Pattern[str]:
    templates = [template for template, _ in _refusals_in(op)]
    templates += [OUTSIDE] if op.schema.family in NESTS else []  # it names the entry's subscript
    return re.compile("|".join(map(_pattern, templates)))


def _pattern(template: str) -> str:
    return ".*".join(re.escape(part.replace("%%", "%")) for part in _VALUE.split(template))


def _refusals_in(op: OpDef) -> Iterator[tuple[str, list[str]]]:
    """Each message of the generated Python checks, with the expressions that it shows."""
    functions = ast.parse(op.sources()["python"].read_bytes()).body
    checks = [f for f in functions if isinstance(f, ast.FunctionDef) and f.name != "folds"]
    calls = [node for f in checks for node in ast.walk(f) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda node: node.lineno):
        match ast.unparse(call.func), call.args:
            case "rt.refusal", [ast.Constant(value=str(template)), *values]:
                yield template, [ast.unparse(value) for value in values]
            case "rt.axis" | "rt.axes" as helper, [ast.Constant(value=str(name)), *_]:
                yield f"{name} %i is out of range: it must be from %i to %i", [name, "low", "high"]
                if helper == "rt.axes":
                    yield f"{name} %l names dim %i twice", [name, "d"]


def _reads_as(message: str, template: str) -> bool:
    """`{x=}` was expanded to a name and a value, and a constant may have become text."""
    parts = (re.escape(part.replace("%", "%%")) for part in _FIELD.split(message))
    return re.fullmatch("(?:%[a-z] )?[^%]*(?:%[a-z])?".join(parts), template) is not None


def _words_shared(template: str, message: str) -> int:
    return len(set(re.findall(r"\w+", template)) & set(re.findall(r"\w+", message)))


def _is_of_a_type(op: OpDef, template: str) -> bool:
    subject = re.match(r"\w*", template)
    is_generic = "the limit is" in template or "but is given" in template  # some subscripts
    return bool(subject and op.schema.param(subject[0])) and not is_generic


def _filled(template: str, values: list[str]) -> str:
    shown = iter(values)
    return _VALUE.sub(lambda _: f"{{{next(shown)}}}", template)
