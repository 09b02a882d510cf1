"""Sums and running sums along a dim, as trees of the short chains of own/chains.glsl."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

from opforge.core.tensor import dense_strides

from .indexing import ceil_div
from .items import Walked, for_each_item
from .kernels import Kernels, Shader
from .tensors import DeviceTensor

_CHAIN = 64


class _Kind(IntEnum):
    TOTAL = 0
    RUNNING = 1
    CONTINUED = 2
    DEVIATIONS = 3
    OFFSETS = 4


@dataclass(frozen=True)
class Chains:
    kernels: Kernels
    shader: Shader

    def total(
        self,
        terms: DeviceTensor,
        dim: int,
        centre: DeviceTensor | None = None,
        squared: bool = True,
    ) -> DeviceTensor:
        """In the compute dtype; `dim` stays, with size 1. Given a centre, which broadcasts to the
        result, it is the total of the deviations from that, or of their squares."""
        terms = self._fitted(terms, dim)
        length = terms.shape[dim]
        whole, rest = divmod(length, _CHAIN)
        totals = self._partials(terms, dim, ceil_div(length, _CHAIN))
        kind = _Kind.TOTAL if centre is None else _Kind.DEVIATIONS if squared else _Kind.OFFSETS
        for first, count, each in ((0, whole, _CHAIN), (whole, totals.shape[dim] - whole, rest)):
            starts = terms.sliced(dim, first * _CHAIN, count, _CHAIN)
            result = totals.sliced(dim, first, count)
            self._run(kind, each, result, 0, starts, terms.strides[dim], centre)
        return totals if totals.shape[dim] == 1 else self.total(totals, dim)

    def channel_totals(
        self, tensor: DeviceTensor, centres: DeviceTensor | None = None, squared: bool = True
    ) -> DeviceTensor:
        """Over all dims but dim 1, for which `centres` has an element each."""
        images, channels, *space = tensor.shape
        if tensor.numel == 0:
            return self.kernels.number(0, tensor.dtype).expanded([channels])
        planes = self.kernels.dense(tensor).as_row_major([images, channels, math.prod(space)])
        if centres is not None:
            centres = centres.seen_as([channels, 1], [*centres.strides, 0])
        totals = self.total(self.total(planes, 2, centres, squared), 0)
        return totals.seen_as([channels], [1])

    def scan(self, out: DeviceTensor, terms: DeviceTensor, dim: int) -> None:
        """Running sums of `terms`, each of which is first converted to the dtype of `out`."""
        terms = self._fitted(terms, dim)
        if not self._fits(out, dim):
            staged = self.kernels.empty(out.shape, out.dtype, _dense_along(out, dim))
            self.scan(staged, terms, dim)
            self.kernels.copy(staged, out)
            return
        length, steps = out.shape[dim], (out.strides[dim], terms.strides[dim])

        def run(first: int, count: int, each: int, before: DeviceTensor | None) -> None:
            to, starts = (t.sliced(dim, first * _CHAIN, count, _CHAIN) for t in (out, terms))
            kind = _Kind.RUNNING if before is None else _Kind.CONTINUED
            self._run(kind, each, to, steps[0], starts, steps[1], before, out.dtype)

        run(0, 1, min(length, _CHAIN), None)
        if last := (length - 1) // _CHAIN:
            totals, before = self._partials(out, dim, last), self._partials(out, dim, last)
            starts = terms.sliced(dim, 0, last, _CHAIN)
            self._run(_Kind.TOTAL, _CHAIN, totals, 0, starts, steps[1], None, out.dtype)
            self.scan(before, totals, dim)
            run(1, last - 1, _CHAIN, before.sliced(dim, 0, last - 1))
            run(last, 1, length - last * _CHAIN, before.sliced(dim, last - 1, 1))

    def _fits(self, tensor: DeviceTensor, dim: int) -> bool:
        """Whether a binding holds a chain, with room for many more."""
        reach = (min(tensor.shape[dim], _CHAIN) - 1) * tensor.strides[dim]
        return tensor.strides[dim] == 1 or 0 <= reach <= self.kernels.reach(tensor) // 2

    def _fitted(self, tensor: DeviceTensor, dim: int) -> DeviceTensor:
        if self._fits(tensor, dim):
            return tensor
        return self.kernels.copied(tensor, strides=_dense_along(tensor, dim))

    def _partials(self, like: DeviceTensor, dim: int, count: int) -> DeviceTensor:
        assert self.shader.compute is not None
        return self.kernels.empty(like.sliced(dim, 0, count).shape, self.shader.compute)

    def _run(
        self,
        kind: _Kind,
        length: int,
        result: DeviceTensor,
        result_step: int,
        terms: DeviceTensor,
        step: int,
        other: DeviceTensor | None,
        through: str | None = None,
    ) -> None:
        if length <= 1:
            result_step = step = 0
        tensors = [
            Walked(result, (length - 1) * result_step),
            Walked(terms, (length - 1) * step, through),
            Walked(other or terms),
        ]
        rows = [(kind, length, result_step, step)]
        for_each_item(self.kernels, self.shader, result.shape, tensors, rows)


def _dense_along(like: DeviceTensor, dim: int) -> list[int]:
    return dense_strides(like.shape, [*(d for d in range(len(like.shape)) if d != dim), dim])
