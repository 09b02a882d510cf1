"""Mutants that are wrong only in float16 or bfloat16."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from edits import C_CODE, Edits, edited
from mutants import FAMILIES, HALVES, Mutant, Registry, c_files, in_registry, texts_of

DTYPES = ("float16", "bfloat16")
# Shortcuts that a kernel might take because "16 bits will not show it". {0} is the argument.
CHEAPER = {
    "exp": ["(max(1 + {0} / 256, 0) ** 256)", "exp(max(min({0}, 10), -10))"],
    "expm1": ["(exp({0}) - 1)"],
    "log1p": ["log(1 + {0})"],
    "log": ["(64 * ({0} ** 0.015625 - 1))"],
    "tanh": ["max(min({0} * (27 + {0} * {0}) / (27 + 9 * {0} * {0}), 1), -1)"],
    "erf": ["tanh(1.2025 * {0})"],
    "sin": ["sin({0} - 6.28125 * round({0} / (2 * pi)))"],
    "cos": ["cos({0} - 6.28125 * round({0} / (2 * pi)))"],
    "atan": ["({0} / (1 + 0.28 * {0} * {0}) if abs({0}) < 1 else atan({0}))"],
    "sqrt": ["({0} * rsqrt({0}))"],
    "rsqrt": ["(0.98 * rsqrt({0}))"],
    "MAX": ["min(MAX({0}), 0)"],
}
CONVERSION_EDITS: Edits = {
    **C_CODE,
    "truncation": [
        (r"round_off\((.*), (\d+)\)", r"((\1) >> \2)"),
        (r"(?<=\[i\], )0(?=\);)", "3"),  # the rounding mode of the instruction
    ],
    "ties away": [(r" - 1 \+ \(bits >> dropped & 1\)", "")],
    "other dtype": [(r"_float16\(", "_bfloat16("), (r"_bfloat16\(", "_float16(")],
    "mask": [(r"\b(0x[0-9a-f]+)\b(?![.p])", r"(\1 >> 1)")],
    "lost case": [(r"^    if \(.*\) return .*;$", "")],
}
_SUMS = r"(?:sums?|squares|before|blocks|s[0-3])(?:\[\w+\])*"
ACCUMULATOR_EDITS: Edits = {
    "in C": [
        (r"\bv_add(?=[(,])", "add_in_16"),
        (r"= ((?:gemm|v)_fma\(.*\));", r"= round16(\1);"),
        (rf"\b({_SUMS}) \+= ([^,;]*)(?=[,;])", r"\1 = add_in_16(\1, \2)"),
    ]
}
_OF_HALVES = re.compile(r"float16|round_off|halves|HALVES")
_CONVERTING_OPS = ("_to_copy", "mul.Tensor", "amax", "mean.dim")  # reductions convert one by one


def in_halves(root: Path, registry: Registry) -> Iterator[Mutant]:
    yield from _in_conversions(root)
    yield from _accumulators_in_c(root)
    for op, entry in registry["ops"].items():
        for keys, text in texts_of(("ops", op), entry):
            if keys[2] in FAMILIES[:3]:
                yield from _in_formula(op, keys, text)
    for mutant in in_registry(registry):
        if mutant.kind == "formula" and mutant.place[2] in FAMILIES[:3]:
            # A change of 0.1% would be lost in the rounding.
            after = mutant.after.replace("(1.001 * ", "(1.03 * ")
            yield replace(mutant, group=HALVES, after=after, dtypes=DTYPES)


def _in_conversions(root: Path) -> Iterator[Mutant]:
    for name, text, _ in c_files(root):
        if name.startswith("runtime/convert"):
            lines = text.split("\n")
            for edit, change in edited(text, CONVERSION_EDITS):
                header = next(line for line in lines[change[0] :: -1] if line[:1].strip())
                if _OF_HALVES.search(header + change[1]):
                    yield Mutant(HALVES, "conversion", edit, (name,), *change, _CONVERTING_OPS)


def _accumulators_in_c(root: Path) -> Iterator[Mutant]:
    for name, text, ops in c_files(root):
        if name.startswith(("runtime/maths", "runtime/lanes")) or "winograd" in name:
            continue  # their sums are short, or feed an estimate
        for edit, change in edited(text, ACCUMULATOR_EDITS):
            yield Mutant(HALVES, "accumulator", edit, (name,), *change, ops, DTYPES)


def _in_formula(op: str, keys: tuple[str, ...], text: str) -> Iterator[Mutant]:
    for number, line in enumerate(text.split("\n")):
        unchanged = Mutant(HALVES, "", "", keys, number, line, line, (op,), DTYPES)
        for function, after in _with_cheaper_functions(line):
            yield replace(unchanged, kind="approximation", edit=function, after=after)
        if assignment := re.fullmatch(r"(\w+) = (.*)", line):
            is_result = assignment[1] == "out" or text.rstrip().endswith(line)
            yield from _with_rounding(unchanged, assignment[1], assignment[2], is_result)


def _with_rounding(unchanged: Mutant, name: str, value: str, is_result: bool) -> Iterator[Mutant]:
    if not re.search(r" [-+*/] |\b(?:exp|log|sqrt|rsqrt|sin|cos|tan|erf|pow|SUM|DOT)", value):
        return  # it only moves or compares
    way, edit = ("truncate", "truncated result") if is_result else ("round", "rounded step")
    step = (rf"(const of_vec {name} = )(.*);", rf"\1{way}16(\2);")
    after = f"{name} = {way}16({value})"
    yield replace(unchanged, kind="rounding", edit=edit, after=after, patch=step)
    if "SUM(" in value:
        sums = (r"(sum_\d+_partial(?:\.next)?(?:,| =) )v_add\b", r"\1add_in_16")
        after = unchanged.before.replace("SUM(", "SUM_in_16(")
        yield replace(unchanged, kind="accumulator", edit="in a formula", after=after, patch=sums)


def _with_cheaper_functions(line: str) -> Iterator[tuple[str, str]]:
    for call in re.finditer(rf"\b({'|'.join(CHEAPER)})\(", line):
        depth, end = 1, call.end()
        while depth and end < len(line):
            depth += {"(": 1, ")": -1}.get(line[end], 0)
            end += 1
        for cheaper in CHEAPER[call[1]]:
            argument = line[call.end() - 1 : end]
            yield call[1], line[: call.start()] + cheaper.format(argument) + line[end:]
