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
    tosa: Tosa, image: Value, weight: Value, bias: Value | None, geometry: Geometry
) -> Value | None:
    reach = [d * k for d, k in zip(geometry.dilation, weight.shape[2:], strict=True)]
    if image.dtype != "float32" or max(*reach, *geometry.stride, *geometry.padding) > _MAX_EXTENT:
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
        image, weight = (tosa.reshape(value, (*value.shape, 1)) for value in (image, weight))
        result = native_convolution(tosa, image, weight, bias, planar)
        return result and tosa.reshape(result, geometry.shape)
    form = (_transposed if geometry.transposed else _forward)(tosa, image, weight, geometry)
    if form is None:
        return None
    name, image, weight, attributes = form
    last = image.rank - 1
    channels_last = (0, *range(2, image.rank), 1)
    zero = tosa.zero_point(image)
    result = tosa.tosa(
        name,
        [tosa.transpose(image, channels_last), weight, bias or zero, zero, zero],
        tuple(geometry.shape[d] for d in channels_last),
        image.dtype,
        f"acc_type = f32, {attributes}, {_attribute('stride', geometry.stride)}",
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
    # The op's own `pad` skips the padding, where an infinite weight must give NaN.
    image = tosa.pad_with_zeros(image, [0] * 4 + padding)
    no_padding = _attribute("pad", [0] * len(padding))
    attributes = f"{_attribute('dilation', geometry.dilation)}, {no_padding}"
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
