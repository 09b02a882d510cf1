"""A model's assertions on data are checked at each call."""

import math

import numpy as np
import pytest
from fuzz._archives import GRAPH, Sketch, form, zipped
from small_models import module_of

import opforge
from opforge.cli.main import main
from opforge.testing import JUDGED, working_backend

REFUSAL = "the model's assertion in guard fails: x is too large"


def saved(folder, members):
    (folder / "net.pt2").write_bytes(zipped(members))
    return str(folder / "net.pt2")


def guarded(dtype="float32"):
    """Asserts that x is below 2, and doubles it."""
    net = Sketch()
    x = net.input("x", [1], dtype)
    doubled = net.node("add.Tensor", form([1], dtype), self=x, other=x)
    small = net.node("lt.Scalar", form([1], "bool"), self=x, other=2)
    net.node("_assert_async.msg", None, module="guard", self=small, assert_msg="x is too large")
    return net, doubled


@pytest.mark.parametrize("backend", ["reference", *JUDGED])
@pytest.mark.parametrize("fold", [True, False])
def test_every_backend_checks_at_each_call(tmp_path, backend, fold):
    net, doubled = guarded()
    path = saved(tmp_path, net.members(doubled))
    model = opforge.program(path, backend=working_backend(backend).name, fold=fold)
    for _ in range(2):
        assert model(np.float32([1])).tolist() == [2]
        with pytest.raises(opforge.OpError, match=REFUSAL):
            model(np.float32([2]))


@pytest.mark.parametrize("backend", ["cpu", "portable", "reference", "vulkan", "stablehlo", "tosa"])
def test_a_failed_assertion_leaves_inputs_and_state_alone(tmp_path, backend):
    net, doubled = guarded()
    count = net.weight("count", np.float32([0]), "buffer")
    more = net.node("add.Tensor", [1], self=count, other=1)
    members = net.members(more, changed={"x": doubled, "count": more})
    specs = members[GRAPH]["graph_module"]["signature"]["output_specs"]
    specs[0] = {"user_input_mutation": {"user_input_name": "x"}}
    model = opforge.program(saved(tmp_path, members), backend=working_backend(backend).name)
    model(x := np.float32([1]))
    with pytest.raises(opforge.OpError, match=REFUSAL):
        model(x)
    assert (x.tolist(), model.state["count"].tolist()) == ([2], [1])


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_an_assertion_on_weights_survives_constant_folding(tmp_path, backend):
    def load(value):
        net = Sketch()
        net.node("_assert_async.default", None, self=net.weight("w", np.float32([value])))
        path = saved(tmp_path, net.members(net.input("x", [1])))
        return opforge.program(path, backend=working_backend(backend).name)

    assert load(0.5)(np.float32([3])).tolist() == [3]
    with pytest.raises(opforge.OpError, match="assertion fails: a tensor is zero"):
        load(0)(np.float32([3]))


def test_commands_blame_the_input_and_lower_leaves_the_assertion_out(tmp_path, capsys):
    net, doubled = guarded("int64")
    path = saved(tmp_path, net.members(doubled))
    for command in ["run"], ["run", "--no-fold"], ["check"]:
        assert main([*command, path, "@[5]"]) == 2
        assert REFUSAL in capsys.readouterr().err
    assert main(["check", path, "@[1]"]) == 0
    assert {main(["run", path, "--seed", str(seed)]) for seed in range(8)} == {0}
    capsys.readouterr()
    assert main(["lower", path, "--to", "stablehlo"]) == 0
    text = capsys.readouterr().out
    assert "stablehlo.add" in text and "stablehlo.compare" not in text


def asserting(folder, dtype, function, operands, expected):
    """That `function` of n.item() and the operands is `expected`."""
    net = Sketch()
    n = net.node("_local_scalar_dense.default", "#", self=net.input("n", [], dtype))
    named = dict(zip("abc", [n, *operands], strict=False))
    value = net.node(function, "#", **named)
    net.nodes[-1]["target"] = function
    holds = net.node("_operator.eq", "#", a=value, b=expected)
    net.node("_assert_scalar.default", None, self=holds, assert_msg="it differs")
    return opforge.program(saved(folder, net.members(n)), backend="reference")


@pytest.mark.parametrize(
    ("function", "operands", "passes", "expected", "fails"),
    [
        ("_operator.add", [2**40], 1, 2**40 + 1, 0),
        ("_operator.sub", [0.1], 0.5, 0.5 - 0.1, 0.25),
        ("_operator.mul", [3], -2, -6, 2),
        ("_operator.floordiv", [2], -3, -2, -2),
        ("_operator.mod", [3], -1, 2, 1),
        ("_operator.truediv", [3], 1, 1 / 3, 0),
        ("_operator.pow", [2], -3, 9, 2),
        ("_operator.lshift", [2], 3, 12, 2),
        ("_operator.rshift", [1], -3, -2, -2),
        ("_operator.neg", [], 3, -3, -3),
        ("_operator.and_", [True], True, True, False),
        ("_operator.or_", [4], 1, 5, 2),
        ("_operator.gt", [0.1], 0.1, True, 0.0625),  # float32's 0.1 is above Python's
        ("_operator.le", [0.5], 0.5, True, math.nan),
        ("torch.sym_not", [], False, True, True),
        ("torch.sym_ite", [7, 8], True, 7, False),
        ("torch.sym_max", [2], 1, 2, 3),
        ("torch.sym_min", [2], 3, 2, 1),
        ("torch.sym_float", [], 3, 3.0, 2),
        ("torch.sym_int", [], -1.5, -1, -2.0),
        ("torch._sym_sqrt", [], 2, math.sqrt(2), 3),
        ("math.floor", [], -1.5, -2, -1.0),
        ("math.ceil", [], 1.5, 2, 1.0),
        ("builtins.round", [], 2.5, 2, 3.5),
    ],
)
def test_arithmetic_on_an_item_is_pythons(tmp_path, function, operands, passes, expected, fails):
    dtype = {bool: "bool", int: "int64", float: "float32"}[type(passes)]
    model = asserting(tmp_path, dtype, function, operands, expected)
    assert model(np.array(passes, dtype)) == np.array(passes, dtype).item()
    with pytest.raises(opforge.OpError, match="assertion fails: it differs"):
        model(np.array(fails, dtype))


@pytest.mark.parametrize(
    ("op", "limits", "admitted"),
    [
        ("sym_constrain_range", {"min": -1, "max": 1}, [-1, 0, 1]),
        ("sym_constrain_range", {"max": 0}, [-2, -1, 0]),
        ("sym_constrain_range_for_size", {}, [0, 1, 2]),
    ],
)
def test_an_item_must_be_in_its_range(tmp_path, op, limits, admitted):
    net = Sketch()
    n = net.node("_local_scalar_dense.default", "#", self=net.input("n", [], "int64"))
    net.node(f"{op}.default", None, size=n, **limits)
    model = opforge.program(saved(tmp_path, net.members(n)), backend="reference")
    assert [model(np.array(n)) for n in admitted] == admitted
    for outside in {*range(-2, 3)} - {*admitted}:
        with pytest.raises(opforge.OpError, match="a number must be at"):
            model(np.array(outside))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("call", "bad", "words"),
    [
        ("torch.normal(x, x)", -1, "std must be 0 or more"),
        ("torch.histogram(x, 4)[0]", np.inf, "range must be finite"),
    ],
)
def test_data_that_pytorchs_op_refuses_is_refused(torch, tmp_path, call, bad, words):
    module = module_of(torch, lambda self, x: eval(call, {"torch": torch, "x": x}))
    torch.export.save(torch.export.export(module, (torch.ones(3),)), tmp_path / "m.pt2")
    net = opforge.program(tmp_path / "m.pt2", backend="reference")
    assert np.isfinite(net(np.float32([1, 2, 3]))).all()
    with pytest.raises(opforge.OpError, match=words):
        net(np.float32([1, bad, 3]))
