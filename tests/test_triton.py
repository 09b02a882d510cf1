"""The Triton backend, in Triton's interpreter unless there is a GPU."""

from pathlib import Path

import numpy as np
import pytest
from registries import write

import opforge
from opforge import testing
from opforge.core.arrays import NUMPY_DTYPES, converted
from opforge.core.dtypes import NAMES_IN_RULES
from opforge.core.errors import ToolCrash
from opforge.core.plan import Plan
from opforge.runner.backends import get_backend
from opforge.runner.backends.triton import backend as module
from opforge.runner.catalog import load_catalog

ROOT = Path(__file__).parents[1]
RNG = np.random.default_rng(0)
REGISTRY = """
ops:
  acme::clashing:  # names that the kernels, or Triton's launch code, use themselves
    args: "tl: Float[N], index: Float[N], options: float, grid: float"
    rules: of = new([N], tl.dtype)
    map: |
      inside = tl * options + grid
      of = inside - index
  acme::on_bools:
    args: "a: Any, b: Any"
    rules: out = new(a.shape, a.dtype)
    map: out = (a + b) * a - 300 * b
  acme::bag:
    args: "weight: Float[E, D], indices: Index[L], offsets: Index[P]"
    rules: out = new([P - 1, D], weight.dtype)
    indexed: out[b, d] = SUM(weight[indices[j], d] for j in range(offsets[b], offsets[b + 1]))
  acme::place:
    args: "rows: Float[T, D], at: Index[T], size: Pos"
    rules: |
      last = new([size, D], rows.dtype)
      total = new([size, D], rows.dtype)
    indexed: |
      last[at[t], d] = rows[t, d]
      total[at[t], d] += rows[t, d]
"""
ATTENTION = """
def main(q: {0}[2, 40, 24], k: {0}[2, 70, 24], v: {0}[2, 70, 20], mask: {0}[40, 70]):
    return scaled_dot_product_attention(q, k, v, mask)
"""


@pytest.fixture(scope="module")
def backend():
    return testing.working_backend("triton")


@pytest.fixture(scope="module")
def ops(backend, tmp_path_factory):
    return opforge.load(write(tmp_path_factory.mktemp("triton"), REGISTRY))


@pytest.fixture
def launched(backend, monkeypatch):
    """Each launch's kernel name, with its constants."""
    seen, launch = [], backend.device.launch

    def noting(kernel, grid, arguments, **constants):
        seen.append((kernel.fn.__name__, constants))
        launch(kernel, grid, arguments, **constants)

    monkeypatch.setattr(backend.device, "launch", noting)
    return seen


def floats(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(NUMPY_DTYPES[dtype])


def agrees(op, *args, rtol=0.0, **kwargs):
    results = (opforge.call(op, *args, backend=b, **kwargs) for b in ("triton", "reference"))
    for got, wanted in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), rtol)


@pytest.mark.parametrize(
    "op",
    [
        "gelu",
        "native_layer_norm",
        "addmm",
        "cat",
        "gather",
        "scatter.src",
        "max_pool2d_with_indices",
        "cumsum",
        "rand",
    ],
)
def test_an_op_of_each_family_matches_its_reference(backend, op):
    assert testing.assert_valid_calls_match(load_catalog(), op, "triton")


@pytest.mark.parametrize("op", ["floor_divide", "remainder.Tensor", "fmod.Tensor", "maximum"])
def test_primitives_keep_the_registrys_meaning(backend, op):
    edges = np.array([0.0, 1, -1, 0.1, -7.5, 1e30, np.inf, -np.inf, np.nan], np.float32)
    agrees(op, edges[:, None], edges, rtol=1e-6)
    whole = np.array([1, -1, 3, -7, -(2**63), 2**63 - 1])
    agrees(op, whole[:, None], whole)


def test_shifts_and_powers_of_integers_are_defined_for_any_count(backend):
    values, counts = np.array([[1], [-3], [127]], np.int8), np.array([0, 3, 7, 8, 100, -1], np.int8)
    for op in ("bitwise_left_shift.Tensor", "bitwise_right_shift.Tensor", "pow.Tensor_Tensor"):
        agrees(op, values, counts)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "int16", "bool"])
def test_every_float16_converts_as_on_the_cpu(backend, dtype):
    values = np.arange(0, 2**16, 16, dtype=np.uint16).view(np.float16)
    got = opforge.call("_to_copy", values, dtype=dtype, backend="triton")
    back = opforge.call("_to_copy", got, dtype="float32", backend="triton")
    np.testing.assert_array_equal(back, converted(values, dtype).astype(np.float32))


def test_narrow_integers_and_bools_wrap_as_on_the_cpu(ops):
    a, b = np.array([0, 0, 1, 1, 200], np.uint8), np.array([0, 1, 0, 1, 100], np.uint8)
    got = ops.call("on_bools", a, b, backend="triton")
    np.testing.assert_array_equal(got, (a + b) * a - np.uint8(300 % 256) * b)
    a, b = a != 0, b != 0
    np.testing.assert_array_equal(ops.call("on_bools", a, b, backend="triton"), ((a | b) & a) ^ b)


def test_the_registrys_names_may_be_tritons_own(ops):
    x, y = floats(5), floats(5)
    np.testing.assert_array_equal(ops.call("clashing", x, y, 2, 3, backend="triton"), x * 2 + 3 - y)


def test_a_long_row_is_cut_into_parts(launched):
    x = floats(1, 40_000)
    x[0, [25_000, 39_000]] = 9
    agrees("max.dim", x, 1)
    agrees("_softmax", x, 1, False, rtol=1e-5)
    assert {constants["PARTS"] for _, constants in launched} == {2}


def test_a_transpose_takes_square_tiles(launched):
    agrees("permute_copy", floats(40, 50)[::-1], [1, 0])
    assert [(each["ROWS"], each["COLUMNS"]) for _, each in launched] == [(32, 32)]


def test_offsets_are_64_bits_wide_only_where_needed(backend, launched):
    if "interpreter" not in str(backend.device):
        pytest.skip("a GPU would be sent all 5 GB")
    far = np.zeros((5, 2**30), np.uint8)[:, :3]  # its pages are never touched
    far[...] = np.arange(15).reshape(5, 3)
    for x in (far, far.copy()):
        agrees("add.Scalar", x, 1)
        agrees("amax", x, [0])
    assert [str(each["INDEX"]) for _, each in launched] == ["int64", "int64", "int32", "int32"]


@pytest.mark.parametrize("count", [5, 300])
def test_the_last_write_wins_and_sums_miss_no_term(ops, launched, count):
    rows, at = RNG.integers(-9, 9, (count, 3)).astype(np.float32), RNG.integers(0, 4, count)
    last, total = np.zeros((2, 4, 3), np.float32)
    last[at] = rows
    np.add.at(total, at, rows)
    np.testing.assert_array_equal(ops.call("place", rows, at, 4, backend="triton"), (last, total))


def test_an_index_out_of_range_is_refused_in_the_cpus_words(ops):
    call = "bag", floats(4, 3), np.array([0, 4]), np.array([0, 2])
    for backend in ("triton", "reference"):
        with pytest.raises(opforge.OpError, match=r"indices\[j\] is 4, but dim 0 of weight has"):
            ops.call(*call, backend=backend)


def test_a_kernel_makes_no_stray_access_even_without_the_checks(ops, backend):
    """As when another stream changes the indices after they were checked."""
    from opforge.runner.backends.triton.resident import ResidentCall

    weight, indices, offsets = floats(4, 3), np.array([1, 2**40, -5]), np.array([0, 900])
    op, arguments = ops.resolve("bag", [weight, indices, offsets], {})
    described = op.described(arguments)
    plan = op.run_rules(Plan(checks_subscripts=False), described)
    call = ResidentCall(backend.device, op, described, plan)
    call.launch()
    np.testing.assert_allclose(call.results()[0][0], weight[1] + 897 * weight[0], 1e-5)


def test_the_interpreter_reports_a_stray_access(backend):
    from opforge.runner.backends.triton.launchers.copies import copy

    device = module.open_interpreter()
    with pytest.raises(ToolCrash, match="outside the kernel's tensors"):
        copy(device, device.upload(floats(4)).seen_as([5], [1]), device.empty([5], "float32"))


def test_a_programs_formulas_are_fused(launched, tmp_path):
    text = "def main(x: f32[8, 300], w: f32[300]):\n    return amax(relu(mul(x, w)), [1])\n"
    x, w = floats(8, 300), floats(300)
    got = opforge.program(write(tmp_path, text, "p.ops"), backend="triton")(x, w)
    np.testing.assert_array_equal(got, np.maximum(x * w, 0).max(1))
    assert [name for name, _ in launched] == ["fused"]


@pytest.mark.parametrize(("dtype", "bound"), [("f32", 1e-5), ("bf16", 3e-2), ("f64", 1e-13)])
def test_attention_is_one_kernel(launched, tmp_path, dtype, bound):
    path = write(tmp_path, ATTENTION.format(dtype), "p.ops")
    name = NAMES_IN_RULES[dtype]
    shapes = (2, 40, 24), (2, 70, 24), (2, 70, 20), (40, 70)
    *inputs, mask = (floats(*shape, dtype=name) for shape in shapes)
    mask[3], mask[5, :65] = -np.inf, -np.inf  # a row with no key, and one with none at first
    got = opforge.program(path, backend="triton")(*inputs, mask)
    wanted = opforge.call("scaled_dot_product_attention", *inputs, mask, backend="reference")
    np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), atol=bound)
    assert "attention" in dict(launched) and not any("mm" in name for name, _ in launched)


def test_a_benchmark_leaves_its_tensors_on_the_device(backend, monkeypatch):
    from opforge.checker.adapters.call import Call
    from opforge.checker.bench.library import Setup
    from opforge.checker.bench.worker import Server

    server, (a, v, x) = Server(), (floats(3, 4), floats(4), floats(3))
    server.start("opforge", Setup(1, "triton"))
    (product,), _ = server.prepare(0, Call("aten::addmv", (x, a, v), {}))
    _, (written,) = server.prepare(1, Call("aten::copy_", (floats(3), x), {}, written=(0,)))
    np.testing.assert_allclose(product, x + a @ v, atol=1e-6)
    np.testing.assert_array_equal(written, x)
    for transfer in ("upload", "download"):
        monkeypatch.delattr(module.Device, transfer)
    assert len(server.time([0, 1], 0.0)) == 2


def test_with_no_gpu_it_says_both_ways_on(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(module, "find_gpu", lambda: None)
    monkeypatch.setattr(get_backend("triton"), "_device", None)
    with pytest.raises(opforge.Unsupported, match=r"NVIDIA or AMD GPU.*TRITON_INTERPRET=1"):
        opforge.call("relu", floats(3), backend="triton")
    with pytest.raises(opforge.OpError, match="its dim 0 must be 3"):
        opforge.call("mm", floats(2, 3), floats(4, 2), backend="triton")


@pytest.fixture
def compiled(backend, monkeypatch, tmp_path):
    """Each launch is compiled for both makers' GPUs. Gives the kernels' names."""
    from opforge.runner.backends.triton.compiler import Compiler

    if module.wants_interpreter():
        pytest.skip("Triton compiles nothing with TRITON_INTERPRET set")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "binaries"))
    compiler = Compiler(["sm_90", "gfx942"], variants=8)
    monkeypatch.setattr(backend, "_device", compiler)
    yield lambda: {kernel.__name__ for kernel in compiler.compiled}
    for variant in (each for variants in compiler.compiled.values() for each in variants.values()):
        assert variant["sm_90"].asm["cubin"] and variant["gfx942"].asm["hsaco"]
        assert max(binary.metadata.shared for binary in variant.values()) <= 2**16


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "depth"), [("bf16", 128), ("f32", 128), ("f64", 24)])
def test_attention_compiles(compiled, tmp_path, dtype, depth):
    text = ATTENTION.format(dtype).replace("24]", f"{depth}]").replace("20]", f"{depth}]")
    shapes = (2, 40, depth), (2, 70, depth), (2, 70, depth), (40, 70)
    inputs = [floats(*shape, dtype=NAMES_IN_RULES[dtype]) for shape in shapes]
    opforge.program(write(tmp_path, text, "p.ops"), backend="triton")(*inputs)
    assert "attention" in compiled()


@pytest.mark.slow
def test_products_compile_in_each_kind_of_dtype(compiled):
    for dtype in ("float16", "float32", "float64", "int16"):
        agrees("mm", *np.ones((2, 128, 128), dtype))
    agrees("_int_mm", *np.ones((2, 128, 128), np.int8))
    image = np.ones((1, 4, 5, 5), np.float16)
    for weight, groups in ((np.ones((4, 4, 3, 3), "f2"), 1), (np.ones((4, 1, 3, 3), "f2"), 4)):
        agrees("convolution", image, weight, None, [1], [1], [1], False, [0], groups)
    assert compiled() >= {"aten_mm", "aten__int_mm", "as_product", "directly"}


@pytest.mark.slow
def test_a_sample_of_the_other_kernels_compiles(compiled, ops):
    x, at = floats(300, 3), RNG.integers(0, 4, 300)
    agrees("max.dim", floats(1, 40_000), 1)
    agrees("add.Tensor", x > 0, x > 1)
    agrees("floor_divide", at.astype(np.int8), np.array([3], np.int8))
    agrees("_to_copy", x, dtype="float8_e4m3fn")
    agrees("scatter_reduce.two", x[:4, 0], 0, at, x[:, 1], "amax")
    ops.call("place", x, at, 4, backend="triton")
    ops.call("bag", x, at, np.array([0, 7, 300]), backend="triton")
    assert compiled() >= {"aten_max_dim", "copy", "scatter", "acme_bag_1"}
