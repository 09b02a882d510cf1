"""Runs an op's calls in this process, as the generated tests do. campaign.py uses workers."""

from __future__ import annotations

from opforge.core.op import OpDef
from opforge.runner.backends import Backend

from ..verdict.trial import Case, Generated, Trial, case_of
from .tally import Heading, Report, Tally

DEFAULT_COUNT = 100


def check_valid(
    op: OpDef, backend: Backend, seed: int = 0, count: int = DEFAULT_COUNT, *, first: int = 0
) -> Report:
    """Runs calls number `first` onwards, and compares each result with the reference's."""
    tally = _run_here(op, Trial(backend), seed, range(first, first + count), valid=True)
    tally.judge_the_list(seed, count)
    return tally.valid


def check_invalid(
    op: OpDef, backend: Backend, seed: int = 0, count: int = DEFAULT_COUNT, *, first: int = 0
) -> Report:
    """The backend must refuse each call in the words of `op.plan`, and write nothing."""
    trial = Trial(backend)
    trial.warm_up(op)
    return _run_here(op, trial, seed, range(first, first + count), valid=False).invalid


def _run_here(op: OpDef, trial: Trial, seed: int, indices: range, valid: bool) -> Tally:
    tally = Tally(op, trial.backend.name, ["--backend", trial.backend.name])
    for index in indices:
        ticket = Generated(seed, index, valid)
        if isinstance(case := case_of(op, ticket, trial.is_external(valid)), Case):
            heading = Heading.of(op, case, tally.entries)
            tally.add(ticket, heading, trial.attempt(op, case), ["--seed", str(seed)])
    return tally
