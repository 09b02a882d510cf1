"""Reading `.pt2` archives that the tests write themselves, so that none needs PyTorch."""

import io
import json
import os
import pickle
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from fuzz._archives import EXAMPLES, GRAPH, WEIGHTS, Sketch, form, zipped

import opforge
from opforge.cli.main import main
from opforge.runner.frontends.pt2 import archive, decomposing

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
W = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
N = ("Symbol('s0', positive=True, integer=True)", 2)


@pytest.fixture(autouse=True)
def in_a_folder_without_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decomposing, "torch_version", lambda: None)


def saved(members, name="net.pt2", **options):
    with open(name, "wb") as stream:
        stream.write(members if isinstance(members, bytes) else zipped(members, **options))
    return name


def loaded(members, **options):
    return opforge.program(saved(members, **options), backend="reference")


def layer(rows=2):
    net = Sketch()
    w, x = net.weight("w", W), net.input("x", [rows, 3])
    y = net.node("mm.default", [rows, 4], module="block.linear", self=x, mat2=w)
    return net, net.node("relu.default", [rows, 4], module="block.act", self=y)


def layer_members():
    net, y = layer()
    return net.members(y, examples=[X])


def said(capsys, *words, status=0):
    assert main(words) == status
    out, err = capsys.readouterr()
    return out + err


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_weights_are_constants_and_steps_know_their_module(compression):
    net = loaded(layer_members(), compression=compression)
    np.testing.assert_allclose(net(x=X), np.maximum(X @ W, 0), atol=1e-6)
    assert [tensor.name for tensor in net.program.inputs] == ["x"]
    assert [step.module for step in net.program.steps] == ["block.linear", "block.act"]


def test_tied_strided_and_bfloat16_weights():
    net, storage = Sketch(), np.arange(14, dtype=np.float32)
    turned = form([3, 4], strides=[1, 3], offset=2)
    a, b = (net.weight(name, storage, file="both", layout=turned) for name in "ab")
    row = net.weight("row", storage, file="both", layout=form([2, 3], strides=[0, 2]))
    half = net.weight("half", W.astype(ml_dtypes.bfloat16))
    model = loaded(net.members((a, b, row, half)))
    got = model()
    assert got[0].tolist() == got[1].tolist() == storage[2:].reshape(4, 3).T.tolist()
    assert got[2].tolist() == [[0, 2, 4]] * 2
    assert got[3].tobytes() == W.astype(ml_dtypes.bfloat16).tobytes()
    assert len(model.program.constants) == 3
    assert all(
        a.flags.c_contiguous and not a.flags.writeable for a in model.program.constants.values()
    )
    assert all(array.flags.writeable for array in got) and not np.shares_memory(*got[:2])


def test_a_mapped_file_that_is_overwritten_is_noticed(monkeypatch):
    monkeypatch.setattr(archive, "MAPPED_FROM", 0)
    net = loaded(layer_members())
    np.testing.assert_allclose(net(X), np.maximum(X @ W, 0), atol=1e-6)
    saved(b"PK")
    with pytest.raises(opforge.BadInput, match="overwritten while its weights were in use"):
        net(X)


def test_buffers_keep_their_new_values_between_calls():
    net = Sketch()
    a, b = (net.weight(n, np.full(3, i, np.float32), "buffer") for i, n in enumerate("ab", 1))
    total = net.node("add.Tensor", [3], self=b, other=net.input("x", [3]))
    model = loaded(net.members(a, changed={"a": total, "b": a}))
    assert [model(np.full(3, 10, np.float32))[0] for _ in range(3)] == [1, 12, 11]
    assert [array[0] for array in model.state.values()] == [22, 11]


def test_threads_lose_no_change_to_a_buffer():
    net = Sketch()
    count = net.weight("count", np.zeros(50_000, np.float32), "buffer")
    more = net.node("add.Tensor", [50_000], self=count, other=1)
    model = loaded(net.members(more, changed={"count": more}))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: model()[-1], range(100))) == [*range(1, 101)]


def test_an_input_in_the_other_byte_order_is_written_too():
    net = Sketch()
    doubled = net.node("mul.Tensor", [2, 3], self=net.input("x", [2, 3]), other=2)
    members = net.members(doubled, changed={"x": doubled})
    specs = members[GRAPH]["graph_module"]["signature"]["output_specs"]
    specs[0] = {"user_input_mutation": {"user_input_name": "x"}}
    loaded(members)(x := X.astype(X.dtype.newbyteorder()))
    assert x.tolist() == (2 * X).tolist()


def test_a_field_that_was_none_at_export_is_not_ignored():
    net = Sketch()
    x = net.input("batch_x", [2, 3])
    net.takes = {"batch": {"x": 0}}
    members = net.members(x)
    call = members[GRAPH]["graph_module"]["module_call_graph"][0]["signature"]
    call["in_spec"] = call["in_spec"].replace(json.dumps('["x"]'), json.dumps('[["x"], ["mask"]]'))
    model = loaded(members)
    assert model(SimpleNamespace(x=X, mask=None)).tolist() == X.tolist()
    with pytest.raises(opforge.OpError, match=r"batch\.mask must be None, as it was at export"):
        model(SimpleNamespace(x=X, mask=X))


def test_arguments_and_results_nest_as_they_did():
    net = Sketch()
    x, y = net.input("pair_0", [2, 3]), net.input("pair_1_y", [2, 3])
    net.takes = {"pair": [0, {"y": 0}]}
    net.constant_input("scale", 2)
    less = net.node("sub.Tensor", [2, 3], self=x, other=y, alpha=2)
    model = loaded(net.members({"less": less, "rest": [None, (3,)]}))
    for got in (model([X, {"y": X}]), model(pair=(X, {"y": X}), scale=2)):
        assert got["less"].tolist() == (-X).tolist() and got["rest"] == [None, (3,)]
    with pytest.raises(opforge.OpError, match="scale is 3, but was exported as 2"):
        model([X, {"y": X}], 3)
    with pytest.raises(opforge.OpError, match=r"pair\[1\] must be a dict with the keys 'y'"):
        model([X, {"z": X}])


def dynamic():
    net, y = layer(N)
    twice = (f"Mul(Integer(2), {N[0]})", 4)
    other = net.input("z", [twice, 2])
    rows = net.node("_operator.mul", "#", a=net.node("sym_size.int", "#", self=y, dim=0), b=2)
    flat = net.node("view.default", [twice, 2], self=y, size=[rows, -1])
    net.ranges["s0"], net.guards = (2, 8), ["L['x'].size()[0] != 5", "L['x'].stride()[0] == 9"]
    return net.members((net.node("add.Tensor", [twice, 2], self=flat, other=other), rows))


def test_dynamic_dims_follow_the_inputs_and_each_shape_is_prepared_once(monkeypatch):
    net, made = loaded(dynamic()), []
    program = net.model.program
    monkeypatch.setattr(net.model, "program", lambda shapes: made.append(shapes) or program(shapes))
    for rows in (1, 7, 2, 7, 1):
        x = np.resize(X, (rows, 3))
        got, count = net(x, np.ones((2 * rows, 2), np.float32))
        np.testing.assert_allclose(got, np.maximum(x @ W, 0).reshape(-1, 2) + 1, atol=1e-6)
        assert count == 2 * rows
    assert [shapes["x"] for shapes in made] == [(1, 3), (7, 3)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["9x3"], "x is float32[9,3], but the model was exported for x.shape[0] <= 8"),
        (["5x3"], "x is float32[5,3], but the model was exported for x.shape[0] != 5"),
        (["3x3", "4x2"], "z is float32[4,2], but its dim 0 must be 6, to go with x.shape[0]"),
        (["3x4"], "x is float32[3,4], but must be float32[*,3]"),
        (["z=f16:4x2"], "z is float16[4,2], but must be float32[*,2]"),
        (["xx=3x3"], "there is no input 'xx'; did you mean 'x'?"),
    ],
)
def test_wrong_inputs_are_named(capsys, words, message):
    assert message in said(capsys, "run", saved(dynamic()), *words, status=2)


@pytest.mark.parametrize(
    "guard",
    [
        "L['batch']['input-ids'].size()[0] % 2 == 0",
        "L['X'].size()[0] % 2 == 0",
        "L['flat_args'][0].size()[0] % L['step'] == 0",
        "L['kwargs']['batch']['input-ids'].size()[0] % 2 == (0 if 1 < 2 else 1)",
    ],
)
def test_guards_hold_however_they_name_an_input(guard):
    net = Sketch()
    x = net.input("x", [N, 3])
    net.takes, net.guards = {"batch": {"input-ids": 0}}, [guard]
    net.constant_input("step", 2)
    model = loaded(net.members(x))
    assert model({"input-ids": np.resize(X, (4, 3))}).shape == (4, 3)
    with pytest.raises(opforge.OpError, match=r"x is float32\[5,3\], but .* x.shape\[0\] % "):
        model({"input-ids": np.resize(X, (5, 3))})


@pytest.mark.parametrize("guard", ["L['y'].size()[0] < 3", "math.cos(L['x'].size()[0]) < 0"])
def test_a_guard_that_cannot_be_tested_admits_only_the_examples_sizes(guard):
    net, y = layer(N)
    net.guards = [guard]
    model = loaded(net.members(y))
    assert model(X).shape == (2, 4)
    with pytest.raises(opforge.OpError, match="takes only the sizes of its example"):
        model(np.resize(X, (6, 3)))


def test_as_strided_addresses_the_memory_that_pytorch_had():
    net = Sketch()
    x = net.input("x", [2, 3])
    net.forms["x"] = form([2, 3], strides=[1, 2])
    layout = form([2, 2], strides=[1, 2], offset=2)
    part = net.node("slice.Tensor", layout, self=x, dim=1, start=1)
    y = net.node("as_strided.default", [3], self=part, size=[3], stride=[1])
    assert loaded(net.members(y))(X).tolist() == X.T.ravel()[2:5].tolist()


def reading_a_number(dtype="int64"):
    net = Sketch()
    x, n = net.input("x", [3], "int64"), net.input("n", [1], dtype)
    return net, x, net.node("_local_scalar_dense.default", "#", self=n)


@pytest.mark.parametrize(
    ("function", "factors"),
    [("_operator.eq", [0, 1]), ("_operator.ne", [1, 0]), ("torch.sym_ite", [4, 3])],
)
def test_a_number_from_data_is_not_compared_at_load(function, factors):
    net, x, n = reading_a_number()
    more = {"c": 4} if function == "torch.sym_ite" else {}
    factor = net.node(function, "#", a=n, b=3, **more)
    y = net.node("mul.Tensor", form([3], "int64"), self=x, other=factor)
    model = loaded(net.members(y))
    assert [model(np.ones(3, np.int64), np.array([n]))[0] for n in (0, 3)] == factors


def test_a_number_from_data_may_be_asserted_on_multiplied_by_and_returned(capsys):
    net, x, n = reading_a_number("bfloat16")
    net.node("_assert_scalar.default", None, self=net.node("_operator.eq", "#", a=n, b=3))
    members = net.members((n, net.node("mul.Tensor", [3], self=x, other=n)))
    number, y = loaded(members)(np.array([1, 257, 1001]), np.array([3], ml_dtypes.bfloat16))
    assert (type(number), number, y.tolist()) == (float, 3, [3, 771, 3003])
    run = ["run", saved(members), "n=bf16@[3]", "--backend", "reference"]
    assert "out_0: float32[]" in said(capsys, *run)


def test_an_unused_value_is_not_carried_past_a_size_from_data():
    net, x, n = reading_a_number()
    unused = net.node("neg.default", form([3], "int64"), self=x)
    unknown = {"as_expr": {"expr_str": "Symbol('u0')", "hint": None}}
    y = net.node("slice.Tensor", form([1], "int64") | {"sizes": [unknown]}, self=x, dim=0, end=n)
    net.node("abs.default", form([3], "int64"), self=unused)
    assert loaded(net.members(y))(np.arange(3), np.array([2])).tolist() == [0, 1]


def test_a_weight_that_only_gives_a_number_is_compared_with_its_checksum():
    net, value = Sketch(), np.array([1.2345], np.float32)
    number = net.node("_local_scalar_dense.default", "#", self=net.weight("w", value))
    contents = zipped(net.members(number)).replace(value.tobytes(), (-value).tobytes())
    with pytest.raises(opforge.BadInput, match="fails its checksum"):
        loaded(contents)


def test_a_model_exported_with_float64_as_the_default_keeps_its_digits():
    net, wide = Sketch(), form([2], "float64")
    thirds = net.node("div.Tensor", wide, self=net.input("i", [2], "int64"), other=3)
    tenths = net.node("full.default", wide, size=[2], fill_value=0.1)
    got = loaded(net.members((thirds, tenths)))(np.array([1, 2]))
    assert [array.tolist() for array in got] == [[1 / 3, 2 / 3], [0.1, 0.1]]


def test_the_seed_fixes_random_steps():
    net = Sketch()
    path = saved(net.members(net.node("rand.default", [8], size=[8])))
    a, b, c = (opforge.program(path, backend="reference", seed=seed)() for seed in (1, 1, 2))
    assert a.tolist() == b.tolist() != c.tolist()


def test_random_numbers_go_on_from_shape_to_shape():
    net = Sketch()
    net.input("x", [N])
    path = saved(net.members(net.node("rand.default", [8], size=[8])))

    def sequence(sizes, seed):
        model = opforge.program(path, backend="reference", seed=seed)
        return [model(np.ones(size, np.float32)).tobytes() for size in sizes]

    assert sequence([2, 3, 2, 4], 1) == sequence([5, 5, 5, 5], 1)
    assert len({*sequence([2, 3, 2, 4], 1), *sequence([2, 3, 2, 4], None)}) == 8


def test_run_uses_the_example_inputs_and_saves_and_expects(capsys):
    run = ["run", saved(layer_members()), "--backend", "portable", "--no-fold"]
    assert "matches the reference" in said(capsys, *run, "--save", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), np.maximum(X @ W, 0), atol=1e-6)
    assert "matches y.npy" in said(capsys, *run, "--expect", "y.npy")
    assert "FAIL" in said(capsys, *run, "2x3", "--expect", "y.npy", status=1)
    np.save("y.npy", np.load("y.npy") * np.float32(1.0001))
    assert "FAIL" in said(capsys, *run, "--expect", "y.npy", status=1)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_in_an_archive_runs(capsys):
    members = layer_members()
    members[EXAMPLES] = zipped({"data.pkl": pickle.dumps(((MakesAFolder(),), {}))})
    members[GRAPH]["guards_code"] = ["__import__('os').mkdir('ran')"]
    text = said(capsys, "run", saved(members), "--backend", "reference")
    assert re.search(r"they need \w+\.mkdir\), so random ones are used", text)

    net, y = layer(("__import__('os').mkdir('ran')", 2))
    assert "is not an expression of sizes" in said(capsys, "run", saved(net.members(y)), status=2)

    members[WEIGHTS]["config"]["net.w"]["use_pickle"] = True
    members["data/weights/w"] = pickle.dumps(MakesAFolder())
    assert "net.w is a tensor subclass" in said(capsys, "run", saved(members), status=3)
    assert not os.path.exists("ran")


def with_gaps():
    net, y = layer()
    for _ in range(2):
        y = net.node("torch.ops.acme.warp.default", [2, 4], module="block.warp", x=y)
    y = net.node("special_airy_ai.default", [2, 4], x=net.node("tanh.default", [2, 4], self=y))
    unknown = {"as_expr": {"expr_str": "Symbol('u0')", "hint": None}}
    found = form([1, 2], "int64") | {"sizes": [unknown, {"as_int": 2}]}
    return saved(net.members(net.node("nonzero.default", found, self=y)))


@pytest.mark.parametrize("command", ["run", "check", "list --for", "export --to c -o out --for"])
def test_missing_ops_are_listed_at_once(capsys, command):
    text = said(capsys, *command.split(), with_gaps(), status=3)
    assert "acme::warp (2 calls, the first in block.warp)" in text
    assert "aten::special_airy_ai (1 call at the top level)" in text
    assert "pip install 'opforge[torch]'" in text


def test_list_counts_ops_and_says_what_each_backend_lacks(capsys):
    assert main(["list", "--for", with_gaps(), "--json"]) == 3
    report = json.loads(capsys.readouterr().out)
    counts = {op["name"]: op["count"] for op in report["ops"]}
    assert counts == {"acme::warp": 2} | {
        f"aten::{name}": 1 for name in ("mm", "relu", "tanh", "special_airy_ai", "nonzero")
    }
    assert report["lacks"]["cpu"] == report["missing"] == ["acme::warp", "aten::special_airy_ai"]

    with open("wide.ops", "w") as stream:
        stream.write("def main(x: f64[2]):\n    return relu(x)\n")
    assert re.search("tosa lacks relu: .*float64", said(capsys, "list", "--for", "wide.ops"))
    text = said(capsys, "list", "--for", saved(layer_members()))
    assert re.search(r"mm +1 +float32 +yes", text) and "vulkan-texture lacks mm" in text


def test_export_writes_only_what_the_model_needs(capsys):
    words = ["export", "--to", "c", "--for", saved(layer_members()), "-o", "out", "--json"]
    report = json.loads(said(capsys, *words))
    assert (sorted(report["ops"]), report["dtypes"]) == (["aten::mm", "aten::relu"], ["float32"])


def changed(member, change):
    members = layer_members()
    members[member] = change(members.get(member)) or members[member]
    return zipped(members)


def npz():
    np.savez(stream := io.BytesIO(), x=X)
    return stream.getvalue()


def unpacking_to_too_much():
    return zipped(layer_members() | {"extra/zeros": bytes(17 << 20)}, zipfile.ZIP_DEFLATED)


def huge(document):
    document["config"]["net.w"]["tensor_meta"]["sizes"][0]["as_int"] = 2**40


BAD_FILES = {
    "is truncated or damaged": lambda: zipped(layer_members())[:-40],
    "is empty": lambda: b"",
    "is an ExecuTorch program (.pte), not a .pt2": lambda: b"\x20\0\0\0ET12" + bytes(30),
    "is an ONNX model, not a .pt2": lambda: b"\x08\x0a\x12\x07pytorch",
    "is a pickle, as from torch.save": lambda: pickle.dumps({}),
    "is a Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "is a checkpoint from torch.save": lambda: zipped({"data.pkl": b""}),
    "is a TorchScript model": lambda: zipped({"data.pkl": b"", "constants.pkl": b""}),
    "is an .npz file": npz,
    "PyTorch 2.7 and earlier": lambda: zipped({"serialized_exported_program.json": b"{}"}),
    "has archive version '7', but": lambda: changed("archive_version", lambda _: b"7"),
    "has schema version 9.20, but": lambda: changed(
        GRAPH, lambda document: document["schema_version"].update(major=9)
    ),
    "is not JSON": lambda: changed(GRAPH, lambda _: b"[" * 100_000),
    "holds 44 bytes, but its float32[3, 4] takes 48": lambda: changed(
        "data/weights/w", lambda stored: stored[:-4]
    ),
    f"holds 48 bytes, but its float32[{2**40}, 4]": lambda: changed(WEIGHTS, huge),
    "fails its checksum": lambda: zipped(layer_members()).replace(W.tobytes(), W[::-1].tobytes()),
    "the limit is 100 times its size": unpacking_to_too_much,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_file_that_cannot_be_read_is_said_to_be_what_it_is(capsys, message):
    assert message in said(capsys, "run", saved(BAD_FILES[message]()), status=2)


def test_arithmetic_on_sizes_is_bounded(capsys):
    net, y = layer()
    size = net.node("_operator.pow", "#", a=9, b=net.node("_operator.pow", "#", a=9, b=9))
    assert "too large" in said(capsys, "run", saved(net.members((y, size))), status=3)
