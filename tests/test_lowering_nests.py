"""The forms that `indexed` and `scan` ops take in TOSA and StableHLO."""

import itertools
import math
import re
from pathlib import Path
from unittest import mock

import ml_dtypes
import nest_entries
import numpy as np
import pytest
from lowerings import (
    all_agree,
    dialects,
    installed,
    numbers,
    ops_of,
    program,
    together,
    unoptimised_c,
)
from registries import write

import opforge
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import program_of_call
from opforge.runner.backends import get_backend
from opforge.runner.backends.mlir import backend as mlir
from opforge.runner.backends.mlir import lower
from opforge.runner.catalog import load_catalog

engines = pytest.mark.parametrize("engine", ["tosa", "stablehlo", "xla"])

OPS = """
ops:
  t::shifted:
    args: "x: Float[A, B]"
    rules: out = new([B, A], x.dtype)
    indexed: out[b, a] = x[A - 1 - a, 2 * b - 1] if 0 <= 2 * b - 1 < B else 7
  t::grouped:
    args: "x: Float[G, M, K], w: Float[H, N, K], scale: Float[N, P]"
    rules: out = new([G, M, N], x.dtype)
    indexed: |
      out[g, m, n] = SUM(x[g, m, k] * w[g // 2, n, k] * scale[n, k // 4] for k in range(K))
  t::bag:
    args: "weight: Float[E, D], indices: Index[L], offsets: Index[P]"
    rules: out = new([P - 1, D], weight.dtype)
    indexed: out[b, d] = SUM(weight[indices[j], d] for j in range(offsets[b], offsets[b + 1]))
  t::causal:
    args: "p: Float[T, T], v: Float[T, E]"
    rules: out = new([T, E], v.dtype)
    indexed: out[t, e] = SUM(p[t, s] * v[s, e] for s in range(t + 1))
  t::paste:
    args: "rows: Any[L, D], source: Index[B], target: Index[B], lengths: Index[B], size: Nat"
    rules: out = new([size, D], rows.dtype)
    indexed: |
      for b in range(B):
        for t in range(lengths[b]):
          out[target[b] + t, d] = rows[source[b] + t, d]
  t::segments:
    args: "x: i32[L], offsets: Index[P]"
    rules: |
      top = new([P - 1], i32)
      place = new([P - 1], i64)
    indexed: |
      top[b] = MAX(x[j] for j in range(offsets[b], offsets[b + 1]))
      place[b] = ARGMIN(x[j] for j in range(offsets[b], offsets[b + 1]))
  t::counted:
    args: "lengths: Index[B], wanted: Bool[B]"
    rules: out = new([B], f32)
    indexed: out[b] = SUM(0.5 * j for j in range(lengths[b])) if wanted[b] else -1
  t::halves:
    args: "x: Float[N]"
    rules: |
      out = new([2, N], x.dtype)
      turned = permute(out, [1, 0])
    indexed: |
      out[0, i] = x[i]
      turned[i, 1] = 2 * x[i]
      out[1, 0] = 9
  t::running:
    args: "x: Float[T]"
    rules: out = new([T], x.dtype)
    scan:
      over: 0
      start: h = 0
      do: |
        h = 2 * h + x
        out = h
  t::look_up_:
    args: "into: Mut[Float[N]], table: Float[E], at: Float[N]"
    rules: return into
    indexed: into[i] = table[int(at[i])]
  t::spread:
    args: "x: Float[B, D], indices: Index[L], starts: Index[B], ends: Index[B], size: Nat"
    rules: out = new([size, D], x.dtype)
    indexed: |
      for b in range(B):
        if starts[b] != 1:
          for j in range(starts[b], ends[b]):
            out[indices[j], d] += x[b, d]
  t::quotient:
    args: "a: f32[N], b: f32[N]"
    rules: out = new([N, 4], u8)
    indexed: out[i, k] = to_bits(a[i] / b[i], f32) >> 8 * k
  t::encode:
    args: "x: f32[N]"
    rules: out = new([3, N], i32)
    indexed: |
      out[0, i] = to_bits(x[i], f32)
      out[1, i] = to_bits(x[i], f16)
      out[2, i] = to_bits(x[i], bf16)
  t::decode:
    args: "bits: i32[N]"
    rules: out = new([3, N], f32)
    indexed: |
      out[0, i] = from_bits(bits[i], f32)
      out[1, i] = from_bits(bits[i], f16)
      out[2, i] = from_bits(bits[i], bf16)
"""


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    return load_catalog(write(tmp_path_factory.mktemp("nests"), OPS))


@pytest.fixture
def run(catalog, engine):
    def results(name, *args):
        (found,) = together(engine, [(f"t::{name}", *args)], catalog)
        return found[0] if len(found) == 1 else found

    return results


def text_of(catalog, dialect, name, *args):
    return lower(program_of_call(*catalog.resolve(f"t::{name}", args, {}))[0], dialect).text


@dialects
def test_affine_subscripts_are_slices_and_a_contraction_is_a_matrix_product(catalog, dialect):
    shifted = ops_of(text_of(catalog, dialect, "shifted", numbers(3, 8)))
    assert {"slice", "reverse", "pad", "transpose"} <= set(shifted) and "gather" not in shifted
    arguments = numbers(4, 3, 8), numbers(2, 5, 8), numbers(5, 2)
    grouped = ops_of(text_of(catalog, dialect, "grouped", *arguments))
    assert grouped.count("matmul" if dialect == "tosa" else "dot_general") == 1
    assert not {"gather", "reduce", "reduce_sum"} & set(grouped)


@dialects
def test_an_embedding_bag_never_has_every_row_for_every_bag(catalog, dialect):
    bags, picks, width = 100, 3000, 64
    arguments = numbers(50, width), np.zeros(picks, np.int64), np.zeros(bags + 1, np.int64)
    text = text_of(catalog, dialect, "bag", *arguments)
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)
    assert largest <= (2 * bags * picks if dialect == "tosa" else bags * width)
    assert ("while" in ops_of(text)) == (dialect == "stablehlo")


@engines
def test_an_infinity_reaches_only_the_sums_that_have_it(run):
    weight, indices = numbers(9, 40), np.arange(300) % 6
    weight[6:, :3] = [[np.inf, np.inf, 1], [1, -np.inf, -np.inf], [np.nan, 1, 1]]
    indices[[3, 25, 26, 299]] = 6, 6, 7, 8
    offsets = np.int64([1, 5, 5, 20, 30, 100, 200, 280, 300])
    with np.errstate(invalid="ignore"):
        want = [weight[indices[a:b]].sum(0) for a, b in itertools.pairwise(offsets)]
    np.testing.assert_array_equal(run("bag", weight, indices, offsets), want)

    p, v = np.ones((4, 4), np.float32), np.float32([[1, 2], [3, 4], [np.inf, 5], [6, 7]])
    np.testing.assert_array_equal(run("causal", p, v), v.cumsum(0))


@engines
def test_runs_that_overlap_are_written_in_order_and_all_of_int32_is_moved(run):
    rows = numbers(5000, 2, dtype=np.int32) + np.int32([2**31 - 5, 4 - 2**31])
    source, target, lengths = np.int32([[0, 10, 20, 30], [0, 3, 1, 2], [6, 4, 0, 2]])
    want = np.zeros((9, 2), np.int32)
    for start, to, length in zip(source, target, lengths, strict=True):
        want[to : to + length] = rows[start : start + length]
    np.testing.assert_array_equal(run("paste", rows, source, target, lengths, 9), want)


@engines
def test_runs_that_are_longer_together_than_any_dim_are_all_written(run):
    x, indices = numbers(4, 3), np.arange(5000) % 7
    starts, ends = np.int64([[0, 1, 2, 4990], [5000, 5000, 4800, 4999]])
    want = np.zeros((7, 3), np.float32)
    for b in (0, 2, 3):
        np.add.at(want, indices[starts[b] : ends[b]], x[b])
    np.testing.assert_array_equal(run("spread", x, indices, starts, ends, 7), want)


@engines
def test_a_quotient_whose_bits_are_taken_is_correctly_rounded(run):
    rng = np.random.default_rng(0)
    a, b = np.float32(rng.uniform(-2, 2, (2, 3000)) * 2.0 ** rng.integers(-50, 50, (2, 3000)))
    a[:6], b[:6] = [3.4e38, 0, -0.0, 1, np.inf, 2e-38], [127, 3, 3, 0, -2, 3e-38]
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(run("quotient", a, b).ravel(), (a / b).view(np.uint8))


@engines
def test_extremes_of_integer_segments(run):
    x = np.int32([-(2**31), -5, 2**31 - 1, 2**31 - 1, 3, -1, -1, 8])
    top, place = run("segments", x, np.int64([0, 1, 2, 4, 4, 8]))
    assert top.tolist() == [-(2**31), -5, 2**31 - 1, 0, 8]  # the lowest int64, wrapped, is 0
    assert place.tolist() == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("engine", ["stablehlo", "xla"])
def test_a_range_under_a_false_guard_does_not_run(run):
    got = run("counted", np.int64([4, 2**60, -3]), np.array([True, False, True]))
    assert got.tolist() == [3, -1, 0]


@engines
def test_two_views_of_one_result_are_written_in_order(run):
    assert run("halves", np.float32([1, 2, 3])).tolist() == [[1, 2, 3], [9, 4, 6]]


@engines
def test_the_bits_of_every_kind_of_float(run):
    special = [0, -0.0, np.inf, -np.inf, 65520, 3.4e38, 2.0**-126, 6e-8, -3e-6, 1, 2, 0.1]
    x = np.float32([*special, *np.geomspace(1e-37, 1e38, 150)])
    with np.errstate(over="ignore"):
        narrow = [x.astype(dtype).view(np.uint16) for dtype in (np.float16, ml_dtypes.bfloat16)]
    np.testing.assert_array_equal(run("encode", x), [x.view(np.int32), *narrow])

    bits = np.random.default_rng(0).integers(-(2**31), 2**31, 500).astype(np.int32)
    bits[:3] = 0x7F800000, 0x7C00, 0x3F800001
    low = bits.astype(np.uint16)
    with np.errstate(invalid="ignore"):
        want = np.float32([bits.view("f4"), low.view("f2"), low.view(ml_dtypes.bfloat16)])
        is_normal = ~(np.abs(want) < 2.0**-126)  # XLA may flush the others
    np.testing.assert_array_equal(run("decode", bits)[is_normal], want[is_normal])


def test_a_scan_is_one_loop_in_stablehlo_and_unrolled_in_tosa(catalog):
    assert ops_of(text_of(catalog, "stablehlo", "running", numbers(5000))).count("multiply") == 1
    assert ops_of(text_of(catalog, "tosa", "running", numbers(6))).count("concat") == 1
    with pytest.raises(Unsupported, match=r"running: .* scan of 1025 steps .*limit is 1024"):
        text_of(catalog, "tosa", "running", numbers(1025))


def test_a_call_lowers_from_its_shapes_alone():
    ops = opforge.load(Path(__file__).parents[1] / "examples/kernels.yaml")
    module = ops.lower("acme::embedding_bag", "f32:100x8 i64:20 i64:9", to="stablehlo")
    assert "%offsets: tensor<9xi64>) -> tensor<8x8xf32>" in module.text


def test_tosa_says_what_it_needs_of_a_call(catalog):
    with pytest.raises(Unsupported, match="counted: no size bounds the range of j"):
        text_of(catalog, "tosa", "counted", np.int32([1, 2]), np.array([True, True]))
    with pytest.raises(Unsupported, match=r"segments: .* takes 3000000 terms \(the limit"):
        text_of(catalog, "tosa", "segments", np.zeros(3000, np.int32), np.zeros(1001, np.int32))
    far, lengths = np.int64([0, 2**28]), np.int64([1, 0])
    arguments = numbers(4, 2), far, far * 0, lengths, 3
    text = text_of(catalog, "tosa", "paste", *arguments)
    assert f"// Must be from {-(2**28)} to {2**28 - 1}: input source." in text
    with pytest.raises(Unsupported, match=f"source holds {2**28}, .* to {2**28 - 1}"):
        get_backend(installed("tosa")).run(*catalog.resolve("t::paste", arguments, {}))
    all_agree("tosa", [("t::paste", *arguments)], catalog, unoptimised_c())  # as a program


@dialects
def test_a_program_refuses_a_subscript_made_from_its_own_floats(catalog, dialect):
    graph = program(
        "into: f32[3], table: f32[4], x: f32[3]",
        "at = mul.Scalar(x, 2)\nt.look_up_(into, table, at)\nreturn into",
        catalog,
    )
    runner, into, table = get_backend(installed(dialect)), np.zeros(3, np.float32), numbers(4)
    with pytest.raises(OpError, match=r"int\(at\[i\]\) is \d{13}, but dim 0 of table"):
        runner.run_program(graph, [into, table, np.float32([0, 1, 1e12])])
    assert not into.any()
    runner.run_program(graph, [into, table, np.float32([1.7, -0.2, 0.5])])
    np.testing.assert_array_equal(into, table[[3, 0, 1]])


def test_a_result_that_cannot_be_made_is_refused_before_its_subscripts_are_walked(catalog):
    arguments = numbers(4, 2), *np.int64([[0], [0], [2**60]]), 2**50
    with pytest.raises(OpError, match=r"paste: the call needs .* but the limit"):
        get_backend("stablehlo").run(*catalog.resolve("t::paste", arguments, {}))


def test_offsets_that_a_program_gets_wrong_cannot_make_a_loop_endless(catalog):
    graph = program(
        "weight: f32[4, 2], indices: i64[6], ends: i64[3]",
        "return t.bag(weight, indices, neg(ends))",
        catalog,
    )
    inputs = [numbers(4, 2), np.zeros(6, np.int64), np.int64([0, -2, -(2**50)])]
    with pytest.raises(OpError, match="j is 6, but dim 0 of indices has size 6"):
        get_backend(installed("stablehlo")).run_program(graph, inputs)


@pytest.mark.slow
@engines
def test_random_entries_agree_with_plain_loops(tmp_path, engine):
    first = {"tosa": 0, "stablehlo": 200, "xla": 220}[engine]
    seeds = range(first, first + 8)
    entries, backend = nest_entries.load(tmp_path, seeds), engine.replace("xla", "stablehlo")
    with mock.patch.object(mlir, "_WORTH_COMPILING", 0 if engine == "xla" else math.inf):
        counts = [nest_entries.compare(entries, seed, installed(backend), 3) for seed in seeds]
    assert sum(compared for compared, _ in counts) >= 2 * len(seeds)
