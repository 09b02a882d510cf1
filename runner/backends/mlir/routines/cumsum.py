"""Running sums, products and extremes, which neither dialect has an op for."""

from __future__ import annotations

from opforge.core.tensor import Tensor

from ..ir.value import Value
from ..steps import StepLowering


def cumsum(step: StepLowering, out: Tensor, self: Tensor, dim: int) -> None:
    terms = step.builder.convert(step.read_as(self, out.dtype), str(step.plan.compute))
    step.write(out, running_sums(terms, dim))


def cumprod(step: StepLowering, out: Tensor, self: Tensor, dim: int) -> None:
    value = step.builder.convert(step.read_as(self, out.dtype), str(step.plan.compute))
    for covered in _stretches(value, dim):
        ends = [(covered * (d == dim), 0) for d in range(value.rank)]
        earlier = step.builder.slice(value, dim, 0, value.shape[dim] - covered)
        value = value * step.builder.surround(earlier, value.like(1), ends)
    step.write(out, value)


def cummax(
    step: StepLowering, values: Tensor, indices: Tensor, self: Tensor, dim: int, largest: bool
) -> None:
    builder, best = step.builder, step.computable(self)
    along = [size if d == dim else 1 for d, size in enumerate(best.shape)]
    places = builder.broadcast(builder.iota(along, dim), best.shape)
    for covered in _stretches(best, dim):
        rival, its_place = (
            builder.concat(
                [builder.slice(x, dim, 0, count) for count in (covered, along[dim] - covered)], dim
            )
            for x in (best, places)
        )  # the first few meet themselves
        stays = (best >= rival if largest else best <= rival) | ~best.equals(best)
        best, places = stays.choose(best, rival), stays.choose(places, its_place)
    step.write(values, best)
    step.write(indices, places)


def _stretches(value: Value, dim: int) -> list[int]:
    """Each step doubles the stretch that every element covers."""
    return [1 << bit for bit in range((value.shape[dim] - 1).bit_length()) if value.numel]


def running_sums(value: Value, dim: int) -> Value:
    """The rounding is that of a tree."""
    for covered in _stretches(value, dim):
        value = value + value.builder.pad(value, dim, covered, -covered)
    return value
