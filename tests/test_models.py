"""Models that PyTorch exports, against PyTorch running them eagerly."""

import collections
import copy
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import missing
from fuzz._archives import Sketch, zipped
from registries import load
from small_models import BUILDERS, assert_same, module_of, relative_error, small_model

import opforge
from opforge.cli.main import main
from opforge.runner.frontends.pt2 import decomposing
from opforge.testing import working_backend

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

Pair = collections.namedtuple("Pair", ["low", "high"])
REGISTRY = """
    ops:
      modeltest::scale:
        args: "x: Float, by: int"
        rules: out = new(x.shape, x.dtype)
        map: out = x * by
      modeltest::store:
        args: "x: Mut[Float[N, M]], src: Float[N, M]"
        rules: return x
        copy: {from: src, to: x}
"""


@pytest.fixture
def saved(torch, tmp_path, decomposed_here):
    def export(module, *args, **options):
        torch.export.save(torch.export.export(module, args, **options), tmp_path / "net.pt2")
        return tmp_path / "net.pt2"

    return export


@pytest.mark.parametrize("name", BUILDERS)
def test_small_models_match_eager_and_pass_their_check(torch, tmp_path_factory, capsys, name):
    model = small_model(torch, tmp_path_factory, name)
    assert relative_error(opforge.program(model.path)(model.input), model.expected) < 1e-5
    assert main(["check", str(model.path), "--json"]) == 0
    (check,) = json.loads(capsys.readouterr().out)["checks"]
    assert check["passed"] == check["steps"] >= 10 and check["whole"]["status"] == "passed"


def test_a_plain_export_is_decomposed_apart_and_once(torch, tmp_path_factory, tmp_path):
    model = small_model(torch, tmp_path_factory, "transformer")
    code = f"""
import sys, numpy, opforge
from opforge.testing import working_backend
from opforge.runner.frontends.pt2 import decomposing
net = opforge.program({str(model.plain_path)!r}, backend="reference")
decomposing._run_helper = None
net = opforge.program({str(model.plain_path)!r}, backend="reference")
numpy.save({str(tmp_path / "y.npy")!r}, net(**net.model.examples()))
print("torch" in sys.modules, *{{step.module for step in net.program.steps}})
"""
    environment = os.environ | {"OPFORGE_CACHE": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    imported, *modules = done.stdout.decode().split() or [done.stderr.decode()]
    assert imported == "False" and {"self_attn", "linear1", "norm2"} <= set(modules)
    assert relative_error(np.load(tmp_path / "y.npy"), model.expected) < 1e-5


def test_executorch_is_checked_on_a_models_steps(torch, tmp_path_factory, capsys):
    if not importlib.util.find_spec("executorch"):
        missing("executorch")
    model = small_model(torch, tmp_path_factory, "convolutional")
    assert main(["check", str(model.path), "--impl", "executorch", "--json"]) == 0
    (check,) = json.loads(capsys.readouterr().out)["checks"]
    assert check["passed"] >= 10


def test_state_writes_in_place_wrappers_and_odd_arguments(torch, saved):
    def forward(self, x, parts, flag, *, Gain):
        y = self.norm(x) * torch.tensor([1.0, 2.0, 3.0])
        y[:, 1:].mul_(parts["b"]).relu_()
        with torch.no_grad():
            self.seen += y.sum(0)
        with torch.autocast("cpu"):
            rough = parts["a"] @ parts["a"].T
        parts["b"].add_(1)
        torch._assert_async((x == x).all(), "no NaN")
        y = torch.nn.functional.dropout(y, 0.5, training=flag) * Gain.item()
        return {"pair": Pair(y, rough), "rest": [self.seen * 2, 7]}

    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="modeltest.Pair")
    module = module_of(torch, forward, norm=torch.nn.BatchNorm1d(3), seen=torch.zeros(3))
    inputs = torch.randn(4, 3), {"a": torch.randn(2, 2), "b": torch.randn(2)}, False
    gain = {"Gain": torch.tensor(1.5)}
    net = opforge.program(saved(module, *copy.deepcopy(inputs), kwargs=gain), backend="reference")
    ours = copy.deepcopy(inputs)
    for _ in range(2):
        got = net(*ours, **gain)
        assert_same(torch, got, module(*inputs, **gain))
    assert got["pair"]._fields == Pair._fields
    assert ours[1]["b"].tolist() == inputs[1]["b"].tolist()
    assert_same(torch, net.state["b_norm_running_var"], module.norm.running_var)
    assert sorted(net.model.examples()) == ["Gain", "parts_a", "parts_b", "x"]


def test_a_functional_graph_keeps_old_values_when_it_is_decomposed(torch, saved, tmp_path):
    def forward(self, x):
        old = self.a.clone()
        self.a.copy_(self.b)
        self.b.copy_(old + torch.nn.functional.silu(x))
        return self.a

    module, x = module_of(torch, forward, a=torch.randn(2), b=torch.randn(2)), torch.randn(2)
    torch.export.save(torch.export.export(module, (x,)).run_decompositions({}), tmp_path / "f.pt2")
    net = opforge.program(tmp_path / "f.pt2", backend="reference")
    for _ in range(3):
        assert_same(torch, net(x), module(x))


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_decomposing_keeps_the_default_dtype_of_the_export(torch, saved, dtype):
    module, i = module_of(torch, lambda _, i: (i / 4, torch.linspace(0, 1, 5))), torch.arange(3)
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        path, expected = saved(module, i), module(i)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(torch, opforge.program(path, backend="reference")(i), expected)


def test_dynamic_dims_with_custom_ops(torch, saved, tmp_path):
    scale = torch.library.custom_op(
        "modeltest::scale",
        lambda x, by: x * by,
        mutates_args=(),
        schema="(Tensor x, SymInt by) -> Tensor",
    )
    scale.register_fake(lambda x, by: x.new_empty(x.shape))
    store = torch.library.custom_op(
        "modeltest::store",
        lambda x, src: (x.copy_(src), None)[1],
        mutates_args=["x"],
        schema="(Tensor(a!) x, Tensor src) -> ()",
    )

    def forward(self, x, keep):
        y = scale(self.linear(x), x.shape[1] // 2)
        store(y[0], y[-1] + 1)
        return y.reshape(-1, 4)[:, 1:] * keep, x.shape[1] + keep

    module = module_of(torch, forward, linear=torch.nn.Linear(3, 2))
    half = torch.export.Dim("half", max=8)
    dims = {"x": {0: torch.export.Dim.DYNAMIC, 1: 2 * half}, "keep": torch.export.Dim.DYNAMIC}
    path = saved(module, torch.randn(2, 4, 3), 3, dynamic_shapes=dims)
    with pytest.raises(opforge.Unsupported, match=r"(?s)modeltest::scale.*modeltest::store"):
        opforge.program(path)
    net = load(tmp_path, REGISTRY).program(path, backend="portable", fold=False)
    for shape, keep in ((2, 4, 3), 3), ((3, 10, 3), 5), ((1, 6, 3), 2):
        assert_same(torch, net(x := torch.randn(shape), keep), module(x, keep))
    with pytest.raises(
        opforge.OpError, match=r"x is float32\[2,18,3\], but the model was exported"
    ):
        net(torch.randn(2, 18, 3), 3)
    with pytest.raises(opforge.OpError, match=r"x is float32\[2,5,3\], but its dim 1 must be"):
        net(torch.randn(2, 5, 3), 3)


def test_ops_that_are_spelled_with_others(torch, saved):
    F = torch.nn.functional

    def forward(self, x, m, i):
        starts = torch.tensor([0, 2, 2])
        turned = torch.view_as_complex(x.reshape(8, 6, 3, 2)) * self.turns[1:7].view(1, 6, 3)
        return (
            [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, -torch.inf)],
            (x.norm(), x.exp2(), i << 2, torch.addmv(m[0], m, m[1], beta=2)),
            (F.bilinear(m, m, x[0]), *m.round().sort(dim=0, descending=True, stable=True)),
            m.scatter_reduce(0, i[None], m, "mean", include_self=False),
            F.embedding_bag(i, m, starts, padding_idx=5),
            F.embedding_bag(i, m, starts, mode="sum", per_sample_weights=m[0, :4]),
            (F.avg_pool1d(m, 3, 2, 1, True, False), F.adaptive_avg_pool1d(m, 4)),
            (F.avg_pool3d(x, 3, 2, 1, True), F.avg_pool3d(x, 2, divisor_override=3)),
            F.max_pool3d(x, (2, 3, 2), (1, 2, 2), 1, return_indices=True),
            (F.adaptive_avg_pool3d(x, (3, 4, 2)), F.adaptive_max_pool3d(x, (3, 4, 2))),
            F.adaptive_max_pool2d(x, (5, 7)),
            F.adaptive_max_pool3d(x, (3, 4, 2), return_indices=True),
            torch.view_as_real(2 * turned * torch.polar(m[:, :3], m[:, 3:])).flatten(2),
        )

    module = module_of(torch, forward, turns=torch.randn(9, 3, dtype=torch.complex64))
    inputs = torch.randn(2, 4, 6, 6), torch.randn(6, 6), torch.tensor([2, 0, 5, 2])
    assert_same(
        torch,
        opforge.program(saved(module, *inputs), backend="reference")(*inputs),
        module(*inputs),
    )


def test_pytorch_is_given_no_op_that_touches_files(saved, tmp_path):
    net, made = Sketch(), str(tmp_path / "made")
    x = net.node("from_file.default", [4], filename=made, shared=True, size=4)
    net.node("save.default", None, item=x, filename=made)
    (tmp_path / "net.pt2").write_bytes(zipped(net.members(x)))
    with pytest.raises(opforge.Unsupported, match=r"(?s)aten::from_file.*aten::save"):
        opforge.program(tmp_path / "net.pt2")
    assert not os.path.exists(made)


def test_each_version_of_pytorch_has_its_own_decomposition(torch, saved, tmp_path, monkeypatch):
    assert torch.__version__.encode() in decomposing.torch_version()
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    module, x = module_of(torch, lambda _, x: torch.kron(x, x)), torch.randn(2, 2)
    path, helper, runs = saved(module, x), decomposing._run_helper, []
    monkeypatch.setattr(decomposing, "_run_helper", lambda *args: runs.append(helper(*args)))

    def runs_after_loading(version):
        monkeypatch.setattr(decomposing, "torch_version", lambda: version)
        assert_same(torch, opforge.program(path, backend="reference")(x), module(x))
        return len(runs)

    with pytest.raises(opforge.Unsupported, match="pip install"):
        runs_after_loading(None)
    assert [runs_after_loading(each) for each in (b"1", b"1", b"2", b"1", None)] == [1, 1, 2, 2, 2]


@pytest.mark.parametrize("backend", ["cpu", "vulkan", "stablehlo", "tosa"])
def test_assertions_survive_decomposing(torch, saved, backend):
    def forward(self, labels, x, n):
        torch._assert_async((x < 5).all(), "x is too large")
        torch._check(n.item() >= 4)
        torch._check(x.sum().item() > 0.5)
        return torch.nn.functional.one_hot(labels, 3) * self.scale

    module = module_of(torch, forward, scale=torch.ones(3))
    good = {"labels": torch.tensor([0, 2]), "x": torch.ones(2), "n": torch.tensor(4)}
    net = opforge.program(saved(module, *good.values()), backend=working_backend(backend).name)
    assert_same(torch, net(**good), module(**good))
    for name, value, message in [
        ("labels", [0, 7], "smaller than num_classes"),
        ("labels", [-1, 0], "non-negative"),
        ("x", [1.0, 5.0], "x is too large"),
        ("x", [0.25, 0.25], "0.5 < "),
        ("n", 3, ">= 4"),
    ]:
        with pytest.raises(opforge.OpError, match=f"assertion fails: .*{message}"):
            net(**good | {name: torch.tensor(value)})
