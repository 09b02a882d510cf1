"""The `indexed` and `scan` families on the vulkan backend."""

import runpy
from pathlib import Path

import nest_entries
import numpy as np
import pytest
from vulkan_setup import counting, load_ops, validated_device

import opforge
from opforge.runner.backends.vulkan.buffers.launchers import nest as launcher

EXAMPLES = Path(__file__).parent.parent / "examples"
REFERENCES = runpy.run_path(str(EXAMPLES / "kernels.py"))
ENTRIES = {
    "test::total": {
        "args": "x: Float[N]",
        "rules": "out = new([], x.dtype)",
        "indexed": "out[...] += x[i]",
    },
    "test::first_highest": {
        "args": "x: Float[R, N]",
        "rules": "out = new([R], i64)",
        "indexed": "out[r] = ARGMAX(x[r, n] for n in range(N))",
    },
    "test::put": {
        "args": "values: Float[L], places: Index[L], size: Nat",
        "rules": "out = new([size], values.dtype)",
        "indexed": "out[places[i]] = values[i]",
    },
    "test::count_": {
        "args": "counts: Mut[u8[N]], places: Index[L]",
        "rules": "return counts",
        "indexed": "counts[places[i]] += 1",
    },
    "test::recurrent": {
        "args": "x: Float[T, H], w: Float[H, H], backwards: bool",
        "rules": "out = new([T, H], x.dtype)",
        "scan": {
            "over": "t",
            "reverse": "backwards",
            "start": "h[j] = 0",
            "do": "h[j] = tanh(x[t, j] + SUM(w[j, k] * h[k] for k in range(H)))\nout[t, j] = h[j]",
        },
    },
    "test::shifted_total": {
        "args": "x: Float[R, N]",
        "rules": "out = new([R], x.dtype)",
        "indexed": "out[r] = SUM(exp(x[r, n] - MAX(x[r, k] for k in range(N))) for n in range(N))",
    },
    "test::histogram": {
        "args": "places: Index[L], size: Nat",
        "rules": "out = new([size], i32)",
        "indexed": "out[places[i]] += 1",
    },
    "test::made_up": {
        "args": "x: Float[R, N], shift: Float[N] | None, limit: int, key: int",
        "rules": "out = new([R, N], f32)\n"
        "back, place = flip(x, [1]), positions([R, N])\n"
        "early, random = at_most([R, N], [N, 1], limit), noise([R, N], key, 0)",
        "indexed": "out[r, n] = default(shift[n], 0) + (back[r, n] + place[r, N - 1 - n] "
        "if early[r, n] else random[r, n])",
    },
    "test::halved": {
        "args": "x: i64[N]",
        "rules": "out = new([N], i64)",
        "indexed": "out[i] = x[i] * 3 // 2",
    },
}


@pytest.fixture(scope="module")
def device():
    with validated_device() as opened:
        yield opened


@pytest.fixture(scope="module")
def kernels(device):
    return opforge.load(EXAMPLES / "kernels.yaml")


@pytest.fixture(scope="module")
def ops(device, tmp_path_factory):
    return load_ops(tmp_path_factory.mktemp("nests"), ENTRIES)


@pytest.fixture(scope="module")
def own(ops):
    return lambda name, *args: ops.call(f"test::{name}", *args, backend="vulkan")


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


def below(limit, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(0, limit, shape, dtype)


def agrees(kernels, name, *args, tolerance=2e-5):
    wide = [a.astype(float) if getattr(a, "dtype", None) == np.float32 else a for a in args]
    got, want = kernels.call(f"acme::{name}", *args, backend="vulkan"), REFERENCES[name](*wide)
    for ours, theirs in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


CALLS = [
    ("add_rms_norm", floats(2, 3, 700), floats(700, 3, 2).T, floats(700), 1e-6),
    ("causal_attention", floats(1, 4, 3, 5), floats(1, 2, 7, 5), floats(1, 2, 7, 6)),
    ("int4_linear", floats(40, 64), below(256, 48, 32, dtype=np.uint8), floats(48, 2), 32),
    ("quantize_per_token", floats(5, 33)),
    ("embedding_bag", floats(9, 5), below(9, 12), np.array([0, 0, 5, 12])),
    ("embedding_bag", floats(9, 5), below(9, 0), np.array([0, 0])),
    ("jagged_to_padded", floats(9, 2), np.array([0, 1, 1, 9], np.int32), 4, -1.5),
    ("cross_entropy", floats(3, 11), below(11, 3)),
    ("linear_recurrence", floats(2, 3, 9), floats(2, 3, 9)),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_the_examples(kernels, call):
    agrees(kernels, *call)


def test_a_scan_is_one_dispatch_after_its_start(kernels, device):
    sequences, states = [floats(2, 50, 6)] * 2, [floats(2, 50, 4)] * 2
    with counting(device) as counts:
        agrees(kernels, "selective_scan", *sequences, floats(6, 4) / 9, *states, floats(6))
    assert counts["dispatches"] == 2


def test_a_stray_subscript_changes_nothing(kernels):
    cache, rows = floats(2, 5, 3, dtype=np.float16), floats(2, 3, 3)
    before = cache.copy()
    with pytest.raises(opforge.OpError, match=r"positions\[t\] is 5, but dim 1 of cache"):
        kernels.call("acme::update_cache_", cache, rows, np.array([0, 5, 1]), backend="vulkan")
    assert np.array_equal(cache, before)
    kernels.call("acme::update_cache_", cache, rows, np.array([4, 1, 4]), backend="vulkan")
    before[:, [1, 4]] = rows[:, 1:]
    assert np.array_equal(cache, before)


def test_loops_longer_than_lavapipe_allows_are_resumed(kernels, own):
    agrees(kernels, "linear_recurrence", floats(3, 70_000), floats(3, 70_000))
    counts, places = np.arange(7, dtype=np.uint8), below(7, 70_000)
    own("count_", counts, places)
    assert np.array_equal(counts, (np.arange(7) + np.bincount(places)).astype(np.uint8))


def test_ragged_and_nested_loops_resume_where_they_paused(kernels, device):
    sequences, states = [floats(2, 30, 5)] * 2, [floats(2, 30, 7)] * 2
    with device.restricted(loop_iterations=200), counting(device) as counts:
        agrees(kernels, "embedding_bag", floats(9, 3), below(9, 250), np.array([0, 3, 3, 240, 250]))
        agrees(kernels, "selective_scan", *sequences, floats(5, 7) / 9, *states, floats(5))
    assert counts["dispatches"] > 50


def test_a_long_sum_keeps_its_digits(own):
    x = np.full(3_000_000, 0.1, np.float32)
    assert own("total", x) == pytest.approx(x.sum(dtype=float), rel=2e-7)


def test_an_inner_reduction_is_made_once(own, device):
    x = floats(2, 20_000)
    with counting(device) as counts:
        got = own("shifted_total", x)
    np.testing.assert_allclose(got, np.exp(x - x.max(1)[:, None]).sum(1), rtol=1e-6)
    assert counts["dispatches"] == 4


def test_a_program_checks_subscripts_that_the_device_computed(kernels, tmp_path):
    (tmp_path / "p.ops").write_text(
        "def main(weight: f32[5, 3], picks: i64[4], offsets: i64[3]):\n"
        "    bags = embedding_bag(weight, add.Tensor(picks, picks), add.Tensor(offsets, offsets))\n"
        "    return neg(add.Tensor(bags, bags))\n"
    )
    net = kernels.program(tmp_path / "p.ops", backend="vulkan")
    weight, offsets = floats(5, 3), np.arange(3)
    want = -2 * np.stack([weight[0] + weight[2], weight[4] + weight[2]])
    np.testing.assert_allclose(net(weight, np.array([0, 1, 2, 1]), offsets), want, rtol=1e-6)
    with pytest.raises(opforge.OpError, match=r"p.ops:2.*indices\[j\] is 6, but dim 0 of weight"):
        net(weight, np.array([0, 1, 3, 1]), offsets)
    with pytest.raises(opforge.OpError, match="must ascend"):
        net(weight, np.array([0, 1, 2, 1]), np.array([0, 2, 1]))


def test_the_first_extreme_wins_across_parts(own):
    x = np.full((4, 5000), -np.inf, np.float32)
    x[1, [4000, 777]], x[2, [5, 4999, 3000]], x[3, -1] = 2, [9, np.nan, np.nan], 0
    assert own("first_highest", x).tolist() == [0, 777, 3000, 4999]


@pytest.mark.parametrize("length", [20, 5000])
def test_the_last_write_wins(own, length):
    values, places, want = floats(length), below(90, length), np.zeros(100, np.float32)
    want[places] = values
    assert np.array_equal(own("put", values, places, 100), want)


@pytest.mark.parametrize(("width", "backwards"), [(5, False), (5, True), (128, True)])
def test_a_state_that_every_invocation_reads(own, width, backwards):
    x, w = floats(4, width), floats(width, width) / width
    h, want = np.zeros(width), np.zeros(x.shape)
    for t in range(4)[:: -1 if backwards else 1]:
        want[t] = h = np.tanh(x[t] + w @ h)
    np.testing.assert_allclose(own("recurrent", x, w, backwards), want, atol=1e-6)


def test_integers_are_32_bits_only_where_that_is_exact(kernels, own, device):
    small, large = np.array([-5, 2**29]), np.array([-5, 2**30])
    assert np.array_equal(own("halved", large), large * 3 // 2)
    with device.restricted(int64=False):
        agrees(kernels, "embedding_bag", floats(9, 5), below(9, 12), np.array([0, 0, 5, 12]))
        assert np.array_equal(own("halved", small), small * 3 // 2)
        assert own("histogram", np.array([2, 0, 2]), 4).tolist() == [1, 0, 2, 0]
        assert np.array_equal(own("halved", large), large * 3 // 2)


@pytest.mark.parametrize("shift", [None, floats(50)])
def test_views_and_tensors_that_hold_nothing(ops, own, device, shift):
    args = floats(60, 50, dtype=np.float16), shift, 1700, 7
    with device.restricted(binding_range=4096):
        got = own("made_up", *args)
    np.testing.assert_allclose(got, ops.call("test::made_up", *args, backend="portable"), 1e-6)


def test_tensors_larger_than_a_binding(kernels, device):
    with device.restricted(binding_range=4096):
        agrees(kernels, "cross_entropy", floats(300, 11), below(11, 300))
        with pytest.raises(opforge.Unsupported, match="maxStorageBufferRange"):
            agrees(kernels, "embedding_bag", floats(2000, 5), below(9, 12), np.array([0, 12]))


# With these, even small calls take the ways that are meant for large ones.
EAGER = {
    "_SHORTEST_PART": 1,
    "_FEWEST_PARTS": 2,
    "_FEWEST_RACING": 1,
    "_LONG_SCATTER": 1,
    "_LONG_STEP": 4,
    "_SHORTEST_SIDE": 1,
    "_LEAST_PRODUCT": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_entries_agree_with_python_loops(device, tmp_path, monkeypatch, seed):
    ops = nest_entries.load(tmp_path, [seed])
    with device.restricted(loop_iterations=3000):
        assert sum(nest_entries.compare(ops, seed, "vulkan", calls=2)) == 2
    for name, value in EAGER.items():
        monkeypatch.setattr(launcher, name, value)
    assert sum(nest_entries.compare(ops, seed, "vulkan", calls=2)) == 2
