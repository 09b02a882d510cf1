"""The `own` family: a call to a hand-written routine."""

from __future__ import annotations

import ast
import functools
import re

from opforge.core.errors import did_you_mean
from opforge.core.paths import TEMPLATES
from opforge.core.schema import Kind

from ..model import Kernel, identifier_of
from ..rules import ir, values
from ..rules.expressions import located
from ..rules.functions import call_builtin
from ..rules.lists import Literal, is_a, unwrapped
from ..rules.primitives import apply
from .base import Family


@functools.cache
def _routines() -> dict[str, int]:
    """Each `own` kernel, and how many arguments it takes after the context."""
    found = {}
    for path in (TEMPLATES / "c" / "own").glob("*.h"):
        if declared := re.search(rf"\bvoid {path.stem}_run\(([^)]*)\)", path.read_text("utf-8")):
            found[path.stem] = declared[1].count(",")
    return found


def analyze_own(family: Family) -> Kernel:
    snippet = family.entry.family_fields["do"]
    node, scope = snippet.expression(), family.rules.scope.within(snippet)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords):
        raise snippet.error(node, "'own' is a call, such as convolution(out, input, weight)")
    routine = node.func.id
    routines = _routines()
    is_users = "template" in family.entry.fields
    if is_users:
        if routine == identifier_of(family.entry.name) or routine.startswith(
            ("of_", "v_", "rule_")
        ):
            raise snippet.error(node, f"the C name {routine}_run is taken; rename the routine")
        if not node.args:
            raise snippet.error(node, f"pass the results and arguments, as in {routine}(out, x)")
    elif routine not in routines:
        hint = did_you_mean(routine, routines) or "; name the file that has yours under 'template'"
        raise snippet.error(node, f"there is no templates/c/own/{routine}.h with a routine{hint}")
    elif len(node.args) != routines[routine]:
        raise snippet.error(node, f"{routine} takes {routines[routine]} arguments")
    given: list[tuple[str, ir.Expr]] = []
    for arg in node.args:
        with located(scope, arg):
            value = family.rules.lower(arg, scope)
            if is_a(unwrapped(value), Kind.TENSOR):
                value = unwrapped(value)
            name = ast.unparse(arg)
            while name in dict(given):
                name += "_"
            given.append((name, values.as_expr(family.builder, value)))

    def natural() -> ir.Expr:
        tensors = [value for _, value in given if value.kind is Kind.TENSOR]
        if not tensors:
            raise snippet.error(node, "with no tensor argument, 'compute' must name the dtype")
        first = apply("dtype", tensors[0])
        if not is_users or len(tensors) == 1:
            return first
        # A result of indices must not make integers of the floats that are read.
        promoted = call_builtin("promote", family.builder, [Literal(tuple(tensors))], [], None)
        others = values.as_expr(family.builder, promoted)
        return apply("choose", apply("is_float", first), first, others)

    has_fraction = any(value.kind in (Kind.FLOAT, Kind.FLOATS) for _, value in given)
    family.compute_in(natural, is_users and has_fraction and "compute" not in family.entry.fields)
    return Kernel(tuple(given), routine=routine, trimmed=_trimmed(family))


def _trimmed(family: Family) -> tuple[str, ...]:
    snippet = family.entry.fields.get("trim")
    if snippet is None:
        return ()
    whole = snippet.expression()
    results = {result.name: result for result in family.rules.results}
    names = []
    for node in whole.elts if isinstance(whole, ast.Tuple | ast.List) else [whole]:
        name = ast.unparse(node)
        if name not in results:
            hint = did_you_mean(name, results) or "; name one that new() makes, as in 'trim: out'"
            raise snippet.error(node, f"'{name}' is not a result{hint}")
        result = results[name]
        if result.value.kind is not Kind.TENSOR or not result.is_row_major:
            raise snippet.error(node, f"'{name}' must be one row-major tensor, to be trimmed")
        has_no_dim = apply("==", apply("rank", result.value), ir.integer(0))
        family.builder.refuse_if(has_no_dim, f"the result {name} has no dim to trim")
        names.append(name)
    return tuple(names)
