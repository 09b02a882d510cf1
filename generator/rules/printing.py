"""Prints lowered rules as Python and as C."""

from __future__ import annotations

import math
from collections.abc import Iterator

from opforge.core.dtypes import macro
from opforge.core.schema import Kind

from . import ir
from .primitives import ATOM, COMPARISON, PRIMITIVES, Primitive, builds
from .spellings import SPELLINGS

INDENT = "    "
_CALLS = ("rt.", "call.", "rule_", "the_steps.")
_STORAGE = {Kind.INTS: "of_dims ", Kind.TENSOR: "of_tensor "}  # the C types that own their items


class Printer:
    def block(self, block: ir.Block) -> str:
        return "\n".join(self.lines(block))

    def lines(self, block: ir.Block) -> Iterator[str]:
        for statement in block:
            yield from self.statement(statement)

    def indented(self, block: ir.Block) -> Iterator[str]:
        return (INDENT + line for line in self.lines(block))

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        raise NotImplementedError

    def expr(self, expr: ir.Expr) -> str:
        raise NotImplementedError

    def spelled(self, expr: ir.Apply, spelling: str, **extra: str) -> str:
        texts = [self.expr(arg) for arg in expr.args]
        operands = [
            f"({text})"
            if isinstance(arg, ir.Apply) and self._needs_brackets(spelling, position, expr, arg)
            else text
            for position, (arg, text) in enumerate(zip(expr.args, texts, strict=True))
        ]
        return spelling.format(*operands, all=", ".join(texts), **extra)

    def _needs_brackets(self, spelling: str, position: int, outer: ir.Apply, arg: ir.Apply) -> bool:
        before, _, after = spelling.partition(f"{{{position}}}")
        if before.endswith(("(", ", ", "[", ":")) and after.startswith((")", ",", "]", ":")):
            return False
        if arg.name == outer.name and arg.name in ("and", "or"):
            return False
        return self.binding(PRIMITIVES[arg.name]) < min(self.operand_binding(outer), ATOM)

    def binding(self, primitive: Primitive) -> int:
        return primitive.binding

    def operand_binding(self, outer: ir.Apply) -> int:
        return PRIMITIVES[outer.name].binding + 1


class PythonPrinter(Printer):
    def function(self, function: ir.Function) -> str:
        params = ", ".join(f"{p.name}: {SPELLINGS[p.kind].python_type}" for p in function.params)
        head = f"def {function.name}({params}) -> {SPELLINGS[function.result].python_type}:"
        return "\n".join([head, *self.indented(function.body)])

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(target, value) | ir.Assign(target, value):
                yield f"{target.name} = {self.expr(value)}"
            case ir.Do(effect):
                is_call = (text := self.expr(effect)).startswith(_CALLS)
                yield text if is_call and text.endswith(")") else f"_ = {text}"
            case ir.If(condition, then, otherwise):
                yield f"if {self.expr(condition)}:"
                yield from self.indented(then)
                if otherwise:
                    yield "else:"
                    yield from self.indented(otherwise)
            case ir.For(index, count, body):
                used = index in ir.read_by(body)
                yield f"for {index.name if used else '_turn'} in range({self.expr(count)}):"
                yield from self.indented(body)
            case ir.Refuse(message):
                template, shown = message_format(message)
                yield f"raise rt.refusal({', '.join([repr(template), *map(self.expr, shown)])})"
            case ir.Return(result):
                yield "return" if result is None else f"return {self.expr(result)}"

    def expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Const(None, kind):
                return SPELLINGS[kind].python_empty
            case ir.Const(value):
                return python_literal(value)
            case ir.Var(name):
                return name
            case ir.Apply(name):
                return self.spelled(expr, PRIMITIVES[name].python)
            case ir.CallDef(name, args):
                return f"{name}({', '.join(map(self.expr, args))})"
            case ir.Argument(_, name, kind, optional):
                value, empty = f"args[{name!r}]", SPELLINGS[kind].python_empty
                return f"{empty} if {value} is None else {value}" if optional else value
            case ir.Given(_, name):
                return f"args[{name!r}] is not None"


class CPrinter(Printer):
    """A refusal inside an expression is recorded in `call`, and evaluation goes on harmlessly:
    only the first one counts, and loops stop."""

    def __init__(self, result: Kind | None = None) -> None:
        self.result = result  # of the def being printed

    def function(self, function: ir.Function) -> str:
        result = _STORAGE.get(function.result, SPELLINGS[function.result].c_type)
        params = "".join(f", {SPELLINGS[p.kind].c_type}{p.name}" for p in function.params)
        body = list(CPrinter(function.result).indented(function.body))
        read = set(ir.read_by(function.body))
        unused = [p.name for p in function.params if p not in read]
        if not any("(call" in line or "call->" in line for line in body):
            unused.insert(0, "call")
        head = f"static {result}{function.name}(of_call *call{params}) {{"
        return "\n".join([head, *(f"{INDENT}(void){name};" for name in unused), *body, "}"])

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(ir.Var(name, Kind.INTS, True), ir.Const()):
                yield f"of_dims {name} = {{0}};"
            case ir.Let(target, value):
                declared = _STORAGE[target.kind] if target.owned else SPELLINGS[target.kind].c_type
                yield f"{declared}{target.name} = {self._stored(value, target.owned)};"
            case ir.Assign(target, value):
                yield f"{target.name} = {self._stored(value, target.owned)};"
            case ir.Do(effect):
                is_call = isinstance(effect, ir.CallDef) or (
                    isinstance(effect, ir.Apply) and PRIMITIVES[effect.name].c.startswith("of_")
                )
                yield f"{self.expr(effect)};" if is_call else f"(void)({self.expr(effect)});"
            case ir.If(condition, then, otherwise):
                yield f"if ({self.expr(condition)}) {{"
                yield from self.indented(then)
                if otherwise:
                    yield "} else {"
                    yield from self.indented(otherwise)
                yield "}"
            case ir.For(ir.Var(i), count, body):
                limit = self.expr(count)
                if isinstance(count, ir.Apply) and PRIMITIVES[count.name].binding < ATOM:
                    limit = f"({limit})"
                yield f"for (int64_t {i} = 0; {i} < {limit} && of_ok(call); {i}++) {{"
                yield from self.indented(body)
                yield "}"
            case ir.Refuse(message):
                template, shown = message_format(message)
                args = "".join(f", {self._variadic(part)}" for part in shown)
                refusal = f"of_refuse(call, {c_string(template)}{args});"
                if self.result is None:
                    yield f"return {refusal}"
                else:
                    yield refusal
                    storage = _STORAGE.get(self.result)
                    empty = SPELLINGS[self.result].c_empty
                    yield f"return ({storage.strip()}){{0}};" if storage else f"return {empty};"
            case ir.Return(None):
                yield "return call->status;"
            case ir.Return(result) if result is not None:
                yield f"return {self._stored(result, result.kind in _STORAGE)};"

    def _variadic(self, expr: ir.Expr) -> str:
        # A literal would travel as a plain int.
        literal = isinstance(expr, ir.Const) or getattr(expr, "name", "") == "choose"
        cast = literal and expr.kind is Kind.INT
        return f"(int64_t)({self.expr(expr)})" if cast else self.expr(expr)

    def _stored(self, value: ir.Expr, owned: bool) -> str:
        """What to write on the right of `=`, when the left holds storage or only points to it."""
        if not owned or builds(value):
            return self.expr(value)
        if isinstance(value, ir.Var):
            return value.name if value.owned else f"*{value.name}"
        return f"*({self.expr(value)})"

    def binding(self, primitive: Primitive) -> int:
        is_call = primitive.c.startswith(("of_", "!"))
        return ATOM if is_call else primitive.binding

    def operand_binding(self, outer: ir.Apply) -> int:
        return max(super().operand_binding(outer), COMPARISON + 1 if outer.name == "not" else 0)

    def expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Const(None, kind):
                return SPELLINGS[kind].c_empty
            case ir.Const(bool(value)):
                return str(value).lower()
            case ir.Const(str(value), kind):
                return macro(value) if kind is Kind.DTYPE else c_string(value)
            case ir.Const(int(number) | float(number)):
                return c_number(number)
            case ir.Var(name, kind, True):
                return f"of_list(&{name})" if kind is Kind.INTS else f"&{name}"
            case ir.Var(name):
                return name
            case ir.Apply("length", (ir.Var(name, _, True),)):
                return f"{name}.count"
            case ir.Apply("known_int", (ir.Var(name, _, True), index)):
                return f"{name}.items[{self.expr(index)}]"
            case ir.Apply("rank", (tensor,)) if (address := self.expr(tensor)).startswith("&"):
                return f"{address[1:]}.rank"
            case ir.Apply(name, args):
                owner = f"&{args[0].name}" if args and isinstance(args[0], ir.Var) else ""
                return self.spelled(expr, PRIMITIVES[name].c, owner=owner)
            case ir.CallDef(name, args):
                return f"{name}({', '.join(['call', *map(self.expr, args)])})"
            case ir.Argument(position, _, kind, optional):
                member, empty = SPELLINGS[kind].c_member, SPELLINGS[kind].c_empty
                value = f"args[{position}].as.{member}"
                return f"args[{position}].none ? {empty} : {value}" if optional else value
            case ir.Given(position):
                return f"!args[{position}].none"
        raise TypeError(f"{expr} is not a value from the rules")


_PLACEHOLDERS = {
    Kind.BOOL: "%b",
    Kind.INT: "%i",
    Kind.FLOAT: "%f",
    Kind.SCALAR: "%n",
    Kind.STR: "%s",
    Kind.DTYPE: "%d",
    Kind.INTS: "%l",
    Kind.TENSOR: "%t",
}


def message_format(message: tuple[str | ir.Expr, ...]) -> tuple[str, list[ir.Expr]]:
    """One format for both sides: `rt.refusal` and `of_refuse` read the same placeholders."""
    template = "".join(
        part.replace("%", "%%") if isinstance(part, str) else _PLACEHOLDERS[part.kind]
        for part in message
    )
    return template, [part for part in message if not isinstance(part, str)]


def python_literal(value: object) -> str:
    needs_call = isinstance(value, float) and not math.isfinite(value)
    return f"float('{value}')" if needs_call else repr(value)


def c_string(text: str) -> str:
    # Octal escapes have a fixed length, and "?" could start a trigraph.
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(plain)}"'


def c_number(value: int | float) -> str:
    if isinstance(value, float):
        return repr(value).replace("inf", "INFINITY").replace("nan", "NAN")
    return {-(2**63): "INT64_MIN", 2**63 - 1: "INT64_MAX"}.get(value, str(value))
