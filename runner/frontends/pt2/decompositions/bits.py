"""A tensor's bytes, seen as another dtype."""

from __future__ import annotations

from typing import Any

from opforge.core.tensor import Tensor

from .table import Call, decomposes


@decomposes("view.dtype")
def _view_as(call: Call, self: Tensor, dtype: Any) -> Any:
    """A bool is a byte that holds 0 or 1."""
    source = call("_to_copy", self, dtype="uint8") if self.dtype == "bool" else self
    if dtype != "bool":
        return call("view_copy.dtype", source, dtype)
    return call("ne.Scalar", call("view_copy.dtype", source, "uint8"), 0)
