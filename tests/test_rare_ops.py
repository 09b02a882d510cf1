"""Rare ops inside models, which the reader decomposes, beside eager PyTorch."""

import importlib
import itertools

import numpy as np
import pytest
from small_models import assert_same, module_of

import opforge

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -7.5, 1e-42, 3e38, 2.0**-126, np.inf, -np.inf, np.nan]


def elements(torch):
    def forward(self, x, wide, whole):
        tame = x[:7] * 123.456
        return (
            [(*each.frexp(), each.signbit(), each.angle()) for each in (x, x.half(), wide)],
            (whole.signbit(), whole.angle(), x.copysign(-2), torch.special.i1(x[:7] * 11)),
            [tame.round(decimals=n) for n in (0, 2, -1)],
            (
                torch.special.zeta(2.5, x[:7]),
                torch.special.zeta(x[:7], 2),
                torch.dist(tame, x[:1], 3),
            ),
            (torch.special.log_ndtr(tame), torch.mvlgamma(tame.abs() + 3, 2)),
        )

    wide = torch.tensor([*EDGES, 5e-324, 1e308, 2.0**-1022], dtype=torch.float64)
    return forward, torch.tensor(EDGES), wide, torch.tensor([-3, 0, 4])


def scatters(torch):
    aten = torch.ops.aten

    def forward(self, x, src, i):
        picks, row = i[:, None].expand(4, 5), src[0]
        return (
            [
                (
                    x.scatter_reduce(0, picks, src, how, include_self=own),
                    x.index_reduce(0, i, src, how, include_self=own),
                )
                for how in ("prod", "mean", "amax", "amin")
                for own in (False, True)
            ],
            (x.scatter(0, picks, src, reduce="add"), x.scatter(0, picks, 2.0, reduce="multiply")),
            (x.put(i - 3, row[:4], True), aten._index_put_impl(x, [i], src, True, True)),
            (x.diagonal_scatter(row[:4], 1), x.as_strided_scatter(src[:2], [2, 5], [1, 3], 2)),
            x.t().as_strided_scatter(src[:2], [2, 5], [1, 3], 2),
            (x + 1)[1:].as_strided_scatter(row, [5], [2], 7),
            aten.embedding_renorm(x, i, 1.5, 2.0),
            [torch.nonzero_static(x > 0.5, size=size, fill_value=-7) for size in (2, 40)],
            torch.segment_reduce(x, "max", lengths=torch.tensor([2, 0, 4]), unsafe=True),
        )

    return forward, torch.randn(6, 5), torch.randn(4, 5), torch.tensor([2, 0, 5, 2])


def windows(torch):
    F, aten = torch.nn.functional, torch.ops.aten

    def forward(self, x, grid, samples):
        values, places = F.max_pool3d(x, 2, return_indices=True)
        line, spots = F.max_pool1d(x[0, 0], 2, return_indices=True)
        image = F.adaptive_max_pool2d(x[0], (4, 5), return_indices=True)
        options = itertools.product((0, 1), (0, 1, 2), (False, True))
        return (
            [aten.grid_sampler_3d(x, grid, *each) for each in options],
            aten.fractional_max_pool3d(x, [2, 3, 2], [3, 1, 5], samples),
            aten.fractional_max_pool2d(x[:, :, 0], [2, 3], [4, 5], samples[..., :2]),
            (
                F.max_unpool3d(values, places, 2, output_size=x.shape),
                F.max_unpool1d(line, spots, 2),
            ),
            aten.max_pool3d_with_indices_backward(
                values, x, [2] * 3, [2] * 3, [0] * 3, [1] * 3, False, places
            ),
            aten.adaptive_max_pool2d_backward(image[0], x[0], image[1]),
            F.fold(F.unfold(x[0], 3, 2, 1, 2), x.shape[-2:], 3, 2, 1, 2),
        )

    return (
        forward,
        torch.randn(2, 3, 6, 7, 9),
        1.5 * torch.randn(2, 2, 3, 4, 3),
        torch.rand(2, 3, 3),
    )


def composites(torch):
    aten = torch.ops.aten

    def forward(self, x, w, target):
        normed = aten._batch_norm_with_update_functional(x, w[0], w[1], w[2], w[3].abs(), 0.1, 1e-5)
        chunked = torch.ops.torch_nn._linear_cross_entropy_batch_chunked
        return (
            (normed, torch.addbmm(w[0, :1], x, x.mT, beta=2, alpha=3)),
            (
                x.new_empty_strided([2, 3], [1, 2]).shape,
                x.clone().resize_(2, 7),
                aten.resize(x, [5]),
            ),
            torch.atan2(w, w[0], out=torch.empty_like(w)),
            [
                chunked(
                    w[:3],
                    w,
                    target,
                    w[:, 0],
                    weight,
                    how,
                    1,
                    0.0,
                    2,
                    "compact",
                    w.dtype,
                    *[False] * 4,
                )[0]
                for weight, how in ((None, "sum"), (w[:, 1].abs(), "mean"))
            ],
        )

    importlib.import_module("torch.nn.modules.linear_cross_entropy")  # which defines that op

    return forward, torch.randn(2, 4, 3), torch.randn(5, 4), torch.tensor([4, 1, 0])


@pytest.mark.parametrize("group", [elements, scatters, windows, composites])
def test_a_model_of_rare_ops_matches_eager(torch, tmp_path, decomposed_here, group):
    torch.manual_seed(0)
    forward, *inputs = group(torch)
    module = module_of(torch, forward)
    torch.export.save(torch.export.export(module, tuple(inputs)), tmp_path / "net.pt2")
    got = opforge.program(tmp_path / "net.pt2", backend="reference")(*inputs)
    assert_same(torch, got, module(*inputs))
