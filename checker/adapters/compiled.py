"""A user's C kernel or shared library, behind the `run` signature of an exported header."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.abi import CCall, CTensor, Packer, Status
from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef
from opforge.core.overlap import separated
from opforge.core.schema import MAX_RANK, MAX_TENSORS, Kind
from opforge.core.system.settings import thread_count
from opforge.runner.backends.cpu.build import C_FOLDER, Library, build

from ..guards import GUARD_BYTES, poison_for
from ..implementation import Implementation
from ..tensors import map_tensors
from .compiled_library import EntryPoints, entry_points
from .guarded_block import GuardedBlock

_FEW_RESULTS = 16
_GUARD = 0x5C  # unlike the poison round an input, which a loop that runs on would copy


class Compiled(Implementation):
    """With only a `run`, the op's rules plan each call, and it gets valid ones and no scratch.
    With a `plan` too, that does the planning, and must refuse what the rules refuse."""

    def __init__(self, word: str) -> None:
        super().__init__(word)
        self._entry_points = functools.cache(functools.partial(entry_points, word))
        self._damage: list[str] | None = None

    def require(self, op: OpDef) -> None:
        self._entry_points(op)
        _pool()

    def checks_calls(self, op: OpDef) -> bool:
        return self._entry_points(op).plan is not None

    @contextlib.contextmanager
    def guarding(self) -> Iterator[list[str]]:
        """Meanwhile stray writes are listed, where otherwise they raise."""
        self._damage = []
        try:
            yield self._damage
        finally:
            self._damage = None

    def call(self, op: OpDef, arguments: Arguments) -> Any:
        return self._ran(op, arguments).answer

    def ready_call(self, op: OpDef, arguments: Arguments) -> Callable[[], Any]:
        """Makes the call, and gives a way to make it again that is nothing but `run`."""
        return self._ran(op, arguments).again()

    def _ran(self, op: OpDef, arguments: Arguments) -> _Invocation:
        invocation = _Invocation(op, arguments, self._entry_points(op))
        damage = invocation.run()
        if damage and self._damage is None:
            raise RuntimeError(damage[0])
        if self._damage is not None:
            self._damage += damage
        return invocation


@functools.cache
def _pool() -> tuple[ctypes.c_int, int | None]:
    """A thread count, and the `parallel` of the cpu backend. One thread if it cannot be built."""
    if thread_count() > 1:
        with contextlib.suppress(Unsupported):
            path = build([Library(C_FOLDER / "host" / "pool.c", ("-std=gnu11", "-O1"))])[0]
            parallel = ctypes.cast(ctypes.CDLL(str(path)).of_pool_run, ctypes.c_void_p)
            return ctypes.c_int(thread_count()), parallel.value
    return ctypes.c_int(1), None


class _Invocation:
    """One planned call, with its results and scratch."""

    def __init__(self, op: OpDef, arguments: Arguments, entry: EntryPoints) -> None:
        self._run = entry.run
        self._stand_ins: list[tuple[Array, Array]] = []
        plain = dict(separated(op.schema, arguments))
        for param in op.schema.params:
            if param.kind in (Kind.TENSOR, Kind.TENSORS):
                aligned = functools.partial(self._aligned, param.mutable)
                plain[param.name] = map_tensors(aligned, plain[param.name])
        self._packer, self._schema = Packer(), op.schema
        address = self._packer.values((param.kind, plain[param.name]) for param in op.schema.params)
        self._values = ctypes.c_void_p(address)
        threads, parallel = _pool()
        self._call = CCall(threads.value, parallel, ctypes.addressof(threads))
        if entry.plan:
            self._plan_by(entry.plan)
        else:
            self._plan_by_rules(op, plain)
        self._blocks: list[GuardedBlock] = []
        results = [self._allocated(number) for number in range(self._call.output_count)]
        if self._call.scratch_bytes > 0:
            self._call.scratch = self._block("the scratch", self._call.scratch_bytes, 0xFF).address
        self.answer = results if op.schema.returns_list or len(results) != 1 else results[0]
        if op.schema.returned_argument:
            self.answer = arguments[op.schema.returned_argument]

    def _aligned(self, is_written: bool, array: Array) -> Array:
        """The convention promises whole elements, in this machine's byte order."""
        straddles = any(step % array.itemsize for step in array.strides)
        if array.flags.aligned and array.dtype.isnative and not straddles:
            return array
        copy = array.astype(NUMPY_DTYPES[array.dtype.name])
        self._stand_ins += [(array, copy)] * is_written
        return copy

    def _make_room(self, capacity: int) -> None:
        self._call.outputs = (CTensor * max(capacity, 1))()
        self._call.output_capacity = capacity

    def _plan_by_rules(self, op: OpDef, arguments: Arguments) -> None:
        plan = op.plan(arguments)
        self._make_room(len(plan.outputs))
        self._call.output_count = len(plan.outputs)
        self._call.compute = dtypes.CODES[plan.compute] if plan.compute else -1
        for number, result in enumerate(plan.outputs):
            self._call.outputs[number].describe(result.dtype, result.shape, result.strides)

    def _plan_by(self, plan: Any) -> None:
        for capacity in (_FEW_RESULTS, MAX_TENSORS):
            self._make_room(capacity)
            status = plan(self._values, ctypes.byref(self._call))
            if status != Status.NEED_ROOM:
                break
        self._require_ok("plan", status)
        if not 0 <= self._call.output_count <= capacity:
            raise RuntimeError(f"plan set output_count to {self._call.output_count}")

    def _allocated(self, number: int) -> Array:
        tensor = self._call.outputs[number]
        shape, strides = tensor.shape[: tensor.rank], tensor.strides[: tensor.rank]
        is_known = 0 <= tensor.rank <= MAX_RANK and 0 <= tensor.dtype < len(dtypes.NAMES)
        if not is_known or min([0, *shape, *strides]) < 0:
            raise RuntimeError(f"plan gave result {number} a bad dtype, rank, size or stride")
        dtype = NUMPY_DTYPES[dtypes.NAMES[tensor.dtype]]
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = reach * dtype.itemsize if math.prod(shape) else 0
        block = self._block(f"result {number}", size, poison_for(dtype))
        tensor.data = block.address
        steps = [stride * dtype.itemsize for stride in strides] if size else None
        return np.ndarray(shape, dtype, block.memory, block.start, steps)

    def _block(self, name: str, size: int, poison: int) -> GuardedBlock:
        self._blocks.append(block := GuardedBlock(name, size, GUARD_BYTES, _GUARD))
        block.bytes[...] = poison
        return block

    def _require_ok(self, stage: str, status: int) -> None:
        message = self._call.message.decode(errors="replace")
        if status == Status.INVALID:
            raise OpError(message or f"{stage} returned OF_INVALID")
        if status == Status.UNSUPPORTED:
            raise Unsupported(message or f"{stage} returned OF_UNSUPPORTED")
        if status != Status.OK:
            raise RuntimeError(f"{stage} returned the status {status}")

    def run(self) -> list[str]:
        """Lists the stray writes."""
        self._call.running = True
        status = self._run(self._values, ctypes.byref(self._call))
        for original, stand_in in self._stand_ins:
            original[...] = stand_in
        self._require_ok("run", status)
        if self._schema.trimmed:
            self._trim()
        return [problem for block in self._blocks for problem in block.damage()]

    def _trim(self) -> None:
        results = self.answer if isinstance(self.answer, list) else [self.answer]
        for number, name in enumerate(self._schema.results):
            if name in self._schema.trimmed:
                shape, planned = self._call.outputs[number].shape, len(results[number])
                results[number] = results[number][: shape[0]]
                shape[0] = planned  # for the next run
        self.answer = results if len(results) > 1 else results[0]

    def again(self) -> Callable[[], Any]:
        run, values, call = self._run, self._values, ctypes.byref(self._call)

        def once_more() -> Any:
            run(values, call)
            return self.answer

        def trimming() -> Any:
            lengths = [self._call.outputs[n].shape[0] for n in range(self._call.output_count)]
            run(values, call)
            for number, length in enumerate(lengths):
                self._call.outputs[number].shape[0] = length
            return self.answer

        return trimming if self._schema.trimmed else once_more
