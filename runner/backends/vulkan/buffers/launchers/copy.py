"""The copy family."""

from __future__ import annotations

from ..call import Call


def launch(call: Call) -> None:
    for source, target in call.plan.copies:
        call.kernels.copy(call.view(source, target.dtype), call.view(target))
