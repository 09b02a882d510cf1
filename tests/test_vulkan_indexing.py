"""The indexing header on the device, in both widths, and the host's choice between them."""

import math
import re

import numpy as np
import pytest
from vulkan_setup import validated_device

import opforge
from opforge.core.errors import BadInput
from opforge.core.paths import GENERATED
from opforge.runner.backends.vulkan.buffers.indexing import (
    GROUP_SIZE,
    Dim,
    Nest,
    ceil_div,
    dims_of,
    fits_16_bits,
)
from opforge.runner.backends.vulkan.buffers.kernels import Bound, Kernels, Shader
from opforge.runner.backends.vulkan.host import GLSL

PROBE = """#version 450
#extension GL_GOOGLE_include_directive : require
#define OF_OPERANDS 2
#include "indexing.glsl"
layout(local_size_x = OF_GROUP_SIZE) in;
layout(binding = 1) writeonly buffer Found { uint found[][6]; };
void main() {
    const uvec3 extents = of_parameter(0).xyz;
    const of_nest nest = of_nest_at(1);
    const uint index = of_invocation_index(OF_GROUP_SIZE);
    if (index >= nest.count) return;
    const of_position p = of_position_of(index, extents);
    uint at[OF_OPERANDS];
    of_locate(nest, index, at);
    found[index] = uint[](p.z, p.y, p.x, of_index_of(p, extents), at[0], at[1]);
}
"""


@pytest.fixture(scope="module")
def device():
    with validated_device() as device:
        yield device


@pytest.fixture(scope="module")
def probe(device, tmp_path_factory):
    source = tmp_path_factory.mktemp("indexing") / "probe.comp"
    source.write_text(PROBE)

    def run(shape, preferred, nest=None, forced=None):
        """The width that was used, and what each invocation found."""
        nest = nest or Nest.of([Dim(math.prod(shape), (1, 0))], [0, 0])
        found = np.empty((nest.count, 6), np.int32)
        with device.batch() as batch:
            kernels = Kernels(device, batch, preferred)
            bits = forced or kernels.index_bits(max(max(shape) - 1, 0))
            out = kernels.empty(found.shape, "int32")
            rows = [shape[::-1], *nest.rows(nest.starts)]
            groups = ceil_div(nest.count, GROUP_SIZE)
            kernels.dispatch(Shader(source), [Bound(out)], rows, groups, index_bits=bits)
            kernels.download(out, found)
        return bits, found

    return run


def assert_unravels(found, shape):
    index = np.arange(math.prod(shape))
    np.testing.assert_array_equal(found[:, :3].T, np.unravel_index(index, shape))
    np.testing.assert_array_equal(found[:, 3], index)


@pytest.mark.parametrize("preferred", [16, 32])
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("extent", [1, 65_535, 65_536, 65_537])
def test_positions_match_unravel_index(device, probe, extent, axis, preferred):
    shape = [2, 3]
    shape.insert(axis, extent)
    bits, found = probe(shape, preferred)
    assert bits == (preferred if extent <= 65_536 and device.features.int16 else 32)
    assert_unravels(found, shape)


def test_16_bit_positions_really_are_16_bits(probe):
    _, found = probe([1, 1, 65_537], 16, forced=16)
    assert found[-2:, 2].tolist() == [65_535, 0]


def test_a_device_without_16_bit_integers_gets_32(device, probe):
    with device.restricted(int16=False):
        bits, found = probe([3, 4, 5], 16)
    assert bits == 32
    assert_unravels(found, [3, 4, 5])


def test_workgroups_past_the_limit_continue_along_y(device, probe):
    with device.restricted(workgroup_count=(7, 65_535, 1)):
        _, found = probe([11, 13, 57], 16)
    assert_unravels(found, [11, 13, 57])


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 6, 7, 16])
def test_strided_and_broadcast_offsets(probe, rank, bits):
    rng = np.random.default_rng(rank)
    shape = rng.integers(2, 6 if rank < 8 else 3, rank).tolist()
    strides = rng.integers(1, 100_000, (2, rank))
    strides[1, ::2] = 0
    nest = Nest.of(dims_of(shape, strides.tolist())[::-1], [5, 70_000])
    assert len(nest.dims) == rank
    _, found = probe([1, 1, 1], bits, nest)
    coordinates = np.array(np.unravel_index(np.arange(nest.count), shape))
    np.testing.assert_array_equal(found[:, 4:].T, strides @ coordinates + [[5], [70_000]])


def test_dims_merge_only_where_every_operand_allows():
    dims = dims_of([2, 3, 1, 4, 5], [[60, 20, 9, 5, 1], [0, 0, 9, 5, 1]])
    assert Nest.of(dims[::-1], [0, 0]).dims == (Dim(20, (1, 1)), Dim(6, (20, 0)))


def offsets(nest):
    found = np.array([nest.starts])
    for dim in nest.dims:
        found = (np.outer(np.arange(dim.extent), dim.strides)[:, None] + found).reshape(-1, 2)
    return found.tolist()


def test_pieces_cover_a_nest_once_within_their_limits():
    nest = Nest.of(dims_of([7, 50, 33], [[1650, 33, 1], [1, 7, 350]])[::-1], [3, 0])
    pieces = list(nest.pieces([900, 2000], count=60))
    assert all(p.reach(0) <= 900 and p.reach(1) <= 2000 and p.count <= 60 for p in pieces)
    assert sorted(pair for piece in pieces for pair in offsets(piece)) == sorted(offsets(nest))


def test_signed_coordinates_have_half_the_room():
    assert fits_16_bits(0, 65_535) and fits_16_bits(-32_768, 32_767)
    assert not any(fits_16_bits(*ends) for ends in [(0, 65_536), (-1, 32_768), (-32_769, 0)])


@pytest.mark.parametrize("extent", [65_535, 65_536, 65_537])
def test_the_preference_is_read_for_each_call_and_never_gives_a_wrong_result(
    device, monkeypatch, extent
):
    widths, pipeline = [], device.pipeline

    def recording(source, defines, constants):
        widths.append(defines["OF_INDEX_BITS"])
        return pipeline(source, defines, constants)

    monkeypatch.setattr(device, "pipeline", recording)
    a, b = np.arange(extent, dtype=np.int32)[:, None], np.array([0, 10**6, 10**7], np.int32)
    for preferred in ("16", "32"):
        monkeypatch.setenv("OPFORGE_VULKAN_INDEX", preferred)
        np.testing.assert_array_equal(opforge.call("add.Tensor", a, b, backend="vulkan"), a + b)
    assert widths == [16 if extent <= 65_536 and device.features.int16 else 32, 32]


@pytest.mark.parametrize("word", ["8", "64", "auto", "16.0"])
def test_another_preference_is_bad_input(monkeypatch, word):
    monkeypatch.setenv("OPFORGE_VULKAN_INDEX", word)
    with pytest.raises(BadInput, match=f"OPFORGE_VULKAN_INDEX is '{word}', but must be 16 or 32"):
        opforge.call("tanh", np.ones(3, np.float32), backend="vulkan")


def included_by(path):
    names = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
    files = [path.parent / name if (path.parent / name).exists() else GLSL / name for name in names]
    return {*files, *(deeper for file in files for deeper in included_by(file))}


def test_every_shader_includes_the_header():
    shaders = list((GENERATED / "glsl").glob("*.comp"))
    assert shaders
    assert [path.name for path in shaders if GLSL / "indexing.glsl" not in included_by(path)] == []
