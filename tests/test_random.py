"""Random ops: one stream for a seed, and the distributions that they promise."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from registries import load

import opforge
from opforge.cli.main import main
from opforge.testing import JUDGED, working_backend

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


# `scaled` reads no input, so it would be a constant. The sizes are large enough to be fused.
NOISY = """\
def main(x: f32[3000]):
    scaled = mul(rand([3000]), 2)
    kept, _ = native_dropout(clone(x), 0.5, True)
    return scaled, rand([3000], seed=None), add(kept, kept), rand([4], seed=5)
"""
ONES = np.ones(3000, np.float32)


@pytest.fixture
def noisy(tmp_path):
    (tmp_path / "noisy.ops").write_text(NOISY)
    return tmp_path / "noisy.ops"


def calls(net, count=3):
    return [[array.tobytes() for array in net(ONES)] for _ in range(count)]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("fold", [True, False])
def test_a_programs_steps_are_fresh_at_each_call_unless_they_name_a_seed(noisy, seed, fold):
    results = zip(*calls(opforge.program(noisy, seed=seed, fold=fold), 5), strict=True)
    assert [len(set(each)) for each in results] == [5, 5, 5, 1]


@pytest.mark.parametrize("backend", JUDGED)
def test_a_seed_fixes_one_sequence_of_calls_for_every_backend(noisy, backend):
    expected = calls(opforge.program(noisy, backend="reference", seed=1, fold=False))
    assert calls(opforge.program(noisy, backend=working_backend(backend).name, seed=1)) == expected
    assert calls(opforge.program(noisy, backend="reference", seed=2))[0] not in expected


def test_threads_share_out_the_sequence(noisy):
    net = opforge.program(noisy, seed=1)
    with ThreadPoolExecutor(4) as pool:
        got = [call for some in pool.map(calls, [net] * 20) for call in some]
    assert sorted(got) == sorted(calls(opforge.program(noisy, seed=1), 60))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_repeat_its_parent(noisy):
    net = opforge.program(noisy, backend="reference")
    if (child := os.fork()) == 0:
        try:
            np.save(noisy.with_name("child.npy"), net(ONES)[0])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert np.load(noisy.with_name("child.npy")).tolist() != net(ONES)[0].tolist()


def test_no_fold_applies_to_a_random_step(tmp_path):
    registry = """
        ops:
          acme::jitter:
            args: "x: f32, *, seed: Seed"
            rules: |
              out = new(x.shape, f32)
              u = noise(x.shape, seed, 0)
            map: out = u
            fold: [{to: "rand(x.shape, seed=seed)"}]
    """
    (tmp_path / "p.ops").write_text("def main(x: f32[3000]):\n    return acme.jitter(x), x\n")
    first, second = calls(load(tmp_path, registry).program(tmp_path / "p.ops"), 2)
    assert first[0] != second[0]


def test_commands_judge_and_lower_the_first_call_of_the_sequence(noisy, capsys):
    saved = noisy.with_name("y.npz")
    assert main(["run", str(noisy), "--seed", "3", "--save", str(saved)]) == 0
    assert "matches the reference" in capsys.readouterr().out
    with np.load(saved) as results:
        assert results["out_0"].tolist() == opforge.program(noisy, seed=3)(ONES)[0].tolist()
    assert main(["check", str(noisy), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["checks"][0]["whole"]["status"] == "passed"
    assert main(["lower", str(noisy), "--to", "stablehlo"]) == 0
