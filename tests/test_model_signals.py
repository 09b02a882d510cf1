"""Models with complex values, FFTs, histograms and random draws, beside eager PyTorch."""

import warnings

import numpy as np
import pytest
from small_models import module_of

import opforge

pytestmark = pytest.mark.slow


def saved(torch, folder, forward, *inputs, **options):
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(module_of(torch, forward), inputs, **options)
        torch.export.save(exported.run_decompositions(), folder / "net.pt2")
    return folder / "net.pt2"


def assert_like_eager(torch, net, forward, *inputs):
    got, expected = net(*inputs), forward(None, *inputs)
    for name, theirs in expected.items():
        ours, theirs = np.asarray(got[name]), theirs.resolve_conj().numpy()
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5, err_msg=name)


def test_complex_operands_and_results(torch, tmp_path):
    def forward(self, z, w, x):
        return {
            "sums": (z + x - 2j).add(w, alpha=1 - 1j) + (1 - z),
            "products": z * w * x * (2 + 1j) + x * 1j,
            "quotients": z / w + x / w + z / x + z / 2j,
            "huge": (z * 1e30) / (w * 1e30),
            "functions": z.exp() + z.log() + z.sqrt() + z.sin() * z.cos(),
            "powers": z**2 + z**0.5 + z**w + 2**z,
            "parts": z.abs() + z.angle() + z.real + z.conj().imag,
            "moved": torch.cat([z.flip(0), x.expand(3, 4)]).T[1:].sum(0),
            "chosen": torch.where(x > 0, z, 1j),
            "masked": (z * 2)[:, x > 0] * 1j,
            "matmul": z @ z.mH,
            "equal": (z == z.roll(0)) & (z != w),
            "made": torch.polar(x.abs(), x) + torch.complex(x, x[:1]) + torch.ones_like(w),
        }

    torch.manual_seed(0)
    inputs = (
        torch.randn(3, 4, dtype=torch.cfloat),
        torch.randn(4, dtype=torch.cfloat),
        torch.randn(4),
    )
    net = opforge.program(saved(torch, tmp_path, forward, *inputs), backend="portable")
    assert_like_eager(torch, net, forward, *inputs)


def test_a_spectrogram_of_any_length_is_right_and_checked(torch, tmp_path):
    def forward(self, x):
        frames = torch.stft(x, 20, 8, window=torch.ones(20) / 2, return_complex=True)
        spectrum = torch.fft.rfft(x, norm="ortho")
        filtered = torch.fft.irfft(spectrum * spectrum.conj(), x.shape[-1])
        bands = torch.fft.fftfreq(7, 0.5).dot(torch.arange(7.0)) + torch.fft.rfftfreq(7)
        return {"bands": bands, "frames": frames, "power": frames.abs() ** 2, "filtered": filtered}

    x, dims = torch.randn(2, 90), ({1: torch.export.Dim.AUTO},)
    path = saved(torch, tmp_path, forward, x, dynamic_shapes=dims)
    net = opforge.program(path)
    for length in (90, 67):
        assert_like_eager(torch, net, forward, torch.randn(2, length))
    assert opforge.check(path).ok


def test_distinct_values_and_histograms(torch, tmp_path):
    def forward(self, x):
        whole = x.round()
        groups = {
            "unique": whole.unique(return_inverse=True, return_counts=True),
            "rows": whole.sign().unique(dim=0, return_inverse=True, return_counts=True),
            "runs": whole.unique_consecutive(return_inverse=True, return_counts=True),
            "histogram": torch.histogram(x, 5, weight=x.abs(), density=True),
            "others": (x.median(), torch.bucketize(x, torch.arange(-2.0, 2)), x.histc(4)),
        }
        return {f"{name}_{i}": t for name, each in groups.items() for i, t in enumerate(each)}

    torch.manual_seed(0)
    net = opforge.program(saved(torch, tmp_path, forward, torch.randn(30, 2)), backend="portable")
    for x in torch.randn(30, 2), torch.ones(30, 2):
        assert_like_eager(torch, net, forward, x)


def test_draws_have_pytorchs_quartiles_and_are_fresh(torch, tmp_path):
    def forward(self, x):
        return {
            "normal": torch.normal(x, x.abs() / 2),
            "uniform": x.clone().uniform_(-3, 5),
            "cauchy": x.clone().cauchy_(1, 0.5),
            "geometric": x.clone().geometric_(0.2),
            "log_normal": x.clone().log_normal_(0.5, 0.25),
            "randint": torch.randint_like(x, 3, 10),
            "rrelu": torch.nn.functional.rrelu(x, training=True),
            "dropout": torch.nn.functional.dropout1d(x[:, None], 0.3),
            "alpha": torch.nn.functional.alpha_dropout(x, 0.3, True),
            "order": torch.randperm(x.numel()) / x.numel(),
        }

    torch.manual_seed(0)
    x = torch.full([20_000], -2.0)
    net = opforge.program(saved(torch, tmp_path, forward, x), seed=1)
    first, second = net(x), net(x)
    for name, theirs in forward(None, x).items():
        quartiles = (
            np.quantile(np.asarray(each), [0.25, 0.53, 0.75]) for each in (first[name], theirs)
        )
        np.testing.assert_allclose(*quartiles, 0.05, 0.1, err_msg=name)
        assert not np.array_equal(first[name], second[name]), name
