"""An op with a `compose` body, and the steps that one call of it takes.

templates/c/runtime/steps.c does the same in C, in the same words."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .binding import Arguments, Place, bind, tensors_of, with_tensors
from .errors import OpError, Unsupported
from .op import OpDef
from .plan import Plan
from .refusals import ABSENT, Refusal, UnknownData, refusal
from .schema import MAX_LISTED, RULES_ALONE, Param
from .tensor import Tensor

# Why a backend has no kernel for an op, if it has none.
Lacks = Callable[[OpDef], str | None]


@dataclass(frozen=True)
class Called:
    op: OpDef
    arguments: Arguments  # a tensor may be a view
    plan: Plan


@dataclass(frozen=True)
class Copied:
    source: Tensor  # may be a view, a number, or made up
    target: Tensor  # a new value, one of `Steps.results`, or an argument that is written


class ComposedOp(OpDef):
    """With an `own` body too, its steps serve only the backends that lack that."""

    @cached_property
    def callees(self) -> list[OpDef]:
        return [self.catalog.op(name) for name in self.module("steps").CALLEES]

    def run_rules(self, plan: Plan, described: dict[str, Any]) -> Plan:
        """A call is valid only if its steps are. Those that check computed data wait for a run."""
        if self.schema.family != "compose":
            return super().run_rules(plan, described)
        plan.steps = steps = self.steps(described, plan.has_data)
        super().run_rules(plan, described)
        plan.left_out_rules |= steps.checks_data and not plan.has_data
        if plan.has_data:
            try:
                steps.check_data()
            except Refusal as error:
                raise self._refusal(error, plan) from None
        return plan

    def steps(self, described: dict[str, Any], has_data: bool = False) -> Steps:
        plan = Plan(has_data)
        steps = Steps(self, plan.outputs)
        try:
            self.module("steps").steps(plan, described, steps)
        except (Refusal, MemoryError) as error:
            raise self._refusal(error, plan) from None
        return steps

    @cached_property
    def rules_alone(self) -> OpDef:
        return _RulesAlone(self)


def runs_as_steps(op: OpDef, lacks_kernel: Lacks) -> bool:
    is_composed = isinstance(op, ComposedOp)
    return is_composed and (op.schema.family == "compose" or lacks_kernel(op) is not None)


class _RulesAlone(OpDef):
    """Stays in a program when an op's steps have taken its place, to check its data."""

    def __init__(self, op: ComposedOp) -> None:
        vars(self).update(vars(op))
        params = tuple(replace(param, mutable=False) for param in op.schema.params)
        self.schema = replace(op.schema, params=params, family=RULES_ALONE, writes_values=False)
        self.identifier = f"{op.identifier}_rules"

    def run_rules(self, plan: Plan, described: dict[str, Any]) -> Plan:
        super().run_rules(plan, described)
        plan.operands = {}  # those of an `own` body
        return plan


@dataclass
class Steps:
    """What generated code calls. Tensors are told apart by identity."""

    op: ComposedOp
    results: list[Tensor]
    taken: list[Called | Copied] = field(default_factory=list)

    @property
    def called(self) -> list[Called]:
        return [each for each in self.taken if isinstance(each, Called)]

    @property
    def checks_data(self) -> bool:
        return any(each.plan.left_out_rules for each in self.called)

    def flattened(self) -> list[Called]:
        """Each call, after those that it makes in turn."""
        found: list[Called] = []
        for each in self.called:
            found += [*(each.plan.steps.flattened() if each.plan.steps else ()), each]
        return found

    def check_data(self) -> None:
        """As far as the arguments show it."""
        written: set[Tensor] = set()
        for each in self.called:
            if each.plan.left_out_rules:
                described = each.op.described(_without_data(each, written))
                with _named(), contextlib.suppress(UnknownData):
                    each.op.run_rules(Plan(), described)
            tensors = tensors_of(each.op.schema, each.arguments)
            written.update(tensor for param, _, tensor in tensors if param.mutable)

    def call(self, name: str, values: list[Any]) -> list[Tensor]:
        op = self.op.catalog.op(name)
        given = {p.name: _plain(p, v) for p, v in zip(op.schema.params, values, strict=False)}
        with _named():
            called = Called(op, bind(op.schema, (), given), Plan(has_data=False))
            blind = _without_data(called) if op.schema.shapes_read_data else called.arguments
            try:
                op.run_rules(called.plan, op.described(blind))
            except Unsupported:
                cause = f"the shape that {op.schema.short_name} gives depends on data"
                raise self.op.mistake("compose", f"{cause}, which a step's cannot") from None
        if op.schema.returns_list and len(called.plan.outputs) > MAX_LISTED:
            raise Refusal(_TOO_LONG)
        self.taken.append(called)
        return called.plan.outputs

    def appended(self, tensors: list[Tensor], tensor: Tensor) -> list[Tensor]:
        if len(tensors) == MAX_LISTED:
            raise Refusal(_TOO_LONG)
        return [*tensors, tensor]

    def stored(self, tensor: Tensor) -> Tensor:
        is_made_up = tensor.is_positions or (tensor.number is not None and tensor.rank > 0)
        return self.copy(tensor) if is_made_up else tensor

    def copy(self, tensor: Tensor) -> Tensor:
        if tensor is ABSENT:
            return tensor
        made = Plan().new(tensor.shape, tensor.dtype, [])
        self.taken.append(Copied(tensor, made))
        return made

    def expect(self, name: str, wanted: int, count: int) -> None:
        if count != wanted:
            cause = f"the steps give {count} tensors for {name}, but there must be {wanted}"
            raise self.op.mistake("compose", cause)

    def deliver(self, name: str, target: Tensor, source: Tensor) -> None:
        if target is ABSENT:
            return
        if source is ABSENT or source.shape != target.shape:
            given = "None" if source is ABSENT else source
            cause = f"the steps give {name} as {given}, but the rules make it {target}"
            raise self.op.mistake("compose", cause)
        self.taken.append(Copied(source, target))


_TOO_LONG = f"a list that steps make may have at most {MAX_LISTED} tensors (a limit)"


@contextlib.contextmanager
def _named() -> Iterator[None]:
    """A step's refusal, which starts with its op's name, is the composed op's own."""
    try:
        yield
    except OpError as error:
        raise refusal("%s", str(error)) from None


def _plain(param: Param, value: Any) -> Any:
    """A value of the rules, as a caller would give it."""
    if isinstance(value, list):
        return [bool(item) if param.truths else _plain(param, item) for item in value]
    if value is ABSENT:
        return None
    return value.number if isinstance(value, Tensor) and value.number is not None else value


def _without_data(called: Called, among: Container[Tensor] | None = None) -> Arguments:
    def blind(param: Param, place: Place, value: Any) -> Any:
        is_chosen = isinstance(value, Tensor) and (among is None or value.root in among)
        return replace(value, data=None) if is_chosen else value

    return with_tensors(called.op.schema, called.arguments, blind)
