"""The C source of a joined formula. It is rendered by the templates of the map and reduce families,
as an op whose arguments are its results, its operands, its uniforms and the reduced dims."""

from __future__ import annotations

import functools
import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.core import expr as f
from opforge.core.errors import Location
from opforge.core.layout import Layout
from opforge.core.schedule import Formula, Node, Product
from opforge.core.schema import Kind, Param, Schema
from opforge.core.system import cache
from opforge.core.system.settings import cache_subfolder
from opforge.generator.model import AnalysedOp, Kernel
from opforge.generator.rules import ir
from opforge.runner.passes import formulas as terms
from opforge.runner.passes.formulas import Term

if TYPE_CHECKING:
    import jinja2

_FLOAT32 = ir.Const("float32", Kind.DTYPE)
_EPILOGUE = "c/host/engine/epilogue.c.j2"


@dataclass(frozen=True)
class Fused:
    family: str  # map, reduce or epilogue
    formula: f.Formula
    operands: list[Layout]
    uniforms: list[float]

    @functools.cached_property
    def text(self) -> str:
        """The same for two that one kernel serves."""
        return f"{self.family} {self.formula!r}"


def fused_of(node: Node) -> Fused | None:
    """What must be compiled for this node alone."""
    if isinstance(node, Formula):
        return _spelled("reduce" if node.over else "map", node.results)
    if isinstance(node, Product) and node.epilogue:
        return _spelled("epilogue", {node.out: node.epilogue}, node.out)
    return None


def _spelled(
    family: str, results: dict[Layout, Term], first_operand: Layout | None = None
) -> Fused:
    reads = terms.layouts_read(results.values())
    # The templates walk the first operand, and are quickest where the others stand still.
    operands = sorted(reads, key=lambda each: (each != first_operand, each.is_broadcast))
    names = {layout: f"x{i}" for i, layout in enumerate(operands)}
    per_row = terms.per_row(results.values()) if family == "reduce" else set()
    uniforms: dict[bytes, tuple[str, float]] = {}
    steps: dict[tuple[str, str | None], f.Step] = {}  # by their text, as -0.0 equals 0
    stages: dict[f.Expr, int] = {}
    nodes: dict[Term, f.Expr] = {}
    for term in terms.ordered(results.values()):
        if term.layout:
            nodes[term] = f.Load(names[term.layout])
        elif term.name == "literal":
            nodes[term] = f.Number(term.value)
        elif term.name == "uniform":
            new = f"u{len(uniforms)}", term.value
            nodes[term] = f.Uniform(uniforms.setdefault(struct.pack("f", term.value), new)[0])
        else:
            args = tuple(nodes[arg] for arg in term.args)
            value, reducer = (
                (args[0], term.name) if term.reduces else (f.Apply(term.name, args), None)
            )
            stage = max(stages.get(arg, 0) for arg in args) + term.reduces
            step = f.Step(f"t{len(steps)}", value, term.is_truth, reducer, term in per_row, stage)
            nodes[term] = f.Local(steps.setdefault((repr(value), reducer), step).name)
            stages[nodes[term]] = stage

    outputs = []
    for i, (layout, term) in enumerate(results.items()):
        is_truth = layout.dtype == "bool"
        value = nodes[term]
        if is_truth:
            value = nodes[term.args[0]] if term.name == "number" else f.Apply("nonzero", (value,))
        step = f.Step(f"y{i}", value, is_truth, None, term in per_row, stages.get(nodes[term], 0))
        outputs.append(f.Output(step, _argument(i, Kind.TENSOR)))
    stored = [output.step for output in outputs]
    formula = f.Formula(
        tuple(
            f.Operand(name, _argument(i, Kind.TENSOR), each.dtype == "bool" and family != "reduce")
            for i, (each, name) in enumerate(names.items(), len(outputs))
        ),
        tuple(
            (name, _argument(i, Kind.SCALAR))
            for i, (name, _) in enumerate(uniforms.values(), len(outputs) + len(operands))
        ),
        (),
        f.needed_by((step.name for step in stored), [*steps.values(), *stored]),
        tuple(outputs),
    )
    return Fused(family, formula, operands, [value for _, value in uniforms.values()])


def _argument(position: int, kind: Kind) -> ir.Argument:
    return ir.Argument(position, f"argument{position}", kind, False)


def source_of(fused: Fused, stamp: str) -> Path:
    """`stamp` is the generator's fingerprint. The entry points are `fused_kernel_*`."""
    text = f"{stamp} {_own_stamp()} {fused.text}"
    name = f"fused_{fused.family}.c"
    folder = cache_subfolder("fused") / hashlib.sha256(text.encode()).hexdigest()[:32]
    return cache.folder(folder, lambda new: (new / name).write_text(_rendered(fused))) / name


@functools.cache
def _own_stamp() -> str:
    return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def _rendered(fused: Fused) -> str:
    formula = fused.formula
    tensors = [each.step.name for each in formula.outputs] + [o.name for o in formula.operands]
    params = (
        *(Param(name, Kind.TENSOR, "Any") for name in tensors),
        *(Param(name, Kind.SCALAR, "Scalar") for name, _ in formula.uniforms),
        Param("over", Kind.INTS, "Ints"),
    )
    schema = Schema("fused::kernel", params, ("y0",), fused.family)
    kernel = Kernel((("dtype", _FLOAT32), ("over", _argument(len(params) - 1, Kind.INTS))), formula)
    rules = (ir.Do(ir.Apply("compute_in", (_FLOAT32, ir.FALSE), Kind.BOOL)),)
    op = AnalysedOp(schema, Location("a program", 1, 1), (), rules, (), kernel, (), (), ())
    template = f"c/{fused.family}.c.j2" if fused.family != "epilogue" else _EPILOGUE
    text = (
        _environment()
        .get_template(template)
        .render(
            op=op,
            kernel=kernel,
            formula=formula,
            template=f"templates/{template}",
            registry_name="a program's steps",
        )
    )
    return f'#include "host/engine/rounded.h"\n{text}'


@functools.cache
def _environment() -> jinja2.Environment:
    from opforge.generator.render import new_environment

    return new_environment()
