"""The words of a command line. A call that is read must also be spelled, and read back."""

from __future__ import annotations

import random
import shlex
from pathlib import Path
from unittest.mock import patch

from opforge import OpError
from opforge.checker.arguments.calls import read_call
from opforge.checker.arguments.spelling import spell_call
from opforge.core.system import memory
from opforge.runner.catalog import load_catalog

from .driver import mutated

QUICK_RUNS = 400

_CATALOG = load_catalog()
_CALLS = [
    shlex.split(line)
    for line in (
        "add.Tensor f16:2x3 @2.5 alpha=-2",
        "aten.mul 'fp16[2, 3]' '@[[1,2,3],[4,nan,-inf]]'",
        "torch.ops.aten.cat.default '[2x3, i64:1x3@[1,2,3]]' dim=0",
        "split_with_sizes_copy 2x3 1,2 dim=1 out=2x4,2x2",
        "index 2x5 '[none, i64@[0,2]]'",
        "embedding 7x2 i32:5",
        "empty 'torch.Size([2, 3])' dtype=torch.float16 memory_format=None",
        "gelu 'f32[]' approximate=tanh",
        "sum bf16:2X3 '(0, -1)' True",
        "upsample_nearest2d.vec 1x1x2x2 none 2,1.5",
        "_conj_physical c64@1-2j,3",
        "repeat_interleave i64:3",
        "rand 3 seed=7",
        "neg absent.npz:name",
    )
]
_WORDS = (
    *"[](),@:=x.-+_ '\"\n\0~/j\N{MULTIPLICATION SIGN}\N{SUPERSCRIPT TWO}\udc80",
    *("none", "true", "nan", "inf", "1e999", "1e39", "0", "1", "-1", "300", "\u0663", "1__0"),
    *("bool", "u8", "i64", "f64", "bf16", "c128", "half", "torch", "x.npy", "self", "out"),
    *(str(2**31), str(2**63 - 1), str(2**63), "9" * 5000),
)


def probe(rng: random.Random, folder: Path) -> None:
    name, *words = rng.choice(_CALLS)
    if rng.random() < 0.2:
        name = rng.choice(_CATALOG.names)
    if rng.random() < 0.2:
        words.insert(rng.randint(0, len(words)), rng.choice(rng.choice(_CALLS)))
    words = [name, *words]
    for _ in range(rng.randint(0, 2)):
        at = rng.randrange(len(words))
        words[at] = mutated(rng, words[at], _WORDS)
    # As on a very small machine, so that no time goes into generating large tensors.
    with patch.multiple(memory, _ALWAYS_FITS=0, _limits=lambda: [(1 << 20, "")]):
        op, arguments = read_call(_CATALOG, words[0], words[1:], 0, copies=1)
    op.plan(arguments)
    spelled = spell_call(op, arguments)
    try:
        again = read_call(_CATALOG, op.schema.name, spelled, 0)
    except OpError as error:
        raise AssertionError(f"{words} is spelled as {spelled}, which is refused") from error
    assert spell_call(*again) == spelled, words
