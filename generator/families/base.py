"""What the analysis of every family can do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from opforge.core import dtypes
from opforge.core.errors import SourceError
from opforge.core.expr import Formula
from opforge.core.schema import Kind

from ..formulas.facts import needs_float
from ..formulas.reader import FormulaReader
from ..model import Kernel
from ..registry.load import Entry
from ..rules import ir, values
from ..rules.expressions import located
from ..rules.functions import call_builtin
from ..rules.lists import Literal, Value
from ..rules.op_rules import OpRules
from ..rules.primitives import apply, negate

MAX_OPERANDS = 12  # OF_MAX_OPERANDS in loops.h


class Family:
    def __init__(self, entry: Entry, rules: OpRules) -> None:
        self.entry = entry
        self.rules = rules
        self.builder = rules.builder

    def error(self, cause: str) -> SourceError:
        return SourceError(self.entry.family_location, cause)

    def field(self, key: str, convert: Callable[[Value], Value]) -> Value:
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
        differs = negate(apply("same_ints", apply("shape", tensor), shape))
        self.builder.refuse_if(differs, f"{name} is ", tensor, ", but must have shape ", shape)

    def require_int64(self, name: str, tensor: ir.Expr) -> None:
        differs = apply("!=", apply("dtype", tensor), ir.Const("int64", Kind.DTYPE))
        self.builder.refuse_if(differs, f"{name} is ", tensor, ", but positions are int64")

    def require_real(self, operands: Iterable[tuple[str, ir.Expr]]) -> None:
        """Kernels take the `parts` of a complex tensor, never the tensor itself."""
        for name, tensor in operands:
            if tensor.kind is Kind.TENSOR and self._may_be_complex:
                for dtype in dtypes.COMPLEX:
                    is_that = apply("==", apply("dtype", tensor), ir.Const(dtype, Kind.DTYPE))
                    self.builder.refuse_if(is_that, f"{name} is ", tensor, ": use its parts()")

    @functools.cached_property
    def _may_be_complex(self) -> bool:
        return self.rules.names_any(dtypes.COMPLEX)

    def require_new(self, name: str, tensor: ir.Expr) -> None:
        """For kernels that write a whole result in row-major order."""
        result = self.rules.result_seen_through(tensor)
        if result is None or not result.is_row_major:
            raise self.error(f"'{name}' must be a row-major result, or a reshape of one")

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
        factors = zip(("left", "right"), reader.factors or (), strict=False)
        self.require_real([*Kernel(formula=formula).operands, *factors])
        return formula, reader

    def formula_dtype(self, formula: Formula, factors: tuple[ir.Expr, ...] = ()) -> ir.Expr:
        """What the first numeric result and the operands promote to, so that no operand is
        narrowed before the formula sees it."""
        results = {output.tensor for output in formula.outputs}
        tensors = [o.tensor for o in formula.operands if not o.is_truth and o.tensor not in results]

        def promoted(*voters: ir.Expr) -> ir.Expr:
            everyone = Literal((*voters, *tensors, *factors))
            return values.as_expr(
                self.builder, call_builtin("promote", self.builder, [everyone], [], None)
            )

        def natural() -> ir.Expr:
            numeric = formula.numeric_outputs
            if not numeric:
                return promoted(*(value for _, value in formula.uniforms))
            result = apply("dtype", numeric[0].tensor)
            return promoted(result) if tensors or factors else result

        return self.compute_in(natural, needs_float(formula))

    def fit_elements(self, formula: Formula, domain: ir.Expr) -> None:
        shape = apply("shape", domain)
        for operand in formula.operands:
            if operand.tensor != domain:
                self.do("require_broadcast", ir.text(operand.name), operand.tensor, shape)
        for output in formula.outputs:
            if output.tensor != domain and not output.step.per_row:
                self.require_shape(output.step.name, output.tensor, shape)


_VARIABLE_NAMES = {"from": "source", "to": "target", "compute": "dtype"}
