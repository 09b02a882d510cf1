"""The domains of arithmetic, logic, activations, and ops that make a tensor from numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..numbers import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    Scalar,
    convert,
    is_float,
    promote,
)
from .terms import (
    at_least,
    common_shape,
    dim_of,
    domain,
    floats,
    format_for,
    holds,
    need,
    not_bool,
    on_the_cpu,
)

Operand = Array | Scalar


@domain(
    "sign reciprocal sqrt rsqrt exp exp2 expm1 log log1p log2 log10 erf sigmoid",
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh logical_not isnan isinf",
    "erfc special_erfcx erfinv special_ndtri lgamma digamma _trigamma special_i0e special_i1e i0",
    "mul.Scalar div.Scalar eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar",
    "alias_copy detach_copy lift_fresh_copy _conj_physical nonzero prod any",
)
def anything(*_: object) -> None:
    """Every call that binds."""


@domain("neg abs floor ceil trunc round relu")
def signed(self: Array) -> None:
    not_bool(self)


@domain(
    "mul.Tensor div.Tensor atan2 maximum minimum logical_and logical_or logical_xor",
    "eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor",
    "fmax fmin copysign.Tensor special_zeta",
)
def combined(*operands: Operand) -> DType:
    common_shape(*map(np.shape, operands))
    return promote(*operands)


@domain("hypot nextafter igamma igammac")
def of_floats(self: Array, other: Array) -> None:
    need(is_float(combined(self, other)))


@domain("polygamma")
def polygamma(n: int, self: Array) -> None:
    at_least(0, n)


@domain("add.Tensor add.Scalar")
def add(self: Array, other: Operand, alpha: Scalar) -> None:
    dtype = combined(self, other)
    need(dtype == BOOL or not isinstance(alpha, bool))
    need(is_float(dtype) or not isinstance(alpha, float))
    holds(dtype, alpha)


@domain("sub.Tensor sub.Scalar rsub.Scalar")
def subtract(self: Array, other: Operand, alpha: Scalar) -> None:
    need(BOOL not in (promote(self), promote(other), promote(alpha)))
    add(self, other, alpha if alpha == -(2**63) else -alpha)  # negated in 64 bits


@domain("pow.Tensor_Tensor pow.Scalar")
def arithmetic(*operands: Operand) -> DType:
    dtype = combined(*operands)
    need(dtype != BOOL)
    return dtype


@domain("floor_divide remainder.Tensor remainder.Scalar fmod.Tensor fmod.Scalar")
def whole_division(self: Array, other: Operand) -> None:
    dtype = arithmetic(self, other)
    need(is_float(dtype) or self.size == 0 or convert(other, dtype).all())


@domain("div.Tensor_mode div.Scalar_mode")
def division(self: Array, other: Operand, rounding_mode: str | None) -> None:
    need(rounding_mode in (None, "trunc", "floor"))
    combined(self, other)
    if rounding_mode:
        whole_division(self, other)


@domain("pow.Tensor_Scalar")
def power(self: Array, exponent: Scalar) -> None:
    dtype = promote(self, exponent)
    need(is_float(dtype) or exponent >= 0)
    if dtype not in (FLOAT32, FLOAT64):
        holds(dtype, exponent)


@domain("clamp")
def clamp(self: Array, *bounds: Scalar | None) -> None:
    given = [bound for bound in bounds if bound is not None]
    need(given)
    for bound in given:
        holds(arithmetic(self, *given), bound)


@domain("clamp.Tensor")
def clamp_between(self: Array, *bounds: Array | None) -> None:
    """With one bound it is `maximum` or `minimum`, which take bools."""
    given = [bound for bound in bounds if bound is not None]
    need(given)
    (combined if len(given) == 1 else arithmetic)(self, *given)


@domain("masked_fill.Scalar")
def masked_fill(self: Array, mask: Array, value: Scalar) -> None:
    need(mask.dtype == BOOL)
    combined(self, mask)
    holds(self.dtype, value)


@domain("where.self")
def where(condition: Array, self: Array, other: Array) -> None:
    need(condition.dtype in (BOOL, np.uint8))
    combined(condition, self, other)


@domain(
    "bitwise_not bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor",
    "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar",
)
def bits(*operands: Operand) -> None:
    need(not is_float(combined(*operands)))


@domain(
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar",
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar",
)
def shift(*operands: Operand) -> None:
    need(combined(*operands).kind in "iu")


def _factors(self: Array, *factors: Scalar) -> None:
    for factor in factors:
        holds(FLOAT64 if self.dtype == FLOAT64 else FLOAT32, factor)


@domain("leaky_relu elu")
def scaled_activation(self: Array, *factors: Scalar) -> None:
    floats(self)
    _factors(self, *factors)


@domain("logit")
def logit(self: Array, eps: float | None) -> None:
    _factors(self, eps or 0.0)


@domain("gelu")
def gelu(self: Array, approximate: str) -> None:
    floats(self)
    need(approximate in ("none", "tanh"))


@domain("glu")
def glu(self: Array, dim: int) -> None:
    floats(self)
    need(self.ndim > 0 and self.shape[dim_of(self, dim)] % 2 == 0)


@domain("hardtanh")
def hardtanh(self: Array, *bounds: Scalar) -> None:
    """For integers the bounds are first cut to whole numbers."""
    not_bool(self)
    for bound in bounds:
        if is_float(self.dtype):
            holds(self.dtype, bound)
        else:
            limits = np.iinfo(self.dtype)
            need(math.isfinite(bound) and limits.min <= int(bound) <= limits.max)


@domain("native_dropout")
def dropout(input: Array, p: float, *_: object) -> None:
    floats(input)
    need(0 <= p <= 1)


@domain("zeros ones")
def made(size: list[int], dtype: object, layout: str | None, device: str | None, *_: Any) -> None:
    at_least(0, *size)
    on_the_cpu(layout, device)


@domain("empty.memory_format")
def empty(size: list[int], *options: Any) -> None:
    made(size, *options)
    need(options[-1] != "preserve_format")
    format_for(len(size), options[-1])


@domain("rand randn")
def random(size: list[int], dtype: DType | None, *options: Any) -> None:
    made(size, dtype, *options)
    need(dtype is None or is_float(dtype))


@domain("full")
def full(size: list[int], value: Scalar, dtype: DType | None, *options: Any) -> None:
    made(size, dtype, *options)
    holds(promote(value) if dtype is None else dtype, value)


@domain("scalar_tensor")
def scalar_tensor(value: Scalar, dtype: DType | None, *options: Any) -> None:
    full([], value, FLOAT32 if dtype is None else dtype, *options)


@domain("full_like")
def full_like(self: Array, value: Scalar, dtype: DType | None, *options: Any) -> None:
    full([], value, self.dtype if dtype is None else dtype, *options)
    format_for(self.ndim, options[-1])


@domain("fill.Scalar")
def fill(self: Array, value: Scalar) -> None:
    holds(self.dtype, value)


@domain("fill.Tensor")
def fill_from(self: Array, value: Array) -> None:
    need(value.ndim == 0)


@domain("arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar, dtype: DType | None, *options: Any) -> None:
    made([], dtype, *options)
    need(math.isfinite(start) and math.isfinite(end))
    need((step > 0 and end >= start) or (step < 0 and end <= start))
    if dtype is not None and not is_float(dtype):
        need(dtype != BOOL)
        holds(INT64, start)
        holds(INT64, step)
        need(dtype != INT64 or abs(step) >= 1)


@domain("arange")
def arange_from_zero(end: Scalar, *options: Any) -> None:
    arange(0, end, 1, *options)
