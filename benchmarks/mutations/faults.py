"""Every one-line fault that a set of small edits can make in the registry and in the C."""

from __future__ import annotations

import hashlib
import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

Edits = dict[str, list[tuple[str, str]]]  # by name: patterns, each with its replacement


def _swaps(*pairs: str) -> list[tuple[str, str]]:
    """Each pair is two words, and either may replace the other."""
    words = [pair.split() for pair in pairs]
    return [
        (rf"\b{a}\b" if a[0].isalpha() else f"(?<= ){re.escape(a)}(?= )", b)
        for pair in words
        for a, b in (pair, pair[::-1])
    ]


ANY_CODE: Edits = {
    "boundary": _swaps("< <=", "> >="),
    "condition": _swaps("== !=", "< >", "&& ||", "and or"),
    "arithmetic": [*_swaps("+ -", "<< >>", "& |"), (r"(?<=[\w)] )\*(?= )", "+"), (" // ", " % ")],
    "off by one": [(r" [+-] 1\b(?!\.)", ""), (r"(?<=[=<>] )0\b(?!\.)", "1")],
    "constant": [(r"\b(\d+\.\d+)", r"(1.001 * \1)"), (r"(?<![\w.])2(?![\w.])", "3")],
}
REGISTRY_CODE: Edits = {
    **ANY_CODE,
    "function": [
        *_swaps(
            "min max", "MIN MAX", "SUM PROD", "ANY ALL", "all any", "floor trunc", "ceil round"
        ),
        *_swaps("sin cos", "sinh tanh", "log2 log10", "sqrt rsqrt", "f32 f64", "True False"),
        (r"\bexpm1\(([^()]*)\)", r"(exp(\1) - 1)"),
        (r"\blog1p\(([^()]*)\)", r"log(1 + \1)"),
        (r"\b(?:abs|sign|as_float)\(", "("),
    ],
    "operand": [*_swaps("self other"), (r"(?<=[( ])-(?=\w)", ""), (r"\bnot ", "")],
}
RULES: Edits = {**REGISTRY_CODE, "lost rule": [(r"^\s*(?:assert |check_\w+\().*", "")]}
TYPES: Edits = {
    "looser type": [(r"\bReal\b|\bFloat\b", "Any"), (r"\bNat\b", "int"), (r"\bPos\b", "Nat")],
    "narrower type": [(r"\bAny\b", "Real"), (r"\bReal\b", "Float"), (r"\bNat\b", "Pos")],
}
C_CODE: Edits = {
    **ANY_CODE,
    "function": _swaps("of_min of_max", "true false"),
    "lost stride": [(r" \* [\w.>-]*(?:strides?|steps?)\b(?:\[[^\]]*\])*", "")],
    "lost sum": [(r" \+= ", " = ")],
    "lost statement": [(r"^\s+[\w.>*\[\]-]+(?: [-+*]?= |\().*;$", ";")],
    "narrow integer": [(r"\bconst int64_t (?=\w+ = )", "const int16_t ")],
}
FAMILIES = ("map", "reduce", "matmul", "copy", "gather", "window", "scatter", "own")
# The ops that run each file under templates/c. A header also serves its namesakes: gemm*.
USERS = {
    "elementwise.c.j2": ["add.Tensor", "where.self"],
    "reduce.c.j2": ["_softmax", "max.dim", "var.correction", "native_group_norm"],
    "matmul.c.j2": ["addmm"],
    "runtime/bytes": ["cat", "index.Tensor", "embedding"],
    "runtime/convert": ["_to_copy", "mul.Tensor", "tril", "arange"],
    "runtime/copy": ["permute_copy", "cat", "broadcast_to", "constant_pad_nd"],
    "runtime/count": ["nonzero", "masked_select"],
    "runtime/flat": ["as_strided_copy"],
    "runtime/gather": ["gather", "embedding", "index_select"],
    "runtime/gemm": ["addmm", "bmm", "convolution"],
    "runtime/lanes": ["_softmax", "max.dim", "where.self"],
    "runtime/loops": ["add.Tensor", "permute_copy"],
    "runtime/map": ["add.Tensor"],
    "runtime/maths_exp": ["exp", "expm1"],
    "runtime/maths_fmod": ["fmod.Tensor"],
    "runtime/maths_integer": ["floor_divide", "pow.Tensor_Tensor", "bitwise_right_shift.Tensor"],
    "runtime/maths_log": ["log", "log1p", "log2"],
    "runtime/maths_pow": ["pow.Tensor_Tensor"],
    "runtime/maths_saturating": ["tanh", "erf"],
    "runtime/maths_trig": ["sin", "tan", "atan2", "acos"],
    "runtime/noise": ["rand"],
    "runtime/rectangle": ["t_copy", "permute_copy", "cat"],
    "runtime/reduce": ["sum.dim_IntList", "max.dim"],
    "runtime/reducers": ["sum.dim_IntList", "max.dim", "native_group_norm"],
    "runtime/rules": ["sub.Tensor", "index_select", "view_copy"],
    "runtime/shares": ["avg_pool2d", "scatter_add"],
    "runtime/rules_data": ["index_select", "masked_scatter", "fbgemm::remap_indices_update_utils"],
    "runtime/rules_tensors": ["mean.dim", "addmm", "gather", "avg_pool2d"],
    "runtime/rules_views": [
        "roll",
        "unfold_copy",
        "split_with_sizes_copy",
        "flip",
        "_conj_physical",
    ],
    "runtime/scatter": ["scatter_add", "scatter.src"],
    "runtime/window": ["avg_pool2d", "max_pool2d_with_indices", "upsample_bilinear2d.vec"],
    "runtime/window_points": [
        "avg_pool2d",
        "max_pool2d_with_indices",
        "_adaptive_avg_pool2d",
        "_upsample_bilinear2d_aa",
    ],
    "runtime/window_pick": ["upsample_nearest2d.vec"],
    "own/batch_norm": ["_native_batch_norm_legit"],
    "own/convolution": ["convolution"],
    "own/convolution_backward": ["convolution_backward"],
    "own/cumsum": ["cumsum"],
    "own/grid_sample": ["grid_sampler_2d"],
    "own/index": ["index.Tensor", "index_put"],
    "own/index_mask": ["nonzero", "masked_select", "masked_scatter", "index.Tensor"],
    "own/masked_scatter": ["masked_scatter"],
    "own/masked_select": ["masked_select"],
    "own/nonzero": ["nonzero"],
    "own/pieces": ["cumsum", "_native_batch_norm_legit", "_pdist_forward"],
    "own/repeat_interleave": ["repeat_interleave.Tensor"],
    "own/pdist": ["_pdist_forward"],
    "own/remap": ["fbgemm::remap_indices_update_utils"],
    "own/topk": ["topk"],
}


@dataclass(frozen=True)
class Fault:
    kind: str  # formula, rule, template or support
    edit: str
    place: tuple[str, ...]  # a file under templates/c, or the keys to a text in the registry
    line: int  # counted from 0
    before: str
    after: str
    ops: tuple[str, ...]

    @property
    def name(self) -> str:
        """The same for as long as the line is, so that a run can be resumed."""
        return hashlib.sha256(repr((self.place, self.before, self.after)).encode()).hexdigest()[:10]

    @property
    def validities(self) -> list[bool]:
        """Of the calls that are worth making: an invalid one never reaches a kernel."""
        may_refuse = self.kind in ("formula", "rule") or "rules" in self.place[0]
        return [True, False] if may_refuse else [True]

    def planted_in(self, text: str) -> str:
        lines = text.split("\n")
        lines[self.line] = self.after
        return "\n".join(lines)


def sample(root: Path, seed: int) -> Iterator[Fault]:
    """All of them, taking each kind in turn, and within it each edit and each place."""
    faults = list({f.name: f for f in (*_in_registry(root), *_in_c(root))}.values())
    random.Random(seed).shuffle(faults)
    return _in_turn(faults, ["kind", "edit", "place"])


def _in_turn(faults: list[Fault], fields: list[str]) -> Iterator[Fault]:
    if not fields:
        return iter(faults)
    groups = defaultdict(list)
    for fault in faults:
        groups[getattr(fault, fields[0])].append(fault)
    rounds = itertools.zip_longest(*(_in_turn(group, fields[1:]) for group in groups.values()))
    return filter(None, itertools.chain.from_iterable(rounds))


def _edited(text: str, edits: Edits) -> Iterator[tuple[str, int, str, str]]:
    """Messages, comments and Jinja's own statements are left alone."""
    blanked = re.sub(
        r'/\*.*?\*/|\{#.*?#\}|\{%.*?%\}|\{\{.*?\}\}|"[^"\n]*"|(?:^|  )#[^\n]*',
        lambda match: re.sub(r"[^\n]", "\0", match[0]),
        text,
        flags=re.DOTALL | re.MULTILINE,
    )
    for number, (line, code) in enumerate(zip(text.split("\n"), blanked.split("\n"), strict=True)):
        for name, pairs in edits.items():
            for pattern, replacement in pairs:
                for match in re.finditer(pattern, code):
                    if "\0" not in match[0] or name in ("lost rule", "lost statement"):
                        after = line[: match.start()] + match.expand(replacement)
                        yield name, number, line, after + line[match.end() :]


def _texts(keys: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts((*keys, key), item)


def _in_registry(root: Path) -> Iterator[Fault]:
    registry = yaml.safe_load((root / "ops.yaml").read_text())
    for op, entry in registry["ops"].items():
        for keys, text in _texts(("ops", op), entry):
            is_formula = keys[2] in FAMILIES
            edits = (
                REGISTRY_CODE if is_formula else {"rules": RULES, "args": TYPES}.get(keys[2], {})
            )
            for edit, *change in _edited(text, edits):
                yield Fault("formula" if is_formula else "rule", edit, keys, *change, (op,))
    lines = registry["defs"].split("\n")
    for edit, number, *change in _edited(registry["defs"], RULES):
        header = next(line for line in lines[number::-1] if line.startswith("def "))
        call = re.compile(rf"\b{header[4:].partition('(')[0]}\(")
        users = [op for op, entry in registry["ops"].items() if call.search(entry.get("rules", ""))]
        if users:
            yield Fault("rule", edit, ("defs",), number, *change, tuple(users[:2]))


def _in_c(root: Path) -> Iterator[Fault]:
    folder = root / "templates" / "c"
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = path.relative_to(folder).as_posix()
        if name.endswith("_compact.h"):  # which the cpu backend does not build
            continue
        if prefixes := [prefix for prefix in USERS if name.startswith(prefix)]:
            kind = "support" if name.startswith("runtime/") else "template"
            ops = tuple(USERS[max(prefixes, key=len)])
            for edit, *change in _edited(path.read_text(), C_CODE):
                yield Fault(kind, edit, (name,), *change, ops)
