"""Runs one target under atheris (`pip install atheris`), from the benchmarks folder:

    python -m fuzz.driver registry --seconds 600
    python -m fuzz.driver registry --replay crash-1f2e...

The fuzzer's bytes make the target's random choices, so coverage steers its generator.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import random
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

Probe = Callable[[random.Random, Path], object]

TARGETS = sorted({path.stem for path in Path(__file__).parent.glob("[!_]*.py")} - {"driver"})
HANG_SECONDS = 10
_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)


class Steered(random.Random):
    """Takes its choices from bytes. Once they run out, every choice is the first one."""

    def __init__(self, data: bytes) -> None:
        super().__init__(0)
        self._stream = io.BytesIO(data)

    def getrandbits(self, k: int, /) -> int:
        return int.from_bytes(self._stream.read((k + 7) // 8), "little") % (1 << k)

    def random(self) -> float:
        return self.getrandbits(16) / (1 << 16)


def mutated(rng: random.Random, text: str, words: Sequence[str], most: int = 3) -> str:
    """`text` after up to `most` edits of its tokens. New ones come from `words`, or are noise."""
    tokens = _TOKEN.findall(text) or [""]
    for _ in range(rng.randint(0, most)):
        at = rng.randrange(len(tokens))
        match rng.choice(["replace"] * 3 + ["insert", "borrow", "drop", "repeat", "noise"]):
            case "replace":
                tokens[at] = rng.choice(words)
            case "insert":
                tokens.insert(at, rng.choice(words))
            case "borrow":
                tokens[at] = rng.choice(tokens)
            case "drop":
                tokens[at : at + rng.randint(1, 4)] = [""]
            case "repeat":
                tokens[at:at] = tokens[at : at + rng.randint(1, 4)] * rng.choice([1, 20, 300])
            case "noise":
                tokens[at] = rng.randbytes(rng.randint(1, 4)).decode(errors="replace")
    return "".join(tokens)


def is_accepted(probe: Probe, rng: random.Random, folder: Path) -> bool:
    from opforge import BadInput, Unsupported  # only now, so that atheris can instrument it

    try:
        probe(rng, folder)
    except (BadInput, Unsupported):
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Fuzzes one of our parsers.")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--corpus", type=Path, help="a folder that keeps inputs between runs")
    parser.add_argument("--replay", type=Path, help="run one saved input, with no atheris")
    options = parser.parse_args()
    instrumented: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if not options.replay:
        import atheris

        instrumented = atheris.instrument_imports(include=["opforge"])
    with instrumented:
        probe = importlib.import_module(f"fuzz.{options.target}").probe
    with tempfile.TemporaryDirectory(prefix="opforge-fuzz-") as scratch:
        if options.replay:
            probe(Steered(options.replay.read_bytes()), Path(scratch))
            return
        corpus = options.corpus or Path(scratch, "corpus")
        corpus.mkdir(exist_ok=True)
        for seed in range(100):  # libFuzzer's own first inputs are too short to choose much
            (corpus / f"seed-{seed}").write_bytes(random.Random(seed).randbytes(256))
        limits = [f"-max_total_time={options.seconds}", f"-timeout={HANG_SECONDS}", "-max_len=1024"]

        def attempt(data: bytes) -> None:
            is_accepted(probe, Steered(data), Path(scratch))

        atheris.Setup([sys.argv[0], str(corpus), *limits], attempt)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
