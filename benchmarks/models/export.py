"""Exports pretrained models, and saves what eager PyTorch computes for their example inputs.

pip install transformers
python benchmarks/models/export.py FOLDER [--core] [--dtype NAME] [minilm distilgpt2 ...]
opforge run FOLDER/minilm.pt2 --expect FOLDER/minilm.safetensors
"""

import argparse
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file


class Outputs(torch.nn.Module):
    """Returns plain tensors, so that loading the archive needs no class from `transformers`."""

    def __init__(self, model, *fields, **options):
        super().__init__()
        self.model, self.fields, self.options = model.eval(), fields, options

    def pick(self, **inputs):
        results = self.model(**inputs, **self.options)
        picked = tuple(results[field] for field in self.fields)
        return picked if len(picked) > 1 else picked[0]


class Text(Outputs):
    def forward(self, input_ids, attention_mask):
        return self.pick(input_ids=input_ids, attention_mask=attention_mask)


class Image(Outputs):
    def forward(self, pixel_values):
        return self.pick(pixel_values=pixel_values)


def tokens(model, count, padding=0):
    mask = torch.ones(1, count, dtype=torch.int64)
    mask[:, count - padding :] = 0
    return torch.randint(1000, model.config.vocab_size, (1, count)), mask


def pretrained(kind, name):
    """With PyTorch's own ops, and no kernels from the hub."""
    return kind.from_pretrained(name, use_kernels=False)


def minilm():
    model = pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    return Text(model, "last_hidden_state", "pooler_output"), tokens(model, 128, padding=9)


def distilgpt2():
    model = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    return Text(model, "logits", use_cache=False), tokens(model, 64)


def resnet50():
    model = pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50")
    return Image(model, "logits"), (torch.randn(1, 3, 224, 224),)


def smollm2():
    model = pretrained(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    return Text(model, "logits", use_cache=False), tokens(model, 32)


MODELS = {make.__name__: make for make in (minilm, distilgpt2, resnet50, smollm2)}


def export(name, folder, core, dtype):
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    if dtype:
        name, dtype = f"{name}_{dtype}", getattr(torch, dtype)
        module = module.to(dtype)
        inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    with torch.no_grad():
        results = module.eval()(*inputs)
    if isinstance(results, tuple):
        named = {f"out_{number}": result.contiguous() for number, result in enumerate(results)}
    else:
        named = {"out": results.contiguous()}
    save_file(named, folder / f"{name}.safetensors")
    exported = torch.export.export(module, inputs)
    torch.export.save(exported, folder / f"{name}.pt2")
    if core:
        torch.export.save(exported.run_decompositions(), folder / f"{name}_core.pt2")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    usual = ["minilm", "distilgpt2", "resnet50"]
    parser.add_argument("models", nargs="*", default=usual, help=", ".join(MODELS))
    parser.add_argument("--core", action="store_true", help="also save each in Core ATen")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    options = parser.parse_intermixed_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        export(name, options.folder, options.core, options.dtype)


if __name__ == "__main__":
    main()
