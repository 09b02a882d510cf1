"""The keys of a registry, and what each means. The loader and the JSON Schema both read these."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

VERSION = 1
OP_NAME = r"([A-Za-z_][A-Za-z0-9_]*::)?[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)?"
MAX_NAME_LENGTH = 120  # it becomes part of file names
REFERENCE = r".+\.py:[A-Za-z_][A-Za-z0-9_]*"
FREE_KEY = r"(x-|\.).*"  # at the top, a home for YAML anchors

TOP = {
    "version": f"The version of this format, which is {VERSION} when left out.",
    "defs": "Functions for rules and formulas to call, as def statements.",
    "extends": "In a registry of derived gradients, the one whose ops and defs they use.",
    "ops": "The ops, each under its name: namespace::name.overload.",
}
TEXTS = {
    "doc": "One line for `opforge list`.",
    "args": "The parameters, as in a Python function.",
    "rules": "Checks, and the results' shapes and dtypes.",
    "compute": "The dtype that operands are rounded to, if not the usual one.",
    "backward": "Steps, as in `compose`, from grad_out to grad_x: the op's gradient.",
    "template": "The Jinja template, relative to the registry, of the C routine that `own` calls.",
    "torch_returns": "What the op returns once exported to PyTorch, if not just its results.",
    "trim": "The results whose first dim the routine of `own` shortens, to the length it returns.",
    "work": "About how many steps a call takes, such as N * N, so that `check` keeps calls quick.",
    "sample": "Assignments, or `file.py:function`, that help `opforge check` to make valid calls.",
    "reference": "file.py:function, relative to the registry: the same op in NumPy.",
}
REQUIRED = {
    "args": 'args: "x: Float"',
    "rules": "rules: out = new(x.shape, x.dtype)",
}
FOLD = {
    "to": "What replaces the call: one of its tensors, or another call.",
    "when": "A condition, over anything that the rules define.",
    "after": "The op that must have made an argument: self = op(x, y).",
}


@dataclass(frozen=True)
class FamilyKeys:
    meaning: str
    example: str
    required: Mapping[str, str]
    optional: Mapping[str, str] = field(default_factory=dict)

    @property
    def every(self) -> dict[str, str]:
        return {**self.required, **self.optional}


_FORMULA = {"do": "The formula: assignments that include each result."}
_INDEXED = {"dim": "The dim that is indexed.", "index": "The positions along it."}
FAMILIES = {
    "map": FamilyKeys("A formula for each element.", "out = 2 * x", _FORMULA),
    "copy": FamilyKeys(
        "Copies views into the results.",
        "{from: x, to: out}",
        {"from": "A view, or a list of them.", "to": "Where each goes."},
    ),
    "reduce": FamilyKeys(
        "A formula with SUM, MAX and the like, over some dims.",
        "{over: -1, do: out = SUM(x)}",
        {"over": "The dim or dims that are reduced.", **_FORMULA},
    ),
    "gather": FamilyKeys(
        "Reads a tensor at the positions in another.",
        "{from: x, dim: 0, index: index, to: out}",
        {"from": "The tensor that is read.", **_INDEXED, "to": "The result."},
    ),
    "scatter": FamilyKeys(
        "Writes a tensor at the positions in another.",
        "{onto: x, from: values, dim: 0, index: index, to: out}",
        {
            "onto": "What the result starts as.",
            "from": "The values that are written.",
            **_INDEXED,
            "to": "The result.",
        },
        {"combine": "set; or add, mul, max, min, or a conditional that chooses one."},
    ),
    "window": FamilyKeys(
        "Pools or resamples the last dims.",
        "{axes: 1, start: 2 * o, count: 2, do: out = MAX(x)}",
        {
            "axes": "How many of the last dims have windows.",
            "start": "The first tap, for output position o on axis a.",
            "do": "out = x, or its SUM, MAX or MIN.",
        },
        {
            "count": "How many taps there are.",
            "step": "How far apart they are.",
            "weight": "What tap k is multiplied by.",
            "divisor": "What each axis divides a SUM by.",
        },
    ),
    "matmul": FamilyKeys("A formula around a matrix product.", "out = DOT(a, b)", _FORMULA),
    "compose": FamilyKeys(
        "Steps of other ops, as in a program. Beside `own`, they serve the other backends.",
        "out = relu(mm(a, b))",
        {"do": "The steps: assignments that include each result."},
    ),
    "indexed": FamilyKeys(
        "Says each element, with subscripts and reductions over ranges.",
        "out[i] = SUM(x[i, j] for j in range(N))",
        {"do": "Assignments to elements, which include each result."},
    ),
    "scan": FamilyKeys(
        "Carries a state along a dim.",
        "{over: -1, start: h = 0, do: h = h + x; out = h}",
        {
            "over": "The dim, or with subscripts, the index that steps along it.",
            "do": "One step: assignments to the states and the results.",
        },
        {
            "start": "Assignments that set each state before the first step.",
            "end": "Assignments made after the last step.",
            "reverse": "true, or a condition, to step from the last position to the first.",
        },
    ),
    "own": FamilyKeys(
        "Calls a hand-written routine.", "routine(out, x)", {"do": "The routine's call."}
    ),
}
ENTRY = {
    **TEXTS,
    **{name: family.meaning for name, family in FAMILIES.items()},
    "fold": "Simplifications within a program.",
}
