"""The entry that does a gradient's arithmetic, and gives a gradient for each tensor of the body."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .drafts import Draft
from .forward import Forward


@dataclass(frozen=True)
class Operand:
    name: str  # in the rules
    shape: str  # of its gradient, as the body writes that
    is_broadcast: bool = False  # perhaps, so that the body writes terms that are yet to be summed
    dtype: str | None = None  # if it is no tensor of the rules
    is_one_number: bool = False  # it has no dims, but the body writes its gradient with one


class Kernel:
    """Where an operand is a parameter in another shape, the result is that parameter's gradient."""

    def __init__(self, forward: Forward, operands: Sequence[Operand]) -> None:
        self._forward = forward
        self.extra: dict[str, str] = {}  # parameters beside the gradient's own, with their types
        # The steps that make those: the names, the arguments, and the op that is called.
        self.preparation: list[tuple[Sequence[str], str, Draft]] = []
        self.targets: dict[str, str] = {}  # for each operand, what the body writes
        self.results: dict[str, Operand] = {}  # by name, with what each is the gradient of
        self._rules: list[str] = []
        behind = {each.name: forward.param_behind(each.name) for each in operands}
        counts, order = Counter(behind.values()), [*forward.outgoing, None]
        for operand in sorted(operands, key=lambda each: order.index(behind[each.name])):
            param = behind[operand.name]
            if param and counts[param] == 1 and not operand.is_broadcast:
                self._add_parameters(operand, param)
            else:
                self._add_own(operand)

    def _add_parameters(self, operand: Operand, param: str) -> None:
        forward = self._forward
        own, result = forward.arguments[param], forward.outgoing[param]
        self.results[result] = Operand(own, operand.shape)
        if operand.name == own and own not in forward.optional and not operand.is_one_number:
            self._rules.append(forward.new_gradient(param, shape=operand.shape))
            self.targets[operand.name] = result
        else:
            self.targets[operand.name] = view = forward.names.new(f"{result}_view")
            self._rules += [
                forward.new_gradient(param),
                f"{view} = reshape({result}, {operand.shape})",
            ]

    def _add_own(self, operand: Operand) -> None:
        forward = self._forward
        result = forward.names.new(f"grad_{operand.name}{'_terms' * operand.is_broadcast}")
        dtype = operand.dtype or f"vjp_wide({forward.dtype_of(operand.name)})"
        self._rules.append(f"{result} = new({operand.shape}, {dtype})")
        self.targets[operand.name] = result
        self.results[result] = (
            replace(operand, is_broadcast=True) if operand.is_one_number else operand
        )

    def finish(
        self, name: str, family: str, body: Mapping[str, str], views: Sequence[str] = ()
    ) -> None:
        doc = f"The arithmetic of the gradient of {self._forward.entry.name}."
        extra = [f"{param}: {kind}" for param, kind in self.extra.items()]
        self.draft = self._forward.draft(name, doc, [*views, *self._rules], family, body, extra)

    @property
    def is_whole(self) -> bool:
        """Whether it is the gradient itself."""
        return [*self.results] == [*self._forward.outgoing.values()] and not self.extra
