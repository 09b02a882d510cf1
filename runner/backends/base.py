"""What every backend does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..arrays import Result
from ..binding import Arguments
from ..op import Op

# Takes a call's args and kwargs as they came. Returns NotImplemented when they need binding.
Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Backend:
    name: str

    def run(self, op: Op, arguments: Arguments) -> Result:
        """Raises OpError before anything is written, or Unsupported for a valid call."""
        raise NotImplementedError

    def shortcut(self, op: Op) -> Shortcut | None:
        """A quicker way to make later calls, for an op that has run."""
        return None
