"""The buffers of a recorded call: their names and contents, and which can share one allocation."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from opforge.core.tensor import Tensor
from opforge.runner.backends.vulkan.buffers.weights import packed_in
from opforge.runner.backends.vulkan.host import Buffer, BufferRange
from opforge.runner.backends.vulkan.host.memory import Block, padded
from opforge.runner.passes.memory import in_blocks

from .parameters import Json, origin_of
from .recording import GUARANTEED, Dispatch, Fill, Recording

_MOST_INLINE = 16  # bytes of a constant that is spelled in the manifest itself


class Buffers:
    def __init__(self, recording: Recording, results: Sequence[str], data_file: str) -> None:
        """`results` names the outputs that have no name of their own."""
        self._recording = recording
        self._data_file = data_file
        self.data = bytearray()
        self.listed: dict[str, Json] = {}
        self._names: dict[Buffer, str] = {}
        self._recipes: dict[tuple[bytes, str], Buffer] = {}
        program, buffers = recording.program, recording.buffers
        for tensor in program.inputs:
            self._add(buffers[tensor], tensor.name, "input")
        for tensor, buffer in buffers.items():
            if tensor in program.constants:
                self._add_constant(buffer, tensor.name or "constant", f"The constant {tensor}.")
        for tensor, packed in packed_in(program).items():
            if (levels := recording.records.get(packed.records)) and levels not in self._names:
                meaning = f"The weight {tensor}, as records of {packed.records.format.run} levels."
                self._add_constant(levels, tensor.name or "levels", meaning)
        for tensor, name in zip(program.outputs, results, strict=True):
            if buffers[tensor] not in self._names:
                self._add(buffers[tensor], name, "output")
        for buffer, array in recording.contents.items():
            if buffer not in self._names:
                name, what = ("table", "shapes") if array.ndim else ("number", "arguments")
                self._add_constant(buffer, name, f"{array.dtype.name}, from the call's {what}.")
        self._share_scratch()

    def name(self, buffer: Buffer) -> str:
        return self._names[buffer]

    def port(self, tensor: Tensor, name: str) -> Json:
        buffer = self.name(self._recording.buffers[tensor])
        layout = {"dtype": tensor.dtype, "shape": tensor.shape, "strides": tensor.strides}
        return {"name": name, "buffer": buffer, **layout}

    def binding(self, dispatch: Dispatch, slot: int) -> Json:
        bound = dispatch.bindings[slot]
        if isinstance(bound, bytes):
            bound = self._recipe(bound, origin_of(dispatch.pipeline.constants, slot)).range(0)
        buffer, (offset, size) = bound.buffer, bound.as_bound()
        if size > GUARANTEED.binding_range:
            raise AssertionError(f"a launcher has bound {size} bytes")
        return {"binding": slot, "buffer": self.name(buffer), "offset": offset, "range": size}

    def _recipe(self, recipe: bytes, origin: str) -> Buffer:
        """The buffer of a tensor whose elements the shader makes up."""
        if (recipe, origin) not in self._recipes:
            buffer = self._recipes[recipe, origin] = Buffer(Block(None), deque(), len(recipe))
            self._add_constant(buffer, "recipe", f"{origin.capitalize()}.", recipe)
        return self._recipes[recipe, origin]

    def _add(self, buffer: Buffer, name: str, role: str) -> Json:
        name = self._names[buffer] = unique(name, self.listed)
        self.listed[name] = {"role": role, "bytes": padded(buffer.size)}
        return self.listed[name]

    def _add_constant(self, buffer: Buffer, name: str, meaning: str, data: bytes = b"") -> None:
        data = (data or self._recording.contents[buffer].tobytes()).ljust(
            padded(buffer.size), b"\0"
        )
        entry = self._add(buffer, name, "constant")
        entry["meaning"] = meaning
        if len(data) <= _MOST_INLINE:
            entry["words"] = np.frombuffer(data, "<u4").tolist()
        else:
            entry |= {"file": self._data_file, "file_offset": len(self.data)}
            self.data += data

    def _share_scratch(self) -> None:
        uses = [
            [buffer for buffer in _buffers_of(command) if buffer not in self._names]
            for command in self._recording.commands
        ]
        blocks, sizes = in_blocks(uses, lambda buffer: padded(buffer.size))
        names = []
        for size in sizes:
            names.append(unique("scratch", self.listed))
            self.listed[names[-1]] = {"role": "scratch", "bytes": size}
        self._names |= {buffer: names[block] for buffer, block in blocks.items()}


def _buffers_of(command: Dispatch | Fill) -> Iterator[Buffer]:
    if isinstance(command, Fill):
        yield command.buffer
    else:
        yield from (each.buffer for each in command.bindings if isinstance(each, BufferRange))


def unique(name: str, taken: Json) -> str:
    """Fit to be part of a file's name."""
    stem = name = re.sub(r"[^\w.]", "_", name, flags=re.ASCII)
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}.{count}"
    return name
