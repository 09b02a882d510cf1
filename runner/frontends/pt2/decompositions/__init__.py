"""PyTorch's ops that the registry has under another name, or as a few calls of other ops."""

from __future__ import annotations

from . import bits, caches, composites, counting, elementwise, sampling, scatters, windows
from .layers import LAYERS
from .table import AT_ITEM, DECOMPOSITIONS, WITHOUT_INDICES

__all__ = [
    "AT_ITEM",
    "DECOMPOSITIONS",
    "LAYERS",
    "RENAMED",
    "VIEWS",
    "WITHOUT_INDICES",
    "bits",
    "caches",
    "composites",
    "counting",
    "elementwise",
    "sampling",
    "scatters",
    "windows",
]

VIEWS = {
    f"aten::{name}": f"aten::{name.replace('.', '_copy.') if '.' in name else name + '_copy'}"
    for name in (
        *("alias", "detach", "expand", "view", "unsqueeze", "squeeze.dim", "squeeze.dims", "t"),
        *("transpose.int", "permute", "slice.Tensor", "select.int", "split_with_sizes"),
        *("split.Tensor", "unbind.int", "as_strided", "diagonal", "unfold", "view_as_real"),
    )
}
RENAMED = {
    **VIEWS,
    "aten::_neg_view": "aten::neg",
    "aten::_unsafe_view": "aten::view_copy",
    "aten::_unsafe_index.Tensor": "aten::index.Tensor",
    "aten::_unsafe_index_put": "aten::index_put",
    "aten::copysign.Scalar": "aten::copysign.Tensor",
    "aten::special_zeta.self_scalar": "aten::special_zeta",
    "aten::special_zeta.other_scalar": "aten::special_zeta",
    "aten::__lshift__.Tensor": "aten::bitwise_left_shift.Tensor",
    "aten::__lshift__.Scalar": "aten::bitwise_left_shift.Tensor_Scalar",
    "aten::__rshift__.Tensor": "aten::bitwise_right_shift.Tensor",
    "aten::__rshift__.Scalar": "aten::bitwise_right_shift.Tensor_Scalar",
}
