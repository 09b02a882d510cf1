"""Transformers and quantized models on a device with no 64-bit types and four storage buffers."""

import warnings

import numpy as np
import pytest
from small_models import module_of, relative_error
from test_export_vulkan import Exported
from test_quantized_models import quantized, saved
from vulkan_setup import minimal_device

import opforge
from opforge.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("decomposed_here")]
WIDTH, WORDS, LENGTH = 32, 50, 9


@pytest.fixture(scope="module", autouse=True)
def phone():
    with minimal_device() as device:
        yield device


def transformer(torch, style):
    """Token 0 is padding, so that positions and masks are worked out from the input, in int64."""
    nn, functional = torch.nn, torch.nn.functional

    def rotated(x, places):
        angles = places[..., None] * 1e4 ** -torch.arange(0, 1, 2 / WIDTH)
        one, other = x.chunk(2, -1)
        return torch.cat([one * angles.cos(), other * angles.sin()], -1)

    def forward(self, tokens):
        is_word, steps = tokens != 0, torch.arange(LENGTH)
        places = (is_word.long().cumsum(1) - 1).clamp(min=0)
        x, seen = self.words(tokens), is_word[:, None]
        if style != "llama":
            x = x + self.places(places)
        if style != "bert":
            seen = seen & (steps[:, None] >= steps)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if style == "llama":
            q, k = rotated(q, places), rotated(k, places)
        x = x + functional.scaled_dot_product_attention(q, k, v, seen)
        hidden = self.up(x)
        x = x + (functional.silu(hidden) * x if style == "llama" else functional.gelu(hidden))
        return x if style == "bert" else functional.linear(x, self.words.weight)

    torch.manual_seed(0)
    parts = {"words": nn.Embedding(WORDS, WIDTH), "places": nn.Embedding(LENGTH, WIDTH)}
    parts |= {"qkv": nn.Linear(WIDTH, 3 * WIDTH), "up": nn.Linear(WIDTH, WIDTH)}
    norm = nn.RMSNorm(WIDTH) if style == "llama" else nn.LayerNorm(WIDTH)
    return module_of(torch, forward, norm=norm, **parts)


def assert_runs_and_exports(path, x, expected, folder):
    got = opforge.program(path, backend="vulkan")(x)
    assert relative_error(np.asarray(got), expected) < 1e-5
    exported = Exported(folder, "--for", str(path))
    assert not any(exported.manifest["requires"].values())
    ((name, call),) = exported.manifest["calls"].items()
    assert relative_error(exported.run(name, [x])[0], expected) < 1e-5
    return sum(each["bytes"] for each in call["buffers"].values() if each["role"] == "constant")


@pytest.mark.parametrize("style", ["bert", "gpt2", "llama"])
def test_a_transformer_runs_and_exports(style, torch, tmp_path):
    tokens = torch.tensor([[7, 49, 3, 1, 20, 0, 8, 0, 0]])
    with torch.no_grad():
        module = transformer(torch, style)
        path, expected = saved(torch, module, tokens, tmp_path / "m.pt2"), module(tokens).numpy()
    assert_runs_and_exports(path, tokens.numpy(), expected, tmp_path / "out")


@pytest.mark.parametrize("recipe", ["static", "dynamic", "8da4w", "int4", "int8"])
def test_a_recipe_keeps_its_weights_narrow(recipe, torch, torchao, tmp_path):
    x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(1))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        module = quantized(torch, recipe, x)
        path, expected = saved(torch, module, x, tmp_path / "m.pt2"), module(x).numpy()
    assert main(["check", str(path), "--backend", "vulkan", "--jobs", "1"]) == 0
    constants = assert_runs_and_exports(path, x.numpy(), expected, tmp_path / "out")
    weights = 64 * 32 + 32 * 8
    assert constants < weights * (1 if "4" in recipe else 1.5)
