"""Confirms what docs/findings.md says of FBGEMM, by direct calls and without opforge.

python benchmarks/findings/confirm_fbgemm.py [WORD...]
"""

from __future__ import annotations

import importlib
from typing import Any

from confirming import Calls, confirm_calls, torch

importlib.import_module("fbgemm_gpu")
fbgemm, tensor = torch.ops.fbgemm, torch.tensor

ROWS = torch.arange(8.0).view(2, 4)
STRIDED = tensor([1.0, 9, 2, 9])[::2]


def round_trip(rows: Any) -> Any:
    return fbgemm.Fused8BitRowwiseQuantizedToFloat(fbgemm.FloatToFused8BitRowwiseQuantized(rows))


def segment_sum(values: Any) -> Any:
    return fbgemm.segment_sum_csr(1, tensor([0, 2], dtype=torch.int32), values)


CALLS: Calls = {
    # The second row keeps the stray reads within the storage.
    "quantizing float16": (lambda: round_trip(ROWS.half()[:1]), lambda: round_trip(ROWS[:1])),
    "quantizing a transposed matrix": (
        lambda: round_trip(ROWS.T),
        lambda: round_trip(ROWS.T.contiguous()),
    ),
    "segment_sum_csr of strided values": (
        lambda: segment_sum(STRIDED),
        lambda: segment_sum(STRIDED.contiguous()),
    ),
    "padding values of three dims": (
        lambda: fbgemm.jagged_to_padded_dense(torch.ones(2, 2, 2), [tensor([0, 2])], [2]),
        lambda: torch.ones(1, 2, 2, 2),
    ),
}

if __name__ == "__main__":
    confirm_calls(CALLS)
