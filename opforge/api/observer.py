"""How a caller hears of a long job while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

Item = TypeVar("Item")


class Observer:
    """Does nothing. A subclass may show notes and progress, as the command line's does."""

    def note(self, text: str) -> None:
        """Something that is no error, but that the user may want to know."""

    def track(
        self, items: Sequence[Item], label: str, describe: Callable[[Item], str] | None = None
    ) -> Iterable[Item]:
        """Gives back the steps of a job, as each is about to be taken."""
        return items

    def checking(self, calls: float) -> AbstractContextManager[Callable[[Any], None]]:
        """Around a check of ops. It gives the function to call with the `Check` of each call."""
        return nullcontext(lambda check: None)

    def reported(self, report: Any, is_whole: bool) -> None:
        """A report that has just gained a measurement or a backend, and then the whole of it."""

    def starting(self, command: str, is_call: bool, explanation: Sequence[str]) -> None:
        """Before `run` or `lower` does its work, with what was folded and fused."""

    # These three tell who would be to blame if `run` lost its process.

    def loading(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def running(
        self, title: str, identity: dict[str, Any], backend: str
    ) -> AbstractContextManager[None]:
        return nullcontext()

    def judging(self, started: bool) -> None:
        """The reference that `against` names has started or ended its turn."""


SILENT = Observer()
