"""Remap: orders the features' dispatches, and moves only the rows that the indices name.

The rules have read every index, so the host knows them. It chooses what to transfer and to bind;
the counting, adding and looking up are done by the shader.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from opforge.core.arrays import Array
from opforge.core.system.memory import check_fits
from opforge.core.tensor import Tensor
from opforge.runner.backends.vulkan.host.errors import past_limit

from ..call import Call
from ..indexing import GROUP_SIZE, MAX_COUNT, ceil_div
from ..kernels import Bound
from ..tensors import DeviceTensor

_SPARSE_RATIO = 8  # with more rows to an index than this, the used rows are listed
_RUN_BYTES = 16
_WORD = 2**32


class Stage(IntEnum):
    COUNT = 0
    ADD = 1
    LOOK_UP = 2


@dataclass(frozen=True)
class Runs:
    """For each feature, where its indices lie and which rows its table has."""

    start: Array
    end: Array
    first_row: Array
    end_row: Array

    def where(self, chosen: Array) -> Runs:
        return Runs(*(column[chosen] for column in vars(self).values()))

    @property
    def count(self) -> int:
        return int((self.end - self.start).sum())

    def rows_used(self, indices: Array) -> Array:
        lengths = self.end - self.start
        shifts = np.repeat(self.start - (np.cumsum(lengths) - lengths), lengths)
        rows: Array = indices[np.arange(self.count) + shifts] + np.repeat(self.first_row, lengths)
        return rows


@dataclass(frozen=True)
class Window:
    """As much of the tables as one dispatch can bind."""

    rows: range
    slots: range  # of the list of used rows, if there is one


def launch(call: Call) -> None:
    _Remap(call).run()


class _Remap:
    def __init__(self, call: Call) -> None:
        values, tables, lengths, offsets, addresses, util, edges, full, updates = call.arguments()
        self.call, self.kernels, self.updates = call, call.kernels, bool(updates)
        self.values, self.addresses, self.util = values, addresses, util
        if addresses.numel >= _WORD:
            raise past_limit(f"the tables have {addresses.numel} rows", "32-bit indices", _WORD)
        count = self._array(lengths)
        live = np.flatnonzero(count)
        self.tables = self._array(tables)[live].astype(np.int64)
        start, edge = self._array(offsets)[live], self._array(edges)
        self.runs = Runs(start, start + count[live], edge[self.tables], edge[self.tables + 1])
        self.full: Array | None = None
        self.counted = self.runs
        if full and updates and live.size:
            self._join([full[feature] for feature in live])
        if self.updates and self.counted.count >= _WORD:
            raise past_limit(f"{self.counted.count} indices are counted", "32-bit counts", _WORD)
        self.nothing = self.kernels.empty([0], "int32")

    def _array(self, tensor: Tensor) -> Array:
        if tensor.view is None and tensor.number is None and not tensor.is_positions:
            return self.call.execution.read_back(tensor)
        array = np.empty(tensor.shape, tensor.dtype)
        self.kernels.download(self.kernels.copied(self.call.tensor(tensor)), array)
        self.kernels.batch.submit()
        return array

    def _join(self, full: Sequence[Tensor]) -> None:
        """The features' full indices as one run of words, so that one dispatch can take them."""
        lengths = [tensor.numel for tensor in full]
        check_fits(sum(lengths) * 4, "joining full_values_list")
        arrays = [self._array(tensor) for tensor in full]
        self.full = np.concatenate(arrays, dtype=np.uint32, casting="unsafe")
        end = np.cumsum(lengths)
        self.counted = Runs(end - lengths, end, self.runs.first_row, self.runs.end_row)

    def _used_rows(self) -> Array | None:
        indices = self.runs.count + (0 if self.full is None else self.full.size)
        if self.addresses.numel <= _SPARSE_RATIO * indices:
            return None
        rows = [self.runs.rows_used(self._array(self.values))]
        rows += [] if self.full is None else [self.counted.rows_used(self.full)]
        used: Array = np.unique(np.concatenate(rows))
        return used

    def run(self) -> None:
        call, kernels, execution = self.call, self.kernels, self.call.execution
        if not self.tables.size:
            return
        used = self._used_rows()
        self.listed = None if used is None else kernels.upload(_as_words(used))
        self.is_packed = (
            used is not None
            and execution.is_only_on_host(self.addresses)
            and (not self.updates or execution.may_patch(self.util))
        )

        def table(tensor: Tensor) -> DeviceTensor:
            if self.is_packed:
                return kernels.upload(execution.read_back(tensor)[used])
            return call.tensor(tensor)

        values, addresses = call.tensor(self.values), table(self.addresses)
        util = table(self.util) if self.updates else self.nothing
        most = min(map(self._bindable, (addresses, util, self.nothing)))
        windows = list(self._windows(used, most))
        if self.updates:
            counted = values if self.full is None else kernels.upload(_as_words(self.full))
            self._update(counted, util, windows)
            if self.is_packed:
                assert used is not None
                execution.patch(self.util, used, util)

        # A later window must not take an address for an index.
        indices = kernels.copied(values) if len(windows) > 1 else values
        for window in windows:
            part = self._part(addresses, window)
            self._dispatch(Stage.LOOK_UP, self.runs, indices, window, values, part, self.nothing)

    def _update(self, counted: DeviceTensor, util: DeviceTensor, windows: list[Window]) -> None:
        # Round r has each table's r-th feature.
        order = np.argsort(self.tables, kind="stable")
        turn = np.arange(order.size) - np.searchsorted(self.tables[order], self.tables[order])
        rounds = np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
        counts = self.kernels.zeros([max(len(window.slots) for window in windows)])
        for window in windows:
            part = self._part(util, window)
            for runs in map(self.counted.where, rounds):
                for stage, target in ((Stage.COUNT, self.nothing), (Stage.ADD, part)):
                    self._dispatch(stage, runs, counted, window, target, self.nothing, counts)

    def _bindable(self, tensor: DeviceTensor) -> int:
        return self.kernels.reach(tensor) // max(tensor.strides[0], 1) + 1

    def _windows(self, used: Array | None, most: int) -> Iterator[Window]:
        if used is None:
            end = int(self.runs.end_row.max())
            for first in range(int(self.runs.first_row.min()), end, most):
                rows = range(first, min(first + most, end))
                yield Window(rows, range(len(rows)))
            return
        first = 0
        while first < used.size:
            end = first + most if self.is_packed else int(np.searchsorted(used, used[first] + most))
            end = min(end, used.size)
            yield Window(range(used[first], used[end - 1] + 1), range(first, end))
            first = end

    def _part(self, table: DeviceTensor, window: Window) -> DeviceTensor:
        return table.narrowed([window.slots if self.is_packed else window.rows])

    def _dispatch(
        self,
        stage: Stage,
        runs: Runs,
        indices: DeviceTensor,
        window: Window,
        target: DeviceTensor,
        addresses: DeviceTensor,
        counts: DeviceTensor,
    ) -> None:
        kernels, limits, rows = self.kernels, self.kernels.device.limits, window.rows
        runs = runs.where((runs.first_row < rows.stop) & (rows.start < runs.end_row))
        if not runs.count:
            return
        listed = self.listed.narrowed([window.slots]) if self.listed else self.nothing
        groups = limits.workgroup_count[0] * limits.workgroup_count[1]
        most = min(limits.binding_range // _RUN_BYTES, groups * GROUP_SIZE, MAX_COUNT)
        most = min(most, self._bindable(indices), self._bindable(target))
        last = int(runs.end.max())
        for first in range(int(runs.start.min()), last, most):
            places = range(first, min(first + most, last))
            start, end = (np.clip(at, first, places.stop) - first for at in (runs.start, runs.end))
            kept = start < end
            if not kept.any():
                continue
            lengths = (end - start)[kept]
            before, count = np.cumsum(lengths) - lengths, int(lengths.sum())
            columns = np.stack([before, start[kept], runs.first_row[kept], lengths], axis=1)
            source = indices.narrowed([places])
            written = target.narrowed([places]) if stage is Stage.LOOK_UP else target
            tensors = source, kernels.upload(_as_words(columns)), listed, addresses, written, counts
            kernels.dispatch(
                self.call.shader(),
                [Bound(tensor) for tensor in tensors],
                [
                    (count, lengths.size, *self._view(source)),
                    (rows.start, len(rows), kernels.start(listed), len(window.slots)),
                    (*self._view(addresses), *self._view(written)),
                ],
                ceil_div(count, GROUP_SIZE),
                [stage, self.listed is not None, self.is_packed],
            )

    def _view(self, tensor: DeviceTensor) -> tuple[int, int]:
        return tensor.strides_in(1)[0], self.kernels.start(tensor)


def _as_words(array: Array) -> Array:
    return array.astype(np.uint32, copy=False).view(np.int32)
