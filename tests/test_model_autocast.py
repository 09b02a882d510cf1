"""Every step of a model has the dtypes that its file records."""

import ml_dtypes
import numpy as np
import pytest
from fuzz._archives import Sketch, form, zipped
from registries import load
from small_models import module_of

import opforge
from opforge.runner.frontends.pt2 import decomposing

pytestmark = pytest.mark.filterwarnings("ignore")

BFLOAT16 = ml_dtypes.bfloat16


def saved(folder, members):
    (folder / "net.pt2").write_bytes(zipped(members))
    return folder / "net.pt2"


def product_dtypes(net):
    names = ("mm", "addmm", "bmm", "convolution")
    steps = [step for step in net.program.steps if step.op.schema.short_name in names]
    return {tensor.dtype for step in steps for tensor in step.reads()}


@pytest.mark.parametrize("left", ["float32", "bfloat16"])
def test_core_ops_round_their_operands_with_no_pytorch(tmp_path, monkeypatch, left):
    monkeypatch.setattr(decomposing, "torch_version", lambda: None)
    net = Sketch()
    a, b = net.input("a", [1, 2], left), net.input("b", [2, 1])
    path = saved(
        tmp_path, net.members(net.node("mm.default", form([1, 1], "bfloat16"), self=a, mat2=b))
    )
    got = opforge.program(path)(np.ones((1, 2), left), np.float32([[257], [-256]]))
    assert (got.dtype, got.item()) == (BFLOAT16, 0)  # rounding only the result would give 1


@pytest.mark.parametrize(
    ("op", "more", "function"),
    [
        ("exp.default", {}, np.exp),
        (
            "_softmax.default",
            {"dim": 0, "half_to_float": True},
            lambda x: np.exp(x) / np.exp(x).sum(),
        ),
    ],
)
def test_a_float32_result_of_16_bit_operands_has_all_its_digits(tmp_path, op, more, function):
    net, x = Sketch(), np.array([0.5, 1, 2], BFLOAT16)
    y = net.node(op, [3], self=net.input("x", [3], "bfloat16"), **more)
    got = opforge.program(saved(tmp_path, net.members(y)), backend="reference")(x)
    np.testing.assert_allclose(got, function(x.astype(np.float32)), rtol=1e-6, strict=True)


def test_a_dtype_that_nothing_explains_is_refused(tmp_path):
    net = Sketch()
    y = net.node("neg.default", form([2], "float64"), self=net.input("x", [2]))
    with pytest.raises(opforge.Unsupported, match="gives float32 here, but gave float64"):
        opforge.program(saved(tmp_path, net.members(y)))

    net = Sketch()
    y = net.node("torch.ops.acme.twice.default", form([2], "bfloat16"), x=net.input("x", [2]))
    entry = "{args: 'x: Float', rules: 'out = new(x.shape, x.dtype)', map: out = 2 * x}"
    catalog = load(tmp_path, f"ops:\n  acme::twice: {entry}\n")
    with pytest.raises(opforge.Unsupported, match="gives float32 here, but gave bfloat16"):
        catalog.program(saved(tmp_path, net.members(y)))


@pytest.mark.slow
def test_so_is_one_in_a_graph_that_is_decomposed(decomposed_here, tmp_path):
    net = Sketch()
    y = net.node("square.default", form([2], "float64"), self=net.input("x", [2]))
    with pytest.raises(TypeError, match="square gives float32 here, but the file records float64"):
        opforge.program(saved(tmp_path, net.members(y)))


def block(torch):
    nn, F = torch.nn, torch.nn.functional

    def forward(self, x, mask):
        y = self.norm(self.linear(self.conv(x).relu()))
        y = F.scaled_dot_product_attention(y, y, y, mask) + x
        mixed = torch.einsum("bij,jk->bik", y, self.mixer)
        return mixed, F.mse_loss(mixed, x), torch.cat([mixed, x]), self.gru(y)[0]

    torch.manual_seed(0)
    parts = {"conv": nn.Conv1d(4, 4, 1), "linear": nn.Linear(8, 8), "norm": nn.LayerNorm(8)}
    module = module_of(torch, forward, mixer=torch.randn(8, 8), gru=nn.GRU(8, 4), **parts)
    return module.eval(), (torch.randn(2, 4, 8), torch.randn(4, 4))


def assert_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert f"torch.{ours.dtype}" == str(theirs.dtype)
        theirs = theirs.detach().double().numpy()
        np.testing.assert_allclose(ours.astype(float), theirs, atol=2**-6 * np.abs(theirs).max())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("is_inside_forward", [False, True])
def test_autocast_survives_decomposing(torch, decomposed_here, tmp_path, dtype, is_inside_forward):
    def forward(self, x, mask):
        with torch.autocast("cpu", getattr(torch, dtype)):
            return self.block(x, mask)

    module, inputs = block(torch)
    module = module_of(torch, forward, block=module) if is_inside_forward else module
    batch = {"x": {0: torch.export.Dim.AUTO}, "mask": None}
    with torch.no_grad(), torch.autocast("cpu", getattr(torch, dtype), not is_inside_forward):
        exported = torch.export.export(module, inputs, dynamic_shapes=batch)
        expected = module(*inputs)
    torch.export.save(exported, tmp_path / "net.pt2")
    net = opforge.program(tmp_path / "net.pt2", backend="reference")
    assert_close(net(*inputs), expected)
    assert dtype in product_dtypes(net)
    peer = net.model.in_torch()(*inputs)
    assert torch.equal(peer[0], expected[0])
    assert [each.dtype for each in peer] == [each.dtype for each in expected]


@pytest.mark.slow
def test_a_float32_mask_is_not_rounded_without_autocast(torch, tmp_path):
    attend = torch.nn.functional.scaled_dot_product_attention
    module = module_of(torch, lambda _, x, mask: (attend(x, x, x, mask),))
    x, mask = torch.eye(2).bfloat16()[None], torch.tensor([[1000.0, 1001.9]] * 2)
    torch.export.save(torch.export.export(module, (x, mask)), tmp_path / "net.pt2")
    assert_close(
        opforge.program(tmp_path / "net.pt2", backend="reference")(x, mask), module(x, mask)
    )


@pytest.mark.slow
def test_autocast_for_cuda(torch, decomposed_here, tmp_path, monkeypatch):
    """Fake tensors let PyTorch trace for a device that is not there."""
    F = torch.nn.functional

    def forward(self, x, w):
        with torch.autocast("cuda", torch.float16):
            y = F.linear(x, w)
            return y, y.softmax(-1), y.sum(), F.layer_norm(y, [8]), y.softmax(-1) @ w

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        with torch._subclasses.FakeTensorMode():
            examples = torch.empty(4, 8, device="cuda"), torch.empty(8, 8, device="cuda")
        exported = torch.export.export(module_of(torch, forward), examples)
    exported.example_inputs = None
    torch.export.save(exported, tmp_path / "net.pt2")
    net = opforge.program(tmp_path / "net.pt2", backend="reference")
    x, w = torch.randn(4, 8), torch.randn(8, 8)
    got = net(x, w)
    y = torch.from_numpy(got[0]).float()
    wide = y.softmax(-1), y.sum(), F.layer_norm(y, [8])
    assert_close(got, [F.linear(x.half(), w.half()), *wide, wide[0].half() @ w.half()])
    for ours, theirs in zip(got[1:], wide, strict=False):
        np.testing.assert_allclose(ours, theirs.numpy(), 1e-5, 1e-5)
    assert product_dtypes(net) == {"float16"}
