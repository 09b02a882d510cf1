"""Boxes, made-up operands, positions of extremes, windows and scatters: the ops that they become,
and what the tools then compute."""

import numpy as np
import pytest
from lowerings import all_agree, installed, numbers, ops_of, program, together, unoptimised_c
from registries import load

import opforge
from opforge.checker.verdict.compare import compare
from opforge.runner.backends import get_backend
from opforge.runner.backends.mlir import DIALECTS, lower

engines = pytest.mark.parametrize("engine", [*DIALECTS, "xla"])
dialects = pytest.mark.parametrize("dialect", DIALECTS)
POOL = "max_pool2d_with_indices"
REGISTRY = """
ops:
  test::overwrite:
    args: "x: Any[_, _], y: Any[_, _]"
    rules: |
      out = new(x.shape, x.dtype)
      mirrored = flip(box(out, [2, 0], y.shape), [1])
      apart = slice(slice(out, 0, 0, y.shape[0], 3), 1, 1, y.shape[1], 2)
    copy:
      from: "[x, y, y, y, constant(7)]"
      to: "[out, box(out, [1, 1], y.shape), mirrored, apart, box(out, [0, 0], [1, 2])]"
  test::lowest:
    args: "x: Any[_, _, _], size: Pos"
    rules: |
      out = new(x.shape, x.dtype)
      where = new(x.shape, i64)
    window:
      axes: 3
      start: o - 1
      count: size
      do: |
        out = MIN(x)
        where = ARGMIN(x)
  test::peak:
    args: "x: Any, dims: Dims[x]"
    rules: out = new(reduced(x.shape, dims, False), i64)
    reduce: {over: dims, do: out = ARGMAX(x)}
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    return load(tmp_path_factory.mktemp("lowered_families"), REGISTRY)


def spiked(*shape):
    x = numbers(*shape)
    x[x == 4], x[x == -4], x[x == -3] = np.nan, -np.inf, -np.inf
    return x


@pytest.mark.parametrize(
    ("result", "stablehlo", "tosa"),
    [
        ("flip(x, [2, 3])", "reverse", "reverse reverse"),
        ("constant_pad_nd(x, [1, 2, 0, 3], 1.5)", "pad", "pad"),
        ("roll(x, [2], [3])", "slice slice concatenate", "slice slice concat"),
        ("repeat(x, [1, 2, 1, 1])", "broadcast_in_dim", "tile"),
        ("slice_scatter(x, y, 1, 1, 2)", "dynamic_update_slice", "slice slice concat"),
        ("tril(x)", "iota iota compare select", "greater_equal select"),
        ("argmax(x, 1)", "iota reduce", "argmax"),
        ("avg_pool2d(x, [2, 2])", "reduce_window divide", "transpose avg_pool2d transpose"),
        ("_adaptive_avg_pool2d(x, [1, 1])", "reduce reduce divide", "reduce_sum reduce_sum mul"),
        (
            f"{POOL}(x, [3, 3], [2, 2], [1, 1])[0]",
            "reduce_window",
            "transpose max_pool2d transpose",
        ),
        ("upsample_nearest2d(x, [12, 8], None)", "broadcast_in_dim", "tile"),
        ("scatter.src(x, 3, k, slice_copy(x, 3, 0, 1))", "slice scatter", "slice scatter"),
    ],
)
def test_the_expected_ops_are_found(result, stablehlo, tosa):
    made = program("x: f32[2, 3, 6, 8], y: f32[2, 1, 6, 8], k: i32[2, 3, 6, 1]", f"return {result}")
    for dialect, expected in (("stablehlo", stablehlo), ("tosa", tosa)):
        ops = ops_of(lower(made, dialect).text)
        work = [op for op in ops if not op.startswith(("const", "reshape"))]
        if "broadcast" not in stablehlo:
            work = [op for op in work if op != "broadcast_in_dim"]
        assert " ".join(work) == expected


@dialects
@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
def test_views_and_boxes(dialect, dtype):
    x, deep = numbers(2, 5, 6, dtype=dtype), numbers(2, 1, 2, 2, 1, 2, 3, dtype=dtype)
    calls = [
        ("flip", deep, [0, 3, 6]),
        ("constant_pad_nd", deep, [1, -1, 0, 2], 1),
        ("constant_pad_nd", x[:, :0], [1, 0, 2, 1], 1),
        ("roll", x, [2, -1], [1, 2]),
        ("reflection_pad2d", x.astype("i2"), [2, 1, -1, 3]),
        ("replication_pad2d", x.astype("i2"), [2, 0, 1, 3]),
        ("slice_scatter", x, numbers(2, 5, 2, dtype=dtype), 2, 1, 6, 3),
        ("as_strided_copy", x, [3, 2, 4], [1, 0, 16], 8),  # its last row is cut short
        ("as_strided_copy", x, [4, 3], [2, 3], 1),  # overlaps
        ("as_strided_copy", x, [], [], 5),
        *(("tril", x, diagonal) for diagonal in (-(2**62), -5, -4, 1, 4, 5, 2**62)),
    ]
    all_agree(dialect, calls)


@dialects
def test_later_copies_overwrite_earlier_ones(dialect, mine):
    x, y = numbers(5, 7), np.arange(10, 16, dtype="f4").reshape(2, 3)
    expected = x.copy()
    expected[1:3, 1:4] = y
    expected[2:4, :3] = y[:, ::-1]
    expected[::3, 1::2] = y
    expected[0, :2] = 7
    np.testing.assert_array_equal(
        mine.call("overwrite", x, y, backend=installed(dialect)), expected
    )


@dialects
def test_a_complex_tensor_is_carried_as_its_parts(dialect):
    z = (numbers(3, 2) + 1j * numbers(2, 3).T[::-1]).astype(np.complex64)
    all_agree(dialect, [("view_as_real_copy", z), ("_conj_physical", z)])


@pytest.mark.parametrize(("dialect", "size"), [("tosa", 5), ("tosa", 700), ("stablehlo", 700)])
def test_noise_has_the_bits_of_every_backend(dialect, size):
    got, expected = (
        opforge.call("rand", [3, size], seed=-(2**40) - 3, backend=side)
        for side in (installed(dialect), "reference")
    )
    np.testing.assert_array_equal(got, expected, strict=True)


@engines
def test_the_first_extreme_or_nan_is_found(engine):
    rows = [spiked(9, 5), np.full((2, 3), -np.inf, "f4"), np.float32([[-0.0, 0], [0, -0.0]])]
    rows += [numbers(9, 5, dtype=dtype) for dtype in ("int8", "uint8")]
    rows.append(np.int32([[2**31 - 2, 2**31 - 1], [1 - 2**31, -(2**31)]]))
    calls = [(op, x, dim) for op in ("argmax", "argmin") for x in rows for dim in (None, 1)]
    calls += [(op, numbers(3, 4) > 2, 0) for op in ("max.dim", "min.dim")]
    all_agree(engine, calls)


def test_a_compiled_reduction_of_long_rows_keeps_nan():
    x = numbers(32, 1089)
    x[np.arange(0, 32, 2), np.arange(16) * 70] = np.nan
    all_agree("xla", [("max.dim", x, 1), ("amin", x, [1]), ("amax", x, [0])])
    all_agree("xla", [("_cdist_forward", x[:2], x, 0.0, None)])  # a minimum, fused into a sum


@dialects
def test_a_position_counts_through_dims_that_are_apart(dialect, mine):
    x = numbers(3, 4, 5, 2)
    expected = x.transpose(1, 3, 0, 2).reshape(4, 2, 15).argmax(2)
    np.testing.assert_array_equal(
        mine.call("peak", x, [0, 2], backend=installed(dialect)), expected
    )


@engines
def test_max_pooling_at_the_edges(engine):
    x, lowest = spiked(2, 2, 7, 9), np.full((1, 4, 4), -np.inf, "f4")
    calls = [
        (POOL, x, [3, 2], [2, 2], [1, 0], [1, 1], True),
        (POOL, x, [2, 2], [3, 4], [0, 0], [1, 1], False),  # leaves the last rows out
        (POOL, x.astype("f2"), [2, 3], [1, 2], [1, 1], [2, 3], False),
        (POOL, lowest, [2, 2], [2, 2], [1, 1], [1, 1], False),
        (POOL, lowest.astype("f2"), [2, 2], [2, 2], [1, 1], [1, 1], False),
        (POOL, -numbers(1, 5, 5, dtype="i1") - 5, [3, 3], [2, 2], [1, 1], [1, 1], False),
        (POOL, x[..., :2], [2, 2], [1, 1], [0, 1], [1, 3], False),  # no window has a tap
        (POOL, x, [7, 9], [1, 1], [0, 0], [1, 1], False),
    ]
    all_agree(engine, calls)


@dialects
def test_windows_over_three_axes(dialect, mine):
    calls = [("lowest", spiked(3, 4, 5), size) for size in (1, 2, 10**12)]
    all_agree(dialect, calls, mine, unoptimised_c())


@engines
def test_sums_and_picks_of_windows(engine):
    x = numbers(2, 2, 7, 9) + 5
    x[0, 0, 3, 4] = np.inf  # only windows that give it weight may show it
    calls = [
        ("avg_pool2d", x, [3, 4], [2, 3], [1, 2], ceil_mode, counts_padding, divisor)
        for ceil_mode in (False, True)
        for counts_padding, divisor in ((False, None), (True, None), (True, -5))
    ]
    calls += [("_adaptive_avg_pool2d", x, size) for size in ([1, 1], [3, 4], [9, 3])]
    calls += [("upsample_nearest2d.vec", x, size, None) for size in ([14, 3], [5, 11])]
    calls += [("upsample_bilinear2d.vec", x, [13, 4], aligns, None) for aligns in (False, True)]
    calls += [("_upsample_bilinear2d_aa", x, [3, 12], False)]
    for (name, *args), got in zip(calls, together(engine, calls), strict=True):
        expected = opforge.call(name, *args, backend="reference")
        assert compare(got, [expected], exact=False).problem is None, (name, args[1:])


@engines
@pytest.mark.parametrize(("rows", "count"), [(4, 1), (4, 9), (700, 301)])
def test_scatters_with_repeated_indices(engine, rows, count):
    index = np.random.default_rng(0).integers(0, rows, (2, count))
    index[1] = rows - 1 - index[1] % 3
    calls = [("scatter.value", numbers(3, rows), 1, index, 9)]
    for dtype in ("float32", "bool"):
        x, source = numbers(3, rows, dtype=dtype), numbers(2, count + 1, dtype=dtype)
        calls += [("scatter.src", x, 1, index, source), ("scatter_add", x.T, 0, index.T, source.T)]
    all_agree(engine, calls)


def test_tosa_sorts_an_index_too_wide_for_one_key():
    index = np.random.default_rng(0).integers(0, 2**9, 2**12 + 1) * (2**10 + 1) % 2**19
    all_agree(
        "tosa", [("scatter.src", numbers(2**19), 0, index, np.arange(index.size, dtype="f4"))]
    )


@dialects
def test_a_computed_index_is_checked_after_a_harmless_scatter(dialect):
    made = program("x: f32[3], i: i32[1]", "return scatter.value(x, 0, neg(i), 1)")
    with pytest.raises(opforge.OpError, match="index -7 is outside"):
        get_backend(installed(dialect)).run_program(made, [numbers(3), np.int32([7])])


def test_scatters_leave_their_operand_to_other_readers():
    made = program("x: f32[3], i: i32[2], y: f32[2]", "return scatter_add(x, 0, i, y), neg(x)")
    inputs = [np.ones(3, "f4"), np.int32([1, 1]), np.ones(2, "f4")]
    results = get_backend(installed("stablehlo")).run_program(made, inputs)
    assert [result.tolist() for result in results] == [[1, 3, 1], [-1, -1, -1]]


def test_xla_keeps_a_nan_that_is_multiplied_by_false():
    x = np.array([np.nan, np.inf, -2, np.nan], np.float32)
    all_agree("xla", [("mul.Tensor", x, np.array([False, False, False, True]))])
