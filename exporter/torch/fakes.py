"""The Python that defines ops in PyTorch and gives them fake functions, without opforge.

A fake runs an op's rules twice. The generated checks run on the sizes of the example, so they
refuse in the usual words and add no guard. The rules without their checks then run on symbols.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opforge.core import checks
from opforge.core.op import OpDef
from opforge.core.schema import Kind
from opforge.generator.analyze import analyze
from opforge.generator.model import AnalysedOp
from opforge.generator.rules import ir
from opforge.generator.rules.primitives import apply
from opforge.generator.rules.printing import PythonPrinter
from opforge.generator.rules.tidy import without_checks

from .. import Files
from ..rendering import FOLDER, render
from ..selection import Selection
from .schemas import public_schema, torch_schema

_SIBLING = re.compile(rb"^\s*from \.(?: import )?(\w+)", re.MULTILINE)
_RESULTS = ir.Var("call.outputs", Kind.TENSORS)
# Python's own spellings would make PyTorch specialise on a size, or fail on one it cannot know.
_SYMBOLIC = {
    "min": "rt.least({all})",
    "max": "rt.greatest({all})",
    "int_to_float": "rt.real({0})",
    "scalar_to_float": "rt.real({0})",
    "same_ints": "rt.same({all})",
    "other_ints": "not rt.same({all})",
    "contains": "rt.contains({all})",
    "omits": "not rt.contains({all})",
    "new": "rt.new({all})",
}
_ON_INTEGERS = {"==": "rt.equal({all})", "!=": "not rt.equal({all})"}


class _SymbolicPrinter(PythonPrinter):
    def statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Do(ir.Apply("push", (owner, result))) if owner == _RESULTS:
                yield f"{_RESULTS.name}.append({self.expr(result)})"
            case _:
                yield from super().statement(statement)

    def expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Apply(name) if name in _SYMBOLIC:
                return self.spelled(expr, _SYMBOLIC[name])
            case ir.Apply(name, (left, _)) if name in _ON_INTEGERS and left.kind is Kind.INT:
                return self.spelled(expr, _ON_INTEGERS[name])
        return super().expr(expr)


def definitions(selection: Selection, ops: Sequence[OpDef]) -> Files:
    """By their paths in the package. `_definitions.OPS` lists the ops, in order."""
    files = {f"_rules/{name}.py": source for name, source in _checks_runtime().items()}
    files |= {f"{folder}/__init__.py": b"" for folder in ("_rules", "_checks", "_shapes")}
    files |= python_files("torch/shared")
    analysed = {
        each.schema.name: each
        for registry in {op.registry for op in ops}
        for each in analyze(registry).ops
    }
    for op in ops:
        files[f"_checks/{op.identifier}.py"] = _standalone_checks(op)
        if not op.schema.returned_argument:
            files[f"_shapes/{op.identifier}.py"] = _shapes(analysed[op.schema.name])
    listed = [
        (
            str(torch_schema(selection, op)),
            op.identifier,
            _narrowed(selection, op),
            str(public_schema(selection, op)) if op.schema.torch_returns else None,
            _gradient(selection, op),
        )
        for op in ops
    ]
    files["_definitions.py"] = render("torch/definitions.py.j2", ops=listed)
    return files


def _gradient(selection: Selection, op: OpDef) -> object:
    """As `Op` takes it."""
    found = selection.gradients.get(op.schema.name)
    if found is None or isinstance(found, str):
        return found
    return torch_schema(selection, found.op).name, found.results, found.params


def python_files(folder: str) -> Files:
    """The hand-written modules in a folder of templates/export/."""
    return {path.name: path.read_bytes() for path in (FOLDER / folder).glob("*.py")}


def _checks_runtime() -> dict[str, bytes]:
    """core/checks.py, and the modules beside it that it needs."""
    sources, pending = dict[str, bytes](), ["checks"]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name] = Path(checks.__file__).with_name(f"{name}.py").read_bytes()
            pending += map(bytes.decode, _SIBLING.findall(sources[name]))
    return sources


def _narrowed(selection: Selection, op: OpDef) -> dict[str, tuple[str, ...]]:
    typed = [param for param in op.schema.params if param.allowed_dtypes]
    taken = {param: selection.dtypes_for(op, param) for param in typed}
    return {p.name: names for p, names in taken.items() if names != p.allowed_dtypes}


def _standalone_checks(op: OpDef) -> bytes:
    source = op.sources()["python"].read_bytes()
    return re.sub(rb"(?m)^from opforge\.core\b", b"from .._rules", source)


def _shapes(op: AnalysedOp) -> bytes:
    body = without_checks(_keeping_results(op.rules), (ir.Do(_RESULTS),))
    called, functions = ir.defs_called_in(body), list[ir.Function]()
    for function in reversed(op.functions):  # callers come first
        if function.name in called:
            functions.insert(0, replace(function, body=without_checks(function.body, ())))
            called |= ir.defs_called_in(functions[0].body)
    printer = _SymbolicPrinter()
    texts = [printer.function(function) for function in functions]
    return render("torch/shapes.py.j2", op=op, functions=texts, body=printer.block(body))


def _keeping_results(block: ir.Block) -> ir.Block:
    """Adds each new result to a list, so that what describes it outlives the checks."""
    kept: list[ir.Statement] = []
    for statement in block:
        match statement:
            case ir.Let(result, ir.Apply("new")):
                kept += [statement, ir.Do(apply("push", _RESULTS, result))]
            case ir.Do(ir.Apply("new") as result):
                kept.append(ir.Do(apply("push", _RESULTS, result)))
            case ir.If(condition, then, otherwise):
                kept.append(ir.If(condition, _keeping_results(then), _keeping_results(otherwise)))
            case ir.For(index, count, body):
                kept.append(ir.For(index, count, _keeping_results(body)))
            case _:
                kept.append(statement)
    return tuple(kept)
