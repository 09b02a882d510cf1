"""Times attention beside PyTorch's fused `scaled_dot_product_attention`, on the same call exported.

Exits 1 unless each case is 1.5 times as fast. OPFORGE_THREADS sets the threads of both sides.
"""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import opforge
from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.system.settings import thread_count

WANTED = 1.5


class Attention(torch.nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=self.is_causal)


def best_seconds(call: Callable[[], object], budget: float) -> float:
    time.sleep(0.02)  # for the other side's threads to stop spinning
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def race(dtype: str, shape: tuple[int, ...], is_causal: bool, budget: float) -> tuple[float, float]:
    """Our seconds and PyTorch's."""
    tensors = tuple(torch.randn(shape).to(getattr(torch, dtype)) for _ in range(3))
    arrays = [tensor.float().numpy().astype(NUMPY_DTYPES[dtype]) for tensor in tensors]
    module = Attention(is_causal)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "attention.pt2"
        torch.export.save(torch.export.export(module, tensors), path)
        ours, theirs = partial(opforge.program(path), *arrays), partial(module, *tensors)
        tolerance = 1e-5 if dtype == "float32" else 2e-2
        np.testing.assert_allclose(ours().astype(np.float32), theirs().float(), atol=tolerance)
        return best_seconds(ours, budget), best_seconds(theirs, budget)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 1024, 4096])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--depth", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side of each case")
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    torch.manual_seed(0)
    print(f"{'dtype':10}{'tokens':>7}{'mask':>8}{'opforge, ms':>13}{'PyTorch, ms':>13}{'ratio':>7}")
    ratios = []
    for dtype, tokens, is_causal in itertools.product(
        options.dtypes, options.tokens, (False, True)
    ):
        shape = 1, options.heads, tokens, options.depth
        ours, theirs = race(dtype, shape, is_causal, options.seconds)
        ratios.append(theirs / ours)
        case = f"{dtype:10}{tokens:7}{'causal' if is_causal else 'none':>8}"
        print(f"{case}{ours * 1e3:13.3f}{theirs * 1e3:13.3f}{ratios[-1]:7.2f}", flush=True)
    return min(ratios) < WANTED


if __name__ == "__main__":
    sys.exit(main())
