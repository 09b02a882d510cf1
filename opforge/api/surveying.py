"""`survey`: the ops that a model or a program needs, and who lacks them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opforge.core.dtypes import ITEM_SIZE
from opforge.core.errors import BadInput, Unsupported
from opforge.core.graph import Graph, Step
from opforge.runner.backends import BACKENDS, get_backend
from opforge.runner.backends.mlir import DIALECTS, lower
from opforge.runner.catalog import Catalog
from opforge.runner.frontends.ops_file import read_program
from opforge.runner.frontends.pt2 import is_model
from opforge.runner.frontends.pt2.model import Model

from .parameters import Names, PathLike, names_of, path_of


@dataclass
class _Need:
    count: int = 0
    dtypes: set[str] = field(default_factory=set)  # of all its tensors
    lacking: dict[str, str] = field(default_factory=dict)  # why, by backend
    missing: str | None = None  # why no backend can run it


class Survey(NamedTuple):
    signature: str  # its name and its inputs
    weight_bytes: int
    ops: list[dict[str, Any]]  # each one's name, count, dtypes, backends, unsupported and missing
    missing: list[str]  # the ops that no backend has
    lacks: dict[str, list[str]]  # by backend
    problem: str | None  # why the model cannot run


def survey(catalog: Catalog, /, path: PathLike, ops: Names | None = None) -> Survey:
    """The ops of a model or a program, or just those among `ops`, and what each backend lacks."""
    path, patterns = path_of("path", path), names_of("ops", ops)
    model = Model(path, catalog) if is_model(path) else None
    found = model.survey() if model else None
    program = found.listed if found else read_program(path, catalog)
    needs = _needs(program)
    for gap in found.gaps if found else ():
        need = needs.setdefault(gap.op, _Need())
        need.count += 1
        need.dtypes.update(filter(None, [gap.dtype]))
        need.missing = need.missing or gap.why
    if patterns:
        chosen = {op.schema.name for op in catalog.select(patterns)}
        if not (needs := {name: need for name, need in needs.items() if name in chosen}):
            raise BadInput(f"{path} has no step of {' or '.join(patterns)}")
    rows = [_fields(name, need) for name, need in needs.items()]
    rows.sort(key=lambda op: (op["missing"] is None, -op["count"], op["name"]))
    lacks = {b: [op["name"] for op in rows if b not in op["backends"]] for b in BACKENDS}
    missing, problem = [op["name"] for op in rows if op["missing"]], None
    try:
        if model and found and not patterns:
            model.require_no_gaps(found.gaps)
    except Unsupported as error:
        problem = str(error)
    weights = sum(tensor.numel * ITEM_SIZE[tensor.dtype] for tensor in program.constants)
    inputs = ", ".join(f"{tensor.name}: {tensor}" for tensor in program.inputs)
    return Survey(f"{program.name}({inputs})", weights, rows, missing, lacks, problem)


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
    if step.op.schema.shapes_read_data and not step.plan.outputs:  # it is lowered for its data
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
