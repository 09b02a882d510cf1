"""What a model needs that cannot be translated, and the words for all of it at once."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core.errors import Unsupported
from opforge.core.spelling import option

from .graph import title_of

NO_SUCH_OP = "no registry has it"
OTHER_CONTROL_FLOW = "write it with cond, while_loop, scan or map, the control flow that can run"


@dataclass(frozen=True)
class Gap:
    """A node that has no steps."""

    op: str
    dtype: str | None
    module: str
    why: str | None  # None if only the shape of an operand is unknown, after another gap
    origin: str = ""

    @property
    def title(self) -> str:
        return title_of(self.op, self.origin)

    @property
    def is_missing(self) -> bool:
        return self.why == NO_SUCH_OP


def require_none(title: str, gaps: Sequence[Gap], lacks_torch: bool) -> None:
    kinds = collections.defaultdict(list)
    for gap in (gap for gap in gaps if gap.why):
        kinds[gap.title, gap.why].append(gap)
    if not kinds:
        return
    lines = [f"{title} cannot run, for want of these ops:"]
    for (op, why), (first, *more) in sorted(kinds.items()):
        calls = f"{len(more) + 1} calls, the first" if more else "1 call"
        place = f"in {first.module}" if first.module else "at the top level"
        lines.append(f"  {op} ({calls} {place})" + ("" if first.is_missing else f": {why}"))
    if lacks_torch:
        lines.append(
            "PyTorch could decompose those that are not Core ATen: pip install "
            "'opforge[torch]', or call run_decompositions() on the model before saving it."
        )
    elif any(gap.is_missing for gap in gaps):
        naming = option("opforge.load", "--registry")
        lines.append(f"Write them in a registry of your own, and name it with {naming}.")
    raise Unsupported("\n".join(lines))
