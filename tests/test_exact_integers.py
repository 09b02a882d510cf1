"""Integers in a formula stay exact beside floats. TOSA has no int64, so it gets int32."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from every_backend import each_backend
from lowerings import installed
from registries import load
from test_engine import program_of, working_backend

import opforge
from opforge.core import integer_bounds
from opforge.core.errors import SourceError
from opforge.generator.analyze import analyze
from opforge.runner.backends.cpu.prepared import PreparedProgram

BF16 = ml_dtypes.bfloat16
REGISTRY = """
ops:
  acme::pick:
    args: "x: Float[*B, V], target: Index[*B, 1]"
    rules: |
      out = new(B, x.dtype)
      col = positions([V])
    reduce: {over: -1, do: "out = SUM(x if col == target else 0)"}
  acme::dequantize:
    args: "x: Float, packed: u8, scale: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x * (((packed >> 4) & 15) - 8) * scale
  acme::near:
    args: "x: Float, a: Index, b: Index, n: int"
    rules: |
      out = new(x.shape, x.dtype)
      top = new(x.shape, a.dtype)
    map: |
      out = x * (a == b) + 2 * (a < n - 1) + 4 * (b == 16777217) + 8 * (a % 3)
      top = max(a, b) if x > 0 else n
  acme::undeclared:
    args: "x: Float, a: Real, b: Real"
    rules: out = new(x.shape, x.dtype)
    map: out = x if a == b else -x
  acme::low_bits:
    args: "x: Float, a: Any, bits: Nat"
    rules: out = new(x.shape, x.dtype)
    map: out = x * (a & ((1 << bits) - 1))
  acme::operators:
    args: "x: Float, a: i16, b: i16"
    rules: |
      out = new(x.shape, x.dtype)
      quotients = new(x.shape, i32)
      remainders = new(x.shape, i32)
      bits = new(x.shape, i32)
      signs = new(x.shape, i32)
    map: |
      out = x + (a >> b)
      quotients = a // b + 3 * divide(a, b)
      remainders = a % b + 3 * fmod(a, b)
      bits = (~a | b) ^ ((a & 255) << (b & 15))
      signs = abs(a) * sign(b) - min(-a, b) + (b & 7) ** 5
  acme::angles:
    args: "x: Float, declared: Index, undeclared: Real, period: float"
    rules: out = new(x.shape, x.dtype)
    map: out = x * (declared % period) + sin(undeclared * 0.5)
  acme::last_largest:
    args: "x: Float, ids: Index, dim: Dim[x]"
    rules: |
      chosen = new(reduced(x.shape, [dim], False), ids.dtype)
      place = new(chosen.shape, i64)
      total = new(chosen.shape, ids.dtype)
      marked = new(x.shape, x.dtype)
      shown = new(x.shape, ids.dtype)
    reduce:
      over: dim
      do: |
        candidates = ids if x == MAX(x) else -1
        chosen = MAX(candidates)
        place = ARGMAX(candidates)
        total = SUM(ids & 1023) + (FIRST(ids) & 7) + COUNT % 5
        marked = x if ids == chosen else 0
        shown = min(ids, chosen)
  acme::odd_rows:
    args: "x: Float[*B, V]"
    rules: out = new(B, x.dtype)
    reduce: {over: -1, do: "out = MAX(x) * (COUNT % 2) + (COUNT > 1000)"}
  acme::masked_product:
    args: "a: Float[M, K], b: Float[K, N], limit: Index[M, 1], flags: u8[N], skip: Bool[N]"
    rules: |
      out = new([M, N], a.dtype)
      col = positions([N])
    matmul: out = DOT(a, b) * ((flags >> 1) & 3) if (col < limit) & ~skip else 0
  acme::stripes:
    args: "x: Float, n: int"
    rules: out = new(x.shape, x.dtype)
    map: out = x * (n & 3) if n >> 40 == 1 and not n & 4 else 0
  acme::halved:
    args: "a: u8, b: u8"
    rules: out = new(a.shape, promote(a, b))
    map: out = (a + b) // 2
  acme::tally:
    args: "x: u8[N, V], mask: Bool[N, V]"
    rules: |
      mean = new([N], u8)
      most = new([N], bool)
      total = new([N], i32)
    reduce:
      over: -1
      do: |
        total = SUM(x)
        mean = total // COUNT
        most = 2 * SUM(mask) > COUNT
  acme::unmasked:
    args: "x: Float, mask: Mask"
    rules: out = new(x.shape, x.dtype)
    map: out = x * (~mask & 3)
"""

backend = each_backend()
map_backend = each_backend("vulkan-texture")
floats = pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("integers")
    load(folder, REGISTRY)
    return folder / "my_ops.yaml"


@pytest.fixture(scope="module")
def call(registry):
    return opforge.load(registry).call


def large(backend):
    """A dtype, and a value from which neighbours are equal as floats."""
    return (np.int32, 2**30) if backend == "tosa" else (np.int64, 2**62)


def same(got, wanted):
    np.testing.assert_array_equal(got, np.asarray(wanted).astype(got.dtype))


@floats
def test_a_position_picks_one_element(call, backend, dtype):
    x = (np.arange(2 * 49152).reshape(2, -1) % 61).astype(dtype)
    got = call("pick", x, np.int32([[40000], [49151]]), backend=backend)
    same(got, [x[0, 40000], x[1, 49151]])


def test_a_position_past_float32(call):
    x = np.broadcast_to(np.float32(1), 2**24 + 8)
    assert call("pick", x, np.int64([2**24 + 4])) == 1


@floats
@pytest.mark.parametrize("shape", [(3,), (33, 256)])
def test_shifts_and_masks_beside_floats(call, map_backend, dtype, shape):
    packed = rng.integers(0, 256, shape).astype(np.uint8)
    x, scale = rng.integers(-4, 5, shape).astype(dtype), np.full(shape[-1], 0.5, dtype)
    got = call("dequantize", x, packed, scale, backend=map_backend)
    same(got, x.astype(float) * (packed.astype(int) // 16 - 8) / 2)


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64])
def test_tensors_arguments_and_literals_are_exact(call, map_backend, dtype):
    index, base = large(map_backend)
    dtype = np.float16 if (map_backend, dtype) == ("tosa", np.float64) else dtype
    a, b = (base + rng.integers(0, 4, (2, 5, 37))).astype(index)
    b[0, :3] = 2**24, 2**24 + 1, 2**24 + 2
    x = rng.integers(0, 2, a.shape).astype(dtype)
    out, top = call("near", x, a, b, base + 3, backend=map_backend)
    same(out, (x > 0) * (a == b) + 2 * (a < base + 2) + 4 * (b == 2**24 + 1) + 8 * (a % 3))
    same(top, np.where(x > 0, np.maximum(a, b), base + 3))


def test_tensors_that_are_integers_only_in_some_calls(call, map_backend):
    index, base = large(map_backend)
    x, a, b = np.ones(3, BF16), index([base, base + 1, 257]), index([base + 1, base + 1, 256])
    same(call("undeclared", x, a, b, backend=map_backend), [-1, 1, -1])
    a, b = np.float32([0.5, 0.25, np.nan]), np.float32([0.25, 0.25, np.nan])
    same(call("undeclared", x, a, b, backend=map_backend), [-1, 1, -1])
    same(call("low_bits", x, index([base + 5, -1, 8]), 3, backend=map_backend), [5, 7, 0])


def test_every_operator(call, map_backend):
    edges = [-32768, -100, -7, -1, 0, 1, 2, 7, 31, 32, 64, 32767]
    a, b = np.array(list(itertools.product(edges, edges))).T
    got = call("operators", np.zeros(len(a), "f"), *np.int16([a, b]), backend=map_backend)
    divisor = np.where(b, b, 1)
    truncated = (a - np.fmod(a, divisor)) // divisor
    same(got[0], a >> np.where((b < 0) | (b > 63), 63, b))
    same(got[1], (b != 0) * (a // divisor + 3 * truncated))
    same(got[2], a % divisor + 3 * np.fmod(a, divisor))
    same(got[3], (~a | b) ^ ((a & 255) << (b & 15)))
    same(got[4], abs(a) * np.sign(b) - np.minimum(-a, b) + (b & 7) ** 5)


def test_an_integer_meets_a_float_without_16_bits(call, map_backend):
    at = np.int32([1001, 3003, 40001])
    got = call("angles", np.ones(3, BF16), at, at, 500.5, backend=map_backend)
    np.testing.assert_allclose(got.astype(float), at % 500.5 + np.sin(at / 2), rtol=2**-8)


@pytest.mark.parametrize(
    ("shape", "dim"), [((21, 3), 1), ((11, 37), 1), ((150, 45), 0), ((2, 70_001), 1)]
)
def test_integers_are_reduced_and_stored_exactly(call, backend, shape, dim):
    index, base = large(backend)
    x = rng.integers(1, 4, shape).astype(BF16)
    ids = (base + rng.permutation(x.size).reshape(shape)).astype(index)
    chosen, place, total, marked, shown = call("last_largest", x, ids, dim, backend=backend)
    candidates = np.where(x == x.max(dim, keepdims=True), ids, -1)
    top = candidates.max(dim, keepdims=True)
    same(chosen, top.squeeze(dim))
    same(place, candidates.argmax(dim))
    same(total, (ids & 1023).sum(dim) + (ids.take(0, dim) & 7) + shape[dim] % 5)
    same(marked, np.where(ids == top, x, 0))
    same(shown, np.minimum(ids, top))


def test_tosa_says_when_int32_might_overflow(tmp_path):
    x, at = np.ones(2, np.float32), np.int32([-7, 2**31 - 1])
    entry = """
    ops:
      acme::f:
        args: "x: Float, at: Index"
        rules: out = new(x.shape, x.dtype)
        map: out = x * ({})
    """
    ops = load(tmp_path, entry.format("at // 3 % 5"))
    same(ops.call("f", x, at, backend=installed("tosa")), at // 3 % 5)
    with pytest.raises(opforge.Unsupported, match="nothing proves that these values fit int32"):
        load(tmp_path, entry.format("at + 1")).call("f", x, at, backend="tosa")


def test_the_count_is_exact(call, backend):
    same(call("odd_rows", np.full((1, 1001), 2, BF16), backend=backend), [3])
    same(call("odd_rows", np.full((1, 1000), 2, BF16), backend=backend), [0])


@floats
def test_an_epilogue_on_integers(call, backend, dtype):
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((20, 5), (5, 2100)))
    limit = np.arange(2041, 2061, dtype=np.int32)[:, None]
    flags, skip = rng.integers(0, 256, 2100).astype(np.uint8), rng.random(2100) < 0.1
    got = call("masked_product", a, b, limit, flags, skip, backend=backend)
    product = a.astype(float) @ b.astype(float) * (flags >> 1 & 3)
    same(got, np.where((np.arange(2100) < limit) & ~skip, product, 0))


def test_the_engine_keeps_a_step_with_integers_exact(registry):
    text = f"def main(x: f32[64, 64]):\n    return neg(acme.stripes(abs(x), {2**40 + 3}))\n"
    program, (x,) = program_of(text, opforge.load(registry))
    (got,) = PreparedProgram(program, working_backend("cpu"))([x])
    same(got, -3 * abs(x))


def test_integers_alone_keep_their_dtype_as_in_pytorch(call):
    same(call("halved", np.uint8([200, 3]), np.uint8([100, 5])), [22, 4])


def test_a_total_of_narrow_integers_does_not_wrap(call, backend):
    x = rng.integers(100, 256, (3, 600)).astype(np.uint8)
    mask = np.arange(600) < np.array([[2], [300], [301]])
    mean, most, total = call("tally", x, mask, backend=backend)
    same(total, x.sum(1))
    same(mean, x.sum(1) // 600)
    same(most, [False, False, True])


def test_int64_is_used_only_where_int32_might_not_do(registry):
    widths = {op.schema.short_name: op.kernel.formula.integers for op in analyze(registry).ops}
    assert (widths["dequantize"], widths["pick"], widths["odd_rows"]) == ("int32", "int64", None)


def test_bits_of_floats_are_refused(call, tmp_path):
    x = np.ones(2, np.float32)
    with pytest.raises(opforge.OpError, match="the bits of a, which is float32"):
        call("low_bits", x, x, 3)
    with pytest.raises(opforge.OpError, match=r"mask is bool, .* write 'not'"):
        call("unmasked", x, x > 0)
    same(call("unmasked", x, np.uint8([1, 6])), [2, 1])
    with pytest.raises(SourceError, match="work on integers, not floats"):
        load(tmp_path, REGISTRY.replace("(packed >> 4)", "(scale >> 4)"))


BOUNDED = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "min": min,
    "max": max,
    "bit_and": int.__and__,
    "bit_or": int.__or__,
    "bit_xor": int.__xor__,
    "floor_div": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "fmod": lambda a, b: b and int(np.fmod(a, b)),
    "shift_left": lambda a, b: a << b if b >= 0 else 0,
    "shift_right": lambda a, b: a >> (b if b >= 0 else 63),
    "pow": lambda a, b: a ** max(b, 0),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_bounds_hold_every_result(name):
    ranges = list(itertools.combinations_with_replacement([-9, -4, -1, 0, 1, 3, 8], 2))
    for a, b in itertools.product(ranges, ranges):
        low, high = integer_bounds.after(
            name, [a, (max(b[0], 0), max(b[1], 0)) if name == "pow" else b]
        )
        pairs = itertools.product(range(a[0], a[1] + 1), range(b[0], b[1] + 1))
        assert all(low <= BOUNDED[name](p, q) <= high for p, q in pairs), (a, b)
