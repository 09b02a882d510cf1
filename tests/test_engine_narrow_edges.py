"""Where working on levels, or shortening a formula, could give what the steps do not."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from test_engine_low_precision import (
    dequantized,
    levels,
    prepare,
    products,
    program_of,
    quantized,
    run,
)

from opforge import OpError
from opforge.testing import working_backend

EVERY_LEVEL = np.arange(-128, 128).astype(np.int8)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_same_bits(body, backend="cpu", **arrays):
    program, inputs = program_of(body, **arrays)
    prepared = prepare(program)
    (got,), (want,) = prepared(inputs), working_backend(backend).run_program(program, inputs)
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{want.itemsize}"))
    return prepared


def requantized(name, scale, zero):
    return dequantized(quantized(name, scale, zero), scale, zero)


def test_a_reduction_rounds_the_levels_that_it_stores(rng):
    shares = requantized("_softmax(x, -1, False)", 0.001, -128)
    x = rng.standard_normal((8, 40), np.float32)
    assert len(assert_same_bits(f"return {quantized(shares, 0.0017, 0)}", x=x).nodes) == 1


def test_a_maximum_of_levels_keeps_the_roundings_after_it(rng):
    body = f"""top, _ = max_pool2d_with_indices({dequantized("x", 0.013, 3)}, 2)
        return {quantized("top", 0.026, 0)}"""
    assert products(assert_same_bits(body, x=levels(rng, (1, 32, 10, 10))))


@pytest.mark.parametrize(
    "body",
    [
        f"reciprocal({requantized(dequantized('x', 0.01, 0), 0.05, 0)})",
        f"_to_copy(_to_copy(round({dequantized('x', 0.01, 0)}), dtype=i8), dtype=f32)",
    ],
)
def test_no_level_is_minus_zero(body):
    assert_same_bits(f"return {body}", x=EVERY_LEVEL)


ROUNDED = [("f32", bfloat16), ("f32", np.float16), ("bf16", np.float32), ("f16", np.float32)]


@pytest.mark.parametrize(("dtype", "of_scales"), [*ROUNDED, ("bf16", np.float16)])
@pytest.mark.parametrize("reader", ["mm", "depthwise", "embedding"])
def test_weights_are_rounded_as_their_dequantizing_step_rounds(rng, reader, dtype, of_scales):
    """Each result is one weight."""
    x, shape, body = {
        "mm": (np.eye(3, 40), (32, 40), "mm(ones, permute_copy(k, [1, 0]))"),
        "depthwise": (
            np.ones((1, 32, 2, 2)),
            (32, 1, 1, 1),
            "convolution(ones, k, None, 1, 0, 1, False, 0, 32)",
        ),
        "embedding": (np.ones(1), (32, 40), "embedding(k, rows)"),
    }[reader]
    prepared = assert_same_bits(
        f"""k = dequantize_per_channel(w, ws, None, 0, -127, 127, i8, out_dtype={dtype})
        ones = dequantize_per_tensor(x, 1.0, 0, -128, 127, i8, out_dtype={dtype})
        return {body}""",
        "reference",
        x=x.astype(np.int8),
        rows=np.arange(32),
        w=levels(rng, shape, 1),
        ws=rng.uniform(0.01, 0.02, 32).astype(of_scales),
    )
    assert bool(products(prepared)) == (reader != "embedding" and (dtype, of_scales) in ROUNDED)


def test_an_input_is_rounded_as_its_dequantizing_step_rounds(rng):
    assert_same_bits(
        f"return mm(dequantize_per_token(x, s, z, -128, 127, i8, f32), {dequantized('w', 1.0, 0)})",
        "reference",
        x=levels(rng, (5, 32), 1),
        s=rng.uniform(0.01, 0.02, (5, 1)).astype(bfloat16),
        z=np.zeros((5, 1), np.int64),
        w=np.eye(32, dtype=np.int8),
    )


@pytest.mark.parametrize(
    ("left", "right", "step"), [("inf", 1.0, 1.0), (1e20, 1e20, 1.0), (1e18, 1e18, 1e-5)]
)
def test_huge_scales_meet_sums_of_zero(rng, left, right, step):
    product = f"mm({dequantized('x', left, 0)}, {dequantized('w', right, 0)})"
    x = np.zeros((8, 40), np.int8)
    x[:, 0] = left == "inf"
    body = f"return {quantized(product, step, 5)}"
    assert_same_bits(body, "reference", x=x, w=levels(rng, (40, 32)))


def test_a_factor_does_not_overflow_the_scale_of_integer_sums(rng):
    body = "return mul(mul(_to_copy(_int_mm(x, w), dtype=f32), 1e36), 1e5)"
    assert_same_bits(body, "reference", x=np.zeros((8, 40), np.int8), w=levels(rng, (40, 32), 1))


def test_bfloat16_products_that_are_denormal_are_summed():
    x, w = (np.full(shape, 2.0**-65, bfloat16) for shape in [(5, 40), (40, 32)])
    assert (run("return mm(x, w)", x=x, w=w)[1] == 40 * 2.0**-130).all()


def test_a_zero_point_is_checked_against_the_dequantizing_steps_own_limits(rng):
    program, inputs = program_of(
        f"""q = quantize_per_tensor.tensor(x, s, z, -128, 127, i8)
        return mm(dequantize_per_tensor.tensor(q, s, z, -8, 7, i8), {dequantized("w", 0.5, 0)})""",
        x=np.ones((8, 40), np.float32),
        s=np.ones(1, np.float32),
        z=np.array([100]),
        w=levels(rng, (40, 32)),
    )
    with pytest.raises(OpError, match="not among the levels from -8 to 7"):
        prepare(program)(inputs)
