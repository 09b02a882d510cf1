"""Quantizes pretrained models, and saves each for opforge and XNNPACK with eager PyTorch's results.

compare_quantized.py calls this for what its folder lacks. It needs `transformers` and the
`executorch` extra.
"""

import export
import numpy as np
import torch
import transformers
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.utils import unwrap_tensor_subclass

from opforge.checker.bench.engines import converter
from opforge.checker.bench.subject import Subject

CALIBRATION_IMAGES, IMAGES, TOKENS = 4, 8, 128
PROMPT = """
A lighthouse keeper has three duties. She lights the lamp at dusk, she winds the clockwork
that turns the lens, and she writes the weather in a book. One winter the supply boat is two weeks
late, and the oil runs low. She can burn the lamp at half strength all night, or at full strength
for only the hours when the fishing fleet comes home. The harbour master has left no orders, the
telegraph is down, and a storm is building in the west. Explain which she should choose, what she
ought to record in the book, and how she might warn the ships that do not belong to the fleet. Then
list the supplies that she should ask for when the boat arrives, with the most urgent first."""


def image():
    """Noise with as much contrast at each scale, as a photograph has."""
    layers = [torch.randn(1, 3, side, side) for side in (3, 7, 14, 28, 56, 112)]
    grown = (torch.nn.functional.interpolate(x, 224, mode="bicubic") for x in layers)
    return (sum(grown) / len(layers) ** 0.5).clamp(-2, 2.5)


def resnet50_int8():
    """The float32 module, its inputs for each trial, and the function that quantizes it."""

    def quantized(module):
        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
        quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
        traced = torch.export.export(module, (image(),)).module(check_guards=False)
        observed = prepare_pt2e(traced, quantizer)
        for _ in range(CALIBRATION_IMAGES):
            observed(image())
        return convert_pt2e(observed)

    return export.resnet50()[0], [(image(),) for _ in range(IMAGES)], quantized


def smollm2_8da4w():
    def quantized(module):
        groups = ao.PerGroup(32)
        table = ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=groups)
        ao.quantize_(module, table, lambda part, _: isinstance(part, torch.nn.Embedding))
        layers = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, groups)
        ao.quantize_(module, layers)
        return tied(unwrap_tensor_subclass(module))

    module = export.smollm2()[0].float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(module.model.name_or_path)
    ids = torch.tensor([tokenizer(" ".join(PROMPT.split())).input_ids[:TOKENS]])
    assert ids.shape == (1, TOKENS)
    return module, [(ids, torch.ones_like(ids))], quantized


def tied(module):
    """The embedding and the last layer share their weights again, as they do in float32."""
    parts = module.model.get_input_embeddings(), module.model.get_output_embeddings()
    first, last = (part.parametrizations.weight for part in parts)
    for name, tensor in first.named_parameters():
        assert torch.equal(tensor, getattr(last, name))
        setattr(last, name, tensor)
    return module


@torch.no_grad()
def build(name, folder):
    torch.manual_seed(0)
    module, trials, quantized = {"resnet50_int8": resnet50_int8, "smollm2_8da4w": smollm2_8da4w}[
        name
    ]()

    def saved(module, file):
        torch.export.save(torch.export.export(module, trials[0]), folder / file)
        return np.stack([module(*inputs).numpy() for inputs in trials])

    folder.mkdir(parents=True, exist_ok=True)
    results = {"float32": saved(module.eval(), "float32.pt2")}
    results["eager"] = saved(module := quantized(module), "model.pt2")
    subject = Subject(folder / "model.pt2", 0, {}, frozenset())
    subject.inputs.update(subject.model(None).examples())
    converter.convert("pte", subject, None, folder)
    inputs = (np.stack(each) for each in zip(*trials, strict=True))
    np.savez(folder / "trials.npz", *inputs, **results)  # last, as it marks the folder as whole
