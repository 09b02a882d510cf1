"""Lowered programs, run by the dialects' tools: views, ranks, sums, convolution and bad input."""

import os
import re
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from lowerings import all_agree, installed, numbers, ops_of, program, unoptimised_c
from registries import load

import opforge
from opforge.core.errors import ToolCrash
from opforge.runner.backends import get_backend
from opforge.runner.backends.mlir import DIALECTS, dialects, lower
from opforge.runner.backends.mlir.tools import TOOLS

REGISTRY = """
ops:
  test::fill_in:
    args: "x: Mut[Any], part: Any, dim: Dim[x], start: Nat, step: Pos"
    rules: |
      turned = permute(x, [*range(1, x.rank), 0])
      stretch = slice(slice(turned, dim, 1, turned.shape[dim] - 1, 1), dim, start, 3, step)
      return x
    copy: {from: part, to: stretch}
  test::bump:
    args: "x: Mut[Any], part: Any"
    rules: return x
    copy: {from: part, to: "slice(x, 0, 1, 2, 1)"}
  test::spread:
    args: "x: Any, dims: Dims[x]"
    rules: |
      low = new(reduced(x.shape, dims, False), x.dtype)
      high = new(low.shape, x.dtype)
      product = new(low.shape, x.dtype)
      total = new(low.shape, x.dtype)
      every = new(low.shape, bool)
    reduce:
      over: dims
      do: |
        low = MIN(x)
        high = MAX(x)
        product = PROD(x)
        total = SUM(x)
        every = ALL(x)
  test::counted:
    args: "x: Any[_, _]"
    rules: |
      out = new(x.shape, x.dtype)
      place = permute(positions([x.shape[1], x.shape[0]]), [1, 0])
    map: out = x + place
"""


@pytest.fixture(params=DIALECTS)
def backend(request):
    return installed(request.param)


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    return load(tmp_path_factory.mktemp("lowered"), REGISTRY)


def assert_same(got, expected):
    got, expected = ([r] if isinstance(r, np.ndarray) else r for r in (got, expected))
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def agrees(backend, op, *args):
    assert_same(*(opforge.call(op, *args, backend=side) for side in (backend, "reference")))


def run(backend, made, *inputs):
    return get_backend(backend).run_program(made, inputs)


def test_empty_tensors(backend):
    x, none = numbers(2, 3), numbers(0, 3)
    for size in ([0, 3], [2, 0]):
        assert opforge.call("empty.memory_format", size, backend=backend).shape == tuple(size)
    calls = [
        ("cat", [none, x, none]),
        ("sum.dim_IntList", none, [0]),
        ("mean.dim", none, [0]),
        ("split_with_sizes_copy", x, [0, 2]),
        ("mm", none.T, none),
    ]
    all_agree(backend, calls)


def test_empty_lowers_to_zeros(backend):
    assert_same(opforge.call("empty.memory_format", [3], backend=backend), np.zeros(3, "f4"))


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_ranks_above_six(backend, dtype):
    x = numbers(2, 3, 2, 1, 2, 3, 2, 2, dtype=dtype)
    calls = [
        ("permute_copy", x, [7, 5, 0, 2, 3, 6, 1, 4]),
        ("mul.Tensor", x, numbers(3, 1, 2, 1, 3, 1, 2, dtype=dtype)),
        ("slice_copy.Tensor", x, 5, 0, 3, 2),
        ("cat", [x, x], 4),
        ("sum.dim_IntList", x, [1, 4, 7]),
        ("gather", x, 1, np.abs(numbers(2, 4, 1, 1, 2, 2, 2, 2, dtype="i8")) % 3),
    ]
    all_agree(backend, calls)


def test_more_tensors_than_one_concat_takes(backend):
    agrees(backend, "cat", [numbers(n % 3, 2) + n for n in range(200)])


@pytest.mark.parametrize(("start", "step"), [(0, 1), (2, 1), (0, 3), (2, 2)])
def test_writes_through_views(backend, mine, start, step):
    x, part = numbers(2, 8, 3), numbers(3, 1, 2) + 10
    expected = x.copy()
    expected.transpose(1, 2, 0)[1:][start::step][:3] = part
    assert_same(mine.call("fill_in", x, part, 0, start, step, backend=backend), expected)


def test_positions_follow_their_view(backend, mine):
    x = numbers(3, 40)
    expected = x + np.arange(120, dtype="f4").reshape(40, 3).T
    assert_same(mine.call("counted", x, backend=backend), expected)


def test_a_write_in_place_is_a_new_value_and_a_result(backend, mine):
    body = "before = clone(x)\nbump(x, y)\nreturn before, mul.Scalar(x, 2), y, y"
    made = program("x: f32[4], y: f32[2]", body, mine)
    x, y = np.float32([1, 2, 3, 4]), np.float32([8, 9])
    results = run(backend, made, x, y)
    assert [r.tolist() for r in results] == [[1, 2, 3, 4], [2, 16, 18, 8], [8, 9], [8, 9]]
    assert x.tolist() == [1, 8, 9, 4]
    assert not any(np.shares_memory(results[2], other) for other in (y, results[3]))
    assert "Result 4 is the new value of x." in lower(made, backend).text


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int32", "bool"])
def test_reducers(backend, mine, dtype):
    x = numbers(3, 4, 5, dtype=dtype)
    if dtype == "int32":
        x = x * np.int32(500_000_001) + 1
    calls = [("spread", x, [0, 2]), ("spread", x[:0], [0]), ("spread", x, [])]
    all_agree(backend, calls, mine, unoptimised_c())


@pytest.mark.parametrize("count", [300_000, 300_007])
def test_long_sums_stay_accurate(backend, count):
    x = np.full(count, 0.1, np.float32)
    total = opforge.call("sum.dim_IntList", x, [0], backend=backend)
    product = opforge.call("mm", x[None], np.ones((count, 1), "f4"), backend=backend)
    assert total == pytest.approx(count * 0.1, rel=1e-5)
    assert product.item() == pytest.approx(count * 0.1, rel=1e-4)


def test_a_whole_quotient_is_not_rounded_down(backend):
    y = np.arange(1, 201, dtype=np.float32)
    x = np.full((400, 1), 41 * 47 * 55, np.float32)
    for mode, rounded in ("trunc", np.trunc), ("floor", np.floor):
        got = opforge.call("div.Tensor_mode", x, y, rounding_mode=mode, backend=backend)
        np.testing.assert_array_equal(got, rounded(x / y))
    z = np.full(200, 41, np.float32)
    assert (opforge.call("div", x * 0 + 41, z, rounding_mode="trunc", backend=backend) == 1).all()


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_nonzero_finds_denormals_in_a_tensor_too_large_to_interpret(dtype):
    x = np.ones((2500, 60), dtype)
    x[::3, 5], x[1::3, 7] = ml_dtypes.finfo(dtype).smallest_subnormal, -0.0
    got = opforge.call("nonzero", x, backend=installed("stablehlo"))
    np.testing.assert_array_equal(got, np.argwhere(x.astype(float)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_xla_keeps_the_digits_of_pow_and_log1p(dtype):
    x = np.linspace(-0.45, 2, 100_000).astype(dtype)
    wide, tolerance = x.astype(np.longdouble), 4 * np.finfo(dtype).eps
    backend = installed("stablehlo")
    got = opforge.call("pow.Scalar", 2.0**31, x, backend=backend)
    np.testing.assert_allclose(got, np.longdouble(2**31) ** wide, tolerance)
    np.testing.assert_allclose(opforge.call("log1p", x, backend=backend), np.log1p(wide), tolerance)


def test_a_sum_over_two_dims_stays_in_blocks(backend):
    """In one chain, the first term would swallow all that come before its negative."""
    x = np.full((32, 4, 32, 2), 0.25, np.float32)
    x[0, :, 0, 0], x[-1, :, -1, -1] = 2**23, -(2**23)
    name = "_native_batch_norm_legit.no_stats"
    _, mean, _ = opforge.call(name, x, None, None, True, 0.1, 1e-5, backend=backend)
    np.testing.assert_allclose(mean, 0.25, rtol=0.1)


def test_terms_are_rounded_to_bfloat16_before_a_sum(backend):
    """Large enough for XLA, rather than the interpreter."""
    x = np.tile(np.float32([2049, -2048]), (31, 137))
    assert not opforge.call("sum.dim_IntList", x, [1], dtype="bf16", backend=backend).any()


def test_int64_that_provably_fits(backend):
    agrees(backend, "sum.dim_IntList", numbers(3, 9000, dtype="i1"), [1])
    agrees(backend, "arange.start_step", 5, -400, -3)
    made = program("w: f32[9, 2]", "return embedding(w, mul.Scalar(arange.start_step(0, 5), 2))")
    assert_same(run(backend, made, numbers(9, 2)), numbers(9, 2)[::2])


@pytest.mark.parametrize(
    ("image", "weight", "stride", "padding", "dilation", "transposed", "groups", "tosa_op"),
    [
        ((2, 3, 9), (4, 3, 2), [3], [1], [2], False, 1, "conv2d"),
        ((1, 2, 8, 7), (3, 2, 3, 2), [2, 4], [0, 2], [1, 1], False, 1, "conv2d"),
        ((1, 3, 6, 5), (6, 1, 3, 2), [1, 2], [1, 0], [2, 1], False, 3, "depthwise_conv2d"),
        ((1, 2, 4, 5, 3), (2, 2, 2, 3, 1), [1, 2, 2], [1], [1], False, 1, "conv3d"),
        ((2, 4, 5, 6), (6, 2, 2, 3), [2, 1], [1, 2], [1, 2], False, 2, "matmul"),
        ((1, 1, 1), (1, 1, 1), [9], [3], [1], False, 1, "matmul"),
        ((1, 2, 3, 4), (2, 3, 3, 2), [2, 3], [2, 0], [1], True, 1, "transpose_conv2d"),
        ((2, 4, 5), (4, 3, 2), [3], [4], [2], True, 2, "matmul"),
        ((1, 2, 2, 3, 2), (2, 2, 2, 1, 3), [2, 2, 3], [0, 1, 1], [2, 1, 1], True, 1, "matmul"),
    ],
)
def test_convolution(
    backend, image, weight, stride, padding, dilation, transposed, groups, tosa_op
):
    geometry = (stride, padding, dilation, transposed, [int(transposed)], groups)
    channels = weight[1] * groups if transposed else weight[0]
    shapes = image, weight, [channels]
    tensors = ([numbers(*shape, dtype=dtype) for shape in shapes] for dtype in ("f4", "i4"))
    all_agree(backend, [("convolution", *three, *geometry) for three in tensors])
    call = f"return convolution(x, w, None, {', '.join(map(str, geometry))})"
    made = program(f"x: f32{list(image)}, w: f32{list(weight)}", call)
    assert tosa_op in ops_of(lower(made, "tosa").text)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [5, 60])
def test_an_infinite_weight_spreads_as_in_c(backend, size, transposed):
    for dtype in ["float32"] if backend == "tosa" else ["float32", "float64"]:
        image, weight = numbers(1, 2, size, size, dtype=dtype), numbers(2, 2, 3, 3, dtype=dtype)
        weight[0, 0, 0, 0] = np.inf
        agrees(backend, "convolution", image + 9, weight, None, [2], [1], [1], transposed, [0], 1)


@pytest.mark.parametrize("dtype", ["float32", "float64", ml_dtypes.bfloat16])
def test_large_tensors_keep_their_denormals(dtype):
    x = numbers(100_000, dtype=dtype)
    agrees(installed("stablehlo"), "mul.Scalar", x, 2)
    x[7] = ml_dtypes.finfo(dtype).smallest_subnormal
    agrees("stablehlo", "eq.Scalar", x, 0)


@pytest.mark.parametrize("index", ["i", "view_copy(i, [2, 1])", "clone(i)"])
@pytest.mark.parametrize("culprit", [-1, 5, 2**31 - 1])
def test_a_bad_index_is_refused_before_any_write(backend, mine, index, culprit):
    body = f"bump(x, y)\nreturn embedding(w, {index})"
    made = program("x: f32[4], y: f32[2], w: f32[5, 3], i: i64[2]", body, mine)
    x, y, w = np.zeros(4, "f4"), np.ones(2, "f4"), numbers(5, 3)
    with pytest.raises(
        opforge.OpError, match=rf"p\.ops:3:\d+: embedding: indices holds {culprit},"
    ):
        run(backend, made, x, y, w, np.array([0, culprit]))
    assert not x.any()
    assert_same(run(backend, made, x, y, w, np.array([4, 0]))[0].reshape(2, 3), w[[4, 0]])


def test_tosa_never_wraps_an_index_into_range():
    made = program("w: f32[5, 3], i: i64[1]", "return embedding(w, clone(i))")
    with pytest.raises(opforge.Unsupported, match="i holds 4294967297"):
        run(installed("tosa"), made, numbers(5, 3), np.array([2**32 + 1]))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_missing_tool_gives_the_install_command(monkeypatch, dialect):
    monkeypatch.setattr(dialects, "find_spec", lambda name: None)
    assert dialects.tool_status()[dialect] is None
    with pytest.raises(opforge.Unsupported, match=rf"pip install 'opforge\[{dialect}\]'"):
        opforge.call("tanh", numbers(2), backend=dialect)
    with pytest.raises(opforge.OpError):
        opforge.call("embedding", numbers(2, 2), np.array([2]), backend=dialect)


def saved_module(error):
    return Path(re.search(r"bug report: (.+)$", str(error.value))[1]).read_text()


@pytest.mark.parametrize(("dialect", "engine"), [("tosa", "tosa"), ("stablehlo", "interpreter")])
def test_a_rejected_module_is_saved(monkeypatch, tmp_path, dialect, engine):
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path))
    text = lower(program("x: f32[2]", "return sub.Tensor(x, x)"), installed(dialect)).text
    text = text.replace("2xf32", "0xf32") if dialect == "tosa" else text.replace("subtract", "and")
    with pytest.raises(ToolCrash, match=r"(?s)rejected a module.*error") as error:
        TOOLS.run(engine, text, [numbers(2)])
    assert saved_module(error) == text


def test_a_crash_is_reported_and_survived(monkeypatch, tmp_path, backend):
    class Fatal:
        """Stands for a tool that aborts: the worker dies as it reads this."""

        def __reduce__(self):
            return signal.raise_signal, (signal.SIGKILL,)

    x = numbers(2)
    agrees(backend, "mul.Scalar", x, 2)
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr("opforge.runner.backends.mlir.backend._stored", lambda port, array: Fatal())
        with pytest.raises(ToolCrash, match=r"crashed with SIGKILL") as error:
            opforge.call("mul.Scalar", x, 3, backend=backend)
    assert f"{backend}.mul" in saved_module(error)
    agrees(backend, "mul.Scalar", x, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_the_worker_is_reused_but_not_across_a_fork(backend):
    x = numbers(2)
    agrees(backend, "mul.Scalar", x, 2)
    worker = TOOLS.worker.pid
    if (child := os.fork()) == 0:
        status = 1
        try:
            agrees(backend, "mul.Scalar", x, 3)
            status = int(TOOLS.worker.pid == worker)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    agrees(backend, "mul.Scalar", x, 4)
    assert TOOLS.worker.pid == worker
