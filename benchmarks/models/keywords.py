"""Exports an int8 keyword-spotting network as C, and runs it on a Cortex-M4 under qemu.

    python benchmarks/models/keywords.py [FOLDER]

The network is the DS-CNN of MLPerf Tiny, with seeded random weights, quantized by PT2E. It needs
the `executorch` extra, and Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opforge

sys.path.insert(0, str(Path(__file__).parent.parent))
from export_matrix import BOARD, CORTEX_M4, ON_BOARD, SMALL, run

MOST_CODE_BYTES, MOST_OVER_THE_PEAK = 25_000, 0.1
FEATURES, CHANNELS, WORDS = (1, 1, 49, 10), 64, 12
ALONE = """
#include "kws.h"
void *arena;
float *x, *y;
void _start(void) { kws_init(arena), kws_run(arena, x, y); }
"""
ON_THE_BOARD = """
#include <stdio.h>
#include "kws.h"
static _Alignas(64) unsigned char arena[KWS_ARENA_BYTES];
static const float x[] = {%s};
int main(void) {
    float y[%d];
    if (kws_init(arena) || kws_run(arena, x, y)) return 1;
    for (unsigned i = 0; i < sizeof y / sizeof *y; i++) printf("%%.9g\\n", (double)y[i]);
}
"""


def network():
    def layer(*args, **options):
        return [nn.Conv2d(*args, **options), nn.BatchNorm2d(CHANNELS), nn.ReLU()]

    layers = layer(1, CHANNELS, (10, 4), stride=2, padding=(5, 1))
    for _ in range(4):
        layers += layer(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS)
        layers += layer(CHANNELS, CHANNELS, 1)
    module = nn.Sequential(*layers, nn.AvgPool2d((25, 5)), nn.Flatten(), nn.Linear(CHANNELS, WORDS))
    for norm in (each for each in layers if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1  # or the signal would fade from layer to layer
    module(torch.randn(8, *FEATURES[1:]))
    return module.eval()


@torch.no_grad()
def save(path):
    """Gives an input that is not the archive's example, and eager PyTorch's result for it."""
    torch.manual_seed(0)
    example, other = torch.randn(2, *FEATURES)
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    traced = torch.export.export(network(), (example,)).module(check_guards=False)
    observed = prepare_pt2e(traced, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    observed(example), observed(other)
    quantized = convert_pt2e(observed)
    torch.export.save(torch.export.export(quantized, (example.clone(),)).run_decompositions(), path)
    return other, quantized(other)


def figure(pattern, path):
    return int(re.search(pattern, path.read_text())[1].replace(",", ""))


def main(work):
    with warnings.catch_warnings(action="ignore"):
        x, expected = save(work / "kws.pt2")
    source = opforge.export(work / "kws.pt2", to="c", output=work / "kws").folder
    compiler = [*f"arm-none-eabi-gcc {CORTEX_M4} {SMALL}".split(), f"-I{source / 'include'}"]
    library = work / "kws.o"
    sources = sorted(source.glob("src/**/*.c"))
    linking = ["-r", "-nostdlib", "-Wl,--no-gc-sections,--unique"]
    run(*compiler, "-fno-strict-aliasing", "-fno-math-errno", *linking, *sources, "-o", library)

    def linked(name, *words):
        run(*compiler, *words, library, "-lm", "-o", work / name)
        return work / name

    (work / "alone.c").write_text(ALONE)
    alone = linked("alone", "--specs=nano.specs", "-nostartfiles", work / "alone.c")
    weights = figure(r"WEIGHTS_BYTES (\d+)", source / "include/kws.h")
    code = sum(map(int, run("size", alone).splitlines()[1].split()[:2])) - weights
    arena = figure(r"ARENA_BYTES (\d+)", source / "include/kws.h")
    peak = figure(r"alive at one step is ([\d,]+)", source / "README.md")
    print(f"bytes of code: {code}; weights: {weights}; arena: {arena}; alive at once: {peak}")

    board = BOARD.split(";")
    start = [*ON_BOARD.split(), "-Wl,--no-gc-sections"]  # nothing refers to the vector table
    print(run(*board, linked("selftest", *start, *source.glob("test/*.c"))), end="")
    (work / "main.c").write_text(ON_THE_BOARD % (", ".join(map(str, x.flatten().tolist())), WORDS))
    printed = run(*board, linked("main", *start, work / "main.c"))
    got = torch.tensor([[*map(float, printed.split())]])
    error = ((got - expected).abs().max() / expected.abs().max()).item()
    print(f"its largest difference from PyTorch is {error:.2%} of the largest result")
    # The results are levels, of which there are 256, so a close call moves one by up to 1.6%.
    return error > 0.02 or code >= MOST_CODE_BYTES or arena > (1 + MOST_OVER_THE_PEAK) * peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        work = Path(sys.argv[1] if sys.argv[1:] else folder)
        work.mkdir(parents=True, exist_ok=True)
        sys.exit(int(main(work)))
