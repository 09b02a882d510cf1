"""The reader of `.ops` files, and the folds after it."""

from __future__ import annotations

import random
from pathlib import Path

from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import read_program
from opforge.runner.passes.fold import fold

from .driver import mutated

QUICK_RUNS = 200

_CATALOG = load_catalog()
_OPS = [name.partition("::")[2] for name in _CATALOG.names]
_STEPS = (
    "x = add.Tensor(x, y, alpha=2)",
    "y = broadcast_to(y, [-1, -1])",
    "a, b = split_with_sizes_copy(x, [1, 2], dim=1)",
    "x = cat([*split_with_sizes_copy(x, [2, 1], 1)], -1)",
    "y = torch.ops.aten.neg.default(mul(full(x.shape, -inf, dtype=x.dtype), y))",
    "unused = empty.memory_format([0, 4], dtype=torch.float16)",
    "x = gelu(x, approximate='tanh')  # a comment",
    "y = index_select(y, 0, i)",
    "x = native_layer_norm(x, [3], None, None, 1e-5)[0]",
)
_VALUES = (
    *("x", "y", "i", "s", "[x, y]", "[None, i]", "x.shape", "None", "True", "f16", "c64", "'cpu'"),
    *("0", "1", "-1", "2", "0.5", "nan", "1e999", "[]", "[0]", "[1, 0]", "[2, 3]", "[-1]"),
    *(str(2**31), str(2**63 - 1), str(-(2**63)), f"[{2**62}, 4]", "'\\ud800'"),
)
_WORDS = (
    *_VALUES,
    *"()[],.*=:#'\"\\\n\t\0-",
    "return",
    "def",
    "lambda",
    "**",
    "->",
    "é",
    "9" * 5000,
)


def _step(rng: random.Random) -> str:
    if rng.random() < 0.7:
        return rng.choice(_STEPS)
    op = _CATALOG.op(rng.choice(_OPS))
    words = [f"{param.name}={rng.choice(_VALUES)}" for param in op.schema.params]
    return f"y = {op.schema.short_name}({', '.join(words[: rng.randint(0, 9)])})"


def probe(rng: random.Random, folder: Path) -> None:
    steps = "".join(f"    {_step(rng)}\n" for _ in range(rng.randint(1, 4)))
    text = f"def main(x: f32[2, 3], y: f32[2, 3], i: i64[2], s: f16[]):\n{steps}    return x, y\n"
    path = folder / "fuzzed.ops"
    path.write_text(mutated(rng, text, _WORDS), encoding="utf-8")
    fold(read_program(path, _CATALOG), _CATALOG)
