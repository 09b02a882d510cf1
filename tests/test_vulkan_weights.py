"""Quantized weights stay levels on the device."""

from dataclasses import replace

import numpy as np
import pytest
from vulkan_setup import check, minimal_device

from opforge import OpError
from opforge.core.arrays import NUMPY_DTYPES
from opforge.runner.backends import get_backend
from opforge.runner.backends.vulkan.buffers.kernels import Kernels
from opforge.runner.backends.vulkan.buffers.levels import Format, pack
from opforge.runner.backends.vulkan.buffers.weights import packed_in
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program

SHORT = {"int8": "i8", "uint8": "u8", "int32": "i32", "int64": "i64"}
SHORT |= {"float32": "f32", "float64": "f64", "bfloat16": "bf16"}
IN_GROUPS = "dequantize_affine(q, [1, 32], s, z, int8, None, None, float32)"
BY_CHANNEL = "dequantize_per_channel(q, s, z, 0, -128, 127, int8)"
rng = np.random.default_rng(0)


@pytest.fixture(scope="module", autouse=True)
def phone():
    with minimal_device() as device:
        yield device


def whole(low, high, *shape, dtype=np.int8):
    return rng.integers(low, high + 1, shape).astype(dtype)


def scales(*shape, dtype="float32"):
    """Eighths, so that sums are exact in any order."""
    return (whole(1, 15, *shape) / 8).astype(NUMPY_DTYPES[dtype])


def model(weight, result, x, **constants):
    given = {"x": x, **constants}
    types = ", ".join(f"{n}: {SHORT[a.dtype.name]}{list(a.shape)}" for n, a in given.items())
    text = f"def main({types}):\n    w = {weight}\n    return {result}"
    program = parse_program(text, "p.ops", load_catalog())
    known = dict(zip(program.inputs[1:], constants.values(), strict=True))
    return replace(program, inputs=program.inputs[:1], constants=known)


def formats(weight, result, x, **constants):
    """Of the packed weights, once the model has given the reference's very results."""
    program, vulkan = model(weight, result, x, **constants), get_backend("vulkan")
    wanted = get_backend("reference").run_program(program, [x])
    for got, want in zip(vulkan.prepare(program)([x]), wanted, strict=True):
        np.testing.assert_array_equal(got, want)
    return {each.records.format for each in packed_in(vulkan.folded(program, vulkan)[0]).values()}


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_linear_layer_reads_int4_groups(rows, has_zeros):
    q, z = whole(-8, 7, 37, 96), whole(-8 * has_zeros, 7 * has_zeros, 37, 3)
    x, linear = whole(-3, 3, rows, 96, dtype=np.float32), "addmm(b, x, t_copy(w))"
    found = formats(IN_GROUPS, linear, x, q=q, s=scales(37, 3), z=z, b=scales(37))
    assert found == {Format(32, 4, has_zeros)}


@pytest.mark.parametrize(
    ("shape", "groups"), [((5, 6, 3, 3), 1), ((6, 1, 3, 3), 6), ((7, 6, 1, 1), 1)]
)
def test_convolutions_read_int8_channels(shape, groups):
    convolved = f"convolution(x, w, s, [1], [0], [1], False, [0], {groups})"
    x, z = whole(-3, 3, 1, 6, 8, 8, dtype=np.float32), whole(-128, 127, shape[0], dtype=np.int32)
    found = formats(BY_CHANNEL, convolved, x, q=whole(-128, 127, *shape), s=scales(shape[0]), z=z)
    assert found == {Format(np.prod(shape[1:]), 8, True)}


def test_an_embedding_reads_a_table_that_is_larger_than_a_binding(phone):
    weight = IN_GROUPS.replace("float32", "bfloat16")
    q, s = whole(-8, 7, 300, 64), rng.uniform(0.1, 1, (300, 2)).astype(NUMPY_DTYPES["bfloat16"])
    with phone.restricted(binding_range=8192):
        found = formats(weight, "embedding(w, x)", rng.permutation(300), q=q, s=s, z=0 * q[:, :2])
    assert found == {Format(32, 4, False)}


def test_channels_may_be_the_last_dim_and_a_scale_may_be_a_number():
    x, q = whole(-3, 3, 1, 24, dtype=np.float32), whole(-128, 127, 24, 10)
    by_column = BY_CHANNEL.replace("z, 0", "None, 1")
    assert formats(by_column, "mm(x, w)", x, q=q, s=scales(10)) == {Format(24, 8, False)}
    as_one = "dequantize_per_tensor(q, 0.25, 128, 0, 255, uint8)"
    assert formats(as_one, "mm(x, w)", x, q=q.view(np.uint8)) == {Format(240, 8, False)}


def test_a_weight_is_widened_if_levels_would_not_give_its_values_or_cannot_be_read():
    q, z, x = whole(-128, 127, 6, 40), np.zeros(6, np.int32), np.arange(6)
    assert not formats(BY_CHANNEL, "embedding(w, x)", x, q=q, s=rng.uniform(0.1, 1, 6), z=z)
    assert not formats(BY_CHANNEL, "add(x, w)", scales(40), q=q, s=scales(6), z=z)


def test_a_scale_of_zero_is_still_refused():
    constants = {"q": whole(-8, 7, 2, 40), "s": np.float32([1, 0]), "z": np.zeros(2, np.int32)}
    program = model(BY_CHANNEL, "embedding(w, x)", np.arange(2), **constants)
    with pytest.raises(OpError, match="scale"):
        get_backend("vulkan").prepare(program)([np.arange(2)])


def test_int4_weights_take_under_a_sixth_of_float32_on_the_device(phone):
    def in_use():
        usage = phone.usage()
        return usage.bytes - usage.idle_bytes

    q, x = whole(-8, 7, 256, 1024), whole(-3, 3, 1, 1024, dtype=np.float32)
    program = model(IN_GROUPS, "mm(x, t_copy(w))", x, q=q, s=scales(256, 32), z=0 * q[:, :32])
    before, allocated = in_use(), phone.usage().bytes
    run = get_backend("vulkan").prepare(program)
    run([x])
    assert q.size / 2 < in_use() - before < 4 * q.size / 6
    assert phone.usage().bytes - allocated < q.size  # nor were they widened for a while


@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 15, "u1"), (0, 255, "u1"), (-3, 12, "i1")])
def test_packing_keeps_every_value(low, high, dtype):
    q, z, s = (
        whole(low, high, 50, 13, dtype=dtype),
        whole(low, high, 50, 1, dtype=int),
        scales(50, 1),
    )
    records = pack(q, z, s)
    assert records.format.width == (4 if high < 16 else 8)
    np.testing.assert_array_equal(records.values(), (q - z) * s)


@pytest.mark.parametrize("run", [2, 3, 7, 9, 32, 96, 4097, 2**20 - 1])
def test_a_run_divides_every_offset(run):
    _, multiplier, shift = Format(run, 4, False).divisor
    last = (2**31 - 1) // run * run
    assert multiplier < 2**32
    for at in (0, run - 1, run, last - 1, last, 2**31 - 1):
        assert at * multiplier >> 32 + shift == at // run


def test_products_of_int8_matrices_are_tiled(monkeypatch):
    paths, dispatch = [], Kernels.dispatch

    def noting(self, shader, *others):
        paths.append((shader.source.stem, "OF_TILED" in shader.defines))
        dispatch(self, shader, *others)

    monkeypatch.setattr(Kernels, "dispatch", noting)
    check("_int_mm", whole(-128, 127, 20, 70), whole(-128, 127, 70, 33))
    check("_weight_int8pack_mm", scales(20, 70), whole(-128, 127, 33, 70), scales(33))
    assert paths == [("aten__int_mm", True), ("aten__weight_int8pack_mm", True)]
