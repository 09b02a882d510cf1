"""Random ops that rescale the numbers of the registry's."""

from __future__ import annotations

import math
from typing import Any

from opforge.core import dtypes
from opforge.core.errors import OpError
from opforge.core.tensor import Tensor

from .table import Call, Steps, decomposes, refuse_any


def _working(like: Tensor) -> str:
    return "float64" if like.dtype == "float64" else "float32"


def _as(call: Call, x: Tensor, like: Tensor) -> Any:
    return x if x.dtype == like.dtype else call("_to_copy", x, dtype=like.dtype)


def _require(holds: bool, cause: str) -> None:
    if not holds:
        raise OpError(cause)


@decomposes("rand_like")
def _rand_like(call: Call, self: Tensor, dtype: Any = None) -> Any:
    return call("rand", self.shape, dtype=self.dtype if dtype is None else dtype)


@decomposes("randn_like")
def _randn_like(call: Call, self: Tensor, dtype: Any = None) -> Any:
    return call("randn", self.shape, dtype=self.dtype if dtype is None else dtype)


@decomposes("randint")
def _randint(call: Call, high: int, size: list[int], dtype: Any = None) -> Any:
    return call("randint.low", 0, high, size, dtype=dtype)


@decomposes("randint_like", "randint_like.low_dtype")
def _randint_like(call: Call, self: Tensor, high: int, low: int = 0, dtype: Any = None) -> Any:
    return call("randint.low", low, high, self.shape, dtype=self.dtype if dtype is None else dtype)


@decomposes("bernoulli", "bernoulli.Tensor")
def _bernoulli(call: Call, self: Tensor, p: Tensor | None = None) -> Any:
    chances = self if p is None else p
    drawn = call("rand", self.shape, dtype=_working(chances))
    return _as(call, call("lt.Tensor", drawn, chances), self)


@decomposes("normal_functional")
def _normal_like(call: Call, self: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Any:
    _require(isinstance(std, Tensor) or std >= 0, f"std is {std}, but must be 0 or more")
    t = Steps(call)
    if isinstance(std, Tensor):
        refuse_any(call, t.logical_not(t.ge(std, 0)), "each std must be 0 or more")
    return _as(call, t.add(t.mul(t.randn(self.shape, dtype=_working(self)), std), mean), self)


@decomposes("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
def _normal(call: Call, mean: Any, std: Any = 1.0) -> Any:
    return _normal_like(call, call("add.Tensor", mean, std), mean, std)


@decomposes("normal.float_float")
def _normal_of_size(call: Call, mean: float, std: float, size: list[int], dtype: Any = None) -> Any:
    return _normal_like(call, call("zeros", size, dtype=dtype), mean, std)


@decomposes("log_normal")
def _log_normal(call: Call, self: Tensor, mean: float = 1.0, std: float = 2.0) -> Any:
    wide = Tensor.dense(self.shape, _working(self))
    return _as(call, call("exp", _normal_like(call, wide, mean, std)), self)


@decomposes("uniform")
def _uniform(call: Call, self: Tensor, **ends: float) -> Any:
    """A number that rounds up to the end of the range becomes its start."""
    low, high, t = ends.get("from", 0.0), ends.get("to", 1.0), Steps(call)
    _require(low <= high, f"from is {low}, which is above to, {high}")
    drawn = t.add(t.mul(t.rand(self.shape, dtype=_working(self)), high - low), low)
    drawn = _as(call, drawn, self)
    return t.masked_fill(drawn, t.ge(drawn, high), low)


@decomposes("cauchy")
def _cauchy(call: Call, self: Tensor, median: float = 0.0, sigma: float = 1.0) -> Any:
    _require(sigma > 0, f"sigma is {sigma}, but must be above 0")
    t = Steps(call)
    angle = t.mul(t.sub(t.rand(self.shape, dtype=_working(self)), 0.5), math.pi)
    return _as(call, t.add(t.mul(t.tan(angle), sigma), median), self)


@decomposes("geometric")
def _geometric(call: Call, self: Tensor, p: float) -> Any:
    _require(0 < p < 1, f"p is {p}, but must be between 0 and 1")
    like = self if self.dtype == _working(self) else call("zeros", self.shape)
    return _as(call, call("ceil", call("exponential", like, -math.log1p(-p))), self)


@decomposes("rrelu_with_noise_functional")
def _rrelu(
    call: Call,
    self: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
) -> Any:
    _require(dtypes.is_float(self.dtype), f"self is {self.dtype}, but must be a float")
    t = Steps(call)
    if not training:
        return [t.leaky_relu(self, (lower + upper) / 2), noise]
    slopes = _uniform(call, self, **{"from": lower, "to": upper})
    slopes = t.masked_fill(slopes, t.logical_not(t.le(self, 0)), 1)
    return [t.mul(self, slopes), slopes]
