"""What the GEMM may know of a contraction's factors, so that it can pack them narrowly."""

from __future__ import annotations

from opforge.core import dtypes
from opforge.core.expr import Apply, Element, Expr, Index, Number
from opforge.core.integer_bounds import of_dtypes, within

from ...nests.contractions import Contraction
from .bounds import bounds_of
from .frame import Frame, listed
from .words import Word


def format_of(each: Contraction, frame: Frame) -> str:
    return f"gemm_format_of({_holder(each.left.value, frame)}, {_holder(each.right, frame)})"


def _holder(factor: Expr, frame: Frame) -> str:
    """A dtype that holds each of its values exactly."""
    match factor:
        case Apply("select", (_, arm, Number(0))) | Apply("select", (_, Number(0), arm)):
            return _holder(arm, frame)
    if element := _stored(factor, frame):
        return f"{frame.array(element.name)}->dtype"
    if isinstance(factor, Apply) and factor.name == "real":
        for name in ("int8", "uint8"):
            if within(bounds_of(factor.args[0], frame.arrays), of_dtypes((name,))):
                return dtypes.macro(name)
    return "OF_COMPUTE"


def _stored(factor: Expr, frame: Frame) -> Element | None:
    """The tensor's element that it is, if it is no more."""
    match factor:
        case Apply("real", (inner,)):
            return _stored(inner, frame)
        case Element(name) if frame.arrays[name].tensor is not None:
            return None if isinstance(factor, Word) else factor
    return None


def matrices_of(each: Contraction, frame: Frame) -> str:
    """The right factor's tensor, if each loop runs over all of one of its dims."""
    roles = each.batch, each.depth, each.columns
    if element := _stored(each.right, frame):
        shape = frame.arrays[element.name].shape
        dims: list[tuple[Expr, Expr]] = [*zip(element.subscripts, shape, strict=True)]
        wanted: list[list[tuple[Expr, Expr]]] = [
            [(Index(loop.index), loop.stop) for loop in loops] for loops in roles
        ]
        if len(dims) == sum(map(len, wanted)) and all(d in dims for role in wanted for d in role):
            places = (listed([str(dims.index(dim)) for dim in role]) for role in wanted)
            return f"of_matrices_in({frame.array(element.name)}, {', '.join(places)})"
    return "OF_NO_MATRICES"
