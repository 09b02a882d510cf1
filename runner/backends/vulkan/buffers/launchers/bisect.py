"""Binary searches, one for each invocation."""

from __future__ import annotations

from opforge.core.checks import ABSENT

from ..call import Call
from ..items import Walked, for_each_item


def launch(call: Call) -> None:
    out, rows, order, keys, common, passes_equals = call.arguments()
    if out.numel == 0:
        return
    kernels, length, has_order = call.kernels, rows.shape[1], order is not ABSENT
    if length == 0:
        kernels.copy(kernels.number(0, out.dtype), call.tensor(out))
        return
    table = kernels.dense(call.tensor(rows, common)).sliced(1, 0, 1)
    places = kernels.dense(call.tensor(order)).sliced(1, 0, 1) if has_order else table
    tensors = [
        Walked(call.tensor(out)),
        Walked(table, length - 1, common),
        Walked(places, length - 1),
        Walked(call.tensor(keys, common), 0, common),
    ]
    for_each_item(kernels, call.shader(), out.shape, tensors, [(length, has_order, passes_equals)])
