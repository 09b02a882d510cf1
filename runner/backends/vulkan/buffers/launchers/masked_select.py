"""The elements where a mask is set."""

from __future__ import annotations

from ..call import Call
from ..picks import set_positions, take_flat


def launch(call: Call) -> None:
    out, source, mask = call.arguments()
    if out.numel:
        picks = set_positions(call.kernels, call.tensor(mask), out.numel)
        take_flat(call.kernels, call.tensor(out), call.tensor(source), picks)
