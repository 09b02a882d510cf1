"""How far opforge and XNNPACK are from eager PyTorch on quantized pretrained models, and how much
memory opforge keeps for their weights.

    python benchmarks/models/compare_quantized.py FOLDER [resnet50_int8] [smollm2_8da4w]

The first run downloads and quantizes the models, which takes minutes. Later ones use FOLDER.
"""

import argparse
import gc
import mmap
import multiprocessing
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import opforge
from opforge.checker.bench.engines.runtimes import Xnnpack
from opforge.checker.bench.library import Setup
from opforge.core.system.settings import thread_count

MODELS = ("resnet50_int8", "smollm2_8da4w")


def arrays_held_by(root):
    seen, waiting = set(), [root]
    while waiting:
        each = waiting.pop()
        if isinstance(each, np.ndarray):
            yield each
        elif id(each) not in seen and not isinstance(each, type | types.ModuleType):
            seen.add(id(each))
            is_function = isinstance(each, types.FunctionType)  # whose globals lead to everything
            waiting += each.__closure__ or () if is_function else gc.get_referents(each)


def resident_pages(arrays):
    pages = set()
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for low, high in {np.lib.array_utils.byte_bounds(x) for x in arrays if x.size}:
            first, last = low // mmap.PAGESIZE, (high - 1) // mmap.PAGESIZE
            table.seek(8 * first)
            entries = np.frombuffer(table.read(8 * (last - first + 1)), np.uint64)
            pages.update((first + np.flatnonzero(entries >> np.uint64(63))).tolist())
    return pages


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def in_opforge(path, trials):
    """Its results, and the resident bytes of: the arrays that loading fills; those and the pages
    of the file that a run reads; and all that the process grew by."""
    before = resident_bytes()
    net = opforge.program(path)
    arrays = list(arrays_held_by(net))
    filled = resident_pages(x for x in arrays if x.flags.writeable)
    results = [net(*inputs) for inputs in trials]
    grown = resident_bytes() - before
    weights = filled | resident_pages(x for x in arrays if not x.flags.writeable)
    return np.stack(results), [len(filled) * mmap.PAGESIZE, len(weights) * mmap.PAGESIZE, grown]


def in_xnnpack(folder, trials, like):
    engine, forms = Xnnpack(Setup(thread_count())), [(like.shape, like.dtype.name)]
    return np.stack([engine.bind(folder, x, forms, "float32")()[0].copy() for x in trials])


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def compare(folder):
    with np.load(folder / "trials.npz") as saved:
        inputs = {**saved}
    eager, unquantized = inputs.pop("eager"), inputs.pop("float32")
    trials = list(zip(*inputs.values(), strict=True))
    ours, ours_sizes = alone(in_opforge, folder / "model.pt2", trials)
    _, wide_sizes = alone(in_opforge, folder / "float32.pt2", trials[:1])
    theirs = alone(in_xnnpack, folder, trials, eager[0])
    print(f"{folder.name}: distance from eager PyTorch's run of the quantized graph")
    for name, got in {"opforge": ours, "XNNPACK": theirs, "the float32 model": unquantized}.items():
        distance = np.linalg.norm(got - eager) / np.linalg.norm(eager)
        same = got.argmax(-1) == eager.argmax(-1)
        top = f"same top class in {same.sum()} of {same.size}"
        print(f"  {name:<18} {distance:.2e} of its norm; {top}")
    names = "packed weights", "with mapped pages", "process growth"
    for name, narrow, wide in zip(names, ours_sizes, wide_sizes, strict=True):
        beside = f"{wide / 1e6:.1f} MB in float32, {wide / narrow:.2f} times as much"
        print(f"  {name:<18} {narrow / 1e6:.1f} MB; {beside}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    options = parser.parse_args()
    for name in options.models:
        if name not in MODELS:
            parser.error(f"unknown model '{name}'; the models are {', '.join(MODELS)}")
        if not (options.folder / name / "trials.npz").exists():
            import quantize

            quantize.build(name, options.folder / name)
        compare(options.folder / name)


if __name__ == "__main__":
    main()
