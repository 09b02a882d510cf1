"""Special functions over their whole ranges, which generated calls only sample."""

import numpy as np
import pytest

import opforge

RNG = np.random.default_rng(0)
COUNT = 3000


def evenly(low, high):
    return RNG.uniform(low, high, COUNT)


def decades(low, high):
    return 10.0 ** evenly(low, high)


def signed(*parts):
    values = np.concatenate(parts)
    return values * RNG.choice([-1, 1], values.size)


def shapes_and_points():
    a = np.concatenate([decades(-8, 0), evenly(0, 12), evenly(8, 120), decades(2, 6)])
    near = np.abs(a + np.sqrt(a) * RNG.normal(0, 4, a.size))
    return a, np.choose(RNG.integers(3, size=a.size), [near, RNG.uniform(0, 4, a.size), 1.3 * near])


SWEEPS = {
    "erfc": [signed(evenly(0, 11), evenly(0, 28), decades(-30, 3))],
    "special_erfcx": [np.concatenate([evenly(-9, 9), decades(-30, 30)])],
    "erfinv": [signed(evenly(0, 1), 1 - decades(-17, 0), decades(-30, 0))],
    "special_ndtri": [np.concatenate([evenly(0, 1), decades(-37, 0), decades(-307, 0)])],
    "lgamma": [signed(evenly(0, 3), evenly(0, 12), decades(-30, 30))],
    "digamma": [signed(evenly(0, 3), evenly(0, 12), decades(-30, 30))],
    "_trigamma": [signed(evenly(0, 12), decades(-15, 30))],
    "special_i0e": [signed(evenly(0, 12), decades(-30, 30))],
    "special_i1e": [signed(evenly(0, 12), decades(-30, 30))],
    "i0": [signed(evenly(0, 12), evenly(0, 720))],
    "special_zeta": [
        np.concatenate([1 + decades(-5, 1), np.floor(evenly(2, 9))]),
        np.concatenate([decades(-2, 3), evenly(-30, 3)]),
    ],
    "igamma": shapes_and_points(),
    "igammac": shapes_and_points(),
    "hypot": [signed(decades(-38, 38), decades(-307, 308)) for _ in range(2)],
    "nextafter": [signed(decades(-45, 38), 2 ** np.floor(evenly(-1074, 1024))) for _ in range(2)],
}
# From mpmath, with 40 digits.
KNOWN = [
    ("special_erfcx", [30.0], 0.01879588886141675),
    ("erfinv", [0.999], 2.3267537655135246),
    ("erfinv", [1e-20], 8.86226925452758e-21),
    ("special_ndtri", [1e-300], -37.0470962993612),
    ("lgamma", [-2.5], -0.056243716497674054),
    ("lgamma", [1.25], -0.09827183642181316),
    ("digamma", [-7.3], 4.33730730551005),
    ("polygamma", [3, -1.75], 1558.3848404165494),
    ("special_zeta", [1.5, 0.25], 10.213055360466601),
    ("special_i0e", [40.0], 0.06327827987523534),
    ("special_i1e", [-20.0], -0.08750622218328867),
    ("igamma", [9604.0, 9079.0], 2.4544713792928946e-08),
    ("igamma", [3.5, 2.0], 0.22022259152428408),
    ("igammac", [1e-09, 0.5], 5.597735950695407e-10),
    ("igammac", [900.0, 905.0], 0.4295714616696958),
]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", SWEEPS)
def test_every_stretch_is_accurate(op, dtype):
    with np.errstate(over="ignore"):
        report = opforge.run(op, [values.astype(dtype) for values in SWEEPS[op]])
    assert report.ok, report.message


@pytest.mark.parametrize(("op", "arguments", "expected"), KNOWN)
def test_the_references_give_known_values(op, arguments, expected):
    tensors = [np.array(x) if isinstance(x, float) else x for x in arguments]
    assert opforge.call(op, *tensors, backend="reference") == pytest.approx(expected, 1e-15, 0)


def test_a_formula_of_ones_own_can_call_them(tmp_path):
    registry = tmp_path / "ops.yaml"
    registry.write_text(
        """
ops:
  acme::log_beta:
    args: "a: Float, b: Float"
    rules: out = new(a.shape, a.dtype)
    map: out = lgamma(a) + lgamma(b) - lgamma(a + b)
"""
    )
    got = opforge.load(registry).call("log_beta", np.float32([2, 0.5]), np.float32([3, 0.5]))
    np.testing.assert_allclose(got, np.log([1 / 12, np.pi]), 1e-6)
