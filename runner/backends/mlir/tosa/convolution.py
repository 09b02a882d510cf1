"""The convolutions that are one TOSA op. Those ops want channels last."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..ir.geometry import Geometry
from ..ir.value import Value

if TYPE_CHECKING:
    from .builder import Tosa

_MAX_EXTENT = 8192  # of a kernel, a stride or a padding, at level 8K


def native_convolution(
    tosa: Tosa,
    image: Value,
    weight: Value,
    bias: Value | None,
    geometry: Geometry,
    zero_points: tuple[int, int] | None = None,
) -> Value | None:
    """With the `zero_points` of an int8 image and weight, the bias and the result are int32."""
    reach = [d * k for d, k in zip(geometry.dilation, weight.shape[2:], strict=True)]
    if max(*reach, *geometry.stride, *geometry.padding) > _MAX_EXTENT:
        return None
    if image.dtype != "float32" and not zero_points:
        return None
    if image.rank == 3:
        planar = Geometry(
            (*geometry.shape, 1),
            [*geometry.stride, 1],
            [*geometry.padding, 0],
            [*geometry.dilation, 1],
            geometry.transposed,
            geometry.groups,
        )
        # The reshapes are made with channels last, so that the transposes of two layers meet.
        (batch, channels, length), (_, made, count) = image.shape, geometry.shape
        image = tosa.reshape(tosa.transpose(image, (0, 2, 1)), (batch, length, 1, channels))
        image, weight = (
            tosa.transpose(image, (0, 3, 1, 2)),
            tosa.reshape(weight, (*weight.shape, 1)),
        )
        if not (result := native_convolution(tosa, image, weight, bias, planar, zero_points)):
            return None
        result = tosa.reshape(tosa.transpose(result, (0, 2, 3, 1)), (batch, count, made))
        return tosa.transpose(result, (0, 2, 1))
    form = (_transposed if geometry.transposed else _forward)(tosa, image, weight, geometry)
    if form is None:
        return None
    name, image, weight, attributes = form
    last = image.rank - 1
    channels_last = (0, *range(2, image.rank), 1)
    dtype, total = ("int32", "i32") if zero_points else ("float32", "f32")
    bias = bias or tosa.constant(0, dtype, (1,))
    zeros = [tosa.constant(zero, image.dtype, (1,)) for zero in zero_points or (0, 0)]
    result = tosa.tosa(
        name,
        [tosa.transpose(image, channels_last), weight, bias, *zeros],
        tuple(geometry.shape[d] for d in channels_last),
        dtype,
        f"acc_type = {total}, {attributes}, {_attribute('stride', geometry.stride)}",
    )
    return tosa.transpose(result, (0, last, *range(1, last)))


_Form = tuple[str, Value, Value, str]  # the op, its image and weight, and its own attributes


def _attribute(name: str, numbers: Iterable[int]) -> str:
    return f"{name} = array<i64: {', '.join(map(str, numbers))}>"


def _forward(tosa: Tosa, image: Value, weight: Value, geometry: Geometry) -> _Form | None:
    groups, padding = geometry.groups, []
    is_depthwise = image.rank == 4 and weight.shape[1] == 1
    if groups > 1 and not is_depthwise:
        return None
    for i, low in enumerate(geometry.padding):
        # The last window must end exactly where the padded image does.
        dim = i + 2
        last_start = (geometry.shape[dim] - 1) * geometry.stride[i] - low
        used = last_start + (weight.shape[dim] - 1) * geometry.dilation[i] + 1
        if used <= 0:
            return None
        padding += [low, max(used - image.shape[dim], 0)]
        image = tosa.slice(image, dim, 0, min(used, image.shape[dim]))
    if image.dtype == "float32":
        # The op's own `pad` skips the padding, where an infinite weight must give NaN.
        image, padding = tosa.pad_with_zeros(image, [0] * 4 + padding), [0] * len(padding)
    attributes = f"{_attribute('dilation', geometry.dilation)}, {_attribute('pad', padding)}"
    if groups > 1:
        weight = tosa.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[2:]))
        return "depthwise_conv2d", image, tosa.transpose(weight, (2, 3, 0, 1)), attributes
    weight = tosa.transpose(weight, (0, *range(2, weight.rank), 1))
    return f"conv{image.rank - 2}d", image, weight, attributes


def _transposed(tosa: Tosa, image: Value, weight: Value, geometry: Geometry) -> _Form | None:
    if image.rank != 4 or geometry.groups > 1 or max(geometry.dilation) > 1:
        return None
    padding = []
    for i, crop in enumerate(geometry.padding):
        taps = weight.shape[i + 2]
        if crop >= taps:
            return None
        uncropped = (image.shape[i + 2] - 1) * geometry.stride[i] + taps
        padding += [-crop, geometry.shape[i + 2] - uncropped + crop]
    weight = tosa.transpose(weight, (1, 2, 3, 0))
    return "transpose_conv2d", image, weight, _attribute("out_pad", padding)
