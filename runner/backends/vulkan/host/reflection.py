"""Reads what a shader needs from its SPIR-V, so that no caller has to say it a second time."""

from __future__ import annotations

import operator
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import structs

_NAME, _EXECUTION_MODE, _CAPABILITY, _FUNCTION, _VARIABLE = 5, 16, 17, 54, 59
_BOOL, _INT, _FLOAT, _VECTOR, _MATRIX, _IMAGE, _SAMPLED_IMAGE = 20, 21, 22, 23, 24, 25, 27
_ARRAY, _STRUCT, _POINTER = 28, 30, 32
_TRUE, _FALSE, _CONSTANT, _COMPOSITE = 41, 42, 43, 44
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_COMPOSITE, _SPEC_OPERATION = 48, 49, 50, 51, 52
_DECORATE, _MEMBER_DECORATE, _EXTRACT = 71, 72, 81
_SPEC_ID, _BUFFER_BLOCK, _BUILT_IN, _NON_WRITABLE, _BINDING, _SET = 1, 3, 11, 24, 33, 34
_LOCAL_SIZE, _WORKGROUP_SIZE = 17, 25
_IN_UNIFORM, _IN_WORKGROUP = 2, 4

# The field of Features that each SPIR-V capability needs.
_FEATURES = {
    9: "float16",
    10: "float64",
    11: "int64",
    22: "int16",
    39: "int8",
    4433: "storage16",
    4448: "storage8",
}
_FLOAT_CONTROLS = {4461: "shaderSignedZeroInfNanPreserveFloat", 4462: "shaderRoundingModeRTEFloat"}
# What the length of a shared array may be computed with.
_OPERATIONS: dict[int, Callable[..., int]] = {
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: operator.floordiv,
    135: operator.floordiv,
    137: operator.mod,
    139: operator.mod,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    **dict.fromkeys((172, 173), operator.gt),
    **dict.fromkeys((174, 175), operator.ge),
    **dict.fromkeys((176, 177), operator.lt),
    **dict.fromkeys((178, 179), operator.le),
    **dict.fromkeys((194, 195), operator.rshift),
    196: operator.lshift,
    197: operator.or_,
    199: operator.and_,
}


class Slot(NamedTuple):
    binding: int
    descriptor_type: int
    written: bool


@dataclass(frozen=True)
class Needs:
    slots: tuple[Slot, ...]
    features: tuple[str, ...]
    workgroup_size: tuple[int, int, int]
    shared_memory: int
    float_controls: tuple[str, ...]  # the device properties that its execution modes need


def _declarations(code: bytes) -> Iterator[tuple[int, list[int]]]:
    words, at = memoryview(code).cast("I"), 5
    while at < len(words) and words[at] & 0xFFFF != _FUNCTION:
        end = at + (words[at] >> 16)
        yield words[at] & 0xFFFF, words[at + 1 : end].tolist()
        at = end


class _Module:
    def __init__(self, code: bytes, constants: Sequence[int]) -> None:
        self.constants = constants
        self.features: list[str] = []
        self.float_controls: list[str] = []
        self.local_size = [1, 1, 1]
        self.variables: list[list[int]] = []
        self.definitions: dict[int, tuple[int, list[int]]] = {}
        self.decorations: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self.readonly_members: defaultdict[int, set[int]] = defaultdict(set)
        for opcode, words in _declarations(code):
            if opcode == _CAPABILITY and words[0] in _FEATURES:
                self.features.append(_FEATURES[words[0]])
            elif opcode == _EXECUTION_MODE and words[1] == _LOCAL_SIZE:
                self.local_size = words[2:]
            elif opcode == _EXECUTION_MODE and words[1] in _FLOAT_CONTROLS:
                self.float_controls.append(f"{_FLOAT_CONTROLS[words[1]]}{words[2]}")
            elif opcode == _DECORATE:
                self.decorations[words[0]][words[1]] = words[-1]
            elif opcode == _MEMBER_DECORATE and words[2] == _NON_WRITABLE:
                self.readonly_members[words[0]].add(words[1])
            elif _BOOL <= opcode <= _POINTER:
                self.definitions[words[0]] = opcode, words[1:]
            elif _TRUE <= opcode <= _SPEC_OPERATION:
                self.definitions[words[1]] = opcode, words[2:]
                if self.decorations[words[1]].get(_BUILT_IN) == _WORKGROUP_SIZE:
                    self.local_size = [self.value(part) for part in words[2:]]
            elif opcode == _VARIABLE:
                self.variables.append(words[:3])

    def value(self, constant: int) -> int:
        opcode, words = self.definitions[constant]
        if (given := self.decorations[constant].get(_SPEC_ID, 1 << 32)) < len(self.constants):
            return self.constants[given]
        if opcode != _SPEC_OPERATION:
            return words[0] if words else int(opcode in (_TRUE, _SPEC_TRUE))
        if words[0] == _EXTRACT:
            return self.value(self.definitions[words[1]][1][words[2]])
        if words[0] not in _OPERATIONS:
            raise ValueError(f"cannot size a shared array that uses SPIR-V opcode {words[0]}")
        return int(_OPERATIONS[words[0]](*map(self.value, words[1:]))) & 0xFFFFFFFF

    def size(self, kind: int) -> int:
        opcode, words = self.definitions[kind]
        if opcode in (_INT, _FLOAT):
            return words[0] // 8
        if opcode in (_VECTOR, _MATRIX):
            return self.size(words[0]) * (4 if words[1] == 3 else words[1])
        if opcode == _ARRAY:
            return self.size(words[0]) * self.value(words[1])
        return sum(map(self.size, words)) if opcode == _STRUCT else 4

    def slot(self, variable: int, kind: int, storage: int) -> Slot:
        decorations = self.decorations[variable]
        opcode, members = self.definitions[kind]
        binding, writable = decorations[_BINDING], _NON_WRITABLE not in decorations
        if decorations.get(_SET, 0) or opcode not in (_SAMPLED_IMAGE, _IMAGE, _STRUCT):
            raise ValueError(f"binding {binding} must be one buffer or image, in set 0")
        if opcode == _SAMPLED_IMAGE:
            return Slot(binding, structs.COMBINED_IMAGE_SAMPLER, False)
        if opcode == _IMAGE:
            return Slot(binding, structs.STORAGE_IMAGE, writable)
        if storage == _IN_UNIFORM and _BUFFER_BLOCK not in self.decorations[kind]:
            return Slot(binding, structs.UNIFORM_BUFFER, False)
        writable = writable and len(self.readonly_members[kind]) < len(members)
        return Slot(binding, structs.STORAGE_BUFFER, writable)


def constant_names(code: bytes) -> dict[int, str]:
    """Of the specialisation constants, by their ids."""
    names, ids = {}, {}
    for opcode, words in _declarations(code):
        if opcode == _NAME:
            names[words[0]] = struct.pack(f"<{len(words) - 1}I", *words[1:]).rstrip(b"\0").decode()
        elif opcode == _DECORATE and words[1] == _SPEC_ID:
            ids[words[2]] = words[0]
    return {number: names[constant] for number, constant in sorted(ids.items())}


def reflect(code: bytes, constants: Sequence[int]) -> Needs:
    """`constants` are the bits of the specialisation constants, by their ids."""
    module = _Module(code, constants)
    slots: dict[int, Slot] = {}
    shared_memory = 0
    for pointer, variable, storage in module.variables:
        kind = module.definitions[pointer][1][1]
        if storage == _IN_WORKGROUP:
            shared_memory += module.size(kind)
        elif _BINDING in module.decorations[variable]:
            slot = module.slot(variable, kind, storage)
            if slot.written or slot.binding not in slots:  # a binding may be declared as two types
                slots[slot.binding] = slot
    x, y, z = module.local_size
    ordered = tuple(sorted(slots.values()))
    controls = tuple(module.float_controls)
    return Needs(ordered, tuple(module.features), (x, y, z), shared_memory, controls)
