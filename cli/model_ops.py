"""`opforge list --for`: the ops that a model or a program needs, and who lacks them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opforge.core.dtypes import ITEM_SIZE
from opforge.core.errors import BadInput, Unsupported
from opforge.core.graph import Graph, Step
from opforge.core.spelling import counted
from opforge.runner.backends import BACKENDS, get_backend
from opforge.runner.backends.mlir import DIALECTS, lower
from opforge.runner.frontends.ops_file import read_program
from opforge.runner.frontends.pt2 import is_model
from opforge.runner.frontends.pt2.model import Model

from .output import print_json, print_table, say

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog


@dataclass
class _Need:
    count: int = 0
    dtypes: set[str] = field(default_factory=set)  # of all its tensors
    lacking: dict[str, str] = field(default_factory=dict)  # why, by backend
    missing: str | None = None  # why no backend can run it


def list_needs(path: Path, patterns: Sequence[str], catalog: Catalog, as_json: bool) -> None:
    """Raises Unsupported, after the list, if there are ops that no backend has."""
    model = Model(path, catalog) if is_model(path) else None
    survey = model.survey() if model else None
    program = survey.program if survey else read_program(path, catalog)
    needs = _needs(program)
    for gap in survey.gaps if survey else ():
        need = needs.setdefault(gap.op, _Need())
        need.count += 1
        need.dtypes.update(filter(None, [gap.dtype]))
        need.missing = need.missing or gap.why
    if patterns:
        chosen = {op.schema.name for op in catalog.select(patterns)}
        if not (needs := {name: need for name, need in needs.items() if name in chosen}):
            raise BadInput(f"{path} has no step of {' or '.join(patterns)}")
    ops = [_fields(name, need) for name, need in needs.items()]
    ops.sort(key=lambda op: (op["missing"] is None, -op["count"], op["name"]))
    lacks = {b: [op["name"] for op in ops if b not in op["backends"]] for b in BACKENDS}
    if as_json:
        missing = [op["name"] for op in ops if op["missing"]]
        print_json({"program": path, "ops": ops, "missing": missing, "lacks": lacks})
    else:
        _print_text(program, ops)
    if model and survey and not patterns:
        model.require_no_gaps(survey.gaps)


def _needs(program: Graph) -> dict[str, _Need]:
    needs: dict[str, _Need] = {}
    kinds: dict[Any, Step] = {}
    for step in program.steps:
        need = needs.setdefault(step.op.schema.name, _Need())
        tensors = [*step.reads(), *step.plan.outputs]
        need.count += 1
        need.dtypes.update(tensor.dtype for tensor in tensors)
        kinds.setdefault((step.op, *((tensor.dtype, tensor.rank) for tensor in tensors)), step)
    for name in BACKENDS:
        for step in kinds.values():
            why = get_backend(name).lacks(step.op) or _refusal(step, name)
            if why:
                needs[step.op.schema.name].lacking.setdefault(name, why)
    return needs


def _refusal(step: Step, backend: str) -> str | None:
    """Lowering needs no tool, so a dialect can be asked about this very call. Whether it can
    narrow an int64 depends on the steps around, so only `lower` can tell that."""
    tensors = [*step.reads(), *step.plan.outputs]
    if backend not in DIALECTS or any(tensor.dtype == "int64" for tensor in tensors):
        return None
    alone = replace(step, location=None, module="")
    inputs = tuple(dict.fromkeys(step.reads()))
    try:
        lower(Graph("main", inputs, (alone,), tuple(step.plan.outputs)), backend)
    except Unsupported as error:
        return str(error).removeprefix(f"{step.op.schema.short_name}: ")
    return None


def _fields(name: str, need: _Need) -> dict[str, Any]:
    lacking = dict.fromkeys(BACKENDS, need.missing) if need.missing else need.lacking
    return {
        "name": name,
        "count": need.count,
        "dtypes": sorted(need.dtypes),
        "backends": [backend for backend in BACKENDS if backend not in lacking],
        "unsupported": lacking,
        "missing": need.missing,
    }


def _print_text(program: Graph, ops: list[dict[str, Any]]) -> None:
    rows = [
        [
            op["name"].removeprefix("aten::"),
            str(op["count"]),
            ",".join(op["dtypes"]),
            *("yes" if backend in op["backends"] else "-" for backend in BACKENDS),
        ]
        for op in ops
    ]
    print_table([["op", "calls", "dtypes", *BACKENDS], *rows])
    weights = sum(tensor.numel * ITEM_SIZE[tensor.dtype] for tensor in program.constants)
    total = f"{counted(sum(op['count'] for op in ops), 'call')} of {counted(len(ops), 'op')}"
    inputs = ", ".join(f"{tensor.name}: {tensor}" for tensor in program.inputs)
    say()
    say(
        f"{program.name}({inputs}): {total}",
        f", {weights / 1e6:,.1f} MB of weights" * bool(weights),
    )
    for backend in BACKENDS:
        by_reason: dict[str, list[str]] = {}
        for op in ops:
            if not op["missing"] and (why := op["unsupported"].get(backend)):
                by_reason.setdefault(why, []).append(op["name"].removeprefix("aten::"))
        for why, names in by_reason.items():
            say((f"{backend} lacks", "bold"), f" {', '.join(names)}: {why}")
