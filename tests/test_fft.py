"""FFTs at the lengths where each backend changes its method, against the defining sum."""

import numpy as np
import pytest
from every_backend import each_backend

import opforge

backend = each_backend()
RNG = np.random.default_rng(0)


def signal(*shape):
    return RNG.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def by_definition(x, dim, sign=-1, every=1):
    n = x.shape[dim]
    roots = np.exp(sign * 2j * np.pi * (np.outer(range(n), range(0, n, every)) % n) / n)
    return np.moveaxis(np.moveaxis(x, dim, -1) @ roots, -1, dim)


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert np.abs(got - expected).max() < 1e-6 * np.abs(expected).max()


@pytest.mark.parametrize("shape", [(19, 1), (19, 120), (1, 7 * 61), (2, 67)])
def test_rows_of_every_kind_of_length(backend, shape):
    z, n = signal(*shape), shape[1]
    assert_close(
        opforge.call("_fft_c2c", z, [1], 0, False, backend=backend), by_definition(z, 1, 1)
    )
    half = opforge.call("_fft_r2c", z.real, [1], 0, True, backend=backend)
    assert_close(half, by_definition(z.real, 1)[:, : n // 2 + 1])
    half[:, 0] += 1j  # a real signal has no such part
    assert_close(opforge.call("_fft_c2r", half, [1], 2, n, backend=backend), z.real)


def test_several_dims_and_both_halves(backend):
    x = signal(6, 10, 21).real
    spectrum = opforge.call("_fft_r2c", x, [2, 0], 1, False, backend=backend)
    assert_close(spectrum, by_definition(by_definition(x, 0), 2) / np.sqrt(6 * 21))
    assert_close(opforge.call("_fft_c2r", spectrum, [2, 0], 1, 6, backend=backend), x)


@pytest.mark.parametrize("n", [2**16, 2 * 10_007, 3**9])
def test_long_signals_stay_accurate(n):
    z, every = signal(n), n // 20
    expected = by_definition(z, 0, every=every)
    assert_close(opforge.call("_fft_c2c", z, [0], 0, True)[::every], expected)
    half = opforge.call("_fft_r2c", z.real, [0], 0, True)
    assert_close(opforge.call("_fft_c2r", half, [0], 2, n), z.real)


def test_a_nan_stays_in_its_row():
    z = signal(20, 48)
    z[3, 5] = np.nan
    spoiled = np.isnan(opforge.call("_fft_r2c", z.real, [1], 0, True)).any(1)
    assert np.flatnonzero(spoiled).tolist() == [3]


@pytest.mark.parametrize(("factor", "failed"), [(1, False), (1 + 2e-5, True), (1j, True)])
def test_the_checker_bounds_a_complex_result(factor, failed):
    def kernel(self, dim, normalization, forward):
        transform = np.fft.fftn if forward else np.fft.ifftn
        size = np.prod([self.shape[d] for d in dim])
        whole = transform(self.astype(complex), axes=dim, norm="backward" if forward else "forward")
        return (whole * factor / size ** (normalization / 2)).astype(self.dtype)

    report = opforge.check("_fft_c2c", impl=kernel, count=3, valid_only=True, shrink=False)
    assert report.ok != failed
