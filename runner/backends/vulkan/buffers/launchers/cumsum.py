"""Running sums."""

from __future__ import annotations

from ..call import Call
from ..chains import Chains


def launch(call: Call) -> None:
    out, source, dim = call.arguments()
    if out.numel:
        Chains(call.kernels, call.shader()).scan(call.tensor(out), call.tensor(source), dim)
