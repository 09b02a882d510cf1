"""Reads a formula. Whatever is the same for the whole call is handed to the rules."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from opforge.core.errors import Mistake, SourceError
from opforge.core.expr import (
    CASTS,
    FUNCTIONS,
    ROUND_TO,
    TESTS,
    Apply,
    Expr,
    Flag,
    Formula,
    Load,
    Local,
    Number,
    Operand,
    Output,
    Step,
    Uniform,
    names_read,
    needed_by,
    parts_in,
)
from opforge.core.schema import Kind
from opforge.core.spelling import counted

from ..names import formula_name
from ..registry.advice import for_formula, for_formula_function, for_name
from ..registry.source import Snippet, names_in
from ..rules import ir, values
from ..rules.budget import MAX_CALLS, check_size
from ..rules.expressions import located
from ..rules.functions import BUILTINS
from ..rules.lists import Maybe, Value, is_a, unwrapped
from ..rules.op_rules import OpRules
from ..rules.possible_dtypes import PossibleDtypes
from ..rules.primitives import apply
from ..rules.scope import CONSTANTS
from ..rules.view_functions import VIEW_BUILTINS
from .defs import inlined, parameters_of, shorthands

SIGNS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floor_div",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitAnd: "bit_and",
    ast.BitOr: "bit_or",
    ast.BitXor: "bit_xor",
    ast.LShift: "shift_left",
    ast.RShift: "shift_right",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and",
    ast.Or: "or",
}
_FOLDED: dict[str, Callable[..., float]] = {
    "neg": lambda a: -a,
    "div": lambda a, b: a / b,
    "sqrt": math.sqrt,
    "log": math.log,
}
_LOGIC = {"bit_and": "and", "bit_or": "or", "bit_not": "not"}
_STATEMENT_ADVICE: dict[type[ast.AST], str] = {
    **dict.fromkeys((ast.Expr, ast.Return), "; write 'out = ' before it"),
    ast.If: "; write 'out = a if condition else b'",
    ast.For: "; it applies to every element, with no loop",
    ast.Assign: "; write one plain name before each =, or use 'indexed' for 'out[i] = ...'",
    ast.AugAssign: "; write 'y = y + ...'",
    ast.Assert: "; checks belong in the rules",
}
MAX_STEPS = 500
_REDUCERS = ("SUM", "PROD", "MAX", "MIN", "ANY", "ALL", "FIRST", "ARGMAX", "ARGMIN")
_POSITION_ALONE = "a position is a result by itself, as in 'indices = ARGMAX(self)'"


class FormulaReader:
    def __init__(self, rules: OpRules, family: str, snippet: Snippet) -> None:
        self.rules = rules
        self.family = family
        self.scope = rules.scope.within(snippet)
        self.operands: dict[str, Operand] = {}
        self.uniforms: dict[str, ir.Expr] = {}
        self.flags: dict[str, ir.Expr] = {}
        self.steps: dict[str, Step] = {}
        self.factors: tuple[ir.Expr, ir.Expr] | None = None  # of DOT
        self._locals: dict[str, str] = {}
        self._names: dict[str | Expr, str] = {}  # by what they stand for
        self._serial = itertools.count()
        self._inlining: list[str] = []  # the defs whose lines are being read

    def read(self) -> Formula:
        snippet = self.scope.snippet
        for node in snippet.parse().body:
            match node:
                case ast.Assign([ast.Name(name)], value):
                    with located(self.scope, value):
                        self._assign(name, value, name)
                case _:
                    advice = _STATEMENT_ADVICE.get(type(node), "")
                    raise snippet.error(
                        node, f"a formula is a series of 'name = expression'{advice}"
                    )
        outputs = []
        targets = {name: value for name, value in self.scope.values.items() if name in self._locals}
        seen = {name: self.rules.result_seen_through(value) for name, value in targets.items()}
        for result in self.rules.results:
            names = [name for name in self._locals if seen.get(name) == result]
            if names and result.value.kind is Kind.TENSOR:
                name = result.name if result.name in names else names[-1]
                target = values.as_expr(self.rules.builder, targets[name])
                outputs.append(Output(self.steps[self._locals[name]], target))
            elif not result.always_empty:
                cause = f"the formula must assign '{result.name}', or a reshape of it"
                raise SourceError(snippet.locate(), f"{cause}, since the rules make it with new()")
        if not outputs:
            raise SourceError(snippet.locate(), "the formula must assign a result made by new()")
        return self._finished(outputs)

    def _assign(self, name: str, value: ast.expr, hint: str) -> None:
        text = f"{name} = ... (step {len(self.steps)})"  # a name may be assigned again
        match value:
            case ast.Call(ast.Name("ARGMAX" | "ARGMIN" as reducer), [arg], []) if (
                self.family == "reduce"
            ):
                along = self._number(self._along_the_row(reducer, arg))
                step = self._step(self._name(text, hint), along, reducer.lower())
                self._locals[name] = step.name
                return
        lowered = self._node(value)
        if isinstance(lowered, Flag):
            lowered = self._truth(lowered)
        self._locals[name] = self._step(self._name(text, hint), lowered).name

    def _finished(self, outputs: list[Output]) -> Formula:
        """Drops what no output needs, and finds the operands that are only ever tested."""
        steps = needed_by((output.step.name for output in outputs), list(self.steps.values()))
        nodes = parts_in(steps)
        operands = [operand for name, operand in self.operands.items() if Load(name) in nodes]
        tested = [
            nodes.count(Load(operand.name)) == nodes.count(Apply("nonzero", (Load(operand.name),)))
            for operand in operands
        ]
        product = self._names.get("DOT")
        tested = [only and o.name != product for o, only in zip(operands, tested, strict=True)]
        computes = not all(tested) or not all(output.step.is_truth for output in outputs)
        if computes and self.family != "reduce":
            operands = [replace(o, is_truth=only) for o, only in zip(operands, tested, strict=True)]
        return Formula(
            tuple(operands),
            tuple(item for item in self.uniforms.items() if Uniform(item[0]) in nodes),
            tuple(item for item in self.flags.items() if Flag(item[0]) in nodes),
            steps,
            tuple(outputs),
        )

    def _name(self, text: str | Expr, hint: str) -> str:
        if text not in self._names:
            self._names[text] = formula_name(hint, set(self._names.values()))
        return self._names[text]

    def _step(self, name: str, value: Expr, reducer: str | None = None) -> Local:
        if len(self.steps) == MAX_STEPS:
            raise Mistake(f"a formula may have at most {MAX_STEPS} steps (a limit)")
        self.rules.builder.budget.spend(getattr(value, "size", 1))
        per_row = self.family == "reduce" and (bool(reducer) or self._is_per_row(value))
        self.steps[name] = Step(name, value, self._is_truth(value), reducer, per_row)
        return Local(name)

    def _is_per_row(self, node: Expr) -> bool:
        return all(name in self.steps and self.steps[name].per_row for name in names_read(node))

    def _is_truth(self, node: Expr) -> bool:
        if isinstance(node, Local):
            return self.steps[node.name].is_truth
        return isinstance(node, Flag) or (isinstance(node, Apply) and node.name in TESTS)

    def _is_bool(self, node: Expr) -> bool:
        """A truth, or an element of a tensor that is bool in every call."""
        while isinstance(node, Local) and not self.steps[node.name].reducer:
            node = self.steps[node.name].value
        if isinstance(node, Load) and node.name != self._names.get("DOT"):
            return PossibleDtypes(self.rules)(self.operands[node.name].tensor) == {"bool"}
        return self._is_truth(node)

    def _truth(self, node: Expr) -> Expr:
        if isinstance(node, Flag):
            return Apply("nonzero", (self._number(node),))
        return node if self._is_truth(node) else Apply("nonzero", (node,))

    def _number(self, node: Expr) -> Expr:
        if isinstance(node, Flag):
            return Apply("select", (node, Number(1), Number(0)))
        return Apply("number", (node,)) if self._is_truth(node) else node

    def _apply(self, name: str, *args: ast.expr) -> Expr:
        nodes = [self._node(arg) for arg in args]
        if name in _LOGIC and all(map(self._is_bool, nodes)):  # as in NumPy
            return Apply(_LOGIC[name], tuple(map(self._truth, nodes)))
        numbers = tuple(map(self._number, nodes))
        constants = [number.value for number in numbers if isinstance(number, Number)]
        if name in _FOLDED and len(constants) == len(numbers):
            try:
                return Number(_FOLDED[name](*constants))
            except (ValueError, ArithmeticError):
                raise Mistake("this constant is undefined") from None
        if name == "pow" and numbers[1] in (Number(2), Number(3)):
            square = Apply("mul", (numbers[0], numbers[0]))
            return square if numbers[1] == Number(2) else Apply("mul", (square, numbers[0]))
        return Apply(name, numbers)

    def _varies(self, node: ast.expr) -> bool:
        """Whether the value can differ from element to element."""
        match node:
            case ast.Attribute():
                return False
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return False
            case ast.Name(name):
                is_tensor = is_a(unwrapped(self.scope.values.get(name)), Kind.TENSOR)
                return is_tensor or name in self._locals or name == "COUNT"
        children = ast.iter_child_nodes(node)
        return any(self._varies(child) for child in children if isinstance(child, ast.expr))

    def _node(self, node: ast.expr) -> Expr:
        with located(self.scope, node):
            self.rules.builder.budget.spend()
            lowered = self._lowered(node)
            if isinstance(lowered, Apply):
                check_size(lowered.size, lowered.depth)
            return lowered

    def _lowered(self, node: ast.expr) -> Expr:
        match node:
            case ast.Name(name) if name in self._locals:
                if self.steps[self._locals[name]].is_position:
                    raise Mistake(_POSITION_ALONE)
                return Local(self._locals[name])
            case ast.Name("COUNT") if self.family == "reduce":
                return Uniform(self._name("COUNT", "COUNT"))
            case ast.Compare() | ast.BoolOp() if not (self._varies(node) or _has_bits(node)):
                return self._from_rules(node)
            case ast.BinOp(left, sign, right) if type(sign) in SIGNS:
                return self._apply(SIGNS[type(sign)], left, right)
            case ast.UnaryOp(ast.USub(), inner):
                return self._apply("neg", inner)
            case ast.UnaryOp(ast.UAdd(), inner):
                return self._node(inner)
            case ast.UnaryOp(ast.Invert(), inner):
                return self._apply("bit_not", inner)
            case ast.UnaryOp(ast.Not(), inner) if self._varies(inner) or _has_bits(inner):
                return Apply("not", (self._truth(self._node(inner)),))
            case ast.Compare(first, tests, rest) if all(type(t) in SIGNS for t in tests):
                pairs = zip(tests, [first, *rest], rest, strict=False)
                return _joined("and", [self._apply(SIGNS[type(t)], a, b) for t, a, b in pairs])
            case ast.BoolOp(sign, parts):
                return _joined(SIGNS[type(sign)], [self._truth(self._node(p)) for p in parts])
            case ast.IfExp(test, then, otherwise):
                return self._choice(test, then, otherwise)
            case ast.Call(ast.Name(name), args, []) as call:
                return self._call(call, name, args)
            case ast.Call(ast.Attribute(_, name)) if name not in ("size", "dim", "numel"):
                pass
            case ast.Name() | ast.Constant():
                return self._from_rules(node)
            case _ if not self._varies(node):
                return self._from_rules(node)
        raise Mistake(f"'{ast.unparse(node)[:80]}' is not part of a formula{for_formula(node)}")

    def _choice(self, test: ast.expr, then: ast.expr, otherwise: ast.expr) -> Expr:
        condition = self._node(test)
        condition = condition if isinstance(condition, Flag) else self._truth(condition)
        outer, arms = self.scope, []
        for arm, holds in ((then, True), (otherwise, False)):
            self.scope = outer.knowing(test, holds)
            arms.append(self._node(arm))
        self.scope = outer
        chosen = Apply("select", (condition, *map(self._number, arms)))
        return self._truth(chosen) if all(map(self._is_truth, arms)) else chosen

    def _call(self, node: ast.Call, name: str, args: list[ast.expr]) -> Expr:
        special = {"reduce": dict.fromkeys(_REDUCERS, 1), "matmul": {"DOT": 2}}
        known = FUNCTIONS | special.get(self.family, {}) | {"default": 2}
        known |= CASTS if self._inlining[-1:] == ["cast"] else {}
        defs = self.rules.defs.definitions
        match args:
            case [value, ast.Name("f32")] if name == "cast" and name not in defs:
                return self._apply(f"{ROUND_TO}float32", value)  # with no test of the dtype
        if name not in known:
            if name in defs and self._varies(node):
                return self._inlined(defs[name][0], node)
            if name not in defs and name in shorthands():
                return self._inlined(shorthands()[name][0], node)
            if not self._varies(node) and (name in defs or name in BUILTINS):
                return self._from_rules(node)
            family = next((f for f, names in special.items() if name in names), None)
            public = (each for each in shorthands() if not each.startswith("_"))
            hint = for_formula_function(name, [*known, *public])
            if family or name in VIEW_BUILTINS:
                hint = f"; it belongs in {f'a {family} formula' if family else 'the rules'}"
            if family and self.family in special:
                raise Mistake(_both_families(name))
            raise Mistake(f"unknown function '{name}'{hint}")
        if len(args) != known[name]:
            hint = "; 'over' names its dims" if name in _REDUCERS else ""
            if name in ("min", "max") and len(args) == 1:
                hint = f"; that of a row is {name.upper()}, in a reduce formula"
            raise Mistake(f"{name} takes {counted(known[name], 'argument')}{hint}")
        if name == "default":
            return self._defaulted(node, *args)
        if name == "DOT":
            return self._product(args)
        return self._reduced(name, args[0]) if name in _REDUCERS else self._apply(name, *args)

    def _inlined(self, function: ast.FunctionDef, call: ast.Call) -> Expr:
        name = function.name
        if name in self._inlining:
            raise Mistake(f"'{name}' calls itself, and formulas have no recursion")
        if len(self._inlining) == MAX_CALLS:
            raise Mistake(f"calls to defs may be nested at most {MAX_CALLS} deep (a limit)")
        self.rules.builder.budget.spend(sum(1 for _ in ast.walk(function)))
        pairs = zip(parameters_of(function, call), call.args, strict=True)
        arguments = {param: self._kept(f"{name}_{param}", arg) for param, arg in pairs}
        self._inlining.append(name)
        result = self._node(inlined(function, call, arguments, self._kept))
        self._inlining.pop()
        return result

    def _kept(self, hint: str, value: ast.expr) -> ast.expr:
        """A short test of the arguments stays one, so that kernels can hoist it."""
        is_short = len(list(ast.walk(value))) < 20
        if isinstance(value, ast.Name) or (is_short and not self._varies(value)):
            return value
        name = f"_{hint} {next(self._serial)}"  # which no line can spell
        self._assign(name, value, hint)
        return ast.copy_location(ast.Name(name), value)

    def _defaulted(self, node: ast.expr, optional: ast.expr, otherwise: ast.expr) -> Expr:
        if not self._varies(optional):
            return self._from_rules(node)
        fallback = self._node(otherwise)
        if not isinstance(fallback, Number):
            raise Mistake("the default of a tensor must be a constant")
        # Under a test that it is given, it is still an operand of the calls where it is not.
        declared = self.rules.scope.values.get(ast.unparse(optional))
        value = self.rules.lower(optional, self.scope) if declared is None else declared
        return self._operand(ast.unparse(node), _hint(optional), value, fallback.value)

    def _product(self, args: list[ast.expr]) -> Expr:
        left, right = (self.rules.typed(arg, self.scope, Kind.TENSOR) for arg in args)
        if self.factors not in (None, (left, right)):
            raise Mistake("a formula has one DOT")
        self.factors = left, right
        name = self._name("DOT", "product")
        self.operands[name] = Operand(name, self.rules.results[0].value)
        return Load(name)

    def _along_the_row(self, reducer: str, arg: ast.expr) -> Expr:
        value = self._node(arg)
        if self._is_per_row(value):
            raise Mistake(f"{reducer} needs a value that varies along the row, such as a tensor")
        return value

    def _reduced(self, reducer: str, arg: ast.expr) -> Expr:
        if reducer.startswith("ARG"):
            raise Mistake(_POSITION_ALONE)
        value = self._along_the_row(reducer, arg)
        name = self._name(Apply(reducer, (value,)), f"{reducer.lower()}_{len(self.steps)}")
        if reducer not in ("ANY", "ALL"):
            return self._step(name, self._number(value), reducer.lower())
        witness = self._truth(value) if reducer == "ANY" else Apply("not", (self._truth(value),))
        found = self._step(name, self._number(witness), "max")
        return Apply("gt" if reducer == "ANY" else "le", (found, Number(0)))

    def _from_rules(self, node: ast.expr) -> Expr:
        text = ast.unparse(node)
        if isinstance(node, ast.Name) and self.rules.result_seen_through(
            self.scope.values.get(text)
        ):
            raise Mistake(f"'{text}' is read before it is assigned; a result starts out empty")
        if isinstance(node, ast.Name) and text not in CONSTANTS and text not in self.scope.values:
            hint = for_name(text, [*self._locals, *self.scope.values], CONSTANTS)
            hint = "; it belongs in a reduce formula" if text == "COUNT" else hint
            raise Mistake(f"unknown name '{text}'{hint}")
        value = self.rules.lower(node, self.scope)
        if isinstance(value, ir.Const) and isinstance(value.value, int | float):
            return Number(+value.value)
        if is_a(value, Kind.TENSOR):
            declared = self.rules.scope.values.get(text)
            return self._operand(text, _hint(node), value if declared is None else declared, 0)
        if not isinstance(value, ir.Expr) or value.kind not in values.NUMBERS:
            hint = "" if isinstance(value, Maybe) else "; it takes tensors and numbers"
            raise Mistake(f"a formula cannot use {values.noun(value)}{hint}")
        if value.kind is Kind.BOOL:
            name = self._name(text, text if text.isidentifier() else f"{_hint(node)}_test")
            self.flags[name] = value
            return Flag(name)
        name = self._name(text, _hint(node))
        self.uniforms[name] = values.convert(self.rules.builder, value, Kind.SCALAR)
        return Uniform(name)

    def _operand(self, text: str, hint: str, value: Value, fallback: float) -> Load:
        name = self._name(text, hint)
        tensor = unwrapped(value)
        if not is_a(tensor, Kind.TENSOR):
            raise Mistake("expected a tensor")
        if isinstance(value, Maybe):
            # A whole number must not make the formula compute integers as floats.
            stand_in = (
                apply("whole_constant", ir.integer(fallback))
                if isinstance(fallback, int)
                else apply("constant", ir.Const(fallback, Kind.FLOAT))
            )
            tensor = apply("choose", value.present, tensor, stand_in)
        if name not in self.operands:
            self.operands[name] = Operand(name, self.rules.builder.let(f"{hint}_operand", tensor))
        return Load(name)


def _both_families(name: str) -> str:
    """Pointing to the other family would only lead back here."""
    reducer = "MAX" if name in ("DOT", "FIRST") else name
    alone = "a product alone is 'matmul'" if name == "DOT" else "a reduction alone is 'reduce'"
    return (
        f"one formula cannot both multiply matrices and reduce, so {name} cannot stand here "
        f"({alone}); under 'indexed', write 'y[m, n] = SUM(a[m, k] * b[k, n] for k in range(K))' "
        f"and then 'out[m] = {reducer}(y[m, n] for n in range(N))', or call mm in a 'compose' body"
    )


def _has_bits(node: ast.expr) -> bool:
    """Whether it has an operator that the rules lack."""
    signs = ast.BitAnd | ast.BitOr | ast.BitXor | ast.LShift | ast.RShift | ast.Invert
    return any(isinstance(part, signs) for part in ast.walk(node))


def _hint(node: ast.expr) -> str:
    return min(names_in(node), default="value")


def _joined(name: str, parts: list[Expr]) -> Expr:
    return functools.reduce(lambda rest, part: Apply(name, (part, rest)), reversed(parts))
