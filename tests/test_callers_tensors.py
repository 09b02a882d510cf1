"""The caller's own tensors: writes that PyTorch must see, masks, and memory under two names."""

import numpy as np
import pytest
from fuzz._archives import GRAPH, Sketch, zipped

import opforge
from opforge.testing import JUDGED, working_backend

WRITES_THEN_READS = """\
def main(a: f32[2], b: f32[2]):
    copy_(a, add(a, 10))
    return neg(b)
"""


def program(folder, text=WRITES_THEN_READS, **options):
    (folder / "p.ops").write_text(text)
    return opforge.program(folder / "p.ops", **options)


def model(folder, **options):
    """Does what WRITES_THEN_READS does."""
    net = Sketch()
    a, b = net.input("a", [2]), net.input("b", [2])
    more = net.node("add.Tensor", [2], self=a, other=10)
    members = net.members(net.node("neg.default", [2], self=b), changed={"a": more})
    specs = members[GRAPH]["graph_module"]["signature"]["output_specs"]
    specs[0] = {"user_input_mutation": {"user_input_name": "a"}}
    (folder / "net.pt2").write_bytes(zipped(members))
    return opforge.program(folder / "net.pt2", **options)


def floats(*values):
    return np.array(values, np.float32)


# Each sets a float32[2] of zeros to [10, 10].
WRITERS = {
    "argument": lambda _, t: opforge.call("copy_", t, floats(10, 10)),
    "keyword": lambda _, t: opforge.call("copy_", src=floats(10, 10), self=t),
    "reference": lambda _, t: opforge.call("copy_", t, floats(10, 10), backend="reference"),
    "out": lambda _, t: opforge.call("neg", floats(-10, -10), out=t),
    "several outs": lambda _, t: opforge.call(
        "unbind_copy", np.full((2, 2), 10, np.float32), out=(floats(0, 0), t)
    ),
    "list": lambda _, t: opforge.call("split_with_sizes_copy.out", floats(10, 10), [2], out=[t]),
    "program": lambda folder, t: program(folder)(t, floats(1, 2)),
    "model": lambda folder, t: model(folder)(t, floats(1, 2)),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    writer = WRITERS[request.param]
    writer(tmp_path, floats(0, 0))  # so that the next call is offered to the C fast path
    return lambda target: writer(tmp_path, target)


def test_autograd_notices_a_write_into_a_tensor_that_it_saved(torch, write):
    target = torch.zeros(4)
    loss = (torch.ones(4, requires_grad=True) * target).sum()
    write(target[1:3])
    assert target.tolist() == [0, 10, 10, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_that_requires_grad_is_written_only_with_gradients_off(torch, write):
    target = torch.zeros(2, requires_grad=True) * 2
    with pytest.raises(opforge.OpError, match="requires grad, but autograd cannot record"):
        write(target)
    assert (target.tolist(), target._version) == ([0, 0], 0)
    with torch.no_grad():
        write(target)
    assert (target.tolist(), target._version) == ([10, 10], 1)


def test_an_inference_tensor_is_written(torch, write):
    with torch.inference_mode():
        write(target := torch.zeros(2))
    assert target.tolist() == [10, 10]


def test_a_write_into_a_negated_view_is_refused(torch, write):
    with pytest.raises(opforge.OpError, match="is a view with the negative bit set"):
        write(torch.zeros(2, dtype=torch.complex64).conj().imag)


def test_a_write_into_a_masked_array_is_refused(write):
    with pytest.raises(opforge.OpError, match="is a masked array"):
        write(np.ma.array(floats(0, 0), mask=[0, 1]))


def test_reads_and_refused_calls_leave_the_version_alone(torch, tmp_path):
    a, b = torch.zeros(2), torch.ones(2)
    with pytest.raises(opforge.OpError, match="does not broadcast"):
        opforge.call("copy_", a, torch.ones(3))
    assert a._version == 0
    opforge.call("copy_", a, b)
    program(tmp_path)(a, b)
    assert (a._version, b._version) == (2, 0)


def test_negated_and_conjugated_views_are_read_as_pytorch_reads_them(torch, tmp_path):
    z = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert opforge.call("view_as_real_copy", z).tolist() == [[1, -2], [3, 4]]
    assert opforge.call("clone", z.imag).tolist() == [-2, 4]
    assert opforge.call("clone", torch._neg_view(torch.ones(1).bfloat16())).tolist() == [-1]
    for net in program(tmp_path), model(tmp_path):
        assert net(floats(0, 0), z.imag).tolist() == [2, -4]
    with pytest.raises(opforge.OpError, match="out is a view with the conjugate bit set"):
        opforge.call("neg", floats(1, 2), out=z)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_masked_array_is_never_read(tmp_path, backend):
    plain = floats(1, 2)
    calls = {
        "self": lambda x: opforge.call("neg", x, backend=backend),
        "other": lambda x: opforge.call("add", plain, other=x, backend=backend),
        r"tensors\[1\]": lambda x: opforge.call("cat", [plain, x], backend=backend),
        "size": lambda x: opforge.call("full", x.astype(np.int64), 1.0, backend=backend),
        "main: b": lambda x: program(tmp_path, backend=backend)(plain.copy(), x),
        "net: b": lambda x: model(tmp_path, backend=backend)(plain.copy(), x),
    }
    for name, call in calls.items():
        call(plain)
        with pytest.raises(opforge.OpError, match=f"{name} is a masked array"):
            call(np.ma.array(plain, mask=[0, 1]))
    with pytest.raises(opforge.OpError, match="other is a masked array"):
        opforge.call("add.Tensor", plain, np.ma.masked, backend=backend)


@pytest.mark.parametrize("load", [program, model])
@pytest.mark.parametrize("fold", [True, False])
def test_a_written_input_may_not_overlap_a_read_one(tmp_path, load, fold):
    net, x = load(tmp_path, fold=fold), floats(0, 1, 2, 3)
    for b in x[:2], x[1:3], x[1::-1], x[:2].view(x.dtype.newbyteorder()):
        with pytest.raises(opforge.OpError, match="a is written, but shares memory with b"):
            net(x[:2], b)
    assert x.tolist() == [0, 1, 2, 3]
    assert net(x[::2], x[1::2]).tolist() == [-1, -3]  # interleaved, with no element in common
    assert x.tolist() == [10, 1, 12, 3]


@pytest.mark.parametrize("backend", [name for name in JUDGED if name != "cpu"])
def test_overlap_is_refused_on_every_backend(tmp_path, backend):
    net, x = program(tmp_path, backend=working_backend(backend).name), floats(0, 1, 2)
    with pytest.raises(opforge.OpError, match="a is written, but shares memory with b"):
        net(x[:2], x[1:])


def test_overlap_is_seen_through_a_negated_view(torch, tmp_path):
    z = torch.zeros(2, dtype=torch.complex64)
    with pytest.raises(opforge.OpError, match="a is written, but shares memory with b"):
        program(tmp_path)(z.imag, z.conj().imag)


def test_inputs_that_are_only_read_or_never_read_may_overlap(tmp_path):
    text = "def main(a: f32[2], b: f32[2], c: f32[2], unused: f32[2]):\n"
    net = program(tmp_path, text + "    return copy_(a, add(b, c))\n", backend="reference")
    a, b = floats(0, 0), floats(1, 2)
    assert net(a, b, b, a).tolist() == a.tolist() == [2, 4]


def test_a_models_state_is_not_also_its_input(tmp_path):
    net = Sketch()
    total, x = net.weight("total", floats(1, 2), "buffer"), net.input("x", [2])
    more = net.node("add.Tensor", [2], self=total, other=1)
    (tmp_path / "net.pt2").write_bytes(zipped(net.members(x, changed={"total": more})))
    loaded = opforge.program(tmp_path / "net.pt2", backend="reference")
    with pytest.raises(opforge.OpError, match="total is written, but shares memory with x"):
        loaded(loaded.state["total"])
    assert loaded.state["total"].tolist() == [1, 2]
