"""Checks correct kernels that round otherwise than ours. Any failure is a false alarm.

    python benchmarks/false_alarms.py [SEEDS]

The kernels are PyTorch's public functions, wrapped as a user would, and the ops of examples/
spelled out in PyTorch, which rounds 16-bit floats at each step. For each op, dtype and seed:

    opforge check _softmax --impl benchmarks/false_alarms.py:softmax --dtype bf16 --valid-only
"""

from __future__ import annotations

import importlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opforge.checker.adapters import load_impl
from opforge.checker.adapters.torch_calls import as_torch
from opforge.checker.findings import Finding, Status
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.verdict.trial import Case, Generated, Trial, case_of
from opforge.core.torch_tensors import as_array
from opforge.runner.catalog import load_catalog

torch = importlib.import_module("torch")
functional = torch.nn.functional
# With more, each rounds its share of a 16-bit sum to 16 bits: a fault, in docs/findings.md.
torch.set_num_threads(1)

EXAMPLES = Path(__file__).parents[1] / "examples" / "ops.yaml"
DTYPES = ("float32", "float16", "bfloat16")
WRAPPERS = {
    "_softmax": "softmax",
    "sum.dim_IntList": "total",
    "add.Tensor": "add",
    "avg_pool2d": "avg_pool",
    "max_pool2d_with_indices": "max_pool",
    "_adaptive_avg_pool2d": "adaptive_pool",
    "acme::rms_norm": "rms_norm",
    "acme::swiglu": "swiglu",
    "acme::rotary": "rotary",
}


def tensor(x: Any) -> Any:
    return as_torch(torch, x.copy())


def array(x: Any) -> Any:
    return as_array(x)


def softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return array(torch.softmax(tensor(x), dim))


def total(x: Any, dim: Any, keepdim: bool, *, dtype: Any) -> Any:
    return array(torch.sum(tensor(x), dim, keepdim, dtype=dtype and getattr(torch, dtype.name)))


def add(a: Any, b: Any, *, alpha: float) -> Any:
    return array(torch.add(tensor(a), tensor(b), alpha=alpha))


def avg_pool(x: Any, *options: Any) -> Any:
    return array(functional.avg_pool2d(tensor(x), *options))


def max_pool(x: Any, *options: Any) -> Any:
    return [*map(array, functional.max_pool2d(tensor(x), *options, return_indices=True))]


def adaptive_pool(x: Any, size: list[int]) -> Any:
    return array(functional.adaptive_avg_pool2d(tensor(x), size))


def promoted(*arrays: Any) -> list[Any]:
    first, *rest = tensors = [*map(tensor, arrays)]
    dtype = torch.result_type(first, rest[0])
    dtype = torch.promote_types(dtype, rest[1].dtype) if rest[1:] else dtype
    return [each.to(dtype) for each in tensors]


def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    """As Llama does it: the statistics in float32, and a rounding before the weight."""
    x, weight = promoted(x, weight)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normalized = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return array(normalized.to(x.dtype) * weight)


def swiglu(gate: Any, up: Any) -> Any:
    gate, up = promoted(gate, up)
    return array(gate * torch.sigmoid(gate) * up)


def rotary(x: Any, cos: Any, sin: Any) -> Any:
    x, cos, sin = promoted(x, cos, sin)
    first, second = x.tensor_split(2, -1)
    return array(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def findings(name: str, seed: int, dtype: str) -> Iterator[Finding]:
    """In this process, so that PyTorch is loaded once."""
    op, trial = load_catalog(EXAMPLES).op(name), Trial(load_impl(f"{__file__}:{WRAPPERS[name]}"))
    for index in range(DEFAULT_COUNT):
        case = case_of(op, Generated(seed, index, True, dtype), external=True)
        yield trial.attempt(op, case) if isinstance(case, Case) else case


def main(seeds: int) -> bool:
    failed = False
    for name in WRAPPERS:
        for dtype in DTYPES:
            counts: Counter[Status] = Counter()
            for seed in range(seeds):
                for index, finding in enumerate(findings(name, seed, dtype)):
                    counts[finding.status] += 1
                    if finding.failed:
                        call = f"{name} --dtype {dtype} --seed {seed} --only {index}"
                        print(f"FAIL {call}: {finding.text}")
                        failed = True
            print(f"{name}, {dtype}: {', '.join(f'{n} {status}' for status, n in counts.items())}")
    return failed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 20))
