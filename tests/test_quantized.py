"""The quantization ops: bad input, the answers of PyTorch, and faults that must be caught."""

import numpy as np
import pytest
from test_verify import CATALOG, NAN, Kernel, f32, i64

import opforge
from opforge import testing
from opforge.checker.adapters import load_impl
from opforge.checker.cases.sequence import valid_call
from opforge.checker.runs.in_process import check_valid
from opforge.checker.verdict.model.results import compare_results, effects
from opforge.checker.verdict.verify import verify
from opforge.core.arrays import NUMPY_DTYPES, flatten
from opforge.core.errors import OpError
from opforge.core.paths import DATA
from opforge.runner.backends import get_backend
from opforge.runner.frontends.ops_file import read_program

INT8 = np.dtype(np.int8)
ROWS = np.ones((2, 6), np.float32)
OPS = CATALOG.select(["quantized_decomposed::*", "torchao::*"])


def per_group(scales, zeros, size=3):
    return "quantize_per_channel_group", ROWS, scales, zeros, -8, 7, INT8, size


def affine(scale, block=(1, 6)):
    return "dequantize_affine", ROWS.astype(INT8), list(block), scale, None, INT8


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "call, words",
    [
        (("quantize_per_tensor", ROWS, 0.0, 0, -128, 127, INT8), "zero or NaN"),
        (("quantize_per_tensor", ROWS, NAN, 0, -128, 127, INT8), "zero or NaN"),
        (("quantize_per_tensor", ROWS, 0.1, 8, -8, 7, INT8), "not among the levels from -8 to 7"),
        (("quantize_per_tensor", ROWS, 0.1, 0, 0, 255, INT8), "not a range within int8"),
        (affine(f32(1, 0)), "zero or NaN"),
        (affine(f32(NAN, 1)), "zero or NaN"),
        (affine(f32(1, 1), (1, 4)), "4 does not go into 6"),
        (per_group(f32(1, 1, 1, 1), i64(0, 0, 9, 0)), "holds 9, which is not among the levels"),
        (per_group(f32(1, 1, 1, 1), f32(0, NAN, 0, 0)), "holds NaN, or a value outside"),
        (per_group(f32(1, 1, 1, 1), i64(0, 0, 0, 0), 4), "does not divide the rows"),
    ],
)
def test_bad_input_is_refused(call, words, backend):
    with pytest.raises(OpError, match=words):
        opforge.call(*call, backend=backend)


@pytest.mark.parametrize("backend", ["cpu", "portable", "vulkan", "stablehlo"])
def test_a_program_checks_a_scale_that_it_computes(backend, tmp_path):
    testing.working_backend(backend)
    (path := tmp_path / "p.ops").write_text(
        "def main(x: f32[2, 6], s: f32[2]):\n"
        "    return quantize_affine(x, [1, 6], mul(s, s), None, i8)\n"
    )
    run = opforge.program(path, backend=backend)
    assert run(ROWS, f32(0.5, 0.25))[:, 0].tolist() == [4, 16]
    with pytest.raises(OpError, match="zero or NaN"):
        run(ROWS, f32(0.5, 0))


def test_a_program_may_tip_a_close_call_but_not_another(tmp_path):
    (path := tmp_path / "p.ops").write_text(
        "def main(x: f32[64]):\n"
        "    levels = quantize_per_tensor(sqrt(x), 0.25, 0, -128, 127, i8)\n"
        "    return dequantize_per_tensor(levels, 0.25, 0, -128, 127, i8)\n"
    )
    program, x = read_program(path, CATALOG), np.arange(64, dtype=np.float32)
    x[1] = np.nextafter(np.float32(2.625**2), np.float32(9))
    (right,) = effects(program, get_backend("reference"), [x])

    def fails(place, value):
        got = right.copy()
        got[place] = value
        return compare_results(program, [x], [got]).failed

    assert [fails(1, value) for value in (2.5, 2.75)] == [False, False]
    assert fails(9, 3.25)


def test_a_users_op_keeps_a_short_name_that_a_built_in_one_has():
    ops = opforge.load(DATA / "examples" / "kernels.yaml")
    assert ops.op("quantize_per_token").schema.name == "acme::quantize_per_token"
    assert len(ops.op("quantized_decomposed::quantize_per_token").schema.params) == 6


def test_the_highest_int32_does_not_wrap():
    int32 = np.dtype(np.int32)
    got = opforge.call("quantize_per_tensor", f32(1e20, -1e20), 1.0, 0, -(2**31), 2**31 - 1, int32)
    assert got.tolist() == [2**31 - 128, -(2**31)]


def quantizer(shift=0, rounding=np.rint, saturates=True, edge=0, divides=False):
    """A kernel for `quantize_per_channel_group`, right unless an option says otherwise."""

    def kernel(x, scales, zeros, low, high, dtype, size):
        rows, width = x.shape
        size = min(size, width) or 1
        group = np.clip((np.arange(width) + edge) // size, 0, width // size - 1)
        scale, zero = (each.reshape(rows, width // size)[:, group] for each in (scales, zeros))
        with np.errstate(all="ignore"):
            steps = x / scale if divides else x * (1 / scale)
            level = np.nan_to_num(rounding(steps + zero.astype(steps.dtype))).astype(float) + shift
            level = np.clip(level, low, min(high, 2**31 - 128)) if saturates else level
            return np.ascontiguousarray(level.astype(np.int64).astype(dtype))

    return Kernel(kernel)


def problems(kernel):
    op = CATALOG.op("quantize_per_channel_group")
    calls = (valid_call(op, 0, index, "float32") for index in range(26))
    plain = [each for each in calls if each["scales"].dtype == each["input"].dtype == np.float32]
    assert len(plain) > 8
    found = (verify(op, each, kernel, external=True).comparison.problem for each in plain)
    return [problem for problem in found if problem]


@pytest.mark.parametrize("divides", [False, True])
def test_a_right_kernel_passes(divides):
    assert problems(quantizer(divides=divides)) == []


@pytest.mark.parametrize(
    "fault",
    [
        {"shift": 1},
        {"rounding": lambda x: np.trunc(x + np.copysign(np.float32(0.5), x))},
        {"rounding": np.floor},
        {"saturates": False},
        {"edge": 1},
    ],
    ids=["zero point", "ties away from zero", "floor", "saturation", "group edge"],
)
def test_a_planted_fault_is_caught(fault):
    assert any("wrong" in problem for problem in problems(quantizer(**fault)))


def test_a_level_moves_one_step_and_only_at_a_tie_that_rounding_decides():
    def passes(x, scale, level):
        op, arguments = CATALOG.resolve(
            "quantize_per_tensor", (f32(x), scale, 0, -128, 127, INT8), {}
        )
        kernel = Kernel(lambda *_: np.array([level], INT8))
        return verify(op, arguments, kernel, external=True).comparison.ok

    assert [level for level in range(6) if passes(0.75, 0.3, level)] == [2, 3]
    assert [level for level in range(6) if passes(0.7501, 0.3, level)] == [3]
    assert [level for level in range(6) if passes(0.625, 0.25, level)] == [2]


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_steps_round_to_bfloat16_as_pytorchs_do(backend):
    # 1 / 3 rounds up to 0.333984375, and the product to 33.5, where 100.5 / 3 is a little less.
    x, scale = (np.array([each], NUMPY_DTYPES["bfloat16"]) for each in (100, 3))
    assert opforge.call("quantize_affine", x, [1], scale, None, INT8, backend=backend) == [34]


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.schema.short_name)
def test_pytorch_agrees(op, torchao):
    peer = load_impl("torch")
    report = check_valid(op, peer, count=12)
    assert not report.failures and report.compared > 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_many_levels_have_pytorchs_bits(dtype, torchao):
    """With this many, dividing by the scale or fusing a product with a sum would show."""
    rng, peer = np.random.default_rng(0), load_impl("torch")
    x = rng.normal(size=(2048, 1024)).astype(NUMPY_DTYPES[dtype])

    def agreed(name, *args):
        call = CATALOG.resolve(name, args, {})
        ours, theirs = (flatten(side.run(*call)) for side in (get_backend("cpu"), peer))
        assert [each.tobytes() for each in ours] == [each.tobytes() for each in theirs], name
        return ours

    scale, zero = agreed("choose_qparams_affine", x, "ASYMMETRIC", [1, 1024], INT8)
    (levels,) = agreed("quantize_affine", x, [1, 1024], scale, zero, INT8)
    agreed("dequantize_affine", levels, [1, 1024], scale, zero, INT8, None, None, x.dtype)
    agreed("quantize_per_token", x, scale[:, None], zero[:, None], -128, 127, INT8)
    scale, zero = agreed("choose_qparams.tensor", x, -128, 127, 2.0**-12, INT8)
    agreed("quantize_per_tensor.tensor", x, scale, zero, -128, 127, INT8)
    agreed("quantize_per_tensor", x, 0.0123, -5, -128, 127, INT8)
