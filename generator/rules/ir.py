"""The simple statements that rules are lowered to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from opforge.core.schema import Kind


@dataclass(frozen=True)
class Const:
    value: bool | int | float | str | None  # None is the kind's empty value
    kind: Kind


@dataclass(frozen=True)
class Var:
    name: str
    kind: Kind
    owned: bool = False  # holds a list's or a view's storage, where others point to it


@dataclass(frozen=True)
class Apply:
    """A primitive from primitives.py."""

    name: str
    args: tuple[Expr, ...]
    kind: Kind
    # As printed. Arguments may be shared, so a walk could take far longer than making it did.
    size: int = field(default=1, compare=False)
    depth: int = field(default=1, compare=False)


@dataclass(frozen=True)
class CallDef:
    name: str
    args: tuple[Expr, ...]
    kind: Kind


@dataclass(frozen=True)
class Argument:
    """The op's argument, or the kind's empty value when it is None."""

    position: int
    name: str
    kind: Kind
    optional: bool


@dataclass(frozen=True)
class Given:
    """Whether the op's argument is not None."""

    position: int
    name: str
    kind: Kind = Kind.BOOL


Expr = Const | Var | Apply | CallDef | Argument | Given


@dataclass(frozen=True)
class Let:
    target: Var
    value: Expr


@dataclass(frozen=True)
class Assign:
    target: Var
    value: Expr


@dataclass(frozen=True)
class Do:
    effect: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class For:
    index: Var
    count: Expr
    body: Block


@dataclass(frozen=True)
class Refuse:
    message: tuple[str | Expr, ...]


@dataclass(frozen=True)
class Return:
    value: Expr | None = None


Statement = Let | Assign | Do | If | For | Refuse | Return
Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Function:
    """A def, for one combination of argument kinds."""

    name: str
    params: tuple[Var, ...]
    result: Kind
    body: Block


TRUE = Const(True, Kind.BOOL)
FALSE = Const(False, Kind.BOOL)


def integer(value: int) -> Const:
    return Const(value, Kind.INT)


def text(value: str) -> Const:
    return Const(value, Kind.STR)


def parts_of(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        yield (part := pending.pop())
        if isinstance(part, (Apply, CallDef)):
            pending += part.args[::-1]


def statements_in(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, If):
            yield from statements_in(statement.then + statement.otherwise)
        elif isinstance(statement, For):
            yield from statements_in(statement.body)


def read_by(block: Block) -> Iterator[Expr]:
    """Every expression in the block, with its parts."""
    for statement in statements_in(block):
        match statement:
            case Let(_, value) | Assign(_, value) | Do(value) | If(value) | For(_, value):
                yield from parts_of(value)
            case Refuse(message):
                for part in message:
                    yield from () if isinstance(part, str) else parts_of(part)
            case Return(result) if result is not None:
                yield from parts_of(result)


def primitives_in(*blocks: Block) -> set[str]:
    return {expr.name for block in blocks for expr in read_by(block) if isinstance(expr, Apply)}


def defs_called_in(block: Block) -> set[str]:
    return {expr.name for expr in read_by(block) if isinstance(expr, CallDef)}


def size_of(statement: Statement) -> int:
    """Without the blocks inside it."""
    parts = statement.message if isinstance(statement, Refuse) else vars(statement).values()
    return 1 + sum(part.size for part in parts if isinstance(part, Apply))
