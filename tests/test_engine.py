"""A prepared program gives what its steps give one by one, with less stored between them."""

import mmap
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from opforge import OpError
from opforge.checker.verdict.model.results import compare_results, random_input
from opforge.core.layout import Layout, reindexed
from opforge.runner.backends.cpu.arena import place
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.backends.cpu.prepared import PreparedProgram, planned
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program
from opforge.runner.passes.constants import fold_constants
from opforge.testing import working_backend

CATALOG = load_catalog()

ATTENTION = """
def main(scores: f32[3, 21, 45], mask: f32[1, 1, 21, 45]):
    masked = add(view_copy(scores, [1, 3, 21, 45]), mask)
    weights = _softmax(masked, -1, False)
    seen = any.dim(logical_not(eq(masked, -inf)), -1, True)
    return where(logical_not(seen), full_like(weights, 0), weights)
"""
GELU = """
    inner = mul(add(h, mul(pow(h, 3.0), 0.044715)), 0.7978845608028654)
    y = mul(mul(h, 0.5), add(tanh(inner), 1.0))
"""
RMS_NORM = """
def main(x: f32[2, 30, 70], w_gain: f32[70]):
    return mul(mul(x, rsqrt(add(mean.dim(pow(x, 2), [-1], True), 1e-6))), w_gain)
"""


def program_of(text, catalog=CATALOG):
    """Inputs named w_* become constants, and w_var* positive ones."""
    program = parse_program(text, "p.ops", catalog)
    arrays = dict(zip(program.inputs, random_input(program, np.random.default_rng(0)), strict=True))
    constants = {
        tensor: np.abs(array) + 0.1 if tensor.name.startswith("w_var") else array
        for tensor, array in arrays.items()
        if tensor.name.startswith("w_")
    }
    inputs = tuple(tensor for tensor in program.inputs if tensor not in constants)
    return replace(program, inputs=inputs, constants=constants), [arrays[t] for t in inputs]


def on_threads(count):
    working_backend("cpu")
    backend = NativeBackend("cpu")
    backend.threads = count
    return backend


def titles(text, least=2048):
    graph, _ = planned(program_of(text)[0], working_backend("cpu"), least)
    return [node.title for node in graph.nodes]


def bits(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def assert_right(program, inputs):
    """By the reference, and to the bit at any thread count. Gives the one-thread callable."""
    prepared = PreparedProgram(program, on_threads(1), least=0)
    results = prepared(inputs)
    assert compare_results(program, inputs, results).problem is None
    for threads in (2, 5):
        assert bits(PreparedProgram(program, on_threads(threads), least=0)(inputs)) == bits(results)
    return prepared


def linear(rows, depth, columns):
    return f"""
def main(x: f32[{rows}, {depth}], skip: f32[{rows}, {columns}], w_t: f32[{columns}, {depth}],
         w_bias: f32[{columns}]):
    return relu(add(addmm(w_bias, x, permute_copy(w_t, [1, 0])), skip))
"""


def convolution(image, weight, stride=1, padding=0, dilation=1, groups=1):
    n = len(image) - 2
    return f"""
def main(x: f32{image}, w_kernel: f32{weight}, w_bias: f32[{weight[0]}]):
    return relu(convolution(x, w_kernel, w_bias, {[stride] * n}, {[padding] * n},
                            {[dilation] * n}, False, {[0] * n}, {groups}))
"""


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 16),
        (1, 400, 97),
        (3, 7, 33),
        (11, 801, 200),
        (10, 384, 641),
        (301, 30, 50),
        (7, 9, 113),
    ],
)
def test_packed_products_at_each_kind_of_edge(sizes):
    prepared = assert_right(*program_of(linear(*sizes)))
    assert [node.title for node in prepared.nodes] == ["addmm+add+relu"]


@pytest.mark.parametrize(
    "arguments",
    [
        ([2, 3, 19, 17], [20, 3, 7, 7], 2, 3),
        ([1, 50, 9, 8], [17, 50, 3, 3], 2, 1),
        ([1, 5, 9, 9], [16, 5, 3, 2], 1, 2, 2),
        ([2, 24, 7, 5], [70, 24, 1, 1], 2),
        ([2, 1, 40], [16, 1, 5], 3, 1),
        ([1, 2, 4, 5, 6], [18, 2, 3, 1, 2], 1, 1),
        ([2, 21, 13, 11], [21, 1, 3, 3], 1, 1, 1, 21),
        ([1, 40, 12, 9], [40, 1, 5, 2], 2, 2, 2, 40),
    ],
)
def test_packed_convolutions(arguments):
    prepared = assert_right(*program_of(convolution(*arguments)))
    assert "convolution+relu" in [node.title for node in prepared.nodes]


@pytest.mark.parametrize(
    ("image", "outputs", "padding"),
    [([1, 67, 13, 15], 19, 1), ([3, 64, 11, 26], 150, 0), ([1, 400, 12, 12], 33, 1)],
)
def test_winograd_sums_the_outputs_in_doubt_directly(image, outputs, padding):
    program, (x,) = program_of(convolution(image, [outputs, image[1], 3, 3], 1, padding))
    x[0, :, :5, :6] = 0
    x[0, 3, 1, 2], x[0, 0, -1, -1], x[-1, 7, 7, 4], x[0, 9, 5, 9] = 1e4, np.inf, np.nan, -3e30
    next(iter(program.constants.values()))[5, :, 0, 1] = 0
    assert "winograd" in [getattr(n, "routine", "") for n in assert_right(program, [x]).nodes]


def test_a_residual_block_stays_channels_last_and_stores_no_normalised_value():
    text = """
def main(x: f32[1, 32, 9, 9], w_a: f32[32, 32, 1, 1], w_b: f32[32, 32, 1, 1], w_g: f32[32],
         w_var: f32[32]):
    a = convolution(x, w_a, None, [1], [0], [1], False, [0], 1)
    b = relu(_native_batch_norm_legit_no_training(a, w_g, w_g, w_g, w_var, 0.1, 1e-5)[0])
    c = convolution(b, w_b, None, [1], [0], [1], False, [0], 1)
    d = _native_batch_norm_legit_no_training(c, w_g, None, w_g, w_var, 0.1, 1e-5)[0]
    return relu(add(d, b))
"""
    norm = "convolution+_native_batch_norm_legit_no_training"
    ends = ["copy for convolution", "copy of a result"]
    assert titles(text) == [ends[0], f"{norm}+relu", f"{norm}+add+relu", ends[1]]
    assert_right(*program_of(text))


def test_joined_maps_round_as_their_steps_do():
    program, inputs = program_of(f"def main(h: f32[50, 61]):{GELU}    return y, ge(sub(y, h), 0)")
    inputs[0].flat[:4] = np.inf, -np.inf, np.nan, -0.0
    prepared = working_backend("cpu").prepare(program)
    assert len(prepared.nodes) == 2
    for got, plain in zip(
        prepared(inputs), on_threads(1).run_program(program, inputs), strict=True
    ):
        np.testing.assert_array_equal(got, plain, strict=True)


def test_guarded_softmax_is_one_kernel_and_zeroes_a_row_that_is_all_masked():
    program, inputs = program_of(ATTENTION)
    inputs[1][0, 0, 4], inputs[1][0, 0, 5, 1:] = -np.inf, -np.inf
    prepared = assert_right(program, inputs)
    assert len(prepared.nodes) == 1
    assert prepared(inputs)[0][0, :, 4:6].sum(-1).tolist() == [[0, 1]] * 3


@pytest.mark.slow
def test_a_spelled_out_norm_is_one_kernel():
    assert len(assert_right(*program_of(RMS_NORM)).nodes) == 1


@pytest.mark.slow
def test_a_users_op_joins_a_product():
    catalog = load_catalog(Path(__file__).parent.parent / "examples" / "ops.yaml")
    text = "def main(x: f32[9, 40], y: f32[9, 33], w_a: f32[40, 33]):\n"
    program, inputs = program_of(f"{text}    return swiglu(mm(x, w_a), y)", catalog)
    assert [node.title for node in assert_right(program, inputs).nodes] == ["mm+swiglu"]


def test_the_explanation_says_what_was_done():
    lines = working_backend("cpu").explain(program_of(linear(40, 64, 64))[0])
    assert lines[0] == "permute_copy(w_t, [1, 0]) is constant"
    assert lines[1] == "addmm(w_bias, x, float32[64,64]) has its weights packed"
    assert re.fullmatch(r"one kernel does addmm\(.*\); add.Tensor\(.*\); relu\(.*\)", lines[2])
    assert lines[3:] == ["kernel launches: 1; bytes for values between them: 0"]


def test_padding_and_joining_keep_the_order_of_dims_and_padding_by_nothing_is_a_view():
    text = """
def main(x: f32[2, 5, 4, 3], y: i32[2, 3, 7, 5]):
    same = constant_pad_nd(permute_copy(x, [0, 3, 1, 2]), [0, 0])
    padded = constant_pad_nd(same, [2, -1, 0, 2], 7)
    return permute_copy(cat([padded, y], 1), [0, 2, 3, 1])
"""
    assert titles(text) == [*["copy for constant_pad_nd"] * 3, *["copy for cat"] * 2]
    assert_right(*program_of(text))


def test_a_long_program_of_small_steps_compiles_no_kernels_of_its_own():
    names = np.random.default_rng(0).choice(["neg", "abs", "relu"], (60, 8))
    lines = [f"    x = cumsum({'('.join(row)}(x{')' * 8}, 0)\n" for row in names]
    assert len(titles(f"def main(x: f32[64, 64]):\n{''.join(lines)}    return x")) == 60 * 9
    assert len(titles(f"def main(x: f32[640, 64]):\n{''.join(lines[:9])}    return x")) == 9 * 2


def test_programs_of_the_same_weights_share_their_packed_form():
    program, _ = program_of(linear(3, 70, 70))
    first, second = (on_threads(1).prepare(program) for _ in range(2))
    assert [*map(id, first.packed.values())] == [*map(id, second.packed.values())] != []


@pytest.mark.slow
@pytest.mark.parametrize("width", [16, 64])
def test_vector_widths(width):
    backend = on_threads(2)
    backend.flags = (*backend.flags, f"-DOF_VECTOR_BYTES={width}", "-Wno-psabi")
    for arguments in [
        ([1, 35, 13, 15], [81, 35, 3, 3]),
        ([1, 45, 9, 9], [99, 45, 3, 3], 2),
        ([2, 21, 6, 5], [21, 1, 3, 3], 1, 1, 1, 21),
    ]:
        program, inputs = program_of(convolution(*arguments))
        assert (
            compare_results(program, inputs, PreparedProgram(program, backend, 0)(inputs)).problem
            is None
        )


def test_views_launch_nothing_and_buffers_are_reused():
    turn = "    x = view_copy(permute_copy(slice_copy(cumsum(x, 0), 0), [1, 0]), [8, 1, 8])\n"
    text = f"def main(x: f32[8, 8]):\n{(turn + '    x = squeeze_copy.dim(x, 1)' + chr(10)) * 9}"
    graph, _ = planned(program_of(f"{text}    return x")[0], working_backend("cpu"), 2048)
    assert [node.title for node in graph.nodes] == [*["cumsum"] * 9, "copy of a result"]
    assert place(graph)[1] == 2 * 8 * 8 * 4


def test_reindexing_agrees_with_numpy_whenever_it_answers():
    rng, answered = np.random.default_rng(0), 0
    for _ in range(400):
        shape = rng.choice([1, 2, 3, 4], 3).tolist()
        whole = Layout.new(shape, "int64", rng.permutation(3).tolist())
        values = np.broadcast_to(rng.permutation(64).reshape(4, 4, 4), [4, 4, 4])
        operand = Layout.of(values[tuple(slice(rng.choice([1, n])) for n in shape)]).expanded(shape)
        stored = np.empty(whole.numel, np.int64)
        stored[Layout.of(np.arange(whole.numel)).seen_as(shape, whole.strides).array()] = (
            operand.array()
        )
        wanted = Layout.of(stored).reshaped(rng.permutation(shape).tolist())
        wanted = wanted.sliced(0, wanted.shape[0] // 2, 1) if rng.random() < 0.3 else wanted
        wanted = wanted.permuted(rng.permutation(3).tolist())
        if moved := reindexed(operand, whole, wanted):
            answered += 1
            np.testing.assert_array_equal(moved.array(), wanted.array())
    assert 200 < answered < 400


def test_constants_fold_but_broadcasts_and_refusals_stay():
    text = """
def main(x: f32[600, 600], w_a: f32[1, 600], w_b: bf16[4, 6]):
    table = permute_copy(w_b, [1, 0])
    wide = expand_copy(neg(w_a), [600, 600])
    return add(x, wide), table, embedding(table, full([2], 6, dtype=i64))
"""
    program, _ = program_of(text)
    folded, notes = fold_constants(program, working_backend("reference"))
    names = [step.op.schema.short_name for step in folded.steps]
    assert (names, len(notes)) == (["expand_copy", "add.Tensor", "embedding"], 3)
    table, original = folded.constants[program.outputs[1]], list(program.constants.values())[1]
    assert np.shares_memory(table, original) and np.array_equal(table, original.T)
    assert sum(array.size for array in folded.constants.values()) == 600 + 24 + 2


def test_data_is_still_refused_by_its_step_and_the_next_run_is_sound():
    text = "def main(ids: i64[3], w_table: f32[5, 2]):\n    return embedding(w_table, ids)"
    program, _ = program_of(text)
    prepared = working_backend("cpu").prepare(program)
    with pytest.raises(OpError, match=r"p.ops:2:\d+: embedding: indices holds 5, but"):
        prepared([np.array([0, 5, 1])])
    ids = np.arange(6)[::-2].astype(">i8") - 1
    np.testing.assert_array_equal(prepared([ids])[0], next(iter(program.constants.values()))[ids])


def test_threads_share_a_prepared_program_and_results_are_their_own():
    program, inputs = program_of(
        linear(60, 200, 300).replace("return", "y =") + "    return y, y, x"
    )
    prepared = on_threads(2).prepare(program)
    calls = [[array * (i + 1) for array in inputs] for i in range(24)]
    expected = [bits(prepared(each)) for each in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepared, calls))
    assert list(map(bits, results)) == expected
    arrays = [*results[0], *results[1], *calls[0]]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapped_weights_leave_memory_once_packed(tmp_path):
    program, inputs = program_of(linear(2, 1024, 1024))
    tensor, weights = next(iter(program.constants.items()))
    weights.tofile(tmp_path / "weights")
    with (tmp_path / "weights").open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32)
    constants = {**program.constants, tensor: mapped.reshape(weights.shape)}
    results = working_backend("cpu").prepare(replace(program, constants=constants))(inputs)
    maps = Path("/proc/self/smaps").read_text()
    assert re.search(rf"{re.escape(str(tmp_path))}/weights.*?Rss: +(\d+)", maps, re.S)[1] == "0"
    assert compare_results(program, inputs, results).problem is None


@pytest.mark.parametrize("columns", [16, 24, 50, 72, 137])
@pytest.mark.parametrize(
    "ending",
    [
        "clamp(add(mul(sub(y, w_a), w_b), w_a), -0.5, 6.0)",
        "relu(add(skip, add(y, w_a)))",
        "constant_pad_nd(mul(y, 0.5), [0, 0, 1, 2])",
    ],
)
def test_a_short_epilogue_is_applied_in_registers(columns, ending):
    program, inputs = program_of(f"""
def main(x: f32[7, 41, 13], skip: f32[7, 41, {columns}], w_t: f32[13, {columns}],
         w_a: f32[{columns}], w_b: f32[{columns}]):
    y = view_copy(mm(view_copy(x, [287, 13]), w_t), [7, 41, {columns}])
    return {ending}
""")
    inputs[0][3, 5, 2], inputs[0][6, 40, 0] = np.nan, np.inf
    prepared = assert_right(program, inputs)
    assert "pad" in ending or [node.affine is not None for node in prepared.nodes] == [True]
