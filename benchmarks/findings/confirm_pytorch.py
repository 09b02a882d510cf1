"""Confirms what docs/findings.md says of PyTorch, by direct calls and without opforge.

python benchmarks/findings/confirm_pytorch.py [WORD...]
"""

from __future__ import annotations

from typing import Any

from confirming import Calls, aten, confirm_calls, torch

functional, tensor, ones = torch.nn.functional, torch.tensor, torch.ones
bf16, f64, i32 = torch.bfloat16, torch.float64, torch.int32
LOWEST = tensor([-(2**31)], dtype=i32)


def gradient_of_a_window_in_the_padding() -> Any:
    images = ones(2, 1, 2, requires_grad=True)
    functional.max_pool2d(images, (1, 2), (1, 2), (0, 1), (1, 3))[0].sum().backward()
    return images.grad[1]  # of the image that was not used


def antialiased(width: int) -> Any:
    image = tensor([0.0, 1, 2, 9]).view(1, 1, 4, 1).repeat(1, 1, 1, 2)
    return functional.interpolate(image, (2, width), mode="bilinear", antialias=True)[..., 0]


def group_norm(bias: Any) -> Any:
    return torch.native_group_norm(ones(1, 4, 1, dtype=bf16), None, bias, 1, 4, 1, 2, 1e-5)[0]


def bias_gradient() -> Any:
    """Of a transposed convolution."""
    tensors = ones(0, 1, 1, 3), ones(0, 1, 1, 1), ones(1, 1, 1, 1)
    options = [3, 3], [1, 0], [1, 1], True, [2, 2], 1
    return aten.convolution_backward(*tensors, None, *options, [False, False, True])[2]


def counted(dtype: Any) -> Any:
    one = ones(1, dtype=dtype)
    return one.index_put([torch.zeros(999, dtype=i32)], one, accumulate=True)


def halves_summed(threads: int) -> Any:
    torch.set_num_threads(threads)
    return tensor([4.0, -4.0]).half().repeat_interleave(32768).sum()


def stretched_step() -> Any:
    """Pixel 49,153 comes from just before the step, at 16,383.99997."""
    step = (torch.arange(32768) >= 16384).to(f64).view(1, 1, 1, -1)
    wide = functional.interpolate(step, (1, 98304), mode="bilinear", align_corners=True)
    return (1 - wide[0, 0, 0, 49153]) * 1e5


def bags(rows: list[float], indices: list[int], offsets: list[int], **options: Any) -> Any:
    places = tensor(indices), tensor(rows)[:, None], tensor(offsets, dtype=torch.int64)
    return functional.embedding_bag(*places, **options)


BIAS = torch.arange(8, dtype=bf16)[::2]
VOLUME = ones(1, 2, 4, 2, 3).contiguous(memory_format=torch.channels_last_3d)
BYTES = ones(1, 2, 16, 16, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
IMAGE = ones(1, 1, 1)

CALLS: Calls = {
    "div of the lowest integer by -1": (
        lambda: torch.div(LOWEST, -1, rounding_mode="trunc"),
        lambda: torch.div(LOWEST, -1, rounding_mode="floor"),
    ),
    "avg_pool2d of the lowest integer by -1": (
        lambda: functional.avg_pool2d(tensor([[[-(2**63)]]]), 1, divisor_override=-1),
        lambda: tensor([[[-(2**63)]]]),
    ),
    "max_pool2d with a window in the padding": (
        gradient_of_a_window_in_the_padding,
        lambda: torch.zeros(1, 2),
    ),
    "max_pool2d backward with a stray index": (
        lambda: aten.max_pool2d_with_indices_backward(
            IMAGE, IMAGE, [1], [1], [0], [1], False, tensor([[[2**40]]])
        ),
        None,
    ),
    "batch norm with short statistics": (
        lambda: aten._native_batch_norm_legit_no_training(
            ones(1, 1), None, None, ones(1), ones(0), 0.0, 0.0
        ),
        None,
    ),
    "batch norm with no statistics": (
        lambda: aten._native_batch_norm_legit.no_stats(ones(1, 1), None, None, False, 0.0, 0.0),
        None,
    ),
    "convolution_backward of an empty batch": (
        bias_gradient,
        lambda: torch.zeros(1),
    ),
    "antialiasing to one column": (lambda: antialiased(1), lambda: antialiased(2)),
    "group norm with a strided bias": (lambda: group_norm(BIAS), lambda: group_norm(BIAS.clone())),
    "pixel_unshuffle of an empty batch": (
        lambda: functional.pixel_unshuffle(ones(0, 1, 2, 2), 2),
        lambda: ones(0, 4, 1, 1),
    ),
    "native_dropout of nothing": (
        lambda: torch.native_dropout(ones(0), 0.5, True)[1],
        lambda: ones(0, dtype=torch.bool),
    ),
    "sinh and cosh of 89": (
        lambda: [f(torch.full((16,), 89.0))[0] for f in (torch.sinh, torch.cosh)],
        lambda: [f(tensor(89.0)) for f in (torch.sinh, torch.cosh)],
    ),
    "erf of a small bfloat16": (
        lambda: torch.erf(tensor(1e-7, dtype=bf16)),
        lambda: torch.erf(tensor(1e-7)).to(bf16),
    ),
    "bfloat16 logit of 1": (
        lambda: torch.logit(ones(1, dtype=bf16), 1e-5),
        lambda: torch.logit(ones(1), 1e-5).to(bf16),
    ),
    "float16 prod that overflows on the way": (
        lambda: tensor([300, 300, 0.01]).half().prod(),
        lambda: tensor([300, 300, 0.01]).half().float().prod().half(),
    ),
    "float64 bilinear resizing": (
        stretched_step,
        lambda: tensor((16384 - 49153 * 32767 / 98303) * 1e5, dtype=f64),
    ),
    "pixel_shuffle of a channels-last volume": (
        lambda: functional.pixel_shuffle(VOLUME, 2),
        lambda: functional.pixel_shuffle(VOLUME.contiguous(), 2),
    ),
    "max_pool2d of channels-last bytes": (
        lambda: functional.max_pool2d(BYTES, 16),
        lambda: functional.max_pool2d(BYTES.contiguous(), 16),
    ),
    "index_put adding in bfloat16": (lambda: counted(bf16), lambda: counted(f64).to(bf16)),
    "a float16 sum on two threads": (lambda: halves_summed(2), lambda: halves_summed(1)),
    "sub with the lowest alpha": (
        lambda: torch.sub(ones(1), ones(1), alpha=-(2**63)),
        lambda: torch.sub(ones(1), ones(1), alpha=-(2.0**63)),
    ),
    "a negative size from pooling": (
        lambda: tensor(aten._adaptive_avg_pool2d(IMAGE, [-1, 0]).shape),
        None,
    ),
    "a negative size from padding": (
        lambda: tensor(functional.pad(ones(0, 1, 1, 1), [0, 0, -2, 0], "reflect").shape),
        None,
    ),
    "index_put of another dtype through a mask": (
        lambda: ones(1, dtype=torch.bool).index_put([tensor([True])], tensor(0.0).half()),
        None,
    ),
    "index past the last dim": (
        lambda: tensor(aten.index(ones(2, 3), [ones(2, 3, dtype=torch.bool), None]).shape),
        None,
    ),
    "embedding_bag with no bags": (lambda: bags([1.0], [0], [], mode="max"), lambda: ones(0, 1)),
    "embedding_bag past the last offset": (
        lambda: bags([10.0, 100], [0, 1], [0, 1], mode="mean", include_last_offset=True),
        lambda: tensor([[10.0]]),
    ),
    "median of an expanded tensor": (
        lambda: tensor([5.0, 1, 1])[:1].expand(3).median(0).values,
        lambda: tensor([5.0, 5, 5]).median(0).values,
    ),
    "embedding_bag maximum of a NaN": (
        lambda: bags([1, torch.nan], [0, 1], [0], mode="max"),
        lambda: bags([1, torch.nan], [1, 0], [0], mode="max"),
    ),
}

if __name__ == "__main__":
    confirm_calls(CALLS)
