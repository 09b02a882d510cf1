"""The builtins of the rule language for lists, numbers and dtypes, and calls to any builtin."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from . import ir, lists
from .builder import Builder
from .lists import Computed, Data, Indexed, Maybe, Seq, Stream, Taken, Value, kind_of
from .operators import minus_sign
from .primitives import apply, minus, negate, plus
from .site import Builtins, Site, wrong_count
from .values import NUMBERS, as_expr, as_list, choose, convert, noun, wrap
from .view_functions import VIEW_BUILTINS

INT, BOOL, INTS, TENSOR, DTYPE = Kind.INT, Kind.BOOL, Kind.INTS, Kind.TENSOR, Kind.DTYPE
FLOAT = Kind.FLOAT
ZERO, ONE = ir.integer(0), ir.integer(1)


BUILTINS = Builtins(VIEW_BUILTINS)
builtin = BUILTINS.add
_signature = functools.cache(inspect.signature)

BUILTINS.add_primitive("count_nonzero", tensor=TENSOR)
BUILTINS.add_primitive("count_within", tensor=TENSOR, low=FLOAT, high=FLOAT)
BUILTINS.add_primitive("single", number=FLOAT)
BUILTINS.add_primitive("int", "truncate", number=Kind.SCALAR)
BUILTINS.add_primitive("ceil", number=FLOAT)
BUILTINS.add_primitive("floor", number=FLOAT)
BUILTINS.add_primitive("is_float", dtype=DTYPE)
BUILTINS.add_primitive("is_float8", dtype=DTYPE)
BUILTINS.add_primitive("can_cast", source=DTYPE, target=DTYPE)
BUILTINS.add_primitive("fits", number=Kind.SCALAR, dtype=DTYPE)


def call_builtin(
    name: str, builder: Builder, args: list[Value], labels: list[str], hint: str | None
) -> Value:
    site = Site(builder, labels, hint or f"{name}_result")
    signature = _signature(BUILTINS[name])
    try:
        signature.bind(site, *args)
    except TypeError:
        raise wrong_count(name, list(signature.parameters)[1:]) from None
    return BUILTINS[name](site, *args)


# Lists


@builtin
def _len(site: Site, items: Value) -> Value:
    return as_list(items).length(site.builder)


@builtin
def _range(site: Site, start: Value, stop: Value = None) -> Value:
    low, high = (ZERO, start) if stop is None else (site.typed(start, INT), stop)
    count = apply("max", minus(site.typed(high, INT), low), ZERO)
    return Computed(count, lambda index, trusted: plus(low, index))


@builtin
def _zip(site: Site, first: Value, *others: Value) -> Value:
    return lists.zipped(site.builder, [as_list(items) for items in (first, *others)])


@builtin
def _enumerate(site: Site, items: Value) -> Value:
    builder, seq = site.builder, as_list(items)
    if isinstance(seq, Indexed):
        count = seq.length(builder)
        return Computed(count, lambda i, trusted: (i, seq.at(builder, i, trusted)), seq.per_dim)
    return Stream(
        lambda visit: lists.each_numbered(builder, seq, lambda i, item: visit((i, item))),
        seq.per_dim,
    )


def _is_fraction(*values: Value) -> bool:
    return FLOAT in map(kind_of, values)


def _extreme(site: Site, name: str, a: Value, b: Value) -> ir.Expr:
    if not _is_fraction(a, b):
        return apply(name, site.typed(a, INT), site.typed(b, INT))
    x, y = (site.builder.let("side", site.typed(side, FLOAT)) for side in (a, b))
    return apply("choose", apply("<" if name == "min" else ">", y, x), y, x)


def _accumulate(
    builder: Builder, total: ir.Var, primitive: str, items: Value, term: Callable[[Value], ir.Expr]
) -> ir.Var:
    """Emits `total = primitive(total, term(item))` for each item."""

    def step(item: Value) -> None:
        builder.emit(ir.Assign(total, apply(primitive, total, term(item))))

    as_list(items).each(builder, step)
    return total


def _fold(site: Site, items: Value, primitive: str, start: ir.Const) -> ir.Expr:
    total = site.builder.declare(site.hint, start)
    return _accumulate(site.builder, total, primitive, items, lambda x: site.typed(x, start.kind))


@builtin
def _sum(site: Site, items: Value) -> Value:
    if isinstance(items, Data):
        return apply("total", items.tensor, items.start, items.stop)
    if isinstance(items, Taken) and items.table.is_whole and items.indices.is_whole:
        return apply("taken_total", items.table.tensor, items.indices.tensor)
    if not _is_fraction(as_list(items).example(site.builder)):
        return _fold(site, items, "add", ZERO)
    return _fold(site, items, "float+", ir.Const(0.0, FLOAT))


@builtin
def _prod(site: Site, items: Value) -> Value:
    return _fold(site, items, "multiply", ONE)


@builtin
def _min(site: Site, a: Value, b: Value = None) -> Value:
    if b is None:
        return _fold(site, a, "min", ir.integer(2**63 - 1))
    return _extreme(site, "min", a, b)


@builtin
def _max(site: Site, a: Value, b: Value = None) -> Value:
    if b is None and isinstance(a, Data) and a.is_whole:
        return apply("highest", a.tensor)
    if b is None:
        return _fold(site, a, "max", ir.integer(-(2**63)))
    return _extreme(site, "max", a, b)


@builtin
def _any(site: Site, conditions: Value) -> Value:
    found = site.builder.declare("found", ir.FALSE)
    return _accumulate(site.builder, found, "or", conditions, lambda x: site.typed(x, BOOL))


@builtin
def _all(site: Site, conditions: Value) -> Value:
    def fails(condition: Value) -> ir.Expr:
        return negate(site.typed(condition, BOOL))

    found = site.builder.declare("found", ir.FALSE)
    return negate(_accumulate(site.builder, found, "or", conditions, fails))


@builtin
def _ascending(site: Site, items: Value) -> Value:
    if isinstance(items, Data) and items.is_whole:
        return apply("ascends", items.tensor)
    builder = site.builder
    holds = builder.declare(site.hint, ir.TRUE)
    previous = builder.declare("previous", ir.integer(-(2**63)))

    def step(item: Value) -> None:
        current = builder.let("current", site.typed(item, INT))
        builder.emit(
            ir.Assign(holds, apply("and", holds, apply("<=", previous, current))),
            ir.Assign(previous, current),
        )

    as_list(items).each(builder, step)
    return holds


@builtin
def _distinct(site: Site, items: Value) -> Value:
    if not (isinstance(items, Data) and items.is_whole):
        raise Mistake("distinct needs the whole .data of a tensor")
    return apply("all_distinct", items.tensor)


@builtin
def _first(site: Site, items: Value, otherwise: Value) -> Value:
    builder = site.builder
    kind = INTS if isinstance(otherwise, Seq) else as_expr(builder, otherwise).kind
    result = builder.declare(site.hint, ir.Const(None, kind), owned=kind in (INTS, TENSOR))
    found = builder.declare("found", ir.FALSE)

    def take(item: Value) -> None:
        with builder.when(negate(found)):
            if kind is INTS:
                lists.append_all(builder, result, as_list(item))
            else:
                builder.emit(ir.Assign(result, site.typed(item, kind)))
            builder.emit(ir.Assign(found, ir.TRUE))

    as_list(items).each(builder, take)
    take(otherwise)
    return wrap(result)


@builtin
def _take(site: Site, table: Value, indices: Value) -> Value:
    if not (isinstance(table, Data) and isinstance(indices, Data)):
        raise Mistake("take needs the .data of two tensors, or slices of it")
    return Taken(table, indices)


@builtin
def _first_shared(site: Site, starts: Value, counts: Value) -> Value:
    whole = [d.tensor for d in (starts, counts) if isinstance(d, Data) and d.is_whole]
    if len(whole) != 2:
        raise Mistake("first_shared needs the whole .data of two tensors")
    return apply("first_shared", *whole)


# Numbers and dims


@builtin
def _default(site: Site, value: Value, otherwise: Value) -> Value:
    if not isinstance(value, Maybe):
        return otherwise if value is None else value
    return choose(site.builder, value.present, lambda: value.value, lambda: otherwise, site.hint)


@builtin
def _abs(site: Site, number: Value) -> Value:
    value = site.builder.let("value", site.typed(number, FLOAT if _is_fraction(number) else INT))
    return _extreme(site, "max", value, minus_sign(site.builder, value))


@builtin
def _axis(site: Site, dim: Value, rank: Value) -> Value:
    return apply("axis", ir.text(site.labels[0]), site.typed(dim, INT), site.typed(rank, INT))


@builtin
def _axes(site: Site, dims: Value, rank: Value) -> Value:
    label = ir.text(site.labels[0])
    return site.result(apply("axes", label, site.typed(dims, INTS), site.typed(rank, INT)))


# dtypes


def _vote(builder: Builder, voter: Value) -> ir.Expr:
    kind = kind_of(voter)
    if kind in NUMBERS:
        return apply("scalar_vote", convert(builder, voter, Kind.SCALAR))
    if kind not in (TENSOR, DTYPE):
        raise Mistake(f"promote takes tensors, numbers and dtypes, not {noun(voter)}")
    return apply("tensor_vote" if kind is TENSOR else "dtype_vote", as_expr(builder, voter))


@builtin
def _promote(site: Site, voters: Value) -> Value:
    builder, vote = site.builder, functools.partial(_vote, site.builder)
    if isinstance(voters, lists.Literal) and voters.items:
        join = functools.partial(apply, "join_votes")
        return apply("elected", functools.reduce(join, map(vote, voters.items)))
    votes = builder.declare("votes", ZERO)
    return apply("elected", _accumulate(builder, votes, "join_votes", voters, vote))
