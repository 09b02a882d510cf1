"""The op's body as data, for passes and for backends that plan at run time."""

from __future__ import annotations

import math
from dataclasses import MISSING, fields, is_dataclass, replace

from opforge.core.expr import Body, Formula

from ..model import AnalysedOp
from .base import Target


def _body(op: AnalysedOp) -> Body:
    kernel = op.kernel
    return Body(
        None if op.schema.template else kernel.routine,
        tuple(name for name, _ in kernel.values) if kernel.routine else (),
        kernel.formula and _bound_to_plan(kernel.formula),
        bool(op.data_rules),
    )


def _bound_to_plan(formula: Formula) -> Formula:
    """An operand that is a result, as a matmul's DOT is, has that result's key."""
    results = {output.tensor: output.step.name for output in formula.outputs}
    return replace(
        formula,
        operands=tuple(replace(o, tensor=results.get(o.tensor, o.name)) for o in formula.operands),
        uniforms=tuple((name, name) for name, _ in formula.uniforms),
        flags=tuple((name, name) for name, _ in formula.flags),
        outputs=tuple(replace(output, tensor=output.step.name) for output in formula.outputs),
    )


def _source(value: object) -> str:
    """Python that makes it. A formula's lists have an entry to a line."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_source, value))}{',' * (len(value) == 1)})"
    if not is_dataclass(value):
        has_no_literal = isinstance(value, float) and not math.isfinite(value)
        return f"float('{value}')" if has_no_literal else repr(value)
    spread = isinstance(value, Body | Formula)
    given = []
    for field in fields(value):
        item = getattr(value, field.name)
        if field.init and (field.default is MISSING or item != field.default):
            text = _source(item)
            if spread and isinstance(item, tuple) and item and not isinstance(item[0], str):
                text = f"({_lines(list(map(_source, item)))})"
            is_named = spread or field.default is not MISSING
            given.append(f"{field.name}={text}" if is_named else text)
    return f"f.{type(value).__name__}({_lines(given) if spread else ', '.join(given)})"


def _lines(items: list[str]) -> str:
    return "".join(f"\n{item},".replace("\n", "\n    ") for item in items) + "\n" * bool(items)


BODY = Target(
    files=lambda op: {f"body/{op.identifier}.py": "python/body.py.j2"},
    functions={"body_source": lambda op: _source(_body(op))},
)
