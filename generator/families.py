"""Analyses what each family's key says. Besides a Kernel, each adds the checks that keep its
kernel inside its operands, whatever the op's own rules forget."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from .errors import SourceError, did_you_mean
from .formula import Formula, Load, Operand, Uniform, parts_of
from .formula_reader import FormulaReader
from .load import Entry
from .model import Kernel
from .ownership import check_moves
from .paths import TEMPLATES
from .rules import ir, lists, values
from .rules.expressions import located
from .rules.functions import call_builtin
from .rules.lists import Literal, Maybe, Mistake, Seq, Value
from .rules.op_rules import OpRules
from .rules.primitives import apply, minus, negate
from .schema import Kind

MAX_OPERANDS = 12  # OF_MAX_OPERANDS in loops.h


class _Family:
    def __init__(self, entry: Entry, rules: OpRules) -> None:
        self.entry = entry
        self.rules = rules
        self.builder = rules.builder

    def error(self, cause: str) -> SourceError:
        return SourceError(self.entry.family_location, cause)

    def expect(self, *keys: str) -> None:
        family = self.entry.family
        for key, snippet in self.entry.family_fields.items():
            if key not in keys:
                hint = did_you_mean(key, keys) or f"; its keys are {', '.join(keys)}"
                raise SourceError(snippet.locate(), f"{family} has no key '{key}'{hint}")
        for key in keys:
            if key not in self.entry.family_fields:
                raise self.error(f"{family} needs '{key}'")

    def field(self, key: str, convert: Callable[[Value], Value] = lambda value: value) -> Value:
        snippet = self.entry.family_fields.get(key) or self.entry.fields[key]
        node, scope = snippet.expression(), self.rules.scope.within(snippet)
        with located(scope, node):
            return convert(self.rules.lower(node, scope, _VARIABLE_NAMES.get(key, key)))

    def typed(self, key: str, kind: Kind) -> ir.Expr:
        value = self.field(key, lambda value: values.convert(self.builder, value, kind))
        return self.builder.let(_VARIABLE_NAMES.get(key, key), values.as_expr(self.builder, value))

    def do(self, primitive: str, *args: ir.Expr) -> None:
        self.builder.emit(ir.Do(apply(primitive, *args)))

    def require_shape(self, name: str, tensor: ir.Expr, shape: ir.Expr) -> None:
        with self.builder.when(negate(apply("same_ints", apply("shape", tensor), shape))):
            self.builder.emit(ir.Refuse((f"{name} is ", tensor, ", but must have shape ", shape)))

    def compute_in(self, natural: Callable[[], ir.Expr], needs_float: bool = False) -> ir.Expr:
        dtype = self.typed("compute", Kind.DTYPE) if "compute" in self.entry.fields else natural()
        dtype = self.builder.let("dtype", dtype)
        self.do("compute_in", dtype, ir.Const(needs_float, Kind.BOOL))
        return dtype

    def formula(self) -> tuple[Formula, FormulaReader]:
        reader = FormulaReader(self.rules, self.entry.family, self.entry.family_fields["do"])
        formula = reader.read()
        if len(formula.operands) + len(formula.outputs) > MAX_OPERANDS:
            raise self.error(f"a formula may use at most {MAX_OPERANDS} tensors (a limit)")
        return formula, reader

    def formula_dtype(self, formula: Formula, factors: tuple[ir.Expr, ...] = ()) -> ir.Expr:
        """That of the first numeric result if it is a float. Otherwise the operands have a say,
        so that none is cut to an integer before the formula sees it."""
        results = {output.tensor for output in formula.outputs}
        tensors = [o.tensor for o in formula.operands if not o.is_truth and o.tensor not in results]

        def promoted(*voters: ir.Expr) -> ir.Expr:
            everyone = Literal((*voters, *tensors, *factors))
            return values.as_expr(
                self.builder, call_builtin("promote", self.builder, [everyone], [], None)
            )

        def natural() -> ir.Expr:
            numeric = [output.tensor for output in formula.outputs if not output.step.is_truth]
            if not numeric:
                return promoted(*(value for _, value in formula.uniforms))
            result = apply("dtype", numeric[0])
            if not tensors and not factors:
                return result
            return apply("choose", apply("is_float", result), result, promoted(result))

        dtype = self.compute_in(natural, formula.needs_float)
        if formula.needs_integers:
            if formula.needs_float:
                raise self.error("a formula cannot mix bit operators with float maths")
            with self.builder.when(apply("is_float", dtype)):
                self.builder.emit(ir.Refuse(("the formula works on bits, so it cannot be ", dtype)))
        return dtype

    def fit_elements(self, formula: Formula, domain: ir.Expr) -> None:
        shape = apply("shape", domain)
        for operand in formula.operands:
            if operand.tensor != domain:
                self.do("require_broadcast", ir.text(operand.name), operand.tensor, shape)
        for output in formula.outputs:
            if output.tensor != domain and not output.step.per_row:
                self.require_shape(output.step.name, output.tensor, shape)


_VARIABLE_NAMES = {"from": "source", "to": "target", "compute": "dtype"}


def _map(family: _Family) -> Kernel:
    family.expect("do")
    formula, _ = family.formula()
    family.fit_elements(formula, formula.outputs[0].tensor)
    return Kernel((("dtype", family.formula_dtype(formula)),), formula)


def _matmul(family: _Family) -> Kernel:
    family.expect("do")
    formula, reader = family.formula()
    if reader.factors is None or len(family.rules.results) != 1:
        raise family.error("a matmul formula has one result, made from DOT(a, b)")
    out, (left, right) = formula.outputs[0].tensor, reader.factors
    dtype = family.formula_dtype(formula, reader.factors)
    family.do("require_product", out, left, right)
    family.fit_elements(formula, out)
    return Kernel((("dtype", dtype), ("left", left), ("right", right)), formula)


def _reduce(family: _Family) -> Kernel:
    family.expect("over", "do")
    builder = family.builder

    def listed(value: Value) -> Value:
        return values.convert(
            builder, value if isinstance(value, Seq) else Literal((value,)), Kind.INTS
        )

    written = values.as_expr(builder, family.field("over", listed))
    formula, _ = family.formula()
    if not any(step.reducer for step in formula.steps):
        raise family.error("a reduce formula needs SUM, PROD, MAX, MIN, ANY or ALL")
    domain = _reduced_operand(formula)
    rank = apply("rank", domain.tensor)
    over = builder.declare("over", apply("axes", ir.text("the reduced dim"), written, rank))
    formula = replace(formula, operands=(domain, *(o for o in formula.operands if o != domain)))
    if any(node == Uniform("COUNT") for step in formula.steps for node in parts_of(step.value)):
        count = builder.declare("count", apply("reduced_count", domain.tensor, over))
        counted = ("COUNT", values.convert(builder, count, Kind.SCALAR))
        formula = replace(formula, uniforms=(*formula.uniforms, counted))
    family.fit_elements(formula, domain.tensor)
    for output in formula.outputs:
        if output.step.per_row:
            family.do("require_row_result", output.tensor, domain.tensor, over)
    return Kernel((("dtype", family.formula_dtype(formula)), ("over", over)), formula)


def _reduced_operand(formula: Formula) -> Operand:
    """The first tensor that the formula reads; `over` names its dims."""
    first = next(n for step in formula.steps for n in parts_of(step.value) if isinstance(n, Load))
    return next(operand for operand in formula.operands if operand.name == first.name)


def _copy(family: _Family) -> Kernel:
    if not family.entry.family_fields:
        return Kernel()
    family.expect("from", "to")
    builder = family.builder

    def tensors(value: Value) -> Value:
        values.convert(
            builder, value.example(builder) if isinstance(value, Seq) else value, Kind.TENSOR
        )
        return value

    sources, targets = family.field("from", tensors), family.field("to", tensors)
    if isinstance(sources, Seq) != isinstance(targets, Seq):
        raise family.error("'from' and 'to' must be two tensors, or two lists of tensors")

    def each_pair(primitive: str) -> None:
        def visit(pair: Value) -> None:
            assert isinstance(pair, tuple)
            family.do(primitive, *(values.convert(builder, side, Kind.TENSOR) for side in pair))

        if isinstance(sources, Seq) and isinstance(targets, Seq):
            lists.zipped(builder, [sources, targets]).each(builder, visit)
        else:
            visit((sources, targets))

    if isinstance(sources, Seq) and isinstance(targets, Seq):
        given, wanted = sources.length(builder), targets.length(builder)
        if given != wanted:
            with builder.when(apply("!=", given, wanted)):
                builder.emit(ir.Refuse(("cannot copy ", given, " tensors into ", wanted)))
    each_pair("plan_copy")
    check_moves(family.rules)
    with builder.block() as copies:
        each_pair("copy")
    return Kernel(copies=tuple(copies))


def _gather(family: _Family) -> Kernel:
    family.expect("from", "dim", "index", "to")
    kinds = {"from": Kind.TENSOR, "dim": Kind.INT, "index": Kind.TENSOR, "to": Kind.TENSOR}
    given = {key: family.typed(key, kind) for key, kind in kinds.items()}
    family.do("require_gather", *given.values())
    check_moves(family.rules)
    builder, index, zero = family.builder, given["index"], ir.integer(0)
    # The entry's own rule, if it has one, comes first and has the better words.
    with builder.block() as check, builder.when(apply(">", apply("numel", given["to"]), zero)):
        size = builder.let("size", apply("int_at", apply("shape", given["from"]), given["dim"]))
        data = lists.Data(index, zero, apply("numel", index))
        culprit = builder.declare("culprit", data.first_outside(zero, minus(size, ir.integer(1))))
        with builder.when(apply(">=", culprit, zero)):
            value = data.at(builder, culprit, trusted=True)
            builder.emit(ir.Refuse(("the index ", value, " is outside a dim of size ", size)))
    family.rules.data_rules += tuple(check)
    return Kernel(tuple(given.items()))


def _routines() -> dict[str, int]:
    """Each `own` kernel, and how many arguments it takes after the context."""
    found = {}
    for path in (TEMPLATES / "c" / "own").glob("*.h"):
        if declared := re.search(rf"\bvoid {path.stem}_run\(([^)]*)\)", path.read_text("utf-8")):
            found[path.stem] = declared[1].count(",")
    return found


def _own(family: _Family) -> Kernel:
    family.expect("do")
    snippet = family.entry.family_fields["do"]
    node, scope = snippet.expression(), family.rules.scope.within(snippet)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords):
        raise snippet.error(node, "'own' is a call, such as convolution(out, input, weight)")
    routine = node.func.id
    routines = _routines()
    if routine not in routines:
        hint = did_you_mean(routine, routines)
        raise snippet.error(node, f"there is no templates/c/own/{routine}.h with a routine{hint}")
    if len(node.args) != routines[routine]:
        raise snippet.error(node, f"{routine} takes {routines[routine]} arguments")
    given = []
    for arg in node.args:
        with located(scope, arg):
            value = family.rules.lower(arg, scope)
            inner = value.value if isinstance(value, Maybe) else value
            is_tensor = isinstance(inner, ir.Expr) and inner.kind is Kind.TENSOR
            given.append(
                (ast.unparse(arg), values.as_expr(family.builder, inner if is_tensor else value))
            )

    def natural() -> ir.Expr:
        for _, value in given:
            if value.kind is Kind.TENSOR:
                return apply("dtype", value)
        raise snippet.error(node, "with no tensor argument, 'compute' must name the dtype")

    family.compute_in(natural)
    return Kernel(tuple(given), routine=routine)


_FAMILIES = {
    "map": _map,
    "matmul": _matmul,
    "reduce": _reduce,
    "copy": _copy,
    "gather": _gather,
    "own": _own,
}


def analyze_family(entry: Entry, rules: OpRules) -> Kernel:
    if "compute" in entry.fields and entry.family in ("copy", "gather"):
        raise SourceError(entry.fields["compute"].locate(), f"{entry.family} computes nothing")
    try:
        return _FAMILIES[entry.family](_Family(entry, rules))
    except Mistake as mistake:
        raise SourceError(entry.family_location, str(mistake)) from None
