"""Gives a family's formula its types, from the dtypes that the entry allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from opforge.core import expr as f
from opforge.core.expr import Apply, Formula, Load, Local, Uniform
from opforge.core.integer_bounds import BIT, within
from opforge.core.schema import Kind

from ..formulas.facts import Facts, Leaf, needs_float
from ..formulas.types import Computing, Typing, dtype_of
from ..rules import ir
from ..rules.possible_dtypes import FLOATS, Dtypes, PossibleDtypes
from ..rules.primitives import apply
from .base import MAX_OPERANDS, Family


def typed(family: Family, formula: Formula, dtype: ir.Expr, product: str | None = None) -> Formula:
    """`dtype` is the one that operands promote to. `product` is the operand that is the DOT."""
    possible = PossibleDtypes(family.rules)
    tensors = {Load(o.name): possible(o.tensor) for o in formula.operands if not o.is_truth}
    leaves: dict[Leaf, Dtypes] = {t: each for t, each in tensors.items() if t.name != product}
    leaves |= {Uniform(name): possible(value) for name, value in formula.uniforms}
    numeric = formula.numeric_outputs
    is_float = needs_float(formula) or possible(dtype) <= FLOATS

    def is_float_despite(integers: frozenset[Leaf]) -> bool:
        others = (each for tensor, each in tensors.items() if tensor not in integers)
        return is_float or any(each & FLOATS for each in others)

    may_be_float = is_float or bool(possible(dtype) & FLOATS)
    float_test = ir.TRUE if is_float else apply("is_float", dtype)
    facts = Facts(formula, leaves, is_float)
    # Otherwise a formula with no floats computes in its tensors' dtype, and wraps as PyTorch does.
    needs_int64 = "compute" not in family.entry.fields and _uses_an_integer_total(formula, facts)
    computing = Computing(is_float, may_be_float or needs_int64, float_test, is_float_despite)
    typing = Typing(formula, facts, computing)

    def is_stored_as_integer(output: f.Output) -> bool:
        value = facts.of(Local(output.step.name))
        if value is None or value.undecided or within(value.bounds, BIT):
            return False
        # Otherwise the compute dtype is a float only when this result is.
        is_apart = output is not numeric[0] or "compute" in family.entry.fields
        is_beside_floats = is_float_despite(frozenset()) or (is_apart and may_be_float)
        return (is_beside_floats or needs_int64) and not possible(output.tensor) <= FLOATS

    result = typing.typed(o.step.name for o in numeric if is_stored_as_integer(o))
    _check_bits(family, formula, result, facts, dtype, is_float)
    if len(result.operands) + len(result.outputs) > MAX_OPERANDS:
        cause = f"a formula may use at most {MAX_OPERANDS} tensors (a limit), and one that may hold"
        raise family.error(f"{cause} integers or floats counts twice; declare it Integer or Float")
    may_spare = "compute" not in family.entry.fields and is_float
    return _planned(family, formula, result, set(_unrounded(result, facts, may_spare)), possible)


def _uses_an_integer_total(formula: Formula, facts: Facts) -> bool:
    """Whether a sum or a product of integers is more than the one result, whose dtype it has."""
    totals = [step for step in formula.steps if step.reducer in ("sum", "prod")]
    values = (facts.of(Local(step.name)) for step in totals)
    if not any(value and not value.undecided for value in values):
        return False
    later = formula.steps[formula.steps.index(totals[0]) + 1 :]
    return len(formula.outputs) > 1 or any(s.reducer or isinstance(s.value, Apply) for s in later)


def _planned(
    family: Family, source: Formula, result: Formula, unrounded: set[str], possible: PossibleDtypes
) -> Formula:
    """The rules compute each new number, so that one that overflows is refused while planning."""
    given = {value for _, value in source.uniforms}
    uniforms = []
    for name, value in result.uniforms:
        if possible(value).isdisjoint(FLOATS):
            unrounded.add(name)
        uniforms.append((name, value if value in given else family.builder.let(name, value)))
    return replace(result, uniforms=tuple(uniforms), unrounded=tuple(sorted(unrounded)))


def _check_bits(
    family: Family, source: Formula, result: Formula, facts: Facts, dtype: ir.Expr, is_float: bool
) -> None:
    refuse = family.builder.refuse_if
    if result.has_real_bit_operators:
        if is_float:
            raise family.error("& | ^ ~ << >> work on integers, not floats; a power is written **")
        refuse(apply("is_float", dtype), "the formula works on bits, so it cannot be ", dtype)
    for leaf in sorted(facts.must_be_integers, key=lambda leaf: leaf.name):
        its = dtype_of(source, leaf)
        refuse(
            apply("is_float", its), f"the formula works on the bits of {leaf.name}, which is ", its
        )
    for leaf in _inverted(source, facts.leaves) if result.integers else ():
        is_bool = apply("==", dtype_of(source, leaf), ir.Const("bool", Kind.DTYPE))
        refuse(is_bool, f"{leaf.name} is bool, but ~ takes it as an integer here; write 'not'")


def _inverted(formula: Formula, leaves: Mapping[Leaf, Dtypes]) -> list[Leaf]:
    """The leaves that reach a `~` as a bool in some calls, and as an integer in others."""
    steps = {step.name: step.value for step in formula.steps}
    nodes = f.parts_in(formula.steps)
    pending = [n.args[0] for n in nodes if isinstance(n, Apply) and n.name == "bit_not"]
    found: dict[Leaf, None] = {}
    while pending:
        match pending.pop():
            case Local(name) if name in steps:
                pending.append(steps.pop(name))
            case Apply("bit_and" | "bit_or" | "bit_xor", args):
                pending += args
            case Load() as leaf if leaves.get(leaf, frozenset()) > {"bool"}:
                found[leaf] = None
    return list(found)


def _unrounded(formula: Formula, facts: Facts, may_spare: bool) -> Iterator[str]:
    """What has no cause to pass through a 16-bit float: integers and, with `may_spare`, a tensor
    that may hold them or a number, if it is never combined with a tensor that may hold floats."""
    tensors = {
        operand.name: facts.leaves.get(Load(operand.name), FLOATS) for operand in formula.operands
    }
    yield from (name for name, possible in tensors.items() if possible.isdisjoint(FLOATS))
    if not may_spare:
        return
    floats = {o.name for o in formula.operands if tensors[o.name] & FLOATS and not o.is_integer}
    for step in formula.steps:
        if f.names_read(step.value) & floats:
            floats.add(step.name)
    apart: dict[Leaf, bool] = {}
    for step in formula.steps:
        for node in f.parts_of(Apply("step", (step.value,))):
            args = node.args if isinstance(node, Apply) else ()
            for leaf in (arg for arg in args if isinstance(arg, Leaf)):
                read = {name for arg in args if arg != leaf for name in f.names_read(arg)}
                is_apart = read.isdisjoint(floats) and (isinstance(leaf, Load) or bool(read))
                apart[leaf] = apart.get(leaf, True) and is_apart
    for leaf, is_apart in apart.items():
        if is_apart and (isinstance(leaf, Uniform) or not tensors[leaf.name] <= FLOATS):
            yield leaf.name
