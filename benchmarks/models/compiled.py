"""Models under `torch.compile(backend="opforge")`: the zoo's results, or pretrained models' speed.

    python benchmarks/models/compiled.py zoo [--train] [MODEL ...]
    python benchmarks/models/compiled.py speed FOLDER [--no-inductor] [minilm distilgpt2 resnet50]

`speed` times each model beside `opforge.program` and Inductor, with and without its freezing of
weights. The exported models stay in FOLDER. Both need `transformers`.
"""

import argparse
import copy
import statistics
import sys
import time
import warnings
from pathlib import Path

import export
import torch
import zoo
from torch.utils import _pytree as pytree

import opforge.torch
from opforge.runner.backends import get_backend

ROUNDS, SECONDS = 5, 0.3  # for each way to run a model, in turn


def results_of(module, run, inputs, trains):
    torch.manual_seed(1)
    module.zero_grad()
    with torch.set_grad_enabled(trains):
        results = pytree.tree_leaves(run(*inputs))
    if losses := [(x * torch.randn(x.shape)).sum() for x in results if x.requires_grad]:
        sum(losses).backward()
    return results + [p.grad for p in module.parameters() if p.grad is not None]


def matches(name, trains):
    torch.manual_seed(0)
    torch._dynamo.reset()
    module, example, _, others = (*zoo.ZOO[name](), None, [])[:4]
    twin = copy.deepcopy(module.train(trains))
    fast = torch.compile(module, backend="opforge")
    try:
        for inputs in [example, *others]:
            ours = results_of(module, fast, inputs, trains)
            eager = results_of(twin, twin, inputs, trains)
            torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    except AssertionError as error:
        print(f"{name}: {' '.join(str(error).split())}", flush=True)
        return False
    print(f"{name}: ok", flush=True)
    return True


@torch.no_grad()
def speed(name, folder, with_inductor):
    torch.manual_seed(0)
    module, inputs = export.MODELS[name]()
    if not (path := folder / f"{name}.pt2").exists():
        torch.export.save(torch.export.export(module, inputs), path)
    ways = {"compiled": torch.compile(module, backend="opforge")}
    ways |= {"program": opforge.torch.program(path), "eager": module}
    expected = module(*inputs)
    torch.testing.assert_close(ways["compiled"](*inputs), expected, rtol=1e-3, atol=1e-3)
    for way, freezes in {"inductor": False, "frozen": True}.items() if with_inductor else ():
        ways[way] = torch.compile(copy.deepcopy(module), options={"freezing": freezes})
        with torch._inductor.config.patch(freezing=freezes):  # Dynamo reads it too
            ways[way](*inputs)
    times = {way: [] for way in ways}
    for _ in range(ROUNDS):
        for way, run in ways.items():
            run(*inputs)  # meanwhile, the last one's threads go to sleep
            end = time.perf_counter() + SECONDS
            while (start := time.perf_counter()) < end:
                run(*inputs)
                times[way].append(time.perf_counter() - start)
    medians = (f"{way} {1000 * statistics.median(each):.1f} ms" for way, each in times.items())
    print(f"{name}: {', '.join(medians)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    results, timing = commands.add_parser("zoo"), commands.add_parser("speed")
    results.add_argument("models", nargs="*", default=list(zoo.ZOO))
    results.add_argument("--train", action="store_true", help="compare the gradients too")
    timing.add_argument("folder", type=Path)
    timing.add_argument("models", nargs="*", default=["minilm", "distilgpt2", "resnet50"])
    timing.add_argument("--no-inductor", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.command == "zoo":
        wrong = [name for name in options.models if not matches(name, options.train)]
        sys.exit(f"not matched: {', '.join(wrong)}" if wrong else 0)
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(get_backend("cpu").threads)
    for name in options.models:
        torch._dynamo.reset()
        speed(name, options.folder, not options.no_inductor)


if __name__ == "__main__":
    main()
