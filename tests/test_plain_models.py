"""Models of the usual layers are translated without PyTorch's help, unless that could show."""

import copy

import numpy as np
import pytest
from small_models import module_of

import opforge
from opforge.runner.frontends.pt2 import decomposing

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def loaded(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(decomposing, "torch_version", lambda: None)
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))

    def load(module, x):
        torch.export.save(torch.export.export(module, (x.clone(),)), tmp_path / "m.pt2")
        return opforge.program(tmp_path / "m.pt2", backend="reference")

    return load


def test_the_usual_layers(torch, loaded):
    nn, f = torch.nn, torch.nn.functional
    stem = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(inplace=True), nn.MaxPool2d(2)),
        *(nn.Hardswish(inplace=True), nn.Dropout(inplace=True), nn.SiLU(), nn.Hardsigmoid()),
    )

    def forward(self, x):
        y = self.stem(f.pad(x, (1, 0, 2, 1), value=0.5))
        y += f.adaptive_avg_pool2d(y, 1)
        q, k = self.linear(self.norm(y.flatten(2).transpose(1, 2))).chunk(2, -1)
        heads = q.unflatten(-1, (2, 3)).transpose(1, 2).contiguous()
        attended = f.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        weights = (q @ k[0].T).softmax(-1) @ k + q.log_softmax(1, dtype=torch.float64).type_as(q)
        rising = (weights.diff(dim=1, prepend=q[:, :1]) > 0) & q.new_ones(6, dtype=torch.bool)
        return attended.reshape(2, -1), weights, rising.to(torch.int32)

    module = module_of(torch, forward, stem=stem, norm=nn.LayerNorm(8), linear=nn.Linear(8, 12))
    x = torch.randn(2, 3, 9, 11)
    for got, wanted in zip(loaded(module.eval(), x)(x), module(x), strict=True):
        np.testing.assert_allclose(got, wanted.detach().numpy(), 1e-5, 1e-5, strict=True)


def test_buffers_and_inputs_that_are_written_whole(torch, loaded):
    def forward(self, x):
        self.cache.index_copy_(0, self.at + torch.arange(2), x.mul_(2)).add_(1)
        self.at.to(torch.int64).add_(2)
        return self.cache.sum(0, keepdim=True)

    module = module_of(torch, forward)
    module.register_buffer("cache", torch.zeros(6, 3))
    module.register_buffer("at", torch.tensor(0))
    net = loaded(copy.deepcopy(module), torch.randn(2, 3))
    for x in torch.randn(3, 2, 3):
        ours = x.clone()
        np.testing.assert_allclose(net(ours), module(x), rtol=1e-6, atol=1e-6)
        assert torch.equal(ours, x)
    np.testing.assert_allclose(net.state["b_cache"], module.cache, rtol=1e-6)


@pytest.mark.parametrize(
    "lines",
    [
        "x[0].relu_(); out = x + 1",
        "y = x[1]; x.relu_(); out = y + 1",
        "y = x + 1; z = y.reshape(-1); y.relu_(); out = z * 2",
        "y = x + 1; y.flatten().relu_(); out = y",
        "y = x + 1; y.contiguous().to(y.dtype)[0].mul_(2); out = y",
        "out = (x + 1).half().mul_(x * 1e-9)",  # the factor must not be rounded to 16 bits
    ],
)
def test_a_write_that_is_no_plain_new_value_is_left_to_pytorch(torch, loaded, lines):
    def forward(self, x):
        exec(lines, names := {"x": x})
        return names["out"]

    with pytest.raises(opforge.Unsupported, match="PyTorch could decompose"):
        loaded(module_of(torch, forward), torch.randn(2, 3))


def test_statistics_change_even_if_the_result_is_unused(torch, loaded):
    def forward(self, x):
        self.norm(x)
        return x + self.norm.running_mean

    module = module_of(torch, forward, norm=torch.nn.BatchNorm1d(3)).train()
    with pytest.raises(opforge.Unsupported, match="PyTorch could decompose"):
        loaded(module, torch.randn(2, 3))
