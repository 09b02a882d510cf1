"""The registry's primitives, where Triton's own mean something else or are approximate.

Either argument of a function of two may be a Python number. Bool is computed in `tl.int1`."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def cast(x, dtype: tl.constexpr):
    """A float saturates to int64, with NaN as 0, and then wraps to a narrower integer."""
    if x.dtype == dtype:
        result = x
    elif dtype == tl.int1:
        result = x != 0
    elif x.dtype.is_floating() and dtype.is_int():
        if x.dtype.primitive_bitwidth == 16:
            x = x.to(tl.float32)
        whole = tl.where(tl.abs(x) < 2.0**63, x, 0).to(tl.int64)
        whole = tl.where(x >= 2.0**63, 2**63 - 1, tl.where(x <= -(2.0**63), -(2**63), whole))
        result = whole.to(dtype)
    elif dtype.is_floating() and dtype.primitive_bitwidth == 16:
        result = x.to(tl.float32).to(dtype)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def constant(value: tl.constexpr, dtype: tl.constexpr):
    if isinstance(value, float):
        wide = tl.full((), value, tl.float64)
    else:
        wide = tl.full((), value, tl.int64)
    return cast(wide, dtype)


@triton.jit
def number(argument, dtype: tl.constexpr):
    """Triton would pass a float as float32, so the host passes a float64's bits."""
    if dtype == tl.float64:
        result = tl.cast(argument, tl.int64).to(tl.float64, bitcast=True)
    else:
        result = tl.cast(argument, dtype)
    return result


@triton.jit
def _pair(a, b):
    if not isinstance(a, tl.tensor):
        result = constant(a, b.dtype), b
    elif not isinstance(b, tl.tensor):
        result = a, constant(b, a.dtype)
    else:
        result = a, b
    return result


@triton.jit
def widened(x):
    """An integer of fewer than 32 bits as int32, in which it cannot overflow."""
    if x.dtype.is_int() and x.dtype.primitive_bitwidth < 32:
        x = x.to(tl.int32)
    return x


@triton.jit
def round_to(x, dtype: tl.constexpr):
    return cast(cast(x, dtype), x.dtype)


@triton.jit
def to_bits(x, dtype: tl.constexpr):
    bits = cast(x, dtype).to(tl.core.get_int_dtype(dtype.primitive_bitwidth, False), bitcast=True)
    return bits.to(tl.int64)


@triton.jit
def from_bits(bits, dtype: tl.constexpr, real: tl.constexpr):
    low = bits.to(tl.core.get_int_dtype(dtype.primitive_bitwidth, True))
    return cast(low.to(dtype, bitcast=True), real)


@triton.jit
def add(a, b):
    """For a formula that may be given bools, whose sum is `or`."""
    a, b = _pair(a, b)
    return a | b if a.dtype == tl.int1 else a + b


@triton.jit
def maximum(a, b):
    a, b = _pair(a, b)
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    a, b = _pair(a, b)
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sign(x):
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def isnan(x):
    return x != x


@triton.jit
def isinf(x):
    return tl.abs(x) == float("inf") if x.dtype.is_floating() else x != x


@triton.jit
def floor(x):
    return tl.floor(x) if x.dtype.is_floating() else x


@triton.jit
def ceil(x):
    return tl.ceil(x) if x.dtype.is_floating() else x


@triton.jit
def trunc(x):
    return libdevice.trunc(x) if x.dtype.is_floating() else x


@triton.jit
def round(x):
    return libdevice.rint(x) if x.dtype.is_floating() else x


@triton.jit
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def rsqrt(x):
    return divide(1, sqrt(x))


@triton.jit
def atan2(a, b):
    a, b = _pair(a, b)
    return libdevice.atan2(a, b)


@triton.jit
def _safe_divisor(b):
    """Dividing by 0, or the lowest integer by -1, is undefined in Triton."""
    return tl.where((b == 0) | (b == -1), 1, b)


@triton.jit
def divide(a, b):
    """Correctly rounded, where `/` on float32 is not. Integers truncate, and `a / 0` is 0."""
    a, b = _pair(a, b)
    if a.dtype == tl.float32:
        result = tl.div_rn(a, b)
    elif a.dtype == tl.float64:
        result = a / b
    else:
        x, y = widened(a), widened(b)
        result = tl.where(y == 0, 0, tl.where(y == -1, -x, x // _safe_divisor(y))).to(a.dtype)
    return result


@triton.jit
def fmod(a, b):
    a, b = _pair(a, b)
    if a.dtype.is_floating():
        result = libdevice.fmod(a, b)
    else:
        result = (widened(a) % _safe_divisor(widened(b))).to(a.dtype)
    return result


@triton.jit
def _opposes(rest, b):
    """Where fmod's remainder came from rounding a negative quotient up."""
    return (rest != 0) & ((rest < 0) != (b < 0))


@triton.jit
def mod(a, b):
    """The remainder takes the sign of the divisor, even when it is zero."""
    a, b = _pair(a, b)
    rest = fmod(a, b)
    rest = tl.where(_opposes(rest, b), rest + b, rest)
    if a.dtype.is_floating():
        rest = tl.where(b < 0, -tl.abs(rest), tl.abs(rest))
    return rest


@triton.jit
def floor_div(a, b):
    """For floats, not floor(a / b), whose quotient may round up: 1 // 0.1 is 9."""
    a, b = _pair(a, b)
    rest, quotient = fmod(a, b), divide(a, b)
    if a.dtype.is_floating():
        nearly = divide(a - rest, b) - _opposes(rest, b).to(a.dtype)
        whole = tl.floor(nearly) + (nearly - tl.floor(nearly) > 0.5).to(a.dtype)
        result = tl.where(b != 0, tl.where(nearly != 0, whole, quotient * 0), quotient)
    else:
        result = quotient - _opposes(rest, b).to(a.dtype)
    return result


@triton.jit
def pow(a, b):
    """Integers wrap. Their negative powers are fractions, and so 0, unless the base is 1 or -1."""
    a, b = _pair(a, b)
    if a.dtype.is_floating():
        result = libdevice.pow(a, b)
    else:
        base, power = tl.broadcast(widened(a), widened(b))
        result = ((power >= 0) | (tl.abs(base) == 1)).to(base.dtype)
        for _ in range(a.dtype.primitive_bitwidth):
            result *= tl.where((power & 1) != 0, base, 1)
            base, power = base * base, power >> 1
        result = result.to(a.dtype)
    return result


@triton.jit
def shift_left(a, count):
    """A count that is negative or past the top bit shifts every bit out."""
    a, count = _pair(a, count)
    count = widened(count)
    fits = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(fits, widened(a) << tl.where(fits, count, 0), 0).to(a.dtype)


@triton.jit
def shift_right(a, count):
    a, count = _pair(a, count)
    x, count = widened(a), widened(count)
    fits = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return (x >> tl.where(fits, count, x.dtype.primitive_bitwidth - 1)).to(a.dtype)


@triton.jit
def dot(a, b, total):
    """`total + a @ b`. Tensor cores get the factors whose products they make exactly, so float32
    is never rounded to TF32."""
    if (
        total.dtype == tl.float32
        and a.dtype == b.dtype
        and (a.dtype.is_fp16() or a.dtype.is_bf16())
    ):
        total = tl.dot(a, b, total)
    elif total.dtype == tl.int32 and a.dtype == tl.int8 and b.dtype == tl.int8:
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif total.dtype.is_floating():
        a, b = cast(a, total.dtype), cast(b, total.dtype)
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        terms = cast(a, total.dtype)[:, :, None] * cast(b, total.dtype)[None, :, :]
        total += tl.sum(terms, 1).to(total.dtype)
    return total
