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
from ..rules.lists import is_a, unwrapped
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
    if "template" in family.entry.fields:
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
        for _, value in given:
            if value.kind is Kind.TENSOR:
                return apply("dtype", value)
        raise snippet.error(node, "with no tensor argument, 'compute' must name the dtype")

    family.compute_in(natural)
    return Kernel(tuple(given), routine=routine)
