"""An entry's steps as a whole: what they deliver, and when they may write."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from opforge.core.errors import Mistake, SourceError
from opforge.core.schema import Kind

from ..model import AnalysedOp, Composition
from ..ownership import Roots
from ..registry.source import Snippet
from ..rules import ir, lists, values
from ..rules.expressions import located
from ..rules.lists import Literal, Seq, Value, unwrapped
from ..rules.op_rules import OpRules
from ..rules.primitives import apply
from ..rules.scope import Scope
from ..rules.tidy import without_checks, without_unused
from .callees import Callees
from .steps import StepReader

MAX_STEPS = 10_000  # with those of the ops that they call


def read_composition(snippet: Snippet, rules: OpRules, callees: Callees) -> Composition:
    """The builder is left as it was, so an `own` body can be read next."""
    for result in rules.results:
        if not result.is_row_major:
            cause = f"steps give row-major results; drop the order of '{result.name}' from new()"
            raise SourceError(snippet.locate(), cause)
    body, scope = snippet.parse().body, rules.scope.within(snippet)
    trial, reader = StepReader(rules, callees), StepReader(rules, callees)
    with rules.builder.block():
        trial.run(body, scope)
    # A refusal must find nothing written, so until the last step that may refuse data, the steps
    # work on copies.
    refusing = [turn for turn, op in enumerate(trial.called) if _refuses_data(op)]
    reader.safe_from = max(refusing, default=0)
    reader.destinations = dict(_destinations(body, rules))
    early = [name for name, turn in trial.first_writes.items() if turn < reader.safe_from]
    before = tuple(rules.builder.statements)
    with rules.builder.block() as steps:
        for name in early:
            if rules.params[name].kind is Kind.TENSORS:
                cause = f"a later step checks data, so assign to '{name}' in place of writing it"
                raise SourceError(snippet.locate(), cause)
            scope = scope.bind(name, reader.copy_of(scope.values[name], name))
        final = reader.run(body, scope)
        roots = Roots(rules, (*before, *steps))
        _deliver(body, rules, reader, final, roots)
    for node, operand in reader.operands:
        _require_written(snippet, node, roots.of(operand), rules)
        for name in roots.of(operand).intersection(early):
            cause = f"the steps write '{name}', so make this view of it here, and not in the rules"
            raise snippet.error(node, cause)
    return _composition(snippet, rules, tuple(steps), reader.called)


def _refuses_data(op: AnalysedOp) -> bool:
    is_composed = op.composition is not None and op.composition.refuses_data
    return bool(op.data_rules) or is_composed


def _last_assignments(body: list[ast.stmt]) -> dict[str, ast.Assign]:
    assignments = [node for node in body if isinstance(node, ast.Assign)]
    return {
        target.id: node
        for node in assignments
        for target in ast.walk(node.targets[0])
        if isinstance(target, ast.Name)
    }


def _destinations(body: list[ast.stmt], rules: OpRules) -> Iterator[tuple[ast.expr, Value]]:
    """The calls whose results are the op's, each with those."""
    last = _last_assignments(body)
    results = {result.name: values.wrap(result.value) for result in rules.results}
    for node in {last[name] for name in results if name in last}:
        target = node.targets[0]
        names = map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target])
        each = [results.get(name) if last.get(name) is node else None for name in names]
        is_list = isinstance(each[0], Seq) and isinstance(target, ast.Name)
        if is_list or not any(isinstance(result, Seq) for result in each):
            for call in _arms(node.value):
                yield call, each[0] if is_list else Literal(tuple(each))


def _arms(node: ast.expr) -> list[ast.expr]:
    return [*_arms(node.body), *_arms(node.orelse)] if isinstance(node, ast.IfExp) else [node]


def _deliver(
    body: list[ast.stmt], rules: OpRules, reader: StepReader, final: Scope, roots: Roots
) -> None:
    """Results first, and then the Mut arguments, whose old values any of them may show."""
    snippet, last = final.snippet, _last_assignments(body)
    targets = {result.name: result.value for result in rules.results}
    for name in targets:
        if name not in last:
            cause = f"no step gives the result '{name}'; write '{name} = op(...)'"
            raise SourceError(snippet.locate(), cause)
    mutable = {name for name, param in rules.params.items() if param.mutable}
    changed = (name for name in rules.params if final.values[name] != rules.scope.values[name])
    targets |= {name: reader.arguments[name] for name in changed if name in mutable}
    if not targets and not reader.first_writes:
        returned = rules.returned_argument
        cause = f"no step changes '{returned}'; write '{returned} = op(...)'"
        raise SourceError(snippet.locate(), cause)
    sources = {}
    for name, target in targets.items():
        value = unwrapped(final.values[name]) if name in mutable else final.values[name]
        with located(final, last.get(name, body[0])):
            seen = _seen_through(rules, name, value, target.kind, roots)
            _require_written(snippet, last.get(name, body[0]), seen, rules)
            sources[name] = reader.copy_of(value) if name in mutable and seen & mutable else value
    for name, target in targets.items():
        _deliver_one(reader, ir.text(name), values.wrap(target), sources[name])


def _seen_through(rules: OpRules, name: str, value: Value, kind: Kind, roots: Roots) -> set[str]:
    """The arguments and results that it may be a view of."""
    builder = rules.builder
    if kind is Kind.TENSOR:
        if isinstance(value, Literal):
            raise Mistake(f"'{name}' is one tensor, but this gives several; write '{name}, _ = '")
        return roots.of(values.convert(builder, value, kind))
    seen: set[str] = set()
    with builder.block():
        values.as_list(value).each(
            builder, lambda item: seen.update(roots.of(values.convert(builder, item, Kind.TENSOR)))
        )
    return seen


def _deliver_one(reader: StepReader, name: ir.Expr, target: Value, source: Value) -> None:
    builder = reader.builder

    def deliver(pair: Value) -> None:
        assert isinstance(pair, tuple)
        sides = (values.convert(builder, side, Kind.TENSOR) for side in pair)
        builder.emit(ir.Do(apply("step_deliver", name, *sides)))

    if isinstance(target, Seq) and isinstance(source, Seq):
        reader.expect(name, target.length(builder), source.length(builder))
        lists.zipped(builder, [target, source]).each(builder, deliver)
    else:
        deliver((target, source))


def _require_written(snippet: Snippet, node: ast.AST, seen: set[str], rules: OpRules) -> None:
    if early := seen & {result.name for result in rules.results}:
        raise snippet.error(node, f"this looks into {min(early)}, which is not yet written")


def _composition(
    snippet: Snippet, rules: OpRules, steps: ir.Block, called: list[AnalysedOp]
) -> Composition:
    defs, statements = rules.defs, tuple(rules.builder.statements)
    size = sum(1 + (op.composition.size if op.composition else 0) for op in called)
    cause = None
    if rules.reads_data(steps):
        cause = "steps cannot read .data; name the value in the rules, before the results"
    elif defs.primitives_in(steps) & {"flat", "number"}:
        cause = "flat() and constant() take scratch; name their results in the rules"
    elif "noise" in defs.primitives_in(without_checks(statements, steps) + steps):
        cause = "steps cannot use noise(); call rand(shape, seed=seed)"
    elif size > MAX_STEPS:
        cause = f"an op may have at most {MAX_STEPS:,} steps, with those of its callees (a limit)"
    if cause:
        raise SourceError(snippet.locate(), cause)
    checks, data_rules, steps = without_unused([statements, rules.data_rules, steps])
    return Composition(
        defs.used_by(checks + data_rules + steps),
        checks,
        steps,
        tuple(dict.fromkeys(op.schema.name for op in called)),
        any(map(_refuses_data, called)),
        size,
    )
