"""Tiny models of many kinds with random weights, each exported plainly and compared with PyTorch.

    python benchmarks/models/zoo.py FOLDER [--backend NAME,...] [--dtype NAME,...] [MODEL ...]

A backend must match the reference, and eager PyTorch's results as `--expect` checks them. Zeros and
results 10% too small must not. The archives and eager results stay in FOLDER, and are used again.
It needs `transformers`.
"""

import argparse
import itertools
import pickle
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import opforge
from opforge.checker.verdict.model.results import compare_results
from opforge.core.arrays import NUMPY_DTYPES

ZOO = {}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {**SMALL, "hidden_size": 16, "vocab_size": 50}
IMAGE = {**SMALL, "hidden_size": 16, "image_size": 16, "patch_size": 8}


def model(build):
    """`build` gives a module and its example arguments; then, if any dims are dynamic, those, and
    other arguments to try."""
    ZOO[build.__name__] = build
    return build


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def hub(kind, config, call=lambda net, x: net(x)[0], **options):
    import transformers

    net = getattr(transformers, kind)(getattr(transformers, f"{config}Config")(**options))
    return Function(call, net)


def ids(*shape):
    return torch.randint(3, 50, shape)


def padded(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length - 2 :] = 0
    return ids(batch, length), mask


def masked(net, tokens, mask):
    return net(tokens, attention_mask=mask)[0]


def uncached(net, tokens, mask):
    return net(tokens, attention_mask=mask, use_cache=False)[0]


def any_length(net):
    dims = {0: Dim.AUTO, 1: Dim.AUTO}
    return net, padded(2, 7), ((dims, dims),), [padded(3, 12), padded(1, 5)]


@model
def bert():
    return any_length(hub("BertModel", "Bert", masked, **TEXT))


@model
def roberta():
    return hub("RobertaForSequenceClassification", "Roberta", masked, **TEXT), padded(2, 7)


@model
def gpt2():
    return any_length(hub("GPT2LMHeadModel", "GPT2", uncached, **TEXT))


@model
def llama():
    return any_length(hub("LlamaForCausalLM", "Llama", uncached, **TEXT, num_key_value_heads=1))


@model
def llama_with_cache():
    return hub("LlamaForCausalLM", "Llama", **TEXT, num_key_value_heads=1), (ids(1, 6),)


@model
def t5():
    def call(net, tokens, mask):
        return net(tokens, mask, decoder_input_ids=tokens[:, :3], use_cache=False)[0]

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return hub("T5Model", "T5", call, **sizes, vocab_size=50), padded(2, 7)


@model
def vit():
    return hub("ViTForImageClassification", "ViT", **IMAGE), (torch.randn(2, 3, 16, 16),)


@model
def dinov2():
    return hub("Dinov2Model", "Dinov2", **IMAGE), (torch.randn(1, 3, 32, 24),)


@model
def swin():
    sizes = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2}
    return hub("SwinModel", "Swin", image_size=16, patch_size=2, **sizes), (
        torch.randn(1, 3, 16, 16),
    )


@model
def convnext():
    net = hub("ConvNextModel", "ConvNext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return net, (torch.randn(1, 3, 32, 32),)


@model
def whisper():
    def call(net, sound, tokens):
        return net(sound, decoder_input_ids=tokens, use_cache=False)[0]

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    options = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()}
    options |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0}
    return hub("WhisperModel", "Whisper", call, **options), (torch.randn(1, 8, 20), ids(1, 4))


@model
def wav2vec2():
    features = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
    return hub("Wav2Vec2Model", "Wav2Vec2", **TEXT, **features), (torch.randn(1, 200),)


@model
def mobilenet():
    def call(block, excite, head, x):
        y = block(x)
        return head(y * excite(y))

    block = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish(inplace=True)]
    block += [nn.Conv2d(8, 8, 5, padding="same", groups=8), nn.ReLU6(inplace=True)]
    excite = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.SiLU(), nn.Hardsigmoid()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2, True), nn.Linear(8, 5)]
    net = Function(call, *(nn.Sequential(*layers) for layers in (block, excite, head)))
    last = torch.channels_last
    return net.to(memory_format=last), (torch.randn(2, 3, 16, 16).to(memory_format=last),)


@model
def unet():
    def call(down, middle, up, x):
        skip = down(x)
        deep = F.interpolate(middle(skip), size=skip.shape[2:], mode="bilinear")
        return up(torch.cat([skip, deep], 1))

    down = [
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.InstanceNorm2d(4),
        nn.PReLU(4),
    ]
    middle = [nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 3, 2), nn.GroupNorm(2, 4), nn.Mish()]
    up = [nn.Conv2d(8, 8, 1), nn.PixelShuffle(2), nn.Upsample(scale_factor=2), nn.Softplus()]
    net = Function(call, *(nn.Sequential(*layers) for layers in (down, middle, up)))
    dims = dict.fromkeys((0, 2, 3), Dim.AUTO)
    return net, (torch.randn(2, 3, 8, 12),), ((dims,),), [(torch.randn(1, 3, 11, 6),)]


@model
def recurrent():
    def call(lstm, gru, rnn, x):
        y, state = lstm(x)
        return rnn(gru(y)[0]), state

    lstm = nn.LSTM(4, 3, batch_first=True, bidirectional=True)
    return Function(call, lstm, nn.GRU(6, 4), nn.RNN(4, 2)), (torch.randn(2, 3, 4),)


@model
def encoder_decoder():
    def call(net, x, y):
        causal = nn.Transformer.generate_square_subsequent_mask(y.shape[0], dtype=y.dtype)
        return net(x, y, tgt_mask=causal, tgt_is_causal=True, src_key_padding_mask=x[..., 0].T > 1)

    return Function(call, nn.Transformer(8, 2, 1, 1, 16)), (
        torch.randn(5, 2, 8),
        torch.randn(3, 2, 8),
    )


@model
def video():
    def call(net, x):
        y = net(x)
        grown = F.interpolate(y, scale_factor=2, mode="trilinear")
        return F.adaptive_avg_pool3d(grown, (2, 3, 2)), F.adaptive_max_pool2d(y[:, 0], 2)

    layers = [nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.MaxPool3d(2), nn.AvgPool3d(2, 1)]
    return Function(call, nn.Sequential(*layers)), (torch.randn(1, 2, 6, 10, 10),)


@model
def sound():
    layers = [nn.Conv1d(2, 4, 3, dilation=2), nn.BatchNorm1d(4), nn.GLU(1), nn.MaxPool1d(2)]
    layers += [nn.ConvTranspose1d(2, 2, 4, 2), nn.AvgPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(4)]
    layers += [nn.Upsample(scale_factor=2, mode="linear"), nn.LocalResponseNorm(2), nn.RMSNorm(8)]
    return nn.Sequential(*layers), (torch.randn(2, 2, 24),)


@model
def experts():
    def call(gate, bag, x, tokens):
        weights, chosen = gate(x).softmax(-1).topk(2)
        mix = torch.einsum("bk,bke->be", weights, F.one_hot(chosen, 4).to(x.dtype))
        total = x.new_zeros(4, 6).index_add_(0, chosen[:, 0], x)
        ranked = mix.sort(descending=True, stable=True)
        return tuple(ranked), total, F.normalize(bag(tokens)), F.cross_entropy(mix, chosen[:, 1])

    return Function(call, nn.Linear(6, 4), nn.EmbeddingBag(50, 3)), (torch.randn(5, 6), ids(5, 3))


@model
def patches():
    def call(x):
        folded = F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1)
        grid = F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=False)
        sampled = F.grid_sample(x, grid, align_corners=False)
        small = F.interpolate(x, size=(3, 4), mode="bicubic")
        rows = x.flatten(2)
        others = x.logsumexp(1), x.std(2), x.triu(1), torch.cdist(rows, rows + 1), x.argsort(1)
        return (
            folded,
            sampled,
            small,
            x.repeat_interleave(2, 1),
            F.pad(x, [1] * 4, "circular"),
            others,
        )

    return Function(call), (torch.randn(1, 2, 6, 6),)


def arrays(tensors):
    """Through float64, as PyTorch gives NumPy no bfloat16."""
    return [
        x.double().numpy().astype(NUMPY_DTYPES[str(x.dtype).removeprefix("torch.")])
        for x in pytree.tree_leaves(tensors)
    ]


@torch.no_grad()
def export(name, dtype, path):
    torch.manual_seed(0)
    module, example, dynamic, others = (*ZOO[name](), None, [])[:4]
    module = module.eval().to(dtype)
    calls = [
        tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
        for inputs in [example, *others]
    ]
    trials = [(arrays(inputs), arrays(module(*inputs))) for inputs in calls]
    torch.export.save(torch.export.export(module, calls[0], dynamic_shapes=dynamic), path)
    path.with_suffix(".pickle").write_bytes(pickle.dumps(trials))


def spoiled(results):
    """Each float result in turn, as zeros and 10% too small."""
    for (at, result), factor in itertools.product(enumerate(results), (0, 0.9)):
        if result.dtype.kind not in "biu":
            wrong = (factor * result.astype(float)).astype(result.dtype)
            yield f"{factor} times result {at}", [*results[:at], wrong, *results[at + 1 :]]


def faults(net, inputs, eager):
    """Of the backend, or of the verdicts."""
    shapes = {name: x.shape for name, x in zip(net.model.sizes.forms, inputs, strict=True)}
    program, ours = net.model.program(shapes).program, pytree.tree_leaves(net(*inputs))
    for basis, expected in (("the reference", None), ("PyTorch", eager)):
        if not (verdict := compare_results(program, inputs, ours, expected=expected)).ok:
            yield f"against {basis}: {verdict.problem or f'inconclusive: {verdict.doubt}'}"
    for what, wrong in spoiled(eager):
        if not compare_results(program, inputs, ours, expected=wrong).failed:
            yield f"{what} does not fail"


def matches(name, dtype, backend, folder):
    path, title = folder / f"{name}_{dtype}.pt2", f"{name} in {dtype} on {backend}"
    if not path.with_suffix(".pickle").exists():
        try:
            export(name, getattr(torch, dtype), path)
        except NotImplementedError as error:
            print(f"{title}: left out, as PyTorch cannot run it: {error}")
            return True
    try:
        net = opforge.program(path, backend=backend)
        trials = pickle.loads(path.with_suffix(".pickle").read_bytes())
        found = [fault for trial in trials for fault in faults(net, *trial)]
    except (opforge.BadInput, opforge.Unsupported) as error:
        found = [str(error)]
    print(f"{title}: {'; '.join(found) or f'ok, {len(net.program.steps)} steps'}", flush=True)
    return not found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(ZOO), help=", ".join(ZOO))
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", default="float32,float16,bfloat16")
    options = parser.parse_intermixed_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    runs = itertools.product(options.models, options.dtype.split(","), options.backend.split(","))
    wrong = [" ".join(run) for run in runs if not matches(*run, options.folder)]
    sys.exit(f"not matched: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
