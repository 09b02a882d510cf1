"""A program's constants on Vulkan and in MLIR: sent once, and folded where they can be."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from lowerings import installed
from vulkan_setup import counting, data, validated_device

import opforge
from opforge.core.system.channel import Channel
from opforge.runner.backends import get_backend
from opforge.runner.backends.mlir import DIALECTS, lower, tools
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import read_program

LOOKUP = """\
def main(ids: i64[2, 3], mask: i64[2, 3], table: f32[40, 16], w: f32[8, 16], order: i64[3]):
    rows = view_copy(embedding(table, ids), [6, 16])
    y = view_copy(mm(rows, permute_copy(w, [1, 0])), [2, 3, 8])
    kept = unsqueeze_copy(ne.Scalar(mask, 0), 2)
    return index_select(mul.Tensor(y, kept), 1, order), w
"""
BLOCK = """\
def main(x: f32[1, 4, 5, 5], w: f32[6, 4, 3, 3], b: f32[6], scale: f32[6, 1, 1]):
    return mul.Tensor(convolution(x, w, b, [1, 1], [1, 1], [1, 1], False, [0, 0], 1), scale), b
"""
IDS, MASK = np.array([[0, 39, 7], [3, 3, 1]]), np.array([[1, 1, 0], [-5, 0, 1]])


def with_constants(folder, text, **given):
    """Its float inputs but `x` become constants, as do those that are given."""
    (folder / "p.ops").write_text(text)
    program = read_program(folder / "p.ops", load_catalog(), 0)
    constants = {
        tensor: given[tensor.name] if tensor.name in given else data(*tensor.shape)
        for tensor in program.inputs
        if tensor.name in given or (tensor.dtype == "float32" and tensor.name != "x")
    }
    for array in constants.values():
        array.flags.writeable = False
    inputs = tuple(tensor for tensor in program.inputs if tensor not in constants)
    return replace(program, inputs=inputs, constants=constants)


@pytest.fixture
def lookup(tmp_path):
    return with_constants(tmp_path, LOOKUP, order=np.array([2, 0, 0]))


def assert_right(run, program, inputs):
    expected = get_backend("reference").run_program(program, inputs)
    for got, wanted in zip(run(inputs), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
        assert got.flags.writeable


@pytest.mark.parametrize("name", ["vulkan", "vulkan-texture"])
def test_a_second_run_uploads_only_its_inputs(tmp_path, name):
    program = with_constants(tmp_path, BLOCK)
    with validated_device() as device:
        run = get_backend(name).prepare(program)
        assert_right(run, program, [data(1, 4, 5, 5)])
        with counting(device) as counts:
            assert_right(run, program, [data(1, 4, 5, 5) + 1])
    assert counts["uploads"] == 1


def test_weights_are_uploaded_again_after_a_refusal_or_on_a_new_device(tmp_path, monkeypatch):
    text = "def main(x: f32[4], i: i64[2], w: f32[4]):\n    return index_select(add(x, w), 0, i)\n"
    program, x = with_constants(tmp_path, text), data(4)
    monkeypatch.setenv("OPFORGE_VULKAN_STAGING", "1")  # so that a refusal discards the uploads
    with validated_device() as device:
        run = get_backend("vulkan").prepare(program)
        with pytest.raises(opforge.OpError, match="index_select"):
            run([x, np.array([0, 4])])
        assert_right(run, program, [x, np.array([3, 1])])
        device.close()
        assert_right(run, program, [x, np.array([0, 2])])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_worker_is_sent_weights_once_and_drops_them(tmp_path, dialect, monkeypatch):
    installed(dialect)
    program, requests = with_constants(tmp_path, LOOKUP, order=np.array([2, 0, 0])), []
    send = Channel.send
    monkeypatch.setattr(Channel, "send", lambda to, r: (requests.append(r), send(to, r)))
    run = get_backend(dialect).prepare(program)
    assert_right(run, program, [IDS, MASK])
    assert_right(run, program, [IDS[::-1], 1 - MASK])
    tools.TOOLS.stop()
    assert_right(run, program, [IDS, MASK])
    with pytest.raises(opforge.OpError, match="embedding"):
        run([IDS + 2**40, MASK])
    sent = [len(args[0]) if request == "hold" else request for request, args in requests]
    assert sent == [1, "run", "run", 1, "run"]
    del run, program
    gc.collect()
    opforge.call("neg", data(2), backend=dialect)
    assert requests[-2] == ("hold", ({}, set()))


def test_tosa_refuses_a_mask_that_it_cannot_carry(lookup):
    installed("tosa")
    with pytest.raises(opforge.Unsupported, match="mask holds 4294967296"):
        get_backend("tosa").run_program(lookup, [IDS, np.full_like(MASK, 2**32)])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_weights_are_in_the_module_or_are_its_last_parameters(lookup, dialect):
    table, w, _ = lookup.constants.values()
    whole, apart = lower(lookup, dialect), lower(lookup, dialect, weights_apart=True)
    assert w.T.tobytes().hex().upper() in whole.text  # transposed while lowering
    assert not whole.weights and '"0x' not in apart.text
    signature = next(line for line in apart.text.splitlines() if "func.func" in line)
    places = [signature.index(f"%{name}:") for name in ("ids", "mask", *apart.weights)]
    assert places == sorted(places)
    assert apart.weights["table"].tobytes() == table.tobytes()
