"""`scaled_dot_product_attention` and ExecuTorch's cache ops, alone and in models."""

import importlib
import tracemalloc

import numpy as np
import pytest

import opforge
from opforge.runner.frontends.pt2 import decomposing


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_a_wholly_masked_row_is_what_pytorch_gives(torch):
    q, allowed = torch.randn(1, 2, 3, 4), torch.ones(3, 3, dtype=torch.bool)
    allowed[1] = False
    for mask in allowed, torch.where(allowed, 0.5, -torch.inf):
        got = opforge.call("scaled_dot_product_attention", q, q, q, mask)
        wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)
        np.testing.assert_allclose(got, wanted, atol=1e-6)
        assert not got[:, :, 1].any()


def test_dropout_is_refused():
    q = normal(2, 3)
    with pytest.raises(opforge.OpError, match=r"dropout_p.* must be 0"):
        opforge.call("scaled_dot_product_attention", q, q, q, dropout_p=0.1)


@pytest.mark.parametrize(
    "step",
    [
        "scaled_dot_product_attention(q, q, q, is_causal=True)",
        "custom_sdpa(q, cache, cache, 40, is_causal=True)",
        "custom_sdpa.tensor(q, cache, cache, at, is_causal=True)",
    ],
)
def test_many_queries_reach_the_fused_kernel(tmp_path, step):
    inputs = "q: bf16[1, 16, 16, 32], cache: bf16[1, 128, 4, 32], at: i64[]"
    (tmp_path / "p.ops").write_text(f"def main({inputs}):\n    return {step}\n")
    net = opforge.program(tmp_path / "p.ops")
    assert any("ends attention" in line for line in net.backend.explain(net.program))


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("form", ["", ".tensor"])
def test_what_is_not_yet_filled_is_not_read(count, form):
    query, cache = normal(1, count, 2, 4), normal(1, 20, 1, 4)
    filled = cache[:, : 3 + count].copy()
    cache[:, 3 + count :] = np.nan
    got = opforge.call(f"custom_sdpa{form}", query, cache, cache, np.array(3) if form else 3)
    wanted = opforge.call("custom_sdpa", query, filled, filled, 3, backend="reference")
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_a_step_past_the_end_changes_neither_cache():
    x, caches = normal(1, 2, 1, 4), np.zeros((2, 1, 5, 1, 4), np.float32)
    with pytest.raises(opforge.OpError, match="do not lie within"):
        opforge.call("sdpa_with_kv_cache", x, x, x, *caches, 4, 2)
    assert not caches.any()


def test_a_model_with_attention_loads_without_pytorch(torch, tmp_path, monkeypatch):
    class Net(torch.nn.Module):
        def forward(self, q):
            return torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    q = torch.randn(1, 2, 3, 4)
    torch.export.save(torch.export.export(Net(), (q,)), tmp_path / "net.pt2")
    monkeypatch.setattr(decomposing, "torch_version", lambda: None)
    monkeypatch.setenv("OPFORGE_CACHE", str(tmp_path / "cache"))
    net = opforge.program(tmp_path / "net.pt2", backend="reference")
    np.testing.assert_allclose(net(q), Net()(q), atol=1e-6)


ROOM = 1 << 15


@pytest.fixture(scope="module")
def decoder(torch, torchao):
    """Two layers, of which the second has the shorter cache."""
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
    llama = torch.ops.llama

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            for name, room in ("k1", ROOM), ("v1", ROOM), ("k2", 4), ("v2", 4):
                self.register_buffer(name, torch.zeros(1, room, 1, 8))

        def forward(self, q, k, positions):
            at = positions[0].item()
            llama.update_cache(k, self.k1, at)
            llama.update_cache(-k, self.v1, at)
            y = llama.custom_sdpa(q, self.k1, self.v1, at, None, 0.0, True)
            return llama.sdpa_with_kv_cache(y, k, k, self.k2, self.v2, at, 1, None, 0.0, True)

    return Decoder


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_core", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_model_decodes_in_place(torch, decoder, tmp_path, is_core):
    def inputs(at):
        return torch.randn(1, 1, 2, 8), torch.randn(1, 1, 1, 8), torch.tensor([at])

    exported = torch.export.export(decoder(), inputs(0))
    torch.export.save(exported.run_decompositions() if is_core else exported, tmp_path / "d.pt2")
    net, eager = opforge.program(tmp_path / "d.pt2"), decoder()
    assert not {"clone", "copy", "copy_"} & {s.op.schema.short_name for s in net.program.steps}
    for at in range(3):
        given = inputs(at)
        np.testing.assert_allclose(net(*given), eager(*given), atol=1e-5)

    given = inputs(3)
    tracemalloc.start()
    net(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < eager.k1.nbytes / 4

    before = {name: array.copy() for name, array in net.state.items()}
    with pytest.raises(opforge.OpError, match="do not lie within"):
        net(*inputs(4))  # only the second layer refuses
    np.testing.assert_equal(net.state, before)


def test_a_late_refusal_that_cannot_be_foreseen_changes_nothing(tmp_path):
    (tmp_path / "p.ops").write_text(
        f"def main(cache: f32[1, {ROOM}, 1, 8], x: f32[1, 1, 1, 8], at: f32[]):\n"
        "    update_cache(x, cache, 0)\n"
        "    return update_cache.tensor(x, cache, _to_copy(at, dtype=i64))\n"
    )
    net, x = opforge.program(tmp_path / "p.ops"), normal(1, 1, 1, 8)
    cache = np.zeros((1, ROOM, 1, 8), np.float32)
    for _ in range(2):
        with pytest.raises(opforge.OpError, match="do not lie within"):
            net(cache, x, np.array(-1, np.float32))
        assert not cache.any()
    net(cache, x, np.array(1, np.float32))
    np.testing.assert_equal(cache[:, :2], np.concatenate([x, x], 1))
