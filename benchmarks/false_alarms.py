"""Checks correct kernels that add in another order than ours. Any failure is a false alarm.

    python benchmarks/false_alarms.py [SEEDS]

The kernels are PyTorch's public functions, wrapped as a user would. For each op and seed, this is

    opforge check _softmax --impl benchmarks/false_alarms.py:softmax --dtype f32 --valid-only
"""

from __future__ import annotations

import importlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from opforge.runner.catalog import load_catalog
from opforge.runner.checking.check import DEFAULT_COUNT
from opforge.runner.checking.findings import Finding, Status
from opforge.runner.checking.trial import Case, Drawn, Trial, case_of
from opforge.runner.peers import load_peer

torch = importlib.import_module("torch")
functional = torch.nn.functional

WRAPPERS = {
    "_softmax": "softmax",
    "sum.dim_IntList": "total",
    "add.Tensor": "add",
    "avg_pool2d": "avg_pool",
    "max_pool2d_with_indices": "max_pool",
    "_adaptive_avg_pool2d": "adaptive_pool",
}


def tensor(x: Any) -> Any:
    return torch.from_numpy(x.copy())


def softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return torch.softmax(tensor(x), dim)


def total(x: Any, dim: Any, keepdim: bool, *, dtype: Any) -> Any:
    out = torch.sum(tensor(x), dim, keepdim, dtype=dtype and getattr(torch, dtype.name))
    return out.float().numpy().astype(dtype) if out.dtype == torch.bfloat16 else out


def add(a: Any, b: Any, *, alpha: float) -> Any:
    return torch.add(tensor(a), tensor(b), alpha=alpha)


def avg_pool(x: Any, *options: Any) -> Any:
    return functional.avg_pool2d(tensor(x), *options)


def max_pool(x: Any, *options: Any) -> Any:
    return functional.max_pool2d(tensor(x), *options, return_indices=True)


def adaptive_pool(x: Any, size: list[int]) -> Any:
    return functional.adaptive_avg_pool2d(tensor(x), size)


def findings(name: str, seed: int) -> Iterator[Finding]:
    """In this process, so that PyTorch is loaded once."""
    op, trial = load_catalog().op(name), Trial(load_peer(f"{__file__}:{WRAPPERS[name]}"))
    for index in range(DEFAULT_COUNT):
        case = case_of(op, Drawn(seed, index, True, "float32"), foreign=True)
        yield trial.attempt(op, case) if isinstance(case, Case) else case


def main(seeds: int) -> bool:
    failed = False
    for name in WRAPPERS:
        counts: Counter[Status] = Counter()
        for seed in range(seeds):
            for index, finding in enumerate(findings(name, seed)):
                counts[finding.status] += 1
                if finding.failed:
                    print(f"FAIL {name} --seed {seed} --only {index}: {finding.text}")
                    failed = True
        print(f"{name}: {', '.join(f'{count} {status}' for status, count in counts.items())}")
    return failed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 20))
