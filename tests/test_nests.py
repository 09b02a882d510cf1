"""What `indexed` and `scan` entries mean, where random entries would seldom show it."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import nest_entries
import numpy as np
import pytest
from conftest import missing
from every_backend import each_backend
from registries import write

import opforge
from opforge.checker.runs.sanitizers import sanitized_environment

backend = each_backend()

OPS = """
defs: |
  def mean_of_row(x, i, n): return SUM(x[i, j] for j in range(n)) / n
ops:
  t::scatter_rows:
    args: "cache: Mut[Float[S, D]], rows: Float[T, D], at: Index[T]"
    rules: return cache
    indexed: cache[at[t], d] = rows[t, d]
  t::count:
    args: "x: Float[N], bins: Index[N], size: Nat"
    rules: out = new([size], x.dtype)
    indexed: out[bins[i]] += x[i]
  t::rotate_:
    args: "x: Mut[Float[N]]"
    rules: return x
    indexed: x[i] = x[(i + 1) % N]
  t::best:
    args: "x: Float[N, V], limit: int"
    rules: |
      place = new([N], i64)
      value = new([N], x.dtype)
    indexed: |
      place[n] = ARGMAX(x[n, v] for v in range(V) if v < limit)
      value[n] = x[n, place[n]] + x[n, -1]
  t::einsum:
    args: "a: Float[M, K], b: Float[K, N]"
    rules: out = new([M, N], a.dtype)
    indexed: out[m, n] += a[m, k] * b[k, n]
  t::centred:
    args: "x: Float[*_, D]"
    rules: out = new(x.shape, x.dtype)
    indexed: out[..., d] = x[..., d] - MEAN(x[..., d] for d in range(D))
  t::through_a_def:
    args: "x: Float[N, D]"
    rules: out = new([N], x.dtype)
    indexed: out[j] = mean_of_row(x, j, D)
  t::branches:
    args: "x: Float[N]"
    rules: out = new([N], x.dtype)
    indexed: |
      if x[i] > 0:
        y = x[i]
      else:
        y = 2 * x[i]
      out[i] = y + 1
  t::segment_softmax:
    args: "x: Float[L], offsets: Index[P]"
    rules: out = new([L], x.dtype)
    indexed: |
      for b in range(P - 1):
        top = MAX(x[j] for j in range(offsets[b], offsets[b + 1]))
        total = SUM(exp(x[j] - top) for j in range(offsets[b], offsets[b + 1]))
        for j in range(offsets[b], offsets[b + 1]):
          out[j] = exp(x[j] - top) / total
  t::bits:
    args: "x: f32[N]"
    rules: |
      half = new([N], i32)
      back = new([N], f32)
    indexed: |
      half[i] = to_bits(x[i], f16)
      back[i] = from_bits(half[i], f16) + cast(x[i], bf16)
  t::walk:
    args: "table: Index[S, A], word: Index[T]"
    rules: out = new([T], i64)
    scan:
      over: t
      start: state = 0
      do: |
        state = table[state, word[t]]
        out[t] = state
  t::recurrence:
    args: "a: Float, x: Float[B, T, D], first: Float[B, D], backwards: bool"
    rules: |
      out = new(x.shape, x.dtype)
      last = new([B, D], x.dtype)
    scan:
      over: 1
      reverse: backwards
      start: h = first
      do: |
        h = a * h + x + STEP
        out = h
      end: last = h
  t::int8_product:
    args: "a: i8[M, K], b: i8[N, K]"
    rules: out = new([M, N], i64)
    indexed: out[m, n] = SUM(a[m, k] * b[n, k] for k in range(K))
  t::paged:
    args: "x: Float[P, S], table: Index[B, M], lengths: Index[B]"
    rules: out = new([B], x.dtype)
    indexed: |
      for t in range(lengths[b]):
        e[b, t] = exp(x[table[b, t // S], t % S])
      out[b] = SUM(e[b, t] for t in range(lengths[b]))
  t::swap_pairs:
    args: "x: Float[N]"
    rules: out = new([N], x.dtype)
    indexed: |
      for i in range(N // 2):
        out[2 * i], out[2 * i + 1] = x[2 * i + 1], x[2 * i]
  t::experts:
    args: "x: Float[T, K], router: Float[T, E], weight: Float[E, N, K]"
    rules: out = new([T, N], x.dtype)
    indexed: |
      best[t] = ARGMAX(router[t, e] for e in range(E))
      out[t, n] = SUM(x[t, k] * weight[best[t], n, k] for k in range(K)) + best[t]
  t::far:
    args: "x: Float[N], step: int, count: Nat"
    rules: out = new([count], x.dtype)
    indexed: out[i] = x[i * step]
"""


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    return opforge.load(write(tmp_path_factory.mktemp("nests"), OPS))


@pytest.fixture
def call(ops, backend):
    def called(name, *args):
        try:
            return ops.call(f"t::{name}", *args, backend=backend)
        except opforge.Unsupported as error:
            if backend != "tosa":
                raise
            pytest.skip(str(error))

    return called


def floats(*shape):
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32)


def test_the_last_write_wins_and_the_rest_is_kept(call):
    cache, rows = floats(5, 3), floats(3, 3)
    want = cache.copy()
    want[4], want[1] = rows[2], rows[1]
    call("scatter_rows", cache, rows, np.int32([4, 1, 4]))
    np.testing.assert_array_equal(cache, want)


@pytest.mark.parametrize("stray", [5, -1])
def test_a_stray_subscript_is_named_and_changes_nothing(call, stray):
    cache = floats(5, 3)
    message = rf"in cache\[at\[t\], d\], at\[t\] is {stray}, but dim 0 of cache has size 5"
    with pytest.raises(opforge.OpError, match=message):
        call("scatter_rows", cache, floats(3, 3), np.int32([0, 1, stray]))
    np.testing.assert_array_equal(cache, floats(5, 3))


def test_a_subscript_that_wraps_back_into_range_is_still_found(call):
    with pytest.raises(opforge.OpError, match=f"i \\* step is {2**62}"):
        call("far", floats(4), 2**62, 5)


def test_16_bit_terms_are_added_up_in_float32(call):
    out = call("count", np.ones(600, ml_dtypes.bfloat16), np.zeros(600, np.int32), 2)
    assert out.tolist() == [600, 0]


def test_a_line_reads_its_target_as_it_was(call):
    x = floats(40)
    call("rotate_", x)
    np.testing.assert_array_equal(x, np.roll(floats(40), -1))


def test_argmax_takes_the_first_nan_and_can_be_a_subscript(call):
    x = floats(3, 40)
    x[0, [7, 30]], x[1], x[2, 35] = np.nan, -np.inf, 99
    place, value = call("best", x, 33)
    assert place.tolist() == [7, 0, x[2, :33].argmax()]
    np.testing.assert_array_equal(value, x[np.arange(3), place] + x[:, -1])


@pytest.mark.parametrize("shape", [(1, 5, 3), (9, 400, 70), (3, 0, 2)])
def test_an_accumulated_product_is_a_matrix_product(call, shape):
    a, b = floats(*shape[:2]), floats(*shape[1:])
    np.testing.assert_array_equal(call("einsum", a, b), a @ b)


@pytest.mark.parametrize("x", [floats(8), floats(2, 3, 8), floats(8, 3, 2).T])
def test_an_ellipsis_covers_any_dims_and_a_reduction_may_reuse_an_index(call, x):
    np.testing.assert_array_equal(call("centred", x), x - x.mean(-1, keepdims=True))


def test_a_def_may_reduce_without_capturing_its_callers_index(call):
    np.testing.assert_array_equal(call("through_a_def", floats(3, 8)), floats(3, 8).mean(1))


def test_a_name_set_in_both_branches_lasts(call):
    x = floats(20)
    np.testing.assert_array_equal(call("branches", x), np.where(x > 0, x, 2 * x) + 1)


def test_ragged_blocks(call):
    x, want = floats(30) / 4, np.zeros(30)
    for run in (slice(0, 3), slice(3, 25)):
        want[run] = np.exp(x[run]) / np.exp(x[run]).sum()
    np.testing.assert_allclose(call("segment_softmax", x, np.int32([0, 3, 3, 25])), want, 1e-5)


@pytest.mark.parametrize("rows", [1, 6])
def test_a_product_of_int8_is_exact_past_the_digits_of_float32(call, rows):
    a, b = np.random.default_rng(0).integers(-128, -120, (2, 21, 2500)).astype(np.int8)
    want = a[:rows].astype(np.int64) @ b.T.astype(np.int64)
    np.testing.assert_array_equal(call("int8_product", a[:rows], b), want)


def test_a_value_under_a_range_that_data_gives(call):
    x, table = floats(4, 3) / 4, np.int32([[2, 0], [1, 9]])
    want = np.exp(x[[2, 0]]).ravel()[:5].sum(), np.exp(x[1, :2]).sum()
    np.testing.assert_allclose(call("paged", x, table, np.int32([5, 2])), want, 1e-5)
    with pytest.raises(opforge.OpError, match="t // S is 2, but dim 1 of table has size 2"):
        call("paged", x, table, np.int32([7, 2]))


@pytest.mark.parametrize("tokens", [3, 70])
def test_each_row_is_multiplied_by_the_matrix_that_it_picks(call, tokens):
    x, router, weight = floats(tokens, 20), floats(tokens, 5), floats(5, 67, 20)
    router[:, 3], router[1:, 4] = -99, -99  # no row for one expert, and at most one for another
    best = router.argmax(1)
    want = np.einsum("tk,tnk->tn", x, weight[best]) + best[:, None]
    np.testing.assert_array_equal(call("experts", x, router, weight), want)


def test_each_group_of_rows_gets_its_own_narrow_matrix(ops):
    x, router, weight = floats(90, 20), floats(90, 5), floats(5, 67, 20)
    router[2:, 4] = -99  # so that one group has few rows
    best = router.argmax(1)
    want = np.einsum("tk,tnk->tn", x, weight[best]) + best[:, None]
    got = ops.call("t::experts", *(a.astype(ml_dtypes.bfloat16) for a in (x, router, weight)))
    np.testing.assert_array_equal(got, want.astype(ml_dtypes.bfloat16))


def test_interleaved_pairs(call):
    x = floats(71)
    np.testing.assert_array_equal(call("swap_pairs", x), [*x[:70].reshape(-1, 2)[:, ::-1].flat, 0])


def test_bits_of_floats(call):
    x = floats(21) / 7
    half, back = call("bits", x)
    np.testing.assert_array_equal(half, x.astype(np.float16).view(np.uint16))
    rounded = (x.astype(dtype).astype(np.float32) for dtype in (np.float16, ml_dtypes.bfloat16))
    np.testing.assert_array_equal(back, sum(rounded))


def test_a_state_can_be_a_subscript_and_is_checked_at_each_step(call):
    table = np.int32([[1, 0], [2, 0], [2, 7]])
    assert call("walk", table, np.int32([0, 1, 0, 0, 0, 1])).tolist() == [1, 0, 1, 2, 2, 7]
    with pytest.raises(opforge.OpError, match="state is 7, but dim 0 of table has size 3"):
        call("walk", table, np.int32([0, 0, 1, 0]))


@pytest.mark.parametrize(
    ("steps", "width", "backwards"), [(5, 1, True), (4, 37, False), (0, 3, False)]
)
def test_a_scan_over_a_dim_broadcasts_and_gives_its_last_state(call, steps, width, backwards):
    a, x, h = floats(width) % 2, floats(3, steps, width), floats(3, width)
    (out, last), want = call("recurrence", a, x, h, backwards), np.zeros_like(x)
    for t in range(steps)[:: -1 if backwards else 1]:
        want[:, t] = h = a * h + x[:, t] + t
    np.testing.assert_array_equal(out, want)
    np.testing.assert_array_equal(last, h)


def test_a_long_sum_keeps_its_digits(ops):
    x = np.full((1, 3_000_000), 0.1, np.float32)
    np.testing.assert_allclose(ops.call("t::through_a_def", x), [0.1], 1e-5)


def test_a_refused_call_leaves_its_out_buffer_alone(ops):
    out = np.full(3, 7, np.float32)
    with pytest.raises(opforge.OpError, match="bins\\[i\\] is 3"):
        ops.call("t::count", floats(2), np.int32([0, 3]), 3, out=out)
    assert out.tolist() == [7, 7, 7]


def test_a_scatter_that_threads_split_by_rows_keeps_its_order(ops):
    at, rows = np.random.default_rng(0).integers(0, 500, 4000), floats(4000, 200)
    cache, want = np.zeros((2, 500, 200), np.float32)
    for position, row in zip(at, rows, strict=True):
        want[position] = row
    ops.call("t::scatter_rows", cache, rows, at)
    np.testing.assert_array_equal(cache, want)


MISTAKES = [
    ("out[i] = x[i, j]", "10: 'j' is an index on the right, but not on the left; reduce over it"),
    ("out[i] = x[i]", "10: x has 2 dims, but 1 subscript here; write x[i, j]"),
    ("out[i] = SUM(x[i])", "10: SUM runs over a range, as in SUM(x[i, j] for j in range(N))"),
    ("out[i] = x[i, :]", "15: a subscript is one position, not a slice"),
    ("out[i] = x[i][0]", "10: write the subscripts together, as in x[i, j]"),
    ("out[i] = x[i, D / 2]", "15: a subscript must be an integer, and 'D / 2' may not be; divide"),
    ("out[i] = xx[i, 0]", "10: unknown name 'xx'; did you mean 'x'?"),
    ("out[i] = out[i - 1] + x[i, 0]", "10: 'out' is read before it is assigned"),
    ("out[i] = DOT(x, x)", "10: write a product as SUM(a[m, k] * b[k, n] for k in range(K))"),
    ("out[i] = x[i, 0] & 1", "10: & | ^ ~ << >> work on integers, not floats"),
    ("out[i] = SUM(x[i, j] for j in D)", "31: write 'for j in range(...)'"),
    ("out[i] = MAX(x[i, 0], 0)", "10: MAX reduces a range; for two values, write max(a, b)"),
    ("h = h + x[i, 0]", "5: 'h' is read before a line sets it"),
    ("x[i, 0] = 1", "1: x is neither new nor Mut"),
    ("seen[i + 1] += x[i, 0]", "1: 'seen' is not a result, and has no shape yet"),
    ("out[0] = 0; out[i + 1] = out[i] + 1", "13: out is read where it may not be set yet"),
    ("for i in range(1, N): out[i] = 1; out[i] = out[i - 1]", "35: out: a loop that reads what"),
    ("while N > 0: out[0] = 1", "1: a line is 'name[i, j] = expression'"),
]


@pytest.mark.parametrize(("line", "message"), MISTAKES)
def test_a_mistake_gets_its_place_and_the_form_that_works(tmp_path, line, message):
    entry = (
        f'args: "x: Float[N, D]"\n    rules: out = new([N], x.dtype)\n    indexed: |\n      {line}'
    )
    with pytest.raises(opforge.BadInput) as caught:
        opforge.load(write(tmp_path, f"ops:\n  t::wrong:\n    {entry}\n"))
    column, cause = message.split(": ", 1)
    assert f":6:{int(column) + 6}: t::wrong: {cause}" in str(caught.value)


@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_random_entries_agree_with_plain_loops(tmp_path, name):
    seeds = range(8) if name == "cpu" else range(8, 20)
    entries = nest_entries.load(tmp_path, seeds)
    compared, refused = np.sum(
        [nest_entries.compare(entries, seed, name) for seed in seeds], axis=0
    )
    assert compared + refused == 6 * len(seeds) and compared > 4 * len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "first", "count"), [("cpu", 100, 8), ("portable", 120, 16)])
def test_random_entries_are_clean_under_the_sanitizers(name, first, count, monkeypatch):
    try:
        environment = sanitized_environment()
    except opforge.Unsupported:
        missing("AddressSanitizer")
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setenv("OPFORGE_THREADS", "3")
    # Optimising instrumented vector code takes minutes.
    flags = [] if os.environ.get("OPFORGE_TEST_OPTIMISED") else ["-O0"]
    command = [sys.executable, Path(nest_entries.__file__), name, str(first), str(count), *flags]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.endswith(f"\n{2 if name == 'cpu' else 0} threads started\n"), ran.stdout
