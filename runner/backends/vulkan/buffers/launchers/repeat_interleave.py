"""Each position of `repeats`, as often as that says."""

from __future__ import annotations

from ..call import Call
from ..picks import repeat_positions


def launch(call: Call) -> None:
    out, repeats = call.arguments()
    if out.numel:
        repeat_positions(call.kernels, call.tensor(out), call.tensor(repeats))
