"""The gradients of a convolution. Two of them are convolutions themselves, so this op has
convolution's shaders too, under the same names."""

from __future__ import annotations

from ..call import Call
from ..chains import Chains
from ..tensors import DeviceTensor
from .convolution import Convolution


def launch(call: Call) -> None:
    *tensors, stride, padding, dilation, transposed, groups = call.arguments()
    grad_input, grad_weight, grad_bias, grad_output, image, weight = map(call.tensor, tensors)
    kernels = call.kernels
    if not (grad_output.numel and image.numel):
        for gradient in (grad_input, grad_weight, grad_bias):
            if gradient.numel:
                kernels.copy(kernels.number(0, gradient.dtype), gradient)
        return
    if grad_input.numel:
        operands = [grad_input, grad_output, weight]
        Convolution(call, operands, stride, padding, dilation, not transposed, groups).run()
    if grad_weight.numel:
        # The batch is what is summed over, so it changes places with the channels.
        wide, narrow = (grad_output, image) if transposed else (image, grad_output)
        operands = [_swapped(grad_weight), _batch_as_channels(call, wide, groups), _swapped(narrow)]
        Convolution(call, operands, dilation, padding, stride, False, groups).run()
    if grad_bias.numel:
        kernels.copy(Chains(kernels, call.shader("sums")).channel_totals(grad_output), grad_bias)


def _swapped(tensor: DeviceTensor) -> DeviceTensor:
    return tensor.permuted((1, 0, *range(2, len(tensor.shape))))


def _batch_as_channels(call: Call, tensor: DeviceTensor, groups: int) -> DeviceTensor:
    """From [N, groups * C, ...] to [C, groups * N, ...]."""
    if groups == 1:
        return _swapped(tensor)
    (batch, channels, *space), (batch_step, step, *steps) = tensor.shape, tensor.strides
    each = channels // groups
    cut = tensor.seen_as([each, groups, batch, *space], [step, step * each, batch_step, *steps])
    return call.kernels.dense(cut).as_row_major([each, groups * batch, *space])
