"""Prepared programs in 16-bit floats, int8 and int4: which kernels run, and what they give."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opforge import OpError
from opforge.checker.verdict.model.results import compare_results
from opforge.core.schedule import Fused, Product
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.backends.cpu.panels import Format
from opforge.runner.backends.cpu.prepared import PreparedProgram
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program
from opforge.testing import working_backend

CATALOG = load_catalog()
SPELLINGS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "i8", "uint8": "u8"}
SPELLINGS |= {"int64": "i64", "float64": "f64"}


def program_of(body, **arrays):
    """Arrays named w* become constants."""
    params = ", ".join(f"{k}: {SPELLINGS[v.dtype.name]}{list(v.shape)}" for k, v in arrays.items())
    lines = "".join(f"    {line.strip()}\n" for line in body.strip().splitlines())
    program = parse_program(f"def main({params}):\n{lines}", "p.ops", CATALOG)
    constants = {t: arrays[t.name] for t in program.inputs if t.name.startswith("w")}
    inputs = tuple(t for t in program.inputs if t not in constants)
    return replace(program, inputs=inputs, constants=constants), [arrays[t.name] for t in inputs]


def prepare(program, threads=1):
    working_backend("cpu")
    backend = NativeBackend("cpu")
    backend.threads = threads
    return PreparedProgram(program, backend, least=0)


def run(body, **arrays):
    """The prepared program and its first result, which no thread count changes."""
    program, inputs = program_of(body, **arrays)
    prepared = prepare(program)
    results = prepared(inputs)
    assert prepare(program, 3)(inputs)[0].tobytes() == results[0].tobytes()
    assert compare_results(program, inputs, results).problem is None
    return prepared, results[0]


def assert_as_unfused(body, **arrays):
    """For data whose every sum is exact, so that no order of adding changes a bit."""
    prepared, result = run(body, **arrays)
    program, inputs = program_of(body, **arrays)
    np.testing.assert_array_equal(
        result, working_backend("reference").run_program(program, inputs)[0]
    )
    return prepared


def products(prepared):
    return [node for node in prepared.nodes if isinstance(node, Product)]


def levels(rng, shape, low=-128, high=127, dtype=np.int8):
    return rng.integers(low, high + 1, shape).astype(dtype)


def powers_of_two(rng, shape):
    return (2.0 ** rng.integers(-6, -4, shape)).astype(np.float32)


def dequantized(name, scale, zero, dtype="i8"):
    low = -128 if dtype == "i8" else 0
    return f"dequantize_per_tensor({name}, {scale}, {zero}, {low}, {low + 255}, {dtype})"


def quantized(name, scale, zero):
    return f"quantize_per_tensor({name}, {scale}, {zero}, -128, 127, i8)"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


SIZES = [(1, 70, 130), (7, 3, 16), (29, 130, 87), (300, 1700, 33), (3, 2100, 600)]


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_a_16_bit_linear_layer_is_one_packed_product(rng, dtype, rows, depth, columns):
    shapes = {"x": (rows, depth), "skip": (rows, columns), "w": (columns, depth), "wb": (columns,)}
    prepared, _ = run(
        "return relu(add(addmm(wb, x, permute_copy(w, [1, 0])), skip))",
        **{name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()},
    )
    (product,) = products(prepared)
    assert product.out.dtype == np.dtype(dtype).name and product is prepared.nodes[-1]
    assert prepared.packed[product].panels.values.nbytes <= 2 * (depth + 1) * (columns + 63)


@pytest.mark.parametrize("tiny", ["x", "w"])
def test_bfloat16_denormals_are_not_taken_for_zero(tiny):
    arrays = {"x": np.full((5, 40), 2.0**100, bfloat16), "w": np.full((40, 32), 2.0**100, bfloat16)}
    arrays[tiny][...] = 0
    arrays[tiny][3, 3] = 2.0**-130
    assert run("return mm(x, w)", **arrays)[1][3, 3] == 2.0**-30


CONVOLUTIONS = [
    ((1, 3, 17, 19), (24, 3, 5, 5), 2, 2, 1),
    ((2, 64, 12, 12), (40, 64, 3, 3), 1, 1, 1),
    ((1, 18, 9, 9), (70, 18, 1, 1), 2, 0, 1),
    ((1, 21, 10, 11), (21, 1, 3, 3), 2, 1, 21),
]


def convolved(x, w, stride, padding, groups):
    return f"convolution({x}, {w}, wb, {stride}, {padding}, 1, False, 0, {groups})"


@pytest.mark.parametrize(("image", "kernel", "stride", "padding", "groups"), CONVOLUTIONS)
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_16_bit_convolutions(rng, dtype, image, kernel, stride, padding, groups):
    shapes = {"x": image, "w": kernel, "wb": kernel[:1], "w2": (kernel[0], 1, 3, 3)}
    prepared, _ = run(
        f"""y = relu({convolved("x", "w", stride, padding, groups)})
        return {convolved("y", "w2", 1, 1, kernel[0])}""",
        **{name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()},
    )
    assert len(products(prepared)) == 2


@pytest.mark.parametrize(("image", "kernel", "stride", "padding", "groups"), CONVOLUTIONS)
@pytest.mark.parametrize(("dtype", "zero"), [("i8", -7), ("u8", 131)])
def test_a_static_convolution_reads_and_writes_levels(
    rng, dtype, zero, image, kernel, stride, padding, groups
):
    prepared = assert_as_unfused(
        f"""k = dequantize_per_channel(w, ws, None, 0, -127, 127, i8)
        y = {convolved(dequantized("x", 0.125, zero, dtype), "k", stride, padding, groups)}
        return {quantized("relu(y)", 4.0, -100)}""",
        x=levels(rng, image) if dtype == "i8" else levels(rng, image, 0, 255, np.uint8),
        w=levels(rng, kernel, -127),
        ws=powers_of_two(rng, kernel[0]),
        wb=levels(rng, kernel[0], dtype=np.float32),
    )
    (product,) = products(prepared)
    assert (SPELLINGS[product.starts.dtype], product.out.dtype) == (dtype, "int8")


def test_levels_stay_levels_through_pads_pools_adds_and_joins(rng):
    prepared = assert_as_unfused(
        f"""k = dequantize_per_channel(w, ws, None, 0, -127, 127, i8)
        a = {quantized(convolved(dequantized("x", 0.125, 3), "k", 1, 0, 1), 2.0, -5)}
        padded = {quantized(f"constant_pad_nd({dequantized('a', 2.0, -5)}, [1, 1, 1, 1])", 4.0, 9)}
        top, _ = max_pool2d_with_indices({dequantized("padded", 4.0, 9)}, 3, 2, 1)
        b = {quantized("top", 4.0, 9)}
        c = {quantized(f"avg_pool2d({dequantized('padded', 4.0, 9)}, 2)", 1.0, 0)}
        d = {quantized(f"add({dequantized('b', 4.0, 9)}, {dequantized('c', 1.0, 0)})", 8.0, 1)}
        joined = cat([{dequantized("d", 8.0, 1)}, {dequantized("c", 1.0, 0)}], 1)
        return {quantized("joined", 2.0, 0)}""",
        x=levels(rng, (1, 8, 10, 10)),
        w=levels(rng, (20, 8, 1, 1), -127),
        ws=powers_of_two(rng, 20),
        wb=levels(rng, 20, dtype=np.float32),
    )
    assert {x.dtype for node in prepared.nodes for x in node.writes()} <= {"int8", "uint8"}


@pytest.mark.parametrize("seed", range(6))
def test_a_shortened_chain_gives_every_level_that_its_steps_give(seed):
    rng = np.random.default_rng(seed)
    a, b, c = rng.uniform(0.01, 0.05, 3)
    y, z = rng.integers(-128, 60, 2)
    if seed % 2:  # as a quantizer leaves a clamp; two changes of scale need not make one line
        b, z = a, y
    body = f"""clipped = hardtanh({dequantized("x", a, y)}, 0, {rng.uniform(1, 6)})
        return {quantized(dequantized(quantized("clipped", b, z), b, z), c, -128)}"""
    prepared = assert_as_unfused(body, x=np.arange(-128, 128).astype(np.int8))
    (node,) = prepared.nodes
    assert len(node.formula.steps) <= (8 if seed % 2 else 18)


def test_special_values_are_quantized_and_cast_as_the_ops_do():
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, 300.7, -129.5, 2.5, -0.0] * 4, "f")
    for body in (dequantized(quantized("x", 0.5, 3), 0.5, 3), "_to_copy(neg(x), dtype=i8)"):
        program, inputs = program_of(f"return {body}", x=x)
        prepared = prepare(program)
        assert len(prepared.nodes) == 1
        want = working_backend("cpu").run_program(program, inputs)[0]
        assert prepared(inputs)[0].tobytes() == want.tobytes()


def grouped_weights(rng, columns, depth, group, low, high, has_zeros):
    tables = columns, depth // group
    return {
        "w": levels(rng, (columns, depth), low, high),
        "ws": powers_of_two(rng, tables),
        "wz": levels(rng, tables, -3, 3) * np.int8(has_zeros),
    }


GROUPED = [
    (1, 96, 130, 32),
    (13, 640, 70, 16),
    (300, 512, 16, 512),
    (5, 1030, 200, 1030),
    (8, 1536, 300, 128),
]


@pytest.mark.parametrize(("rows", "depth", "columns", "group"), GROUPED)
@pytest.mark.parametrize(("high", "has_zeros"), [(7, False), (7, True), (60, True)])
@pytest.mark.parametrize("quantizes_rows", [True, False])
def test_weights_in_groups(rng, rows, depth, columns, group, high, has_zeros, quantizes_rows):
    x = levels(rng, (rows, depth))
    left = "dequantize_affine(x, [1, x.shape[1]], s, z, i8)".replace("x.shape[1]", str(depth))
    prepared = assert_as_unfused(
        f"""k = dequantize_affine(w, [1, {group}], ws, wz, i8)
        return mm({left if quantizes_rows else "x"}, permute_copy(k, [1, 0]))""",
        x=x if quantizes_rows else x.astype(np.float32),
        s=powers_of_two(rng, rows),
        z=levels(rng, rows, -20, 20),
        **grouped_weights(rng, columns, depth, group, -high - 1, high, has_zeros),
    )
    (product,) = products(prepared)
    assert product.starts.dtype == ("int8" if quantizes_rows else "float32")
    assert (prepared.packed[product].panels.format == Format.NIBBLES) == (high == 7)


def test_int4_weights_take_under_a_sixth_of_float32s_memory(rng):
    program, _ = program_of(
        "return mm(x, permute_copy(dequantize_affine(w, [1, 32], ws, wz, i8), [1, 0]))",
        x=np.ones((2, 576), np.float32),
        **grouped_weights(rng, 192, 576, 32, -8, 7, False),
    )
    (packed,) = prepare(program).packed.values()
    held = sum(x.nbytes for x in vars(packed.panels).values() if isinstance(x, np.ndarray))
    assert held < 4 * 192 * 576 / 6


DYNAMIC = """s, z = choose_qparams.tensor(x, -128, 127, 1e-6, i8)
    q = quantize_per_tensor.tensor(x, s, z, -128, 127, i8)
    k = dequantize_per_channel(w, ws, None, 0, -127, 127, i8)
    y = dequantize_per_tensor.tensor(q, s, z, -128, 127, i8)
    return addmm(wb, y, permute_copy(k, [1, 0]))"""


def dynamic_layer(rng):
    return {
        "x": rng.standard_normal((9, 50), np.float32) + 1,
        "w": levels(rng, (40, 50), -127),
        "ws": rng.uniform(0.01, 0.02, 40).astype(np.float32),
        "wb": rng.standard_normal(40, np.float32),
    }


def test_a_dynamic_layer_multiplies_levels(rng):
    prepared, _ = run(DYNAMIC, **dynamic_layer(rng))
    assert [product.starts.dtype for product in products(prepared)] == ["int8"]
    assert not any("dequantize" in node.title for node in prepared.nodes)


@pytest.mark.parametrize("is_chosen", [True, False])
def test_a_float64_scale_gives_the_levels_of_the_ops_own_kernel(rng, is_chosen):
    """Only one that was computed in float32 lets the formula be."""
    scale = np.array([0.1 + 2.0**-29])
    ties = ((np.arange(-100, 100) + 0.5) * scale).astype(np.float32)
    chosen = "s, z = choose_qparams.tensor(x, -128, 127, 1e-6, i8)\n" * is_chosen
    given = {} if is_chosen else {"s": scale, "z": np.array([3])}
    program, inputs = program_of(
        f"{chosen}return quantize_per_tensor.tensor(x, s, z, -128, 127, i8)", x=ties, **given
    )
    prepared = prepare(program)
    assert isinstance(prepared.nodes[-1], Fused) == is_chosen
    want = working_backend("cpu").run_program(program, inputs)[0]
    np.testing.assert_array_equal(prepared(inputs)[0], want)


@pytest.mark.parametrize(("name", "value"), [("ws", 0), ("ws", np.nan), ("x", np.nan)])
def test_a_bad_scale_is_still_refused(rng, name, value):
    arrays = dynamic_layer(rng)
    arrays[name].flat[5] = value
    program, inputs = program_of(DYNAMIC, **arrays)
    with pytest.raises(OpError, match="zero or NaN"):
        prepare(program)(inputs)


def test_integer_sums_are_exact_beyond_float32(rng):
    x, w = levels(rng, (7, 4001), 100, 127), levels(rng, (4001, 50), 100, 127)
    prepared, result = run("return _int_mm(x, w)", x=x, w=w)
    assert products(prepared)
    np.testing.assert_array_equal(result, x.astype(np.int64) @ w)


def test_weights_that_no_product_packs_are_dequantized_once(rng):
    prepared = assert_as_unfused(
        "return mm(x, permute_copy(dequantize_affine(w, [1, 4], ws, wz, i8), [1, 0]))",
        x=levels(rng, (3, 12), dtype=np.float32),
        **grouped_weights(rng, 5, 12, 4, -8, 7, True),
    )
    assert [node.title for node in prepared.nodes] == ["mm"]


@pytest.mark.parametrize("group", [16, 64])
def test_a_tied_table_is_never_dequantized_whole(rng, group):
    body = f"""table = dequantize_affine(w, [1, {group}], ws, wz, i8)
        return mm(embedding(table, ids), permute_copy(table, [1, 0]))"""
    arrays = {"ids": levels(rng, 5, 0, 99, np.int64)}
    arrays |= grouped_weights(rng, 100, 64, group, -8, 7, True)
    prepared = assert_as_unfused(body, **arrays)
    floats = [x for node in prepared.nodes for x in node.reads() if x.dtype == "float32"]
    assert max(layout.buffer.numel for layout in floats) < 100 * 64
    assert [each.panels.format for each in prepared.packed.values()] == [Format.NIBBLES]
    with pytest.raises(OpError, match=r"holds 100, but weight .* has 100 rows"):
        prepared([np.full(5, 100)])
