"""Random ops: one stream for a seed, and the distributions that they promise."""

import math

import numpy as np
import pytest

import opforge
from opforge.runner.checking.suite import JUDGED, working_backend

COUNT = 200_000


def test_the_stream_is_threefry():
    # With key and counter zero, Threefry-2x32-20's published words are 6b200159 and 99ba4efe.
    first = opforge.call("rand", [], dtype="float64", seed=0)
    assert first == 0x6B2001 * 2**-24 + 0x99BA4E * 2**-48


@pytest.mark.parametrize("backend", JUDGED)
@pytest.mark.parametrize("seed", [7, -7, 2**64 - 3])
def test_a_seed_gives_the_same_bits_everywhere(backend, seed):
    got = opforge.call("rand", [3, 37], seed=seed, backend=working_backend(backend).name)
    longer = opforge.call("rand", [200], seed=seed, backend="reference")
    np.testing.assert_array_equal(got.reshape(-1), longer[:111])


def test_with_no_seed_each_call_differs():
    draws = {opforge.call("rand", [4]).tobytes() for _ in range(5)}
    assert len(draws) == 5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_rand_fills_the_interval_and_never_reaches_one(dtype):
    x = opforge.call("rand", [COUNT], dtype=dtype, seed=1).astype(np.float64)
    assert 0 <= x.min() <= x.max() < 1
    counts = np.histogram(x, 16, (0, 1))[0]
    assert np.abs(counts - COUNT / 16).max() < 5 * math.sqrt(COUNT / 16)


def test_randn_is_normal_and_seeds_are_independent():
    x, y = (opforge.call("randn", [COUNT], seed=seed) for seed in (1, 2))
    for edge in -3, -1, 0, 0.5, 2:
        share = (1 + math.erf(edge / math.sqrt(2))) / 2
        assert abs((x < edge).mean() - share) < 5 * math.sqrt(share * (1 - share) / COUNT)
    assert max(abs((x * y).mean()), abs((x[1:] * x[:-1]).mean())) < 5 / math.sqrt(COUNT)


def test_dropout_keeps_the_mean():
    out, mask = opforge.call("native_dropout", np.ones(COUNT, np.float32), 0.75, True, seed=3)
    np.testing.assert_array_equal(out, 4 * mask)
    assert abs(mask.mean() - 0.25) < 5 * math.sqrt(0.25 * 0.75 / COUNT)
