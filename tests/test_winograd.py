"""Winograd's method stays within the tolerance of a direct sum, in the op's kernel and the engine.

Most data here makes the products that cancel far larger than the true ones. `faint` then sets
how much true signal there is, and runs from none to plenty, so that the bound decides both ways."""

from dataclasses import replace

import numpy as np
import pytest

import opforge
from opforge.checker.verdict.bounds import ULPS
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.backends.cpu.prepared import PreparedProgram
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program
from opforge.runner.references.error_scales import of_sum

OPTIONS = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
FAINTNESS = [0, 1e-4, 4e-3, 0.015, 0.04, 0.075, 0.12, 0.24, 0.5]


def by_op(x, w, bias):
    return opforge.call("convolution", x, w, bias, *OPTIONS)


def by_transposed_op(x, w, bias):
    mirrored = np.ascontiguousarray(w.swapaxes(0, 1)[..., ::-1, ::-1])
    return opforge.call("convolution", x, mirrored, bias, *OPTIONS[:3], True, *OPTIONS[4:])


def prepared(x, w, bias, constants=2):
    text = f"""
def main(x: f32{list(x.shape)}, bias: f32[{len(w)}], w: f32{list(w.shape)}):
    return convolution(x, w, bias, {", ".join(map(str, OPTIONS))})
"""
    program = parse_program(text, "p.ops", load_catalog())
    known = dict(zip(program.inputs[::-1], [w, bias][:constants], strict=False))
    program = replace(program, inputs=program.inputs[:-constants], constants=known)
    return PreparedProgram(program, NativeBackend("cpu"))


def routines(program):
    return [node.routine for node in program.nodes if hasattr(node, "routine")]


def by_engine(x, w, bias):
    program = prepared(x, w, bias)
    assert routines(program) == ["winograd"]
    return program([x])[0]


each_driver = pytest.mark.parametrize("driver", [by_op, by_transposed_op, by_engine])


def exactly(x, w, bias):
    wide = (a.astype(np.float64) for a in (x, w, bias))
    return opforge.call("convolution", *wide, *OPTIONS, backend="reference")


def share_of_tolerance(driver, x, w, bias=None):
    """The largest error of any output, as a part of what `opforge check` allows it."""
    bias = np.zeros(len(w)) if bias is None else bias
    x, w, bias = (np.ascontiguousarray(a, np.float32) for a in (x, w, bias))
    expected = exactly(x, w, bias)
    scale = of_sum(expected, exactly(abs(x), abs(w), abs(bias)), w[0].size)
    limits = np.finfo(np.float32)
    allowed = ULPS * float(limits.eps) * scale + float(limits.tiny)
    return np.max(abs(driver(x, w, bias) - expected) / allowed)


def normal(rng, channels):
    return rng.standard_normal((1, channels, 16, 16)), rng.standard_normal((32, channels, 3, 3))


def one_in(rng, odds, shape):
    return rng.integers(odds, size=shape) == 0


def sparse_channels(rng, x, w, faint):
    x[:, :17] = one_in(rng, 100, x[:, :17].shape)
    w[:, 17:] *= faint
    return np.maximum(x, 0), w


def pruned_weights(rng, x, w, faint):
    return x * one_in(rng, 10, x.shape), w * np.where(one_in(rng, 50, w.shape), 1, faint)


def one_large_tap(rng, x, w, faint):
    taps = np.arange(9) == rng.integers(9, size=(len(w), 1, 1))
    x[..., 1::2, :] *= faint
    return x, w * np.where(taps, 1, faint).reshape(-1, 1, 3, 3)


def spikes(rng, x, w, faint):
    large = one_in(rng, 10 * x.shape[1], x.shape)
    return x * np.where(large, 1, faint / x.shape[1]), w * one_in(rng, 2, w.shape)


def scales_by_channel(rng, x, w, faint):
    scales = 10 ** rng.uniform(-4, 4, (x.shape[1], 1, 1))
    return x * one_in(rng, 20, x.shape) * scales, w / scales ** (1 + faint)


def bright_pixels(rng, x, w, faint):
    """Each window has one, and for most kernels it falls on the least tap: SIZES is then exact."""
    x *= np.outer(*[np.arange(16) % 3 == 1] * 2)
    w = np.sign(w) * rng.uniform(0.9, 1.1, w.shape)
    w[..., ::2, ::2] *= faint
    return x, w


def equal_channels(rng, x, w, faint):
    """Equal terms all round the same way."""
    x, w = bright_pixels(rng, x, w, faint)
    return x[:, :1] + 0 * x, w[:, :1] + 0 * w


def signs_in_halves(rng, x, w, faint):
    """In the channels' own order, partial sums grow large and then cancel."""
    x, w = equal_channels(rng, x, w, faint)
    w[:, w.shape[1] // 2 :] *= -1
    return x * rng.uniform(0.99, 1.01, x.shape), w


def signs_in_turn(rng, x, w, faint):
    x, w = equal_channels(rng, x, w, faint)
    w[:, ::2] *= -1
    return x, w


def one_cancelling_pair(rng, x, w, faint):
    """No plane's sum shows the two large terms."""
    large, taps = bright_pixels(rng, x.copy(), w, faint)
    x *= 1e-5
    x[:, [3, -5]], w[:, 3], w[:, -5] = large[:, :1], taps[:, 0], -taps[:, 0]
    return x, w


def swallowed_background(rng, x, w, faint):
    """Terms of one sign, each too small to change the sum that holds a spike."""
    large, w = bright_pixels(rng, x, w, faint)
    x = np.full(x.shape, 2.0**-25)
    x[:, 5] += abs(large[:, 5])
    return x, abs(w)


def lines_under_edge_filters(rng, x, w, faint):
    """Every plane's sum is near 0, and the transforms round alike in every channel."""
    across = rng.uniform(0.5, 1, (len(w), 1, 3, 3))
    across[..., 1] = -across[..., 0] - across[..., 2]
    across[..., 0, :] = faint * abs(across[..., 0, :])
    return 0 * x + x[:, :1, :, :1] * (np.arange(16) % 3 == 0)[:, None], 0 * w + across


def rough_lines_under_edge_filters(rng, x, w, faint):
    """As above, turned by a right angle, so that it is the input's transform that rounds."""
    lines, w = lines_under_edge_filters(rng, x, w, faint)
    rough = lines * rng.uniform(1, 1.001, (16, 16)) + 1e-5 * x[:, :1]
    return rough.swapaxes(2, 3), w.swapaxes(2, 3)


def two_kinds_of_channel(rng, x, w, faint):
    """Their terms cancel, but their roundings differ, and each is repeated in half the channels."""
    x, w = equal_channels(rng, x, w, faint)
    x[:, ::2] *= 1.37
    w[:, ::2] /= -1.37
    return x, w


ADVERSARIES = [
    sparse_channels,
    pruned_weights,
    one_large_tap,
    spikes,
    scales_by_channel,
    bright_pixels,
    equal_channels,
    signs_in_halves,
    signs_in_turn,
    one_cancelling_pair,
    swallowed_background,
    lines_under_edge_filters,
    rough_lines_under_edge_filters,
    two_kinds_of_channel,
]


@each_driver
@pytest.mark.parametrize("channels", [134, pytest.param(512, marks=pytest.mark.slow)])
@pytest.mark.parametrize("adversary", ADVERSARIES)
def test_products_that_cancel_stay_within_the_tolerance(adversary, channels, driver):
    rng = np.random.default_rng(0)
    for faint in FAINTNESS:
        assert share_of_tolerance(driver, *adversary(rng, *normal(rng, channels), faint)) <= 1


@each_driver
@pytest.mark.parametrize("adversary", [sparse_channels, bright_pixels])
def test_squares_that_underflow_or_overflow_prove_nothing(adversary, driver):
    rng = np.random.default_rng(0)
    x, w = adversary(rng, *normal(rng, 134), 1e-4)
    powers = [(-25, 0), (0, -25), (-12, -12), (-40, 15), (15, -40), (25, 0), (0, 25), (12, 12)]
    for of_x, of_w in [*powers, (37, -30), (-30, 37), (25, -25)]:
        assert share_of_tolerance(driver, x * 10.0**of_x, w * 10.0**of_w) <= 1


@each_driver
def test_a_bias_that_cancels_the_sum_takes_its_tolerance_away(driver):
    rng = np.random.default_rng(0)
    x, w = bright_pixels(rng, *normal(rng, 256), 0)
    x[:, 0], w[:, 0] = 3, 0
    w[:, 0, 1, 1] = 1
    assert share_of_tolerance(driver, x, w, np.full(len(w), -3)) <= 1


@each_driver
@pytest.mark.parametrize("gain", [1, 2.0**-45], ids=["ordinary", "dead channels"])
def test_ordinary_layers_keep_most_outputs(driver, gain):
    """Squares overflow at 2^70, so all is summed directly. Two methods seldom round alike."""
    x, w = (a.astype(np.float32) for a in normal(np.random.default_rng(0), 134))
    x, bias = np.maximum(x, 0), np.zeros(len(w), np.float32)
    direct = driver(x * 2.0**70, w * gain, bias) / 2.0**70
    assert np.mean(driver(x, w * gain, bias) != direct) > 0.7


def test_programs_share_no_packed_weights_whose_biases_differ():
    rng = np.random.default_rng(0)
    x, w = (a.astype(np.float32) for a in bright_pixels(rng, *normal(rng, 134), 0))
    with_large_bias = prepared(x, w, np.full(len(w), 1e6, np.float32))
    assert routines(with_large_bias) == ["winograd"]
    assert share_of_tolerance(by_engine, x, w) <= 1


def test_a_bias_that_is_computed_leaves_the_direct_product():
    x, w = (a.astype(np.float32) for a in normal(np.random.default_rng(0), 134))
    assert routines(prepared(x, w, None, constants=1)) == ["product"]
