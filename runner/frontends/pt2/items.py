"""Calls that take a number from `tensor.item()`, as steps that leave it in its 0-d tensor.

One graph then serves every value of the number, such as each position in a cache.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opforge.core.errors import Unsupported
from opforge.core.schema import Kind
from opforge.core.tensor import Tensor

from .decompositions.table import Call

if TYPE_CHECKING:
    from opforge.core.graph import Step
    from opforge.runner.catalog import Catalog


class NeedsData(Unsupported):
    """A node cannot be planned without the values of its items, or the shapes that `call` gives."""

    def __init__(self, call: Step | None = None) -> None:
        super().__init__("it needs a number that depends on data, and a program's shapes are fixed")
        self.call = call


@dataclass(frozen=True)
class Site:
    call: Call
    recorded: Tensor | None  # the result, if its shape is known
    may_write: bool  # whether nothing needs `self` afterwards

    @property
    def result(self) -> Tensor:
        if self.recorded is None:
            raise NeedsData
        return self.recorded


_Form = Callable[..., Any]
_FORMS: dict[str, tuple[_Form, set[str]]] = {}
_ON_TENSORS = {
    "aten::clamp": "aten::clamp.Tensor",
    "aten::pow.Tensor_Scalar": "aten::pow.Tensor_Tensor",
    "aten::pow.Scalar": "aten::pow.Tensor_Tensor",
}


def with_items(
    site: Site, catalog: Catalog, op: str, arguments: dict[str, Any], held: Collection[str]
) -> Any:
    """The results of a call whose `held` arguments are items, or lists with some. Raises NeedsData
    unless the op has a form that takes them as tensors."""
    form, allowed = _FORMS.get(op, (None, set()))
    if form and allowed.issuperset(held):
        return form(site, **arguments)
    for name in op, _ON_TENSORS.get(op) or op.replace("Tensor_", "").replace("Scalar", "Tensor"):
        if takes_tensors(catalog, name, held):
            return site.call(name, **_as_operands(site.call, arguments, held))
    raise NeedsData


def takes_tensors(catalog: Catalog, op: str, names: Collection[str]) -> bool:
    params = map(catalog.op(op).schema.param, names) if op in catalog.names else [None]
    return all(param and param.kind is Kind.TENSOR for param in params)


def _as_operands(call: Call, arguments: dict[str, Any], held: Collection[str]) -> dict[str, Any]:
    """As in PyTorch, a float joins the arithmetic as float32, unless a tensor is float64."""
    others = (each for key, each in arguments.items() if key not in held)
    if any(isinstance(each, Tensor) and each.dtype == "float64" for each in others):
        return arguments
    doubles = (key for key in held if arguments[key].dtype == "float64")
    return arguments | {key: _as(call, arguments[key], "float32") for key in doubles}


def _form(names: str, takes: str) -> Callable[[_Form], _Form]:
    def register(form: _Form) -> _Form:
        _FORMS.update({f"aten::{name}": (form, set(takes.split())) for name in names.split()})
        return form

    return register


# Positions. PyTorch records a fixed length only for a slice that it has proved to be in range.


@_form("slice_copy.Tensor", takes="start end")
def _slice(
    site: Site, self: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return _rows(site.call, self, dim, start, site.result.shape[dim], step)


@_form("narrow_copy", takes="start")
def _narrow(site: Site, self: Tensor, dim: int, start: Tensor, length: int) -> Any:
    return _rows(site.call, self, dim, start, length)


@_form("select_copy.int", takes="index")
def _select(site: Site, self: Tensor, dim: int, index: Tensor) -> Any:
    return site.call("squeeze_copy.dim", _rows(site.call, self, dim, index, 1), dim)


@_form("slice_scatter", takes="start end")
def _slice_scatter(
    site: Site,
    self: Tensor,
    src: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Any:
    call = site.call
    indices = [*[None] * (dim % self.rank), _positions(call, start, src.shape[dim], step)]
    op = "index_put_" if site.may_write else "index_put"
    return call(op, self, indices, _as(call, src, self.dtype))


@_form("select_scatter", takes="index")
def _select_scatter(site: Site, self: Tensor, src: Tensor, dim: int, index: Tensor) -> Any:
    row = site.call("unsqueeze_copy", src, dim % self.rank)
    return _slice_scatter(site, self, row, dim, index)


def _rows(call: Call, source: Tensor, dim: int, start: Any, count: int, step: int = 1) -> Any:
    if isinstance(start, Tensor):
        start = _as(call, start, "int64")
        wrapped = call("add.Scalar", start, source.shape[dim])
        start = call("where.self", call("lt.Scalar", start, 0), wrapped, start)
    return call("index_select", source, dim, _positions(call, start, count, step))


def _positions(call: Call, start: Any, count: int, step: int) -> Any:
    if not isinstance(start, Tensor):
        raise NeedsData
    if count == 1:
        return call("view_copy", _as(call, start, "int64"), [1])
    return call("add.Tensor", call("arange.start_step", 0, count * step, step), start)


# Values


@_form("arange.start_step", takes="start end")
def _arange(site: Site, start: Any, end: Any, step: Any = 1, dtype: Any = None) -> Any:
    if type(step) is not int or "float" in getattr(start, "dtype", "float"):
        raise NeedsData
    return _as(site.call, _positions(site.call, start, site.result.numel, step), site.result.dtype)


@_form("full full_like", takes="fill_value")
def _full(site: Site, fill_value: Tensor, **_: Any) -> Any:
    result = site.result
    return site.call("expand_copy", _as(site.call, fill_value, result.dtype), result.shape)


@_form("scalar_tensor", takes="s")
def _scalar_tensor(site: Site, s: Tensor, **_: Any) -> Any:
    return _full(site, s)


@_form("masked_fill.Scalar", takes="value")
def _masked_fill(site: Site, self: Tensor, mask: Tensor, value: Tensor) -> Any:
    return site.call("where.self", mask, _as(site.call, value, self.dtype), self)


def _as(call: Call, tensor: Tensor, dtype: str) -> Any:
    return tensor if tensor.dtype == dtype else call("_to_copy", tensor, dtype=dtype)
