"""Rounding errors, put into each step of a reference that is written in NumPy or PyTorch.

How far its results then move is how far another correct implementation's may lie from them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opforge.core.arrays import Array, finfo

from ..tensors import is_float


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They move or choose values. So a tie in `round` or `argmax` still has one right answer.
EXACT = _names("""
    _local_scalar_dense _to_copy _unsafe_view abs absolute amax amin aminmax array_split astype
    atleast_1d atleast_2d broadcast_arrays broadcast_to cat ceil clamp clamp_max clamp_min clip
    clone concatenate constant_pad_nd copy copysign copyto cummax cummin detach diag embedding
    empty_like expand_dims fill flip floor fmax fmin full_like gather hardshrink hardtanh heaviside
    hstack index index_select lift_fresh masked_fill masked_select max max_pool2d_with_indices
    maximum min minimum moveaxis nan_to_num neg negative new_empty new_full new_ones new_zeros
    ones_like pad ravel relu repeat reshape rint roll round sgn sign sliding_window_view split
    squeeze stack swapaxes take take_along_axis threshold tile transpose tril triu trunc vstack
    where zero zeros_like
    all any argmax argmin argwhere bucketize count_nonzero digitize eq equal ge greater
    greater_equal gt le less less_equal lt ne nonzero not_equal searchsorted signbit unique
""")
# The order of equal values is open.
RANKING = _names("argpartition argsort kthvalue median mode sort topk")
# Usually computed by way of 1 + something, so that the error is absolute ...
_BESIDE_ONE = _names("""
    _log_softmax arcsinh arctanh asinh atanh binary_cross_entropy binary_cross_entropy_with_logits
    celu elu erf log_sigmoid_forward logaddexp logaddexp2 logsumexp sigmoid soft_margin_loss
    softplus tanh
""")
# ... and then multiplied by the first operand.
_TIMES_BESIDE_ONE = _names("""
    elu_backward gelu gelu_backward log_sigmoid_backward mish mish_backward silu silu_backward
    softplus_backward
""")
# A library may square in a wider dtype, where a kernel need not.
_SQUARING = _names("""
    _cdist_forward _fused_rms_norm _native_batch_norm_legit _pdist_forward _weight_norm_interface
    dist linalg_vector_norm native_batch_norm native_group_norm native_layer_norm norm renorm std
    std_mean var var_mean
""")
# These return a mean and a reciprocal deviation too. A kernel may round that mean.
CENTRING = _names("_native_batch_norm_legit native_batch_norm native_group_norm native_layer_norm")
# By the position of their factors. With an infinite one, the order of the sums decides on NaN.
_PRODUCTS = dict.fromkeys(_names("bmm convolution dot inner matmul mm mv tensordot"), slice(2))
_PRODUCTS |= dict.fromkeys(_names("addmm addmv baddbmm einsum"), slice(1, None))
_ATTENTION = ("_safe_softmax", "_scaled_dot_product_")
# With an index given twice, these have no one right answer.
OVERWRITING = _names("index_copy index_put put scatter")
_POOL = 1 << 17


@functools.cache
def _pool() -> Array:
    """None is near 0, so that few probes are enough, and each crosses a jump or turns from it."""
    rng = np.random.default_rng(0)
    return np.asarray(rng.uniform(0.5, 1, 2 * _POOL) * rng.choice([-1, 1], 2 * _POOL))


@dataclass
class Steps:
    """One run of a reference. With no `error` it is only watched."""

    error: float = 0.0  # relative
    underflow: float = 0.0  # absolute
    working: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.float64))  # for its range
    seed: int = 0
    is_shared: bool = False  # a step's elements all err one way, as equal values would
    names: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)  # the floats that it asked for
    is_opaque: bool = False  # some values went where they could not be followed
    multiplies_infinity: bool = False

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)

    @property
    def has_attention(self) -> bool:
        """Which gives zeros for a row that is wholly masked, where a softmax gives NaN."""
        return any(name.startswith(_ATTENTION) for name in self.names)

    def rounds(self, name: str, operands: Sequence[Any]) -> bool:
        """Is told of each step."""
        self.names.add(name)
        if not self.error:
            factors = slice(3) if name.startswith(_ATTENTION[1]) else _PRODUCTS.get(name, slice(0))
            arrays = (x for x in operands[factors] if hasattr(x, "shape"))
            self.multiplies_infinity |= any(bool((abs(x) == np.inf).any()) for x in arrays)
        return self.error > 0 and name not in EXACT

    def operand(self, name: str, x: Array) -> Array:
        if name not in RANKING or not is_float(x):
            return self._moved(x, 0.0)
        # Zeros, infinities and NaN tie as well.
        end = float(finfo(x.dtype).max if x.itemsize < 8 else finfo(self.working).max) / 4
        ends = np.nan_to_num(x.astype(np.float64), nan=2 * end, posinf=end, neginf=-end)
        return self._moved(ends.astype(x.dtype), float(finfo(self.working).tiny))

    def off_centre(self, x: Array, mean: Array, reciprocal: Array) -> Array:
        """The result of a CENTRING step, had its mean been rounded."""
        gain = np.nan_to_num(np.abs(mean.astype(np.float64) * reciprocal), posinf=0)
        # Those of a group or a channel do not line up with the elements, even at the same rank.
        fits = gain.ndim == x.ndim and all(n in (1, x.shape[d]) for d, n in enumerate(gain.shape))
        gain = gain if fits and gain.size else gain.max(initial=0)
        return self._moved(x, self.error * gain * np.nan_to_num(x.astype(np.float64)) / 2)

    def result(self, name: str, x: Array, first: Array | None) -> Array:
        """`first` is the step's first float operand."""
        absolute: Any = self.underflow * (x != 0) if self.underflow else 0.0
        if name in _BESIDE_ONE:
            absolute = self.error
        elif name in _TIMES_BESIDE_ONE and first is not None and first.shape == x.shape:
            absolute = self.error * np.nan_to_num(np.abs(first.astype(np.float64)), posinf=0)
        elif name in _SQUARING and first is not None and self.may_overflow(first):
            return np.full_like(x, np.nan)
        return self._moved(x, absolute)

    def may_overflow(self, x: Array) -> bool:
        """Whether the sum of its squares may."""
        sizes = np.abs(x[np.isfinite(x)]).astype(np.float64)
        return bool(sizes.max(initial=0) > np.sqrt(float(finfo(self.working).max) / max(x.size, 1)))

    def _moved(self, x: Array, absolute: Any) -> Array:
        if not is_float(x):
            return np.asarray(x * (1 + self.error * self._noise(x.shape))).astype(x.dtype)
        moved = x.astype(np.float64)
        moved *= 1 + self.error * self._noise(x.shape)
        if np.ndim(absolute) or absolute:
            moved += absolute * self._noise(x.shape)
        return moved.astype(self.working, copy=False).astype(x.dtype, copy=False)

    def _noise(self, shape: tuple[int, ...]) -> Array:
        start, count = int(self._rng.integers(_POOL)), math.prod(shape)
        if self.is_shared:
            return np.asarray(_pool()[start])
        if count <= _POOL:
            return _pool()[start : start + count].reshape(shape)
        return np.resize(_pool()[start : start + _POOL - 1], shape)
