"""What to export: ops, dtypes, and the names that they go by."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opforge.checker.cases.valid import accepted_dtypes
from opforge.core import dtypes as all_dtypes
from opforge.core.arrays import Array
from opforge.core.errors import BadInput, Unsupported
from opforge.core.graph import Graph
from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY
from opforge.core.schema import HAS_NO_BODY, NO_BODY, Kind, Param
from opforge.core.spelling import option
from opforge.generator.c_interface import DEFAULT_NAME, namespace_problem
from opforge.generator.model import identifier_of
from opforge.runner.catalog import Catalog, Gradient

from . import Note


@dataclass(frozen=True)
class Example:
    """A call or a program, with its shapes, for a target that exports what it dispatches."""

    program: Graph
    inputs: Sequence[Array]  # for where their values decide a shape


@dataclass(frozen=True)
class Selection:
    ops: tuple[OpDef, ...]
    dtypes: tuple[str, ...] = all_dtypes.CONVERTIBLE
    namespace: str | None = None  # replaces each op's own
    tuned: bool = False
    # By an op's name, where it needs fewer than `dtypes`, as a model's ops do.
    narrowed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    examples: tuple[Example, ...] = ()
    catalog: Catalog | None = None
    named: tuple[OpDef, ...] = ()  # those that were asked for by name, and not by a glob
    # By an op's name, its gradient among `ops` or why it has none, if the target has gradients.
    gradients: Mapping[str, Gradient | str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Of the library, header or package: the namespace, if one was chosen or all ops share
        one of the user's. It is an identifier in C, CMake and Python."""
        if self.namespace:
            return self.namespace
        (shared, *others) = {op.schema.name.partition("::")[0] for op in self.ops}
        is_own = shared != "aten" and all(op.registry != REGISTRY for op in self.ops)
        return shared if is_own and not others and not namespace_problem(shared) else DEFAULT_NAME

    def name_of(self, op: OpDef) -> str:
        """Such as `acme::add.Tensor`."""
        return f"{self.namespace}::{op.schema.short_name}" if self.namespace else op.schema.name

    def symbol_of(self, op: OpDef) -> str:
        """Such as `acme_add_Tensor`."""
        return identifier_of(self.name_of(op))

    def dtypes_of(self, op: OpDef) -> tuple[str, ...]:
        return self.narrowed.get(op.schema.name, self.dtypes)

    def dtypes_for(self, op: OpDef, param: Param) -> tuple[str, ...]:
        """What a tensor or dtype parameter takes once exported. Indices, masks and parameters of
        one or two fixed dtypes are not narrowed away: the op could not be called without them."""
        chosen = self.dtypes_of(op)
        if param.kind is Kind.DTYPE:
            return tuple(name for name in chosen if name in param.allowed_dtypes)
        if re.search(rf"^\s*{re.escape(param.name)}\s*:", op.schema.rules, re.MULTILINE):
            return param.dtypes  # the rules apply its real type
        is_fixed = len(param.dtypes) <= 2
        if not _takes_floats(param) and (is_fixed or any(map(_takes_floats, op.schema.params))):
            return param.dtypes
        kept = tuple(name for name in param.dtypes if name in chosen)
        return kept or (param.dtypes if is_fixed else ())

    def main_dtypes(self, op: OpDef) -> tuple[str, ...]:
        """The exported dtypes of the op's least restricted tensor that its rules accept."""
        main = max(op.schema.params, key=lambda param: len(param.dtypes), default=None)
        exported = self.dtypes_for(op, main) if main and main.dtypes else self.dtypes_of(op)
        return tuple(name for name in accepted_dtypes(op) if name in exported)


def _takes_floats(param: Param) -> bool:
    return any(name in all_dtypes.FLOATS for name in param.dtypes)


def select(
    catalog: Catalog,
    patterns: Sequence[str],
    dtypes: Collection[str] = (),
    *,
    examples: Sequence[Example] = (),
    namespace: str | None = None,
    tuned: bool = False,
    note: Note,
) -> Selection:
    """With no patterns, the ops of the user's registry if there is one, and otherwise all.

    `examples` add the ops that they call, in the dtypes of those calls."""
    if namespace is not None and (problem := namespace_problem(namespace)):
        raise BadInput(f"{option('namespace')} {namespace!r} cannot be used: {problem}")
    everything = catalog.select(patterns) if patterns or not examples else []
    own = [op for op in everything if op.registry != REGISTRY]
    named = [pattern for pattern in patterns if not set(pattern) & set("*?[")]
    required = catalog.select(named) if named else []
    called = [step.op for example in examples for step in example.program.steps]
    asked = _with_bodies(own if own and not patterns else everything, [*required, *called], note)
    wanted = {op.schema.name: set(dtypes or _usual_dtypes(op)) for op in asked}
    for step in (step for example in examples for step in example.program.steps):
        tensors = (*step.reads(), *step.plan.outputs)
        wanted.setdefault(step.op.schema.name, set()).update(tensor.dtype for tensor in tensors)
    if not wanted:
        raise BadInput("there is no op to export")
    union = _in_order(set().union(*wanted.values()))
    derived = {
        op.schema.name: op for op in (*asked, *called) if op.schema.name not in catalog.names
    }
    selection = Selection(
        (*(catalog.op(name) for name in catalog.names if name in wanted), *derived.values()),
        union,
        namespace,
        tuned,
        {name: _in_order(names) for name, names in wanted.items() if len(names) < len(union)},
        tuple(examples),
        catalog,
        tuple(required),
    )
    _refuse_clashes(selection)
    unusable = [op for op in asked if dtypes and _is_uncallable(selection, op)]
    return _without(selection, unusable, required, note)


def _usual_dtypes(op: OpDef) -> tuple[str, ...]:
    takes_float8 = any(param.takes_float8 for param in op.schema.params)
    return all_dtypes.CONVERTIBLE if takes_float8 else all_dtypes.ALL


def _with_bodies(ops: list[OpDef], required: list[OpDef], note: Note) -> list[OpDef]:
    kept = [op for op in ops if op.schema.family != NO_BODY]
    for op in required if kept else [*required, *ops]:
        if op.schema.family == NO_BODY:
            raise Unsupported(f"{op.schema.short_name} cannot be exported: {HAS_NO_BODY}")
    if names := ", ".join(op.schema.short_name for op in ops if op not in kept):
        note(f"left out, as their entries have no body: {names}")
    return kept


def _in_order(names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in all_dtypes.ITEM_SIZE if name in names)


def _refuse_clashes(selection: Selection) -> None:
    """Symbols name files too, and some file systems ignore case."""
    seen: dict[str, OpDef] = {}
    for op in selection.ops:
        other = seen.setdefault(selection.symbol_of(op).lower(), op)
        if other is not op:
            raise BadInput(
                f"{other.schema.name} and {op.schema.name} would both be exported as "
                f"{selection.symbol_of(op)}; export them apart, or rename one"
            )


def _is_uncallable(selection: Selection, op: OpDef) -> bool:
    tensors = [param for param in op.schema.params if param.dtypes and not param.optional]
    if not all(selection.dtypes_for(op, param) for param in tensors):
        return True
    return not selection.main_dtypes(op)


def _without(
    selection: Selection, unusable: list[OpDef], named: list[OpDef], note: Note
) -> Selection:
    """Leaving an op out is an error if it was asked for by name, or if none would be left."""
    kept = tuple(op for op in selection.ops if op not in unusable)
    for op in unusable:
        if op in named or not kept:
            raise BadInput(
                f"{op.schema.short_name} has no call in {' or '.join(selection.dtypes_of(op))}; "
                f"add one of {', '.join(accepted_dtypes(op))} to {option('dtypes')}"
            )
    if unusable:
        names = ", ".join(op.schema.short_name for op in unusable)
        note(f"left out, as they take none of these dtypes: {names}")
    return replace(selection, ops=kept)
