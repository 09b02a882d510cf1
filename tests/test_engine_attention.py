"""Attention as one kernel: when it applies, and that it gives what the steps do."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from test_engine_low_precision import SPELLINGS, prepare, program_of, run

import opforge
from opforge.core.schedule import Attention
from opforge.runner.backends.cpu import attention
from opforge.runner.backends.cpu.prepared import planned
from opforge.testing import working_backend

ADDED = "add(dots, m)"
CHOSEN = "where(gt(m, -1), dots, full_like(dots, -inf))"
GUARD = "p = where(logical_not(any.dim(logical_not(eq(s, -inf)), -1, True)), full_like(p, 0), p)"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def tensors(rng, queries, keys, depth=32, width=32, dtype=np.float32, heads=(1, 2, 1)):
    """`heads` is the batch, the heads of the queries, and those of the keys."""
    batch, many, few = heads
    shapes = {"q": (many, queries, depth), "k": (few, keys, depth), "v": (few, keys, width)}
    return {x: rng.standard_normal((batch, *shape)).astype(dtype) for x, shape in shapes.items()}


def causal(queries, keys, dtype=np.float32, hidden=-np.inf):
    return np.where(np.tri(queries, keys, keys - queries), 0, hidden).astype(dtype)


def steps(arrays, scores=ADDED, is_eager=False, before=""):
    """As PyTorch decomposes its fused op, or as transformers' eager attention is written."""
    (b, h, t, d), (_, g, s, e) = arrays["q"].shape, arrays["v"].shape
    dtype = SPELLINGS[arrays["q"].dtype.name]

    def given(x, factor=None):
        x = x if is_eager else f"_to_copy({x}, dtype=f32)"
        return f"mul({x}, {factor})" if factor and not is_eager else x

    def repeated(x, n):
        whole = f"expand_copy(unsqueeze_copy({x}, 2), {[b, g, h // g, s, n]})"
        return f"view_copy({whole}, {[b * h, s, n]})"

    return f"""
        {before or "one = q"}
        keys = permute_copy({given(repeated("k", d), d**-0.25)}, [0, 2, 1])
        raw = bmm(view_copy({given("q", d**-0.25)}, {[b * h, t, d]}), keys)
        dots = view_copy({f"mul(raw, {d**-0.5})" if is_eager else "raw"}, {[b, h, t, s]})
        s = {scores}
        p = _softmax(_to_copy(s, dtype=f32), -1, False)
        {f"p = _to_copy(p, dtype={dtype})" if is_eager else GUARD}
        y = bmm(view_copy(p, {[b * h, t, s]}), {given(repeated("v", e))})
        y = permute_copy(_to_copy(view_copy(y, {[b, h, t, e]}), dtype={dtype}), [0, 2, 1, 3])
        return view_copy(y, {[b, t, h * e]})
    """


def attend(arrays, *args, **kwargs):
    """The result, which one launch gives. It is NaN or infinite just where the steps' is."""
    body = steps(arrays, *args, **kwargs)
    prepared, result = run(body, **arrays)
    assert [type(node) for node in prepared.nodes] == [Attention]
    with np.errstate(all="ignore"):
        (wanted,) = working_backend("reference").run_program(*program_of(body, **arrays))
    result, wanted = result.astype(np.float32), wanted.astype(np.float32)
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (result, wanted)))
    return result


def kinds(body, **arrays):
    schedule, _ = planned(program_of(body, **arrays)[0], working_backend("cpu"), 0)
    return [type(node) for node in schedule.nodes]


SIZES = [
    (2, 37, 5, 3),
    (3, 300, 32, 48),
    (16, 2, 1, 1),
    (11, 40, 16, 20),
    (33, 65, 7, 18),
    (150, 131, 32, 32),
    (81, 200, 40, 70),
]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
def test_any_size_and_dtype_is_one_launch(rng, size, dtype):
    attend({**tensors(rng, *size, dtype, (2, 4, 2)), "m": causal(*size[:2], dtype)})


@pytest.mark.parametrize("size", [SIZES[1], SIZES[4], SIZES[6]])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_eager_attention_rounds_its_scores_and_weights(rng, size, dtype):
    mask = causal(*size[:2], dtype, -65504)
    attend({**tensors(rng, *size, dtype), "m": mask}, is_eager=True)


@pytest.mark.parametrize("shape", [(2, 1, 1, 140), (1, 4, 70, 1), (4, 70, 140), (2, 1, 70, 140)])
def test_a_bias_may_be_broadcast_along_any_dims(rng, shape):
    bias = rng.standard_normal(shape).astype(np.float32)
    bias[0, ..., 64:128] = -np.inf
    attend({**tensors(rng, 70, 140, heads=(2, 4, 2)), "m": bias})


@pytest.mark.parametrize("queries", [3, 140])
def test_a_boolean_mask_and_a_soft_cap(rng, queries):
    scores = "masked_fill(mul(tanh(div(dots, 2.0)), 2.0), lt(m, 0), -inf)"
    attend({**tensors(rng, queries, 200), "m": causal(queries, 200)}, scores)


@pytest.mark.parametrize("queries", [4, 70])
@pytest.mark.parametrize("is_eager", [False, True])
def test_a_wholly_masked_row_is_zero_with_the_guard_and_nan_without(rng, queries, is_eager):
    mask = causal(queries, 150)
    mask[1], mask[2, :130], mask[3], mask[64:] = -np.inf, -np.inf, -3e38, -np.inf
    arrays = tensors(rng, queries, 150)
    result = attend({**arrays, "m": mask}, is_eager=is_eager)[0]
    np.testing.assert_array_equal(result[1], np.nan if is_eager else 0)
    np.testing.assert_allclose(result[3, :32], arrays["v"][0, 0].mean(0), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", "qkvm")
def test_a_hidden_block_still_passes_on_nan_and_infinities(rng, name, value, dtype):
    arrays = {**tensors(rng, 70, 140, dtype=dtype), "m": causal(70, 140, dtype)}
    arrays["m"][:, 64:] = -np.inf
    arrays[name][(0, 0, -1, 3) if name != "m" else (3, -1)] = value
    assert np.isfinite(attend(arrays)).all() == (name == "m" and value == -np.inf)


def test_a_mask_that_chooses_hides_a_nan_key(rng):
    arrays = {**tensors(rng, 70, 140), "m": causal(70, 140)}
    arrays["k"][0, 0, -1] = np.nan
    assert np.isnan(attend(arrays, CHOSEN)[0]).any(-1).tolist() == [False] * 69 + [True]


def test_a_finite_mask_does_not_hide_a_score_that_outweighs_it(rng):
    arrays = {**tensors(rng, 16, 130), "m": np.zeros((16, 130), np.float32)}
    arrays["m"][:, 64:] = -1e4
    arrays["q"][..., 0], arrays["k"][0, 0, 100, 0] = 4, 1e5
    np.testing.assert_array_equal(attend(arrays)[0, :, :32], arrays["v"][0, 0, [100] * 16])


@pytest.mark.parametrize(
    "powers", [(-128, 124, 0), (124, -128, 0), (0, 0, -128), (62, 62, 0), (0, 0, 125)]
)
@pytest.mark.parametrize("is_eager", [False, True])
def test_bfloat16_keeps_denormals_and_does_not_overflow_early(rng, powers, is_eager):
    arrays = tensors(rng, 20, 70)
    if is_eager and powers[0] == 62:
        powers = 60, 60, 0  # its own first product would overflow
    scaled = zip(arrays.items(), powers, strict=True)
    arrays = {name: (x * 2.0**power).astype(bfloat16) for (name, x), power in scaled}
    result = attend({**arrays, "m": causal(20, 70, bfloat16)}, is_eager=is_eager)
    assert np.isfinite(result).all() and result.any()


POSITIONS = """at = arange.start_step(0, {0}, dtype=i64)
    m = le(view_copy(at, [1, {0}]), view_copy(at, [{0}, 1]))
    m = bitwise_and(m, gt(view_copy(add(at, 300), [1, {0}]), view_copy(at, [{0}, 1])))"""
TRIANGLE = "m = tril(ones([{0}, {0}], dtype=bool))"
AS_BIAS = "add(dots, where(m, scalar_tensor(0.0), scalar_tensor(-inf)))"


@pytest.mark.parametrize("mask", [POSITIONS, TRIANGLE])
def test_memory_is_linear_even_with_a_mask_that_the_program_makes(rng, mask):
    attend(tensors(rng, 520, 520, 4, 4, heads=(1, 1, 1)), AS_BIAS, before=mask.format(520))
    shape = 1, 8, 16384, 64
    arrays = dict.fromkeys("qkv", np.broadcast_to(np.float32(0), shape))
    program, _ = program_of(steps(arrays, AS_BIAS, before=mask.format(16384)), **arrays)
    workspace = prepare(program, threads=16).new_workspace()
    assert workspace.extent.arena_bytes + workspace.scratch_bytes < 12e6


@pytest.mark.parametrize("diagonal", [-63, -1, 0, 1, 62, 127])
def test_a_triangle_may_cut_a_block_anywhere(rng, diagonal):
    mask = f"m = tril(ones([520, 576], dtype=bool), {diagonal})"
    attend(tensors(rng, 520, 576, 4, 4, heads=(1, 1, 1)), AS_BIAS, before=mask)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [-np.inf, -1e4])
def test_hidden_blocks_take_no_time(rng, hidden):
    arrays = {**tensors(rng, 512, 2048, heads=(1, 8, 8)), "m": np.zeros((1, 2048), np.float32)}
    program, inputs = program_of(steps(arrays), **arrays)
    prepared, times = prepare(program), np.zeros((2, 5, 1))
    for runs in times:
        for seconds in runs:
            prepared(inputs, seconds)
        arrays["m"][:, 64:] = hidden
    assert times[1].min() < times[0].min() / 3


def test_a_softmax_may_be_spelled_out_and_one_attention_may_feed_another(rng):
    body = """
        s = bmm(q, k)
        e = exp(sub(s, amax(s, [-1], True)))
        y = _to_copy(bmm(div(e, sum.dim_IntList(e, [-1], True)), v), dtype=bf16)
        return bmm(_softmax(bmm(_to_copy(y, dtype=f32), k), -1, False), v)
    """
    shapes = {"q": (2, 20, 9), "k": (2, 9, 30), "v": (2, 30, 9)}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    assert [type(node) for node in run(body, **arrays)[0].nodes] == [Attention] * 2


@pytest.mark.parametrize(
    "ending",
    [
        "p = _softmax(s, -1, False)\n return bmm(p, x), p",
        "return bmm(_softmax(s, -1, False), x), neg(s)",
        "return bmm(_softmax(s, 1, False), x)",
        "return bmm(_log_softmax(s, -1, False), x)",
        "return bmm(permute_copy(_softmax(s, -1, False), [0, 2, 1]), x)",
        "return bmm(_softmax(permute_copy(s, [0, 2, 1]), -1, False), x)",
        "return bmm(mul(_softmax(s, -1, False), x), x)",
        "return bmm(_softmax(add(s, permute_copy(s, [0, 2, 1])), -1, False), x)",
        "return bmm(_softmax(div(s, sum.dim_IntList(s, [-1], True)), -1, False), x)",
        "p = _softmax(s, -1, False)\n" + GUARD.replace("-inf", "0") + "\n return bmm(p, x)",
        "p = _softmax(s, -1, False)\n index_put_(x, [i], neg(x))\n return bmm(p, x)",
    ],
)
def test_what_only_looks_like_attention_is_left_alone(ending):
    arrays = {"x": np.zeros((2, 16, 16), np.float32), "i": np.arange(2)}
    assert Attention in kinds("return bmm(_softmax(bmm(x, x), -1, False), x)", **arrays)
    assert Attention not in kinds(f"s = bmm(x, x)\n {ending}", **arrays)


@pytest.mark.parametrize("case", [(1, 256, 2), (20, 256, 1), (20, 256, 2), (20, 4096, 2)])
def test_a_few_queries_for_a_few_keys_of_their_own_keep_the_gemms(rng, case):
    *size, groups = case
    arrays = {**tensors(rng, *size, heads=(2, 2, groups)), "m": causal(*size)}
    assert (Attention in kinds(steps(arrays), **arrays)) == (case != (20, 256, 2))


def test_the_explanation_names_it(rng):
    arrays = {**tensors(rng, 40, 50), "m": causal(40, 50)}
    lines = working_backend("cpu").explain(program_of(steps(arrays), **arrays)[0])
    assert sum("ends attention, whose 2 x 40 x 50 scores" in line for line in lines) == 1
    assert lines[-1] == "kernel launches: 1; bytes for values between them: 0"


@pytest.mark.slow
def test_a_composed_op_gets_it(rng, monkeypatch):
    made = []
    monkeypatch.setattr("opforge.runner.backends.cpu.attention.arguments", noting(made))
    examples = opforge.load(Path(__file__).parents[1] / "examples" / "ops.yaml")
    q, k, v = (x[0] for x in tensors(rng, 90, 101, heads=(1, 3, 3)).values())
    weights = np.exp(np.tanh(q.astype(np.float64) @ k.transpose(0, 2, 1) / 50) * 50)
    wanted = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(examples.call("capped_attention", q, k, v), wanted, atol=3e-5)
    assert len(made) == 1


def noting(nodes, arguments=attention.arguments):
    return lambda node, formula: nodes.append(node) or arguments(node, formula)


def test_masks_that_are_joined_by_bits_are_one_formula(rng):
    arrays = {name: rng.standard_normal(100, np.float32) for name in "abc"}
    body = "return bitwise_or(bitwise_and(gt(a, 0), gt(b, 0)), gt(c, 1))"
    prepared, result = run(body, **arrays)
    a, b, c = arrays.values()
    assert len(prepared.nodes) == 1 and (result == (a > 0) & (b > 0) | (c > 1)).all()
