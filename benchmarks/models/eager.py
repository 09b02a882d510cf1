"""The pretrained modules themselves, as peers for the archives that export.py writes.

    opforge bench FOLDER/minilm.pt2 --threads 1,2 --impl benchmarks/models/eager.py:minilm

The first call loads the module, so its time to load is not reported.
"""

import functools

import export
import torch


@functools.cache
def module(name):
    return export.MODELS[name]()[0].eval()


def run(name, *arrays):
    loaded = module(name)
    with torch.inference_mode():
        return loaded(*map(torch.from_numpy, arrays))


minilm = functools.partial(run, "minilm")
distilgpt2 = functools.partial(run, "distilgpt2")
resnet50 = functools.partial(run, "resnet50")
