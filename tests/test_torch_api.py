"""`opforge.torch`, and torch tensors on the dispatcher's own path."""

import importlib
import subprocess
import sys
import threading

import numpy as np
import pytest

import opforge
from opforge.api.ops import Ops


@pytest.fixture(scope="module")
def ours(torch):
    return importlib.import_module("opforge.torch")


@pytest.fixture
def slow_calls(monkeypatch):
    """The ops whose calls Python had to bind."""
    seen, bound = [], Ops.routed_call

    def counted(self, routes, op, *rest):
        seen.append(op)
        return bound(self, routes, op, *rest)

    monkeypatch.setattr(Ops, "routed_call", counted)
    return seen


def laid_out(x, order):
    return x.permute(order).contiguous().permute([order.index(d) for d in range(x.ndim)])


def test_opforge_alone_does_not_import_torch():
    code = (
        "import sys, numpy, opforge; opforge.call('neg', numpy.ones(2, 'f4')); print(*sys.modules)"
    )
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "torch" not in ran.stdout.split()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_results_are_torch_tensors_of_any_dtype(torch, ours, dtype, backend):
    dtype = getattr(torch, dtype)
    for shape in (), (0, 3), (2, 3), (3, 8192):
        x = torch.randint(0, 7, shape).float()
        for _ in range(2):
            y = ours.call("_to_copy", x, dtype=dtype, backend=backend)
            assert type(y) is torch.Tensor and y.dtype == dtype
            back = ours.call("_to_copy", y, dtype=torch.float32, backend=backend)
            assert torch.equal(back, x.to(dtype).float())


def test_a_repeated_call_needs_no_python(torch, ours, slow_calls):
    x, out = torch.randn(2, 3, 4, 5), torch.empty(2, 3, 4, 5)
    last, weight = laid_out(x, [0, 2, 3, 1]), torch.nn.Parameter(x.clone())
    turned = laid_out(x, [3, 1, 2, 0])

    def calls(alpha):
        assert torch.equal(ours.call("add", x, weight, alpha=alpha), x + alpha * x)
        assert torch.equal(ours.call("add", last, x, alpha=alpha), x + alpha * x)
        assert ours.call("neg", x, out=out) is out and torch.equal(out, -x)
        assert ours.call("neg", x, out=turned) is turned and torch.equal(turned, -x)
        assert ours.call("neg", turned, out=turned) is turned and torch.equal(turned, x)
        assert torch.equal(ours.call("flip", last, [2]), x.flip(2))
        assert torch.equal(ours.call("sort", last)[0], x.sort()[0])
        assert ours.call("copy_", out, x) is out and torch.equal(out, x)
        assert ours.call("view_copy", x, torch.Size([6, 20])).shape == (6, 20)
        assert type(opforge.call("neg", x)) is np.ndarray

    calls(1)
    slow_calls.clear()
    calls(2)
    assert slow_calls == []


def format_cases(torch):
    x, row = torch.randn(2, 4, 3, 6), torch.randn(6)
    last, turned = laid_out(x, [0, 2, 3, 1]), laid_out(x, [3, 1, 2, 0])
    filters, conv = torch.randn(5, 4, 1, 1), (None, [1], [0], [1], False, [0], 1)
    heads = laid_out(x, [0, 2, 1, 3])
    return [
        *(("neg", a) for a in (last, turned, last[:, ::2], last[:, :1], row.expand(3, 6))),
        *(("add.Tensor", a, b) for a, b in [(last, x), (x, last), (row, turned), (last, 2)]),
        ("add.Tensor", x[:, :, :1, :1], last),
        ("clone", turned),
        ("tril", last),
        ("flip", last, [2]),
        ("cat", [last, last], 1),
        ("cat", [last, x], 1),
        *(("stack", [last, last], dim) for dim in (0, 1, 3, -1)),
        ("convolution", last, filters, *conv),
        ("convolution", x, filters, *conv),
        ("max_pool2d_with_indices", last, [2, 2]),
        ("_softmax", last, 1, False),
        ("scaled_dot_product_attention", heads, heads, heads),
    ]


def test_results_have_the_strides_that_pytorch_gives(torch, ours):
    for name, *args in format_cases(torch):
        stem, _, overload = name.partition(".")
        wanted = getattr(getattr(torch.ops.aten, stem), overload or "default")(*args)
        for _ in range(2):  # the second is the dispatcher's, where it can be
            got = ours.call(name, *args)
            pairs = zip(got, wanted, strict=True) if type(got) is tuple else [(got, wanted)]
            for a, b in pairs:
                torch.testing.assert_close(a, b)
                sizes = zip(a.shape, a.stride(), b.stride(), strict=True)
                assert all(n == 1 or p == q for n, p, q in sizes), (name, a.stride(), b.stride())


def test_a_format_that_is_asked_for_wins(torch, ours):
    x = laid_out(torch.randn(2, 4, 3, 6), [0, 2, 3, 1])
    for _ in range(2):
        assert not ours.call("clone", x).is_contiguous()
        assert ours.call("clone", x, memory_format="contiguous_format").is_contiguous()


def test_a_refusal_names_the_callers_own_shapes(torch, ours):
    x = torch.ones(3, 2, dtype=torch.int64).t()
    ours.call("floor_divide", x, x)
    with pytest.raises(opforge.OpError, match=r"int64\[2,3\]"):
        ours.call("floor_divide", x, torch.zeros_like(x))


def test_views_that_negate_or_conjugate_are_read_as_their_values(torch, ours):
    z = torch.randn(4, dtype=torch.complex64)
    for _ in range(2):
        assert torch.equal(ours.call("neg", z.imag), -z.imag)
        assert torch.equal(ours.call("neg", z.conj().imag), z.imag)
        assert torch.equal(ours.call("view_as_real_copy", z)[:, 1], z.imag)
        assert torch.equal(ours.call("view_as_real_copy", z.conj())[:, 1], -z.imag)
        assert np.array_equal(opforge.call("neg", z.conj().imag), z.imag.numpy())


@pytest.mark.parametrize("by_out", [False, True])
def test_writes_keep_autograds_rules(torch, ours, by_out):
    def write(target):
        x = torch.ones(2)
        return ours.call("neg", x, out=target) if by_out else ours.call("copy_", target, x)

    target = torch.zeros(2)
    for version in 1, 2, 3:
        assert write(target) is target and target._version == version
    with pytest.raises(opforge.OpError, match="requires grad"):
        write(torch.zeros(2, requires_grad=True))
    with pytest.raises(opforge.OpError, match="negative bit"):
        write(torch.zeros(2, dtype=torch.complex64).conj().imag)
    with pytest.raises(opforge.OpError):
        write(torch.zeros(1).expand(2))
    with torch.no_grad():
        assert write(torch.zeros(2, requires_grad=True)).abs().sum() == 2
    with torch.inference_mode():
        assert write(torch.zeros(2)).abs().sum() == 2
    assert type(write(np.zeros(2, np.float32))) is torch.Tensor


def test_tensors_without_plain_memory_are_refused(torch, ours):
    x = torch.ones(2, 2)
    ours.call("neg", x)
    for odd in x.to("meta"), x.to_sparse(), x.to(torch.uint32):
        with pytest.raises(opforge.OpError, match="self"):
            ours.call("neg", odd)


def test_a_large_result_may_be_freed_on_another_thread(torch, ours):
    x = torch.ones(1 << 16)
    ours.call("neg", x)
    results = [ours.call("neg", x)]
    address = results[0].data_ptr()
    thread = threading.Thread(target=results.clear)
    thread.start()
    thread.join()
    assert ours.call("neg", x).data_ptr() == address


def test_a_program_gives_torch_tensors(torch, ours, tmp_path):
    (tmp_path / "p.ops").write_text("def main(x: bf16[3]):\n    return neg(x), x\n")
    x = torch.randn(3).bfloat16()
    negated, same = ours.program(tmp_path / "p.ops")(x)
    assert torch.equal(negated, -x) and torch.equal(same, x)


def test_a_models_results_keep_the_format_of_its_export(torch, ours, tmp_path):
    class Net(torch.nn.Module):
        def forward(self, x):
            return {"last": -x, "flat": x.permute(0, 2, 3, 1) + 1}

    x = laid_out(torch.randn(2, 3, 4, 5), [0, 2, 3, 1])
    torch.export.save(torch.export.export(Net(), (x,)), tmp_path / "net.pt2")
    got, wanted = ours.program(tmp_path / "net.pt2")(x), Net()(x)
    torch.testing.assert_close(got, wanted, check_stride=True)
    assert opforge.program(tmp_path / "net.pt2")(x)["last"].flags.c_contiguous
