"""The same pass fuses every dtype, for `cpu` and for `vulkan`, and maps keep their bits."""

import random
from dataclasses import replace

import numpy as np
import pytest
from vulkan_setup import counting

from opforge import OpError
from opforge.checker.verdict.model.results import compare_results, random_input
from opforge.core.arrays import NUMPY_DTYPES
from opforge.runner.backends.vulkan.host import open_device
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program
from opforge.testing import working_backend

BACKENDS = ["cpu", "vulkan"]
UNARY = ["neg", "abs", "relu", "sign", "tanh", "sigmoid", "gelu", "rsqrt", "floor", "logical_not"]
BINARY = ["add", "sub", "mul", "div", "maximum", "remainder", "lt", "eq", "logical_and"]


def parsed(text, registry=None):
    program = parse_program(text, "p.ops", load_catalog(registry))
    return program, random_input(program, np.random.default_rng(0))


def fused_steps(backend, program):
    lines = backend.explain(program)
    return [line.count(";") + 1 for line in lines if line.startswith("one kernel does")]


def assert_as_plain(backend, program, inputs, text=""):
    plain = backend.run_program(program, inputs)
    for got, wanted in zip(backend.prepare(program)(inputs), plain, strict=True):
        assert (got.dtype, got.shape, got.strides) == (wanted.dtype, wanted.shape, wanted.strides)
        got, wanted = (each.astype(np.float64) for each in (got, wanted))
        np.testing.assert_array_equal(got, wanted, err_msg=text)
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0])), text


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64", "i8", "i32", "i64"])
def test_a_chain_of_maps_is_one_kernel_that_rounds_at_every_step(name, dtype):
    program, inputs = parsed(f"""
def main(x: {dtype}[70, 70], y: {dtype}[70]):
    wide = mul(add(mul(x, x), y), 57)
    return where(gt(wide, 3), sub(wide, permute_copy(x, [1, 0])), neg(x))
""")
    backend = working_backend(name)
    assert fused_steps(backend, program) == [7]
    assert_as_plain(backend, program, inputs)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_rounds_as_if_it_were_stored(name, dtype):
    """The factors make ties, denormals and overflow. A wrong rounding shows in the last step."""
    short = {"float16": "f16", "bfloat16": "bf16"}[dtype]
    program, _ = parsed(f"""
def main(x: {short}[65536], y: {short}[5, 1], z: {short}[5, 65536]):
    return sub(mul(x, y), z)
""")
    x = np.arange(65536, dtype=np.uint16).view(NUMPY_DTYPES[dtype])
    y = np.array([[1.5], [0.5], [2**-9], [1 + 2**-7], [3]], x.dtype)
    with np.errstate(all="ignore"):
        z = (x.astype(np.float32) * y.astype(np.float32)).clip(-6e4, 6e4).astype(x.dtype)
    backend = working_backend(name)
    assert fused_steps(backend, program) == [2]
    assert_as_plain(backend, program, [x, y, z])


USERS_OPS = """
ops:
  user::gate:
    args: "x: Float, on: bool"
    rules: out = new(x.shape, x.dtype)
    map: out = x * on
  user::rows:
    args: "x: Float[A, B, C]"
    rules: |
      merged = reshape(x, [A * B, C])
      out = new(merged.shape, x.dtype)
    map: out = merged * 2
"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    path = tmp_path_factory.mktemp("fusion") / "ops.yaml"
    path.write_text(USERS_OPS)
    return path


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    "body",
    [
        "mul(neg(x), 0)",
        "add(neg(x), 0)",
        "add(neg(x), x, alpha=0)",
        "mul(neg(x), zeros([2048]))",
        "mul(neg(x), sub(ones([2048]), 1))",
        "neg(user.gate(x, False))",
    ],
)
def test_arithmetic_with_zero_keeps_nan_and_the_sign_of_zero(name, body, registry):
    program, _ = parsed(f"def main(x: f32[2048]):\n    return {body}", registry)
    backend = working_backend(name)
    assert fused_steps(backend, program)
    x = np.resize(np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1]), 2048)
    assert_as_plain(backend, program, [x])


@pytest.mark.parametrize("name", BACKENDS)
def test_rules_may_merge_the_dims_of_a_value_that_the_plan_left_transposed(name, registry):
    text = "def main(x: f32[4, 5, 6]):\n    return user.rows(permute_copy(x, [1, 0, 2]))"
    assert_as_plain(working_backend(name), *parsed(text, registry))


def random_chain(seed):
    """Maps of mixed dtypes, with numbers, 0-d tensors, broadcasts and views among the operands."""
    rng = random.Random(seed)
    main, other = rng.choice(["f16", "bf16", "f32", "i32", "u8"]), rng.choice(["f32", "bf16", "i8"])
    lines = [f"def main(a: {main}[48, 48], b: {main}[48], c: {other}[48, 48], d: {other}[]):"]
    last = "a"
    while len(lines) < 9:
        y = rng.choice(["a", "b", "c", "d", "0.1", "3", "flip(a, [1])", "t_copy(a)", last])
        call = rng.choice(
            [
                f"{rng.choice(UNARY)}({last})",
                f"{rng.choice(BINARY)}({last}, {y})",
                f"{rng.choice(BINARY)}({last}, {y})",
                f"where(gt({last}, 0), {last}, a)",
                f"{rng.choice(['t_copy', 'alias_copy'])}({last})",
            ]
        )
        longer = [*lines, f"    v{len(lines)} = {call}"]
        try:
            program, inputs = parsed("\n".join([*longer, f"    return v{len(lines)}"]))
            working_backend("reference").run_program(program, inputs)
        except OpError:
            continue
        last, lines = f"v{len(lines)}", longer
    return "\n".join([*lines, f"    return {last}"])


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_random_chains_keep_their_bits(name, seed):
    text = random_chain(seed)
    program, inputs = parsed(text)
    if seed % 2:  # constants are splatted and hoisted
        constants = dict(zip(program.inputs[1::2], inputs[1::2], strict=True))
        program, inputs = (
            replace(program, inputs=program.inputs[::2], constants=constants),
            inputs[::2],
        )
    assert_as_plain(working_backend(name), program, inputs, text)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("body", "steps"),
    [
        ("mul(mul(x, rsqrt(add(mean.dim(mul(x, x), [-1], True), 1e-6))), w)", 6),
        ("_softmax(add(mul(x, 0.125), w), -1, False)", 3),
        ("sum(mul(x, w), [2])", 2),
    ],
)
def test_maps_join_a_reduction(name, dtype, body, steps):
    program, inputs = parsed(f"def main(x: {dtype}[2, 30, 70], w: {dtype}[70]):\n    return {body}")
    backend = working_backend(name)
    assert fused_steps(backend, program) == [steps]
    assert compare_results(program, inputs, backend.prepare(program)(inputs)).problem is None


CHAIN = """
def main(a: f32[64, 64], b: f32[64, 64], c: f32[64, 64], d: f32[64, 64]):
    return view_copy(tanh(add(mul(add(a, b), c), view_copy(d, [1, 64, 64]))), [4096])
"""


def dispatches(run, inputs):
    with counting(open_device()) as counts:
        run(inputs)
    return counts["dispatches"]


def test_vulkan_dispatches_a_chain_once_and_its_views_never():
    backend, (program, inputs) = working_backend("vulkan"), parsed(CHAIN)
    assert dispatches(lambda given: backend.run_program(program, given), inputs) == 6
    assert dispatches(backend.prepare(program), inputs) == 1


def test_vulkan_fuses_no_more_operands_than_the_device_binds():
    backend, (program, inputs) = working_backend("vulkan"), parsed(CHAIN)
    with open_device().restricted(storage_buffers=4):
        assert dispatches(backend.prepare(program), inputs) == 2
        assert_as_plain(backend, program, inputs)


def test_vulkan_runs_the_steps_apart_when_together_they_pass_a_limit():
    program, inputs = parsed("def main(x: f32[64, 64]):\n    return fmod(fmod(x, 0.7), 0.3)")
    backend = working_backend("vulkan")
    assert fused_steps(backend, program) == [2]
    with open_device().restricted(loop_iterations=500):
        assert dispatches(backend.prepare(program), inputs) == 2
        assert_as_plain(backend, program, inputs)
