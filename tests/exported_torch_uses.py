"""What test_export_frameworks.py asks of the ops of an installed export."""

import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.testing import assert_close


def check_values(ops):
    x, weight = torch.randn(768, 128).t(), torch.randn(2 * 768)[::2]
    assert_close(ops.rms_norm(x, weight), functional.rms_norm(x, [768], weight, 1e-6))
    assert_close(ops.swiglu(x, up=weight.expand(128, 768)), functional.silu(x) * weight)
    q, k, v = torch.randn(3, 2, 5, 8)
    weights = torch.softmax(torch.tanh(q @ k.mT / 2) * 2, -1)
    assert_close(ops.capped_attention(q, k, v, cap=2.0), weights @ v)
    assert_close(ops.cap(x), -x)
    assert_close(ops.cap(x, "c", limit=0.5), x.clamp(max=0.5))
    assert_close(ops.nonzero(x.relu()), x.relu().nonzero())
    assert_close(ops.split_copy(x, 100, -1), x.split(100, -1))
    assert_close(ops.cat([x[:1]] * 50), x[:1].repeat(50, 1))
    torch.manual_seed(1)
    first, second = ops.rand([5]), ops.rand([5], device="cpu", layout=torch.strided)
    torch.manual_seed(1)
    assert torch.equal(ops.rand([5]), first) and not torch.equal(first, second)
    assert torch.equal(ops.rand([5], seed=7), ops.rand([5], seed=7))


def check_refusals(ops, error):
    for device in ("cpu", "meta"):
        x = torch.ones(2, 3, device=device)
        with pytest.raises(error, match=r"^swiglu: gate float32\[2,3\] and up float32\[3\] must"):
            ops.swiglu(x, x[0])
        with pytest.raises(error, match=r'''template float32\[\] isn't """ \*/ 100% \\$'''):
            ops.cap(x[0, 0])
        with pytest.raises(error, match=r"swiglu: .*exported"):
            ops.swiglu(x.double(), x.double())
        with pytest.raises(error, match="swiglu: up is uint16, which no kernel takes"):
            ops.swiglu(x, x.to(torch.uint16))
        with pytest.raises(error, match="nonzero: self has 17 dims, but the limit is rank 16"):
            ops.nonzero(x.new_ones([1] * 17))
    with pytest.raises(error, match=r"^cat: "):
        ops.cat([])
    parts = ops.split_copy(torch.ones(4, requires_grad=True), 2)
    with pytest.raises(RuntimeError, match=r"trial::split_copy\.Tensor has no gradient"):
        parts[1].sum().backward()


def check_writing_in_place(ops, error):
    x = torch.arange(9.0).reshape(3, 3)
    expected, version = x.t().clone(), x._version
    assert ops.copy_(x, x.t()) is None
    assert torch.equal(x, expected) and x._version > version
    ops.copy_(x.as_strided([2, 3], [3, 2]), torch.tensor(-1.0))  # interleaved, but apart
    assert (x.flatten() == -1).nonzero().flatten().tolist() == [0, 2, 3, 4, 5, 7]
    with pytest.raises(error, match="self cannot be written in place"):
        ops.copy_(x.as_strided([2, 3], [4, 2]), x[:2])
    with pytest.raises(RuntimeError, match="writes in place and has no gradient"):
        ops.copy_(x, torch.ones(3, requires_grad=True))


def check_tracing(ops):
    x, angles = torch.randn(2, 5, 8), torch.randn(5, 4)
    torch.library.opcheck(ops.rotary, (x, angles.cos(), angles.sin()))
    torch.library.opcheck(ops.copy_, (x.clone(), x[0]))
    torch.library.opcheck(ops.nonzero, (x.relu(),))
    weight = torch.randn(8, requires_grad=True)

    def block(x, angles):
        y = ops.rms_norm(ops.rotary(x, angles.cos(), angles.sin()), weight)
        return ops.swiglu(ops.cat([y, x], 1), ops.cat([x, y], 1))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for batch, tokens in [(2, 5), (3, 11)]:
        inputs = torch.randn(batch, tokens, 8), torch.randn(tokens, 4)
        assert_close(compiled(*inputs), block(*inputs))
    assert counter.frame_count == 1
    with pytest.raises(RuntimeError, match="cat has no gradient: it takes a list of tensors"):
        compiled(*inputs).sum().backward()


def check_gradients(ops):
    from gradients import training_gap

    assert training_gap(ops)[1] < 1e-4
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 8), (8,)])
    torch.library.opcheck(ops.rms_norm, (x, weight))
    (gradient,) = torch.autograd.grad(ops.rms_norm(x, weight, eps=0.5).sum(), x, create_graph=True)
    assert_close(gradient, *torch.autograd.grad(functional.rms_norm(x, [8], weight, 0.5).sum(), x))
    with pytest.raises(RuntimeError, match="rms_norm_vjp has no gradient: it is a gradient itself"):
        gradient.sum().backward()
    kept = ops.drop(x)
    assert_close(torch.autograd.grad(kept.sum(), x)[0], 2.0 * (kept != 0))


def check_triton(ops, error, monkeypatch):
    """On a GPU, or else by sending CPU tensors to the CUDA kernel, in Triton's interpreter."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))

    def on_gpu(op, *args, **kwargs):
        keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
        return op.default.redispatch(keys, *args, **kwargs)

    def agrees(op, *args, **kwargs):
        there = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), args)
        assert_close(on_gpu(op, *there, **kwargs), op(*args, **kwargs), check_device=False)

    x, weight = torch.randn(40, 6).t(), torch.randn(80)[::2]
    ids = torch.tensor([[0, 5, 5], [2, 1, 0]])
    agrees(ops.rms_norm, x, weight)
    agrees(ops.rotary, x, *torch.randn(2, 6, 20))
    agrees(ops.capped_attention, *torch.randn(3, 2, 5, 8), cap=2.0)
    agrees(ops.cap, x, "c", limit=0.5)
    agrees(ops.cat, [x, x[:0], x[2:]])
    agrees(ops.bag, x, ids)

    x, ids = x.to(device), ids.to(device)
    with pytest.raises(error) as on_cpu:
        ops.bag(x.cpu(), ids.cpu() + 1)
    with pytest.raises(error, match=re.escape(str(on_cpu.value))):
        on_gpu(ops.bag, x, ids + 1)
    with pytest.raises(error, match=r"swiglu: gate is on c\S+, but up is on meta"):
        on_gpu(ops.swiglu, x, x.to("meta"))
    with pytest.raises(NotImplementedError, match="nonzero takes CPU tensors only"):
        on_gpu(ops.nonzero, x)
    line = torch.arange(5.0, device=device)
    on_gpu(ops.copy_, line[1:], line[:-1])
    assert line.tolist() == [0, 0, 1, 2, 3] and line._version
