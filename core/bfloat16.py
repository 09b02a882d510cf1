"""NumPy's bfloat16, imported on first use: ml_dtypes takes longer to load than a whole run."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from .system.forking import delaying_fork


@cache
def _ml_dtypes() -> Any:
    with delaying_fork():
        import ml_dtypes

    return ml_dtypes


def bfloat16() -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(_ml_dtypes().bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def finfo(dtype: Any) -> Any:
    """np.finfo, for bfloat16 too."""
    return (_ml_dtypes() if is_bfloat16(np.dtype(dtype)) else np).finfo(dtype)
