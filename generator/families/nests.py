"""The `indexed` and `scan` families."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge.core.errors import Mistake
from opforge.core.expr import (
    FLOAT_FUNCTIONS,
    Apply,
    Element,
    Expr,
    Flag,
    Index,
    Number,
    Range,
    Reduce,
    Uniform,
    parts_of,
)
from opforge.core.nest import (
    FROM_BITS,
    TO_BITS,
    ZERO,
    Nest,
    evaluated_by,
    is_integer,
    is_truth,
    stores_of,
)
from opforge.core.schema import Kind

from ..model import Kernel
from ..nests.checks import checked
from ..nests.definitions import Findings, ReadAgain
from ..nests.lines import Line, lines_of
from ..nests.lowering import Lowering
from ..nests.plain_scan import STEP, PlainScan
from ..rules import ir, values
from ..rules.expressions import located
from ..rules.functions import call_builtin
from ..rules.lists import Literal, Seq, Value
from ..rules.primitives import apply
from ..rules.scope import Scope
from .base import Family
from .running_sum import running_sum

_TRUTHS = {"true": "True", "yes": "True", "false": "False", "no": "False"}
_MOST_READINGS = 200


def analyze_indexed(family: Family) -> Kernel:
    lines = _lines(family, "do")
    return _kernel(family, lines, family.rules.scope, lambda lowering: lowering.run(lines))


def analyze_scan(family: Family) -> Kernel:
    snippet = family.entry.family_fields["over"]
    over, scope = snippet.expression(), family.rules.scope.within(snippet)
    start, steps, end = (_lines(family, key) for key in ("start", "do", "end"))
    if kernel := running_sum(family, over, start, steps, end):
        return kernel
    index, length = _named_index(over, scope, steps)
    if index is None:
        with located(scope, over):
            plain = PlainScan(family.rules, over, steps, scope)
            start, steps, end = (
                [plain.with_subscripts(line, lines is steps) for line in lines]
                for lines in (start, steps, end)
            )
        index, scope = STEP, plain.scope
        length = ast.parse("range(scan_length)", mode="eval").body
    swept = index

    def run(lowering: Lowering) -> None:
        reader = lowering.reader
        lowering.run(start)
        reader.scope = reader.scope.within(snippet)
        if length is None:
            size = lowering.namesake(swept)
            if size is None:
                cause = f"nothing says how far {swept} runs; write 'over: {swept} in range(...)'"
                raise snippet.error(over, cause)
            reader.bound, loop = {swept: reader.index(swept)}, Range(swept, ZERO, size)
        else:
            loop = reader.open_loop(swept, length)
        if not all(isinstance(end, Number | Uniform) for end in (loop.start, loop.stop)):
            cause = "a scan's range is the same for the whole call, and has no step"
            raise snippet.error(over, f"{cause}; guard its lines with an 'if'")
        with lowering.sweeping(loop, _backwards(family, lowering), steps):
            lowering.run(steps)
        lowering.run(end)

    return _kernel(family, [*start, *steps, *end], scope, run)


def _lines(family: Family, key: str) -> list[Line]:
    snippet = family.entry.family_fields.get(key)
    lines = lines_of(snippet) if snippet else []
    if key == "do" and not lines:
        raise Mistake("there is nothing to do; write a line such as 'out[i] = x[i]'")
    return lines


def _named_index(
    over: ast.expr, scope: Scope, steps: Sequence[Line]
) -> tuple[str | None, ast.expr | None]:
    """The index and the range that `over` names, unless it names a dim."""
    match over:
        case ast.Compare(ast.Name(index), [ast.In()], [length]):
            return index, length
        case ast.Name(index) if index not in scope.values:
            return index, None
    for node in (node for line in steps for node in line.nodes()):
        match node:
            case ast.Subscript(ast.Name(name)) if not isinstance(scope.values.get(name), Seq):
                cause = "these steps have subscripts, so 'over' names an index, as in 'over: t'"
                raise scope.snippet.error(over, cause)
    return None, None


def _backwards(family: Family, lowering: Lowering) -> Expr:
    snippet = family.entry.family_fields.get("reverse")
    if snippet is None:
        return Apply("nonzero", (ZERO,), True)
    lowering.reader.scope = lowering.reader.scope.within(snippet)
    node = replace(snippet, text=_TRUTHS.get(snippet.text, snippet.text)).expression()
    test = lowering.reader.test(node)
    if any(isinstance(part, Element | Index) for part in parts_of(test)):
        raise snippet.error(node, "'reverse' is true, false, or a condition on the arguments")
    return test


def _kernel(
    family: Family, lines: Sequence[Line], scope: Scope, run: Callable[[Lowering], None]
) -> Kernel:
    findings, builder = Findings(), family.builder
    rules, spent = len(builder.statements), builder.budget.spent
    for _ in range(_MOST_READINGS):
        lowering = Lowering(family.rules, scope, lines, findings)
        try:
            run(lowering)
            lowering.finish()
        except ReadAgain:
            del builder.statements[rules:]
            builder.budget.spent = spent
            continue
        nest = _nest(lowering)
        _compute_in(family, nest)
        return Kernel(nest=nest)
    raise Mistake("this body has too many names that depend on later lines (a limit)")


def _nest(lowering: Lowering) -> Nest:
    """With only what its statements use."""
    reader, arrays = lowering.reader, lowering.stores.arrays
    validation, statements = checked(lowering.stores.statements, arrays)
    everything = (*validation, *statements)
    early = {store.target.name for store in stores_of(validation)}
    nodes = [part for each in everything for node in evaluated_by(each) for part in parts_of(node)]
    nodes += [
        part
        for check in Nest((), (), (), validation, ()).checks
        for part in parts_of(check.estimate)
    ]
    nodes += [store.target for store in stores_of(everything)]
    used = {node.name for node in nodes if isinstance(node, Element | Uniform | Flag)}
    kept = [
        replace(a, home=None) if name in early else a for name, a in arrays.items() if name in used
    ]
    used |= {size.name for array in kept for size in array.shape if isinstance(size, Uniform)}
    uniforms = {**reader.tensors.uniforms, **reader.uniforms}
    return Nest(
        tuple(kept),
        tuple(item for item in uniforms.items() if item[0] in used),
        tuple(item for item in reader.flags.items() if item[0] in used),
        validation,
        statements,
    )


def _compute_in(family: Family, nest: Nest) -> None:
    """Reals are float32, float64 or int64: what the tensors that may hold floats promote to."""
    statements = (*nest.validation, *nest.statements)
    nodes = [part for each in statements for node in evaluated_by(each) for part in parts_of(node)]
    reals = [node for node in nodes if not (is_integer(node) or is_truth(node))]
    tensors = [a.tensor for a in nest.arrays if a.tensor is not None and not a.is_integer]
    given = [value for name, value in nest.uniforms if Uniform(name) in reals]
    needs_float = any(map(_needs_float, nodes))
    needs_float |= any(getattr(value, "name", "") == "float_to_scalar" for value in given)
    if "compute" in family.entry.fields:
        dtype = family.typed("compute", Kind.DTYPE)
    elif tensors:
        voters: list[Value] = [Literal(tuple(tensors))]
        promoted = call_builtin("promote", family.builder, voters, [], None)
        dtype = family.builder.let("dtype", values.as_expr(family.builder, promoted))
    else:
        dtype = ir.Const("int64" if given or needs_float else "float32", Kind.DTYPE)
    whole: ir.Expr = ir.Const("int64", Kind.DTYPE)
    if given and all(node.name == "select" for node in reals if isinstance(node, Apply | Reduce)):
        # A number that is only moved into bools is true unless it is 0, so 0.5 must not be cut.
        is_bool = apply("==", dtype, ir.Const("bool", Kind.DTYPE))
        whole = apply("choose", is_bool, ir.Const("float32", Kind.DTYPE), whole)
    wide = apply("choose", apply("is_float", dtype), dtype, whole)
    family.do("compute_in", wide, ir.Const(needs_float, Kind.BOOL))


def _needs_float(node: Expr) -> bool:
    if isinstance(node, Apply):
        return node.name in (*FLOAT_FUNCTIONS, "div") or node.name.startswith((TO_BITS, FROM_BITS))
    return isinstance(node, Number) and isinstance(node.value, float)
