"""Attention as one shader, under the validation layers: it gives what the steps do."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from test_engine_attention import AS_BIAS, CHOSEN, POSITIONS, TRIANGLE, causal, steps, tensors
from test_engine_low_precision import dequantized, program_of
from test_export_vulkan import EXAMPLES, Exported
from vulkan_setup import check, data, minimal_device, validated_device

import opforge
from opforge.checker.verdict.model.results import compare_results
from opforge.runner.backends import get_backend
from opforge.runner.backends.vulkan.buffers.kernels import Kernels
from opforge.runner.backends.vulkan.buffers.launchers.attention import Path as Pass

SDPA = "scaled_dot_product_attention"
slow = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def device():
    with validated_device() as device:
        yield device


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The path of each dispatch of attention, and None for each other."""
    paths, dispatch = [], Kernels.dispatch

    def noting(self, shader, tensors, rows, groups, options=(), index_bits=32):
        dispatch(self, shader, tensors, rows, groups, options, index_bits)
        paths.append(options[0] if "attention" in shader.source.name else None)

    monkeypatch.setattr(Kernels, "dispatch", noting)
    return paths


def run(body, **arrays):
    """It is NaN or infinite just where the steps' result is."""
    program, inputs = program_of(body, **arrays)
    results = get_backend("vulkan").prepare(program)(inputs)
    assert compare_results(program, inputs, results).problem is None
    with np.errstate(all="ignore"):
        wanted = get_backend("reference").run_program(program, inputs)
    result, wanted = results[0].astype(np.float64), wanted[0].astype(np.float64)
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (result, wanted)))
    return result


@pytest.fixture
def attend(launched):
    def attend(arrays, *args, **kwargs):
        launched.clear()
        result = run(steps(arrays, *args, **kwargs), **arrays)
        assert Pass.TILES in launched
        return result

    return attend


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        ((33, 65, 7, 18), np.float32),
        ((1, 700, 20, 5), np.float32),
        pytest.param((81, 200, 40, 70), bfloat16, marks=slow),
        pytest.param((7, 40, 130, 300), np.float16, marks=slow),
    ],
)
def test_grouped_heads_of_any_size_are_read_in_place(rng, attend, launched, size, dtype):
    attend({**tensors(rng, *size, dtype, (2, 4, 2)), "m": causal(*size[:2], dtype)})
    assert None not in launched
    assert (Pass.MERGE in launched) == (size[0] == 1)


@slow
def test_eager_attention_in_16_bits(rng, attend):
    arrays = tensors(rng, 33, 65, dtype=np.float16)
    attend({**arrays, "m": causal(33, 65, np.float16, -65504)}, is_eager=True)


@pytest.mark.parametrize("shape", [(2, 1, 1, 140), (1, 4, 70, 1), (4, 70, 140)])
def test_a_bias_may_be_broadcast_along_any_dims(rng, attend, shape):
    bias = rng.standard_normal(shape).astype(np.float32)
    bias[0, ..., 64:128] = -np.inf
    attend({**tensors(rng, 70, 140, 8, 8, heads=(2, 4, 2)), "m": bias})


@pytest.mark.parametrize("is_eager", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("keys", [150, pytest.param(300, marks=slow)])
def test_a_wholly_masked_row_is_zero_with_the_guard_and_nan_without(rng, attend, keys, is_eager):
    mask = causal(70, keys)
    mask[1], mask[2, :130], mask[3], mask[48:] = -np.inf, -np.inf, -3e38, -np.inf
    arrays = tensors(rng, 70, keys)
    result = attend({**arrays, "m": mask}, is_eager=is_eager)[0]
    np.testing.assert_array_equal(result[[1, -1]], np.nan if is_eager else 0)
    np.testing.assert_allclose(result[3, :32], arrays["v"][0, 0].mean(0), atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", "qkvm")
def test_a_hidden_block_still_passes_on_nan_and_infinities(rng, attend, name, value):
    arrays = {**tensors(rng, 40, 140, 8, 8), "m": causal(40, 140)}
    arrays["m"][:, 64:] = -np.inf
    arrays[name][(0, 0, -1, 3) if name != "m" else (3, -1)] = value
    assert np.isfinite(attend(arrays)).all() == (name == "m" and value == -np.inf)


def test_a_finite_mask_does_not_hide_a_score_that_outweighs_it(rng, attend):
    arrays = {**tensors(rng, 32, 130), "m": np.zeros((32, 130), np.float32)}
    arrays["m"][:, 64:] = -1e4
    arrays["q"][..., 0], arrays["k"][0, 0, 100, 0] = -4, -1e5
    np.testing.assert_array_equal(attend(arrays)[0, :, :32], arrays["v"][0, 0, [100] * 32])


def test_the_running_sum_of_huge_values_does_not_overflow(rng, attend):
    arrays = {**tensors(rng, 32, 130), "m": np.zeros((32, 130), np.float32)}
    arrays["q"][...], arrays["v"][...] = 0, 3e38
    np.testing.assert_allclose(attend(arrays), 3e38, rtol=1e-5)


@slow
@pytest.mark.parametrize(
    "scores",
    [
        CHOSEN,
        "masked_fill(mul(tanh(div(dots, 2.0)), 2.0), lt(m, 0), -inf)",
        "add(mul(cos(dots), 200.0), clamp(m, min=-150.0))",  # highest between the ends
        "add(mul(dots, -20.0), clamp(m, min=-120.0))",  # highest at the lower end
    ],
)
def test_any_formula_on_the_scores(rng, attend, scores):
    arrays = {**tensors(rng, 100, 200), "m": causal(100, 200)}
    arrays["k"][0, 0, -1] = np.nan if scores == CHOSEN else 1
    assert np.isnan(attend(arrays, scores)[0]).any(-1).sum() == (scores == CHOSEN)


@slow
@pytest.mark.parametrize("hidden", [-np.inf, -1e4])
def test_hidden_blocks_are_skipped(rng, monkeypatch, attend, hidden):
    """If the blocks' sizes are found before a value turns to NaN, a block that is read shows."""
    arrays = {**tensors(rng, 32, 192), "m": np.zeros((32, 192), np.float32)}
    arrays["m"][:, 64:128] = hidden
    dispatch = Kernels.dispatch

    def spoiling(self, shader, tensors, rows, groups, options=(), index_bits=32):
        if "attention" in shader.source.name and options[0] == Pass.TILES:
            values = tensors[4].tensor.as_row_major([192, 32])
            self.copy(self.number(np.nan, "float32"), values.sliced(0, spoilt, 1))
        dispatch(self, shader, tensors, rows, groups, options, index_bits)

    monkeypatch.setattr(Kernels, "dispatch", spoiling)
    spoilt = 100
    attend(arrays)
    spoilt = 130
    with pytest.raises(AssertionError):
        attend(arrays)


@slow
@pytest.mark.parametrize("mask", [POSITIONS, TRIANGLE])
def test_memory_is_linear_even_with_a_mask_that_the_program_makes(
    rng, attend, device, monkeypatch, mask
):
    sizes, buffer = [], device.buffer
    monkeypatch.setattr(device, "buffer", lambda n, *more: sizes.append(n) or buffer(n, *more))
    attend(tensors(rng, 1100, 1100, 4, 4, heads=(1, 1, 1)), AS_BIAS, before=mask.format(1100))
    assert max(sizes) < 1100 * 1100 / 4


@slow
def test_many_keys_stay_within_the_loop_limit(rng, attend, launched, monkeypatch):
    monkeypatch.setattr(f"{Pass.__module__}.BUSY_GROUPS", 1)  # so one workgroup takes all the keys
    arrays = {**tensors(rng, 16, 12_000, 64, 64), "m": np.zeros((1, 12_000), np.float32)}
    arrays["m"][:, -5:] = 8
    attend(arrays)
    assert launched.count(Pass.TILES) > 1


def test_work_is_cut_to_fit_the_bindings(rng, attend, launched, device):
    with device.restricted(binding_range=16_384):
        attend({**tensors(rng, 70, 200, 24, 24, heads=(1, 4, 2)), "m": causal(70, 200)})
    assert launched.count(Pass.TILES) > 4


@slow
@pytest.mark.parametrize("size", [(70, 140), (2, 600)])
def test_four_storage_buffers_are_enough(rng, attend, size):
    with minimal_device():
        attend({**tensors(rng, *size), "m": causal(*size)})


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float64", marks=slow)])
def test_pytorchs_op_reaches_it(launched, dtype):
    q, k = data(2, 4, 70, 8, dtype=dtype), data(2, 2, 90, 8, dtype=dtype)
    check(SDPA, q, k, -k, is_causal=True, enable_gqa=True)
    assert Pass.TILES in launched


@slow
def test_the_cache_ops_reach_it(launched):
    q, new, caches = data(1, 9, 4, 8), data(1, 9, 2, 8), data(2, 1, 100, 2, 8)
    caches[:, :, 79:] = np.nan
    check("sdpa_with_kv_cache", q, new, -new, *caches, 70, 9, is_causal=True)
    check("custom_sdpa.tensor", q, *caches, np.array(70), is_causal=True)
    assert launched.count(Pass.TILES) == 2


@slow
def test_a_composed_op_gets_it(rng, launched):
    examples = opforge.load(EXAMPLES)
    q, k, v = (x[0] for x in tensors(rng, 90, 101, heads=(1, 3, 3)).values())
    got = examples.call("capped_attention", q, k, v, backend="vulkan")
    wanted = examples.call("capped_attention", q, k, v, backend="reference")
    np.testing.assert_allclose(got, wanted, atol=3e-5)
    assert launched == [Pass.TILES]


def test_weights_that_stay_as_levels_keep_the_gemms(rng):
    arrays = {"x": np.zeros((64, 32), np.float32), "w": rng.integers(-9, 9, (32, 64), np.int8)}
    for weight, is_fused in (dequantized("w", 0.1, 0), False), ("_to_copy(w, dtype=f32)", True):
        body = f"k = {weight}\n return mm(_softmax(mm(x, k), -1, False), t_copy(k))"
        lines = get_backend("vulkan").explain(program_of(body, **arrays)[0])
        assert any("ends attention, whose 1 x 64 x 64" in line for line in lines) == is_fused


@slow
def test_the_export_has_it(tmp_path):
    calls = [
        f"{SDPA} 1x2x600x8 1x1x600x8 1x1x600x8 is_causal=true enable_gqa=true",
        "capped_attention 2x40x8 2x50x8 2x50x8",
    ]
    exported = Exported(tmp_path, "--registry", str(EXAMPLES), calls=calls)
    assert not any(exported.manifest["requires"].values())
    for call, name in exported.names.items():
        exported.check(name, call)
        assert any("attention" in each["pipeline"] for each in exported.dispatches(name))
        sizes = (each["bytes"] for each in exported.manifest["calls"][name]["buffers"].values())
        assert max(sizes) < 600 * 600
