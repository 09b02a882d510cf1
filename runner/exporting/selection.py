"""What to export: ops, dtypes, and the names that they go by."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...generator import dtypes as all_dtypes
from ...generator.errors import BadInput
from ...generator.model import identifier_of
from ...generator.paths import REGISTRY
from ...generator.schema import Kind, Param
from ..arrays import Array
from ..catalog import Catalog
from ..op import Op
from ..programs.model import Program
from . import Note

DEFAULT_NAME = "opforge_ops"
_NAMESPACE = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
_LONGEST_NAMESPACE = 64
_RESERVED = ("of", "opforge")  # the prefix and the header of the calling convention


@dataclass(frozen=True)
class Example:
    """A call or a program, with its shapes, for a target that exports what it dispatches."""

    program: Program
    inputs: Sequence[Array] | None = None  # for where their values decide a shape


@dataclass(frozen=True)
class Selection:
    ops: tuple[Op, ...]
    dtypes: tuple[str, ...] = all_dtypes.ALL
    namespace: str | None = None  # replaces each op's own
    tuned: bool = False
    # By an op's name, where it needs fewer than `dtypes`, as a model's ops do.
    narrowed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    examples: tuple[Example, ...] = ()

    @property
    def name(self) -> str:
        """Of the library, header or package: the namespace, if one was chosen or all ops share
        one of the user's. It is an identifier in C, CMake and Python."""
        if self.namespace:
            return self.namespace
        (shared, *others) = {op.schema.name.partition("::")[0] for op in self.ops}
        is_own = shared != "aten" and all(op.registry != REGISTRY for op in self.ops)
        return shared if is_own and not others and not namespace_problem(shared) else DEFAULT_NAME

    def name_of(self, op: Op) -> str:
        """Such as `acme::add.Tensor`."""
        return f"{self.namespace}::{op.schema.short_name}" if self.namespace else op.schema.name

    def symbol_of(self, op: Op) -> str:
        """Such as `acme_add_Tensor`."""
        return identifier_of(self.name_of(op))

    def dtypes_of(self, op: Op) -> tuple[str, ...]:
        return self.narrowed.get(op.schema.name, self.dtypes)

    def dtypes_for(self, op: Op, param: Param) -> tuple[str, ...]:
        """What a tensor or dtype parameter takes once exported. Indices, masks and parameters of
        one or two fixed dtypes are not narrowed away: the op could not be called without them."""
        chosen = self.dtypes_of(op)
        if param.kind is Kind.DTYPE:
            return tuple(name for name in chosen if name in all_dtypes.ALL)
        is_fixed = len(param.dtypes) <= 2
        if not _takes_floats(param) and (is_fixed or any(map(_takes_floats, op.schema.params))):
            return param.dtypes
        kept = tuple(name for name in param.dtypes if name in chosen)
        return kept or (param.dtypes if is_fixed else ())


def _takes_floats(param: Param) -> bool:
    return any(name in all_dtypes.FLOATS for name in param.dtypes)


def namespace_problem(namespace: str) -> str | None:
    if not _NAMESPACE.fullmatch(namespace):
        return "it must start with a letter, and hold only ASCII letters, digits and single _"
    if len(namespace) > _LONGEST_NAMESPACE:
        return f"it is longer than {_LONGEST_NAMESPACE} characters (a limit)"
    return "opforge's own names start with that" if namespace.lower() in _RESERVED else None


def select(
    catalog: Catalog,
    patterns: Sequence[str],
    dtypes: Collection[str] = (),
    *,
    needed: Mapping[str, Collection[str]] | None = None,
    examples: Sequence[Example] = (),
    namespace: str | None = None,
    tuned: bool = False,
    note: Note,
) -> Selection:
    """With no patterns, the ops of the user's registry if there is one, and otherwise all.

    `needed` adds ops by their full names, each in the given dtypes as well as in `dtypes`, and
    `examples` add the ops that they call."""
    if namespace is not None and (problem := namespace_problem(namespace)):
        raise BadInput(f"--namespace {namespace!r} cannot be used: {problem}")
    everything = catalog.select(patterns) if patterns or (needed is None and not examples) else []
    own = [op for op in everything if op.registry != REGISTRY]
    asked = own if own and not patterns else everything
    wanted = {op.schema.name: set(dtypes or all_dtypes.ALL) for op in asked}
    for name, names in (needed or {}).items():
        wanted.setdefault(name, set(dtypes)).update(names)
    for step in (step for example in examples for step in example.program.steps):
        tensors = (*step.reads(), *step.plan.outputs)
        wanted.setdefault(step.op.schema.name, set()).update(tensor.dtype for tensor in tensors)
    if not wanted:
        raise BadInput("there is no op to export")
    union = _in_order(set().union(*wanted.values()))
    selection = Selection(
        tuple(catalog.op(name) for name in catalog.names if name in wanted),
        union,
        namespace,
        tuned,
        {name: _in_order(names) for name, names in wanted.items() if len(names) < len(union)},
        tuple(examples),
    )
    _refuse_clashes(selection)
    named = [pattern for pattern in patterns if not set(pattern) & set("*?[")]
    return _callable_part(selection, catalog.select(named) if named else [], note)


def _in_order(names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in all_dtypes.ITEM_SIZE if name in names)


def _refuse_clashes(selection: Selection) -> None:
    """Symbols name files too, and some file systems ignore case."""
    seen: dict[str, Op] = {}
    for op in selection.ops:
        other = seen.setdefault(selection.symbol_of(op).lower(), op)
        if other is not op:
            raise BadInput(
                f"{other.schema.name} and {op.schema.name} would both be exported as "
                f"{selection.symbol_of(op)}; export them apart, or rename one"
            )


def _callable_part(selection: Selection, named: Sequence[Op], note: Note) -> Selection:
    kept, left_out = list[Op](), list[str]()
    for op in selection.ops:
        tensors = [p for p in op.schema.params if p.dtypes and not p.optional]
        stuck = next((p for p in tensors if not selection.dtypes_for(op, p)), None)
        if stuck is None:
            kept.append(op)
        elif op in named or len(left_out) == len(selection.ops) - 1:
            raise BadInput(
                f"{op.schema.short_name}: {stuck.name} takes {', '.join(stuck.dtypes)}, "
                f"but --dtypes has only {', '.join(selection.dtypes_of(op))}"
            )
        else:
            left_out.append(op.schema.short_name)
    if left_out:
        note(f"left out, as they take none of these dtypes: {', '.join(left_out)}")
    return replace(selection, ops=tuple(kept))
