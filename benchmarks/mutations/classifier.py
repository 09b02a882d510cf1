"""Whether `opforge check` catches a mutant and, if not, whether the mutant is wrong at all."""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import replace
from pathlib import Path

import outcomes
from mutants import USERS, Mutant, Registry
from tree import Answer, Tree

_CONTEXT_LINES = 2


class Classifier:
    def __init__(self, folder: Path, registry: Registry) -> None:
        self._folder, self._registry = folder, registry
        self.sound, self.mutated = (Tree(folder / name, registry) for name in ("sound", "mutated"))

    def close(self) -> None:
        self.sound.close()
        self.mutated.close()

    def verdict(self, mutant: Mutant, shrink: bool = False) -> Answer:
        self.sound.cpu_seconds = self.mutated.cpu_seconds = 0
        if (answer := self.sound.generate(mutant.ops))["status"] != "passed":
            raise SystemExit(f"even without a mutant: {answer['said']}")
        elements = None
        with self.mutated.applied(mutant) as is_generated:
            outcome, answer = self._outcome(mutant) if is_generated else (outcomes.UNBUILT, answer)
            if (
                shrink
                and outcome == outcomes.CAUGHT
                and answer["call"]
                and answer["said"] != "hung"
            ):
                elements = self.mutated.shrunk_size(*answer["call"][:2])
        if outcome == outcomes.SAME and not mutant.is_in_registry:
            outcome = self._by_reach(mutant)
        return {
            "outcome": outcome,
            "said": answer["said"][:300],
            "call": answer["call"],
            "elements": elements,
            "context": self._context(mutant),
            "cpu": round(self.sound.cpu_seconds + self.mutated.cpu_seconds, 1),
        }

    def _outcome(self, mutant: Mutant) -> tuple[str, Answer]:
        answer = self._check(mutant)
        if answer["status"] == "passed":
            return self._by_difference(mutant)
        if answer["status"] == "unsupported":
            return outcomes.UNBUILT, answer
        # Without the mutant, the call of that number must pass.
        sound = self.sound.ask("check", ops=mutant.ops, validities=[True], only=answer["call"])
        return outcomes.CAUGHT if sound["status"] == "passed" else outcomes.BROKEN, answer

    def _check(self, mutant: Mutant) -> Answer:
        return self.mutated.ask(
            "check", ops=mutant.ops, validities=mutant.validities, dtypes=mutant.dtypes
        )

    def _by_difference(self, mutant: Mutant) -> tuple[str, Answer]:
        found: dict[str, Answer] = {}
        for valid, op in itertools.product(mutant.validities, mutant.ops):
            path = self._folder / f"{op}.{valid}.{'.'.join(mutant.dtypes)}.calls"
            if not path.exists():
                answer = self.sound.ask(
                    "record", op=op, valid=valid, dtypes=mutant.dtypes, path=str(path)
                )
                if answer["status"] != "passed":
                    return outcomes.BROKEN, answer
            answer = self.mutated.ask("replay", op=op, path=str(path))
            if answer["status"] == "unsupported":
                return outcomes.UNBUILT, answer
            # A replay that crashed or hung has no outcome of its own.
            outcome = answer["outcome"] if answer["status"] == "passed" else outcomes.INPUTS
            if outcome == outcomes.CONTRACT and mutant.group != USERS:
                outcome = outcomes.INPUTS  # a built-in op's domain or reference could have told
            found[outcome] = answer
            if outcome in (outcomes.BOUND, outcomes.INPUTS):
                break
        gravest = min(found, key=outcomes.SURVIVORS.index)
        return gravest, found[gravest]

    def _by_reach(self, mutant: Mutant) -> str:
        """Puts a trap before the line. Where that does not compile, the line may have run."""
        with self.mutated.applied(replace(mutant, after=f"__builtin_trap(); {mutant.before}")):
            if self._by_difference(mutant)[0] != outcomes.SAME:
                return outcomes.SAME
        with self.mutated.applied(replace(mutant, after=f"@ {mutant.before}")):
            is_compiled = self._check(mutant)["status"] != "passed"
        return outcomes.UNREACHED if is_compiled else outcomes.UNBUILT

    def _context(self, mutant: Mutant) -> tuple[list[str], list[str]]:
        if mutant.is_in_registry:
            text = str(functools.reduce(operator.getitem, mutant.place, self._registry))
        else:
            text = (self.sound.folder / "templates" / "c" / mutant.place[0]).read_text()
        lines, at = text.rstrip().split("\n"), mutant.line
        return lines[:at][-_CONTEXT_LINES:], lines[at + 1 :][:_CONTEXT_LINES]
