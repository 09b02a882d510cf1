"""Names a dispatch's parameters and constants, from templates/export/vulkan/parameters.yaml."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from opforge.core import dtypes
from opforge.core.expr import Flag
from opforge.core.graph import Step
from opforge.runner.backends.vulkan.buffers.call import shader_file
from opforge.runner.backends.vulkan.buffers.interface import interface_of
from opforge.runner.backends.vulkan.buffers.kernels import FIRST_FORM_ID

from ..rendering import FOLDER
from .recording import Dispatch
from .shaders import Module

Json = dict[str, Any]

ROW_BYTES = 16
_FORMATS = {"uint": "I", "int": "i", "float": "f", "double": "d", "int64_t": "q"}
_FORMATS |= {f"{kind}vec{n}": code * n for kind, code in ("uI", "ii") for n in (2, 3, 4)}
_REALS = {"float32": "float", "float64": "double", "int64": "int64_t"}  # the rest are int
_ACCESSES = ("single elements", "four aligned elements at once", "four elements a stride apart")
_NOISE = "it holds no elements, but two uint64: the random seed, and the first element's number"
ORIGINS = {
    0: "its elements are stored",
    1: "it holds no elements: each is its own offset",
    2: "it holds no elements, but a uint: those at lower offsets are true",
    3: _NOISE,
    4: _NOISE,
    8: "it holds records of a scale and 8-bit levels",
    9: "it holds records of a scale and 4-bit levels",
    10: "it holds records of a scale, a zero point and 8-bit levels",
    11: "it holds records of a scale, a zero point and 4-bit levels",
}
_TENSOR_ROW = {
    "uint {}_base": "Where the tensor lies in a binding that it shares, in units of 16 bytes.",
    "uint {}_run": "If it holds levels, how many each record has.",
    "uvec2 {}_divider": "m and s, where offset / run is offset * m >> 32 + s.",
}


@functools.cache
def _entries() -> dict[str, Json]:
    entries: dict[str, Json] = yaml.safe_load((FOLDER / "vulkan/parameters.yaml").read_bytes())
    return entries


def entry_of(module: Module) -> tuple[str, Json]:
    part = next(part for part in module.parts if part in _entries())
    return part.rpartition("/")[2].removesuffix(".glsl").removesuffix(".comp.j2"), _entries()[part]


def tensor_names(module: Module) -> dict[int, str]:
    """By binding."""
    forms = {n - FIRST_FORM_ID + 1: name for n, name in module.constants.items()}
    return {slot: name.removeprefix("form_") for slot, name in forms.items() if slot > 0}


def binding_names(module: Module) -> dict[int, str]:
    """A binding that several tensors share has all their names."""
    names, homes = tensor_names(module), str(module.defines.get("OF_HOMES", "")).split(",")
    held: dict[int, list[str]] = {0: ["parameters"]}
    for slot, name in names.items():
        held.setdefault(int(homes[slot - 1]) if homes[0] else slot, []).append(name)
    return {binding: ", ".join(each) for binding, each in held.items()}


def origin_of(constants: Sequence[int], binding: int) -> str:
    return ORIGINS[constants[FIRST_FORM_ID + binding - 1] >> 12]


def described_constants(module: Module, values: Sequence[int]) -> list[Json]:
    described = []
    for number, name in module.constants.items():
        value = values[number] if number < len(values) else None
        if value is None:  # the shader's default stands
            continue
        if number == 0:
            meaning = f"Arithmetic is in {dtypes.NAMES[value]}."
        elif number < FIRST_FORM_ID:
            meaning = entry_of(module)[1]["constants"][name]
        else:
            meaning = (
                f"Binding {number - FIRST_FORM_ID + 1} is {dtypes.NAMES[value & 15]}, accessed as "
                f"{_ACCESSES[value >> 8 & 15]}; {ORIGINS[value >> 12]}."
            )
        described.append({"id": number, "name": name, "value": value, "meaning": meaning})
    return described


def one_at_a_time(module: Module, constants: Sequence[int]) -> tuple[int, ...]:
    """The constants with which a shader that takes four elements at once takes any shape."""
    if module.constants.get(1) != "OF_WIDTH":
        return tuple(constants)
    forms = (form & ~0xF00 for form in constants[FIRST_FORM_ID:])
    return constants[0], 1, *constants[2:FIRST_FORM_ID], *forms


def _number_meaning(step: Step, name: str) -> str:
    if step.op.schema.param(name):
        return f"The argument `{name}`."
    if name == "COUNT":
        return "The number of elements in a row."
    if "_test" in name:
        return f"Whether the formula's condition on `{name.partition('_test')[0]}` holds."
    return f"What the op's entry works out as, or from, `{name.rstrip('_')}`."


class Parameters:
    """The fields of one dispatch's binding 0, and their values."""

    def __init__(self, dispatch: Dispatch, module: Module) -> None:
        block, given = dispatch.bindings[0], dispatch.pipeline.constants
        assert isinstance(block, bytes)
        self._block, self._end = block, 0
        self._real = _REALS.get(dtypes.NAMES[given[0]], "int")
        self.kind, entry = entry_of(module)
        self.words = list(struct.unpack(f"<{len(block) // 4}I", block))
        self.fields: list[Json] = []
        self.values: Json = {}
        constants = {name: given[n] for n, name in module.constants.items() if n < len(given)}
        self.groups = entry["groups"]
        if isinstance(self.groups, dict):
            ((constant, rules),) = self.groups.items()
            self.groups = rules[constants[constant]]

        step, tensors = dispatch.step, tensor_names(module)
        for slot in range(1, int(module.defines.get("OF_TENSOR_ROWS", 0)) + 1):
            name = tensors.get(slot, f"operand{slot}")
            self._row({key.format(name): text for key, text in _TENSOR_ROW.items()})
        if dispatch.pipeline.variant.source == shader_file(step.op):
            self._formula_numbers(step)
        for row in entry["rows"]:
            fields = {key: text for key, text in row.items() if " " in key}
            if "pass" in row:
                self._pass(step, int(module.defines["OF_PASS"]))
            elif "numbers" in row:
                for number in range(module.uniforms):
                    self._row({f"real v_u{number}": row["numbers"]})
            elif "nest" in row:
                operands = [name for name in tensors.values() if name != "of_partials"]
                self._nest([*operands, *entry.get("operands", ())], **row["nest"])
            elif "each" in row:
                for name in (name for slot, name in tensors.items() if slot >= row["each"]):
                    self._row({key.format(name): text for key, text in fields.items()})
            elif "when" not in row or constants[row["when"]]:
                self._row(fields)
        assert self._end == len(block), f"parameters.yaml does not describe {module.name}"

    def _formula_numbers(self, step: Step) -> None:
        interface = interface_of(step.op)
        for name in interface.uniforms:
            kind = "int64_t" if name in interface.integers else "real"
            self._row({f"{kind} v_{name}": _number_meaning(step, name)})
        for name in interface.flags:
            self._row({f"uint v_{name}": f"1 or 0. {_number_meaning(step, name)}"})

    def _pass(self, step: Step, number: int) -> None:
        stages = interface_of(step.op).stages
        assert stages is not None
        each = stages.passes[number]
        for loop in each.grid:
            self._row(
                {
                    f"int64_t i_{loop.index}_first": f"The first value of `{loop.index}`.",
                    f"uint i_{loop.index}_extent": "How many values it takes.",
                }
            )
        chosen = {
            stages.parts.name: "How many invocations share a reduction.",
            stages.turn.name: "The step of the scan, counted up from the start of its range.",
        }
        for node in each.numbers:
            meaning = chosen.get(node.name) or _number_meaning(step, node.name)
            if isinstance(node, Flag):
                self._row({f"uint v_{node.name}": f"1 or 0. {meaning}"})
            else:
                self._row({f"{'int64_t' if node.is_integer else 'real'} v_{node.name}": meaning})
        for array in each.arrays:
            start = "Where its element 0 would be in the binding, modulo 2^32."
            fields = [(f"uint start_{array.name}", start)]
            fields += [
                (f"int stride{d}_{array.name}", "In elements.") for d in range(len(array.shape))
            ]
            for first in range(0, len(fields), 4):
                self._row(dict(fields[first : first + 4]))

    def _row(self, fields: Mapping[str, str]) -> None:
        offset = self._end
        for declaration, meaning in fields.items():
            kind, name = declaration.split()
            kind = self._real if kind == "real" else kind
            numbers = struct.unpack_from(f"<{_FORMATS[kind]}", self._block, offset)
            spelled = [number if math.isfinite(number) else str(number) for number in numbers]
            self.fields.append({"name": name, "offset": offset, "type": kind, "meaning": meaning})
            self.values[name] = spelled if len(spelled) > 1 else spelled[0]
            offset += struct.calcsize(f"<{_FORMATS[kind]}")
        self._end += ROW_BYTES
        assert not any(self._block[offset : self._end]), f"no field follows {list(fields)}"

    def _nest(self, operands: Sequence[str], prefix: str, over: str) -> None:
        self._row(
            {
                f"uint {prefix}count": f"The number of {over}: the product of all the extents.",
                f"uint {prefix}blocks": "How many blocks of three dims follow.",
            }
        )
        for block in range(self.values[f"{prefix}blocks"]):
            stem = f"{prefix}block{block}_" if block else prefix
            self._row(
                {
                    f"uvec3 {stem}extents": "Of three dims, innermost first; 1 for a spare one.",
                    f"uint {stem}volume": "The product of those three.",
                }
            )
            start = "Its first element, counted from the start of the binding."
            for name in operands:
                self._row(
                    {
                        f"ivec3 {stem}{name}_strides": "In elements; 0 where it is broadcast.",
                        f"uint {stem}{name}_start": "Not read." if block else start,
                    }
                )
