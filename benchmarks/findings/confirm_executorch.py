"""Confirms what docs/findings.md says of ExecuTorch, without opforge.

    python benchmarks/findings/confirm_executorch.py [WORD...]

Each call is exported to a .pte program in the usual way, and run by `executorch.runtime`. What is
right is PyTorch's answer.
"""

from __future__ import annotations

import functools
import importlib
import logging
import warnings
from collections.abc import Callable
from typing import Any

from confirming import REFUSAL, confirm, outcome, torch

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
exir = importlib.import_module("executorch.exir")
runtime = importlib.import_module("executorch.runtime")

functional, tensor, ones = torch.nn.functional, torch.tensor, torch.ones
NAN = float("nan")
LOWEST = tensor([-(2**31)], dtype=torch.int32)


def exported(function: Callable[..., Any], *inputs: Any) -> tuple[Any, Any]:
    module = torch.nn.Module()
    module.forward = lambda *given: function(*given)
    right = outcome(lambda: function(*inputs))
    if isinstance(right, str):
        right = REFUSAL if right.startswith(REFUSAL) else f"not PyTorch's answer: {right}"
    try:
        program = exir.to_edge(torch.export.export(module, inputs)).to_executorch().buffer
    except Exception as error:
        print(f"export refuses the next one: {str(error).strip().splitlines()[0]:.150}")
        return right, right

    def run() -> Any:
        loaded = runtime.Runtime.get().load_program(program)
        return [result.clone() for result in loaded.load_method("forward").execute(inputs)]

    return outcome(run), right


CALLS: dict[str, tuple[Any, ...]] = {
    "add with alpha": (lambda a, b: torch.add(a, b, alpha=2), tensor([1.0]), tensor([10.0, 20])),
    "remainder of integers": (torch.remainder, tensor([2, -2]), tensor([-7, 7])),
    "remainder by -1": (torch.remainder, LOWEST, tensor([-1]).int()),
    "div by -1": (lambda a, b: torch.div(a, b, rounding_mode="trunc"), LOWEST, tensor([-1]).int()),
    "mm over no terms": (  # whose result takes over the memory of an earlier one
        lambda x, a, b: (a * (x * 7).sum()) @ b + x,
        *(ones(8, 8), ones(8, 0), ones(0, 8)),
    ),
    "max pooling of NaN": (lambda x: functional.max_pool2d(x, (1, 2)), tensor([[[1, NAN]]])),
    "log_softmax of empty rows": (lambda x: x.log_softmax(-1), ones(5, 0)),
    "scatter_add into a 0-d tensor": (
        lambda x, index, source: x.scatter_add(0, index, source),
        *(tensor(0.0), tensor([0, 0]), tensor([1.0, 10])),
    ),
    "layer norm far from zero": (lambda x: functional.layer_norm(x, [2]), tensor([[1000, 1000.1]])),
    "group norm far from zero": (lambda x: functional.group_norm(x, 1), tensor([[1000, 1000.1]])),
    "var in float16": (lambda x: x.var(0), tensor([1.0, -1]).half().repeat(70000)),
    "sum of int32": (lambda x: x.sum(0, dtype=torch.int32), tensor([2**24, 1]).int()),
    "trunc of int64": (lambda x: x.trunc(), tensor([2**63 - 2])),
    "pow of integers": (torch.pow, tensor([3]), tensor([39])),
    "sign of NaN": (torch.sign, tensor([NAN])),
    "amin of an empty batch": (lambda x: x.amin(1), ones(0, 2)),
    "sub of a lower rank": (torch.sub, ones(2, 2), ones(1, 2, 1)),
    "remainder by a number that wraps to 0": (lambda x: x % 2**32, tensor([1]).int()),
    "fmod by 0": (torch.fmod, tensor([7]), tensor([0])),
    "convolution with a bool bias": (
        functional.conv_transpose2d,
        *(ones(1, 1, 2, 2).char(), ones(1, 2, 1, 1).char(), ones(2).bool()),
    ),
}

if __name__ == "__main__":
    confirm({name: functools.partial(exported, *call) for name, call in CALLS.items()})
