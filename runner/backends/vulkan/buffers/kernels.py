"""What launchers do on the device: make tensors, bind them and dispatch shaders."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, dim_order, number_as
from opforge.core.dtypes import CODES
from opforge.core.tensor import Noise, Threshold, dense_strides

from ..host import Batch, Binding, BufferRange, Device, Pipeline
from ..host.errors import past_limit
from ..host.shaders import Defines
from .indexing import Nest, Row, fits_16_bits, grid
from .sharing import Sharing
from .tensors import DeviceTensor

FIRST_FORM_ID = 9  # OF_FORM_ID(1)
_WIDEST = 16  # bytes of a uvec4
_MAX_ROWS = 1024  # of_rows
_PADDING = (0, 0, 0, 0)
_KINDS = {
    "int64": {"bool", *dtypes.INTEGERS},
    "float32": {"bool", *dtypes.NARROW_FLOATS, *dtypes.FLOAT8, "float32"},
    "float64": {"float64"},
}


class Access(IntEnum):
    """How `read4` and `write4` find four elements."""

    SINGLE = 0
    WIDE = 1
    STRIDED = 2


@dataclass(frozen=True)
class Shader:
    source: Path
    compute: str | None = None  # the dtype of of_real, for a shader that includes maths.glsl
    uniforms: Sequence[Row] = ()  # the formula's numbers and flags
    defines: Mapping[str, int | str] = field(default_factory=dict)

    def defining(self, **defines: int | str) -> Shader:
        return replace(self, defines={**self.defines, **defines})


@dataclass(frozen=True)
class Bound:
    """A tensor as one of a shader's OF_INPUTs or OF_OUTPUTs."""

    tensor: DeviceTensor
    through: str | None = None  # the dtype that `load` rounds it to on the way to of_real
    access: Access = Access.SINGLE
    # The elements of its buffer that must be bound, as (first, how many); by default, its own.
    window: tuple[int, int] | None = None


class Kernels:
    def __init__(self, device: Device, batch: Batch, index_bits: int) -> None:
        self.device = device
        self.batch = batch
        self._may_narrow = index_bits == 16 and device.features.int16
        self._alignment = max(device.limits.binding_alignment, _WIDEST)
        self.constants: dict[Hashable, DeviceTensor] = {}  # which later runs may be given

    def empty(
        self,
        shape: Sequence[int],
        dtype: str,
        strides: Sequence[int] | None = None,
        is_lasting: bool = False,
    ) -> DeviceTensor:
        """Row-major, unless given the strides of another dense layout."""
        buffer = self.device.buffer(math.prod(shape) * dtypes.ITEM_SIZE[dtype], is_lasting)
        return DeviceTensor(buffer, dtype, shape, strides or dense_strides(shape))

    def zeros(self, shape: Sequence[int]) -> DeviceTensor:
        tensor = self.empty(shape, "int32")
        assert tensor.buffer is not None
        self.batch.fill(tensor.buffer)
        return tensor

    def upload(
        self, array: Array, strides: Sequence[int] | None = None, is_lasting: bool = False
    ) -> DeviceTensor:
        dtype = array.dtype.name
        tensor = self.empty(array.shape, dtype, strides, is_lasting)
        assert tensor.buffer is not None
        native = array if array.dtype.isnative else array.astype(NUMPY_DTYPES[dtype])
        self.batch.upload(tensor.buffer, native.transpose(dim_order(tensor.strides)))
        return tensor

    def constant(
        self, array: Array, strides: Sequence[int] | None = None, key: Hashable = None
    ) -> DeviceTensor:
        """For what no shader writes. It is uploaded once for each key, or else for its contents."""
        is_lasting, key = key is not None, key or (array.dtype, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = self.upload(array, strides, is_lasting)
        return self.constants[key]

    def number(self, number: float, *steps: str) -> DeviceTensor:
        """A 0-d constant, converted to each dtype in turn."""
        return self.constant(number_as(number, *steps))

    def download(self, tensor: DeviceTensor, into: Array) -> None:
        """Of a tensor that fills its buffer. `into` is filled by the next submission."""
        assert tensor.buffer is not None
        self.batch.download(tensor.buffer, into.transpose(dim_order(tensor.strides)))

    def copy(self, source: DeviceTensor, target: DeviceTensor) -> None:
        """Broadcasts and converts."""
        from .copies import copy  # which is built on this class

        copy(self, source, target)

    def dense(self, tensor: DeviceTensor, dtype: str | None = None) -> DeviceTensor:
        """Row-major in `dtype`, from the start of a buffer: the tensor itself, or else a copy."""
        is_plain = tensor.buffer is not None and tensor.offset == 0 and tensor.is_row_major
        if is_plain and dtype in (None, tensor.dtype):
            return tensor.as_row_major(tensor.shape)
        return self.copied(tensor, dtype)

    def copied(
        self, tensor: DeviceTensor, dtype: str | None = None, strides: Sequence[int] | None = None
    ) -> DeviceTensor:
        result = self.empty(tensor.shape, dtype or tensor.dtype, strides)
        self.copy(tensor, result)
        return result

    def index_bits(self, highest: int, lowest: int = 0) -> int:
        """The width for a shader whose coordinates and their intermediates lie in that range."""
        return 16 if self._may_narrow and fits_16_bits(lowest, highest) else 32

    def reach(self, tensor: DeviceTensor) -> int:
        """How far apart two of its elements may be, and still be in one binding."""
        room = self.device.limits.binding_range - self._alignment - _WIDEST
        return room // tensor.item_size - 1

    def window_length(self, tensor: DeviceTensor, step: int) -> int:
        """How much of a dim with that stride to bind at once, when the whole tensor does not fit.
        An eighth of the binding is left to the other dims."""
        return self.reach(tensor) * 7 // 8 // max(step, 1) + 1

    def start(self, tensor: DeviceTensor, first: int | None = None) -> int:
        """The offset at which a shader finds the first element of the tensor, or of a window."""
        first = tensor.offset if first is None else first
        if tensor.buffer is None:
            return first if tensor.made_from is None else 0
        if tensor.levels:
            return first % (self._alignment // 4 * tensor.levels.run)
        return first % (self._alignment // tensor.item_size)

    def bound_along(
        self, nest: Nest, tensors: Sequence[Bound], beyond: Sequence[int] = ()
    ) -> tuple[list[Bound], list[int]]:
        """Each tensor's window, which holds what the nest touches and `beyond` more elements, and
        where in it the nest starts."""
        bound, starts = [], []
        for k, each in enumerate(tensors):
            lowest, length = nest.lowest(k), nest.reach(k) + 1 + (beyond[k] if beyond else 0)
            bound.append(Bound(each.tensor, each.through, each.access, (lowest, length)))
            starts.append(self.start(each.tensor, lowest) + nest.starts[k] - lowest)
        return bound, starts

    def suited(self, shader: Shader, is_short: bool) -> Shader:
        """With a uniform block, lavapipe spends 1 ms or more on each dispatch, however short."""
        if not (self.device.is_software and is_short):
            return shader
        return shader.defining(OF_PARAMETERS_IN_STORAGE=1)

    def dispatch(
        self,
        shader: Shader,
        tensors: Sequence[Bound],
        rows: Sequence[Row],
        groups: int,
        options: Sequence[int] = (),
        index_bits: int = 32,
    ) -> None:
        """`tensors` go to bindings 1, 2, ..., `rows` to `of_parameter`, and up to eight `options`
        to the specialisation constants 1, 2, .... `of_group_index` counts the `groups`."""
        defines: dict[str, int | str] = {"OF_INDEX_BITS": index_bits}
        if self.device.features.storage8 and self.device.features.storage16:
            defines["OF_NARROW_STORAGE"] = 1
        if any(isinstance(bound.tensor.made_from, Noise) for bound in tensors):
            defines["OF_HAS_NOISE"] = 1
        if any(bound.tensor.levels for bound in tensors):
            defines |= {"OF_HAS_LEVELS": 1, "OF_TENSOR_ROWS": len(tensors)}
        if shader.compute is not None:
            defines |= self._emulation_defines()
        used = (dtype for bound in tensors for dtype in (bound.tensor.dtype, bound.through))
        defines = self.all_defines(shader, defines, used)
        if len(tensors) >= self.device.limits.storage_buffers:
            defines.pop("OF_PARAMETERS_IN_STORAGE", None)

        sharing = Sharing(self, [self._binding(bound) for bound in tensors])
        if len(tensors) > self.device.limits.storage_buffers:
            defines |= sharing.share(shader.source, defines, [bound.tensor for bound in tensors])
        own: list[Row] = [
            (base, *(bound.tensor.levels.divisor if bound.tensor.levels else ()))
            for base, bound in zip(sharing.bases, tensors, strict=True)
            if "OF_TENSOR_ROWS" in defines
        ]
        forms = [_form(bound, shader.compute) for bound in tensors]
        pipeline = self.pipeline(shader, defines, options, forms)
        self.run(pipeline, [*own, *shader.uniforms, *rows], sharing.bindings, groups)
        sharing.copy_back()

    def all_defines(
        self, shader: Shader, defines: Defines, used: Iterable[str | None]
    ) -> dict[str, int | str]:
        """`used` are the dtypes that its tensors have or pass through."""
        maths = {} if shader.compute is None else self._maths_defines(shader.compute)
        return {**defines, **shader.defines, **kind_defines([shader.compute, *used]), **maths}

    def pipeline(
        self, shader: Shader, defines: Defines, options: Sequence[int], forms: Sequence[int]
    ) -> Pipeline:
        constants = [CODES[shader.compute or "float32"], *options]
        constants += [0] * (FIRST_FORM_ID - len(constants))
        return self.device.pipeline(shader.source, defines, [*constants, *forms])

    def run(
        self, pipeline: Pipeline, rows: Sequence[Row], tensors: Iterable[Binding], groups: int
    ) -> None:
        counts = grid(groups, self.device.limits.workgroup_count[0])
        self.batch.dispatch(pipeline, [_packed(rows), *tensors], counts)

    def _maths_defines(self, compute: str) -> dict[str, int]:
        """What maths.glsl needs, besides the dtype's code in specialisation constant 0."""
        defines = {"OF_REAL": CODES[compute if dtypes.ITEM_SIZE[compute] >= 4 else "int32"]}
        features = self.device.features
        preserves = {"float32": features.float32_specials, "float64": features.float64_specials}
        if preserves.get(compute):
            defines["OF_PRESERVES_SPECIALS"] = 1
        if {"float32": features.float32_to_even, "float64": features.float64_to_even}.get(compute):
            defines["OF_ROUNDS_TO_EVEN"] = 1
        return defines

    def _emulation_defines(self) -> dict[str, int]:
        """The device's own float64 is used together with its int64, which holds the bits."""
        features = self.device.features
        if not features.int64:
            return {"OF_WITHOUT_INT64": 1, "OF_WITHOUT_FLOAT64": 1}
        return {} if features.float64 else {"OF_WITHOUT_FLOAT64": 1}

    def _binding(self, bound: Bound) -> BufferRange | bytes:
        tensor = bound.tensor
        first, count = bound.window or (tensor.offset, tensor.span)
        if tensor.buffer is None:
            if tensor.made_from is None and first + count > 2**32:
                need = f"positions up to {first + count} are needed"
                raise past_limit(need, "32-bit index limit", 2**32)
            number = first % 2**64 if isinstance(tensor.made_from, Noise) else 0
            return struct.pack("QQ", recipe(tensor.made_from, first, count), number)
        if count == 0:
            return tensor.buffer.range(0, 0)
        lead = self.start(tensor, first)
        if tensor.levels:
            return tensor.buffer.range(*tensor.levels.bytes_of(first - lead, lead + count))
        size = tensor.item_size
        return tensor.buffer.range((first - lead) * size, (lead + count) * size)


def kind_defines(used: Iterable[str | None]) -> dict[str, int]:
    """Tells `of_convert_bound` if the dtypes are all of one kind, and if one is a float8."""
    present = {dtype for dtype in used if dtype}
    defines = next(({"OF_ONE_KIND": CODES[k]} for k, kind in _KINDS.items() if present <= kind), {})
    return defines if present.isdisjoint(dtypes.FLOAT8) else {**defines, "OF_HAS_FLOAT8": 1}


def _packed(rows: Sequence[Row]) -> bytes:
    """A negative number is stored as its 32-bit two's complement."""
    if len(rows) > _MAX_ROWS:
        need = f"a shader needs {len(rows) * _WIDEST} bytes of parameters"
        raise past_limit(need, "assured limit (maxUniformBufferRange)", _MAX_ROWS * _WIDEST)
    words = [w + 2**32 if w < 0 else w for row in rows or [()] for w in (*row, *_PADDING)[:4]]
    return struct.pack(f"{len(words)}I", *words)


def _form(bound: Bound, compute: str | None) -> int:
    tensor = bound.tensor
    through = bound.through or compute or tensor.dtype
    origin = origin_of(tensor.made_from) if tensor.buffer is None else 0
    origin = tensor.levels.origin if tensor.levels else origin
    return CODES[tensor.dtype] | CODES[through] << 4 | bound.access << 8 | origin << 12


def origin_of(made_from: Threshold | Noise | None) -> int:
    """OF_ORIGIN of a virtual tensor."""
    if isinstance(made_from, Noise):
        return 3 + made_from.word
    return 2 if made_from else 1


def recipe(made_from: Threshold | Noise | None, first: int, count: int) -> int:
    """What a shader makes `count` virtual elements from: the seed, or how many are true."""
    if isinstance(made_from, Noise):
        return made_from.seed % 2**64
    return min(max(made_from.limit + 1 - first, 0), count) if made_from else 0
