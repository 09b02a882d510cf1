"""A failure of a pair, as the user sees it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from opforge.core.errors import Unsupported
from opforge.core.quoting import one_line

from ..runs.tally import Failure
from .calls import Call
from .outcomes import Outcome, Traits
from .reproducer import Reproducer
from .sides import Pair


@dataclass(frozen=True)
class PairFailure(Failure):
    """`op` names the kernel and `backend` the reference. `rerun` is a Python script."""

    def __str__(self) -> str:
        head, *rest = Failure.__str__(replace(self, op="", backend="", rerun="")).splitlines()
        title = one_line(f"FAIL {self.op} against {self.backend}:")
        script = [f"    {one_line(line)}" for line in self.rerun.splitlines()]
        return "\n".join(
            [title + head.partition(":")[2], *rest, *["  rerun:"] * bool(script), *script]
        )


def failure_of(
    pair: Pair,
    call: Call,
    outcome: Outcome,
    traits: Traits,
    folder: Path | None,
    remark: str | None,
    shrunk_from: str | None,
) -> PairFailure:
    reproducer = Reproducer(pair, call, outcome, traits, folder)
    try:
        script = str(reproducer)
    except (OSError, Unsupported) as error:
        script, remark = "", f"its values could not be saved: {error}"
    tensors = {n: pair.kind.placed(x.strided(), x.offset).tensor for n, x in call.tensors.items()}
    args, kwargs = pair.forms[call.example].filled(tensors, call.numbers)
    return PairFailure(
        pair.kernel.label,
        pair.reference.label,
        outcome.finding,
        str(call),
        script,
        shrunk_from=shrunk_from,
        elements=call.elements,
        saved=", ".join(map(str, dict.fromkeys(reproducer.saved))) or None,
        remark=remark,
        args=args,
        kwargs=kwargs,
    )
