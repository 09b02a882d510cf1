"""The builtins that give views and made-up tensors. A tensor that is None stays None."""

from __future__ import annotations

from opforge.core.schema import Kind

from . import ir, lists
from .lists import Maybe, Stream, Value
from .primitives import apply, plus
from .site import Builtins, Site, wrong_count
from .values import as_list

INT, INTS, TENSOR = Kind.INT, Kind.INTS, Kind.TENSOR

VIEW_BUILTINS = Builtins()
builtin = VIEW_BUILTINS.add


def _view(site: Site, name: str, tensor: Value, *args: ir.Expr) -> Value:
    if isinstance(tensor, Maybe):
        return Maybe(tensor.present, _view(site, name, tensor.value, *args))
    return site.result(apply(name, site.typed(tensor, TENSOR), *args))


def _add_view(name: str, **params: Kind) -> None:
    """`params` are those that follow the tensor."""

    def lower(site: Site, *args: Value) -> Value:
        if len(args) != 1 + len(params):
            raise wrong_count(name, ["tensor", *params])
        return _view(site, name, args[0], *map(site.typed, args[1:], params.values()))

    VIEW_BUILTINS[name] = lower


_add_view("permute", dims=INTS)
_add_view("reshape", shape=INTS)
_add_view("slice", dim=INT, start=INT, count=INT, step=INT)
_add_view("box", starts=INTS, counts=INTS)
_add_view("expand", shape=INTS)
_add_view("flat")
_add_view("strided", shape=INTS, strides=INTS, offset=INT)
_add_view("parts")

VIEW_BUILTINS.add_primitive("constant", "number", number=Kind.SCALAR)
VIEW_BUILTINS.add_primitive("at_most", shape=INTS, weights=INTS, limit=INT)
VIEW_BUILTINS.add_primitive("noise", shape=INTS, seed=INT, word=INT)
VIEW_BUILTINS.add_primitive("positions", shape=INTS)


@builtin
def _flip(site: Site, tensor: Value, dims: Value) -> Value:
    rank = apply("rank", site.typed(tensor, TENSOR))
    wrapped = site.builder.declare(
        "flipped", apply("axes", ir.text("dims"), site.typed(dims, INTS), rank)
    )
    return _view(site, "flip", tensor, wrapped)


@builtin
def _chunks(site: Site, tensor: Value, dim: Value, sizes: Value) -> Value:
    builder, seq = site.builder, as_list(sizes)
    whole, axis = site.typed(tensor, TENSOR), site.typed(dim, INT)

    def walk(visit: lists.Visit) -> None:
        offset = builder.declare("offset", ir.integer(0))

        def step(item: Value) -> None:
            size = builder.let("size", site.typed(item, INT))
            view = apply("slice", whole, axis, offset, size, ir.integer(1))
            visit(builder.declare("chunk", view))
            builder.emit(ir.Assign(offset, plus(offset, size)))

        seq.each(builder, step)

    return Stream(walk, as_long_as=seq)
