"""The builtins that give views and made-up tensors. A tensor that is None stays None."""

from __future__ import annotations

from opforge.core.schema import Kind

from . import ir, lists
from .lists import Maybe, Stream, Value
from .primitives import apply, plus
from .site import Builtins, Site
from .values import as_list

INT, INTS, TENSOR = Kind.INT, Kind.INTS, Kind.TENSOR

VIEW_BUILTINS = Builtins()
builtin = VIEW_BUILTINS.add


def _view(site: Site, name: str, tensor: Value, *args: ir.Expr) -> Value:
    if isinstance(tensor, Maybe):
        return Maybe(tensor.present, _view(site, name, tensor.value, *args))
    return site.result(apply(name, site.typed(tensor, TENSOR), *args))


@builtin
def _permute(site: Site, tensor: Value, dims: Value) -> Value:
    return _view(site, "permute", tensor, site.typed(dims, INTS))


@builtin
def _reshape(site: Site, tensor: Value, shape: Value) -> Value:
    return _view(site, "reshape", tensor, site.typed(shape, INTS))


@builtin
def _slice(site: Site, tensor: Value, dim: Value, start: Value, count: Value, step: Value) -> Value:
    return _view(site, "slice", tensor, *(site.typed(n, INT) for n in (dim, start, count, step)))


@builtin
def _box(site: Site, tensor: Value, starts: Value, counts: Value) -> Value:
    return _view(site, "box", tensor, site.typed(starts, INTS), site.typed(counts, INTS))


@builtin
def _flip(site: Site, tensor: Value, dims: Value) -> Value:
    rank = apply("rank", site.typed(tensor, TENSOR))
    wrapped = site.builder.declare(
        "flipped", apply("axes", ir.text("dims"), site.typed(dims, INTS), rank)
    )
    return _view(site, "flip", tensor, wrapped)


@builtin
def _expand(site: Site, tensor: Value, shape: Value) -> Value:
    return _view(site, "expand", tensor, site.typed(shape, INTS))


@builtin
def _flat(site: Site, tensor: Value) -> Value:
    return _view(site, "flat", tensor)


@builtin
def _strided(site: Site, tensor: Value, shape: Value, strides: Value, offset: Value) -> Value:
    layout = site.typed(shape, INTS), site.typed(strides, INTS), site.typed(offset, INT)
    return _view(site, "strided", tensor, *layout)


@builtin
def _parts(site: Site, tensor: Value) -> Value:
    return _view(site, "parts", tensor)


@builtin
def _constant(site: Site, number: Value) -> Value:
    return site.result(apply("number", site.typed(number, Kind.SCALAR)))


@builtin
def _at_most(site: Site, shape: Value, weights: Value, limit: Value) -> Value:
    given = site.typed(shape, INTS), site.typed(weights, INTS), site.typed(limit, INT)
    return site.result(apply("at_most", *given))


@builtin
def _noise(site: Site, shape: Value, seed: Value, word: Value) -> Value:
    given = site.typed(shape, INTS), site.typed(seed, INT), site.typed(word, INT)
    return site.result(apply("noise", *given))


@builtin
def _positions(site: Site, shape: Value) -> Value:
    return site.result(apply("positions", site.typed(shape, INTS)))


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
