"""Times each op of examples/ at 128x768 beside the same formula in eager PyTorch.

Exits 1 unless each is twice as fast. OPFORGE_THREADS sets the threads of both sides.
"""

import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch

import opforge
from opforge.core.system.settings import thread_count

ROWS, WIDTH = 128, 768
WANTED = 2


def rms_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


def swiglu(gate, up):
    return gate / (1 + torch.exp(-gate)) * up


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def capped_attention(q, k, v):
    capped = torch.tanh(torch.bmm(q, k.transpose(1, 2)) / 50.0) * 50.0
    return torch.bmm(torch.softmax(capped, -1), v)


SHAPES = {
    capped_attention: [(12, ROWS, WIDTH // 12)] * 3,
    rms_norm: [(ROWS, WIDTH), (WIDTH,)],
    swiglu: [(ROWS, WIDTH)] * 2,
    rotary: [(ROWS, WIDTH), *[(ROWS, WIDTH // 2)] * 2],
}


def microseconds(call):
    return statistics.median(timeit.repeat(call, number=50, repeat=21)) / 50 * 1e6


def main():
    torch.set_num_threads(thread_count())
    examples = opforge.load(Path(__file__).parents[1] / "examples" / "ops.yaml")
    rng, ratios = np.random.default_rng(0), []
    print(f"{'op':18}{'opforge, us':>12}{'PyTorch, us':>13}{'ratio':>7}")
    for formula, shapes in SHAPES.items():
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        ours = partial(examples.call, formula.__name__, *arrays)
        theirs = partial(formula, *map(torch.from_numpy, arrays))
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-4, atol=1e-4)
        our_time, their_time = microseconds(ours), microseconds(theirs)
        ratios.append(their_time / our_time)
        print(f"{formula.__name__:18}{our_time:12.1f}{their_time:13.1f}{ratios[-1]:7.1f}")
    return min(ratios) < WANTED


if __name__ == "__main__":
    sys.exit(main())
